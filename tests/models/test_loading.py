"""Loading with companions that were found: what is used, what is left out, and what is said."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from pyllmtp import Engine, ModelLoadError
from pyllmtp.bench import sweep
from pyllmtp.cli import main
from pyllmtp.load.engine_files import find_with_profile
from pyllmtp.load.free_memory import MARGIN
from pyllmtp.load.plan import LoadPlan, make_plan
from pyllmtp.load.profile import save_profile
from pyllmtp.models.file import ModelFile
from pyllmtp.plan.machine import Card
from tests.conftest import FAMILIES, PROMPT, load, user
from tests.makers import made, synthetic
from tests.makers.projector import bitmap, write_projector
from tests.makers.split_demo import split_demo
from tests.peer import llama_server
from tests.server.running import launched

DRAFTING = {"max_tokens": 32, "temperature": 0, "n_max": 2, "adaptive": False}
SMALL = "-c", "1024", "-t", "2", "-dev", "none"


@pytest.fixture
def model(tmp_path):
    """A model with no head inside, alone in its folder."""
    (path := tmp_path / "toy-Q8_0.gguf").symlink_to(synthetic(only="trunk"))
    return path


def put_beside(model, prefix, source, damage=None):
    path = model.with_name(prefix + model.name)
    if damage:
        path.write_bytes(damage(source.read_bytes()))
    else:
        path.symlink_to(source)
    return path


def add_head(model, damage=None):
    return put_beside(model, "mtp-", synthetic(only="head"), damage)


def add_projector(model, damage=None):
    return put_beside(model, "mmproj-", made(write_projector), damage)


def head_lines(text):
    return [line for line in text.splitlines() if "MTP head" in line]


def pyllmtp(*arguments, **variables):
    """All that a person sees of a command."""
    command = [sys.executable, "-m", "pyllmtp", *map(str, arguments)]
    done = subprocess.run(
        command, input="", capture_output=True, text=True, env=os.environ | variables
    )
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def demo_files():
    """Module scope, so that the demo model is downloaded before the mock hub takes over."""
    return dict(zip(["Demo-Q8_0.gguf", "mtp-Demo-Q8_0.gguf"], split_demo(), strict=True))


def test_the_split_demo_model_opens_by_its_name_and_drafts(demo_files, demo, hub, log):
    hub.upload("local/Demo-GGUF", demo_files)
    question = [user("Explain how a canal lock lifts a boat.")]
    with Engine("local/Demo-GGUF") as engine:
        assert head_lines(log.text)[0].endswith(f"MTP head: {engine.head_path}")
        assert engine.head_path.name == "mtp-Demo-Q8_0.gguf"
        answer = engine.chat(question, **DRAFTING)
    assert answer.stats.acceptance_length > 1.25

    hub.requests.clear()
    shown = pyllmtp("run", "local/Demo-GGUF", "Hi", "-n", 4, *SMALL, HF_HUB_OFFLINE="1")
    assert head_lines(shown) == [f"MTP head: {engine.head_path}"] and not hub.requests


def test_gemma_with_its_head_and_projector_through_serve(hub):
    model, head = FAMILIES["gemma4"]()
    files = {"G-Q4_K_M.gguf": model, "mtp-G.gguf": head, "mmproj-F16.gguf": made(write_projector)}
    hub.upload("a/b", files)
    with launched("-hf", "a/b", "-hff", "G-Q4_K_M.gguf", "--port", 0, *SMALL) as server:
        (line,) = head_lines(server.said)
        assert line.endswith("mtp-G.gguf")
    with Engine("a/b", n_ctx=1024, devices="none") as engine:
        answer = engine.chat([user([{"type": "image", "image": bitmap(1)}])], **DRAFTING)
        assert answer.stats.accepted


@pytest.mark.parametrize("has_head", [True, False])
@pytest.mark.parametrize(
    "command",
    [
        "run MODEL Hi -n 2",
        "chat MODEL",
        "inspect MODEL",
        "bench -m MODEL --quick --workloads chat --depths off --turns 2",
        "tune -m MODEL --budget 2",
    ],
)
def test_each_command_says_once_which_head_is_in_use(model, command, has_head, tmp_path):
    head = has_head and add_head(model)
    arguments = [model if word == "MODEL" else word for word in command.split()]
    (line,) = head_lines(pyllmtp(*arguments, *SMALL, XDG_CONFIG_HOME=str(tmp_path)))
    assert str(head) in line if head else "unsloth/Qwen3.6-27B-MTP-GGUF" in line


def test_a_script_that_sets_up_no_logging_sees_that_the_head_is_missing(model):
    script = "import sys, pyllmtp; pyllmtp.Engine(sys.argv[1], n_ctx=256, devices='none')"
    done = subprocess.run([sys.executable, "-c", script, model], capture_output=True, text=True)
    assert len(head_lines(done.stderr)) == 1 and "missing" in done.stderr


def test_companions_can_be_turned_off(model, capsys, log):
    head, projector = add_head(model), add_projector(model)
    with load(model) as engine:
        assert (engine.head_path, engine.mmproj_path) == (head, projector)
    with load(model, spec_type="ngram", mmproj=None) as engine:
        assert not engine.has_head and not engine.has_vision
    assert len(head_lines(log.text)) == 1
    for flags, expected in ([], str(projector)), (["--no-mmproj"], None):
        assert main(["inspect", str(model), "--json", *SMALL, *flags]) == 0
        assert json.loads(capsys.readouterr().out)["mmproj"] == expected


HEAD_DAMAGE = {
    "cut off": lambda data: data[:-1000],
    "attn_q.weight' not found": lambda data: data.replace(b"blk.4.attn_q.", b"blk.4.attn_z."),
}


@pytest.mark.parametrize("reason", HEAD_DAMAGE)
def test_a_broken_head_is_left_out_unless_it_was_named(model, log, reason):
    head, _ = add_head(model, HEAD_DAMAGE[reason]), add_projector(model)
    with load(model) as engine:
        assert engine.has_vision and not engine.has_head
        assert engine.generate(PROMPT, max_tokens=2).token_ids
    (line,) = head_lines(log.text)
    assert "missing" in line and reason in line and "Images are off" not in log.text
    with pytest.raises(ModelLoadError, match=reason):
        load(model, draft_model=head)
    head.unlink()


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data.replace(b"qwen3vl_merger", b"qwen9vl_merger"),
        lambda data: data.replace(b"v.blk.0.attn_out.weight", b"v.blk.0.attn_zzz.weight"),
    ],
)
def test_a_projector_that_llama_cpp_refuses_is_left_out_unless_it_was_named(model, log, damage):
    projector, _ = add_projector(model, damage), add_head(model)
    with load(model) as engine:
        assert engine.has_head and not engine.has_vision
    assert log.text.count("Images are off") == 1
    with pytest.raises(ModelLoadError, match="own mmproj"):
        load(model, mmproj=projector)


def test_a_failure_of_the_model_is_not_blamed_on_a_companion(model, log):
    add_head(model), add_projector(model)
    with pytest.raises(ModelLoadError, match="flash_attn"):
        load(model, cache_type_v="q8_0", flash_attn=False)
    assert not log.text


def needed_memory(model, **given):
    files, options = find_with_profile(model, {"devices": "none"} | given)
    return make_plan(files, options).memory["CPU"].total()


def test_a_head_that_does_not_fit_is_left_out(model, free_memory, log):
    options = {"n_ctx": 1024, "load_mode": "none"}
    free_memory(needed_memory(model, **options) + (1 << 20))
    head = add_head(model)
    with load(model, **options) as engine:
        assert not engine.has_head
    assert "GiB is free" in head_lines(log.text)[0]
    with pytest.raises(ModelLoadError, match="GiB is free"):
        load(model, draft_model=head, **options)


def test_a_head_that_costs_context_says_so(model, free_memory, log):
    free_memory(8 << 30)
    free_memory(needed_memory(model) + MARGIN)
    add_head(model)
    with load(model, n_ctx=None) as engine:
        assert engine.has_head
    assert f"the context is {engine.n_ctx} tokens instead of 262144" in log.text


@pytest.mark.parametrize(("projector_mib", "kept"), [(16, True), (128, False)])
def test_a_projector_may_cost_only_a_little_context(
    model, free_memory, log, monkeypatch, projector_mib, kept
):
    free_memory(8 << 30)
    free_memory(needed_memory(model) + MARGIN)
    add_projector(model)
    size = {"CPU": projector_mib << 20}, 0
    monkeypatch.setattr("pyllmtp.llama.vision.measure", lambda *_: size)
    with load(model, n_ctx=None) as engine:
        assert engine.has_vision == kept == (engine.n_ctx < 262_144)
    assert log.text.count("instead of 262144") == 1


def test_a_projector_never_pushes_weights_off_the_gpu(model, monkeypatch, log):
    def plan_with_a_full_gpu(files, given):
        plan = make_plan(files, given)
        plan.memory["GPU0"]["weights"] = (3 if files.projector else 4) << 30
        return replace(plan, free=replace(plan.free, cards=[Card("GPU0", 4 << 30)]))

    monkeypatch.setattr("pyllmtp.load.assembly.make_plan", plan_with_a_full_gpu)
    monkeypatch.setattr(LoadPlan, "is_reduced", True)
    add_projector(model)
    with load(model) as engine:
        assert not engine.has_vision
    assert "1.00 GiB of weights move from the GPU" in log.text


def test_stored_state_from_before_a_companion_was_found(model, tmp_path, monkeypatch, log):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    prompt, session = list(range(300, 600)), tmp_path / "saved.session"
    save_profile(ModelFile.read(model), {"n_ubatch": 128}, {})
    with load(model, cache_dir=tmp_path / "conversations") as engine:
        prompt += engine.generate(prompt, **DRAFTING).token_ids
        engine.save_session(session)
    add_head(model), add_projector(model)
    log.clear()
    for cache_dir in tmp_path / "conversations", None:
        with load(model, cache_dir=cache_dir) as engine:
            if not cache_dir:
                engine.load_session(session)
            stats = engine.generate([*prompt, 300], **DRAFTING).stats
            assert stats.cached_tokens >= 300 and stats.accepted
    assert "Using the tuning profile" in log.text


@pytest.mark.parametrize("damage", [None, HEAD_DAMAGE["attn_q.weight' not found"]])
def test_a_peer_gets_the_head_that_we_use(model, monkeypatch, damage):
    head, heads_given = add_head(model, damage), {}

    def record(binary, path, options, depth, sampled):
        heads_given[depth] = options["draft_model"]
        return sweep.Ours(path, options | {"spec_type": "none"})  # stands in for the peer

    monkeypatch.setattr(sweep, "Theirs", record)
    flags = "--quick --workloads chat --depths off,2 --turns 1 --against".split()
    assert main(["bench", "-m", str(model), *flags, str(llama_server()), *SMALL]) == 0
    assert heads_given == ({"off": None} if damage else {"off": head, "2": head})
    head.unlink()
