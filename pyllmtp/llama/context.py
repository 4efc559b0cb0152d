"""A context: the caches of some sequences, and the passes that extend them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from pyllmtp.errors import DecodeError, ModelLoadError
from pyllmtp.llama.model import Model
from pyllmtp.llama.native import Floats, Resource, check, ffi, flush_log, lib, text_of, view
from pyllmtp.options import MOST_DRAFTS, EngineOptions

_TYPES = {text_of(lib.ggml_type_name(i)): i for i in range(lib.GGML_TYPE_COUNT)}
_FLASH_ATTN = {
    "auto": lib.LLAMA_FLASH_ATTN_TYPE_AUTO,
    True: lib.LLAMA_FLASH_ATTN_TYPE_ENABLED,
    False: lib.LLAMA_FLASH_ATTN_TYPE_DISABLED,
}
_REMEDY = (
    "Lower n_ctx if memory ran out. A quantized cache type needs a head size that its blocks "
    "divide, and for V it needs flash_attn."
)


class Span(NamedTuple):
    """Tokens of one sequence at consecutive positions. The last `outputs` of them get logits."""

    slot: int
    start: int
    tokens: Sequence[int]
    outputs: int


class Context(Resource):
    def __init__(self, model: Model, params: Any, *needs: object) -> None:
        handle = lib.mtp_context_new(model.handle, params)
        check(handle, ModelLoadError, "Could not create the context", _REMEDY)
        super().__init__(handle, lib.mtp_context_free, model, *needs)
        flush_log()
        self.model = model
        self.n_batch: int = params.n_batch
        self.llama = lib.mtp_context_llama(handle)
        self.snapshots: int = lib.llama_n_rs_seq(self.llama)
        self._memory = lib.llama_get_memory(self.llama)
        self._outputs = 0

    @classmethod
    def for_model(cls, model: Model, options: EngineOptions, n_ctx: int, snapshots: int) -> Self:
        params = _params(model, options, n_ctx, options["cache_type_k"], options["cache_type_v"])
        params.n_rs_seq = snapshots
        params.n_outputs_max = params.n_outputs_max_per_seq = MOST_DRAFTS + 1
        return cls(model, params)

    @classmethod
    def for_head(cls, model: Model, options: EngineOptions, n_ctx: int, target: "Context") -> Self:
        types = options["cache_type_k_draft"], options["cache_type_v_draft"]
        params = _params(model, options, n_ctx, *types)
        params.ctx_type = lib.LLAMA_CONTEXT_TYPE_MTP
        params.ctx_other = target.llama
        params.n_outputs_max = params.n_outputs_max_per_seq = 1
        return cls(model, params, target)

    def export_hidden_rows(self, outputs_only: bool) -> None:
        lib.llama_set_embeddings_nextn(self.llama, True, outputs_only)

    def decode(self, spans: Sequence[Span], hidden: Floats | None = None) -> None:
        """Run one batch. A head takes a hidden row with each token."""
        layout = [(s.slot, s.start, len(s.tokens), s.outputs) for s in spans]
        tokens = [token for span in spans for token in span.tokens]
        rows = ffi.NULL if hidden is None else ffi.from_buffer("float[]", hidden)
        done = lib.mtp_decode(self.handle, layout, len(layout), tokens, rows)
        check(done, DecodeError, "llama.cpp could not decode")
        self._outputs = sum(span.outputs for span in spans)

    def logits(self) -> Floats:
        return view(lib.llama_get_logits(self.llama), self._outputs, self.model.n_vocab)

    def hidden_rows(self, count: int) -> Floats:
        return view(lib.llama_get_embeddings_nextn(self.llama), count, self.model.width)

    def wait(self) -> None:
        lib.llama_synchronize(self.llama)

    def use_threads(self, count: int) -> None:
        lib.llama_set_n_threads(self.llama, self.model.threads, count)

    def remove(self, slot: int, start: int, end: int = -1) -> None:
        if not lib.llama_memory_seq_rm(self._memory, slot, start, end):
            raise DecodeError(f"llama.cpp refused to roll its cache back to position {start}.")

    def save_recurrent(self, slot: int) -> NDArray[np.uint8]:
        """The part of a sequence's state that `remove` cannot take back."""
        flags = lib.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
        state = np.empty(lib.llama_state_seq_get_size_ext(self.llama, slot, flags), np.uint8)
        data = ffi.from_buffer("uint8_t[]", state)
        size = lib.llama_state_seq_get_data_ext(self.llama, data, len(data), slot, flags)
        check(size, DecodeError, "Could not save the recurrent state")
        return state

    def restore_recurrent(self, slot: int, state: NDArray[np.uint8]) -> None:
        flags = lib.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
        data = ffi.from_buffer("uint8_t[]", state)
        size = lib.llama_state_seq_set_data_ext(self.llama, data, len(data), slot, flags)
        check(size, DecodeError, "Could not restore the recurrent state")


def _params(model: Model, options: EngineOptions, n_ctx: int, type_k: str, type_v: str) -> Any:
    params = lib.llama_context_default_params()
    params.n_ctx = -(-n_ctx // 256) * 256
    params.n_batch = min(options["n_batch"] or options["n_ubatch"], params.n_ctx)
    params.n_ubatch = min(options["n_ubatch"], params.n_batch)
    params.n_threads = params.n_threads_batch = model.threads
    params.flash_attn_type = _FLASH_ATTN[options["flash_attn"]]
    params.type_k, params.type_v = _TYPES[type_k], _TYPES[type_v]
    params.swa_full = False
    return params
