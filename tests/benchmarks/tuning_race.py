"""What `pyllmtp tune` finds, against a sweep of every combination."""

import functools
import statistics
from itertools import product

from pyllmtp.bench.tuning import Trial
from pyllmtp.cli import main
from pyllmtp.llama.cores import usable_cores
from pyllmtp.load.profile import with_profile
from pyllmtp.models.file import ModelFile
from tests.benchmarks.race import in_turns, ratio
from tests.makers import synthetic


def test_the_tuned_profile_against_a_full_sweep(benchmark):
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
    trial = Trial(str(model), {"n_ctx": 2048}, prompt_tokens=256, max_tokens=64)
    # The sweep's winner is partly lucky, so its best few are measured again beside the profile.
    finalists = sorted(grid, key=lambda settings: trial(settings, 0))[:2]
    usual = {"n_threads": cores, "n_ubatch": 512, "flash_attn": "auto", "spec_type": "auto"}
    ours = str(
        usual | tuned
    )  # the same settings are one contestant, and not two with noise between
    runners = {str(s): functools.partial(trial, s) for s in [*finalists, usual | tuned]}
    seconds = in_turns(benchmark, **runners)
    best = min(runners, key=lambda name: statistics.median(seconds[name]))
    benchmark.extra_info["tuned"] = tuned
    assert ratio(benchmark, f"of the speed of {best}", seconds[best], seconds[ours]) >= 0.97
