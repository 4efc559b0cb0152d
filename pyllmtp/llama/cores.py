"""How many threads to run. ggml's threads wait for each other often, so one too many is slow."""

import os
from pathlib import Path

import psutil

from pyllmtp.system.sysfs import cgroup_folders, system_value


def usable_cores(root: Path = Path("/")) -> int:
    """Physical performance cores within this process's affinity and cgroup quota."""
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    allowed = os.sched_getaffinity(0)
    performance = allowed & _cpu_list(system_value(root / "sys/devices/cpu_core/cpus")) or allowed
    cores = {
        system_value(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu
        for cpu in performance
    }
    return max(1, min([len(cores), *_quotas(root)]))


def usable_threads(wanted: int | None, root: Path = Path("/")) -> int:
    """As many as wanted, up to the number that can run at once."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min([wanted, allowed or 1, *_quotas(root)])) if wanted else usable_cores(root)


def _cpu_list(text: str) -> set[int]:
    spans = (part.split("-") for part in text.split(",") if part)
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def _quotas(root: Path) -> list[int]:
    base = root / "sys/fs/cgroup"
    limits = [system_value(folder / "cpu.max").split() for folder in cgroup_folders(root)]
    limits.append([system_value(base / f"cpu/cpu.cfs_{name}_us") for name in ("quota", "period")])
    return [int(pair[0]) // int(pair[1]) for pair in limits if pair and pair[0].isdigit()]
