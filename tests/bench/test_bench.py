import json
import random
import time

import pytest
from matplotlib.figure import Figure

from pyllmtp.bench import engines
from pyllmtp.bench.plots import _by_position
from pyllmtp.bench.remote import TimedReply, figures
from pyllmtp.bench.rows import summarize
from pyllmtp.bench.sensors import EnergyMeter
from pyllmtp.bench.sweep import RowKey
from pyllmtp.bench.workloads import workloads
from pyllmtp.cli import main
from tests.conftest import load
from tests.makers import synthetic
from tests.peer import llama_server
from tests.server.running import serving

PLOTS = (
    "speed_by_depth",
    "speed_by_context",
    "prefill_by_context",
    "first_token_by_context",
    "acceptance_by_position",
)


def bench(*flags):
    return main(["bench", "--quick", *map(str, flags)])


def results(folder):
    return json.loads((folder / "results.json").read_text("utf-8"))


def test_workloads_have_their_sizes_and_differ_by_seed(tiny):
    def count(text):
        return len(tiny.tokenize(text))

    chat, coding, edit, agent, long = every = workloads(False, [76_000], 5000)
    requests = {w.name: [w.requests(random.Random(seed), count) for seed in (1, 2)] for w in every}
    for workload in every:
        first, second = requests[workload.name]
        assert first[0][0] != second[0][0]
        assert tiny.apply_template(first[-1]).prompt_tokens <= workload.prompt_tokens
    words = {name: len(runs[0][0][0]["content"].split()) for name, runs in requests.items()}
    assert (words["chat"], words["coding"]) == pytest.approx((25, 90), rel=0.1)
    assert (chat.max_tokens, coding.max_tokens, long.max_tokens) == (100, 400, 5000)
    assert tiny.apply_template(requests["long"][0][0]).prompt_tokens == pytest.approx(
        76_000, rel=0.01
    )
    assert count(requests["edit"][0][0][0]["content"]) < edit.max_tokens
    turns = requests[agent.name][0]
    assert len(turns) == 8 and turns[-1][: len(turns[-2])] == turns[-2]


def test_a_sweep_against_llama_server(tmp_path, capsys):
    out, flags = (
        tmp_path / "résultats 1",
        "--turns 1 --workloads chat,agent,long --depths 0,2,adaptive",
    )
    assert bench("-m", synthetic(), "--against", llama_server(), "--out", out, *flags.split()) == 0
    document, table = results(out), capsys.readouterr().out
    assert (document["format"], document["version"], document["complete"]) == (
        "pyllmtp-bench",
        2,
        True,
    )
    rows = {(row["workload"], row["engine"], row["depth"]): row for row in document["rows"]}
    assert len(rows) == 3 * (3 + 2) == table.count("pyllmtp") + table.count("  llama-server  ") - 1

    ours, theirs = (
        rows["long", "pyllmtp", "2"],
        [rows["long", "llama-server", d] for d in ("off", "2")],
    )
    speed = ours["decode_tps"]["median"]
    best = max(row["decode_tps"]["median"] for row in theirs)
    assert ours["over_peers"]["llama-server"]["median"] == pytest.approx(speed / best)
    assert ours["drop_from_empty"] == pytest.approx(
        1 - speed / rows["chat", "pyllmtp", "2"]["decode_tps"]["median"]
    )
    assert ours["prompt_tokens"] == theirs[0]["prompt_tokens"] == pytest.approx(768, rel=0.06)
    assert 1 >= ours["acceptance_by_position"][0] > ours["acceptance_by_position"][1] > 0
    assert theirs[1]["acceptance_rate"] > 0.3 and theirs[0]["acceptance_rate"] is None
    assert "| long 768 | llama-server | 2 |" in (
        markdown := (out / "results.md").read_text("utf-8")
    )
    assert "- kernels:" in markdown
    assert all((out / f"{plot}.png").read_bytes().startswith(b"\x89PNG") for plot in PLOTS)


