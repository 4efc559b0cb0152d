"""OpenAI's chat completions, and its plain completions."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import accumulate

from pyllmtp import __version__
from pyllmtp.apis.replies.base import Answering, Reply, partial_arguments, timings
from pyllmtp.apis.replies.llama import ending_fields
from pyllmtp.apis.replies.tokens import Token, TokenAligner, logprob_entries
from pyllmtp.apis.requests.fields import Json
from pyllmtp.apis.requests.openai import ChatBody, OpenAIBody, TextBody
from pyllmtp.results import Chunk, Completion, ToolCall


class _ChoiceReply(Reply):
    last_word = "data: [DONE]\n\n"
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: OpenAIBody, about: Answering) -> None:
        super().__init__(about)
        self._with_usage = body.stream_options and body.stream_options.include_usage
        self._is_verbose = body.verbose
        self._aligners = defaultdict[int, TokenAligner](lambda: TokenAligner(about.engine))
        self._begun: set[int] = set()  # the answers of which something has been sent

    def whole(self, answers: list[Completion]) -> Json:
        choices = [
            self._choice(i, answer) | self._ending(answer) for i, answer in enumerate(answers)
        ]
        return (
            self._envelope(*choices)
            | {"object": self.whole_object}
            | self._totals()
            | self._remarks(0, answers[0])
        )

    def events(self, index: int, chunk: Chunk) -> Iterator[Json]:
        # Some clients stop reading at a finish_reason, so the last text comes before it.
        if self._has_news(chunk):
            yield self._envelope(self._choice(index, chunk))
        if chunk.stats:
            nothing = Chunk("", [], None if chunk.logprobs is None else [])
            choice = self._choice(index, nothing) | self._ending(chunk)
            more = {"timings": timings(chunk.stats)} | self._remarks(index, chunk)
            yield self._envelope(choice) | more

    def end(self) -> Iterator[Json]:
        if self._with_usage:
            yield self._envelope() | self._totals()

    def empty_event(self, index: int) -> Json:
        return self._envelope(self._choice(index, Chunk("", [])))

    def _has_news(self, chunk: Chunk) -> bool:
        return bool(chunk.text or chunk.reasoning or chunk.tool_calls or chunk.logprobs)

    def _choice(self, index: int, part: Chunk | Completion) -> Json:
        raise NotImplementedError

    def _ending(self, last: Chunk | Completion) -> Json:
        return {"finish_reason": last.finish_reason}

    def _remarks(self, index: int, last: Chunk | Completion) -> Json:
        if not self._is_verbose:
            return self.about.warned
        text = last.text if isinstance(last, Completion) else ""
        native = {"index": index, "content": text} | ending_fields(self.about, index, last)
        return self.about.warned | {"__verbose": native}

    def _envelope(self, *choices: Json) -> Json:
        return {
            "id": f"{self.prefix}-{self.about.id}",
            "object": self.chunk_object,
            "created": self.about.created,
            "model": self.about.model,
            "system_fingerprint": f"pyllmtp-{__version__}",
            "choices": [{"finish_reason": None, "logprobs": None} | choice for choice in choices],
        }

    def _totals(self) -> Json:
        every, of_prompts = self.about.stats, self.about.stats[:: self.about.n]
        n_prompt = sum(stats.prompt_tokens for stats in of_prompts)
        n_completion = sum(stats.completion_tokens for stats in every)
        accepted = sum(stats.accepted_by_source.get("prediction", 0) for stats in every)
        drafted = sum(stats.drafted_by_source.get("prediction", 0) for stats in every)
        usage = {
            "prompt_tokens": n_prompt,
            "completion_tokens": n_completion,
            "total_tokens": n_prompt + n_completion,
            "prompt_tokens_details": {"cached_tokens": sum(s.cached_tokens for s in of_prompts)},
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": drafted - accepted,
            },
        }
        return {"usage": usage, "timings": timings(every[0])}


class ChatReply(_ChoiceReply):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, about: Answering) -> None:
        super().__init__(body, about)
        self._body, self._announced = body, set[str]()  # the ids of the calls so far
        last = body.messages[-1]
        is_echoed = body.echo and last.role == "assistant" and isinstance(last.content, str)
        self._echo = str(last.content) if is_echoed else ""
        self._introduced: set[int] = set()  # the answers whose role has been sent

    def events(self, index: int, chunk: Chunk) -> Iterator[Json]:
        if index not in self._introduced:
            yield self.empty_event(index)
        yield from super().events(index, chunk)

    def empty_event(self, index: int) -> Json:
        """The first has the role. Clients concatenate every field, so no other may."""
        role = {} if index in self._introduced else {"role": "assistant"}
        self._introduced.add(index)
        return self._envelope({"index": index, "delta": role | {"content": None}})

    def _has_news(self, chunk: Chunk) -> bool:
        return bool(self._body.return_drafts) or super()._has_news(chunk)

    def _ending(self, last: Chunk | Completion) -> Json:
        is_old_form = self._body.functions and last.finish_reason == "tool_calls"
        return {"finish_reason": "function_call" if is_old_form else last.finish_reason}

    def _choice(self, index: int, part: Chunk | Completion) -> Json:
        is_first, calls = index not in self._begun, [*map(self._call, part.tool_calls)]
        self._begun.add(index)
        said = {"content": self._echo * is_first + part.text, "reasoning_content": part.reasoning}
        if self._body.functions:
            fields = said | {"function_call": calls[0]["function"] if calls else None}
        else:
            fields = said | {"tool_calls": calls}
        choice: Json = {"index": index} | self._token_fields(index, part)
        fields = {name: value for name, value in fields.items() if value}
        if isinstance(part, Chunk):
            return choice | {"delta": fields}
        return choice | {
            "message": {"role": "assistant", "content": None if calls else ""} | fields
        }

    def _call(self, call: ToolCall) -> Json:
        if self._body.tool_set.name_of(call.name).kind == "custom":
            text = partial_arguments(call.arguments).get("input", "")
            return {"id": call.id, "type": "custom", "custom": {"name": call.name, "input": text}}
        if not self._body.stream:
            return call.to_openai()
        if call.id in self._announced:  # clients concatenate every field, even the name
            return {"index": call.index, "function": {"arguments": call.arguments}}
        self._announced.add(call.id)
        return {"index": call.index} | call.to_openai()

    def _token_fields(self, index: int, part: Chunk | Completion) -> Json:
        if part.logprobs is None and not self._body.return_drafts:
            return {}
        tokens, fields = self._aligners[index].add(part), Json()
        if part.logprobs is not None:
            fields["logprobs"] = {"refusal": None} | {
                section: logprob_entries(self.about.engine, _within(tokens, section))
                for section in ("content", "reasoning")
            }
        if self._body.return_drafts and isinstance(part, Chunk):
            shown = [{"text": t.text, "source": t.source, "section": t.section} for t in tokens]
            counts = {"drafted": part.drafted, "accepted": sum(map(bool, part.sources))}
            fields["drafts"] = {"tokens": shown} | counts
        return fields


class TextReply(_ChoiceReply):
    def __init__(self, body: TextBody, about: Answering) -> None:
        super().__init__(body, about)
        self._offsets, self._echoes = Counter[int](), body.echo

    def _choice(self, index: int, part: Chunk | Completion) -> Json:
        echo = self.about.prompts[index] if self._echoes and index not in self._begun else ""
        self._begun.add(index)
        if part.logprobs is None:
            return {"index": index, "text": echo + part.text}
        entries = logprob_entries(self.about.engine, self._aligners[index].add(part))
        lengths = (len(entry["token"]) for entry in entries)
        *offsets, self._offsets[index] = accumulate(lengths, initial=self._offsets[index])
        logprobs = {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {t["token"]: t["logprob"] for t in e["top_logprobs"]} for e in entries
            ],
            "text_offset": offsets,
        }
        return {"index": index, "text": part.text, "logprobs": logprobs}


def _within(tokens: list[Token], section: str) -> list[Token]:
    return [token for token in tokens if token.section == section]
