"""`pyllmtp.compat`, against the README and the types of the pinned llama-cpp-python."""

import json
import pickle
import re
import subprocess
import sys
from itertools import islice
from types import ModuleType

import numpy as np
import pytest
from pydantic import TypeAdapter

import pyllmtp.compat
from pyllmtp import InvalidOptionError, ModelLoadError, PyllmtpError, UnsupportedError
from pyllmtp.compat import Llama, LlamaGrammar, LogitsProcessorList, StoppingCriteriaList
from pyllmtp.compat.arguments import engine_options
from pyllmtp.compat.llama_cache import LlamaDiskCache, LlamaRAMCache
from pyllmtp.compat.llama_chat_format import Llava15ChatHandler
from pyllmtp.models.demo import demo_model
from pyllmtp.notices import Notices
from tests.chat.scripted import CHAT_FAMILIES, WEATHER, scripted
from tests.chat.test_images import looking
from tests.conftest import user
from tests.makers import llama_cpp_python, made, synthetic
from tests.makers.bert import CONTEXT, WIDTH, write_bert
from tests.makers.projector import bitmap, write_projector
from tests.models.conftest import hub  # noqa: F401 (a fixture)

QUESTION = [user("What is the capital of France?")]


@pytest.fixture(scope="module")
def check():
    """Validates a reply as one of llama_types.py's types."""
    types = sys.modules["llama_types"] = ModuleType("llama_types")
    exec(llama_cpp_python("llama_cpp/llama_types.py"), vars(types))

    def validate(name, reply):
        TypeAdapter(getattr(types, name)).validate_python(reply, strict=True)
        return reply

    yield validate
    del sys.modules["llama_types"]


@pytest.fixture(scope="module")
def llm():
    llama = Llama(str(demo_model()), n_threads=2, verbose=False)
    yield llama
    llama.close()


def test_completions(llm, check):
    how = {"temperature": 0, "logprobs": 2, "stop": ["9"], "max_tokens": None}
    whole = check("CreateCompletionResponse", llm("1, 2, 3, 4,", **how))
    assert whole["choices"][0]["text"] == " 5, 6, 7, 8, "
    parts = [
        check("CreateCompletionStreamResponse", p) for p in llm("1, 2, 3, 4,", stream=True, **how)
    ]
    assert "".join(part["choices"][0]["text"] for part in parts) == whole["choices"][0]["text"]
    assert parts[-1]["choices"][0]["finish_reason"] == "stop"
    echoed = llm.create_completion(llm.tokenize(b"1, 2,"), echo=True, temperature=0, adaptive=False)
    assert echoed["choices"][0]["text"].startswith("1, 2, 3")
    assert echoed["usage"]["completion_tokens"] == 16 and echoed["timings"]["draft_n_accepted"]


def test_chat(llm, check):
    how = {"temperature": 0, "max_tokens": 12, "logprobs": True, "top_logprobs": 2}
    whole = check("CreateChatCompletionResponse", llm.create_chat_completion(QUESTION, **how))
    events = llm.create_chat_completion(QUESTION, stream=True, **how)
    role, *deltas = [check("ChatCompletionChunk", e)["choices"][0]["delta"] for e in events]
    text = "".join(delta.get("content", "") for delta in deltas)
    assert role == {"role": "assistant"} and text == whole["choices"][0]["message"]["content"]


def test_openais_objects(llm):
    reply = llm.create_chat_completion_openai_v1(
        QUESTION, temperature=0, max_tokens=12, logprobs=True
    )
    assert "Paris" in reply.choices[0].message.content


@pytest.mark.parametrize("old_form", [False, True])
def test_tools_and_reasoning(check, old_form):
    family, llama = CHAT_FAMILIES["qwen"], Llama(synthetic("tiny-tags"), n_ctx=1024)
    tools = {"functions": [WEATHER["function"]]} if old_form else {"tools": [WEATHER]}
    with scripted(llama.engine, family.think % "Hm." + family.call % "Oslo"):
        whole = check("ChatCompletion", llama.create_chat_completion(QUESTION, **tools))
        events = llama.create_chat_completion(QUESTION, stream=True, **tools)
        deltas = [check("ChatCompletionChunk", e)["choices"][0]["delta"] for e in events]

    def functions(part):
        return [call["function"] for call in part.get("tool_calls", ())] + [
            *filter(None, [part.get("function_call")])
        ]

    message = whole["choices"][0]["message"]
    assert "Hm.\n</think>" in message["content"]
    arguments = "".join(function["arguments"] for delta in deltas for function in functions(delta))
    assert json.loads(arguments) == json.loads(functions(message)[0]["arguments"])
    assert json.loads(arguments) == {"city": "Oslo", "days": 3}


