"""Searches, one at a time, the settings that cannot adapt while the engine runs."""

import os
import random
import statistics
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

from pyllmtp.bench.engines import ADAPTIVE, Ours, warm_up
from pyllmtp.bench.repetitions import in_order
from pyllmtp.bench.workloads import long_context
from pyllmtp.engine import Engine
from pyllmtp.errors import ModelLoadError, PlacementWarning, PyllmtpError
from pyllmtp.llama.cores import usable_threads
from pyllmtp.llama.devices import local_devices
from pyllmtp.load.engine_files import EngineFiles
from pyllmtp.load.plan import LoadPlan
from pyllmtp.load.resources import slot_size_of
from pyllmtp.options import EngineOptions, resolve

Settings = dict[str, Any]
_TYPICAL = 1000, 400  # prompt and answer tokens of the request whose time is the score
_MAX_PROMPT, _MAX_ANSWER = 4096, 256  # tokens of a trial
_SHAPE_THE_STATE = "cache_type_k", "flash_attn", "spec_type"
_GAIN = 1.02  # a change must be this much faster in each comparison
_COMPARISONS = 3
_OTHER_GAINS = {
    "flash_attn": 1.10,  # long contexts suffer more without it than a short trial shows
    "spec_type": 1 / _GAIN,  # drop the head, to free its memory, unless it is faster
}


@dataclass
class Trial:
    """Loads the model with some settings, and gives the seconds of a typical request.

    The request follows a history that nearly fills the context, if the user gave one. That history
    is prefilled once, and then read from `folder`.
    """

    files: EngineFiles
    fixed: Settings
    plan: LoadPlan  # with the fixed options alone
    folder: Path
    prompt_tokens: int = 128
    max_tokens: int = 24
    usual_warnings: Sequence[str] = ()

    def __call__(self, settings: Settings, seed: int) -> float:
        # All trials have the same context, or a change could win by giving some of it up.
        own = {"n_ctx": self.plan.n_ctx, "profile": False, "cache_dir": None, "cache_ram_mib": -1}
        with warnings.catch_warnings(action="ignore", category=PlacementWarning):
            ours = Ours(self.files, self.fixed | settings | own)
        with closing(ours):
            engine = ours.engine
            if not settings:
                self.usual_warnings = engine.placement_warnings
            if new := [
                text for text in engine.placement_warnings if text not in self.usual_warnings
            ]:
                raise ModelLoadError(new[0])
            warm_up(ours)
            history = self._history(engine, settings)
            room = engine.n_ctx - len(history)
            prompt = _text(engine, self.prompt_tokens, seed)[
                -max(room // 2, room - self.max_tokens) :
            ]
            request = {"temperature": 0, "ignore_eos": True, "cache_prompt": bool(history)}
            self.last = ours.run(history + prompt, self.max_tokens, ADAPTIVE, **request)
        return _TYPICAL[0] / self.last.prompt_tps + _TYPICAL[1] / self.last.decode_tps

    @property
    def history_tokens(self) -> int:
        if not resolve(EngineOptions, self.fixed)["n_ctx"]:
            return 0
        longest = slot_size_of(self.plan.options, self.plan.n_ctx)
        return max(0, longest - _MAX_PROMPT - _MAX_ANSWER)

    @property
    def fills_context(self) -> bool:
        """True if no request can be much longer than a trial."""
        n_ctx = resolve(EngineOptions, self.fixed)["n_ctx"]
        return bool(
            n_ctx and (self.history_tokens or n_ctx <= self.prompt_tokens + self.max_tokens)
        )

    def fit_into(self, seconds: float) -> None:
        """Size later trials to take about `seconds`, at the speeds of the last one."""
        least = _MAX_PROMPT if self.plan.n_host_expert_layers else 128  # as n_ubatch matters there
        self.prompt_tokens = int(min(max(self.last.prompt_tps * seconds / 2, least), _MAX_PROMPT))
        self.max_tokens = int(min(max(self.last.decode_tps * seconds / 2, 24), _MAX_ANSWER))

    def _history(self, engine: Engine, settings: Settings) -> list[int]:
        if not self.history_tokens:
            return []
        history = _text(engine, self.history_tokens, seed=-1)
        file = self.folder / "-".join(str(settings.get(name)) for name in _SHAPE_THE_STATE)
        if file.exists():
            engine.load_session(file)
        else:
            engine.generate(history, max_tokens=1)
            engine.save_session(file)
        return history


def _text(engine: Engine, n_tokens: int, seed: int) -> list[int]:
    workload = long_context(n_tokens + n_tokens // 50 + 8, 0)
    (messages,) = workload.requests(random.Random(seed), lambda text: len(engine.tokenize(text)))
    return engine.apply_template(messages).token_ids[-n_tokens:]


def candidates(trial: Trial, cache_types: list[str]) -> Iterator[Settings]:
    """The changes to try, those most likely to matter first."""
    plan, gpus = trial.plan, [device.name for device in local_devices() if "GPU" in device.kind]
    yield from _other_use_of_experts(plan)
    if gpus:
        yield from ({"devices": [name]} for name in [*gpus * (len(gpus) > 1), "none"])
    cores, threads = usable_threads(None), usable_threads(os.cpu_count())
    for count in sorted({cores // 2, cores * 3 // 4, cores - 1, threads} - {0, cores}):
        yield {"n_threads": count, "n_threads_batch": cores}
    yield from [{"n_threads_batch": threads}] * (threads != cores)
    if plan.files.head and trial.fills_context:  # a head gains more as the context grows
        yield {"spec_type": "ngram"}
    planned = plan.settings.n_ubatch
    for size in planned * 4, planned * 2, planned // 2, planned // 4:
        if 128 <= size <= trial.prompt_tokens and min(size, planned) < trial.prompt_tokens:
            yield {"n_ubatch": size}
    yield {"flash_attn": False}
    yield from ({"cache_type_k": kind, "cache_type_v": kind} for kind in cache_types)


def _other_use_of_experts(plan: LoadPlan) -> Iterator[Settings]:
    """Whole layers of experts if the plan chose the cache, and otherwise the cache."""
    if plan.settings.expert_cache:
        yield {"moe_cache_mib": 0}
    elif other := plan.with_expert_cache:
        moved = {"n_cpu_moe": other.n_cpu_moe} if other.n_cpu_moe else {}
        yield moved | {"moe_cache_mib": other.expert_cache >> 20}


def search(
    trial: Callable[[Settings, int], float],
    changes: list[Settings],
    deadline: float,
    report: Callable[[Settings, str], object],
) -> Iterator[Settings]:
    """Compare each change with the best settings so far, and yield those whenever they improve."""
    best: Settings = {}
    longest = 0.0
    for number, change in enumerate(changes):
        needed = max(_OTHER_GAINS.get(name, _GAIN) for name in change)
        gains: list[float] = []
        try:
            while len(gains) < _COMPARISONS and (not gains or gains[-1] > needed):
                if (started := perf_counter()) + longest > deadline:
                    break
                seed, seconds = _COMPARISONS * number + len(gains), {}
                for changed in in_order([True, False], len(gains)):
                    seconds[changed] = trial(best | change if changed else best, seed)
                gains.append(seconds[False] / seconds[True])
                longest = max(longest, perf_counter() - started)
        except PyllmtpError as error:
            report(change, f"cannot run: {error}")
            continue
        won = len(gains) > 1 and min(gains) > needed
        verdict = "kept" if won else "not kept"
        report(change, f"{statistics.median(gains):.2f}x, {verdict}" if gains else "no time left")
        if won:
            yield (best := best | change)
