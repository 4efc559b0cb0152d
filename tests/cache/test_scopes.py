"""Cached work belongs to the salt and the adapters that made it, and what is erased is gone."""

import shutil

import gguf
import pytest

from pyllmtp import SessionError
from tests.conftest import PROMPT, load
from tests.makers import made
from tests.makers.adapter import write_adapter

TEXT = list(range(1000, 1100))


def cached(engine, prompt=TEXT, **request):
    return engine.generate(prompt, max_tokens=2, temperature=0, **request).stats.cached_tokens


def test_salts_stay_apart_in_the_folder_and_in_a_session(tmp_path):
    with load(cache_dir=tmp_path / "folder") as engine:
        assert [cached(engine, cache_salt=salt) for salt in ("secret a", "secret b")] == [0, 0]
        engine.save_session(tmp_path / "session")
    assert not any(b"secret" in file.read_bytes() for file in (tmp_path / "folder").iterdir())
    for options in {"cache_dir": tmp_path / "folder"}, {}, {"n_parallel": 2}:  # the last recomputes
        with load(**options) as engine:
            if "cache_dir" not in options:
                engine.load_session(tmp_path / "session")
            counts = [cached(engine, cache_salt=s) for s in (None, "c", "secret a", "secret b")]
        assert counts == [0, 0, 99, 99]


def test_lookup_drafts_nothing_from_another_salts_text():
    def accepted(salt):
        return engine.generate(PROMPT, cache_salt=salt, **request).stats.accepted

    request = {"max_tokens": 40, "temperature": 0, "adaptive": False}
    with load("headless", spec_type="ngram") as engine:
        first, again, other = accepted("a"), accepted("a"), accepted("b")
    assert again > 20 and other == first < 5


def test_an_adapter_with_another_alpha_shares_nothing(tmp_path):
    other = shutil.copy(made(write_adapter), tmp_path / "other.gguf")
    gguf.GGUFReader(other, "r+").fields["adapter.lora.alpha"].parts[-1][0] *= 4
    counts = []
    for adapter in made(write_adapter), made(write_adapter), other:
        with load(lora=adapter, cache_dir=tmp_path / "folder") as engine:
            counts.append(cached(engine))
    assert counts == [0, 99, 0]


def test_a_session_that_is_prefilled_again_keeps_its_adapter_scales(tmp_path):
    request = {"max_tokens": 4, "temperature": 0, "logprobs": 0, "lora_scales": [0]}
    with load(lora=made(write_adapter)) as engine:
        expected = engine.generate(TEXT, **request)
        engine.save_session(tmp_path / "session")
    with load(lora=made(write_adapter), n_parallel=2) as engine:
        engine.load_session(tmp_path / "session")
        answer = engine.generate(TEXT, **request)
        assert cached(engine) == 0 and answer.stats.cached_tokens == 99
    assert answer.logprobs[0].logprob == pytest.approx(expected.logprobs[0].logprob, abs=0.05)


def test_an_erased_conversation_is_gone_with_its_earlier_turns_and_no_other(tmp_path):
    other = list(range(2000, 2100))
    with load(cache_dir=tmp_path) as engine:
        cached(engine, other), cached(engine)
    with load(cache_dir=tmp_path) as engine:
        assert cached(engine, TEXT + other) >= 99
        engine.erase_slot(0)
        assert len(list(tmp_path.iterdir())) == 1
    with load(cache_dir=tmp_path) as engine:
        assert (cached(engine), cached(engine, other)) == (0, 99)


def test_a_prompt_that_is_not_to_be_cached_never_reaches_the_folder(tmp_path):
    folder, session = tmp_path / "folder", tmp_path / "session"
    with load(cache_dir=folder) as engine:
        cached(engine, cache_prompt=False), cached(engine, TEXT[::-1], cache_prompt=False)
        engine.save_session(session)
        engine.load_session(session)
    assert not list(folder.iterdir())


def test_a_second_question_after_a_long_text_is_mostly_cached():
    text = list(range(1000, 4000))
    with load(n_ctx=4096) as engine:
        cached(engine, text + [7] * 100)
        assert cached(engine, text + [8] * 100) > 0.9 * len(text)


def test_a_failed_save_names_its_true_cause(tiny, tmp_path, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    cached(tiny)
    with pytest.raises(SessionError, match="Choose another place"):
        tiny.save_session(tmp_path / "absent" / "session")
    monkeypatch.setattr("zipfile._ZipWriteFile.close", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tiny.save_session(tmp_path / "session")
    assert not list(tmp_path.iterdir())