def test_a_constrained_answer_of_a_reasoning_model_is_only_json():
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    form = {"type": "json_object", "schema": schema}
    reply = Llama(synthetic("tiny-tags")).create_chat_completion(QUESTION, response_format=form)
    assert json.loads(reply["choices"][0]["message"]["content"]) == {"a": 1}


def test_grammars_and_callbacks(llm):
    def text(**arguments):
        return llm("Count:", temperature=0, **arguments)["choices"][0]["text"]

    assert text(grammar=LlamaGrammar.from_string('root ::= "yes" | "no"')) in ("yes", "no")
    assert text(grammar=LlamaGrammar.from_json_schema('{"enum": [7]}')).strip() == "7"
    seven = llm.tokenize(b"7", add_bos=False)[0]
    only_seven = LogitsProcessorList(
        [lambda _, row: np.where(np.arange(len(row)) == seven, 0, -99)]
    )
    thrice = StoppingCriteriaList([lambda ids, _: (ids == seven).sum() == 3])
    assert text(logits_processor=only_seven, stopping_criteria=thrice) == "777"


def test_a_seed_in_the_constructor_gives_one_series_of_answers(llm):
    def series():
        llm.set_seed(7)
        return [llm("Once", temperature=1.5, n_max=0)["choices"][0]["text"] for _ in range(2)]

    first = series()
    assert first == series() and first[0] != first[1]


def test_tokens_and_facts(llm):
    data = "Grüße <|im_end|>".encode()
    assert llm.detokenize(llm.tokenize(data)) == data
    tokens = llm.tokenize(data, special=True)
    assert tokens[-1] == llm.token_eos() and llm.detokenize(tokens) == "Grüße ".encode()
    assert (llm.n_ctx(), llm.n_vocab(), llm.n_embd()) == (512, 49152, 576)
    assert llm.detokenize([llm.token_nl()]) == b"\n"
    assert {*map(type, llm.metadata.values())} == {str}


def test_embeddings(check, caplog):
    llama = Llama(made(write_bert), embedding=True)
    reply = check("CreateEmbeddingResponse", llama.create_embedding(["One", "word " * 200]))
    assert reply["data"][0]["embedding"] == pytest.approx(llama.embed("One"), abs=1e-2)
    assert reply["usage"]["total_tokens"] == 3 + CONTEXT and "was cut" in caplog.text
    by_token = Llama(made(write_bert), pooling_type=pyllmtp.compat.LLAMA_POOLING_TYPE_NONE)
    assert np.shape(by_token.embed("One")) == (3, WIDTH)


def test_a_chat_handler_brings_the_projector():
    llama = Llama(
        synthetic(), chat_handler=Llava15ChatHandler(clip_model_path=made(write_projector))
    )
    reply = llama.create_chat_completion(looking(bitmap(1, 384, 256)), max_tokens=1)
    assert reply["usage"]["prompt_tokens"] > 96


def test_the_constructors_arguments():
    given = {"use_mmap": False, "use_mlock": True, "type_k": 8, "n_batch": 8, "numa": False}
    given |= {"lora_path": "a", "lora_scale": 0.5, "chat_format": "llama-3", "rope_scaling_type": 2}
    assert engine_options("m", given | {"logits_all": True, "n_max": 2}, Notices()) == {
        **{"n_ctx": 512, "n_gpu_layers": 0, "mmproj": None, "load_mode": "mlock", "n_max": 2},
        **{"cache_type_k": "q8_0", "n_batch": 8, "n_ubatch": 8, "lora": [("a", 0.5)]},
        **{"chat_template": "llama3", "rope_scaling": "yarn"},
    }


def test_a_tokenizer_and_tokens_one_by_one(llm):
    tokenizer = Llama(demo_model(), vocab_only=True, verbose=False).tokenizer()
    tokens = llm.generate(tokenizer.encode("1, 2, 3,"), temp=0, penalize_nl=True)
    assert tokenizer.decode([*islice(tokens, 5)]) == " 4, 5"
    assert tokenizer.tokenize(b"<|im_end|>") == [llm.token_eos()]


