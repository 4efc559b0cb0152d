"""Which models a router has, and the launch line of each."""

import argparse

import pytest

from pyllmtp import InvalidOptionError
from pyllmtp.cli import main, serve
from pyllmtp.cli.catalog import read_catalog
from pyllmtp.cli.commands import _parse
from pyllmtp.models.listing import models_in
from tests.makers import synthetic


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.delenv("LLAMA_CACHE", raising=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


def put(folder, *names, file=None):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(file or synthetic())
    return folder


def catalog(tmp_path, presets, *flags, encoding="utf-8"):
    (file := tmp_path / "models.ini").write_text(presets, encoding)
    arguments = ["--models-preset", str(file), *map(str, flags)]
    parser = argparse.ArgumentParser("pyllmtp serve", allow_abbrev=False)
    return {entry.name: entry for entry in read_catalog(_parse(parser, serve, arguments))}


def test_the_names_in_a_folder(tmp_path):
    put(tmp_path, "a-Q4_K_M.gguf", "b/x.gguf", "b/mmproj-F16.gguf", "b/MTP/x.gguf", ".trash/y.gguf")
    put(tmp_path, "c/c-Q8_0.gguf", "c/c-Q4_0.gguf", "owner/repo/z.gguf", "._a.gguf", "b.gguf")
    put(tmp_path, "big/big-00001-of-00002.gguf", "big/big-00002-of-00002.gguf")
    put(tmp_path, "a-assistant.gguf", file=synthetic(only="head"))
    names = "a-Q4_K_M b b/x big c/c-Q4_0 c/c-Q8_0 owner/repo"
    assert sorted(models_in(tmp_path)) == names.split()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_come_from_variables_then_presets_then_the_command_line(
    tmp_path, monkeypatch, encoding
):
    presets = """version = 1\r
    ; a comment\r
    [*]\r
    c = 8192\r
    temp = 0.5  # another\r
    [a]\r
    c = 4096\r
    ngl = 3\r
    LLAMA_ARG_CACHE_RAM = 0\r
    jinja = false\r
    cmoe = on\r
    alias = x, y\r
    hf-token = secret\r
    load-on-startup = true\r
    [é 100%]\r
    model = ~/m.gguf\r
    """
    for name, value in {"LLAMA_ARG_CTX_SIZE": "1", "LLAMA_ARG_THREADS": "7"}.items():
        monkeypatch.setenv(name, value)
    folder = put(tmp_path / "models", "a.gguf", "b.gguf")
    typed = "--models-dir", folder, "-ngl", -1, "--port", 1, "--api-key", "key"
    found = catalog(tmp_path, presets, *typed, encoding=encoding)
    common = {"--threads=7", "--temp=0.5", "-ngl=-1"}
    own = {f"--model={folder}/a.gguf", "-c=4096", "--cache-ram=0", "--no-jinja", "-cmoe"}
    assert {*found["a"].arguments} == common | own
    assert {*found["b"].arguments} == common | {f"--model={folder}/b.gguf", "-c=8192"}
    assert {*found["é 100%"].arguments} == common | {"--model=~/m.gguf", "-c=8192"}
    assert (found["a"].aliases, found["a"].environment["HF_TOKEN"]) == (["x", "y"], "secret")
    assert [name for name in found if found[name].loads_on_startup] == ["a"]
    assert "LLAMA_ARG_THREADS" not in found["a"].environment


def test_cached_models_are_listed_unless_a_preset_stands_for_them(tmp_path, cache):
    put(cache / "models--me--one/snapshots/c0", "m-Q8_0.gguf", "m-Q4_K_M.gguf", "mmproj-F16.gguf")
    presets = "[mine]\nhf-repo = me/one:Q8_0\ndedup-cache-models = 1\n[me/absent:Q4_0]\n"
    listed = {name: entry.is_listed for name, entry in catalog(tmp_path, presets).items()}
    assert listed == {"mine": True, "me/absent:Q4_0": True, "me/one:Q4_K_M": True} | {
        "me/one:Q8_0": False
    }


@pytest.mark.parametrize(
    ("presets", "cause"),
    [
        ("[a]\nm = x\nctx = 4", r"`ctx = 4` in \[a\]"),
        ("[a]\nm = x\njinja = perhaps", "true or false"),
        ("[a]\nm = x\ncontext-shift = 1", "never shifts"),
        ("[a]\nm = x\napi-key = k", "command line"),
        ("[a]\nm = x\n--jinja", "Line 3"),
        ("c = 512\n[a]\nm = x", r"under \[\*\]"),
        ("version = 2", "version = 1"),
        ("[a]\nc = 512", "names no model"),
        ("[a]\nm = x\n[b]\nm = y\nalias = a", "both called a"),
        ("[*]\nload-on-startup = 1\n[a]\nm = x\n[b]\nm = y", "Raise --models-max"),
    ],
)
def test_a_bad_preset_is_refused_with_its_cause(tmp_path, presets, cause):
    with pytest.raises(InvalidOptionError, match=cause):
        catalog(tmp_path, presets, "--models-max", 1)


def test_a_router_needs_models_and_no_single_one(tmp_path, capsys):
    for flags, cause in [
        ([], "Give a model"),
        (["--models-dir", str(tmp_path / "absent")], "must be a folder"),
        (["m.gguf", "--models-dir", str(tmp_path)], "is one model"),
    ]:
        assert main(["serve", "--port", "0", *flags]) == 1 and cause in capsys.readouterr().err
