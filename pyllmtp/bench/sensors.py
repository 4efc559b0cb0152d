"""Power and memory, where the system exposes them."""

import shutil
import subprocess
import threading
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from typing import Self

import psutil

from pyllmtp.llama.devices import local_devices
from pyllmtp.system.sysfs import system_value

_INTERVAL = 0.25  # seconds


class EnergyMeter:
    """Joules by source, over a `with` block: CPU packages by RAPL, and AMD and NVIDIA GPUs."""

    def __init__(self, root: Path = Path("/")) -> None:
        zones = root.glob("sys/class/powercap/intel-rapl:?")
        packages = [zone for zone in zones if system_value(zone / "name").startswith("package")]
        self._counters = {zone: _number(zone / "energy_uj") for zone in packages}
        cards = root.glob("sys/class/drm/card?/device/hwmon/hwmon*")
        has_package = any(value is not None for value in self._counters.values())
        self._cards = [card for card in cards if not (has_package and _is_apu(card))]
        self._nvidia = shutil.which("nvidia-smi")
        self.joules: dict[str, float] = {}
        self._over, self._last = threading.Event(), perf_counter()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._thread.join()

    def _watch(self) -> None:
        while self._counters or self._cards or self._nvidia:
            over = self._over.wait(_INTERVAL)
            self._sample()
            if over:
                return

    def _sample(self) -> None:
        seconds, self._last = perf_counter() - self._last, perf_counter()
        for zone, before in self._counters.items():
            self._counters[zone] = now = _number(zone / "energy_uj")
            if now is not None and before is not None:  # only root may read it, on most systems
                wrapped = _number(zone / "max_energy_range_uj") or 0 if now < before else 0
                self._add("cpu", (now + wrapped - before) / 1e6)
        for card in self._cards:
            if microwatts := _number(card / "power1_average") or _number(card / "power1_input"):
                self._add("gpu", seconds * microwatts / 1e6)
        if self._nvidia:
            query = [self._nvidia, "--query-gpu=power.draw", "--format=csv,noheader,nounits"]
            with suppress(OSError, ValueError, subprocess.SubprocessError):
                watts = subprocess.check_output(query, timeout=5, stderr=subprocess.DEVNULL).split()
                self._add("gpu", seconds * sum(map(float, watts)))

    def _add(self, source: str, joules: float) -> None:
        self.joules[source] = self.joules.get(source, 0) + joules


def host_memory(pid: int) -> int:
    return int(psutil.Process(pid).memory_info().rss)


def free_gpu_memory() -> int:
    return sum(device.memory()[0] for device in local_devices() if "GPU" in device.kind)


def _is_apu(card: Path) -> bool:
    """Its power is the whole package's. Only an APU reports the north bridge's voltage."""
    return system_value(card / "in1_label") == "vddnb"


def _number(path: Path) -> int | None:
    return int(text) if (text := system_value(path)).isdigit() else None