def test_caches_and_states_keep_prompts(tmp_path):
    def n_cached(llama):
        return llama("Lamps and ladders. " * 30, max_tokens=1)["timings"]["cache_n"]

    first, second, third = (Llama(synthetic(), verbose=False) for _ in range(3))
    first.set_cache(LlamaDiskCache(tmp_path))
    assert n_cached(first) == 0
    second.load_state(pickle.loads(pickle.dumps(first.save_state())))
    first.close()
    second.set_cache(LlamaRAMCache())
    (tmp_path / "file").touch()
    with pytest.raises(PyllmtpError, match="cache_dir"):
        second.set_cache(LlamaDiskCache(tmp_path / "file"))
    third.set_cache(LlamaDiskCache(tmp_path))
    assert n_cached(second) > 100 and n_cached(third) > 100


def test_attention_type_changes_an_embedding():
    kinds = -1, pyllmtp.compat.LLAMA_ATTENTION_TYPE_NON_CAUSAL
    how = {"embedding": True, "pooling_type": pyllmtp.compat.LLAMA_POOLING_TYPE_MEAN}
    rows = [Llama(demo_model(), attention_type=kind, **how).embed("One two") for kind in kinds]
    assert rows[0] != pytest.approx(rows[1], abs=1e-3)


def test_what_it_cannot_do_raises_by_name(llm):
    for name, value in {"tokenizer": len, "chat_format": "alpaca", "chat_handler": print}.items():
        with pytest.raises(UnsupportedError, match=name):
            Llama(demo_model(), **{name: value})
    with pytest.raises(AttributeError, match=r"Llama\.eval is not supported"):
        llm.eval([1])
    with pytest.raises(InvalidOptionError, match="'temprature'"):
        llm("Hi", temprature=1)
    with pytest.raises(ValueError, match="n_ctx"):
        llm("Hi " * 600)


def test_from_pretrained(hub, tmp_path):  # noqa: F811
    files = {"M-Q8_0.gguf": synthetic(only="trunk"), "mtp-M-Q8_0.gguf": synthetic(only="head")}
    hub.upload("o/M-GGUF", files | {"M-Q4_K.gguf": synthetic("tiny", "q4_k")})
    assert (
        Llama.from_pretrained("o/M-GGUF", "*Q8_0.gguf").engine.head_path.name == "mtp-M-Q8_0.gguf"
    )
    with pytest.raises(ModelLoadError, match="2 GGUF files"):
        Llama.from_pretrained("o/M-GGUF", "M-*")
    Llama.from_pretrained("o/M-GGUF", "*Q4_K*", local_dir=tmp_path / "models")
    hub.stop()
    offline = Llama.from_pretrained("o/M-GGUF", "*Q4_K*", local_dir=tmp_path / "models")
    assert offline.engine.path == tmp_path / "models/M-Q4_K.gguf"
    assert Llama.from_pretrained("o/M-GGUF", "*Q8_0.gguf").engine.has_head


def test_the_examples_of_its_readme(hub, tmp_path, monkeypatch):  # noqa: F811
    """Only imports and models are changed. The manual lists the ones that raise."""
    section = llama_cpp_python("README.md").split("## High-level API")[1].split("\n## ")[0]
    (tmp_path / "file_path.png").write_bytes(bitmap(1))
    monkeypatch.chdir(tmp_path)
    hub.upload("lmstudio-community/Qwen3.5-0.8B-GGUF", {"M-Q8_0.gguf": synthetic()})
    vision = {"text-model.gguf": synthetic(), "mmproj.gguf": made(write_projector)}
    hub.upload("vikhyatk/moondream2", vision)
    names, raised = {}, []
    for code in re.findall(r"```python\n(.*?)```", section, re.S):
        model = synthetic() if "clip_model_path" in code else demo_model()
        code = re.sub(r'(?<!clip_)model_path="[^"]+"', f'model_path="{model}"', code)
        code = re.sub(
            r'clip_model_path="[^"]+"', f'clip_model_path="{made(write_projector)}"', code
        )
        code = code.replace("import llama_cpp", "import pyllmtp.compat as llama_cpp")
        try:
            exec(code.replace("from llama_cpp", "from pyllmtp.compat"), names)
        except InvalidOptionError as error:
            raised.append(re.search("LlamaHFTokenizer|URLs|$", str(error))[0] or error)
    assert raised == ["LlamaHFTokenizer", "URLs", "URLs"]
    assert names["output"]["choices"][0]["text"].startswith("Q: Name the planets")


def test_it_needs_no_server_extra():
    modules = "fastapi", "starlette", "uvicorn", "prometheus_client"
    code = f"import sys, pyllmtp.compat; sys.exit(any(m in sys.modules for m in {modules}))"
    assert subprocess.call([sys.executable, "-c", code]) == 0
