"""A llama.cpp context: the caches of some sequences, and the forward passes that extend them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from pyllmtp.errors import DecodeError, ModelLoadError
from pyllmtp.llama.context_params import context_params
from pyllmtp.llama.hidden import HiddenRows
from pyllmtp.llama.logits import Logits
from pyllmtp.llama.model import Model
from pyllmtp.llama.native import (
    Floats,
    Resource,
    check,
    failure,
    ffi,
    flush_log,
    lib,
    report,
)
from pyllmtp.options import MAX_DEPTH, EngineOptions

State = dict[str, NDArray[Any]]  # a sequence's saved parts, by name
DrafterKind = Literal["head", "shared cache head", "model", "encoder", "block"]

_MAX_DRAFTER_UBATCH = 512  # a drafter is too small to gain from more, which costs memory
_EXTENTS = {True: lib.MTP_STATE_WHOLE, False: lib.MTP_STATE_PARTIAL}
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


def flatten(spans: Sequence[Span]) -> tuple[list[tuple[int, int, int, int]], list[int]]:
    """The spans as the shim takes them: their `mtp_span` fields, and all their tokens."""
    layout, tokens = [], list[int]()
    for slot, start, some, outputs in spans:
        layout.append((slot, start, len(some), outputs))
        tokens += some
    return layout, tokens


class DeviceMemory(NamedTuple):
    device: str
    weights: int
    cache: int
    compute: int
    mappable: int  # of the weights


class Operation(NamedTuple):
    kind: str  # ggml's name for it, or the type of a matmul's weights
    weights: str
    meant_for: str
    runs_on: str
    signature: str = ""  # its types and sizes, if a GPU may have several kernels for it


class Context(Resource):
    def __init__(self, model: Model, params: Any, *needs: object) -> None:
        handle = lib.mtp_context_new(model.handle, params)
        check(handle, ModelLoadError, "Could not create the context", _REMEDY)
        super().__init__(handle, lib.mtp_context_free, model, *needs)
        flush_log(quietly=model.dry)
        self.model = model
        self.n_batch: int = params.n_batch
        self.n_ubatch: int = params.n_ubatch
        self.n_slots: int = params.n_seq_max
        self.max_outputs: int = params.n_outputs_max  # in one batch
        self.llama = lib.mtp_context_llama(handle)
        self.slot_cells: int = params.n_ctx // (1 if params.kv_unified else params.n_seq_max)
        self.snapshots: int = lib.llama_n_rs_seq(self.llama)
        self.exports: Literal["nothing", "outputs", "all"] = "nothing"
        # The warm-up turns these on, once it has seen them work on the devices.
        self.logits_stay_on_device = False
        self.undo_states_stay_on_device = False
        self._memory = lib.llama_get_memory(self.llama)
        self._outputs = self.n_decodes = 0
        self._adapter_scales: Sequence[float] = ()
        self._exported_layers: Sequence[int] = ()
        self._fetched: dict[int, Floats] = {}  # the whole rows of the last verify that were read
        self._verified = ffi.new("struct mtp_outputs *")

    @classmethod
    def for_drafting(
        cls,
        model: Model,
        options: EngineOptions,
        n_ctx: int,
        target: "Context",
        kind: DrafterKind,
    ) -> Self:
        types = options["cache_type_k_draft"], options["cache_type_v_draft"]
        params = context_params(options, n_ctx, *types)
        if kind.endswith("head"):
            params.ctx_type = lib.LLAMA_CONTEXT_TYPE_MTP
        if kind == "encoder":  # llama.cpp reserves logits for every token of such a model's batch
            params.n_batch = params.n_ubatch = min(params.n_ubatch, max(64, params.n_seq_max))
        elif kind != "shared cache head":  # whose view of the model's cache depends on n_ubatch
            params.n_batch = params.n_ubatch = min(params.n_ubatch, _MAX_DRAFTER_UBATCH)
        params.ctx_other = target.llama
        params.kv_unified |= kind != "shared cache head"  # any slots can then share a pass
        params.n_outputs_max_per_seq = MAX_DEPTH + 1 if kind == "block" else 1
        params.n_outputs_max = params.n_seq_max * params.n_outputs_max_per_seq
        return cls(model, params, target)

    def export_hidden_rows(self, which: Literal["outputs", "all"]) -> None:
        lib.llama_set_embeddings_nextn(self.llama, True, which == "outputs")
        self.exports = which

    def export_layer_inputs(self, layers: Sequence[int]) -> bool:
        """Returns false if llama.cpp cannot export them from this architecture."""
        self._exported_layers = layers
        return bool(lib.mtp_export_layer_inputs(self.handle, layers, len(layers)))

    def scale_adapters(self, scales: Sequence[float]) -> None:
        """One scale for each of the model's LoRA adapters."""
        if scales != self._adapter_scales:
            if not lib.mtp_scale_adapters(self.handle, scales):
                self.raise_failure("Could not apply LoRA")
            self._adapter_scales = scales

    def attend_both_ways(self) -> None:
        lib.llama_set_causal_attn(self.llama, False)

    def select_head(self, index: int) -> None:
        lib.llama_set_nextn_layer_offset(self.llama, index)

    def decode(self, spans: Sequence[Span], hidden: HiddenRows | None = None) -> None:
        """Run one batch. A head takes a hidden row with each token."""
        layout, tokens = flatten(spans)
        self._outputs = sum([span.outputs for span in spans])
        self.n_decodes += 1
        rows = ffi.NULL if hidden is None else ffi.from_buffer("float[]", hidden.data)
        if not lib.mtp_decode(self.handle, layout, len(layout), tokens, rows):
            self.raise_failure("llama.cpp could not decode")

    def decode_rows(self, slot: int, start: int, rows: HiddenRows) -> None:
        """Run a batch that has rows in place of tokens."""
        self._outputs, span = 0, (slot, start, len(rows), 0)
        self.n_decodes += 1
        if not lib.mtp_decode(
            self.handle, [span], 1, ffi.NULL, ffi.from_buffer("float[]", rows.data)
        ):
            self.raise_failure("llama.cpp could not decode")

    def encode(self, features: HiddenRows) -> HiddenRows:
        """Run the model's encoder, on at most `n_ubatch` rows."""
        self.n_decodes += 1
        if not lib.mtp_encode(
            self.handle, ffi.from_buffer("float[]", features.data), len(features)
        ):
            self.raise_failure("llama.cpp could not encode")
        self._outputs = len(features)
        return self.hidden_rows(len(features)).part(0, len(features))

    def verify(self, spans: Sequence[Span]) -> tuple[Logits, HiddenRows]:
        """Run a batch whose tokens are all outputs, and wait for their logits and hidden rows."""
        (layout, tokens), out, model = flatten(spans), self._verified, self.model
        self._outputs = n_rows = len(tokens)
        self.n_decodes += 1
        only_best = self.logits_stay_on_device
        if not lib.mtp_verify(self.handle, layout, len(layout), tokens, only_best, out):
            self.raise_failure("llama.cpp could not decode")
        layers = self._layer_inputs(n_rows) if self._exported_layers else ()
        if model.placement.devices:
            model.placement.check_devices()
        data = (
            b"" if self.exports == "nothing" else ffi.buffer(out.hidden, 4 * n_rows * model.n_embd)
        )
        hidden = HiddenRows(data, model.n_embd, layers)
        if not out.n_best:
            return Logits(out.logits, n_rows, model.n_vocab), hidden
        self._fetched = {}
        return Logits(out.logits, n_rows, out.n_best, out.tokens, self._fetch_logits), hidden

    def raise_failure(self, what: str) -> NoReturn:
        """Call this when a pass has failed."""
        self.wait()  # if a device failed, this raises a clearer error
        raise failure(DecodeError, what)

    def abort_passes_after(self, seconds: float) -> None:
        """From then on, passes on the CPU fail at once. Any thread may call this."""
        lib.mtp_abort_passes_after(self.handle, seconds)

    def wait(self) -> None:
        lib.llama_synchronize(self.llama)
        self.model.placement.check_devices()

    def hidden_rows(self, n_tokens: int, with_outputs: bool = True) -> HiddenRows:
        """The exported rows of the last batch, which had `n_tokens` tokens."""
        count = n_tokens if self.exports == "all" else self._outputs * with_outputs
        n_embd, data = self.model.n_embd, b""
        if count and self.exports != "nothing":
            data = ffi.buffer(lib.llama_get_embeddings_nextn(self.llama), 4 * count * n_embd)
        layers = self._layer_inputs(n_tokens)
        self.model.placement.check_devices()
        return HiddenRows(data, n_embd, layers)

    def _layer_inputs(self, n_tokens: int) -> list[HiddenRows]:
        width = self.model.n_embd_layer
        pointers = [
            lib.llama_get_embeddings_layer_inp(self.llama, i) for i in self._exported_layers
        ]
        return [
            HiddenRows(ffi.buffer(pointer, 4 * n_tokens * width), width) for pointer in pointers
        ]

    def memory(self) -> list[DeviceMemory]:
        lines = report(lib.mtp_report_memory(self.handle))
        return [DeviceMemory(device, *map(int, sizes)) for device, *sizes in lines]

    def operations(self) -> list[Operation]:
        return [Operation(*line) for line in report(lib.mtp_report_operations(self.handle))]

    def use_threads(self, count: int) -> None:
        lib.llama_set_n_threads(self.llama, self.model.threads, count)

    def remove(self, slot: int, start: int, end: int = -1) -> None:
        if not lib.llama_memory_seq_rm(self._memory, slot, start, end):
            raise DecodeError(f"llama.cpp refused to roll its cache back to position {start}.")

    def end(self, slot: int) -> int:
        return int(lib.llama_memory_seq_pos_max(self._memory, slot)) + 1

    def state_size(self, slot: int, whole: bool) -> int:
        return int(lib.mtp_state_save(self.handle, slot, _EXTENTS[whole], ffi.NULL, 0))

    def save(self, slot: int, whole: bool) -> NDArray[np.uint8]:
        """A copy of a slot's state. Unless `whole`, only the part that `remove` cannot undo."""
        return self._save(slot, _EXTENTS[whole])

    def restore(self, slot: int, state: NDArray[np.uint8], whole: bool) -> None:
        if whole:
            self.remove(slot, 0)
        self._restore(slot, _EXTENTS[whole], state)

    def save_for_undo(self, slot: int) -> Callable[[], None]:
        """Save what `remove` cannot undo. Returns what restores it, until the slot's next call."""
        on_device = self.undo_states_stay_on_device
        extent = lib.MTP_STATE_PARTIAL_ON_DEVICE if on_device else lib.MTP_STATE_PARTIAL
        return partial(self._restore, slot, extent, self._save(slot, extent))

    def _save(self, slot: int, extent: int) -> NDArray[np.uint8]:
        state = np.empty(lib.mtp_state_save(self.handle, slot, extent, ffi.NULL, 0), np.uint8)
        data = ffi.from_buffer("uint8_t[]", state)
        size = lib.mtp_state_save(self.handle, slot, extent, data, len(data))
        self.model.placement.check_devices()
        check(size, DecodeError, "Could not save a sequence's state")
        return state

    def _restore(self, slot: int, extent: int, state: NDArray[np.uint8]) -> None:
        data = ffi.from_buffer("uint8_t[]", state)
        done = lib.mtp_state_restore(self.handle, slot, extent, data, len(data))
        self.model.placement.check_devices()
        check(done, DecodeError, "llama.cpp could not restore a saved state")

    def _fetch_logits(self, row: int) -> Floats:
        if row in self._fetched:
            return self._fetched[row]
        logits = self._fetched[row] = np.empty(self.model.n_vocab, np.float32)
        done = lib.mtp_fetch_logits(self.handle, row, ffi.from_buffer("float[]", logits))
        self.model.placement.check_devices()
        check(done, DecodeError, "Could not read logits from the device")
        return logits
