"""A draft model's steps: its forward pass, and then a token from its output matrix."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from pyllmtp.errors import DecodeError, ModelLoadError, MTPUnavailableError
from pyllmtp.llama.context import Context, Span, flatten
from pyllmtp.llama.hidden import HiddenRows
from pyllmtp.llama.native import Resource, check, ffi, lib
from pyllmtp.llama.sampler import Sampler


class Scoring(IntEnum):
    ALL_ON_HOST = lib.MTP_SCORE_ALL_ON_HOST  # every logit comes to the host
    ALL = lib.MTP_SCORE_ALL  # the device picks the best of them
    TRIMMED = lib.MTP_SCORE_TRIMMED


class Steps(NamedTuple):
    """The fields of `mtp_steps`."""

    limit: int
    min_confidence: float
    scoring: Scoring
    are_queued: bool
    advance: bool


class LMHead(Resource):
    """Once trimmed, it scores the first `common` tokens, and up to `capacity` others."""

    def __init__(self, context: Context) -> None:
        handle = check(lib.mtp_lm_head_new(context.handle), ModelLoadError, "Could not load a head")
        super().__init__(handle, lib.mtp_lm_head_free, context)
        self.context = context
        self.common = self.capacity = 0
        self._drafts = ffi.new("struct mtp_draft[]", context.n_slots)

    def trim(self, common: int, capacity: int) -> None:
        done = lib.mtp_lm_head_trim(self.handle, common, capacity)
        check(done, MTPUnavailableError, "The head's vocabulary cannot be trimmed")
        self.common, self.capacity = common, capacity

    def put(self, places: list[int], tokens: list[int]) -> None:
        done = lib.mtp_lm_head_put(self.handle, places, tokens, len(tokens))
        check(done, DecodeError, "Could not extend the head's vocabulary")

    def clear(self) -> None:
        lib.mtp_lm_head_clear(self.handle)

    @property
    def can_queue(self) -> bool:
        """True if the last trimmed step ran wholly on one device."""
        return bool(lib.mtp_lm_head_can_queue(self.handle))

    def draft(
        self,
        spans: Sequence[Span],
        hidden: HiddenRows | None,
        samplers: list[Sampler],
        positions: list[int],
        steps: Steps,
    ) -> list[tuple[list[int], list[float]]]:
        """Each sequence's tokens and confidences. `mtp_lm_head_draft` describes the arguments."""
        (layout, tokens), context, drafts = flatten(spans), self.context, self._drafts
        rows = ffi.NULL if hidden is None else ffi.from_buffer("float[]", hidden.data)
        inputs = layout, len(layout), tokens, rows, [each.handle for each in samplers], positions
        if not (count := lib.mtp_lm_head_draft(self.handle, *inputs, [steps], drafts)):
            context.raise_failure("Could not draft")
        if context.model.placement.devices:
            context.model.placement.check_devices()
        context.n_decodes += count
        return [
            (ffi.unpack(draft.tokens, count), ffi.unpack(draft.confidences, count))
            for draft in drafts[0 : len(spans)]
        ]

    def own_rows(self, n_sequences: int) -> HiddenRows:
        """The drafter's own hidden row for each sequence, after a step that was not queued."""
        n_embd, pointer = self.context.model.n_embd, lib.mtp_lm_head_hidden(self.handle)
        return HiddenRows(ffi.buffer(pointer, 4 * n_sequences * n_embd), n_embd)
