"""Downloads retry, resume, leave nothing behind, and share llama-server's cache."""

import json
import os

import pytest

from pyllmtp import ModelLoadError
from pyllmtp.cli import main
from tests.makers import synthetic
from tests.models.mock_hub import FAILURE_OFFSET, MockHub
from tests.models.test_repositories import chosen, downloaded, find


@pytest.fixture
def interrupted(hub, stubs):
    """The file on the hub, and the part of it in the cache."""
    model = stubs.model()
    hub.upload("a/b", {"M.gguf": (model := model.rename(model.with_stem("hashed")))})
    hub.failing = {"M.gguf"}
    with pytest.raises(ModelLoadError, match="could not be downloaded"):
        find("a/b")
    hub.failing = set()
    (part,) = hub.cache.glob("*/blobs/*")
    assert part.stat().st_size == FAILURE_OFFSET
    return model, part


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_download_goes_on_from_its_part_unless_that_is_damaged(hub, interrupted, is_damaged):
    model, part = interrupted
    if is_damaged:
        part.write_bytes(bytes(FAILURE_OFFSET))
    assert find("a/b").model.path.read_bytes() == model.read_bytes()
    assert hub.ranges[-1] == (None if is_damaged else f"bytes={FAILURE_OFFSET}-")
    assert [path.suffix for path in hub.cache.glob("*/blobs/*")] == [""]


def test_a_part_that_is_never_resumed_is_removed(hub, interrupted, stubs):
    _, part = interrupted
    (of_the_library := part.with_suffix(".1234.incomplete")).touch()
    hub.upload("a/b", {"M.gguf": stubs.model()})
    find("a/b")
    assert part.exists() and of_the_library.exists()
    for path in part, of_the_library:
        os.utime(path, (1, 1))
    find("a/b")
    assert not part.exists() and not of_the_library.exists()


@pytest.mark.parametrize("route", ["api", "resolve"])
def test_a_busy_hub_is_asked_again(hub, stubs, route):
    hub.upload("a/b", {"M.gguf": stubs.model(), "mtp-M.gguf": stubs.head()})
    hub.refusals[route] = 2
    find("a/b", spec_type="none")
    hub.refusals[route] = 2
    assert chosen("a/b")[:2] == ["M.gguf", "mtp-M.gguf"] and not hub.refusals[route]


def test_llama_servers_cache_and_endpoint(hub, stubs, tmp_path, monkeypatch):
    hub.upload("a/earlier", {"E.gguf": stubs.model()})
    earlier = find("a/earlier").model.path
    (mirror := MockHub()).upload("a/b", {"M.gguf": stubs.model()})
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "llama"))
    monkeypatch.setenv("MODEL_ENDPOINT", f"{mirror.url}/")
    path = find("a/b").model.path
    mirror.stop()
    assert path.is_relative_to(tmp_path / "llama")
    assert (find("a/b").model.path, find("a/earlier").model.path) == (path, earlier)


def test_inspect_downloads_only_headers(hub, capsys):
    files = {"M-Q8_0.gguf": synthetic(only="trunk"), "mtp-M.gguf": synthetic(only="head")}
    hub.upload("a/b", files)

    def inspected(*flags):
        assert main(["inspect", "a/b", "--json", "-c", "512", "-dev", "none", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    remote = inspected()
    assert (remote["model"], remote["head"]) == ("a/b/M-Q8_0.gguf", "a/b/mtp-M.gguf")
    assert not hub.cache.exists()
    local = inspected("--update")
    assert downloaded(hub) == files.keys()
    assert remote["memory"]["CPU"]["total"] == local["memory"]["CPU"]["total"]


def test_inspect_lists_the_quants_that_fit_a_card_that_is_not_here(hub, capsys):
    quants = {f"M-{q.upper()}.gguf": synthetic("0.8b", q, hollow=True) for q in ("q8_0", "q3_k")}
    hub.upload("a/b", quants)
    flags = [
        "--device-memory",
        "1.6G",
        "--host-memory",
        "16G",
        "-fitt",
        "0",
        "-ngl",
        "99",
        "-c",
        "65536",
    ]
    assert main(["inspect", "a/b", "--json", *flags]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert [(q["name"], q["fits"]) for q in facts["quants"]] == [
        ("a/b:Q3_K", True),
        ("a/b:Q8_0", False),
    ]
    assert (facts["verdict"], facts["memory"]["CPU"]["free"]) == ("does not fit", 16 << 30)
    assert main(["inspect", "a/b:Q3_K", *flags]) == 0
    assert "pyllmtp serve a/b:Q3_K -fitt 0 -ngl 99 -c 65536" in capsys.readouterr().out
    assert not hub.cache.exists()
    with pytest.raises(SystemExit):
        main(["inspect", "a/b", "--device-memory", "8"])
    assert "like 8G" in capsys.readouterr().err


def test_a_shared_head_is_passed_over_before_it_is_downloaded(hub, stubs):
    hub.upload(
        "a/b", {"M-Q8_0.gguf": stubs.model(), "mtp-M-shared-Q8_0.gguf": stubs.head(is_shared=True)}
    )
    assert "shared head" in find("a/b").head_problem
    hub.upload("a/b", {"mtp-M-BF16.gguf": stubs.head()})
    assert chosen("a/b")[1] == "mtp-M-BF16.gguf"
    assert downloaded(hub) == {"M-Q8_0.gguf", "mtp-M-BF16.gguf"}


def test_local_copies_of_published_layouts(stubs, tmp_path):
    def chosen_among(files):
        for name, file in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).symlink_to(file)
        return chosen(tmp_path / next(iter(files)))[1:]

    qat = {"a/G-qat-UD-Q4_K_XL.gguf": stubs.model(), "a/mtp-G.gguf": stubs.head()}
    assert chosen_among(qat) == ["mtp-G.gguf", None]
    large = {"b/M-Q4_K_M/M-Q4_K_M.gguf": stubs.model(), "b/mtp-M-Q8_0.gguf": stubs.head()}
    assert chosen_among(large | {"b/mmproj-M-f16.gguf": stubs.projector()}) == [
        "mtp-M-Q8_0.gguf",
        "mmproj-M-f16.gguf",
    ]
    own = {"c/M-Q8_0/M-Q8_0.gguf": stubs.model(), "c/M-Q8_0/mmproj.gguf": stubs.projector()}
    assert chosen_among(own | {"c/Other.gguf": stubs.model()}) == [None, "mmproj.gguf"]
