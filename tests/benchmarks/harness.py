"""What the benchmarks share: a workload, and timing our defaults and a peer in alternation."""

import functools
import itertools
import os
import random
import statistics
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from time import perf_counter, sleep

import psutil
import pytest

from pyllmtp import Engine
from pyllmtp.bench.engines import ADAPTIVE, OFF, Ours, Theirs, warm_up
from pyllmtp.bench.repetitions import Spread, in_order
from pyllmtp.llama.model import choose_kernels
from pyllmtp.models.demo import converted
from pyllmtp.models.file import ModelFile
from pyllmtp.system.storage import cache_folder
from tests.benchmarks.memory_limit import bytes_a_second
from tests.conftest import user
from tests.peer import llama_server

THREADS = int(os.environ.get("BENCH_THREADS", 2))
REPETITIONS = int(os.environ.get("BENCH_REPETITIONS", 5))
KERNELS = choose_kernels(os.environ.get("BENCH_KERNELS", "auto"))
DEPTHS = OFF, "1", "2", "3", "4"
QUESTIONS = [  # for real models, which loop on random tokens
    "Explain how vaccines train the immune system.",
    "Write a Python function that merges two sorted lists, with tests.",
    "Tell a short story about a lighthouse keeper.",
    "What were the causes of the French Revolution?",
    "Write a bash script that backs up a folder each night.",
    "A train goes 120 km in 90 minutes. Work out its speed, step by step.",
]
MAX_PAGE_FAULTS = 100  # in one repetition


def ik_server():
    if not os.environ.get("IK_LLAMA_SERVER"):
        pytest.skip("set IK_LLAMA_SERVER to the path of ik_llama.cpp's llama-server")
    return Path(os.environ["IK_LLAMA_SERVER"])


def other_python():
    if not os.environ.get("OTHER_PYTHON"):
        pytest.skip("set OTHER_PYTHON to an interpreter that has another version of pyllmtp")
    return os.environ["OTHER_PYTHON"]


@dataclass
class Work:
    model: object
    tokens: int
    temperature: float = 0.0
    n_ctx: int = 2048
    cache: str = "f16"
    prompt_tokens: int = 32
    request: dict = field(default_factory=lambda: {"ignore_eos": True})
    more_options: dict = field(default_factory=dict)

    @functools.cached_property
    def bytes_per_token(self):
        """Without a head's."""
        file = ModelFile.read(self.model)
        heads = tuple(f"blk.{layer}." for layer in file.head_layers)
        trunk = {
            name: size for name, size in file.tensor_bytes.items() if not name.startswith(heads)
        }
        return replace(file, tensor_bytes=trunk).bytes_read_per_token

    def prompt(self, repetition):
        return random.Random(repetition).choices(range(1000, 30_000), k=self.prompt_tokens)

    def sampling(self, repetition):
        """llama-server's defaults are ours, and `cache_prompt=False` keeps the runs apart."""
        return {
            "temperature": self.temperature,
            "seed": repetition,
            "cache_prompt": False,
        } | self.request

    def options(self):
        caches = {"cache_type_k": self.cache, "cache_type_v": self.cache}
        return {"n_ctx": self.n_ctx, "n_threads": THREADS} | caches | self.more_options

    def ours(self, **options):
        warm_up(ours := Ours(self.model, self.options() | {"kernels": KERNELS} | options))
        return closing(ours)

    def theirs(self, depth, *flags, binary=llama_server):
        sampled = self.temperature > 0
        warm_up(theirs := Theirs(binary(), self.model, self.options(), depth, sampled, *flags))
        return closing(theirs)

    def run(self, engine, repetition, depth=ADAPTIVE):
        return engine.run(self.prompt(repetition), self.tokens, depth, **self.sampling(repetition))

    def answer(self, ours, repetition, **request):
        request = self.sampling(repetition) | request
        return ours.engine.generate(self.prompt(repetition), max_tokens=self.tokens, **request)


class Questions(Work):
    def ask(self, questions):
        with Engine(self.model, n_ctx=256) as engine:
            self.prompts = [engine.apply_template([user(q)]).token_ids for q in questions]
        return self

    def prompt(self, repetition):
        return self.prompts[repetition % len(self.prompts)]


def smollm2(size):
    """The real model, in Q8_0 and with no head."""
    path = cache_folder() / f"test-models/smollm2-{size.lower()}.gguf"
    return converted(f"HuggingFaceTB/SmolLM2-{size}-Instruct", path)


