"""Turns a caller's prompt or messages into a `Request`. All bad input raises here."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from itertools import takewhile

import numpy as np

from pyllmtp.cache.checkpoints import PromptLayout
from pyllmtp.cache.conversation import Conversation, Scope
from pyllmtp.chat.answer import ChatDetokenizer
from pyllmtp.chat.answer_format import AnswerFormat
from pyllmtp.chat.call_formats import answer_grammar
from pyllmtp.chat.checks import AnswerCheck
from pyllmtp.chat.infill import ExtraFiles, infill_prompt
from pyllmtp.chat.length import LengthLimit
from pyllmtp.chat.line_limits import LineLimits
from pyllmtp.chat.messages import Message
from pyllmtp.chat.prompt import PromptBuilder, TokenizedPrompt, Tools, answer_schema
from pyllmtp.chat.sections import Sections, StopScope
from pyllmtp.chat.text import TextDetokenizer
from pyllmtp.decode.callbacks import Callbacks
from pyllmtp.decode.request import Detokenizer, Request
from pyllmtp.errors import ContextOverflowError, InvalidOptionError, UnsupportedError
from pyllmtp.grammar.limits import checked_grammar
from pyllmtp.grammar.shapes import Schema
from pyllmtp.llama.sampler import Rules, Sampler
from pyllmtp.load.engine_files import EngineFiles
from pyllmtp.load.resources import Resources
from pyllmtp.options import CHAT_ONLY, ChatOptions, EngineOptions, RequestOptions, resolve

logger = logging.getLogger("pyllmtp")

# A raw prompt may come from a client's own template. Assume that this many tokens open the answer.
_RAW_GENERATION_PROMPT = 5
_ROOM_FOR_A_CALL = 512  # tokens


class MixedPrompt(list[int | str]):
    """llama-server's form: token ids, and texts that are tokenized one by one."""


PromptInput = str | Iterable[int] | MixedPrompt


