"""Which tensors go to which device."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from pyllmtp.errors import DecodeError, InvalidOptionError
from pyllmtp.llama.devices import Device, choose_devices, cpu
from pyllmtp.llama.native import ffi, flush_log, lib, text_of
from pyllmtp.options import EngineOptions

EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"
_DENSE_FFN = r"\.ffn_(up|down|gate)\."


@dataclass(frozen=True)
class Placement:
    devices: Sequence[Device] = ()
    n_gpu_layers: int = -1
    split_mode: str = "layer"
    tensor_split: Sequence[float] = ()
    overrides: Sequence[tuple[str, Device]] = ()  # by pattern; the first match wins
    draft_devices: Sequence[Device] | None = None  # None if they are the model's
    main_gpu: int = 0
    # At most one message. The model and its drafters share the list, and any thread may read it.
    device_error: list[str] = field(default_factory=list, compare=False)

    @classmethod
    def from_options(cls, options: EngineOptions, head_layers: Sequence[int]) -> Self:
        devices = choose_devices(options["devices"], options["rpc"])
        split = options["tensor_split"] or ()
        if split and (len(split) > max(1, len(devices)) or not any(split)):
            raise InvalidOptionError(
                f"tensor_split={split} does not suit the devices {[d.name for d in devices]}. "
                "Give one share for each."
            )
        overrides = [_rule(rule, devices) for rule in options["override_tensor"] or ()]
        layers = [*range(options["n_cpu_moe"]), *(head_layers if options["cpu_moe_draft"] else ())]
        if options["cpu_moe"]:
            overrides.append((EXPERTS, cpu()))
        elif layers:
            overrides.append((rf"blk\.({'|'.join(map(str, layers))}){EXPERTS}", cpu()))
        if dense := "|".join(map(str, range(options["n_cpu_ffn"]))):
            overrides.append((rf"blk\.({dense}){_DENSE_FFN}", cpu()))
        layer_count = -1 if options["n_gpu_layers"] is None else options["n_gpu_layers"]
        mode = options["split_mode"]
        names = options["devices_draft"]
        draft_devices = None if names is None else choose_devices(names, options["rpc"])
        if (main := options["main_gpu"]) >= max(1, len(devices)):
            raise InvalidOptionError(
                f"main_gpu={main} is not among the devices {[d.name for d in devices]}. They are "
                "counted from 0."
            )
        if mode == "none":
            devices, main = devices[main : main + 1], 0
        return cls(devices, layer_count, mode, split, overrides, draft_devices, main)

    def for_sidecar(self, options: EngineOptions) -> Self:
        """A drafter in its own file is small, so it goes to the GPU if any of the model does."""
        overrides = [(EXPERTS, cpu())] if options["cpu_moe_draft"] else []
        own, n_layers = replace(self, overrides=overrides), options["n_gpu_layers_draft"]
        if self.draft_devices is not None:
            own = type(self)(
                self.draft_devices, overrides=overrides, device_error=self.device_error
            )
        return replace(own, n_gpu_layers=own.n_gpu_layers and -1 if n_layers is None else n_layers)

    @property
    def all_devices(self) -> list[Device]:
        return list({d.name: d for d in [*self.devices, *(self.draft_devices or ())]}.values())

    @property
    def uses_devices(self) -> bool:
        """False if every layer was left on the CPU."""
        return bool(self.devices and self.n_gpu_layers)

    def overridden(self, tensor: str) -> bool:
        return any(re.search(pattern, tensor) for pattern, _ in self.overrides)

    def keeps_on_host(self, tensor: str) -> bool:
        """By an override."""
        places = (device.name for pattern, device in self.overrides if re.search(pattern, tensor))
        return next(places, None) == "CPU"

    def check_devices(self) -> None:
        """Raise if a device has failed. Call this before using any result that came from one."""
        if (error := lib.mtp_device_error()) and not self.device_error:
            name, _, thrown = text_of(error).partition("\t")
            self.device_error.append(
                f"{name} failed: {'; '.join([*flush_log()[:1], thrown])}. Close this engine and "
                "start the program again. If the device ran out of memory, lower n_ctx or n_ubatch."
            )
        self.raise_known_failure()

    def raise_known_failure(self) -> None:
        """For threads other than the one that uses the devices."""
        for device in (*self.devices, *(self.draft_devices or ())):
            if device.lost:
                raise DecodeError(
                    f"The worker {device.endpoint} went away with part of the model, or was silent "
                    "for too long. Close this engine, restart the worker, and create a new Engine. "
                    "For a slow worker, raise PYLLMTP_RPC_TIMEOUT from its 120 seconds."
                )
        if self.device_error:
            raise DecodeError(self.device_error[0])

    def forget_device_error(self) -> None:
        """Let this thread try the devices again. One that is broken for good will fail again."""
        lib.mtp_clear_device_error()
        self.device_error.clear()

    def params(self, with_head: bool) -> tuple[Any, list[Any]]:
        """llama.cpp's model parameters, and the arrays that they point into."""
        params = lib.llama_model_default_params()
        patterns = [ffi.new("char[]", pattern.encode()) for pattern, _ in self.overrides]
        types = [lib.ggml_backend_dev_buffer_type(device.handle) for _, device in self.overrides]
        rules = [*zip(patterns, types, strict=True), (ffi.NULL, ffi.NULL)]
        arrays = [
            ffi.new("ggml_backend_dev_t[]", [*(d.handle for d in self.devices), ffi.NULL]),
            ffi.new(f"float[{lib.llama_max_devices()}]", list(self.tensor_split)),
            ffi.new("struct llama_model_tensor_buft_override[]", rules),
        ]
        params.devices, params.tensor_split, params.tensor_buft_overrides = arrays
        params.n_gpu_layers, params.main_gpu = self.n_gpu_layers, self.main_gpu
        if self.devices:
            params.split_mode = getattr(lib, f"LLAMA_SPLIT_MODE_{self.split_mode.upper()}")
        params.load_mtp = with_head
        return params, arrays + patterns


def _rule(rule: str, devices: Sequence[Device]) -> tuple[str, Device]:
    pattern, _, name = rule.rpartition("=")
    known = {device.name: device for device in [*devices, cpu()]}
    if not pattern or name not in known:
        raise InvalidOptionError(
            f"override_tensor takes PATTERN=DEVICE, with a device from {list(known)}, not {rule!r}."
        )
    try:
        re.compile(pattern)
    except re.error as error:
        raise InvalidOptionError(
            f"override_tensor has a bad pattern {pattern!r}: {error}."
        ) from None
    return pattern, known[name]
