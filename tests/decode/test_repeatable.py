"""A seeded or greedy request repeats its text on a device whose rounding depends on the width."""

import random
from time import perf_counter

import numpy as np
import pytest

from pyllmtp.cli import main
from pyllmtp.decode.costs import CostModel
from pyllmtp.decode.target import ModelTarget
from pyllmtp.llama.context import Context
from pyllmtp.llama.device_checks import gives_the_same_bits_at_every_width
from pyllmtp.load import cost_files, cost_table, resources
from tests.conftest import PROMPT, load, load_family, needs_our_kernels
from tests.makers import synthetic

SEEDED = {"temperature": 0.8, "seed": 5, "max_tokens": 80, "ignore_eos": True, "logprobs": 0}
GREEDY = SEEDED | {"temperature": 0, "seed": None}
CLOCKS = "decode.round", "decode.drafter", "decode.scheduler", "cache.prefix"


@pytest.fixture
def passes(monkeypatch, tmp_path):
    """Makes a stand-in device, with a clock that jitters wildly. Returns the width of each pass."""
    widths, rng, ahead = [], random.Random(0), [0.0]

    def clock():
        ahead[0] += rng.choice([0, 0, 0.002, 0.02]) * rng.random()
        return perf_counter() + ahead[0]

    class TableCosts(CostModel):
        """Noisy too, but drafts pay under every table, however busy this machine is."""

        def add_verify(self, length, _seconds):
            super().add_verify(length, (1 + 0.03 * length) * rng.uniform(0.9, 1.1))

        def add_draft(self, source, n_tokens, _seconds):
            super().add_draft(source, n_tokens, 0.1 * n_tokens * rng.uniform(0.5, 1.5))

    def verify(target, sequences, drafts, real=ModelTarget.verify):
        ((logits, _),) = outputs = real(target, sequences, drafts)
        widths.append(len(logits))
        for row in logits:
            row[len(logits) % 5 :: 5] += 0.5  # far more than rounding, so that the text shows it
        return outputs

    def prefill(target, sequence, max_tokens, real=ModelTarget.prefill):
        count, hidden = real(target, sequence, max_tokens)
        widths.append(-count)
        return count, hidden

    for module in CLOCKS:
        monkeypatch.setattr(f"pyllmtp.{module}.perf_counter", clock)
    monkeypatch.setattr(cost_table, "CostModel", TableCosts)
    monkeypatch.setattr(ModelTarget, "verify", verify)
    monkeypatch.setattr(ModelTarget, "prefill", prefill)
    monkeypatch.setattr(resources, "is_width_invariant", lambda *_: False)
    monkeypatch.setattr(cost_files, "costs_folder", lambda: tmp_path)
    return widths


def answer(engine, passes, prompt=PROMPT, **request):
    """What it wrote, and the widths of its verifies."""
    passes.clear()
    out = engine.generate(prompt, **request)
    assert out.stats.accepted
    return out.token_ids, out.logprobs, [width for width in passes if width > 0]


@pytest.mark.parametrize("request_options", [SEEDED, GREEDY], ids=["seeded", "greedy"])
@pytest.mark.parametrize("family", ["tiny", "gemma4", "demo"])
def test_again_after_other_requests_and_after_a_restart(passes, family, request_options):
    with load_family(family) as engine:
        first = answer(engine, passes, **request_options)
        assert answer(engine, passes, **request_options) == first  # from the prefix cache
    with load_family(family) as engine:
        # These teach the shared planner, lookup and the head's vocabulary.
        engine.generate(first[0], max_tokens=150, ignore_eos=True)
        engine.generate(list(range(45_000, 45_100)), max_tokens=20)
        assert answer(engine, passes, **request_options) == first


def test_the_stand_in_does_change_the_text_of_a_request_that_is_planned_by_the_clock(
    passes, monkeypatch
):
    monkeypatch.setattr(resources, "is_width_invariant", lambda *_: True)
    with load("demo") as engine:
        texts = {tuple(engine.generate(PROMPT, **SEEDED).token_ids) for _ in range(3)}
    assert len(texts) > 1


def test_a_long_prompt_is_split_alike_and_its_entry_of_the_table_is_measured_once(passes, tmp_path):
    prompt, runs = random.Random(0).choices(range(1000, 30_000), k=2030), []
    for warm_up in [], [list(range(300))]:
        with load(n_ctx=4096) as engine:
            engine.generate_batch(warm_up, max_tokens=1)  # it measures what a checkpoint costs
            written = answer(engine, passes, prompt, **SEEDED | {"max_tokens": 160})
        tables = {path.name: path.read_bytes() for path in tmp_path.glob("tables/*/*/*")}
        runs.append((written, passes.copy(), tables))
    assert runs[0] == runs[1] and runs[0][2].keys() == {"0.json", "1.json"}


def test_with_no_place_for_the_table(passes, monkeypatch, tmp_path):
    (tmp_path / "tables").touch()
    runs = []
    for _ in range(2):
        with load(profile=False) as engine:
            runs.append(answer(engine, passes, **SEEDED))
    assert runs[0] == runs[1]


def test_tune_measures_the_table_again(passes, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))  # so that no later test finds the profile
    load().close()
    (table,) = tmp_path.glob("tables/*/*/0.json")
    before = table.read_bytes()
    flags = "-c 1024 -t 1 -dev none --budget 0.01".split()
    assert main(["tune", str(synthetic()), *flags]) == 0
    assert table.read_bytes() != before


@needs_our_kernels
def test_widths_are_compared_at_the_start_and_where_the_caches_view_grows(monkeypatch):
    def verify(context, spans, real=Context.verify):
        logits, hidden = real(context, spans)
        if spans[0].start + len(logits) > 512:
            logits[0][7] = np.nextafter(logits[0][7], np.float32(np.inf))
        return logits, hidden

    with load(kernels="stock") as stock, load() as ours:
        contexts = [engine._loaded.resources.context for engine in (stock, ours)]
        assert list(map(gives_the_same_bits_at_every_width, contexts)) == [False, True]
        monkeypatch.setattr(Context, "verify", verify)
        assert not gives_the_same_bits_at_every_width(contexts[1])


@needs_our_kernels
def test_our_cpu_kernels_need_no_table(monkeypatch):
    monkeypatch.setattr(cost_table.CostTable, "_measure", None)
    with load() as engine:
        assert not engine._generation.text(PROMPT, SEEDED, False).is_repeatable
