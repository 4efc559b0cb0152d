"""LangChain's and LlamaIndex's classes for llama-cpp-python, unchanged, after `install()`."""

import sys
from types import ModuleType

import pytest
from pydantic import BaseModel, Field

import pyllmtp.compat
from pyllmtp import PyllmtpError
from pyllmtp.models.demo import demo_model
from tests.makers import made
from tests.makers.bert import WIDTH, write_bert
from tests.programs import package


@pytest.fixture(autouse=True)
def _installed():
    pyllmtp.compat.install()
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "llama_cpp"]:
        del sys.modules[name]


def opened(kind, **fields):
    return kind(model_path=str(demo_model()), temperature=0, verbose=False, **fields)


def test_the_imports_give_ours(monkeypatch):
    import llama_cpp.llama_chat_format
    from llama_cpp import ChatCompletionRequestUserMessage, Llama
    from llama_cpp.llama_types import CreateCompletionResponse  # noqa: F401

    assert Llama is pyllmtp.compat.Llama and llama_cpp.llama_chat_format.Llava15ChatHandler
    assert ChatCompletionRequestUserMessage(role="user") == {"role": "user"}
    monkeypatch.setitem(sys.modules, "llama_cpp", ModuleType("llama_cpp"))
    with pytest.raises(PyllmtpError, match="already imported"):
        pyllmtp.compat.install()
    monkeypatch.undo()


def test_langchains_llm_keeps_the_models_own_rope():
    llm = opened(package("langchain_community.llms").LlamaCpp, max_tokens=40, repeat_penalty=1)
    prompt = "The lighthouse keeper had one rule, and it was this:"
    own = pyllmtp.compat.Llama(demo_model(), verbose=False)(prompt, max_tokens=40, temperature=0)
    assert llm.invoke(prompt) == "".join(llm.stream(prompt)) == own["choices"][0]["text"]
    assert llm.get_num_tokens("1, 2") == 4


def test_langchains_chat_model_with_tools_and_a_schema():
    class Capital(BaseModel):
        """Says a country's capital."""

        city: str = Field(max_length=12)

    chat = opened(package("langchain_community.chat_models").ChatLlamaCpp, n_ctx=1024)
    question = "What is the capital of France?"
    assert "Paris" in chat.invoke(question, max_tokens=12).content
    assert isinstance(chat.with_structured_output(Capital).invoke(question), Capital)
    (call,) = chat.bind_tools([Capital], tool_choice="Capital").invoke(question).tool_calls
    assert (call["name"], [*call["args"]]) == ("Capital", ["city"])


def test_langchains_embeddings():
    kind = package("langchain_community.embeddings").LlamaCppEmbeddings
    embeddings = kind(model_path=str(made(write_bert)), verbose=False)
    one, two = embeddings.embed_documents(["One", "Two"])
    assert len(one) == WIDTH and one != two
    assert embeddings.embed_query("One") == pytest.approx(one, abs=1e-2)


def test_llamaindexs_llm():
    kind = package("llama_index.llms.llama_cpp").LlamaCPP
    llm = opened(kind, max_new_tokens=5, context_window=1024)
    assert llm.metadata.context_window == 1024
    assert llm.complete("1, 2, 3,").text == [*llm.stream_complete("1, 2, 3,")][-1].text == " 4, 5"
