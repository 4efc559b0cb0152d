"""An n-gram index: finds the place in an earlier text that a sequence is repeating."""

from collections.abc import Sequence
from typing import NamedTuple

from pyllmtp.errors import DecodeError
from pyllmtp.llama.context_params import MAX_DRAFT_TOKENS
from pyllmtp.llama.native import Resource, check, ffi, lib

_CAPACITY_BITS = 19
MAX_MATCH_LENGTH = 64  # as in native/drafting/lookup.cpp


def index_bytes(capacity_bits: int = _CAPACITY_BITS) -> int:
    """The tokens, and a hash table of twice as many entries."""
    return 4 * 3 << capacity_bits


class Match(NamedTuple):
    continuation: list[int]
    # For each token: the length of the match before it, or what a copy counts as after an edit.
    evidence: list[int]


NO_MATCH = Match([], [])


class Lookup(Resource):
    """An index over the last 2 ** `capacity_bits` tokens of text, which follows one sequence."""

    def __init__(self, capacity_bits: int = _CAPACITY_BITS) -> None:
        handle = check(lib.mtp_lookup_new(capacity_bits), DecodeError, "Could not index the text")
        super().__init__(handle, lib.mtp_lookup_free)
        self._found = ffi.new("int32_t[]", MAX_DRAFT_TOKENS), ffi.new("int32_t[]", MAX_DRAFT_TOKENS)

    def add(self, tokens: Sequence[int], comes_next: bool = False) -> None:
        """Index a text that is not the sequence's own."""
        lib.mtp_lookup_add(self.handle, tokens, len(tokens), comes_next)

    def follow(self, tokens: Sequence[int], add: bool = True) -> None:
        """The sequence has gained these tokens."""
        lib.mtp_lookup_follow(self.handle, tokens, len(tokens), add)

    def find(self, limit: int) -> Match:
        """What is likely to follow the sequence."""
        tokens, evidence = self._found
        limit = min(limit, MAX_DRAFT_TOKENS)
        count = lib.mtp_lookup_find(self.handle, tokens, evidence, limit)
        return Match(ffi.unpack(tokens, count), ffi.unpack(evidence, count)) if count else NO_MATCH
