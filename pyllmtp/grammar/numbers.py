"""The grammar of the numbers within a schema's bounds."""

from decimal import Decimal
from typing import NamedTuple

from pyllmtp.grammar.rules import EMPTY, Rules

_MAX_DIGITS = 24  # on either side of the point. A weak model would write digits without end.
_MAX_EXPONENT = 307  # of a double


class Bound(NamedTuple):
    value: Decimal
    is_exclusive: bool = False

    def __neg__(self) -> "Bound":
        return Bound(-self.value, self.is_exclusive)


class _Digits(NamedTuple):
    """What a bound has left after the point, once the number has matched it so far."""

    digits: str
    is_exclusive: bool


def number_rule(rules: Rules, low: Bound | None, high: Bound | None, is_integer: bool) -> str:
    """A bound of None is no bound."""
    if (key := (low, high, is_integer)) not in rules.numbers:
        rules.numbers[key] = _number_rule(rules, *key)
    return rules.numbers[key]


def _number_rule(rules: Rules, low: Bound | None, high: Bound | None, is_integer: bool) -> str:
    low, high = (b if b and b.value.adjusted() < _MAX_DIGITS else None for b in (low, high))
    signs = [("", low, high, False), ('"-" ', high and -high, low and -low, bool(low or high))]
    alternatives = []
    for sign, least, greatest, excludes_zero in signs:
        if least is None or least.value < 0:
            least = Bound(Decimal(0), excludes_zero)
        elif not least.value:
            least = Bound(Decimal(0), excludes_zero or least.is_exclusive)
        if greatest is None or least.value <= greatest.value:
            alternatives += [
                sign + rule for rule in _magnitudes(rules, least, greatest, is_integer)
            ]
    return rules.choice(alternatives)


def _magnitudes(rules: Rules, low: Bound, high: Bound | None, is_integer: bool) -> list[str]:
    def after_point(bound: Bound) -> _Digits:
        return _Digits(f"{bound.value:f}".partition(".")[2].rstrip("0"), bound.is_exclusive)

    def decimals(first: int, last: int, low: _Digits | None, high: _Digits | None) -> list[str]:
        if first > last:
            return []
        ends = [EMPTY] * _may_end(low, high)
        if not is_integer and (digits := _fraction(rules, low, high, _MAX_DIGITS)):
            ends.append(f'"." {digits}')
        return [f"{_integers(rules, first, last)} {rules.choice(ends)}"] if ends else []

    first, last = int(low.value), int(high.value) if high else 10**_MAX_DIGITS - 1
    top = after_point(high) if high else None
    if first == last:
        alternatives = decimals(first, last, after_point(low), top)
    else:
        alternatives = [
            *decimals(first, first, after_point(low), None),
            *decimals(first + 1, last - 1, None, None),
            *decimals(last, last, None, top),
        ]
    return alternatives + ([] if is_integer else _with_exponent(rules, low, high))


def _with_exponent(rules: Rules, low: Bound, high: Bound | None) -> list[str]:
    """Only the exponents with which every mantissa is within the bounds."""
    first = low.value.adjusted() if low.value else -_MAX_EXPONENT
    first += Decimal(10) ** first < low.value or (low.is_exclusive and bool(low.value))
    if high and not high.value:
        return []
    last = high.value.adjusted() - 1 if high else _MAX_EXPONENT
    signs = [('"-"', max(1, -last), -first), ('"+"?', max(0, first), last)]
    return [
        f'[1-9] ("." [0-9]{{1,{_MAX_DIGITS}}})? [eE] {sign} "0"? {_integers(rules, least, most)}'
        for sign, least, most in signs
        if least <= most
    ]


def _may_end(low: _Digits | None, high: _Digits | None) -> bool:
    reaches_low = low is None or not (low.digits or low.is_exclusive)
    return reaches_low and (high is None or bool(high.digits) or not high.is_exclusive)


def _fraction(rules: Rules, low: _Digits | None, high: _Digits | None, room: int) -> str | None:
    """One or more digits after the point, or None if there are none within the bounds."""
    if low and not (low.digits or low.is_exclusive):
        low = None
    if not room or not (low or high):
        return rules.repeat("[0-9]", 1, room) if room else None
    first = int(low.digits[:1] or 0) if low else 0
    last = int(high.digits[:1] or 0) if high else 9
    alternatives = []
    for digit in range(first, last + 1):
        next_low = low._replace(digits=low.digits[1:]) if low and digit == first else None
        next_high = high._replace(digits=high.digits[1:]) if high and digit == last else None
        ends = [EMPTY] * _may_end(next_low, next_high)
        ends += filter(None, [_fraction(rules, next_low, next_high, room - 1)])
        if ends:
            alternatives.append(f'"{digit}" {rules.choice(ends)}')
    return rules.choice(alternatives) if alternatives else None


def _integers(rules: Rules, first: int, last: int) -> str:
    low, high = str(first), str(last)
    if len(low) == len(high):
        return _same_length(rules, low, high)
    alternatives = [
        _same_length(rules, low, "9" * len(low)),
        _same_length(rules, "1".ljust(len(high), "0"), high),
    ]
    if len(high) - len(low) > 1:
        alternatives.append(f"[1-9] [0-9]{{{len(low)},{len(high) - 2}}}")
    return rules.choice(alternatives)


def _same_length(rules: Rules, low: str, high: str) -> str:
    if not low:
        return EMPTY
    first, last, n_rest = int(low[0]), int(high[0]), len(low) - 1
    zeros, nines = "0" * n_rest, "9" * n_rest
    if low[1:] == zeros and high[1:] == nines:
        return rules.add(f"[{first}-{last}] {rules.repeat('[0-9]', n_rest, n_rest)}")
    if first == last:
        return rules.add(f'"{first}" {_same_length(rules, low[1:], high[1:])}')
    parts = [(low, low[0] + nines), (high[0] + zeros, high)]
    if last - first > 1:
        parts.append((f"{first + 1}{zeros}", f"{last - 1}{nines}"))
    return rules.choice(_same_length(rules, *part) for part in parts)
