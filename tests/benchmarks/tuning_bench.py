"""What `pyllmtp tune` finds, against a sweep of every combination and from a bad start."""

import functools
import os
import statistics
from dataclasses import replace
from itertools import product

import pytest

from pyllmtp.cli import main
from pyllmtp.llama.cores import usable_cores, usable_threads
from pyllmtp.load.profile import with_profile
from pyllmtp.models.file import ModelFile
from tests.bench.test_tuning import trial_of
from tests.benchmarks.harness import interleaved, ratio
from tests.makers import synthetic


def test_the_tuned_profile_against_a_full_sweep(benchmark, tmp_path):
    model, cores = synthetic("0.8b"), usable_cores()
    assert main(["tune", "-m", str(model), "-c", "2048", "--budget", "90"]) == 0
    tuned = with_profile(ModelFile.read(model), {})
    axes = {
        "n_threads": {max(1, cores // 2), cores},
        "n_ubatch": (128, 512),
        "flash_attn": ("auto", False),
        "spec_type": ("auto", "ngram"),
    }
    grid = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    trial = replace(trial_of(model, tmp_path, n_ctx=2048), prompt_tokens=256, max_tokens=64)
    usual = {"n_threads": cores, "n_ubatch": 512, "flash_attn": "auto", "spec_type": "auto"}
    # Leave the tuned settings out of the sweep, or they would be compared with themselves.
    others = [settings for settings in grid if settings != usual | tuned]
    # The sweep's winner is partly lucky, so its best two are measured again beside the profile.
    finalists = sorted(others, key=lambda settings: trial(settings, 0))[:2]
    rivals = {str(settings): functools.partial(trial, settings) for settings in finalists}
    seconds = interleaved(benchmark, tuned=functools.partial(trial, tuned), **rivals)
    best = min(rivals, key=lambda name: statistics.median(seconds[name]))
    benchmark.extra_info["tuned"] = tuned
    assert ratio(benchmark, f"of the speed of {best}", seconds[best], seconds["tuned"]) >= 0.97


@pytest.mark.skipif(usable_threads(os.cpu_count()) < 2, reason="one thread is right here")
def test_tune_repairs_a_bad_start(benchmark, monkeypatch, tmp_path):
    """The defaults see only one core, as when a virtual machine misreports its topology."""
    monkeypatch.setattr("pyllmtp.llama.cores.usable_cores", lambda *_: 1)
    model = synthetic("0.8b")
    assert main(["tune", "-m", str(model), "-c", "2048", "--budget", "45"]) == 0
    tuned = benchmark.extra_info["tuned"] = with_profile(ModelFile.read(model), {})
    assert max(tuned.get("n_threads", 1), tuned.get("n_threads_batch", 1)) > 1

    trial = trial_of(model, tmp_path, n_ctx=2048)
    seconds = interleaved(
        benchmark, 3, start=functools.partial(trial, {}), tuned=functools.partial(trial, tuned)
    )
    assert ratio(benchmark, "over the bad start", seconds["start"], seconds["tuned"]) >= 1.1
