"""pyllmtp or a peer, loaded and warm, and what one request to it measures."""

import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any, Protocol

from pyllmtp.bench.peer import Peer, best_flags
from pyllmtp.engine import Engine
from pyllmtp.llama.cores import usable_threads
from pyllmtp.results import Completion

OFF, ADAPTIVE, NGRAM = "off", "adaptive", "ngram"  # a depth is one of these, or a number as text
_WARM_UP = list(range(500, 532))
_PEER_BATCH = 2048  # its default n_batch, which would cap a larger n_ubatch
_SHARED_FLAGS = {
    "n_ctx": "-c",
    "n_parallel": "-np",
    "n_threads_batch": "-tb",
    "n_batch": "-b",
    "n_ubatch": "-ub",
    "cache_type_k": "-ctk",
    "cache_type_v": "-ctv",
    "n_gpu_layers": "-ngl",
    "n_cpu_moe": "--n-cpu-moe",
    "moe_cache_mib": "--moe-cache-mib",
    "override_tensor": "-ot",
    "tensor_split": "-ts",
    "devices": "-dev",
    "draft_model": "-md",
    "rpc": "--rpc",
}


@dataclass
class Sample:
    first_token_seconds: float
    total_seconds: float
    prompt_tokens: int
    completion_tokens: int
    prompt_tps: float
    decode_tps: float
    drafted: int = 0
    accepted: int = 0
    rounds: int = 0
    accepted_per_position: list[int] = field(default_factory=list)
    drafted_by_source: dict[str, int] = field(default_factory=dict)
    accepted_by_source: dict[str, int] = field(default_factory=dict)
    text_checksum: int = 0


class BenchEngine(Protocol):
    pid: int

    def run(self, prompt: list[int], max_tokens: int, depth: str, **request: Any) -> Sample: ...
    def close(self) -> None: ...


class Ours:
    def __init__(self, model: str | os.PathLike[str], options: Mapping[str, Any]) -> None:
        self.engine, self.pid = Engine(model, **options), os.getpid()

    def run(self, prompt: list[int], max_tokens: int, depth: str, **request: Any) -> Sample:
        if depth != ADAPTIVE:
            request |= {"n_max": 0 if depth == OFF else int(depth), "adaptive": False}
        started = perf_counter()
        stream = self.engine.stream(prompt, max_tokens=max_tokens, **request)
        first = next(stream)
        first_token = perf_counter() - started
        answer = Completion.of([first, *stream])
        stats = answer.stats
        return Sample(
            first_token,
            perf_counter() - started,
            stats.prompt_tokens,
            stats.completion_tokens,
            stats.prompt_tps,
            stats.decode_tps,
            stats.drafted,
            stats.accepted,
            stats.rounds,
            stats.accepted_per_position,
            stats.drafted_by_source,
            stats.accepted_by_source,
            zlib.crc32(answer.text.encode()),
        )

    def close(self) -> None:
        self.engine.close()


class Theirs:
    """A peer's depth is fixed when it starts."""

    def __init__(
        self,
        binary: Path,
        model: Path,
        options: Mapping[str, Any],
        depth: str,
        sampled: bool,
        *more: object,
    ) -> None:
        flags = best_flags(binary, int(depth) if depth.isdigit() else 0, sampled)
        flags += ["--spec-type", "ngram-simple"] * (depth == NGRAM)
        flags += ["-t", str(usable_threads(options.get("n_threads")))]
        flags += ["--cpu-moe"] * bool(options.get("cpu_moe"))
        if isinstance(options.get("flash_attn"), bool):
            flags += ["-fa", "on" if options["flash_attn"] else "off"]
        for name, flag in _SHARED_FLAGS.items():
            value = options.get(name)
            if value is not None and (name != "draft_model" or depth.isdigit()):
                flags += [
                    flag,
                    ",".join(map(str, value)) if isinstance(value, list) else str(value),
                ]
        if not options.get("n_batch") and (options.get("n_ubatch") or 0) > _PEER_BATCH:
            flags += ["-b", str(options["n_ubatch"])]
        self.peer = Peer(binary, model, *flags, *more)
        self.pid = self.peer.process.pid

    def run(self, prompt: list[int], max_tokens: int, depth: str = "", **request: Any) -> Sample:
        t = self.peer.timings(prompt, max_tokens, **request)
        prompt_seconds, decode_seconds = t["prompt_ms"] / 1000, t["predicted_ms"] / 1000
        written, accepted = int(t["predicted_n"]), int(t.get("draft_n_accepted", 0))
        return Sample(
            prompt_seconds,  # its first token comes out of the prompt's last batch
            prompt_seconds + decode_seconds,
            len(prompt),
            written,
            t["prompt_n"] / prompt_seconds,
            (written - 1) / decode_seconds if written > 1 else 0.0,
            int(t.get("draft_n", 0)),
            accepted,
            written - accepted,
        )

    def close(self) -> None:
        self.peer.close()


def warm_up(engine: BenchEngine) -> None:
    """Run a short request, so that the weights are in memory and the GPU's kernels loaded."""
    engine.run(_WARM_UP, 24, ADAPTIVE, temperature=0, ignore_eos=True, cache_prompt=False)
