"""A model's weights and its tokenizer."""

import functools
import os
from array import array
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pyllmtp.errors import InvalidOptionError, ModelLoadError
from pyllmtp.llama.cores import usable_threads
from pyllmtp.llama.devices import Device
from pyllmtp.llama.native import (
    VARIANTS,
    Resource,
    check,
    encoded,
    ffi,
    flush_log,
    kernel_sets,
    lib,
    report,
)
from pyllmtp.llama.placement import Placement
from pyllmtp.options import EngineOptions

Metadata = str | bool | int | float


class _Pieces(NamedTuple):
    text: bytes
    offsets: Sequence[int]
    ends_turn: Sequence[int]


class LayerShape(NamedTuple):
    device: str
    state_bytes: int  # of one sequence, if the layer is recurrent
    cached_values: int  # of one token, in K and V
    has_window: bool


class Model(Resource):
    def __init__(
        self,
        path: Path,
        options: EngineOptions,
        placement: Placement,
        *,
        with_head: bool = False,
        dry: bool = False,
        values: Mapping[str, Metadata] | None = None,
        beside: "Model | None" = None,
        on_progress: Callable[[float], object] = lambda share: None,
    ) -> None:
        """A `dry` model allocates nothing, and serves to measure a plan.

        `values` override the file's metadata. `beside` is a model whose threads and GPU kernels
        this one shares.
        """
        self.path, self.placement, self.dry = path, placement, dry
        self.kernels = choose_kernels(options["kernels"])
        self.threads = usable_threads(options["n_threads"])
        self.prompt_threads = usable_threads(options["n_threads_batch"] or self.threads)

        if options["numa"]:
            _init_numa(options["numa"])
        progress = _Progress(on_progress)
        params, arrays = placement.params(with_head)
        params.no_alloc, params.check_tensors = dry, options["check_tensors"] and not dry
        if values:
            arrays.append(_overrides(values))
            params.kv_overrides = arrays[-1]
        params.load_mode = lib.llama_load_mode_from_str(
            b"none" if dry else options["load_mode"].encode()
        )
        params.lazy_mode = getattr(lib, f"LLAMA_LAZY_MODE_{options['lazy_mode'].upper()}")
        params.progress_callback = lib.report_load_progress
        params.progress_callback_user_data = progress.handle

        threads = 1 if dry else max(self.threads, self.prompt_threads)
        pool = beside.handle if beside else ffi.NULL
        handle = lib.mtp_model_load(os.fsencode(path), params, self.kernels.encode(), threads, pool)
        if progress.interruption:
            lib.mtp_model_free(handle)
            raise progress.interruption
        check(handle, ModelLoadError, f"Could not load {path}")
        super().__init__(handle, lib.mtp_model_free, arrays)
        flush_log(quietly=dry)

        llama = lib.mtp_model_llama(handle)
        self._vocab = lib.llama_model_get_vocab(llama)
        self._pieces: dict[bool, _Pieces] = {}  # with control tokens spelled out, and without
        self.n_vocab: int = lib.llama_vocab_n_tokens(self._vocab)
        begins = lib.llama_vocab_get_add_bos(self._vocab)
        self.start: list[int] = [lib.llama_vocab_bos(self._vocab)] if begins else []
        self.adds_eos: bool = lib.llama_vocab_get_add_eos(self._vocab)
        self.adds_sep: bool = lib.llama_vocab_get_add_sep(self._vocab)
        self.n_classes: int = lib.llama_model_n_cls_out(llama)  # a reranker's scores
        self.n_embd: int = lib.llama_model_n_embd_out(llama)
        self.n_embd_layer: int = lib.llama_model_n_embd(llama)  # may be less than `n_embd`
        # The layers of its target whose inputs an EAGLE-3 or DFlash drafter takes.
        layers = lib.llama_model_target_layer_ids(llama)
        self.target_layers = [layers[i] for i in range(lib.llama_model_target_layer_ids_n(llama))]
        self.sliding_window: int = lib.llama_model_n_swa(llama)
        self.recurrent: bool = lib.llama_model_is_recurrent(llama) or lib.llama_model_is_hybrid(
            llama
        )

    def load_adapter(self, path: Path) -> None:
        done = lib.mtp_model_load_adapter(self.handle, os.fsencode(path))
        remedy = "Give a LoRA adapter in GGUF that was made for this model."
        check(done, ModelLoadError, f"Could not load {path}", remedy)

    def repack(self, experts: str) -> None:
        """Gives our kernels a copy of this tensor, which they unpack faster."""
        done = lib.mtp_model_repack(self.handle, experts.encode(), self.prompt_threads)
        check(
            done, ModelLoadError, f"Could not repack {experts}", "Set repack=False (--no-repack)."
        )

    def use_variants(self, device: Device, signature: str, variants: Sequence[str]) -> None:
        """An operation's kernels for 1, 2, ... tokens. Call this before there is a context."""
        numbers = [VARIANTS.index(variant) for variant in variants]
        operation = device.handle, signature.encode()
        lib.mtp_model_choose_variants(self.handle, *operation, numbers, len(numbers))

    def special_token(self, name: str) -> list[int]:
        """The token with llama.cpp's name, such as "sep" or "fim_pre", or nothing."""
        token = getattr(lib, f"llama_vocab_{name}")(self._vocab)
        return [token] if token >= 0 else []

    def tensor_devices(self) -> dict[str, str]:
        return {line[0]: line[1] for line in report(lib.mtp_report_tensors(self.handle))}

    def layers(self) -> list[LayerShape]:
        """Without those of a head."""
        return [
            LayerShape(device, int(state), int(values), has_window == "1")
            for device, state, values, has_window in report(lib.mtp_report_layers(self.handle))
        ]

    def recurrent_state_bytes(self) -> Counter[str]:
        """The size of one sequence's recurrent state, by device."""
        sizes = Counter[str]()
        for layer in self.layers():
            sizes[layer.device] += layer.state_bytes
        return +sizes

    def shares_vocabulary_with(self, other: "Model") -> bool:
        return bool(lib.mtp_vocabularies_agree(self.handle, other.handle))

    def tokenize(self, text: str, add_special: bool, parse_special: bool) -> list[int]:
        data, count = encoded(text), ffi.new("size_t *")
        tokens = lib.mtp_tokenize(self.handle, data, len(data), add_special, parse_special, count)
        return list(ffi.unpack(check(tokens, InvalidOptionError, "Could not tokenize"), count[0]))

    def detokenize(self, tokens: list[int], special: bool) -> str:
        size = ffi.new("size_t *")
        text = lib.mtp_detokenize(self.handle, tokens, len(tokens), special, size)
        data: bytes = ffi.unpack(check(text, InvalidOptionError, "Could not detokenize"), size[0])
        return data.decode(errors="replace")

    def piece(self, token: int, special: bool) -> bytes:
        text, offsets, _ = self._pieces.get(special) or self._read_pieces(special)
        return text[offsets[token] : offsets[token + 1]]

    def ends_turn(self, token: int) -> bool:
        return bool((self._pieces.get(False) or self._read_pieces(False)).ends_turn[token])

    def _read_pieces(self, special: bool) -> _Pieces:
        """Once for all tokens, which spares each round two native calls for each of its own."""
        offsets, ends_turn = array("I", bytes(4 * self.n_vocab + 4)), bytearray(self.n_vocab)
        arrays = ffi.from_buffer("uint32_t[]", offsets), ffi.from_buffer("bool[]", ends_turn)
        text = lib.mtp_all_pieces(self.handle, special, *arrays)
        check(text, InvalidOptionError, "Could not read the vocabulary")
        self._pieces[special] = _Pieces(ffi.unpack(text, offsets[-1]), offsets, ends_turn)
        return self._pieces[special]


