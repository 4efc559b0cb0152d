"""The arguments of `Llama.set_cache`. Each stands for options of the prefix cache."""

import os
from dataclasses import dataclass
from typing import Any

_CAPACITY = 2 << 30


@dataclass(frozen=True)
class LlamaRAMCache:
    capacity_bytes: int = _CAPACITY

    def options(self) -> dict[str, Any]:
        return {"cache_ram_mib": self.capacity_bytes >> 20}


@dataclass(frozen=True)
class LlamaDiskCache:
    cache_dir: str | os.PathLike[str] = ".cache/llama_cache"
    capacity_bytes: int = _CAPACITY

    def options(self) -> dict[str, Any]:
        n_mib = max(1, self.capacity_bytes >> 20)
        return {"cache_dir": os.fspath(self.cache_dir), "cache_dir_mib": n_mib}


LlamaCache = LlamaRAMCache
