"""The grammar of a string's content: patterns, lengths, and names other than given ones.

Where a pattern asks more than a grammar can express, as with a lookahead, the grammar is wider.
The check of the finished answer covers the rest.
"""

import re
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from re import _parser as regex  # type: ignore[attr-defined]
from typing import Any

from pyllmtp.errors import InvalidOptionError
from pyllmtp.grammar.dialects import standard_pattern
from pyllmtp.grammar.rules import (
    ANY_CHAR,
    EMPTY,
    CharSet,
    Rules,
    char_class,
    char_set,
    complement,
    literal,
    union,
    without,
)

Spelling = Callable[[CharSet], str]  # how a notation writes any one of these characters, as GBNF

# JSON Schema's patterns are JavaScript's, where \d and \w are ASCII.
_DIGIT: CharSet = ((48, 57),)
_CATEGORIES = {
    "DIGIT": _DIGIT,
    "WORD": union(_DIGIT, ((65, 90), (95, 95), (97, 122))),
    "SPACE": union(((9, 13), (0x2000, 0x200A)), char_set(" \xa0\u1680\u2028\u2029\u202f\u3000")),
}
_NOT_A_LINE_END = complement(char_set("\n\r\u2028\u2029"))
_JSON_ESCAPES = dict(zip('"\\/\b\f\n\r\t', '"\\/bfnrt', strict=True))
_NOT_PLAIN_IN_JSON = union(((0, 31),), char_set('"\\'))
_HEX = "[0-9a-fA-F]"
_SURROGATE_PAIR = rf'[dD] [89abAB] {_HEX}{{2}} "\\u" [dD] [c-fC-F] {_HEX}{{2}}'
_ANY_CODE = f"[0-9a-cA-CeEfF] {_HEX}{{3}} | [dD] [0-7] {_HEX}{{2}} | {_SURROGATE_PAIR}"


class _InexpressibleError(Exception):
    pass


def json_spelling(chars: CharSet) -> str:
    escapes = [
        literal(e) for char, e in _JSON_ESCAPES.items() if not without(char_set(char), chars)
    ]
    if not without(((0x3001, 0x10FFFF),), chars):
        escapes.append(f'"u" ({_ANY_CODE})')
    plain = char_class(without(chars, _NOT_PLAIN_IN_JSON))
    return rf'{plain} | "\\" ({" | ".join(escapes)})' if escapes else plain


class Strings:
    def __init__(self, rules: Rules, spelling: Spelling) -> None:
        self._rules, self._spelling = rules, spelling
        self._chars: dict[CharSet, str] = {}

    def of_length(self, low: int = 0, high: int | None = None) -> str:
        return self._rules.repeat(self._char(ANY_CHAR), low, high)

    def matching(self, pattern: str, low: int, high: int | None, from_start: bool) -> str:
        """With `from_start`, a pattern that has no anchor must match at the string's start."""
        with suppress(re.error, OverflowError, _InexpressibleError), warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            items = regex.parse(pattern)
            if items.state.flags & (re.IGNORECASE | re.DOTALL | re.MULTILINE):
                raise _InexpressibleError
            names = [op.name for op, _ in items]
            if names == ["AT", "MAX_REPEAT", "AT"] and items[1][1][2].getwidth() == (1, 1):
                fewest, most, item = items[1][1]  # one set of characters, so lengths fit in too
                items[1] = items[1][0], (max(fewest, low), min(most, high or most), item)
            is_anchored = pattern.startswith("^") or pattern.endswith("$")
            return self._sequence(items, is_anchored or not from_start, True)
        return self.of_length(low, high)

    def matching_whole(self, pattern: str) -> str:
        """Unlike `matching`, this is exact, or it raises."""
        with suppress(re.error, OverflowError, RecursionError, _InexpressibleError):
            if not re.search(r"\(\?<?[=!]|\(\?[a-z]|\\[bB]", pattern):
                return self._sequence(regex.parse(standard_pattern(pattern)))
        raise InvalidOptionError(
            f"The pattern {pattern!r:.60} is not valid, or has a lookaround, a flag or a "
            "backreference. Use a simpler one, or a grammar."
        )

    def other_than(self, names: Iterable[str], may_be_empty: bool = True) -> str:
        """Any text except these."""
        rests: dict[str, list[str]] = {}
        for name in names:
            rests.setdefault(name[:1], []).append(name[1:128])
        firsts = "".join(rests)
        alternatives = [f"{self._char(char_set(c))} {self.other_than(rests[c])}" for c in firsts]
        alternatives.append(f"{self._char(complement(char_set(firsts)))} {self.of_length()}")
        return self._rules.choice(alternatives + [EMPTY] * (may_be_empty and "" not in rests))

    def _char(self, chars: CharSet) -> str:
        if chars not in self._chars:
            self._chars[chars] = self._rules.add(self._spelling(chars))
        return self._chars[chars]

    def _sequence(self, items: Any, any_before: bool = False, any_after: bool = False) -> str:
        """A pattern may match anywhere, so any text can be before and after it, up to an anchor."""
        parts, last = [], len(items) - 1
        for i, (op, argument) in enumerate(items):
            before, after = any_before and i == 0, any_after and i == last
            if op.name in ("BRANCH", "SUBPATTERN"):
                branches = argument[1] if op.name == "BRANCH" else argument[3:]
                if op.name == "SUBPATTERN" and argument[1]:  # flags, as in (?i:...)
                    raise _InexpressibleError
                parts.append(self._rules.choice(self._sequence(b, before, after) for b in branches))
                continue
            anchor = argument.name if op.name == "AT" else ""
            parts += [self.of_length()] * (before and not anchor.startswith("AT_BEGINNING"))
            parts.append(self._item(op.name, argument))
            parts += [self.of_length()] * (after and not anchor.startswith("AT_END"))
        return " ".join(parts) or (self.of_length() if any_before or any_after else EMPTY)

    def _item(self, op: str, argument: Any) -> str:
        if op in ("AT", "ASSERT", "ASSERT_NOT"):
            return EMPTY
        if op.endswith("_REPEAT"):
            low, high, item = argument
            if high > 1 and not item.getwidth()[0]:  # llama.cpp takes this for left recursion
                raise _InexpressibleError
            return self._rules.repeat(self._sequence(item), low, high)
        return self._char(_chars_of(op, argument))


def pattern_grammar(pattern: str) -> str:
    """A grammar for the plain texts that match all of a regular expression."""
    rules = Rules("pattern")
    return f"root ::= {Strings(rules, char_class).matching_whole(pattern)}\n{rules.text}"


def _chars_of(op: str, argument: Any) -> CharSet:
    match op:
        case "LITERAL":
            return ((argument, argument),)
        case "NOT_LITERAL":
            return complement(((argument, argument),))
        case "RANGE":
            return (argument,)
        case "ANY":
            return _NOT_A_LINE_END
        case "CATEGORY":
            chars = _CATEGORIES[argument.name.rpartition("_")[2]]
            return complement(chars) if "_NOT_" in argument.name else chars
        case "IN":
            chars = union(*(_chars_of(o.name, a) for o, a in argument if o.name != "NEGATE"))
            return complement(chars) if argument[0][0].name == "NEGATE" else chars
    raise _InexpressibleError
