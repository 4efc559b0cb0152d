"""A draft model's steps: its forward pass, and then a token from its output matrix."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from pyllmtp.errors import DecodeError, ModelLoadError, MTPUnavailableError
from pyllmtp.llama.context import Context, Span, flatten
from pyllmtp.llama.hidden import HiddenRows
from pyllmtp.llama.native import Resource, check, ffi, lib
from pyllmtp.llama.sampler import DraftToken, Sampler


class Scoring(IntEnum):
    ALL_ON_HOST = lib.MTP_SCORE_ALL_ON_HOST  # every logit comes to the host
    ALL = lib.MTP_SCORE_ALL  # the device picks the best of them
    TRIMMED = lib.MTP_SCORE_TRIMMED


class DraftBatch(NamedTuple):
    """One step's input. Each sequence has a span with one output, a sampler and a position."""

    spans: Sequence[Span]
    hidden: HiddenRows | None  # a row for each token, unless the drafter takes only tokens
    samplers: Sequence[Sampler]
    positions: list[int]  # of the tokens to draft, in the text


class LMHead(Resource):
    """Once trimmed, it scores the first `common` tokens, and up to `capacity` others."""

    def __init__(self, context: Context) -> None:
        handle = check(lib.mtp_lm_head_new(context.handle), ModelLoadError, "Could not load a head")
        super().__init__(handle, lib.mtp_lm_head_free, context)
        self.context = context
        self.common = self.capacity = 0

    def trim(self, common: int, capacity: int) -> None:
        done = lib.mtp_lm_head_trim(self.handle, common, capacity)
        check(done, MTPUnavailableError, "The head's vocabulary cannot be trimmed")
        self.common, self.capacity = common, capacity

    def put(self, places: list[int], tokens: list[int]) -> None:
        done = lib.mtp_lm_head_put(self.handle, places, tokens, len(tokens))
        check(done, DecodeError, "Could not extend the head's vocabulary")

    def clear(self) -> None:
        lib.mtp_lm_head_clear(self.handle)

    def step(
        self, batch: DraftBatch, scoring: Scoring
    ) -> tuple[Sequence[DraftToken], HiddenRows | None]:
        """For each sequence: a draft token, and the drafter's own hidden row if it takes rows."""
        count, n_embd = len(batch.spans), 0 if batch.hidden is None else batch.hidden.n_embd
        drafts = ffi.new("struct mtp_draft_token[]", count)
        rows = ffi.new("float[]", count * n_embd)
        self._call(lib.mtp_lm_head_step, batch, scoring, drafts, rows)
        self.context.model.placement.check_devices()
        return drafts, HiddenRows(ffi.buffer(rows), n_embd) if n_embd else None

    @property
    def can_queue(self) -> bool:
        """True if the last trimmed step ran wholly on one device."""
        return bool(lib.mtp_lm_head_can_queue(self.handle))

    def queue_step(self, batch: DraftBatch, index: int) -> None:
        """After the first step, the device takes the tokens and rows from the step before."""
        self._call(lib.mtp_lm_head_queue_step, batch, index)

    def collect(self, n_tokens: int) -> Sequence[DraftToken]:
        """Wait for the queued steps. Returns a token for each sequence, step by step."""
        drafts: Sequence[DraftToken] = ffi.new("struct mtp_draft_token[]", n_tokens)
        if not lib.mtp_lm_head_collect(self.handle, drafts):
            self.context.raise_failure("Could not draft")
        self.context.model.placement.check_devices()
        return drafts

    def _call(self, function: Any, batch: DraftBatch, *arguments: object) -> None:
        layout, tokens = flatten(batch.spans)
        hidden = ffi.NULL if batch.hidden is None else ffi.from_buffer("float[]", batch.hidden.data)
        samplers = [sampler.handle for sampler in batch.samplers]
        inputs = layout, len(layout), tokens, hidden, samplers, batch.positions
        self.context.n_decodes += 1
        if not function(self.handle, *inputs, *arguments):
            self.context.raise_failure("Could not draft")