def test_a_sweep_of_n_ubatch_and_its_comparison_with_version_1(tmp_path, capsys, monkeypatch):
    loaded, flags = [], [synthetic(), "--turns", 1, "--workloads", "chat", "--depths", "0"]

    def load(ours, model, options, real=engines.Ours.__init__):
        real(ours, model, options)
        loaded.append(ours.engine._loaded.resources.context.n_ubatch)

    monkeypatch.setattr(engines.Ours, "__init__", load)
    assert bench(*flags, "--each-ubatch", "32,64", "--out", tmp_path) == 0
    document = results(tmp_path)
    assert [int(row.pop("n_ubatch")) for row in document["rows"]] == loaded == [32, 64]
    (tmp_path / "results.json").write_text(json.dumps(document | {"version": 1}))
    assert bench(*flags, "--compare", tmp_path) == 0
    assert bench(*flags, "--each-ubatch", "many") == 1
    assert "n_ubatch='many' is not valid" in capsys.readouterr().err


def test_a_run_is_compared_with_an_earlier_one(tmp_path, capsys):
    old, new = tmp_path / "old", tmp_path / "new"
    flags = synthetic(), "--turns", 1, "--workloads", "chat", "--depths", "0,2,adaptive"
    assert bench(*flags, "--out", old, "-t", 64, "--api-key", "sesame") == 0
    report = (old / "results.md").read_text("utf-8")
    assert all(fact in report for fact in ("pyllmtp bench", " UTC", "![", "model"))
    assert "sesame" not in report and "threads: 64" not in report
    assert bench(*flags, "--compare", old, "--out", new, "-ub", 256, "-t", 64) == 0
    assert "Changed since the baseline" in capsys.readouterr().out
    assert (new / "comparison.png").exists()
    assert bench(*flags, "--compare", old / "results.json", "--spec-type", "none") == 0
    assert "spec_type was not given and is none" in capsys.readouterr().out
    assert bench(*flags, "--compare", tmp_path / "absent") == 1
    assert bench(*flags, "--compare", old, "--depths", "1") == 1
    assert "No row is in both runs" in capsys.readouterr().err

    edited = results(old)
    edited["rows"][0]["decode_tps"]["median"] = "12.5"
    (old / "results.json").write_text(json.dumps(edited))
    assert bench(*flags, "--compare", old) == 1
    assert "rows.0.decode_tps.0: Input should be a valid number" in capsys.readouterr().err


def test_a_model_that_cannot_draft_has_no_depth_rows(tmp_path):
    assert bench(synthetic(heads=0), "--turns", 1, "--workloads", "chat", "--out", tmp_path) == 0
    assert {row["depth"] for row in results(tmp_path)["rows"]} == {"off", "adaptive"}


def test_an_interrupted_sweep_keeps_its_rows(tmp_path, monkeypatch):
    run, runs = engines.Ours.run, []

    def interrupted(ours, *arguments, **request):
        runs.append(ours.engine._loaded.options["cache_type_k"])
        if len(runs) == 7:
            raise KeyboardInterrupt
        return run(ours, *arguments, **request)

    monkeypatch.setattr(engines.Ours, "run", interrupted)
    flags = "--workloads", "chat", "--cache-types", "f16,q8_0", "--each-device", "none"
    assert bench("-m", synthetic(), "--out", tmp_path, *flags) == 130
    assert runs == ["f16"] * 4 + ["q8_0"] * 3
    assert (len(results(tmp_path)["rows"]), results(tmp_path)["complete"]) == (4, False)


def test_ratios_are_taken_within_each_repetition():
    def samples(*speeds):
        rest = dict.fromkeys(
            ["rounds", "drafted", "accepted", "prompt_tokens", "host_bytes", "gpu_bytes"], 1
        )
        return [rest | {"decode_tps": speed, "accepted_per_position": []} for speed in speeds]

    key = RowKey("m", "auto", "f16", "chat", 0, "pyllmtp", "3")
    row, _ = summarize({key: samples(20, 60, 33), key._replace(depth="off"): samples(10, 20, 30)})
    assert (row["over_plain"], row["decode_tps"]) == ((2, 1.1, 3), (33, 20, 60))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "--model"),
        ("-m demo --depths deep", "--depths"),
        ("-m demo --context 1e9", "--context"),
        ("-m demo --workloads poetry", "--workloads"),
        ("-m demo --turns 0", "--turns"),
        ("-m demo --cache-types q9", "cache_type_k"),
        ("-m demo --against absent", "Cannot run"),
        ("--url localhost", "http://"),
    ],
)
def test_bad_flags(capsys, flags, cause):
    assert bench(*flags.split()) == 1
    assert cause in capsys.readouterr().err


