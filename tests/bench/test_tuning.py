import json
import logging
import math
import random

import pytest

from pyllmtp import Engine, ModelLoadError, ProfileWarning
from pyllmtp.bench import tuning
from pyllmtp.cli import main
from pyllmtp.load.free_memory import Described
from pyllmtp.load.profile import save_profile
from pyllmtp.models.file import ModelFile
from pyllmtp.plan.machine import Speeds
from tests.load.test_plan import big_model, plan_for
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
    save_profile(ModelFile.read(synthetic()), SETTINGS, {"n_ctx": 512}, filled_context=True)
    with caplog.at_level(logging.INFO, "pyllmtp"):
        assert used() == SETTINGS
    assert "Using the tuning profile" in caplog.text
    assert used(n_threads=2, cache_type_v="q8_0", n_max=2) == {"n_ubatch": 128}
    assert "n_ubatch" not in used(n_parallel=16)
    assert used(profile=False) == used(synthetic(noise=5)) == {}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("tuned_for", "n_ctx"), [(256, 512), (512, 512), (8192, 8192)])
def test_a_profile_drops_the_head_only_at_a_context_that_was_measured(version, tuned_for, n_ctx):
    path = save_profile(ModelFile.read(synthetic()), SETTINGS, {"n_ctx": tuned_for}, True)
    if version == 1:  # whose trials had at most 4,352 tokens
        document = json.loads(path.read_text()) | {"version": 1}
        del document["placement"], document["filled_context"]
        path.write_text(json.dumps(document))
    was_measured = tuned_for == n_ctx and (version == 2 or n_ctx == 512)
    assert SETTINGS.keys() - used(n_ctx=n_ctx).keys() == (set() if was_measured else {"spec_type"})


def trial_of(model, folder, **fixed):
    plan = plan_for(model, **fixed)
    return tuning.Trial(plan.files, {"devices": "none"} | fixed, plan, folder)


def test_trials_run_at_the_end_of_the_context_which_is_prefilled_once(tmp_path, monkeypatch):
    trial, answers = trial_of(synthetic(), tmp_path, n_ctx=6400), []

    def generate(engine, prompt, real=Engine.stream, **request):
        chunks = list(real(engine, prompt, **request))
        answers.append(chunks[-1].stats)
        return iter(chunks)

    monkeypatch.setattr(Engine, "stream", generate)
    for settings in {}, {"n_ubatch": 128}:
        assert trial(settings, 0) > 0
        assert 2040 < answers[-1].cached_tokens <= 2048 < answers[-1].prompt_tokens - 100
    assert trial.fills_context and len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("link", [1e9, 99e9])
def test_tune_tries_the_use_of_experts_that_the_plan_did_not_take(tmp_path, monkeypatch, link):
    monkeypatch.setattr("pyllmtp.load.plan._ASSUMED_SPEEDS", Speeds(30e9, 30e9, link, link))
    plan = plan_for(big_model(), Described([9 << 30], 30 << 30))
    change = next(tuning.candidates(tuning.Trial(plan.files, {}, plan, tmp_path), []))
    other = plan_for(big_model(), Described([9 << 30], 30 << 30), n_ctx=plan.n_ctx, **change)
    assert sorted(each.settings.expert_cache > 2 << 30 for each in (plan, other)) == [False, True]
    assert other.settings.n_ubatch == plan.settings.n_ubatch


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("{", "damaged"),
        ("[]", "damaged"),
        ({"settings": {"n_threads": -4}}, "damaged"),
        ({"settings": {"rpc": "elsewhere:1"}}, "damaged"),
        ({"hardware": {"threads": 99}}, "stale"),
        ({"version": 3}, "later pyllmtp"),
    ],
)
def test_a_stale_or_damaged_profile_is_set_aside(change, cause):
    path = save_profile(ModelFile.read(synthetic()), SETTINGS, {})
    whole = json.loads(path.read_text())
    path.write_text(change if isinstance(change, str) else json.dumps(whole | change))
    with pytest.warns(ProfileWarning, match=f"{cause}.*pyllmtp tune"):
        assert used() == {}
