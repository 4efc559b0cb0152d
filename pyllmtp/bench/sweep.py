"""Models, devices, caches, batch sizes and depths, in alternation. One is loaded at a time."""

import random
import secrets
import statistics
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from itertools import product, zip_longest
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from pyllmtp.bench.engines import (
    NGRAM,
    OFF,
    BenchEngine,
    Ours,
    Sample,
    Theirs,
    warm_up,
)
from pyllmtp.bench.peer import peer_name
from pyllmtp.bench.repetitions import in_order
from pyllmtp.bench.sensors import EnergyMeter, free_gpu_memory, host_memory
from pyllmtp.bench.workloads import Workload
from pyllmtp.engine import Engine
from pyllmtp.load.engine_files import EngineFiles
from pyllmtp.options import EngineOptions, resolve, spec_types

US = "pyllmtp"
SETUP_FIELDS = "model", "device", "cache", "n_ubatch"  # of a row


class RowKey(NamedTuple):
    model: str
    device: str
    cache: str
    workload: str
    context: int
    engine: str
    depth: str
    n_ubatch: str = ""  # if the sweep varies it

    @property
    def task(self) -> "RowKey":
        """What the rows that are compared with this one have in common."""
        return self._replace(engine="", depth="")


@dataclass(frozen=True)
class Setup:
    model: str  # a label
    files: EngineFiles
    device: str
    cache: str
    n_ubatch: str
    options: dict[str, Any]

    @property
    def path(self) -> Path:
        return self.files.model.path

    @property
    def key(self) -> tuple[str, str, str, str]:
        return self.model, self.device, self.cache, self.n_ubatch


@dataclass(frozen=True)
class Entry:
    """The depths that one load can run: all of them for pyllmtp, and one for a peer."""

    setup: Setup
    binary: Path | None
    depths: list[str]
    workloads: list[Workload]