def test_a_server_under_load(tmp_path, capsys):
    with serving(load(n_ctx=4096, n_parallel=2), keys=["k"], defaults={"adaptive": False}) as url:
        assert bench("--url", url) == 1
        assert "--api-key" in capsys.readouterr().err
        flags = "--url", f"{url}/v1", "--api-key", "k", "--out", tmp_path, "--num-prompts", 4
        for load_flags in ("--concurrency", 2), ("--request-rate", 50):
            assert bench(*flags, *load_flags, "--workloads", "chat") == 0
            (row,) = results(tmp_path)["rows"]
            assert (row["completed"], row["total_output_tokens"]) == (4, 200)
            assert row["acceptance_length"] > 1.5 and row["p99_itl_ms"] >= row["median_itl_ms"] > 0
        assert bench(*flags, "--workloads", "long", "--context", 9000) == 1
    assert "maximum context length" in capsys.readouterr().err


def test_vllms_definitions():
    usage = {"prompt_tokens": 10, "completion_tokens": 5}
    exchanges = [
        TimedReply([1, 2, 5], 5, usage, {"draft_n": 4, "draft_n_accepted": 2}),
        TimedReply([3], 3),
    ]
    row = figures([*exchanges, TimedReply(error="refused")], 10)
    assert (row["mean_ttft_ms"], row["mean_tpot_ms"], row["median_itl_ms"]) == (2000, 1000, 2000)
    assert (row["output_throughput"], row["total_token_throughput"], row["failed"]) == (0.6, 1.6, 1)
    assert row["acceptance_length"] == 1.5


def test_energy_from_a_counter_that_wraps_and_from_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    cpu, gpu = "sys/class/powercap/intel-rapl:0", "sys/class/drm/card1/device/hwmon/hwmon3"
    files = {f"{cpu}/name": "package-0", f"{cpu}/energy_uj": 9 * 10**6}
    files |= {f"{cpu}/max_energy_range_uj": 10**7, f"{gpu}/power1_average": 50 * 10**6}
    for name, value in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    started = time.perf_counter()
    with EnergyMeter(tmp_path) as meter:
        (tmp_path / cpu / "energy_uj").write_text("2000000")
    assert meter.joules["cpu"] == 3
    assert 0 < meter.joules["gpu"] <= 50 * (time.perf_counter() - started)
    with EnergyMeter(tmp_path / "absent") as meter:
        pass
    assert not meter.joules


@pytest.mark.parametrize("has_rapl", [False, True])
def test_an_apus_power_counts_once(tmp_path, has_rapl):
    cpu, gpu = "sys/class/powercap/intel-rapl:0", "sys/class/drm/card1/device/hwmon/hwmon4"
    values = {f"{gpu}/power1_average": 10**8, f"{gpu}/in1_label": "vddnb", f"{cpu}/name": "package"}
    for name, value in (values | ({f"{cpu}/energy_uj": 0} if has_rapl else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    with EnergyMeter(tmp_path) as meter:
        pass
    assert [*meter.joules] == ["cpu" if has_rapl else "gpu"]


def test_no_two_of_many_lines_look_alike():
    axes = Figure().subplots()
    _by_position(axes, {str(i): [{"acceptance_by_position": [0.5]}] for i in range(25)})
    assert len({(line.get_color(), line.get_marker()) for line in axes.lines}) == 25


def test_the_help_has_the_defaults_that_bench_uses(capsys):
    with pytest.raises(SystemExit):
        main(["bench", "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert "--temperature X Default: 0," in text and "that server's key" in text
