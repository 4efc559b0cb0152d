"""The speeds that price the expert cache. They are stored, so that each load decides alike."""

from collections import Counter

from pyllmtp.llama.cores import usable_threads
from pyllmtp.llama.devices import Device
from pyllmtp.llama.model import choose_kernels
from pyllmtp.llama.transfer_speeds import matmul_speed, upload_speeds
from pyllmtp.load import cost_files
from pyllmtp.load.machine import build, hardware
from pyllmtp.models.file import ModelFile
from pyllmtp.options import EngineOptions
from pyllmtp.plan.machine import Speeds

FORMAT, VERSION = "pyllmtp-expert-speeds", 1


def expert_speeds(device: Device, file: ModelFile, options: EngineOptions) -> Speeds | None:
    """None if they cannot be stored, since a seed's text could then change at each load."""
    by_type = Counter[str]()
    for name, size in file.expert_bytes.items():
        by_type[file.tensor_types[name]] += size
    kind = by_type.most_common(1)[0][0]
    how = choose_kernels(options["kernels"]), usable_threads(options["n_threads"])
    name = cost_files.digest([device.description, device.endpoint, kind, how, hardware() | build()])
    path = cost_files.costs_folder() / "speeds" / f"{name}.json"
    if not cost_files.read_state(path, FORMAT, VERSION)[0]:
        try:
            uploads = upload_speeds(device)
        except MemoryError:
            return None
        cost_files.write_state(path, FORMAT, VERSION, [matmul_speed(kind, *how), *uploads])
    stored = cost_files.read_state(path, FORMAT, VERSION)[1]
    return Speeds(*stored) if stored else None
