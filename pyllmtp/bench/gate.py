"""The regression gate. Times drift, so it compares counts, and ratios taken within one run."""

import os
import random
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from statistics import median
from typing import Any, Protocol

import psutil

from pyllmtp.bench.engines import ADAPTIVE, OFF, Ours, Sample, warm_up
from pyllmtp.bench.repetitions import Spread, in_order
from pyllmtp.bench.sensors import free_gpu_memory, host_memory
from pyllmtp.bench.workloads import workloads
from pyllmtp.errors import InvalidOptionError
from pyllmtp.llama.devices import backend_features
from pyllmtp.llama.model import choose_kernels
from pyllmtp.load.engine_files import EngineFiles, find_with_profile
from pyllmtp.load.machine import machine
from pyllmtp.models.locate import Name
from pyllmtp.options import EngineOptions, resolve, spec_types

# Version 1 has only `model`, `counts` and `ratios`. Before version 3, `passes` left out draft steps
# and the verifies on a device.
VERSION = 3
Record = dict[str, Any]

COUNT_SLACK = 0.03  # counts do not depend on time, and differ only at a near-tie
RATIO_SLACK = 0.2
_FIXED_DEPTH, _COUNTED_REQUESTS, _REPETITIONS = "3", 3, 7
_COUNTS = {
    "passes": "passes of the model and its drafter",
    "rounds": "rounds",
    "accepted": "accepted draft tokens",
}
_RATIOS = {
    "drafting": "the speed of drafting over plain decoding",
    "kernels": "the speed of our kernels over ggml's",
}


class Timer(Protocol):
    """pytest-benchmark's `pedantic`: in each round it calls `setup`, and then times `target`."""

    def __call__(
        self, target: Callable[[], None], *, setup: Callable[[], None], rounds: int
    ) -> object: ...


def measure(
    model: Name, given: Mapping[str, Any], prompts: Sequence[str], max_tokens: int, timer: Timer
) -> Record:
    """`timer` gets only the requests with the caller's own options."""
    if isinstance(prompts, str):
        raise InvalidOptionError("prompts takes a list of texts.")
    files, tuned = find_with_profile(model, {"n_ctx": 2048, **given})
    options = resolve(EngineOptions, tuned)
    can_draft = bool(options["n_max"]) and spec_types(options) != {"none"}
    depth, free_before = _FIXED_DEPTH if can_draft else OFF, free_gpu_memory()
    with ExitStack() as stack:
        warm_up(ours := stack.enter_context(closing(Ours(files, tuned))))
        work = _Work(ours, prompts, max_tokens)
        record: Record = {"version": VERSION, "model": files.model.fingerprint}
        record |= _counts(work, ours, depth)
        record["setup"] = setup = _setup(ours, options, given)
        setup |= {
            "drafting": can_draft,
            "max_tokens": max_tokens,
            "prompts": _checksum(work.prompts),
        }
        memory = {
            "peak_host_bytes": host_memory(os.getpid()),
            "peak_gpu_bytes": max(0, free_before - free_gpu_memory()),
        }
        runs = {"timed": (ours, ADAPTIVE), "plain": (ours, OFF)}
        if setup["kernels"] != "stock" and _fits_twice(files, setup["placement"]):
            stock = stack.enter_context(closing(Ours(files, tuned | {"kernels": "stock"})))
            warm_up(stock)
            runs |= {"ours": (ours, depth), "stock": (stock, depth)}
        samples = work.in_turns(runs, timer)
    return record | {"ratios": _ratios(samples), "figures": _figures(samples["timed"]) | memory}


def regressions(now: Record, baseline: Record) -> dict[str, str]:
    """A sentence for each figure that got worse, by the figure's name."""
    if baseline["version"] > VERSION:
        raise InvalidOptionError(
            "The baseline is from a newer pyllmtp. Upgrade, or save a new one."
        )
    return dict(_regressions(now, baseline))


def has_comparable_passes(baseline: Record) -> bool:
    return bool(baseline["version"] >= 3)


