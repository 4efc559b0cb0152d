"""OpenAI's Responses."""

from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

from pyllmtp.apis.replies.base import Answering, Block, Blocks, Reply, partial_arguments, timings
from pyllmtp.apis.replies.tokens import TokenAligner, logprob_entries
from pyllmtp.apis.requests.fields import Json
from pyllmtp.apis.requests.responses import ResponsesBody
from pyllmtp.results import Chunk, Completion

_PART_TYPES = {"reasoning": "reasoning_text", "text": "output_text"}


class ResponsesReply(Reply):
    streams_overflow = True  # Codex compacts its history only on such an event

    def __init__(
        self, body: ResponsesBody, on_finish: Callable[[Json], None], about: Answering
    ) -> None:
        super().__init__(about)
        self._body, self._on_finish = body, on_finish
        self._blocks, self._numbers = Blocks(), count()
        self._aligner, self._logprobs = TokenAligner(about.engine), list[Json]()

    def whole(self, answers: list[Completion]) -> Json:
        self._new_logprobs(answers[0])
        return self._finished(Blocks.of(answers[0]), answers[0].finish_reason)

    def start(self) -> Iterator[Json]:
        yield self._event("created", response=self._response("in_progress") | self._request())
        yield self.keep_alive()

    def keep_alive(self) -> Json:
        return self._event("in_progress", response=self._response("in_progress"))

    def failure(self, body: Json) -> Json:
        error = {
            "code": body["error"].get("code") or "server_error",
            "message": body["error"]["message"],
        }
        return self._event("failed", response=self._response("failed") | {"error": error})

    def events(self, index: int, chunk: Chunk) -> Iterator[Json]:
        logprobs = self._new_logprobs(chunk)
        for step, block, text in self._blocks.add(chunk):
            item = self._item(block)
            place = {"item_id": item["id"], "output_index": block.index}
            if step == "open":
                opened: Json = (
                    item | {"status": "in_progress"} | ({} if block.call else {"content": []})
                )
                yield self._event("output_item.added", output_index=block.index, item=opened)
            if block.call:
                yield from self._call_events(step, item, text, place)
            else:
                yield from self._text_events(step, item["content"][0], text, logprobs, place)
            if step == "close":
                yield self._event("output_item.done", output_index=block.index, item=item)
        if chunk.finish_reason:
            response = self._finished(self._blocks.all, chunk.finish_reason)
            yield self._event(response["status"], response=response, timings=response["timings"])

    def _text_events(
        self, step: str, part: Json, text: str, logprobs: list[Json], place: Json
    ) -> Iterator[Json]:
        kind, place = part["type"], place | {"content_index": 0}
        scores = {"logprobs": logprobs if step == "grow" else self._logprobs}
        scores = scores if kind == "output_text" else {}
        if step == "open":
            empty = part | {"logprobs": []} if scores else part
            yield self._event("content_part.added", **place, part=empty)
        elif step == "grow":
            yield self._event(f"{kind}.delta", **place, **scores, delta=text)
        else:
            yield self._event(f"{kind}.done", **place, **scores, text=part["text"])
            yield self._event("content_part.done", **place, part=part)

    def _call_events(self, step: str, item: Json, text: str, place: Json) -> Iterator[Json]:
        match item["type"], step:
            case "function_call", "grow":
                yield self._event("function_call_arguments.delta", **place, delta=text)
            case "function_call", "close":
                whole = {"name": item["name"], "arguments": item["arguments"]}
                yield self._event("function_call_arguments.done", **place, **whole)
            case "custom_tool_call", "close":
                yield self._event("custom_tool_call_input.delta", **place, delta=item["input"])
                yield self._event("custom_tool_call_input.done", **place, input=item["input"])

    def _new_logprobs(self, part: Chunk | Completion) -> list[Json]:
        tokens = [] if part.logprobs is None else self._aligner.add(part)
        entries = logprob_entries(self.about.engine, [t for t in tokens if t.section == "content"])
        self._logprobs += entries
        return entries

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers)} | fields

    def _item(self, block: Block) -> Json:
        status = "incomplete" if block.is_cut_off else "completed"
        item: Json = {"id": f"item_{self.about.id}_{block.index}", "status": status}
        if block.call:
            return item | {"call_id": block.call.id} | self._call(block.call.name, block.text)
        part: Json = {"type": _PART_TYPES[block.kind], "text": block.text}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [part]}
        part |= {"annotations": [], "logprobs": self._logprobs}
        return item | {"type": "message", "role": "assistant", "content": [part]}

    def _call(self, flat_name: str, arguments: str) -> Json:
        kind, name, namespace = self._body.tool_set.name_of(flat_name)
        named = {"name": name} | ({"namespace": namespace} if namespace else {})
        if kind == "function":
            return {"type": "function_call", "arguments": arguments} | named
        parsed = partial_arguments(arguments)
        if kind == "custom":
            return {"type": "custom_tool_call", "input": parsed.get("input", "")} | named
        return {"type": "tool_search_call", "execution": "client", "arguments": parsed}

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self.about.id}",
            "object": "response",
            "created_at": self.about.created,
            "model": self.about.model,
            "status": status,
            "output": [],
            "tools": [],
            "tool_choice": self._body.tool_choice or "auto",
            "parallel_tool_calls": self._body.parallel_tool_calls is not False,
            "previous_response_id": self._body.previous_response_id,
        }

    def _request(self) -> Json:
        """What a response repeats. It can be large, so the keep-alives leave it out."""
        body, how = self._body, dict[str, Any](by_alias=True, exclude_none=True)
        tools = (tool for tool in body.tools or () if tool.type != "hosted")
        settings = self.about.engine.request_defaults | self.about.settings
        return {
            "instructions": body.instructions,
            "tools": [{"description": ""} | tool.model_dump(**how) for tool in tools],
            "metadata": body.metadata or {},
            "text": body.text.model_dump(**how) if body.text else {"format": {"type": "text"}},
            "reasoning": body.reasoning and body.reasoning.model_dump(**how),
            "max_output_tokens": settings["max_tokens"],
            "temperature": settings["temperature"],
            "top_p": settings["top_p"],
        } | self.about.warned

    def _finished(self, blocks: list[Block], finish_reason: str) -> Json:
        stats, cut_off = self.about.stats[0], finish_reason == "length"
        reasoning = "".join(block.text for block in blocks if block.kind == "reasoning")
        n_reasoning = len(self.about.engine.tokenize(reasoning, add_special=False))
        response = (
            self._response("incomplete" if cut_off else "completed")
            | self._request()
            | {
                "output": [self._item(block) for block in blocks],
                "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
                "usage": {
                    "input_tokens": stats.prompt_tokens,
                    "input_tokens_details": {
                        "cached_tokens": stats.cached_tokens,
                        "cache_write_tokens": 0,  # the tokens that a provider bills for caching
                    },
                    "output_tokens": stats.completion_tokens,
                    "output_tokens_details": {
                        "reasoning_tokens": min(n_reasoning, stats.completion_tokens)
                    },
                    "total_tokens": stats.prompt_tokens + stats.completion_tokens,
                },
                "timings": timings(stats),
            }
        )
        self._on_finish(response)
        return response
