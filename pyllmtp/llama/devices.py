"""The devices of this machine, and those of RPC workers."""

import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from pyllmtp.errors import InvalidOptionError, ModelLoadError, PyllmtpError
from pyllmtp.llama.missing_gpu import why_no_gpu
from pyllmtp.llama.native import check, failure, ffi, lib, report, text_of
from pyllmtp.system.memory import host_memory

_KINDS = {
    lib.GGML_BACKEND_DEVICE_TYPE_CPU: "CPU",
    lib.GGML_BACKEND_DEVICE_TYPE_GPU: "GPU",
    lib.GGML_BACKEND_DEVICE_TYPE_IGPU: "integrated GPU",
}


@dataclass
class Device:
    handle: Any
    endpoint: str = ""  # of its worker, if it is remote
    name: str = field(init=False)

    def __post_init__(self) -> None:
        self.name = text_of(lib.ggml_backend_dev_name(self.handle))
        self.description = text_of(lib.ggml_backend_dev_description(self.handle))
        self.backend = text_of(
            lib.ggml_backend_reg_name(lib.ggml_backend_dev_backend_reg(self.handle))
        )
        self.kind = _KINDS.get(lib.ggml_backend_dev_type(self.handle), "accelerator")
        self._losses = lib.mtp_rpc_losses(self.endpoint.encode())

    @property
    def shares_host_memory(self) -> bool:
        return self.kind == "integrated GPU" or self.backend == "MTL"

    @property
    def can_pin(self) -> bool:
        """Whether it has pinned host memory, from which uploads are faster."""
        return bool(lib.ggml_backend_dev_host_buffer_type(self.handle))

    @property
    def pci_address(self) -> str:
        """Empty if its back end gives none."""
        properties = ffi.new("struct ggml_backend_dev_props *")
        lib.ggml_backend_dev_get_props(self.handle, properties)
        return text_of(properties.device_id) if properties.device_id else ""

    @property
    def has_variants(self) -> bool:
        """Whether we can choose among its kernels."""
        return bool(lib.mtp_has_variants(self.handle))

    @property
    def lost(self) -> bool:
        return bool(self.endpoint and lib.mtp_rpc_losses(self.endpoint.encode()) > self._losses)

    def memory(self) -> tuple[int, int]:
        """Free and total bytes."""
        if self.kind == "CPU":  # ggml counts all of it as free
            return host_memory()
        sizes = ffi.new("size_t[2]")
        lib.ggml_backend_dev_memory(self.handle, sizes, sizes + 1)
        return sizes[0], sizes[1]


def local_devices() -> list[Device]:
    return [Device(lib.ggml_backend_dev_get(i)) for i in range(lib.ggml_backend_dev_count())]


def cpu() -> Device:
    return next(device for device in local_devices() if device.kind == "CPU")


def backend_features() -> dict[str, dict[str, str]]:
    """What each back end was compiled with."""
    features: dict[str, dict[str, str]] = {}
    for backend, name, value in report(lib.mtp_report_features()):
        features.setdefault(backend, {}).update({name: value} if name else {})
    return features


def choose_devices(names: Sequence[str] | None, workers: Sequence[str] | None) -> list[Device]:
    remote = [device for endpoint in dict.fromkeys(workers or ()) for device in _connect(endpoint)]
    gpus = [device for device in local_devices() if "GPU" in device.kind]
    if names is None:
        return remote + _distinct([d for d in gpus if d.kind == "GPU"] or gpus)
    known = {device.name.lower(): device for device in remote + gpus}
    wanted = [name for name in dict.fromkeys(names) if name.lower() not in ("none", "cpu")]
    for name in wanted:
        if name.lower() not in known:
            choices = ", ".join(device.name for device in known.values())
            advice = f"Choose from {choices}." if choices else why_no_gpu()
            raise InvalidOptionError(f"There is no device {name!r}. {advice}")
    return [known[name.lower()] for name in wanted]


def _distinct(devices: list[Device]) -> list[Device]:
    """If two back ends see the same card, only the first one's device is used."""
    by_card: dict[str, Device] = {}
    for device in devices:
        by_card.setdefault(device.pci_address or device.name, device)
    return [d for d in by_card.values() if d.kind == "GPU" or d.backend == devices[0].backend]


def _connect(endpoint: str) -> list[Device]:
    host, _, port = endpoint.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise InvalidOptionError(f"rpc takes HOST:PORT, not {endpoint!r}.")
    remedy = "Start `pyllmtp worker` there, from the same version of pyllmtp."
    try:  # llama.cpp would wait for minutes
        socket.create_connection((host, int(port)), timeout=5).close()
    except (OSError, UnicodeError) as error:
        raise ModelLoadError(f"Cannot reach the worker {endpoint}: {error}. {remedy}") from None
    worker = lib.mtp_rpc_connect(endpoint.encode())
    check(worker, ModelLoadError, f"Cannot use the worker {endpoint}", remedy)
    count = lib.ggml_backend_reg_dev_count(worker)
    return [Device(lib.ggml_backend_reg_dev_get(worker, i), endpoint) for i in range(count)]


def serve(endpoint: str, threads: int, devices: Sequence[Device]) -> NoReturn:
    lib.mtp_rpc_serve(endpoint.encode(), threads, [d.handle for d in devices], len(devices))
    raise failure(PyllmtpError, f"Cannot serve on {endpoint}", "Is the port in use?")
