"""Follows a chat's answer through its reasoning, its content and its calls, a token at a time.

A model may also only mention one of the tags between those, or show it in code. Such a tag is
quoted: the grammar and the parser must take it for text. The grammar gets a plain token in place of
the one that ends the tag. Where it depends on what follows, tokens are held back until then.
"""

from collections.abc import Collection, Sequence
from enum import Enum, auto
from typing import NamedTuple, Protocol

from pyllmtp.chat.quoting import CodeTracker

_TAIL = 64  # characters, which is more than any tag has


class AnswerLayout(NamedTuple):
    opening: str = ""  # the end of the prompt that belongs to the answer's turn
    reasoning_start: str = ""
    reasoning_ends: Sequence[str] = ()
    call_starts: Sequence[str] = ()
    may_call: bool = False
    tags: Collection[str] = ()
    binds_content: bool = False  # with a schema or a grammar, to which no tag is special
    begun: str = ""  # the content of an answer that is continued


class Constraint(Protocol):
    def allows(self, tokens: list[int]) -> bool: ...
    def advance(self, tokens: list[int], then_wait: bool) -> None: ...


class _Section(Enum):
    BEFORE_CONTENT = auto()  # white space, which the parser drops
    REASONING = auto()
    CONTENT = auto()
    CALLS = auto()


class Sections:
    def __init__(self, layout: AnswerLayout, constraint: Constraint, plain_token: int) -> None:
        self._layout, self._constraint, self._plain_token = layout, constraint, plain_token
        self._reasoning_tags = {layout.reasoning_start, *layout.reasoning_ends} - {""}
        # Gemma's reasoning opens with a tag and a word.
        tags = ("".join(tag.partition(">")[:2]) for tag in self._reasoning_tags)
        self._tags = tuple({*tags, *layout.call_starts})
        self._unfinished_calls = tuple(tag[:-1] for tag in layout.call_starts)
        self._tag_ends = {tag[-1] for tag in self._tags}
        self._section, self._tail = _first_section(layout), ""
        self._code = CodeTracker(layout.begun)  # it lags behind by `_tail`
        self._n_chars = 0
        self._held: list[int] = []  # tokens that the constraint has yet to get
        self._starts_line, self._after_tag = False, ""  # of the undecided tag

        # Both are offsets, in the answer's text, of a tag's last character.
        self.quoted: list[int] = []
        self.undecided: int | None = None

    @property
    def is_in_content(self) -> bool:
        return self._section is _Section.CONTENT

    def add(self, token: int, text: str) -> None:
        self._held.append(token)
        if self.undecided is not None:
            self._after_tag += text
            self._decide()
        start = 0
        if self._section is not _Section.CALLS and not self._tag_ends.isdisjoint(text):
            for end in (i + 1 for i, char in enumerate(text) if char in self._tag_ends):
                self._follow(text[start:end])
                start = end
                if tag := next((tag for tag in self._tags if self._tail.endswith(tag)), None):
                    self._meet(tag, text[end:])
        self._follow(text[start:])
        is_waiting = self.undecided is not None
        self._constraint.advance([] if is_waiting else self._held, is_waiting)
        self._held = self._held if is_waiting else []
        # A tag that is no token can end in one that goes on, which the grammar would refuse.
        if self._tail.endswith(self._unfinished_calls) and self._is_free_text([]):
            self._constraint.advance([], True)

    def finish(self) -> None:
        if self.undecided is not None and not self._starts_line:
            self.quoted.append(self.undecided)
        self.undecided = None

    def _follow(self, text: str) -> None:
        self._n_chars, tail = self._n_chars + len(text), self._tail + text
        if self._section is _Section.BEFORE_CONTENT:
            start = self._layout.reasoning_start
            if tail.lstrip().startswith(start):
                self._section = _Section.REASONING
            elif not start.startswith(tail.lstrip()):
                self._section = _Section.CONTENT
        if self._section is not _Section.CALLS:
            self._code.add(tail[:-_TAIL])
        self._tail = tail[-_TAIL:]

    def _meet(self, tag: str, after: str) -> None:
        """The text so far ends in `tag`, and the token that ends it goes on with `after`."""
        layout, code = self._layout, self._code
        code.add(self._tail.removesuffix(tag))
        self._tail, is_call = tag, tag in layout.call_starts
        # Reasoning may leave a fence open, and must still end.
        is_fenced = code.is_in_fence and (is_call or self._section is not _Section.REASONING)
        is_quoted = code.opens_inline_code or is_fenced or (is_call and not layout.may_call)
        if self.undecided is not None:  # so it is no call after all
            self._quote(self.undecided, 0)
        if not self._is_free_text(self._held[:-1]):
            is_quoted = False
        elif is_call and not is_quoted:
            self.undecided, self._after_tag = self._n_chars - 1, after
            self._starts_line = not code.line.strip()
            self._constraint.advance(self._held[:-1], True)
            self._held = self._held[-1:]
            return self._decide()
        if is_quoted:
            self._quote(self._n_chars - 1, -1)
        elif is_call and layout.may_call:
            self._section = _Section.CALLS
        elif tag in layout.reasoning_ends and self._section is _Section.REASONING:
            self._section, self._tail, self._code = _Section.BEFORE_CONTENT, "", CodeTracker()
        return None

    def _is_free_text(self, after: list[int]) -> bool:
        """Whether the model may write what it likes, after these tokens that are held."""
        if self._section is _Section.CALLS or (self._layout.binds_content and self.is_in_content):
            return False
        return self._constraint.allows([*after, self._plain_token])

    def _decide(self) -> None:
        """A tag opens a call if the grammar takes what follows, or if it has a line of its own."""
        assert self.undecided is not None
        if not self._after_tag:
            return
        if not self._constraint.allows(self._held):
            self._quote(self.undecided, 0)
        elif self._after_tag.strip() or (self._starts_line and "\n" in self._after_tag):
            self._section, self.undecided = _Section.CALLS, None

    def _quote(self, offset: int, held_index: int) -> None:
        self.quoted.append(offset)
        self._held[held_index], self.undecided = self._plain_token, None


class StopScope:
    """Stop strings are meant for the content, so reasoning and tool calls do not end at one.

    The exception is one with a tag of the template in it, such as "</think>".
    """

    def __init__(
        self, sections: Sections, stops: Sequence[str], always: Sequence[str], tags: Collection[str]
    ) -> None:
        self._sections, self._all = sections, [*stops, *always]
        self._always = [*(stop for stop in stops if any(tag in stop for tag in tags)), *always]

    def __call__(self, token: int, text: str) -> Sequence[str]:
        """Add a token. Returns the stop strings that may end in it."""
        self._sections.add(token, text)
        is_content = self._sections.is_in_content and self._sections.undecided is None
        return self._all if is_content else self._always


def _first_section(layout: AnswerLayout) -> _Section:
    if any(tag in layout.opening for tag in layout.call_starts):
        return _Section.CALLS
    if layout.begun or not layout.reasoning_start:
        return _Section.CONTENT
    _, started, rest = layout.opening.rpartition(layout.reasoning_start)
    is_open = started and not any(end in rest for end in layout.reasoning_ends)
    return _Section.REASONING if is_open else _Section.BEFORE_CONTENT
