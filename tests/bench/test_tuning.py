import json
import logging
import math
import random

import pytest

from pyllmtp import Engine, ModelLoadError, ProfileWarning
from pyllmtp.bench import tuning
from pyllmtp.cli import main
from pyllmtp.load.profile import save_profile
from pyllmtp.models.file import ModelFile
from tests.makers import synthetic

SETTINGS = {"n_threads": 1, "n_ubatch": 128, "spec_type": "ngram", "flash_attn": False}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "mes réglages"))


def used(model=None, n_ctx=512, **options):
    with Engine(model or synthetic(), n_ctx=n_ctx, **options) as engine:
        return {
            name: value for name, value in SETTINGS.items() if engine._loaded.options[name] == value
        }


def test_the_search_finds_gains_through_noise_and_drift():
    rng, pace, said = random.Random(0), [1.0], []
    costs = {("n_threads", 4): 0.8, ("n_threads", 2): 1.2, ("flash_attn", False): 0.96}

    def trial(settings, seed):
        if "n_cpu_moe" in settings:
            raise ModelLoadError("It does not fit.")
        pace[0] *= 1.005
        cost = math.prod(costs.get(item, 1) for item in settings.items())
        return pace[0] * cost * rng.lognormvariate(0, 0.003)

    changes = [
        {"n_cpu_moe": 1},
        *(dict([item]) for item in costs),
        {"n_ubatch": 256},
        {"spec_type": "ngram"},
    ]
    *_, best = tuning.search(trial, changes, math.inf, lambda *report: said.append(report))
    assert best == {"n_threads": 4, "spec_type": "ngram"}  # this head gains nothing
    assert "does not fit" in said[0][1]
    assert not list(tuning.search(None, changes, 0, lambda *report: said.append(report)))


def test_tune_saves_what_won_and_leaves_quality_alone(capsys, monkeypatch):
    measure, tried = tuning.Trial.__call__, set()

    def rigged(trial, settings, seed):
        tried.update(settings)
        if not hasattr(trial, "last"):
            assert measure(trial, settings, seed) > 0
        return 1 if settings.get("flash_attn") is False else 2

    monkeypatch.setattr(tuning.Trial, "__call__", rigged)
    assert (
        main(["tune", "-m", str(synthetic()), "-c", "512", "-t", "2", "--spec-draft-n-max", "2"])
        == 0
    )
    assert "Best flags: --flash-attn off\n" in capsys.readouterr().out
    assert tried - {"devices"} == {"n_ubatch", "flash_attn"}
    assert used() == {"flash_attn": False}


def test_a_profile_is_used_and_gives_way_to_explicit_options(caplog):
    save_profile(ModelFile.read(synthetic()), SETTINGS, {"n_ctx": 512})
    with caplog.at_level(logging.INFO, "pyllmtp"):
        assert used() == SETTINGS
    assert "Using the tuning profile" in caplog.text
    assert used(n_threads=2, cache_type_v="q8_0", n_max=2) == {"n_ubatch": 128}
    assert "n_ubatch" not in used(n_parallel=16)
    assert used(profile=False) == used(synthetic(noise=5)) == {}


@pytest.mark.parametrize(("tuned_for", "n_ctx"), [(256, 512), (8192, 8192)])
def test_a_profile_keeps_the_head_at_a_context_that_was_not_measured(tuned_for, n_ctx):
    save_profile(ModelFile.read(synthetic()), SETTINGS, {"n_ctx": tuned_for})
    assert used(n_ctx=n_ctx).keys() == SETTINGS.keys() - {"spec_type"}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("{", "damaged"),
        ("[]", "damaged"),
        ({"settings": {"n_threads": -4}}, "damaged"),
        ({"settings": {"rpc": "elsewhere:1"}}, "damaged"),
        ({"hardware": {"threads": 99}}, "stale"),
        ({"version": 2}, "later pyllmtp"),
    ],
)
def test_a_stale_or_damaged_profile_is_set_aside(change, cause):
    path = save_profile(ModelFile.read(synthetic()), SETTINGS, {})
    whole = json.loads(path.read_text())
    path.write_text(change if isinstance(change, str) else json.dumps(whole | change))
    with pytest.warns(ProfileWarning, match=f"{cause}.*pyllmtp tune"):
        assert used() == {}
