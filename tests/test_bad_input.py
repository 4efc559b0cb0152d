"""Each bad input gives a typed error that names the cause, and spoils nothing."""

import math

import pytest

from pyllmtp import (
    ContextOverflowError,
    DecodeError,
    Engine,
    InvalidOptionError,
    ModelLoadError,
)
from tests.conftest import PROMPT, load, user
from tests.makers import synthetic


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: b"<html>Not found</html>", "not a GGUF"),
        (lambda data: data[:3], "not a GGUF"),
        (lambda data: data[:100_000], "damaged or cut off"),
        (lambda data: data[:-1000], r"cut off: it has [\d,]+ of"),
        (lambda data: data[:8] + b"\xff" * 16 + data[24:], "damaged"),
        (lambda data: data.replace(b"qwen35", b"qwen99"), "unknown model architecture"),
        (lambda data: data.replace(b"blk.1.ssm_a", b"blk.1.ssm_z"), "ssm_a' not found"),
    ],
)
def test_damaged_files(tmp_path, damage, cause):
    path = tmp_path / "mödel file.gguf"
    path.write_bytes(damage(synthetic().read_bytes()))
    with pytest.raises(ModelLoadError, match=cause):
        Engine(path)


def test_paths_that_are_not_models(tmp_path):
    for path, cause in [
        (tmp_path / "absent.gguf", "No such file"),
        ("models/absent.gguf", "No such file"),
        (tmp_path, "directory"),
        ("nul\0.gguf", "null"),
        (None, "a path or owner/repo"),
        (synthetic(only="head"), "only an MTP head"),
    ]:
        with pytest.raises(ModelLoadError, match=cause):
            Engine(path)


def test_a_missing_shard(tmp_path):
    first = synthetic(shard=30)
    (tmp_path / first.name).symlink_to(first)
    with pytest.raises(ModelLoadError, match="00002-of-00003"):
        Engine(tmp_path / first.name)


def test_an_assertion_in_llama_cpp_becomes_an_error():
    with pytest.raises(ModelLoadError, match="n_expert"):
        load(synthetic("tiny-moe", keys={"qwen35moe.expert_used_count": 99}))


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"nctx": 5}, InvalidOptionError, "Did you mean 'n_ctx'"),
        ({"temperature": 0}, InvalidOptionError, "belongs to a request"),
        ({"n_ctx": -1}, InvalidOptionError, "n_ctx=-1"),
        ({"n_ubatch": -2}, InvalidOptionError, "n_ubatch=-2"),
        ({"p_min": math.nan}, InvalidOptionError, "p_min=nan"),
        ({"cache_type_k": "q3_k"}, InvalidOptionError, "q8_0"),
        ({"cache_type_v": "q8_0", "flash_attn": False}, ModelLoadError, "flash_attn"),
        ({"cache_type_v_draft": "q8_0", "flash_attn": False}, ModelLoadError, "flash_attn"),
        ({"n_ctx": 2**30}, InvalidOptionError, "n_ctx"),
    ],
    ids=str,
)
def test_engine_options(options, error, cause):
    with pytest.raises(error, match=cause):
        load(**options)


@pytest.mark.parametrize(
    ("prompt", "options", "error", "cause"),
    [
        ("", {}, InvalidOptionError, "empty"),
        ([], {}, InvalidOptionError, "empty"),
        ([5, -1], {}, InvalidOptionError, "id -1"),
        ([151_936], {}, InvalidOptionError, "0 to 151935"),
        ([2**70], {}, InvalidOptionError, "token ids"),
        ([1.5], {}, InvalidOptionError, "token ids"),
        ([[1], [2, 3]], {}, InvalidOptionError, "token ids"),
        (b"bytes", {}, InvalidOptionError, "token ids"),
        (None, {}, InvalidOptionError, "token ids"),
        ("\ud800", {}, InvalidOptionError, "Unicode"),
        ([7] * 1024, {}, ContextOverflowError, "1024 tokens.*raise n_ctx"),
        (PROMPT, {"temprature": 1}, InvalidOptionError, "Did you mean 'temperature'"),
        (PROMPT, {"n_ctx": 1}, InvalidOptionError, "belongs to the engine"),
        (PROMPT, {"temperature": math.nan}, ValueError, "temperature=nan"),
        (PROMPT, {"top_p": 2}, InvalidOptionError, "top_p=2"),
        (PROMPT, {"max_tokens": -2}, InvalidOptionError, "max_tokens=-2"),
        (PROMPT, {"n_max": 16}, InvalidOptionError, "15"),
        (PROMPT, {"stop": [""]}, InvalidOptionError, "stop"),
        (PROMPT, {"logit_bias": {5: math.nan}}, InvalidOptionError, "finite"),
        (PROMPT, {"logit_bias": {10**6: 1}}, InvalidOptionError, "logit_bias holds the id"),
    ],
)
def test_requests(tiny, prompt, options, error, cause):
    with pytest.raises(error, match=cause):
        tiny.stream(prompt, **options)
    assert len(tiny.generate(PROMPT, max_tokens=4).token_ids) == 4


def test_a_failure_in_the_middle_of_a_round(demo):
    request = {"max_tokens": 8, "temperature": 0, "adaptive": False}
    expected = demo.generate(PROMPT, **request).text
    with pytest.raises(DecodeError, match="bans every token"):
        demo.generate(PROMPT, logit_bias=dict.fromkeys(range(49_152), -math.inf), n_max=0)
    assert demo.generate(PROMPT, **request).text == expected


def test_detokenize_checks_ids(tiny):
    with pytest.raises(InvalidOptionError, match="id 999999"):
        tiny.detokenize([999_999])


def test_a_download_whose_tail_is_still_zeros(tmp_path, tiny):
    data = tiny.path.read_bytes()
    (file := tmp_path / "half.gguf").write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    with load(file) as engine, pytest.raises(DecodeError, match=r"half\.gguf is probably damaged"):
        engine.generate("Hi", max_tokens=8)


def test_a_huge_prompt_is_refused_after_tokenizing_only_its_start(tiny, monkeypatch):
    sizes, tokenize = [], tiny._model.tokenize
    monkeypatch.setattr(
        tiny._model, "tokenize", lambda text, *a: sizes.append(len(text)) or tokenize(text, *a)
    )
    huge = "<|im_end|>x" * 1_000_000
    for attempt in lambda: tiny.generate(huge), lambda: tiny.chat([user(huge)]):
        with pytest.raises(ContextOverflowError, match=r"about \d{7} tokens"):
            attempt()
    assert sum(sizes) < 200_000


def test_too_many_stop_strings(tiny):
    with pytest.raises(InvalidOptionError, match="at most 256 stop strings"):
        tiny.generate("Hi", stop=[f"s{i}" for i in range(257)])
