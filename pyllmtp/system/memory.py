"""The host's memory, as far as this process may use it."""

from collections.abc import Iterator
from pathlib import Path

import psutil

from pyllmtp.system.sysfs import cgroup_folders, system_value


def host_memory(root: Path = Path("/")) -> tuple[int, int]:
    """Free and total bytes. The page cache counts as free, and a cgroup's limit bounds both."""
    host = psutil.virtual_memory()
    free, total = zip((host.available, host.total), *_cgroup_memory(root), strict=True)
    return min(free), min(total)


def has_huge_pages() -> bool:
    """Whether Linux gives them to a program that asks."""
    setting = system_value(Path("/sys/kernel/mm/transparent_hugepage/enabled"))
    return "[always]" in setting or "[madvise]" in setting


def set_aside_for_gpu(pci_address: str, gpu_free: int, root: Path = Path("/")) -> int:
    """Of an integrated GPU's free memory, what the firmware took from the host's at boot.

    The GPU counts that together with the host memory that it may borrow, whoever holds it now.
    """
    folder = root / "sys/bus/pci/devices" / pci_address
    total, used = (system_value(folder / f"mem_info_vram_{name}") for name in ("total", "used"))
    if total.isdigit() and used.isdigit():  # only AMD's driver says
        return int(total) - int(used)
    return max(0, gpu_free - psutil.virtual_memory().total)


def _cgroup_memory(root: Path) -> Iterator[tuple[int, int]]:
    """In version 2 of cgroups, and then in version 1. Above `memory.high`, a process stalls."""
    for controller, limits, usage, prefix in (
        ("", ["max", "high"], "current", ""),
        ("memory", ["limit_in_bytes"], "usage_in_bytes", "total_"),
    ):
        for folder in cgroup_folders(root, controller):
            stats = dict(line.split() for line in system_value(folder / "memory.stat").splitlines())
            cached = sum(
                int(stats.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive")
            )
            used = int(system_value(folder / f"memory.{usage}") or 0) - cached
            for limit in (system_value(folder / f"memory.{name}") for name in limits):
                if limit.isdigit():
                    yield max(0, int(limit) - used), int(limit)
