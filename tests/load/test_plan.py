"""Fitting, refusing and predicting. Free memory is faked; the needs are real."""

import json
import re
import subprocess
import sys

import pytest

from pyllmtp import Engine, ModelLoadError, PlacementWarning
from pyllmtp.cli import main
from pyllmtp.load.engine_files import EngineFiles
from pyllmtp.load.free_memory import MARGIN, Described
from pyllmtp.load.plan import make_plan
from pyllmtp.load.plan_messages import plan_warnings, verdict
from pyllmtp.models.demo import demo_model
from pyllmtp.options import EngineOptions, resolve
from tests.conftest import FAMILIES, PROMPT
from tests.makers import ROOT, families, made, synthetic

FILL = """
import sys, psutil
from pyllmtp import Engine
before = psutil.Process().memory_info().rss
engine = Engine(sys.argv[1], n_ctx=4096, cache_type_k=sys.argv[2], devices="none")
engine.generate(list(range(100, 4150)), adaptive=False, ignore_eos=True)
print(psutil.Process().memory_info().rss - before)
"""


def plan_for(model, described=Described(), **given):  # noqa: B008
    given = {"devices": "none"} | given
    return make_plan(EngineFiles.find(model, resolve(EngineOptions, given)), given, described)


def big_model():
    return synthetic("35b-a3b", "q4_k", hollow=True)


def with_table():
    return made(families.write_qwen4exp, table_gib=6)


def test_the_plan_counts_the_head_its_cache_and_the_snapshots():
    def needs(**options):
        return plan_for(synthetic(), n_ctx=65_536, **options).memory["CPU"]

    plain, windowed, whole = needs(spec_type="none"), needs(), needs(draft_window=None)
    state = 3 * 4 * (4 * 64 * 64 + 3 * 512)  # layers, bytes, and a layer's delta and conv state
    assert windowed["cache"] - plain["cache"] == 4 * state
    assert needs(spec_type="ngram")["cache"] == plain["cache"]  # no head, so no snapshots
    assert windowed["weights"] > plain["weights"]
    assert plain["head"] == 0
    assert whole["head"] - windowed["head"] > 60_000 * 2 * 128 * 2
    assert windowed["head"] - needs(draft_vocab=None)["head"] == 8192 * 272


def test_a_head_in_its_own_file_is_counted():
    model, head = FAMILIES["gemma4"]()
    memory = plan_for(model, draft_model=head, n_ctx=1024).memory["CPU"]
    assert memory["head"] > 151_936 * 320


def test_the_context_is_the_most_that_fits(free_memory):
    free_memory(8 << 30)
    whole = plan_for(synthetic())
    assert whole.n_ctx == 262_144
    room = whole.memory["CPU"].total() - (150 << 20)
    free_memory(room + MARGIN)
    with Engine(synthetic(), devices="none") as engine:
        assert 65_536 < engine.n_ctx < 262_144
        assert engine.generate(PROMPT, max_tokens=4).text
    assert 0.9 * room < plan_for(synthetic()).memory["CPU"].total() <= room


def test_a_short_context_is_a_warning_that_says_what_gives_more(free_memory):
    free_memory(8 << 30)
    free_memory(plan_for(demo_model(), n_ctx=4600).memory["CPU"].total() + MARGIN)
    with pytest.warns(PlacementWarning, match=r"context of only \d+ .*q8_0") as caught:
        Engine(demo_model(), devices="none", n_ubatch=512, n_max=4).close()
    promised = int(re.search(r"about (\d+) tokens", str(caught[0].message))[1])
    quantized = plan_for(
        demo_model(), n_ubatch=512, n_max=4, cache_type_k="q8_0", cache_type_v="q8_0"
    )
    assert promised > 7000 and quantized.n_ctx == pytest.approx(promised, rel=0.1)


def test_the_head_gives_way_only_if_that_makes_room_for_the_context(free_memory):
    free_memory(8 << 30)
    model = synthetic("0.8b", hollow=True)
    needs = plan_for(model, n_ctx=65_536, n_ubatch=256, spec_type="ngram").memory["CPU"]
    free_memory(needs.total() + MARGIN + (8 << 20))
    with pytest.warns(PlacementWarning, match="head or drafter is not loaded"):
        engine = Engine(model, devices="none")
    with engine:
        assert engine.n_ctx >= 65_536 and not engine.has_head
    assert plan_for(model, spec_type="draft-mtp").files.head
    free_memory(needs.total() + MARGIN - (100 << 20))
    assert plan_for(model).files.head


def test_a_plan_that_would_page_says_so(free_memory):
    free_memory(12 << 30)
    plan = plan_for(big_model(), Described([8 << 30]))
    assert plan.n_ctx == 65_536 and not plan.settings.reads_in
    assert "paged" in verdict(plan) and "read from disk again" in plan_warnings(plan)[0]
    for mode in "none", "mmap+mlock":
        assert (
            verdict(plan_for(big_model(), Described([8 << 30]), load_mode=mode)) == "does not fit"
        )


@pytest.mark.parametrize("load_mode", ["auto", "none"])
def test_a_table_that_stays_on_disk_takes_no_memory(free_memory, load_mode):
    free_memory(2 << 30)
    assert plan_for(with_table(), n_ctx=512).files.model.bytes_read_per_token < 1 << 27
    with Engine(with_table(), n_ctx=512, load_mode=load_mode, devices="none") as engine:
        assert engine.n_ctx == 512
    if load_mode == "none":
        with pytest.raises(ModelLoadError, match=r"needs 6\..* on CPU .*--lazy-mode on"):
            Engine(with_table(), n_ctx=512, load_mode="none", lazy_mode="off", devices="none")


def test_a_plan_that_cannot_fit_says_what_to_lower(free_memory):
    free_memory(200 << 20)
    with pytest.raises(ModelLoadError, match=r"needs .* on CPU .*0\.20 GiB is free. Lower n_ctx"):
        Engine(synthetic(), n_ctx=262_144, devices="none")


@pytest.mark.parametrize(("model", "cache"), [(demo_model, "f16"), (demo_model, "q8_0")])
def test_inspect_predicts_a_load_with_a_full_context(model, cache, capsys):
    assert (
        main(["inspect", str(model()), "-c", "4096", "-ctk", cache, "-dev", "none", "--json"]) == 0
    )
    facts = json.loads(capsys.readouterr().out)
    assert facts["head"] and facts["fits"]
    taken = int(subprocess.check_output([sys.executable, "-c", FILL, model(), cache], cwd=ROOT))
    print(f"predicted {facts['memory']['CPU']}, taken {taken}")
    assert facts["memory"]["CPU"]["total"] == pytest.approx(taken, rel=0.1)