@dataclass
class Sweep:
    models: list[str]
    devices: list[str]
    cache_types: list[str]
    ubatches: list[str]  # an empty one is left to the options
    depths: list[str]
    workloads: list[Workload]
    repetitions: int
    sampling: dict[str, Any]
    peers: list[Path]
    options: dict[str, Any]
    seed: int = field(default_factory=lambda: secrets.randbits(31))

    def __post_init__(self) -> None:
        self._entries = [entry for setup in self._setups() for entry in self._entries_of(setup)]
        self._prompts: dict[tuple[Any, ...], list[list[int]]] = {}
        self._heads: dict[tuple[str, ...], Path | None] = {}  # those our engines loaded

    @property
    def size(self) -> int:
        return self.repetitions * sum(len(e.depths) * len(e.workloads) for e in self._entries)

    def run(self) -> Generator[tuple[RowKey, dict[str, Any]], None, None]:
        for repetition in range(self.repetitions):
            for entry in in_order(self._entries, repetition):
                yield from self._run_entry(entry, repetition)

    def _setups(self) -> Iterator[Setup]:
        longest = max(w.prompt_tokens + w.max_tokens for w in self.workloads) + 64
        fixed = [int(depth) for depth in self.depths if depth.isdigit()]
        found: dict[str, EngineFiles] = {}
        varied = self.models, self.devices, self.cache_types, self.ubatches
        for model, device, cache, n_ubatch in product(*varied):
            # No workload has images, and a projector would count as our memory but not a peer's.
            options = {"n_ctx": longest, "profile": False, "mmproj": None} | self.options
            options |= {"devices": device.replace("+", ",")} if device != "auto" else {}
            if cache != options.get("cache_type_k") or len(self.cache_types) > 1:
                options |= {"cache_type_k": cache, "cache_type_v": cache}
            options |= {"n_ubatch": n_ubatch} if n_ubatch else {}
            checked = resolve(EngineOptions, options)
            if model not in found:
                found[model] = EngineFiles.find(model, checked)
            options = {name: value for name, value in checked.items() if name in options}
            options["n_max"] = max([checked["n_max"], *fixed])
            twins = sum(Path(other).name == Path(model).name for other in self.models) > 1
            label = model if twins else found[model].model.path.stem
            yield Setup(label, found[model], device, cache, n_ubatch, options)

    def _entries_of(self, setup: Setup) -> Iterator[Entry]:
        # With no head or drafter, every fixed depth is plain decoding. Adaptive still has lookup.
        can_draft = setup.files.drafts_often
        depths = [depth if can_draft or not depth.isdigit() else OFF for depth in self.depths]
        if spec_types(resolve(EngineOptions, setup.options)) == {"none"}:
            depths = [OFF]
        yield Entry(setup, None, list(dict.fromkeys(depths)), self.workloads)
        edits = [workload for workload in self.workloads if workload.name == "edit"]
        drafting = [depth for depth in self.depths if depth.isdigit() and setup.files.head]
        for binary in self.peers:
            for depth in OFF, *drafting:
                yield Entry(setup, binary, [depth], self.workloads)
            if edits and peer_name(binary) == "llama-server":
                yield Entry(setup, binary, [NGRAM], edits)

    def _run_entry(self, entry: Entry, repetition: int) -> Iterator[tuple[RowKey, dict[str, Any]]]:
        setup, free, started = entry.setup, free_gpu_memory(), perf_counter()
        engine: BenchEngine
        if entry.binary:
            depth, head = entry.depths[0], self._heads[setup.key]
            if depth.isdigit() and not head:
                return  # our engine left out the head that was found, and has said why
            options = setup.options | {"draft_model": None if head == setup.path else head}
            engine = Theirs(
                entry.binary, setup.path, options, depth, self.sampling["temperature"] > 0
            )
        else:
            engine = ours = Ours(setup.files, setup.options)
            self._heads[setup.key] = ours.engine.head_path
        load_seconds = perf_counter() - started
        with closing(engine):
            if not entry.binary:
                self._write_prompts(setup, ours.engine)
            warm_up(engine)
            for workload, depth in product(entry.workloads, in_order(entry.depths, repetition)):
                # A conversation is cached, so each depth needs its own.
                own = depth if workload.name == "agent" and not entry.binary else self.depths[0]
                prompts = self._prompts[setup.path, workload.label, repetition, own]
                figures = self._measure(engine, workload, prompts, depth, repetition)
                figures |= {"load_seconds": load_seconds, "host_bytes": host_memory(engine.pid)}
                figures["gpu_bytes"] = max(0, free - free_gpu_memory())
                name = peer_name(entry.binary) if entry.binary else US
                where = setup.model, setup.device, setup.cache, workload.name, workload.context
                yield RowKey(*where, name, depth, setup.n_ubatch), figures

    def _write_prompts(self, setup: Setup, engine: Engine) -> None:
        """For all repetitions at once. Our engine runs first, so the peers find them ready."""
        for workload, repetition in product(self.workloads, range(self.repetitions)):
            for own in [*self.depths, OFF] if workload.name == "agent" else self.depths[:1]:
                if (key := (setup.path, workload.label, repetition, own)) not in self._prompts:
                    rng = random.Random(f"{self.seed} {key[1:]}")
                    requests = workload.requests(rng, lambda text: len(engine.tokenize(text)))
                    self._prompts[key] = [engine.apply_template(r).token_ids for r in requests]

    def _measure(
        self,
        engine: BenchEngine,
        workload: Workload,
        prompts: list[list[int]],
        depth: str,
        repetition: int,
    ) -> dict[str, Any]:
        request = self.sampling | {"seed": repetition, "cache_prompt": len(prompts) > 1}
        started = perf_counter()
        with EnergyMeter() as meter:
            samples = [engine.run(p, workload.max_tokens, depth, **request) for p in prompts]
        sample, figures = _combined(samples), dict[str, Any]()
        if joules := sum(meter.joules.values()):
            watts = {source: j / (perf_counter() - started) for source, j in meter.joules.items()}
            figures = {"watts": sum(watts.values()), "watts_by_source": watts}
            figures["tokens_per_joule"] = sample.completion_tokens / joules
        return asdict(sample) | figures


def _combined(samples: list[Sample]) -> Sample:
    """A conversation's totals. Its first-token time is that of the turns after the first."""
    positions = zip_longest(*(sample.accepted_per_position for sample in samples), fillvalue=0)
    counts = "total_seconds", "completion_tokens", "drafted", "accepted", "rounds"
    totals: dict[str, Any] = {name: sum(getattr(s, name) for s in samples) for name in counts}
    return replace(
        samples[-1],
        first_token_seconds=statistics.median(
            s.first_token_seconds for s in samples[1:] or samples
        ),
        prompt_tps=statistics.median(s.prompt_tps for s in samples),
        decode_tps=statistics.harmonic_mean([s.decode_tps for s in samples if s.decode_tps] or [0]),
        accepted_per_position=list(map(sum, positions)),
        **totals,
    )
