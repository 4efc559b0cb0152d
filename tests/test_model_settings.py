"""LoRA, YaRN and infill, against llama-server's greedy tokens."""

import pytest

from pyllmtp import ContextOverflowError, InvalidOptionError, ModelLoadError, UnsupportedError
from tests.conftest import PROMPT, load, needs_our_kernels
from tests.makers import made, synthetic
from tests.makers.adapter import write_adapter
from tests.peer import Peer
from tests.server.running import client_for, serving
from tests.test_parity import AS_LLAMA_SERVER, assert_parity

GREEDY = {"max_tokens": 64, "temperature": 0, "ignore_eos": True}
FIM_TOKENS = [
    f"tokenizer.ggml.fim_{name}_token_id=int:{151_700 + number}"
    for number, name in enumerate(["pre", "suf", "mid", "rep", "sep"])
]


def greedy(engine, **request):
    return engine.generate(PROMPT, **GREEDY | request).token_ids


def test_lora(tiny):
    lora = {made(write_adapter): 1.0, made(write_adapter, seed=1): 0.5}
    flag = ",".join(f"{path}:{scale}" for path, scale in lora.items())
    assert_parity(synthetic(), 0, ["--lora-scaled", flag], lora=lora)
    with load(lora=lora) as engine:
        assert greedy(engine) != greedy(tiny)


@needs_our_kernels
def test_adapters_are_part_of_the_caches_key(tiny):
    engine = load(lora=made(write_adapter), n_parallel=2)
    with serving(engine) as url, client_for(url) as http:
        adapted = greedy(engine)
        assert adapted == greedy(engine, n_max=0)
        without = engine.generate(PROMPT, lora_scales=[0], **GREEDY)
        assert (without.token_ids, without.stats.cached_tokens) == (greedy(tiny), 0)
        streams = [engine.stream(PROMPT, lora_scales=[scale], **GREEDY) for scale in (0, 1)]
        firsts = [next(stream) for stream in streams]
        together = [
            [token for chunk in (first, *rest) for token in chunk.token_ids]
            for first, rest in zip(firsts, streams, strict=True)
        ]
        assert together == [without.token_ids, adapted]

        def served(**fields):
            body = {"prompt": PROMPT, "return_tokens": True} | GREEDY | fields
            return http.post("/completion", json=body).json()["tokens"]

        assert served(lora=[{"id": 0, "scale": 0}]) == without.token_ids != served()
        assert http.post("/lora-adapters", json=[]).json() == {"success": True}
        assert http.get("/lora-adapters").json()[0]["scale"] == 0
        assert served() == without.token_ids
        assert http.post("/lora-adapters", json=[{"id": 1}]).status_code == 400


def test_a_session_is_not_reused_with_other_adapters_or_positions(tiny, tmp_path):
    greedy(tiny)
    tiny.save_session(tmp_path / "s")
    for options in {"lora": made(write_adapter)}, {"rope_freq_base": 100.0}:
        with load(**options) as engine:
            expected = engine.generate(PROMPT, max_tokens=1, logprobs=0, seed=1, cache_prompt=False)
        with load(**options) as engine:
            engine.load_session(tmp_path / "s")
            again = engine.generate(PROMPT, max_tokens=1, logprobs=0, seed=1)
        assert again.logprobs[0].logprob == pytest.approx(expected.logprobs[0].logprob, abs=1e-3)


def test_files_that_are_not_this_models_adapter():
    for model, adapter in ("tiny", synthetic()), ("demo", made(write_adapter)):
        with pytest.raises(ModelLoadError, match="LoRA adapter"):
            load(model, lora=adapter)
    with load(lora=made(write_adapter)) as engine, pytest.raises(InvalidOptionError, match="each"):
        engine.generate(PROMPT, lora_scales=[1, 1])


def test_yarn(tiny):
    options = {"rope_scaling": "yarn", "rope_scale": 4, "yarn_orig_ctx": 64}
    flags = "--rope-scaling", "yarn", "--rope-scale", 4, "--yarn-orig-ctx", 64
    assert_parity(synthetic(), 2, flags, **options)
    with load(**options) as engine:
        assert greedy(engine) != greedy(tiny)


def test_infill():
    code = {"input_prefix": "def add(a, b):\n", "input_suffix": "\n\nprint(add(1, 2))\n"}
    extra = [{"filename": "maths.py", "text": "def sub(a, b):\n    return a - b\n"}]
    plain = GREEDY | code | {"return_tokens": True, "n_predict": 64}
    bodies = plain, plain | {"input_extra": extra, "prompt": "    ret"}
    flags = "-c", 1024, "-t", 2, "-dev", "none", "--override-kv", ",".join(FIM_TOKENS)
    # llama-server leaves out the extra files unless the context is larger than a batch.
    with Peer(synthetic(), *flags, "-b", 256) as peer:
        theirs = [peer.post("/infill", **body, cache_prompt=False) for body in bodies]
    engine = load(override_kv=FIM_TOKENS, n_max=0, **AS_LLAMA_SERVER)
    with serving(engine) as url, client_for(url) as http:
        for body, expected in zip(bodies, theirs, strict=True):
            ours = http.post("/infill", json=body | {"cache_prompt": False}).json()
            for field in "tokens", "tokens_evaluated":
                assert ours[field] == expected[field]
        prefix, suffix = code.values()
        direct = engine.infill(prefix, suffix, **GREEDY)
        assert direct.token_ids == theirs[0]["tokens"]
        reply = http.post("/v1/completions", json=GREEDY | {"prompt": prefix, "suffix": suffix})
        assert reply.json()["choices"][0]["text"] == direct.text
        assert reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_an_infills_extra_files_are_whole_or_refused():
    with load(override_kv=FIM_TOKENS) as engine:
        assert len(engine.infill_prompt("a", "b", extra=[{"text": " a" * 900}], max_tokens=8)) > 900
        for size in 900, 2000:
            with pytest.raises(ContextOverflowError):
                engine.infill("a", "b", extra=[{"text": " a" * size}])


def test_an_activated_adapter_is_refused():
    with pytest.raises(ModelLoadError, match="activated LoRA"):
        load(lora=made(write_adapter, invocation=(5, 6)))


def test_infill_needs_its_tokens(tiny):
    with pytest.raises(UnsupportedError, match="filling in the middle"):
        tiny.infill("a", "b")


def test_adapters_and_their_scales_apply_to_embeddings():
    options = {"embeddings": True, "pooling": "mean"}
    with load(**options) as plain:
        expected = pytest.approx(plain.embed(PROMPT)[0].tolist(), abs=1e-5)
    with (
        load(lora=made(write_adapter), **options) as engine,
        serving(engine) as url,
        client_for(url) as http,
    ):

        def embedding(**fields):
            return http.post("/v1/embeddings", json={"input": PROMPT} | fields).json()["data"][0][
                "embedding"
            ]

        assert embedding() != expected and embedding(lora=[{"id": 0, "scale": 0}]) == expected
        http.post("/lora-adapters", json=[{"id": 0, "scale": 0}]).raise_for_status()
        assert embedding() == expected
