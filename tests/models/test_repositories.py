"""From a repository's name to its files, through huggingface_hub and a mock hub."""

import re
import time

import huggingface_hub
import pytest

from pyllmtp import InvalidOptionError, ModelLoadError, MTPUnavailableError
from pyllmtp.load.engine_files import find_with_profile
from tests.makers.stubs import WEIGHT_BYTES
from tests.models.mock_hub import TOKEN


def find(name, **options):
    return find_with_profile(name, options)[0]


def chosen(name, **options):
    """The names of the model, the head and the projector."""
    files = find(name, **options)
    return [file and file.path.name for file in (files.model, files.head, files.projector)]


def downloaded(hub):
    """Since `hub.requests` was cleared. Only a download asks for a file's metadata."""
    heads = (line for line in hub.requests if line.startswith("HEAD"))
    return {re.sub(".*/resolve/[^/]+/", "", line) for line in heads}


@pytest.fixture
def repo(hub, stubs):
    """`a/b`, with the layout of ggml-org's Qwen3.6."""
    files = {f"M-{quant}.gguf": stubs.model() for quant in ("IQ1_S", "Q4_K_M", "Q8_0")}
    files |= {f"mtp-M-{quant}.gguf": stubs.head() for quant in ("Q4_0", "Q8_0", "BF16")}
    files |= {f"mmproj-{quant}.gguf": stubs.projector() for quant in ("BF16", "F16", "F32")}
    return hub.upload("a/b", files)


DEFAULT = ["M-Q4_K_M.gguf", "mtp-M-Q4_0.gguf", "mmproj-F16.gguf"]


def test_a_name_brings_the_model_its_head_and_its_projector(hub, repo):
    assert chosen("a/b") == DEFAULT
    assert downloaded(hub) == {*DEFAULT}
    assert chosen("a/b:Q8_0")[:2] == ["M-Q8_0.gguf", "mtp-M-Q8_0.gguf"]


def test_companions_that_are_turned_off_are_not_touched(hub, repo):
    assert chosen("a/b", spec_type="ngram", mmproj=None) == ["M-Q4_K_M.gguf", None, None]
    assert {*hub.bytes_sent} == {"M-Q4_K_M.gguf"}


def test_a_model_with_its_head_inside_needs_no_other(hub, stubs):
    hub.upload("a/b", {"M-Q4_K_M-mtp.gguf": stubs.model(True), "mtp-M.gguf": stubs.head()})
    assert find("a/b:Q4_K_M").head_inside
    assert "mtp-M.gguf" not in hub.bytes_sent


def test_other_quants_of_the_model_are_not_taken_for_heads(hub, stubs):
    files = {f"Assistant-{q}.gguf": stubs.model(architecture="llama") for q in ("Q4_K_M", "Q8_0")}
    hub.upload("a/b", files)
    assert not find("a/b").head_problem and len(hub.bytes_sent) == 1


def test_the_layout_of_unsloths_gemma(hub, stubs):
    files = {"G-UD-Q4_K_XL.gguf": stubs.model(architecture="gemma4")}
    heads = "mtp-G.gguf", "MTP/G-Q8_0-MTP.gguf", "MTP/G-BF16-MTP.gguf"
    hub.upload("a/b", files | {name: stubs.gemma_head() for name in heads})
    assert chosen("a/b")[1] == "mtp-G.gguf"
    assert chosen("a/b", draft_model="a/b:BF16")[1] == "G-BF16-MTP.gguf"
    hub.upload("a/c", files | {name: stubs.gemma_head() for name in heads[1:]})
    assert chosen("a/c")[1] == "G-Q8_0-MTP.gguf"


def test_each_model_of_a_repository_gets_its_own_companions(hub, stubs):
    files = {"A/A-Q4_K_M.gguf": stubs.model(), "B/B-Q8_0.gguf": stubs.model()}
    hub.upload("a/b", files | {"mtp-B.gguf": stubs.head(), "B/mmproj.gguf": stubs.projector()})
    assert chosen("a/b") == ["A-Q4_K_M.gguf", None, None]
    assert chosen("a/b:Q8_0") == ["B-Q8_0.gguf", "mtp-B.gguf", "mmproj.gguf"]