def best_depth(benchmark, start, speed, depths=DEPTHS):
    """The peer's fastest depth, by `speed` on one run of each."""
    speeds = benchmark.extra_info["scouted"] = {}
    for depth in depths:
        with start(depth) as peer:
            speeds[depth] = round(speed(peer), 2)
    return max(speeds, key=speeds.get)


def interleaved(benchmark, repetitions=REPETITIONS, **engines):
    """Each engine's figure for each repetition."""
    figures = {name: [] for name in engines}

    def repeat_once():
        repetition = len(next(iter(figures.values())))
        for name in in_order(engines, repetition):
            figures[name].append(engines[name](repetition + 1))

    benchmark.pedantic(repeat_once, rounds=repetitions)
    benchmark.extra_info["medians"] = {
        n: round(statistics.median(f), 3) for n, f in figures.items()
    }
    return figures


def ratio(benchmark, name, top, bottom):
    spread = Spread.of_ratios(top, bottom)
    benchmark.extra_info[name] = format(spread)
    return spread.median


def against_plain(benchmark, work, repetitions, **options):
    """Whole requests, prompt included, against an engine that has no drafter loaded."""
    texts = {}

    def runner(engine):
        def run(repetition):
            started = perf_counter()
            out = work.answer(engine, repetition)
            assert texts.setdefault(repetition, out.token_ids) == out.token_ids
            return len(out.token_ids) / (perf_counter() - started)

        return run

    with work.ours(**options) as drafting, work.ours(spec_type="none") as plain:
        speeds = interleaved(benchmark, repetitions, drafting=runner(drafting), plain=runner(plain))
    return ratio(benchmark, "over plain", speeds["drafting"], speeds["plain"])


def major_page_faults(engines):
    """How often these engines' processes have waited for a page from disk."""
    lines = (Path(f"/proc/{engine.pid}/stat").read_text() for engine in engines)
    return sum(int(line.rpartition(")")[2].split()[9]) for line in lines)


def decode_speeds_from_memory(work, engines, repetition):
    """Each engine's speed on one prompt, with no weights read from disk, and the memory's limit.

    That is the speed of a plain read of each token's weights, which only drafts can exceed.

    When the copies of a model nearly fill the memory, the system evicts those that are mapped. A
    run then times the disk, so all engines run again, on a prompt that none of them has seen.
    """
    for prompt in range(repetition, repetition + 400, 100):
        sleep(0.3)  # an engine's threads spin for a while after its last pass
        before, read = major_page_faults(engines.values()), bytes_a_second(THREADS, n_reads=3)
        names = in_order(engines, repetition)
        speeds = {name: work.run(engines[name], prompt).decode_tps for name in names}
        if major_page_faults(engines.values()) - before <= MAX_PAGE_FAULTS:
            return speeds | {"limit": read / work.bytes_per_token}
    pytest.fail(f"{len(engines)} copies of this model do not fit in memory")


def over_the_best_depth(benchmark, work, ours, start_peer, depths=DEPTHS[:4]):
    """The peer's best depth, and our decode speed over it: the lowest of the median ratios.

    A peer's depth is fixed at launch. As many peers as fit in memory are loaded at a time.
    """
    size = work.model.stat().st_size
    held = max(size, psutil.Process(ours.pid).memory_info().rss)  # with any repacked experts
    at_once = max(1, int((0.85 * psutil.virtual_memory().total - held) // (size + 2**30)))
    groups = [depths[i : i + at_once] for i in range(0, len(depths), at_once)]
    spreads, our_speeds, limits = {}, [], []

    def run_all_groups():
        for first, group in zip(itertools.count(1, REPETITIONS), groups, strict=False):
            with ExitStack() as stack:
                engines = {depth: stack.enter_context(start_peer(depth)) for depth in group}
                engines["ours"] = ours
                # Untimed, since the peers' loads may have evicted our mapped weights.
                work.run(ours, 1000 + first)
                repetitions = range(first, first + REPETITIONS)
                runs = [decode_speeds_from_memory(work, engines, r) for r in repetitions]
            speeds = {name: [run[name] for run in runs] for name in runs[0]}
            spreads.update({d: Spread.of_ratios(speeds["ours"], speeds[d]) for d in group})
            our_speeds.extend(speeds["ours"]), limits.extend(speeds["limit"])

    benchmark.pedantic(run_all_groups, rounds=1)
    benchmark.extra_info |= {f"over depth {d}": format(spread) for d, spread in spreads.items()}
    benchmark.extra_info["our tokens a second"] = round(statistics.median(our_speeds), 1)
    ratio(benchmark, "of the memory limit", our_speeds, limits)
    best = min(spreads, key=lambda depth: spreads[depth].median)
    return best, spreads[best].median
