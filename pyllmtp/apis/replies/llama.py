"""The replies of llama-server's own completion routes."""

from collections.abc import Iterator, Mapping
from functools import reduce
from math import isfinite
from typing import Any

from pyllmtp.apis.replies.base import Answering, Reply, timings
from pyllmtp.apis.replies.tokens import probability_entries
from pyllmtp.apis.requests.fields import Json
from pyllmtp.apis.requests.llama import CompletionBody
from pyllmtp.engine import Engine
from pyllmtp.results import Chunk, Completion

_RANDOM_SEED = 2**32 - 1


class CompletionReply(Reply):
    def __init__(self, body: CompletionBody, about: Answering) -> None:
        super().__init__(about)
        self._body, self._with_line_break = body, set[int]()

    def whole(self, answers: list[Completion]) -> Json | list[Json]:
        replies = []
        for index, answer in enumerate(answers):
            tokens = answer.token_ids if self._body.return_tokens else []
            fields = self._part(index, answer) | {"tokens": tokens} | self._ending(index, answer)
            replies.append(self._chosen(fields))
        return replies if len(replies) > 1 else replies[0]

    def events(self, index: int, chunk: Chunk) -> Iterator[Json]:
        yield self._part(index, chunk)
        if chunk.finish_reason:
            yield self._chosen(self.empty_event(index) | self._ending(index, chunk))

    def empty_event(self, index: int) -> Json:
        stats = self.about.stats[index]
        return {
            "index": index,
            "content": "",
            "tokens": [],
            "stop": False,
            "id_slot": self.about.slots.get(index, -1),
            "tokens_predicted": stats.completion_tokens,
            "tokens_evaluated": stats.prompt_tokens,
        }

    def _part(self, index: int, part: Chunk | Completion) -> Json:
        fields = self.empty_event(index) | {"content": part.text, "tokens": part.token_ids}
        if "\n" in part.text:
            self._with_line_break.add(index)
        if part.logprobs:
            is_linear = bool(self.about.settings.get("post_sampling_probs"))
            entries = probability_entries(self.about.engine, part.logprobs, is_linear)
            fields["completion_probabilities"] = entries
        return fields

    def _ending(self, index: int, last: Chunk | Completion) -> Json:
        fields = ending_fields(self.about, index, last)
        return fields | {"has_new_line": index in self._with_line_break} | self.about.warned

    def _chosen(self, reply: Json) -> Json:
        def step(value: Any, key: str) -> Any:
            return value.get(key) if isinstance(value, dict) else None

        if not self._body.response_fields:
            return reply
        found = {path: reduce(step, path.split("/"), reply) for path in self._body.response_fields}
        return {path: value for path, value in found.items() if value is not None}


def ending_fields(about: Answering, index: int, last: Chunk | Completion) -> Json:
    stats, settings = about.stats[index], generation_settings(about.engine, about.settings)
    return {
        "stop": True,
        "model": about.model,
        "prompt": about.prompts[index],
        "tokens_predicted": stats.completion_tokens,
        "tokens_evaluated": stats.prompt_tokens,
        "generation_settings": settings | {"stream": isinstance(last, Chunk)},
        "stop_type": "limit" if last.finish_reason == "length" else "word" if last.stop else "eos",
        "stopping_word": last.stop or "",
        "truncated": about.fills_context(index),
        "tokens_cached": stats.prompt_tokens + stats.completion_tokens - 1,
        "timings": timings(stats),
    }


def generation_settings(engine: Engine, given: Mapping[str, Any]) -> Json:
    """The options in effect, with llama-server's names for them beside ours."""
    ours = engine.request_defaults | dict(given)
    del ours["cache_salt"]
    biases, stop = (ours["logit_bias"] or {}).items(), ours["stop"] or []
    scales = ours["lora_scales"] or [scale for _, scale in engine.lora]
    return ours | {
        "n_predict": -1 if ours["max_tokens"] is None else ours["max_tokens"],
        "seed": _RANDOM_SEED if ours["seed"] in (None, -1) else ours["seed"],
        "n_probs": ours["logprobs"] or 0,
        "stop": [stop] if isinstance(stop, str) else stop,
        "logit_bias": [{"token": k, "bias": v if isfinite(v) else None} for k, v in biases],
        "lora": [{"id": index, "scale": scale} for index, scale in enumerate(scales)],
    }