def test_drafters_are_never_the_model(hub, stubs):
    files = {
        f"{kind}-M-Q8_0.gguf": stubs.model(architecture="dflash") for kind in ("dflash", "dspark")
    }
    files["eagle3-M-Q8_0.gguf"] = stubs.model(architecture="eagle3")
    # Only their headers give these two away.
    files |= {"D-Q8_0.gguf": stubs.model(architecture="dflash"), "H-Q8_0.gguf": stubs.head()}
    hub.upload("a/b", files | {"M-long-name-IQ4_XS-4.19bpw.gguf": stubs.model()})
    assert chosen("a/b") == ["M-long-name-IQ4_XS-4.19bpw.gguf", None, None]
    with pytest.raises(ModelLoadError, match=r"no Q8_0 file.*a/b:IQ4_XS"):
        find("a/b:Q8_0")
    with pytest.raises(ModelLoadError, match="holds an EAGLE-3, DFlash or DSpark drafter"):
        find("a/b/dflash-M-Q8_0.gguf")
    with pytest.raises(MTPUnavailableError, match="holds an EAGLE-3"):
        find("a/b", draft_model="a/b/eagle3-M-Q8_0.gguf", spec_type="draft-mtp")
    assert downloaded(hub) == {"M-long-name-IQ4_XS-4.19bpw.gguf", "eagle3-M-Q8_0.gguf"}


def test_a_drafter_is_fetched_if_asked_for_or_if_there_is_no_head(hub, stubs):
    files = {f"{kind}-M-Q8_0.gguf": stubs.drafter(kind) for kind in ("dflash", "eagle3")}
    files |= {"dspark-M-Q4_0.gguf": stubs.drafter("dflash", n_embd=32)}
    hub.upload("a/b", files | {"M-Q4_K_M.gguf": stubs.model(), "mtp-M.gguf": stubs.head()})
    assert not find("a/b").drafter and downloaded(hub) == {"M-Q4_K_M.gguf", "mtp-M.gguf"}
    both = find("a/b", spec_type="draft-mtp,draft-eagle3")
    assert both.head and both.drafter.path.name == "eagle3-M-Q8_0.gguf"
    hub.upload("a/c", files | {"M-Q4_K_M.gguf": stubs.model()})
    assert find("a/c").drafter.path.name == "dflash-M-Q8_0.gguf"
    assert "dspark-M-Q4_0.gguf" not in downloaded(hub)  # it is for a narrower model


def test_whole_models_are_not_downloaded_as_heads(hub, stubs):
    files = {f"M-{quant}-mtp.gguf": stubs.model(True) for quant in ("Q2_K", "Q4_K_M", "Q8_0")}
    files["mtp-M-F16.gguf"] = stubs.model(True, weight_bytes=1 << 30)
    hub.upload("a/b", files | {"M-Q4_K_M.gguf": stubs.model()})
    files = find("a/b")
    assert not files.head and "is a whole model with the head inside" in files.head_problem
    assert downloaded(hub) == {"M-Q4_K_M.gguf"}
    assert not {"M-Q2_K-mtp.gguf", "M-Q8_0-mtp.gguf"} & {*hub.bytes_sent}


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda stubs: stubs.head(n_embd=32), "takes rows of 32"),
        (lambda stubs: stubs.head(n_vocab=99), "has 99 tokens"),
        (lambda stubs: stubs.gemma_head(), "gemma4-assistant head"),
        (lambda stubs: stubs.raw(b"<html>"), "damaged"),
        (lambda stubs: stubs.raw(stubs.head().read_bytes()[:300]), "damaged"),
    ],
)
def test_a_head_that_cannot_be_used_is_not_downloaded(hub, stubs, make, problem):
    hub.upload("a/b", {"M-Q8_0.gguf": stubs.model(), "mtp-M-Q8_0.gguf": make(stubs)})
    files = find("a/b")
    assert not files.head and problem in files.head_problem
    for asked in {"draft_model": "a/b"}, {"spec_type": "draft-mtp"}:
        with pytest.raises(MTPUnavailableError, match=problem):
            find("a/b", **asked)
    assert downloaded(hub) == {"M-Q8_0.gguf"}
    hub.upload("a/b", {"mtp-M-F16.gguf": stubs.head()})
    assert chosen("a/b")[1] == "mtp-M-F16.gguf"