class InputProcessor:
    """Runs on callers' threads, several at a time. It only reads the model."""

    def __init__(
        self,
        resources: Resources,
        options: EngineOptions,
        files: EngineFiles,
        template_source: str | None,
    ) -> None:
        self._template_source, self._only_embeds = template_source, files.model.only_embeds
        self._adapter_scales = tuple(scale for _, scale in files.adapters)
        defaults = files.model.sampling_defaults
        self._model, self._vision = resources.model, resources.vision
        self._engine_options, self._defaults, self._n_ctx = options, defaults, resources.slot_size
        self._is_width_invariant = resources.is_width_invariant
        self._limit = LengthLimit(self._model, self._n_ctx)
        if template_source:
            _ = self.prompt_builder  # a bad template fails now, and not at the first request

    @cached_property
    def prompt_builder(self) -> PromptBuilder:
        uses_jinja = self._engine_options["jinja"]
        return PromptBuilder(self._model, self._template_source, self._vision, uses_jinja)

    def text(self, prompt: PromptInput, given: RequestOptions, streamed: bool) -> Request:
        self._require_writer()
        options = resolve(RequestOptions, {**self._defaults, **given})
        if named := [name for name in CHAT_ONLY if options.get(name) not in (None, -1, {})]:
            raise InvalidOptionError(f"{named[0]} needs a chat template. Use chat().")
        tokens = [] if isinstance(prompt, str) and not prompt else self.tokens(prompt, self._limit)
        prepared = TokenizedPrompt(tokens)
        if len(tokens) > 3 * _RAW_GENERATION_PROMPT:
            prepared.generation_prompt_start = len(tokens) - _RAW_GENERATION_PROMPT
        return self._request(prepared, options, streamed)

    def chat(
        self, messages: Iterable[Message], tools: Tools, given: ChatOptions, streamed: bool
    ) -> Request:
        self._require_writer()
        options = resolve(ChatOptions, {**self._defaults, **given})
        prompt = self.prompt_builder.prompt(messages, tools, options, self._limit)
        return self._request(prompt, options, streamed)

    def infill_prompt(
        self, prefix: str | list[str], suffix: str, extra: ExtraFiles, room: int
    ) -> list[int]:
        """`room` is the most tokens that the answer may have."""
        suffix_first = self._engine_options["spm_infill"]
        others, own = infill_prompt(self._model, prefix, suffix, extra, suffix_first, self._limit)
        if others and (count := len(others) + len(own)) + min(room, self._n_ctx // 4) > self._n_ctx:
            raise ContextOverflowError(
                f"With its extra files the prompt has {count} tokens, which leaves the answer too "
                f"little of a context of {self._n_ctx}. Send fewer files, or raise n_ctx.",
                count,
                self._n_ctx,
            )
        return others + own

    def tokens(self, prompt: PromptInput, limit: LengthLimit) -> list[int]:
        """It raises early if they are far too many."""
        if isinstance(prompt, str):
            limit.check_text(prompt)
            return self._model.tokenize(prompt, True, True)
        if not isinstance(prompt, MixedPrompt):
            return self.token_ids(prompt)
        limit.check_text("".join(part for part in prompt if isinstance(part, str)))
        tokens: list[int] = []
        for i, part in enumerate(prompt):
            limit.check_count(len(tokens), "at least ")
            tokens += self._model.tokenize(part, not i, True) if isinstance(part, str) else [part]
        return self.token_ids(tokens)

    def checked_slot(self, slot: int | None) -> int | None:
        if slot is not None and slot not in range(n_slots := self._engine_options["n_parallel"]):
            raise InvalidOptionError(f"There is no slot {slot}. Choose from 0 to {n_slots - 1}.")
        return slot

    def recompute_request(self, conversation: Conversation, slot: int | None) -> Request:
        """A request that prefills a saved conversation, up to its first image or a full context."""
        key = conversation.key[: self._n_ctx - 2]
        text = list(takewhile(range(self._model.n_vocab).__contains__, key.tolist()))
        salt, scales = conversation.scope
        options: RequestOptions = {"max_tokens": 1, "n_max": 0, "id_slot": slot}
        options["lora_scales"] = scales if len(scales) == len(self._adapter_scales) else None
        request = self.text([*text, 0], options, False)  # the last token is never prefilled
        request = replace(request, cache_scope=request.cache_scope._replace(salt=salt))
        positions = [*conversation.checkpoints, conversation.answer_start]
        checkpoints = [position for position in positions if position < len(text)]
        return replace(request, layout=PromptLayout(len(request.prompt), checkpoints))

    def token_ids(self, tokens: Iterable[int], what: str = "The token list") -> list[int]:
        try:
            ids = np.array([] if isinstance(tokens, bytes) else list(tokens))
        except (TypeError, ValueError):
            ids = np.array(None)
        if isinstance(tokens, bytes) or ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise InvalidOptionError(
                f"{what} must be a flat list of token ids, not {tokens!r:.60}."
            )
        outside = ids[(ids < 0) | (ids >= self._model.n_vocab)]
        if outside.size:
            raise InvalidOptionError(
                f"{what} holds the id {outside[0]}; this model's ids run from 0 to "
                f"{self._model.n_vocab - 1}."
            )
        return list(ids.tolist())

    def _require_writer(self) -> None:
        if self._only_embeds:
            raise UnsupportedError("This model only embeds or reranks. Load one that writes text.")

    def adapter_scales(self, given: Iterable[float] | None) -> tuple[float, ...]:
        scales = self._adapter_scales if given is None else tuple(given)
        if len(scales) != len(self._adapter_scales):
            raise InvalidOptionError(
                f"lora_scales has {len(scales)} scales, and the engine has "
                f"{len(self._adapter_scales)} adapters. Give one for each."
            )
        return scales

    def _prediction(self, text: str | None, is_used: bool) -> list[int]:
        if not text:
            return []
        if not is_used or self._engine_options["spec_type"] == "none":
            logger.info("prediction is ignored, since drafting is off or at a fixed depth.")
            return []
        return self._model.tokenize(text, False, False)

    def _request(self, prompt: TokenizedPrompt, options: RequestOptions, streamed: bool) -> Request:
        tokens, max_tokens = prompt.tokens, options["max_tokens"]
        if not tokens:
            raise InvalidOptionError("The prompt is empty. Give at least one token.")
        self._limit.check_count(prompt.cells)
        self.token_ids([k for k in options["logit_bias"] or () if isinstance(k, int)], "logit_bias")
        room, n_max, adaptive = self._n_ctx - prompt.cells, options["n_max"], options["adaptive"]
        n_max = self._engine_options["n_max"] if n_max is None else n_max
        adaptive = self._engine_options["adaptive"] if adaptive is None else adaptive
        room = room if max_tokens is None else min(room, max_tokens)
        schema = answer_schema(options)
        sampler = Sampler(
            self._model, options, tokens, _rules(prompt.answer, schema, options, room)
        )
        scales = self.adapter_scales(options["lora_scales"])
        callbacks = options["logits_processor"], options["stopping_criteria"]
        return Request(
            prompt=tuple(tokens),
            layout=PromptLayout(len(tokens), [prompt.generation_prompt_start], prompt.turn_starts),
            max_length=len(tokens) + room,
            sampler=sampler,
            detokenizer=self._detokenizer(prompt.answer, sampler, options, streamed),
            n_max=n_max,
            adaptive=adaptive,
            streamed=streamed,
            cache_prompt=options["cache_prompt"],
            is_repeatable=sampler.is_deterministic and not self._is_width_invariant,
            prediction=self._prediction(options["prediction"], bool(n_max) and adaptive),
            top_logprobs=options["logprobs"],
            logprobs_after_chain=options["post_sampling_probs"],
            callbacks=Callbacks(*callbacks, tokens, len(tokens) + room)
            if callbacks != (None, None)
            else None,
            adapter_scales=scales,
            cache_scope=Scope.of(
                options["cache_salt"], () if scales == self._adapter_scales else scales
            ),
            slot=self.checked_slot(options["id_slot"]),
            image_chunks=prompt.image_chunks,
            warnings=prompt.warnings,
            check=_check(prompt.answer, schema, options),
        )

    def _detokenizer(
        self, answer: AnswerFormat | None, sampler: Sampler, options: RequestOptions, streamed: bool
    ) -> Detokenizer:
        model, stop = self._model, options["stop"]
        stops = [stop] if isinstance(stop, str) else list(stop or ())
        stop_tokens = set(self.token_ids(options["stop_token_ids"] or (), "stop_token_ids"))
        line_limits = options["n_indent"], options["t_max_predict_ms"]
        limits = LineLimits(*line_limits) if any(line_limits) else None
        if not answer:
            return TextDetokenizer(model, stops, (), stop_tokens, limits=limits)
        is_bound = options["json_schema"] is not None or bool(options["grammar"])
        layout = answer.layout._replace(binds_content=is_bound)
        sections = Sections(layout, sampler, model.tokenize("x", False, False)[-1])
        scope = StopScope(sections, stops, answer.parsers[0].stops, answer.layout.tags)
        text = TextDetokenizer(model, stops, answer.markup, stop_tokens, scope, limits)
        return ChatDetokenizer(text, sections, answer.parsers, streamed)


def _check(
    answer: AnswerFormat | None, schema: Schema | None, options: RequestOptions
) -> AnswerCheck | None:
    if schema is None and not (answer and answer.tools):
        return None
    answer_class = given if isinstance(given := options["json_schema"], type) else None
    if not answer:
        return AnswerCheck(schema, answer_class)
    begun = answer.parsers[0].given.content
    return AnswerCheck(schema, answer_class, answer.tools, answer.must_call, begun)


def _rules(
    answer: AnswerFormat | None, schema: Schema | None, options: RequestOptions, room: int
) -> Rules | None:
    rules = answer.rules | Rules(is_advanced_by_caller=True) if answer else Rules()
    grammar = options["grammar"]
    if grammar and (schema is not None or rules.get("grammar")):
        raise InvalidOptionError("A grammar cannot go with json_schema or tools. Give only one.")
    if grammar:
        rules |= Rules(grammar=checked_grammar(grammar), lazy=False, knows_markup=False)
    elif schema is not None and not answer:
        rules["grammar"] = answer_grammar(schema)
    if rules.get("grammar") and options["ignore_eos"]:
        raise InvalidOptionError(
            "ignore_eos cannot go with a grammar, a schema or tools, which end. Leave it out."
        )
    if (budget := options["reasoning_budget"]) is not None and budget >= 0:
        rules["reasoning_budget"] = budget
    elif answer and answer.must_call:  # reasoning must not use up the room for the call
        rules["reasoning_budget"] = room - min(room // 2, _ROOM_FOR_A_CALL)
    rules["reasoning_budget_message"] = options["reasoning_budget_message"] or ""
    return rules if rules.get("grammar") or "reasoning_budget" in rules else None
