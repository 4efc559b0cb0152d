"""Checks that one device gives right results, and measures what drafting gains on it."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, repeat
from typing import Any, Literal, NamedTuple

from pyllmtp.bench.repetitions import Spread, in_order
from pyllmtp.bench.teacher_forcing import N_ALTERNATIVES, Difference, TeacherForcing
from pyllmtp.draft.defaults import DEFAULT_SOURCES
from pyllmtp.draft.source import Draft, DraftSource, SequenceView, SourceLoader
from pyllmtp.engine import Engine
from pyllmtp.errors import ModelLoadError, PlacementWarning, PyllmtpError
from pyllmtp.llama import expert_matmuls
from pyllmtp.llama.context_params import ROPE_OPTIONS
from pyllmtp.load.kernel_choice import KernelChoice
from pyllmtp.options import MAX_DEPTH
from pyllmtp.results import Completion, Stats

_QUESTIONS = (
    "Write a Python function that merges two sorted lists, and explain how it works.",
    "Explain in a few paragraphs why the tides follow the moon.",
    "Write a shell script that deletes log files older than a week, with comments.",
    "Describe how a bicycle's gears work, for a curious child.",
)
# Runs are compared by the mean difference of their log-probabilities. A GPU rounds differently at
# each batch size, so the tolerance is a multiple of what that alone is measured to cause.
_MAX_ROUNDING, _ROUNDING_MARGIN = 0.2, 4
_MIN_TOLERANCE = 0.05
_EXACT_TOLERANCE = 0.001  # where the batch size made no difference at all
_WORST_MARGIN = 10  # a single position may differ by this many times the tolerance
_N_ANSWERS = 18  # about how many the checks generate
_MIN_TOKENS, _MAX_TOKENS = 16, 160  # in each
_ROLLBACK_DEPTHS = 3, MAX_DEPTH  # within a recurrent state's snapshots, and beyond them
_CPU_TOKENS = 32  # few, because a large model is slow there
# The reference on the CPU takes only the options that change the model's results.
_CPU_OPTIONS = {"n_ctx", "n_threads", "kernels", "lora", "override_kv", "flash_attn", *ROPE_OPTIONS}
_CPU_OPTIONS |= {"cache_type_k", "cache_type_v"}
_ON_CPU: dict[str, Any] = {"devices": "none", "spec_type": "none", "mmproj": None, "profile": False}


class Finding(NamedTuple):
    check: str
    verdict: Literal["ok", "warning", "FAILED", ""]  # empty for a measurement
    detail: str


class _ScriptedDrafts(DraftSource):
    """Drafts a known answer with a wrong token at the next of `wrong_places`."""

    name = "scripted"
    is_free = True

    def __init__(self) -> None:
        self.text: list[int] = []
        self.wrong_places: Iterator[int] = repeat(MAX_DEPTH)  # that is, nowhere

    def propose(self, sequences: Sequence[SequenceView], limit: int) -> Iterator[list[Draft]]:
        tokens = self.text[len(sequences[0].tokens) :][:limit]
        if (place := next(self.wrong_places)) < len(tokens):
            tokens[place] = abs(tokens[place] - 1)
        yield [Draft(tokens, [1.0] * len(tokens))]


def check_device(
    model: str, options: Mapping[str, Any], seconds: float
) -> Iterator[Finding | KernelChoice]:
    """Load the model with these options, and spend about `seconds` on the checks."""
    script = _ScriptedDrafts()
    loaders: list[SourceLoader] = [
        lambda _: script,
        *DEFAULT_SOURCES,
    ]  # a fixed depth takes the first
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", PlacementWarning)
            engine = Engine(model, draft_sources=loaders, **options)
        with engine:
            for warning in caught:
                yield Finding("Load", "warning", str(warning.message))
            yield from engine.gpu_kernels
            checks = _Checks(engine, script, options["devices"], seconds)
            yield from checks.run()
        if options["devices"] != ["none"]:  # only now, since memory may not hold the model twice
            yield _against_the_cpu(model, options, checks.prompt, checks.plain)
    except PyllmtpError as error:
        yield Finding("Run", "FAILED", str(error))


def _against_the_cpu(
    model: str, options: Mapping[str, Any], prompt: list[int], plain: Completion
) -> Finding:
    """The other checks compare a device with itself, so they miss a fault that is always there."""
    check = "Against the CPU"
    on_cpu: dict[str, Any] = {name: options[name] for name in options.keys() & _CPU_OPTIONS}
    try:
        engine = Engine(model, **on_cpu | _ON_CPU)
    except ModelLoadError as error:
        return Finding(check, "warning", f"nothing was compared. {error}")
    with engine:
        difference, _ = _forced(engine, prompt, plain, _CPU_TOKENS)
    return _judged(check, difference, _MAX_ROUNDING, "both without drafts")


class _Checks:
    def __init__(
        self, engine: Engine, script: _ScriptedDrafts, devices: list[str], seconds: float
    ) -> None:
        self._engine, self._script, self._devices = engine, script, devices
        self._prompts = [
            engine.apply_template([{"role": "user", "content": question}]).token_ids
            for question in _QUESTIONS
        ]
        self._tolerance = _MAX_ROUNDING
        self._n_tokens, self._n_expert_matmuls = 8, -expert_matmuls()
        speed = self._answer(self._prompts[0], n_max=0).stats.decode_tps
        self._n_expert_matmuls += expert_matmuls()
        self._n_tokens = min(max(int(seconds * speed / _N_ANSWERS), _MIN_TOKENS), _MAX_TOKENS)
        self.prompt = self._prompts[0]
        self.plain = self._answer(self.prompt, n_max=0, logprobs=N_ALTERNATIVES)

    def run(self) -> Iterator[Finding]:
        yield self._placement()
        self._script.text = self.prompt + self.plain.token_ids
        yield self._rounding()
        yield from self._rollback()
        self._script.text = []
        difference, stats = _forced(self._engine, self.prompt, self.plain)
        yield self._judged("Drafts on and off", difference, _acceptance(stats), stats.drafted)
        yield from self._cache_restore()
        yield from self._speed()

    def _answer(self, prompt: list[int], **request: Any) -> Completion:
        return _answer(self._engine, prompt, max_tokens=self._n_tokens, **request)

    def _placement(self) -> Finding:
        places = self._engine.tensor_devices()
        counts = Counter(places.values())
        detail = ", ".join(f"{count} tensors on {name}" for name, count in counts.most_common())
        if any("_exps" in name and place == "CPU" for name, place in places.items()):
            kernels = "our" if self._n_expert_matmuls else "ggml's"
            detail += f"; the experts on the CPU run on {kernels} kernels"
        used = {name.lower() for name in counts} | {"none"}
        if unused := [name for name in self._devices if name.lower() not in used]:
            return Finding("Placement", "FAILED", f"nothing is on {', '.join(unused)}: {detail}")
        return Finding("Placement", "ok", detail)

    def _rounding(self) -> Finding:
        """Verify drafts that are all right, so that nothing is rolled back."""
        difference, stats = _forced(self._engine, self.prompt, self.plain, n_max=7, adaptive=False)
        check = "Batches against single tokens"
        finding = self._judged(check, difference, _acceptance(stats), stats.accepted)
        rounding = difference.mean if finding.verdict == "ok" else _MAX_ROUNDING
        margin = max(_MIN_TOLERANCE, _ROUNDING_MARGIN * rounding)
        self._tolerance = margin if rounding else _EXACT_TOLERANCE
        return finding

    def _rollback(self) -> Iterator[Finding]:
        for depth in _ROLLBACK_DEPTHS:
            self._script.wrong_places = cycle([1, 0, 2, 5])
            request: dict[str, Any] = {"n_max": depth, "adaptive": False}
            difference, stats = _forced(self._engine, self.prompt, self.plain, **request)
            check, n_rejected = f"Rollback at depth {depth}", stats.drafted - stats.accepted
            yield self._judged(check, difference, _acceptance(stats), n_rejected)

    def _cache_restore(self) -> Iterator[Finding]:
        """Another conversation takes the slot, so the first must come back from host memory."""
        first, other = self._prompts[1], self._prompts[2][::-1]
        answer = self._answer(first, cache_prompt=True).token_ids
        self._engine.generate(other, max_tokens=1)
        prompts = {"next turn": first + answer + first[-8:], "same prompt": first}
        request: dict[str, Any] = {"cache_prompt": True, "logprobs": N_ALTERNATIVES}
        cached = {kind: self._answer(prompt, **request) for kind, prompt in prompts.items()}
        for kind, prompt in prompts.items():
            difference, _ = _forced(self._engine, prompt, cached[kind])
            n_cached = cached[kind].stats.cached_tokens
            note = f"{n_cached} of {len(prompt)} tokens were cached"
            yield self._judged(f"Cache restore, {kind}", difference, note, n_cached)

    def _speed(self) -> Iterator[Finding]:
        depths = {"Plain": 0, "Drafted": None}
        runs: dict[str, list[Stats]] = {name: [] for name in depths}
        for repetition, prompt in enumerate(self._prompts):
            for name in in_order(depths, repetition):
                runs[name].append(self._answer(prompt, n_max=depths[name]).stats)
        speeds = {name: [stats.decode_tps for stats in runs[name]] for name in depths}
        for name in depths:
            detail = f"{Spread.of(speeds[name]):.1f} tokens/s. {_round_times(runs[name])}"
            yield Finding(f"{name} decoding", "", detail)
        gain = Spread.of_ratios(speeds["Drafted"], speeds["Plain"])
        yield Finding("Drafted over plain", "", f"{gain}, on answers of {self._n_tokens} tokens")

    def _judged(self, check: str, difference: Difference, note: str, n_tested: int) -> Finding:
        """`n_tested` counts the tokens that took the path that the check is about."""
        finding = _judged(check, difference, self._tolerance, note)
        if finding.verdict == "ok" and not n_tested:
            return Finding(check, "warning", f"not tested, since {note}")
        return finding


def _answer(engine: Engine, prompt: list[int], **request: Any) -> Completion:
    defaults: dict[str, Any] = {"temperature": 0, "ignore_eos": True}
    defaults |= {"cache_prompt": False, "adaptive": True}
    return engine.generate(prompt, **defaults | request)


def _forced(
    engine: Engine,
    prompt: list[int],
    reference: Completion,
    max_tokens: int = _MAX_TOKENS,
    **request: Any,
) -> tuple[Difference, Stats]:
    forcing, n_tokens = TeacherForcing(reference), min(max_tokens, len(reference.token_ids))
    answer = _answer(engine, prompt, max_tokens=n_tokens, logits_processor=forcing, **request)
    return forcing.difference(), answer.stats


def _judged(check: str, difference: Difference, tolerance: float, note: str) -> Finding:
    n_tokens, mean, worst = difference
    is_right = mean <= tolerance and worst <= _WORST_MARGIN * tolerance  # false for NaN too
    detail = (
        f"over {n_tokens} tokens the log-probabilities are {mean:.3f} apart, and {worst:.3f} at "
        f"worst; {note}"
    )
    return Finding(check, "ok" if is_right else "FAILED", detail)


def _acceptance(stats: Stats) -> str:
    return f"{stats.accepted} of {stats.drafted} draft tokens were accepted"


def _round_times(runs: list[Stats]) -> str:
    n_rounds = sum(stats.rounds for stats in runs)
    total, *parts = (
        1000 * sum(getattr(stats, f"{part}_seconds") for stats in runs) / n_rounds
        for part in ("decode", "draft", "verify", "rollback")
    )
    return (
        "A round gives {:.2f} tokens in {:.2f} ms: draft {:.2f}, verify {:.2f}, rollback {:.2f}, "
        "sampling and the rest {:.2f}"
    ).format(sum(s.completion_tokens for s in runs) / n_rounds, total, *parts, total - sum(parts))
