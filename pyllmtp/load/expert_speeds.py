"""The speeds that price the use of experts. They are stored, so that each load decides alike."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from statistics import harmonic_mean

from pyllmtp.llama.cores import usable_threads
from pyllmtp.llama.devices import Device
from pyllmtp.llama.model import choose_kernels
from pyllmtp.llama.transfer_speeds import matmul_speeds, upload_speeds
from pyllmtp.load import cost_files
from pyllmtp.load.machine import build, hardware
from pyllmtp.models.file import ModelFile
from pyllmtp.options import EngineOptions
from pyllmtp.plan.machine import Speeds

FORMAT, VERSION = "pyllmtp-expert-speeds", 1


def expert_speeds(card: Device | None, file: ModelFile, options: EngineOptions) -> Speeds | None:
    """None if they cannot be stored, since a seed's text could then change at each load."""
    by_type = Counter[str]()
    for name, size in file.expert_bytes.items():
        by_type[file.tensor_types[name]] += size
    largest = dict(by_type.most_common(2))  # gate and up often have one type, and down another
    how = choose_kernels(options["kernels"]), usable_threads(options["n_threads"])
    try:
        on_cpu = {
            kind: _stored([kind, *how], partial(matmul_speeds, kind, *how)) for kind in largest
        }
        uploads = (
            _stored([card.description, card.endpoint], partial(upload_speeds, card)) if card else ()
        )
    except (MemoryError, OSError):
        return None
    computed = (
        harmonic_mean(speeds, [*largest.values()]) for speeds in zip(*on_cpu.values(), strict=True)
    )
    return Speeds(*computed, *uploads)


def _stored(what: object, measure: Callable[[], Sequence[float]]) -> Sequence[float]:
    path = (
        cost_files.costs_folder()
        / "speeds"
        / f"{cost_files.digest([what, hardware() | build()])}.json"
    )
    speeds: Sequence[float] | None = cost_files.read_state(path, FORMAT, VERSION)[1]
    if not speeds:
        cost_files.store_state(path, FORMAT, VERSION, speeds := measure())
    return speeds
