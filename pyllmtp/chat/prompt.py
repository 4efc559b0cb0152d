"""From messages to the tokens of a prompt, through a chat template."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from pyllmtp.cancellation import raise_if_cancelled
from pyllmtp.chat.answer_format import AnswerFormat, AnswerFormats
from pyllmtp.chat.escaping import TagEscaper
from pyllmtp.chat.length import LengthLimit
from pyllmtp.chat.media import check_recording, decode_image, file_bytes
from pyllmtp.chat.messages import (
    MEDIA_MARKER,
    CleanMessages,
    Json,
    Media,
    Message,
    Tool,
    clean_tools,
)
from pyllmtp.chat.placeholders import note
from pyllmtp.chat.python_types import schema_of_class
from pyllmtp.chat.settings import callable_tools, template_settings
from pyllmtp.chat.template import ChatTemplate
from pyllmtp.errors import InvalidOptionError
from pyllmtp.grammar.dialects import standard_schema
from pyllmtp.grammar.limits import checked_json
from pyllmtp.grammar.shapes import Schema
from pyllmtp.llama.model import Model
from pyllmtp.llama.vision import ImageChunk, Vision
from pyllmtp.notices import Notices, ReplyWarnings
from pyllmtp.options import ChatOptions, RequestOptions

Tools = Iterable[Mapping[str, Any] | Callable[..., Any]] | None
MAX_IMAGES = 256


@dataclass
class TokenizedPrompt:
    tokens: list[int]
    text: str = ""
    answer: AnswerFormat | None = None
    image_chunks: dict[int, ImageChunk] = field(default_factory=dict)
    generation_prompt_start: int = 0  # where the assistant's turn begins
    turn_starts: list[int] = field(default_factory=list)  # where a later prompt is likely to differ
    warnings: list[str] = field(default_factory=list)

    @property
    def cells(self) -> int:
        return len(self.tokens) + sum(
            p.cells - len(p.signature) for p in self.image_chunks.values()
        )


class PromptBuilder:
    def __init__(
        self, model: Model, source: str | None, vision: Vision | None, uses_jinja: bool = True
    ) -> None:
        self._model, self._vision, self._notices = model, vision, Notices()
        self.template = ChatTemplate(model, source, uses_jinja)
        self._formats = {self.template: AnswerFormats(model, self.template)}

    def prompt(
        self,
        messages: Iterable[Message],
        tools: Tools,
        options: ChatOptions,
        limit: LengthLimit | None = None,
    ) -> TokenizedPrompt:
        warnings = ReplyWarnings(self._notices)
        cleaned = CleanMessages(messages, warnings, options["cache_salt"] or "")
        offered = clean_tools(tools)
        if limit:  # before the template copies them several times
            limit.check_text("".join(_texts_of(cleaned.messages, offered)))
        is_lacking = offered and not self.template.takes_tools
        template = self._tool_template if is_lacking else self.template
        history, escaper = template.adapted(cleaned.messages, warnings), template.escaper
        settings = template_settings(history[-1], options, template.native, warnings)

        # Even if one tool is forced, the prompt lists them all, so that its prefix stays cached.
        listed = [tool.to_openai() for tool in offered]
        inputs = escaper.escape({"messages": history, "tools": listed, "tool_choice": "none"})
        shown, request = template.render(settings | inputs, warnings)
        if limit:  # before the work on grammars
            limit.check_text(escaper.unescape(shown.prompt))
        raise_if_cancelled()
        allowed = callable_tools(offered, options["tool_choice"])
        answer = self._formats[template].make(
            shown,
            request | {"tool_choice": settings["tool_choice"]},
            [tool._replace(parameters=standard_schema(tool.parameters)) for tool in allowed],
            answer_schema(options),
        )
        text, opening = shown.prompt, shown.rules["opening"] * settings["add_generation_prompt"]
        if answer.reads_begun_answer:
            text, opening = text.removesuffix(opening), answer.rules["opening"]
            text += opening

        prompt = self._tokenized(text, cleaned.media, escaper, limit, warnings)
        prompt.answer, prompt.turn_starts = answer, _turn_starts(prompt.tokens, shown.turn_starts)
        prompt.generation_prompt_start = max(0, len(prompt.tokens) - len(escaper.tokenize(opening)))
        return prompt

    @cached_property
    def _tool_template(self) -> ChatTemplate:
        if "<|im_start|>" not in self.template.native.source:
            raise InvalidOptionError(
                "This model's chat template has no tools. Give one that has as chat_template."
            )
        source = Path(__file__).with_name("tools.jinja").read_text("utf-8")
        template = ChatTemplate(self._model, source)
        self._formats[template] = AnswerFormats(self._model, template)
        return template

    def _tokenized(
        self,
        text: str,
        media: list[Media],
        escaper: TagEscaper,
        limit: LengthLimit | None,
        warnings: ReplyWarnings,
    ) -> TokenizedPrompt:
        first, *rest = MEDIA_MARKER.split(text)
        prompt = TokenizedPrompt(self._model.start + escaper.tokenize(first))
        texts, n_extra_cells = [first], 0
        for number, after in zip(map(int, rest[::2]), rest[1::2], strict=True):
            raise_if_cancelled()
            try:
                parts, shown = self._media_parts(media, number), "<__media__>"
            except InvalidOptionError as error:
                kind, _, is_new = media[number]
                if is_new:
                    raise InvalidOptionError(f"Cannot use the {kind}: {error}") from None
                warnings.add(f"The model sees a note in place of the {kind}: {error}")
                parts, shown, after = [], "", escaper.escape(note(f"The {kind}", error)) + after
            for part in parts:
                if isinstance(part, ImageChunk):
                    prompt.image_chunks[len(prompt.tokens)] = part
                    n_extra_cells += part.cells - len(part.signature)
                prompt.tokens += [0] * len(part.signature) if isinstance(part, ImageChunk) else part
            if limit:
                limit.check_count(len(prompt.tokens) + n_extra_cells, "at least ")
            prompt.tokens += escaper.tokenize(after)
            texts += shown, after
        prompt.text, prompt.warnings = escaper.unescape("".join(texts)), warnings.lines
        return prompt

    def _media_parts(self, media: list[Media], number: int) -> list[list[int] | ImageChunk]:
        kind, file = media[number].kind, file_bytes(media[number].source)
        if not self._vision or kind not in self._vision.kinds:
            raise InvalidOptionError(
                f"no projector for {kind} is loaded. If the model has one, give it as mmproj."
            )
        if number < len(media) - MAX_IMAGES:
            raise InvalidOptionError(f"a prompt takes at most {MAX_IMAGES} images. Send fewer.")
        if kind == "image":
            return self._vision.read(file, decode_image(file))
        check_recording(kind, file)
        return self._vision.read_recording(file)


def answer_schema(options: RequestOptions) -> Schema | None:
    if isinstance(given := options["json_schema"], type):
        given = schema_of_class(given)
    return None if given is None else standard_schema(checked_json(given, "json_schema"))


def _texts_of(messages: list[Json], tools: list[Tool]) -> Iterator[str]:
    """Those that every template shows."""
    for message in messages:
        yield message["content"]
        for call in message.get("tool_calls", ()):
            yield from map(str, call["function"]["arguments"].values())
    yield from (tool.description for tool in tools)


def _turn_starts(tokens: list[int], starts: list[tuple[str, list[int]]]) -> list[int]:
    """The starts of the first question, the last question, its answer, and the last message.

    A later prompt is likely to differ at these. A new chat differs at the first. The next question
    differs at the third, where the template drops past reasoning. An edit differs at the others.
    """
    array, roles = np.array(tokens), dict[int, str]()
    for role, marker in sorted(starts, key=lambda start: len(start[1])):
        places = np.arange(len(array) - len(marker) + 1 if marker else 0)
        for offset, token in enumerate(marker):
            places = places[array[places + offset] == token]
        roles |= dict.fromkeys(places.tolist(), role)
    questions = sorted(place for place, role in roles.items() if role == "user")
    if not questions:
        return []
    answers = [p for p, role in roles.items() if role == "assistant" and p > questions[-1]]
    return [questions[0], questions[-1], *sorted(answers)[:1], *sorted(roles)[-2:-1]]
