"""Runs a call of llama-cpp-python's as the server runs a request, and builds the same reply."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, TypeVar

from pydantic import ValidationError

from pyllmtp.apis.replies.base import Answering, Reply
from pyllmtp.apis.replies.openai import ChatReply, TextReply
from pyllmtp.apis.requests.fields import Fields, Json
from pyllmtp.apis.requests.job import prompt_text
from pyllmtp.apis.requests.openai import ChatBody, TextBody
from pyllmtp.compat.callbacks import LogitsProcessorList, StoppingCriteriaList
from pyllmtp.engine import Engine
from pyllmtp.errors import InvalidOptionError
from pyllmtp.results import Chunk, Completion

Answer = Json | Iterator[Json]
Kind = TypeVar("Kind", bound=Fields)

# llama-cpp-python does not read a model file's sampling defaults.
_SAMPLING = {"top_k": 40, "top_p": 0.95, "min_p": 0.05, "repeat_penalty": 1.0, "mirostat": 0}
_TOOL_CHOICES = "auto", "none", "required"
_CALLBACKS = {"logits_processor": LogitsProcessorList, "stopping_criteria": StoppingCriteriaList}


def complete_text(engine: Engine, model: str, arguments: Mapping[str, Any]) -> Answer:
    fields, callbacks = _in_our_words(arguments)
    job = (body := _validated(TextBody, fields)).job()
    request = job.request(engine, callbacks)
    if len(prompts := job.engine_prompts(engine, request)) != 1:
        raise InvalidOptionError("prompt takes one text or one list of tokens.")
    prompt, about = prompts[0], Answering(engine, body.model or model, [])
    if body.echo:
        about.prompts = [prompt_text(engine, prompt)]
    if body.stream:
        return _events(TextReply(body, about), engine.stream(prompt, **request))
    return _whole(TextReply(body, about), engine.generate(prompt, **request))


def complete_chat(engine: Engine, model: str, arguments: Mapping[str, Any]) -> Answer:
    fields, callbacks = _in_our_words(arguments)
    if isinstance(name := fields.get("tool_choice"), str) and name not in _TOOL_CHOICES:
        fields["tool_choice"] = {"type": "function", "function": {"name": name}}  # from LangChain
    job = (body := _validated(ChatBody, fields)).job()
    # As in llama-cpp-python: reasoning stays in the content, and a constrained answer has none.
    is_forced = job.options.get("tool_choice", "auto") not in ("auto", "none")
    job.thinks_unasked = not (is_forced or job.options.keys() & {"json_schema", "grammar"})
    request = job.request(engine, callbacks | {"reasoning_format": "none"})
    reply = ChatReply(body, Answering(engine, body.model or model, []))
    if body.stream:
        return _chat_events(reply, engine.stream_chat(job.messages or (), job.tools, **request))
    return _whole(reply, engine.chat(job.messages or (), job.tools, **request))


def generate_tokens(
    engine: Engine, tokens: Sequence[int], arguments: Mapping[str, Any]
) -> Iterator[int]:
    fields, callbacks = _in_our_words(arguments)
    request = _validated(TextBody, fields | {"prompt": ""}).job().request(engine, callbacks)
    with closing(engine.stream(tokens, **request)) as chunks:
        for chunk in chunks:
            yield from chunk.token_ids


def _validated(kind: type[Kind], fields: Json) -> Kind:
    try:
        body = kind.model_validate(fields)
    except ValidationError as error:
        worst = max(error.errors(), key=lambda complaint: len(complaint["loc"]))
        raise InvalidOptionError(f"{(*worst['loc'], 'The call')[0]}: {worst['msg']}.") from None
    for name in body.model_extra or ():
        raise InvalidOptionError(f"Unknown argument {name!r}.")
    return body


def _in_our_words(arguments: Mapping[str, Any]) -> tuple[Json, Json]:
    """The fields of a request's body, and the callbacks, which no body can carry."""
    fields = _SAMPLING | {name: value for name, value in arguments.items() if value is not None}
    callbacks = {
        name: given if callable(given) else as_one(given)
        for name, as_one in _CALLBACKS.items()
        if (given := fields.pop(name, None))
    }
    for name in "tfs_z", "penalize_nl":  # llama.cpp no longer has them, so they do nothing there
        fields.pop(name, None)
    fields["mirostat"] = fields.pop("mirostat_mode", fields["mirostat"])
    for name, lowest in ("temperature", 0), ("top_k", 0), ("max_tokens", -1):
        if isinstance(value := fields.get(name), int | float) and value <= 0:
            fields[name] = lowest
    if hasattr(grammar := fields.get("grammar"), "_grammar"):
        fields["grammar"] = grammar._grammar  # type: ignore[union-attr]
        fields["json_schema"] = getattr(grammar, "json_schema", None)
    if "verbose" in fields:
        raise InvalidOptionError("verbose belongs to Llama(), and not to a call.")
    if fields.get("n", 1) != 1:
        raise InvalidOptionError("n is not supported. Make a call for each answer.")
    return fields, callbacks


def _whole(reply: ChatReply | TextReply, answer: Completion) -> Json:
    reply.about.stats, reply.about.warnings = [answer.stats], answer.warnings
    return reply.whole([answer])


def _events(reply: Reply, chunks: Generator[Chunk, None, None]) -> Iterator[Json]:
    with closing(chunks):
        for chunk in chunks:
            reply.about.stats = [chunk.stats] if chunk.stats else []
            reply.about.warnings = chunk.warnings
            yield from reply.events(0, chunk)
    yield from reply.end()


def _chat_events(reply: ChatReply, chunks: Generator[Chunk, None, None]) -> Iterator[Json]:
    """Every part of a call has all the keys, and the role's event has no content."""
    for event in _events(reply, chunks):
        for delta in (choice["delta"] for choice in event["choices"]):
            if "role" in delta:
                del delta["content"]
            for call in delta.get("tool_calls", ()):
                call |= {"type": "function", "function": {"name": None} | call["function"]}
            if "function_call" in delta:
                delta["function_call"].setdefault("name", "")
        yield event