def test_a_projector_that_does_not_match_is_not_downloaded(hub, stubs, log):
    hub.upload("a/b", {"M.gguf": stubs.model(), "mmproj-F16.gguf": stubs.projector(n_embd=32)})
    assert not find("a/b").projector
    assert "Images are off" in log.text and "size 32, and the model takes 64" in log.text
    with pytest.raises(ModelLoadError, match=r"no projector.*size 32"):
        find("a/b", mmproj="a/b")
    assert downloaded(hub) == {"M.gguf"}


def test_draft_model_and_mmproj_take_repositories(hub, repo, stubs, log):
    model = stubs.model()
    named = chosen(model, draft_model="a/b:Q8_0", mmproj="a/b")
    assert named[1:] == ["mtp-M-Q8_0.gguf", "mmproj-F16.gguf"] and downloaded(hub) == {*named[1:]}
    exact = chosen(model, draft_model="a/b/mtp-M-BF16.gguf", mmproj="a/b/mmproj-F32.gguf")
    assert exact[1:] == ["mtp-M-BF16.gguf", "mmproj-F32.gguf"]
    assert chosen(model, draft_model="a/b:Q4_K_M")[1] == "mtp-M-Q8_0.gguf"
    assert "no usable Q4_K_M file" in log.text
    for option in "draft_model", "mmproj":
        with pytest.raises(ModelLoadError, match="no such repository"):
            find(model, **{option: "a/absent"})


@pytest.mark.parametrize("prefix", ["mtp-", ""])
def test_a_repository_of_heads_only(hub, stubs, prefix):
    hub.upload("a/heads", {f"{prefix}M-{quant}.gguf": stubs.head() for quant in ("Q8_0", "F16")})
    assert chosen(stubs.model(), draft_model="a/heads")[1] == f"{prefix}M-Q8_0.gguf"
    assert chosen(stubs.model(), draft_model="a/heads:F16")[1] == f"{prefix}M-F16.gguf"
    with pytest.raises(ModelLoadError, match="draft_model"):
        find("a/heads")


def test_draft_model_takes_a_whole_model_if_there_is_no_separate_head(hub, stubs, log):
    hub.upload("a/b", {"M-Q8_0.gguf": stubs.model(True)})
    assert chosen(stubs.model(), draft_model="a/b")[1] == "M-Q8_0.gguf"
    assert "has no separate head" in log.text

    hub.upload("a/c", {"W-Q8_0.gguf": stubs.model(True), "mtp-W.gguf": stubs.head()})
    hub.failing = {"mtp-W.gguf"}
    with pytest.raises(ModelLoadError, match=r"mtp-W\.gguf could not be downloaded"):
        find(stubs.model(), draft_model="a/c")
    hub.upload("a/c", {"mtp-W.gguf": stubs.head(n_embd=32)})
    with pytest.raises(MTPUnavailableError, match="takes rows of 32"):
        find(stubs.model(), draft_model="a/c")
    assert downloaded(hub) == {"M-Q8_0.gguf"}


def test_draft_model_takes_a_repository_of_a_smaller_model(hub, stubs):
    hub.upload("a/small", {f"S-{quant}.gguf": stubs.model() for quant in ("Q2_K", "Q8_0")})
    large = stubs.model(weight_bytes=4 * WEIGHT_BYTES)
    assert find(large, draft_model="a/small:Q8_0").drafter.path.name == "S-Q8_0.gguf"
    assert downloaded(hub) == {"S-Q8_0.gguf"}


def test_an_exact_file(hub, repo):
    assert chosen("a/b/M-IQ1_S.gguf")[:2] == ["M-IQ1_S.gguf", "mtp-M-Q4_0.gguf"]
    with pytest.raises(ModelLoadError, match=r"has no M\.gguf.*a/b/mtp-M-BF16\.gguf"):
        find("a/b/M.gguf")
    with pytest.raises(ModelLoadError, match="Pass it as draft_model"):
        find("a/b/mtp-M-BF16.gguf")
    assert "mtp-M-BF16.gguf" not in downloaded(hub)


@pytest.mark.parametrize("ignores_ranges", [False, True])
def test_a_long_header_is_read_without_the_weights(hub, stubs, ignores_ranges):
    hub.ignores_ranges = ignores_ranges
    hub.upload("a/b", {"mtp-M.gguf": stubs.head(n_vocab=40_000, weight_bytes=1 << 30)})
    with pytest.raises(MTPUnavailableError, match="has 40000 tokens"):
        find(stubs.model(), draft_model="a/b")
    assert hub.bytes_sent.total() < 64 << 20