def _overrides(values: Mapping[str, Metadata]) -> Any:
    fields = {str: "val_str", bool: "val_bool", int: "val_i64", float: "val_f64"}
    entries = [
        {
            "key": key.encode(),
            "tag": getattr(lib, f"LLAMA_KV_OVERRIDE_TYPE_{type(value).__name__.upper()}"),
            fields[type(value)]: value.encode() if isinstance(value, str) else value,
        }
        for key, value in values.items()
    ]
    return ffi.new("struct llama_model_kv_override[]", [*entries, {}])


@functools.cache
def _init_numa(strategy: str) -> None:
    lib.llama_numa_init(getattr(lib, f"GGML_NUMA_STRATEGY_{strategy.upper()}"))


def choose_kernels(wanted: str) -> str:
    usable = [*kernel_sets(), "stock"]
    if wanted != "auto" and wanted not in usable:
        raise InvalidOptionError(f"This CPU cannot run kernels={wanted!r}. Choose from {usable}.")
    return usable[0] if wanted == "auto" else wanted


class _Progress:
    """Holds a Ctrl-C that was raised inside the callback, to re-raise once llama.cpp returns."""

    def __init__(self, report: Callable[[float], object]) -> None:
        self.report = report
        self.interruption: BaseException | None = None
        self.handle = ffi.new_handle(self)


def _report_load_progress(share: float, handle: Any) -> bool:
    ffi.from_handle(handle).report(share)
    return True


def _stop_load(_kind: object, error: BaseException, traceback: Any) -> None:
    ffi.from_handle(traceback.tb_frame.f_locals["handle"]).interruption = error


ffi.def_extern("report_load_progress", error=False, onerror=_stop_load)(_report_load_progress)
