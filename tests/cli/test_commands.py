import io
import itertools
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.history import FileHistory
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

from pyllmtp import Chunk, Engine
from pyllmtp.cli import main
from pyllmtp.cli.line_editor import message_reader
from pyllmtp.cli.terminal import Printer
from pyllmtp.llama import kernel_sets
from pyllmtp.models.demo import demo_model
from pyllmtp.system.text_files import read_text
from tests.makers import synthetic

QUESTION = "What is the capital of France?"


@pytest.fixture
def run(capsys):
    def run(*arguments):
        status = main(
            ["run", str(demo_model()), "--temp", "0", "-n", "20", "-c", "512", *arguments]
        )
        return status, *capsys.readouterr()

    return run


def test_the_prompt_comes_from_an_argument_a_file_or_a_pipe(run, tmp_path, monkeypatch):
    status, answer, summary = run(QUESTION, "--no-adaptive")
    assert status == 0 and "Paris" in answer
    assert "/s" in summary and "accepted" in summary

    (tmp_path / "ma question é.txt").write_text(QUESTION, "utf-16")
    assert run("-f", str(tmp_path / "ma question é.txt"), "--no-adaptive")[1] == answer
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(QUESTION.encode())))
    assert run("--no-adaptive")[1] == answer


@pytest.mark.parametrize("flag", ["-f", "-sysf"])
def test_blank_lines_at_the_end_of_a_file_are_not_sent(run, tmp_path, monkeypatch, flag):
    sent, stream_chat = [], Engine.stream_chat

    def recording(engine, messages, **request):
        sent.append(messages[0]["content"])
        return stream_chat(engine, messages, **request)

    monkeypatch.setattr(Engine, "stream_chat", recording)
    (tmp_path / "text").write_text("Be brief.  \n\n")
    assert run(*["Hi"] * (flag == "-sysf"), flag, str(tmp_path / "text"), "-n", "1")[0] == 0
    assert sent == ["Be brief."]


def test_a_pipe_is_joined_with_the_prompt(run, tmp_path, monkeypatch):
    (tmp_path / "piped").write_text("My cat is called Biscuit.\n")
    with (tmp_path / "piped").open() as piped:
        monkeypatch.setattr(sys, "stdin", piped)
        assert "Biscuit" in run("What is my cat called?")[1]


def test_an_empty_template_file_is_refused(run, tmp_path):
    (tmp_path / "empty").touch()
    for flag, cause in ("--chat-template", "does not render"), ("--chat-template-file", "is empty"):
        status, _, error = run("Hi", flag, str(tmp_path / "empty"))
        assert status == 1 and cause in error


def test_flags_reach_the_request(run):
    flags = ["--raw", "--stop", "6", "--draft-vocab", "all", "-fa", "off", "-ctk", "q8_0"]
    assert run("1, 2, 3, 4,", *flags)[1] == " 5, \n"
    assert run("Hi", "--logit-bias", "33+99", "-n", "3")[1] == "111\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([" "], "empty"),
        (["Hi", "--top-p", "7"], "top_p"),
        (["Hi", "-ctk", "q9"], "cache_type_k"),
        (["-f", "absent.txt"], "No such file"),
        (["Hi " * 600], "n_ctx"),
    ],
)
def test_errors_are_one_line(run, arguments, cause):
    status, out, error = run(*arguments)
    assert (status, out, error.count("\n")) == (1, "", 1)
    assert cause in error


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_text_files_in_any_dress(tmp_path, encoding):
    (tmp_path / "p").write_bytes("één\r\ntwee".encode(encoding))
    assert read_text(str(tmp_path / "p")) == "één\ntwee"


def test_demo(tmp_path):
    command = [sys.executable, "-m", "pyllmtp", "demo"]
    out = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert out.count("def is_prime") >= 2
    assert "accepted" in out and "x the speed" in out


def test_doctor(capsys):
    assert main(["doctor", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert facts["kernels"] == [*kernel_sets(), "stock"][0]
    assert facts["kernels"] == "stock" or facts["backends"]["CPU"]["AVX2"] == "1"
    assert all(0 < d["free_bytes"] <= d["total_bytes"] for d in facts["devices"])
    assert main(["doctor"]) == 0
    assert "GiB free of" in capsys.readouterr().out


def test_inspect_says_why_there_is_no_head(capsys):
    assert main(["inspect", str(synthetic(only="trunk")), "-c", "4096"]) == 0
    out = capsys.readouterr().out
    assert "none: the tensors of its MTP layer were left out" in out and "GiB" in out


def test_chat_remembers_stops_and_clears(capsys, monkeypatch):
    lines = [
        QUESTION,
        "And what is the capital \\",
        "of Italy?",
        "Count to 99.",
        "/image absent.png",
        "Hi",
        "/clear",
    ]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join([*lines, QUESTION])))
    show, turns = Printer.show, itertools.count()

    def interrupted(chunks):
        yield next(chunks)
        raise KeyboardInterrupt

    monkeypatch.setattr(
        Printer, "show", lambda self, c: show(self, interrupted(c) if next(turns) == 2 else c)
    )
    assert main(["chat", "--temp", "0", "-n", "24", "-c", "512"]) == 0
    out, notes = capsys.readouterr()
    assert out.count("Paris") >= 2 and "Rome" in out
    assert "cached" in notes and "Stopped." in notes and "cannot read absent.png" in notes


def test_chat_retries_saves_and_loads(capsys, monkeypatch, tmp_path):
    first, second = tmp_path / "first é.json", tmp_path / "second.json"
    lines = ["/help", "/retry", QUESTION, "/retry", f"/save {first}", "/clear", f"/load {first}"]
    lines += ["/nonsense", "Thanks", f"/save {second}"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
    assert main(["chat", "--temp", "0", "-n", "12", "-c", "512"]) == 0
    out, notes = capsys.readouterr()
    assert out.count("Paris") >= 2 and "no question" in notes and "no command /nonsense" in notes
    saved, longer = (json.loads(file.read_text("utf-8")) for file in (first, second))
    assert len(saved) == 2 and longer[:2] == saved and len(longer) == 4


def test_a_paste_is_one_message_and_the_history_recalls_it(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(isatty=lambda: True))
    with create_pipe_input() as keys, create_app_session(keys, DummyOutput()):
        keys.send_text("\x1b[200~one\ntwo\x1b[201~\r")
        assert message_reader([])() == "one\ntwo"
    assert [*FileHistory(tmp_path / "pyllmtp/chat-history").load_history_strings()] == ["one\ntwo"]


def test_reasoning_is_dim_and_stays_out_of_pipes(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.delenv("NO_COLOR", raising=False)
    Printer().show([Chunk("", [], reasoning="Hm."), Chunk("Yes.", [])])
    assert capsys.readouterr() == ("Yes.\n", "\033[2mHm.\033[0m\n\n")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_message_template_and_grammar_files(run, tmp_path, encoding):
    texts = {
        "messages": json.dumps([{"role": "user", "content": "1, 2, 3,"}], indent=1),
        "chat-template-file": "{% for m in messages %}\n{{ m.content }}{% endfor %}",
        "grammar-file": "# digits\nroot ::= [ ,0-9]{5}\n",
    }
    for name, text in texts.items():
        (tmp_path / f"{name} é").write_text(text, encoding, newline="\r\n")
    assert run(*(f"--{name}={tmp_path}/{name} é" for name in texts))[:2] == (0, " 4, 5\n")
