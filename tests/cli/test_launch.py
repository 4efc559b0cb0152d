"""llama-server's launch lines."""

import argparse
import re
import shlex
import subprocess

import pytest

from pyllmtp.cli import main
from pyllmtp.cli.commands import _COMMANDS, _parse
from pyllmtp.cli.environment import flag_of
from pyllmtp.cli.launch import REMEDIES, launch_of
from pyllmtp.options import EngineOptions, resolve
from tests.peer import llama_server

# As the model cards of Qwen3.5, Qwen3.6 and Gemma 4 write them, as far as we know them.
CARD_LINES = [
    """-hf unsloth/Qwen3.5-35B-A3B-GGUF:UD-Q4_K_XL --alias qwen --temp 0.6 --top-p 0.95 --top-k 20
    --min-p 0.00 --port 8001 --kv-unified --cache-type-k q8_0 --cache-type-v q8_0 --flash-attn on
    --fit on --ctx-size 131072 --chat-template-kwargs '{"enable_thinking":false}'""",
    """-hf unsloth/Qwen3.6-27B-MTP-GGUF:UD-Q4_K_XL -ngl 99 -c 8192 -fa on -np 1
    --spec-type draft-mtp --spec-draft-n-max 2 --presence_penalty 1.5 --repeat-penalty 1.0""",
    """-hf Qwen/Qwen3.5-9B-GGUF:Q8_0 --jinja --reasoning-format deepseek -ngl 99 -sm row -c 131072
    -n 32768 --no-context-shift --rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 32768""",
    """--model gemma-4-26B-A4B-it-UD-Q4_K_XL.gguf --mmproj mmproj-BF16.gguf --temp 1.0 --top-k 64
    --prio 3 --seed 3407 --reasoning on --image-max-tokens 1120
    -ot '.ffn_.*_exps.=CPU' --threads -1""",
]


def parsed(name, *arguments):
    parser = argparse.ArgumentParser(f"pyllmtp {name}", allow_abbrev=False)
    return parser, _parse(parser, _COMMANDS[name], [*arguments])


@pytest.fixture(scope="module")
def their_flags():
    """For each entry of its help: the spellings, whether they take a value, and the variable."""
    text = subprocess.run([llama_server(), "--help"], capture_output=True, text=True).stdout
    entries = []
    for entry in re.split(r"\n(?=--?[a-zA-Z])", text)[1:]:
        flags, after = re.match(r"((?:--?[\w.-]+,\s+)*--?[\w.-]+)(.?.?)", entry).groups()
        variable = re.search(r"\(env: (\w+)\)", entry)
        entries.append((re.split(r",\s+", flags), bool(after.strip()), variable and variable[1]))
    assert len(entries) > 200
    return entries


def test_every_flag_and_variable_of_llama_server_has_a_row(their_flags):
    ours = parsed("serve")[0]._option_string_actions
    from_main = {"-h", "--help", "--usage", "--version", "-v", "--verbose"}
    missing, misread = [], []
    for flags, takes_value, variable in their_flags:
        missing += [flag for flag in flags if flag not in {*ours, *REMEDIES, *from_main}]
        misread += [f for f in flags if f in ours and (ours[f].nargs != 0) != takes_value]
        if variable and variable != "HF_TOKEN":
            flag = flag_of(variable)
            actions = [ours[f] for f in flags if f in ours]
            is_same = flag in flags or (
                flag in ours and ours[flag].dest in [a.dest for a in actions]
            )
            missing += [variable] * (not is_same)
    assert (missing, misread) == ([], [])


@pytest.mark.parametrize("command", ["serve", "run", "chat", "bench", "tune", "inspect", "check"])
@pytest.mark.parametrize("line", CARD_LINES, ids=["qwen3.5", "qwen3.6", "yarn", "gemma"])
def test_one_line_serves_every_command(command, line):
    launch = launch_of(parsed(command, *shlex.split(line))[1])
    assert launch.models == [line.split()[1]] and len(launch.engine) > 3 and launch.request


def test_flags_that_are_not_an_options_own(capsys):
    line = """m.gguf -nkvo --lora a,b --lora-scaled c:0.5 --override-kv k=int:3 --draft-max 16
    --rerank --no-mmproj-offload --dry-sequence-breaker none --sampler-seq kt --cache-reuse 256"""
    launch = launch_of(parsed("serve", *line.split())[1])
    options = resolve(EngineOptions, launch.engine)
    assert options["lora"] == [("a", 1), ("b", 1), ("c", 0.5)]
    assert (options["offload_kqv"], options["override_kv"], options["n_max"]) == (
        False,
        {"k": 3},
        15,
    )
    assert (options["pooling"], options["mmproj_device"]) == ("rank", "none")
    assert launch.request == {"dry_sequence_breakers": [], "samplers": ["top_k", "temperature"]}
    assert "--cache-reuse is accepted and ignored" in capsys.readouterr().err


def test_a_flag_overrides_the_variable_for_the_model_but_two_flags_are_refused(monkeypatch, capsys):
    monkeypatch.setenv("LLAMA_ARG_MODEL", "a.gguf")
    assert launch_of(parsed("serve", "-m", "b.gguf")[1]).model() == "b.gguf"
    assert main(["serve", "-m", "a.gguf", "-m", "b.gguf"]) == 1
    assert "both given" in capsys.readouterr().err


def test_a_vllm_line_is_translated(capsys):
    line = """Qwen/Qwen3.6-27B --port 8000 --max-model-len 32K --reasoning-parser qwen3
    --speculative-config '{"method": "mtp", "num_speculative_tokens": 2}'"""
    with pytest.raises(SystemExit):
        main(["serve", *shlex.split(line)])
    _, ours, dropped = capsys.readouterr().err.splitlines()
    launch = launch_of(parsed("serve", *shlex.split(ours)[2:])[1])
    assert launch.engine == {"n_ctx": "32768", "kv_unified": True, "n_max": "2"}
    assert "--reasoning-parser" in dropped


def test_the_help_and_the_version(capsys):
    for arguments in ["serve", "--help"], ["--version"], ["run", "--version"]:
        with pytest.raises(SystemExit, match="0"):
            main(arguments)
    out = capsys.readouterr().out
    assert "--rope-scaling {none,linear,yarn}" in out and "--cache-reuse" in out
    assert out.count("(llama.cpp ") == 2
