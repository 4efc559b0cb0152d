"""Writing GBNF: literals, sets of characters, and a collection of named rules."""

import re
from collections.abc import Iterable

from pyllmtp.errors import InvalidOptionError

CharSet = tuple[tuple[int, int], ...]  # inclusive ranges of code points, in ascending order

ANY_CHAR: CharSet = ((0, 0x10FFFF),)
NEVER = r"[^\x00-\U0010FFFF]"
EMPTY = '""'
MAX_REPEAT = 1999  # llama.cpp makes a rule for each repetition, and refuses more
_MAX_SIZE = 8 << 20  # roughly the characters of the grammar that llama.cpp expands ours into
_WORD = re.compile(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|<[^>]*>|\{[^}]*\}|([\w-]+)')


class Rules:
    def __init__(self, prefix: str) -> None:
        self._prefix, self._size = prefix, 0
        self._bodies: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self.numbers: dict[object, str] = {}  # by their bounds, since they are slow to write

    @property
    def text(self) -> str:
        return "".join(f"{name} ::= {body}\n" for name, body in self._bodies.items())

    def add(self, body: str) -> str:
        """The name of a rule with this body."""
        if body not in self._names:
            self._names[body] = self.reserve()
            self.define(self._names[body], body)
        return self._names[body]

    def reserve(self) -> str:
        name = f"{self._prefix}-{len(self._bodies)}"
        self._bodies[name] = NEVER
        return name

    def define(self, name: str, body: str) -> None:
        self._bodies[name] = body
        self.count_size(len(name) + len(body))

    def choice(self, alternatives: Iterable[str]) -> str:
        return self.add(" | ".join(dict.fromkeys(alternatives)) or NEVER)

    def repeat(self, item: str, low: int, high: int | None) -> str:
        """Beyond MAX_REPEAT, a bound is left to the check of the finished answer."""
        if high is not None and high < max(1, low):
            return NEVER if low else EMPTY
        low, high = min(low, MAX_REPEAT), high if high and high <= MAX_REPEAT else None
        body = f"{self.add(item)}{{{low},{high or ''}}}"
        if body not in self._names:
            self.count_size(16 * (high or low))
        return self.add(body)

    def one_of(self, texts: Iterable[str]) -> str:
        """One of these literal texts. Common prefixes are shared, so few parses stay open."""
        return self._branches(sorted(set(texts)), 0)

    def count_size(self, size: int) -> None:
        self._size += size
        if self._size > _MAX_SIZE:
            raise InvalidOptionError("The schemas make too large a grammar. Simplify them.")

    def _branches(self, texts: list[str], depth: int) -> str:
        if len(texts) <= 8 or depth == 64:
            return self.choice(map(literal, texts))
        rests: dict[str, list[str]] = {}
        for text in texts:
            rests.setdefault(text[:1], []).append(text[1:])
        return self.choice(f"{literal(c)} {self._branches(r, depth + 1)}" for c, r in rests.items())


def literal(text: str) -> str:
    return '"' + re.sub(r'[\x00-\x1f"\\]', lambda char: f"\\x{ord(char[0]):02X}", text) + '"'


def char_class(chars: CharSet) -> str:
    def shown(code: int) -> str:
        if code < 128:
            return chr(code) if chr(code).isalnum() else f"\\x{code:02X}"
        return f"\\U{code:08X}"

    ranges = (shown(low) if low == high else f"{shown(low)}-{shown(high)}" for low, high in chars)
    return f"[{''.join(ranges)}]" if chars else NEVER


def char_set(text: str) -> CharSet:
    return union(tuple((ord(char), ord(char)) for char in text))


def union(*sets: CharSet) -> CharSet:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(pair for chars in sets for pair in chars):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(high, merged[-1][1])
        else:
            merged.append((low, high))
    return tuple(merged)


def complement(chars: CharSet) -> CharSet:
    lows = [0, *(high + 1 for _, high in chars)]
    highs = [*(low - 1 for low, _ in chars), ANY_CHAR[0][1]]
    return tuple((low, high) for low, high in zip(lows, highs, strict=True) if low <= high)


def without(chars: CharSet, removed: CharSet) -> CharSet:
    return complement(union(complement(chars), removed))


def either(first: str, second: str) -> str:
    """A grammar for the texts of both of these grammars."""

    def renamed(grammar: str, prefix: str) -> str:
        return _WORD.sub(lambda word: f"{prefix}-{word[1]}" if word[1] else word[0], grammar)

    return f"root ::= a-root | b-root\n{renamed(first, 'a')}\n{renamed(second, 'b')}"
