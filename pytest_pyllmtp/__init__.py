"""The `pyllmtp_benchmark` fixture. pytest loads this in every run, so pyllmtp is imported late."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pytest

_SUMMARY = pytest.StashKey[list[str]]()
_FIGURES = (
    "decode {decode_tps:.1f} tok/s, prefill {prompt_tps:.0f} tok/s, first token "
    "{first_token_seconds:.2f} s, acceptance {acceptance_rate:.0%}, {tokens_per_round:.2f} tokens "
    "a round"
)
_DISABLED = (
    "--benchmark-compare cannot compare while benchmarks are disabled. Run it without "
    "--benchmark-disable, and without pytest-xdist."
)
_NO_BASELINE = (
    "--benchmark-compare found no baseline for this test. Save one with --benchmark-autosave, on "
    "the code to compare with."
)


@pytest.fixture
def pyllmtp_benchmark(request: pytest.FixtureRequest) -> Callable[..., dict[str, float]]:
    """Call it with a model and `Engine` options. It fails if it is worse than a compared run."""
    if not hasattr(request.config, "_benchmarksession"):
        pytest.fail("This needs pytest-benchmark. Run `pip install 'pyllmtp[bench]'`.", False)
    from pyllmtp.bench import gate
    from pyllmtp.bench.changes import describe_changes

    benchmark = request.getfixturevalue("benchmark")
    if (compares := request.config.getoption("benchmark_compare")) and benchmark.disabled:
        pytest.fail(_DISABLED, pytrace=False)
    summary = request.config.stash.setdefault(_SUMMARY, [])

    def run(
        model: str | os.PathLike[str],
        *,
        prompts: Sequence[str] = (),
        max_tokens: int = 64,
        **options: Any,
    ) -> dict[str, float]:
        now = gate.measure(model, options, prompts, max_tokens, benchmark.pedantic)
        figures: dict[str, float] = now.pop("figures")
        benchmark.extra_info.update(figures, gate=now)
        summary.append(f"{request.node.name}: {_FIGURES.format(**figures)}")
        baselines, failures = list(_baselines(request)), list[str]()
        if compares and not baselines:
            pytest.fail(_NO_BASELINE, pytrace=False)
        for baseline in baselines:
            worse = gate.regressions(now, baseline)
            changes = describe_changes(*map(_facts, (baseline, now)))
            summary.append(f"  {changes}")
            if not gate.has_comparable_passes(baseline):
                summary.append(
                    "  This baseline counted fewer passes. Save a new one to compare them."
                )
            failures += [*worse.values(), changes] if worse else []
        if failures:
            pytest.fail("\n".join(failures), pytrace=False)
        return figures

    return run


def _baselines(request: pytest.FixtureRequest) -> Iterator[dict[str, Any]]:
    """This test's records in the runs that --benchmark-compare names."""
    session = request.config._benchmarksession  # type: ignore[attr-defined]
    for tests in session.compared_mapping.values():
        if record := tests.get(request.node.nodeid, {}).get("extra_info", {}).get("gate"):
            yield record


def _facts(record: dict[str, Any]) -> dict[str, Any]:
    return {"the model's fingerprint": record["model"], **record.get("setup", {})}


@pytest.hookimpl(tryfirst=True)  # pytest-benchmark's hook raises after --benchmark-compare-fail
def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if lines := config.stash.get(_SUMMARY, []):
        terminalreporter.section("pyllmtp", "-")
        terminalreporter.line("\n".join(lines))
