"""Which of the host's weights stay on disk until they are needed, and which get a second copy."""

from pyllmtp.llama import repacked_bytes
from pyllmtp.llama.model import Model, choose_kernels
from pyllmtp.llama.placement import Placement
from pyllmtp.models.file import LAZY_TABLE, ModelFile
from pyllmtp.options import EngineOptions

_LAZY_ABOVE = 4 << 30  # llama.cpp's own limit for `auto`


def maps_weights(options: EngineOptions, placement: Placement) -> bool:
    """Whether they are mapped and not locked, so that the system may drop them."""
    mode = options["load_mode"]
    return mode == "mmap" or (mode == "auto" and _devices_allow_mapping(placement))


def lazy_bytes(file: ModelFile, options: EngineOptions, placement: Placement) -> int:
    """The size of a table of per-layer embeddings, if its rows are read from disk."""
    size, mode = file.tensor_bytes.get(LAZY_TABLE, 0), options["lazy_mode"]
    can_map = "mmap" in options["load_mode"] or _devices_allow_mapping(placement)
    return size if mode == "on" or (mode == "auto" and can_map and size > _LAZY_ABOVE) else 0


def repacked_sizes(file: ModelFile, options: EngineOptions) -> dict[str, int]:
    """For each tensor of experts that our kernels can repack, the size of its copy."""
    kernels = choose_kernels(options["kernels"])
    sizes = {
        name: repacked_bytes(kernels, file.tensor_types[name], size)
        for name, size in file.expert_bytes.items()
    }
    return {name: size for name, size in sizes.items() if size}


def experts_to_repack(model: Model, file: ModelFile, options: EngineOptions) -> dict[str, int]:
    if not options["repack"]:
        return {}
    devices = model.tensor_devices()
    return {
        name: size
        for name, size in repacked_sizes(file, options).items()
        if devices.get(name) == "CPU"
    }


def _devices_allow_mapping(placement: Placement) -> bool:
    """Of the integrated GPUs, only Apple's can use a mapped file."""
    return all(not d.shares_host_memory or d.backend == "MTL" for d in placement.devices)
