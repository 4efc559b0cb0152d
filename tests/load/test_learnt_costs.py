import json
import math
import shutil
from pathlib import Path

import pytest

from pyllmtp.decode.costs import CostModel
from pyllmtp.load import assembly, cost_files
from tests.conftest import PROMPT, load


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """It holds the costs of one earlier run."""
    monkeypatch.setattr(cost_files, "costs_folder", lambda: tmp_path)
    with load() as engine:
        engine.generate(PROMPT, max_tokens=60)
    return tmp_path


@pytest.fixture
def restores(monkeypatch):
    """The planners of the engines that started from stored costs."""
    planners = []

    def restore(path, planner, real=assembly.restore_learnt):
        real(path, planner)
        planners.extend([planner] if planner.cost_states else [])

    monkeypatch.setattr(assembly, "restore_learnt", restore)
    return planners


def test_the_next_run_starts_from_them(folder, restores):
    (file,) = folder.iterdir()
    saved = json.loads(file.read_text())
    with load() as engine:
        assert [[1, 0, restores[0].cost_states[1, 0]]] == saved["state"]["costs"]
        assert restores[0].acceptance[0].bias == saved["state"]["acceptance"][0][0]
        assert engine.generate(PROMPT, max_tokens=60).stats.completion_tokens == 60
        file.unlink()
    assert saved["version"] == 2
    assert json.loads(file.read_text())["state"]["costs"] == [[1, 0, restores[0].cost_states[1, 0]]]


def test_those_of_version_1_are_carried_over(folder, restores):
    """The file was saved by release 6215b2a, for this model. Never regenerate it."""
    (file,) = folder.iterdir()
    shutil.copy(Path(__file__).with_name("6215b2a.costs.json"), file)
    old = json.loads(file.read_text())["state"]
    with load() as engine:
        (planner,), sources = restores, engine._loaded.resources.draft_sources
        costs = CostModel(sources, 4, planner.cost_states[1, 0]).costs(is_exploring=False)
        assert [planner.acceptance[0].bias] == old["sources"][0]["acceptance"][0][:1]
        assert engine.generate(PROMPT, max_tokens=60).stats.accepted
    logs, (_, step) = old["buckets"][0][1]["mean"], old["sources"][0]["steps"][0]
    assert costs.verify[3] == pytest.approx(math.exp(logs[3] - logs[0]))
    assert costs.draft[0][2] == pytest.approx(2 * step / math.exp(logs[0] + logs[20]))


@pytest.mark.parametrize(
    "options",
    [{"n_threads": 2}, {"cache_type_k": "q8_0"}, {"spec_type": "ngram"}, {"profile": False}],
)
def test_other_settings_do_not_use_them(folder, restores, options):
    load(**options).close()
    assert not restores


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:200],
        lambda text: text.replace('"version": 2', '"version": 3'),
        lambda text: text.replace("[[1, 0,", "[[2, 0,"),
        lambda _: "[]",
    ],
)
def test_a_damaged_file_is_ignored_and_replaced(folder, restores, damage):
    (file,) = folder.iterdir()
    text = damage(file.read_text())
    assert text != file.read_text()
    file.write_text(text)
    with load() as engine:
        engine.generate(PROMPT, max_tokens=8)
    assert not restores
    load().close()
    assert restores


def test_a_folder_that_cannot_be_written_is_no_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(cost_files, "costs_folder", lambda: tmp_path / "file/costs")
    with load() as engine:
        assert engine.generate(PROMPT, max_tokens=8).text
