import base64

import pytest

from pyllmtp import ContextOverflowError, InvalidOptionError, ModelLoadError
from tests.conftest import assert_same_until_a_near_tie, load, load_family, user
from tests.makers import made, synthetic
from tests.makers.projector import bitmap, write_projector
from tests.peer import Peer, mtp_flags
from tests.test_parity import AS_LLAMA_SERVER

GREEDY = {"temperature": 0, "max_tokens": 48, "adaptive": False, "logprobs": 2}


def looking(*images, text="What is this?"):
    urls = [f"data:image/bmp;base64,{base64.b64encode(image).decode()}" for image in images]
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [user([*parts, {"type": "text", "text": text}])]


@pytest.fixture(scope="module")
def sighted():
    with load(mmproj=made(write_projector), n_ubatch=32) as engine:
        yield engine


def test_the_same_answer_and_acceptance_as_llama_server():
    projector, messages = made(write_projector), looking(bitmap(1), bitmap(2, 96, 256))
    with load(mmproj=projector, n_max=3, **AS_LLAMA_SERVER) as engine:
        ours = engine.chat(messages, **GREEDY)
    flags = "--mmproj", projector, "-c", 1024, "-t", 2, "-dev", "none", *mtp_flags(3)
    with Peer(synthetic(), *flags) as peer:
        request = {"temperature": 0, "max_tokens": 48, "verbose": True, "return_tokens": True}
        theirs = peer.post("/v1/chat/completions", messages=messages, **request)
    assert ours.stats.prompt_tokens == theirs["usage"]["prompt_tokens"]
    assert ours.token_ids == theirs["__verbose"]["tokens"]
    assert ours.stats.accepted >= theirs["timings"]["draft_n_accepted"] - 3 > 15


def test_an_image_is_cached_by_its_pixels(sighted, tmp_path):
    first = sighted.chat(looking(bitmap(1, 384, 256)), **GREEDY)
    other = sighted.chat(looking(bitmap(2, 384, 256)), **GREEDY)
    assert other.stats.cached_tokens < 16 and other.logprobs[0] != first.logprobs[0]

    sighted.save_session(tmp_path / "s")
    (tmp_path / "é 1.bmp").write_bytes(bitmap(1, 384, 256))
    by_path = looking()
    by_path[0]["content"].insert(0, {"type": "image", "image": tmp_path / "é 1.bmp"})
    with load(mmproj=made(write_projector)) as restarted:
        restarted.load_session(tmp_path / "s")
        for engine in sighted, restarted:
            again = engine.chat(by_path, **GREEDY | {"n_max": 0})
            assert again.stats.cached_tokens == first.stats.prompt_tokens - 1 > 96
            assert again.token_ids == first.token_ids


def test_a_model_with_plain_positions_and_a_shared_cache_head():
    with load_family("gemma4", mmproj=made(write_projector)) as engine:
        runs = [engine.chat(looking(bitmap(1)), n_max=n, **GREEDY) for n in (3, 0)]
    assert runs[0].stats.accepted
    assert_same_until_a_near_tie(*runs)


def test_bad_images_and_projectors(sighted):
    huge = bitmap(1)[:18] + (20_000).to_bytes(4, "little") * 2 + bitmap(1)[26:]
    for image, cause in (b"text", "no known image format"), (huge, "too many pixels"):
        with pytest.raises(InvalidOptionError, match=cause):
            sighted.chat(looking(image))
    with pytest.raises(ContextOverflowError):
        sighted.chat(looking(bitmap(1, 1280, 1024)))
    assert sighted.chat(looking(bitmap(1)), max_tokens=2).token_ids
    with pytest.raises(ModelLoadError, match="not a projector"):
        load(mmproj=synthetic())
    with pytest.raises(ModelLoadError, match="own mmproj"):
        load(mmproj=made(write_projector, out=128))