def _regressions(now: Record, baseline: Record) -> Iterator[tuple[str, str]]:
    # Another model, or a near-tie that falls the other way, gives another text to draft.
    same_text = all(now[key] == baseline.get(key, now[key]) for key in ("model", "text"))
    for name, what in _COUNTS.items():
        if name == "passes" and not has_comparable_passes(baseline):
            continue
        was, count = baseline["counts"][name], now["counts"][name]
        worse_by = was - count if name == "accepted" else count - was
        if worse_by > (COUNT_SLACK if same_text else RATIO_SLACK) * was:
            yield name, f"The {what} went from {was} to {count}."
    for name in baseline["ratios"].keys() & now["ratios"].keys():
        was, ratio = baseline["ratios"][name], now["ratios"][name]
        if ratio < (1 - RATIO_SLACK) * was:
            yield name, f"{_RATIOS[name].capitalize()} fell from {was:.2f}x to {ratio:.2f}x."
    before = baseline.get("setup", {})
    if before.get("drafting", True) and not now["setup"]["drafting"]:
        yield "drafting", "Drafting is off."
    had_kernels = before["kernels"] != "stock" if before else baseline["ratios"]["kernels"] > 1.1
    if had_kernels and now["setup"]["kernels"] == "stock":
        yield "kernels", "Our CPU kernels are off."


class _Work:
    def __init__(self, ours: Ours, texts: Sequence[str], max_tokens: int) -> None:
        coding = next(workload for workload in workloads(True, [], 0) if workload.name == "coding")
        chats = [[{"role": "user", "content": text}] for text in texts] or [
            coding.requests(random.Random(seed), len)[0] for seed in range(_REPETITIONS + 1)
        ]
        self.prompts = [ours.engine.apply_template(chat).token_ids for chat in chats]
        self._max_tokens = max_tokens

    def run(self, engine: Ours, depth: str, repetition: int) -> Sample:
        prompt = self.prompts[repetition % len(self.prompts)]
        request = {"temperature": 0, "ignore_eos": True, "cache_prompt": False}
        return engine.run(prompt, self._max_tokens, depth, **request)

    def in_turns(
        self, runs: Mapping[str, tuple[Ours, str]], timer: Timer
    ) -> dict[str, list[Sample]]:
        samples: dict[str, list[Sample]] = {name: [] for name in runs}
        queue = deque((name, r + 1) for r in range(_REPETITIONS) for name in in_order(runs, r))

        def run_next() -> None:
            name, repetition = queue.popleft()
            samples[name].append(self.run(*runs[name], repetition))

        def run_untimed() -> None:
            while queue and queue[0][0] != "timed":
                run_next()

        timer(run_next, setup=run_untimed, rounds=_REPETITIONS)
        run_untimed()
        return samples


def _counts(work: _Work, ours: Ours, depth: str) -> Record:
    """At a fixed depth, nothing here depends on time."""
    before = ours.engine.n_decodes
    samples = [work.run(ours, depth, repetition) for repetition in range(_COUNTED_REQUESTS)]
    counts = {
        "passes": ours.engine.n_decodes - before,
        "rounds": sum(sample.rounds for sample in samples),
        "accepted": sum(sample.accepted for sample in samples),
    }
    return {"counts": counts, "text": _checksum([sample.text_checksum for sample in samples])}


def _checksum(numbers: object) -> int:
    return zlib.crc32(repr(numbers).encode())


def _setup(ours: Ours, options: EngineOptions, given: Mapping[str, Any]) -> Record:
    engine = ours.engine
    drafter = engine.drafter_path or engine.head_path
    return machine() | {
        "kernels": choose_kernels(options["kernels"]),
        "back ends": backend_features(),
        "model": engine.path.name,
        "drafter": drafter and drafter.name,
        "placement": {
            f"tensors on {device}": count
            for device, count in Counter(engine.tensor_devices().values()).items()
        },
        "options": {name: str(value) for name, value in given.items() if name != "kernels"},
    }


def _fits_twice(files: EngineFiles, placement: Mapping[str, int]) -> bool:
    is_on_cpu = placement.keys() == {"tensors on CPU"}
    size = sum(files.model.tensor_bytes.values())
    return is_on_cpu and psutil.virtual_memory().available > 2 * size


def _ratios(samples: Mapping[str, list[Sample]]) -> dict[str, float]:
    decode = ([sample.decode_tps for sample in samples[name]] for name in ("timed", "plain"))
    totals = ([s.total_seconds for s in samples.get(name, ())] for name in ("stock", "ours"))
    spreads = {"drafting": Spread.of_ratios(*decode), "kernels": Spread.of_ratios(*totals)}
    return {name: spread.median for name, spread in spreads.items() if spread}


def _figures(samples: Sequence[Sample]) -> dict[str, float]:
    def total(name: str) -> int:
        return sum(getattr(sample, name) for sample in samples)

    speeds = "decode_tps", "prompt_tps", "first_token_seconds"
    return {name: median(getattr(sample, name) for sample in samples) for name in speeds} | {
        "acceptance_rate": total("accepted") / max(1, total("drafted")),
        "tokens_per_round": total("completion_tokens") / max(1, total("rounds")),
    }
