"""The pytest plugin, in a project of its own. tests/benchmarks/gate_bench.py tries its ratios."""

import json
import os
import subprocess
import sys

import pytest

from pyllmtp import InvalidOptionError
from pyllmtp.bench import gate
from tests.conftest import needs_our_kernels
from tests.makers import synthetic

# As the first release's gate wrote it.
VERSION_1 = {
    "version": 1,
    "model": "abc",
    "counts": {"passes": 400, "rounds": 100, "accepted": 90},
    "ratios": {"drafting": 1.3, "kernels": 1.6},
}
VERSION_2 = VERSION_1 | {"version": 2, "text": 7, "setup": {"drafting": True, "kernels": "avx2"}}
NOW = VERSION_2 | {"version": 3}


def run(folder, options, *flags):
    test = f"def test_speed(pyllmtp_benchmark):\n    pyllmtp_benchmark({str(synthetic())!r}, "
    (folder / "test_speed.py").write_text(f"{test}max_tokens=16, devices='none', {options})\n")
    command = [sys.executable, "-m", "pytest", "-p", "no:schemathesis", *flags]
    env = {k: v for k, v in os.environ.items() if "XDIST" not in k}  # which disables benchmarks
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)


@needs_our_kernels
def test_a_baseline_is_saved_and_a_failure_names_the_cause(tmp_path):
    assert run(tmp_path, "", "--benchmark-autosave").returncode == 0
    saved = json.loads(next(tmp_path.glob(".benchmarks/*/*.json")).read_text())["benchmarks"][0]
    figures = saved["extra_info"]
    assert saved["stats"]["rounds"] == 7 and figures["gate"]["counts"]["accepted"] > 10
    assert all(figures[name] for name in ("decode_tps", "prompt_tps", "peak_host_bytes"))
    assert figures["gate"]["setup"]["placement"].keys() == {"tensors on CPU"}

    worse = run(tmp_path, "kernels='stock', spec_type='none'", "--benchmark-compare")
    assert worse.returncode == 1
    for cause in "kernels are off", "and is stock", "Drafting is off", "accepted draft tokens went":
        assert cause in worse.stdout


def test_a_comparison_with_no_baseline_fails(tmp_path):
    compared = run(tmp_path, "", "--benchmark-compare")
    assert compared.returncode == 1 and "found no baseline" in compared.stdout


def test_a_comparison_with_benchmarks_disabled_fails(tmp_path):
    compared = run(tmp_path, "", "--benchmark-compare", "--benchmark-disable")
    assert compared.returncode == 1 and "benchmarks are disabled" in compared.stdout


def test_an_unused_plugin_does_not_import_pyllmtp(tmp_path):
    test = "import sys\ndef test_it():\n    assert 'pytest_pyllmtp' in sys.modules\n"
    (tmp_path / "test_it.py").write_text(f"{test}    assert 'pyllmtp' not in sys.modules\n")
    subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    "baseline", [VERSION_1, VERSION_2, NOW], ids=lambda b: f"version {b['version']}"
)
@pytest.mark.parametrize(
    ("change", "worse"),
    [
        ({}, set()),
        ({"counts": {"passes": 404, "rounds": 104, "accepted": 86}}, {"rounds", "accepted"}),
        ({"counts": {"passes": 500, "rounds": 104, "accepted": 86}, "model": "new"}, {"passes"}),
        ({"ratios": {"drafting": 1.1, "kernels": 1.2}}, {"kernels"}),
        ({"ratios": {"drafting": 1.0}}, {"drafting"}),
        ({"setup": {"drafting": False, "kernels": "stock"}}, {"drafting", "kernels"}),
    ],
)
def test_what_counts_as_worse(baseline, change, worse):
    not_comparable = set() if baseline is NOW else {"passes"}  # fewer kinds of pass were counted
    assert gate.regressions(NOW | change, baseline).keys() == worse - not_comparable


def test_a_newer_baseline_is_refused():
    with pytest.raises(InvalidOptionError, match="newer pyllmtp"):
        gate.regressions(NOW, NOW | {"version": 4})