SHARDS = [f"Q8_0/M-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]


def test_shards_in_folders(hub, stubs):
    files = {"mtp-M.gguf": stubs.head(), "mmproj-F16.gguf": stubs.projector()}
    hub.upload("a/b", files | dict(zip(SHARDS, stubs.shards(), strict=True)))
    expected = ["M-Q8_0-00001-of-00002.gguf", "mtp-M.gguf", "mmproj-F16.gguf"]
    assert chosen("a/b:Q8_0") == chosen(f"a/b/{SHARDS[1]}") == expected
    hub.upload("a/c", {SHARDS[0]: stubs.shards()[0]})
    with pytest.raises(ModelLoadError, match=r"lacks the shard .*00002-of"):
        find("a/c")
    hub.stop()
    assert chosen("a/b:Q8_0") == expected


def test_an_interrupted_download(hub, stubs):
    first, second = stubs.shards()
    second = second.rename(second.with_stem("hashed"))
    hub.upload("a/b", dict(zip(SHARDS, (first, second), strict=True)))
    hub.failing = {SHARDS[1]}
    with pytest.raises(ModelLoadError, match=r"00002-of-00002\.gguf could not be downloaded"):
        find("a/b")
    hub.failing = set()
    hub.requests.clear()
    path = find("a/b").model.path
    assert (path.parent.parent / SHARDS[1]).read_bytes() == second.read_bytes()
    assert not any(line.startswith("HEAD") and "00001-of" in line for line in hub.requests)


def test_a_companion_that_fails_to_download_is_left_out(hub, repo):
    hub.failing = {"mtp-M-Q4_0.gguf"}
    files = find("a/b")
    assert not files.head and "could not be downloaded" in files.head_problem
    assert downloaded(hub) == {"M-Q4_K_M.gguf", "mmproj-F16.gguf"}
    hub.failing = set()
    assert chosen("a/b") == DEFAULT


def test_a_gated_repository(hub, repo, monkeypatch):
    hub.gated = {"a/b"}
    with pytest.raises(ModelLoadError, match=r"is gated.*HF_TOKEN"):
        find("a/b")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert chosen("a/b", spec_type="none") == [DEFAULT[0], None, DEFAULT[2]]
    monkeypatch.delenv("HF_TOKEN")
    files = find("a/b")
    assert files.projector and "is gated" in files.head_problem


def test_a_cached_model_costs_one_request(hub, repo, log):
    find("a/b")
    hub.upload("a/b", {"README.md": __file__})
    hub.requests.clear()
    log.clear()
    assert chosen("a/b") == DEFAULT
    assert hub.requests == ["GET /api/models/a/b"] and not log.text


@pytest.mark.parametrize("outage", ["refused", "hanging", "deleted"])
def test_a_cached_model_opens_without_the_hub(hub, repo, outage, monkeypatch):
    monkeypatch.setattr("pyllmtp.models.repository.CHECK_TIMEOUT", 0.3)
    monkeypatch.setattr("pyllmtp.models.repository.DOWNLOAD_TIMEOUT", 1.0)
    find("a/b")
    if outage == "refused":
        hub.stop()
    hub.hanging_routes = {"api"} if outage == "hanging" else set()
    hub.branches.clear()
    started = time.monotonic()
    assert chosen("a/b") == DEFAULT
    assert time.monotonic() - started < 1.0
    assert chosen("a/b/M-Q4_K_M.gguf", draft_model="a/b", mmproj="a/b") == DEFAULT
    with pytest.raises(ModelLoadError, match=r"could not be downloaded.*cache has M-Q4_K_M"):
        find("a/b:Q8_0")


def test_a_hub_that_lists_files_and_then_hangs_is_waited_for_once(hub, repo, monkeypatch):
    find("a/b", spec_type="none", mmproj=None)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DOWNLOAD_TIMEOUT", 0.1)
    hub.hanging_routes = {"resolve"}
    hub.requests.clear()
    assert chosen("a/b") == [DEFAULT[0], None, None]
    assert len({line for line in hub.requests if "/resolve/" in line}) == 1


def test_a_cache_that_holds_only_the_model_gets_the_head(hub, repo, stubs):
    huggingface_hub.hf_hub_download("a/b", DEFAULT[0])
    branches, hub.branches = hub.branches, {}
    assert "could not be searched" in find("a/b").head_problem
    hub.branches = branches
    hub.upload("a/b", {DEFAULT[1]: stubs.head()})  # so the head lands in another snapshot
    hub.requests.clear()
    assert chosen("a/b") == DEFAULT and downloaded(hub) == {*DEFAULT[1:]}
    hub.stop()
    assert chosen("a/b") == DEFAULT


def test_a_cached_quant_is_the_default_only_without_the_hub(hub, repo, log):
    find("a/b:IQ1_S")
    hub.failing = {DEFAULT[0]}
    assert chosen("a/b")[0] == "M-IQ1_S.gguf"
    hub.failing, branches, hub.branches = set(), hub.branches, {}
    assert chosen("a/b")[0] == "M-IQ1_S.gguf"
    assert log.text.count("Opening the cached a/b/M-IQ1_S.gguf") == 2
    hub.branches = branches
    assert chosen("a/b") == DEFAULT


def title(files):
    return files.model.values["general.name"]


def test_a_newer_upload_is_reported_and_update_fetches_it(hub, stubs, log):
    hub.upload("a/b", {"M.gguf": stubs.model(name="old"), "mtp-M.gguf": stubs.head()})
    find("a/b")
    hub.upload("a/b", {"M.gguf": stubs.model(name="new")})  # of the same size
    assert title(find("a/b")) == "old"
    assert (
        log.text.count("newer upload") == 1 and "a/b/M.gguf" in log.text and "--update" in log.text
    )

    hub.failing = {"M.gguf"}
    assert title(find("a/b", update=True)) == "old" and "Keeping the cached" in log.text
    hub.failing = set()
    hub.requests.clear()
    assert title(find("a/b", update=True)) == "new" and downloaded(hub) == {"M.gguf"}
    log.clear()
    assert title(find("a/b")) == "new" and not log.text
    hub.stop()
    assert title(find("a/b")) == title(find("a/b", update=True)) == "new"


def test_a_damaged_upload_does_not_replace_a_cached_model(hub, stubs, log):
    hub.upload("a/b", {"M-Q2_K.gguf": stubs.model(name="old")})
    find("a/b")
    hub.upload("a/b", dict.fromkeys(["M-Q2_K.gguf", "M-Q4_K_M.gguf"], stubs.raw(b"<html>")))
    assert title(find("a/b")) == title(find("a/b:Q2_K", update=True)) == "old"
    assert "M-Q4_K_M.gguf is damaged" in log.text and "M-Q2_K.gguf is damaged" in log.text


def test_a_cached_file_that_was_renamed_on_the_hub_still_opens(hub, stubs, log):
    hub.upload("a/b", {"M-v1-Q8_0.gguf": stubs.model()})
    find("a/b")
    hub.upload("a/b", {"M-v1-Q8_0.gguf": None, "M-Q8_0.gguf": stubs.model()})
    assert chosen("a/b")[0] == "M-v1-Q8_0.gguf" and "no longer on the hub" in log.text
    assert chosen("a/b", update=True)[0] == chosen("a/b")[0] == "M-Q8_0.gguf"


def test_revision(hub, stubs):
    first = hub.upload("a/b", {"M.gguf": stubs.model(name="first")})
    hub.upload("a/b", {"M.gguf": stubs.model(name="second"), "mtp-M.gguf": stubs.head()})
    hub.upload("a/b", {"M.gguf": stubs.model(name="proposed")}, branch="refs/pr/1")
    with pytest.raises(ModelLoadError, match="no such revision"):
        find("a/b", revision="absent")
    for _ in "online", "offline":
        assert title(find("a/b", revision="refs/pr/1")) == "proposed"
        assert title(find("a/b")) == "second"
        pinned = find("a/b", revision=first)
        assert title(pinned) == "first" and not pinned.head
        hub.stop()
    assert title(find("a/b")) == "second"
    with pytest.raises(ModelLoadError, match="could not be downloaded"):
        find("a/b", revision="absent")


def test_a_revision_that_cannot_apply(stubs):
    with pytest.raises(InvalidOptionError, match="needs a repository"):
        find(stubs.model(), revision="main")
    with pytest.raises(InvalidOptionError, match="name of a branch"):
        find("a/b", revision="v1/../../x")
