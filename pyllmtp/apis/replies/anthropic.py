"""Anthropic's Messages."""

from collections.abc import Iterator

from pyllmtp.apis.replies.base import Answering, Block, Blocks, Reply, partial_arguments
from pyllmtp.apis.requests.fields import Json
from pyllmtp.results import Chunk, Completion

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesReply(Reply):
    def __init__(self, about: Answering) -> None:
        super().__init__(about)
        self._blocks = Blocks()

    def whole(self, answers: list[Completion]) -> Json:
        return self._message(Blocks.of(answers[0])) | self._ending(answers[0])

    def start(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._message([])}

    def keep_alive(self) -> Json:
        return {"type": "ping"}

    def events(self, index: int, chunk: Chunk) -> Iterator[Json]:
        for step, block, text in self._blocks.add(chunk):
            place, (kind, field) = {"index": block.index}, _DELTAS[block.kind]
            if step == "open":
                yield {"type": "content_block_start", "content_block": _block(block)} | place
            elif step == "grow":
                yield {"type": "content_block_delta", "delta": {"type": kind, field: text}} | place
            else:
                yield {"type": "content_block_stop"} | place
        if chunk.finish_reason:
            yield {"type": "message_delta", "delta": self._ending(chunk), "usage": self._usage()}
            yield {"type": "message_stop"}

    def _message(self, blocks: list[Block]) -> Json:
        return {
            "id": f"msg_{self.about.id}",
            "type": "message",
            "role": "assistant",
            "model": self.about.model,
            "content": [_block(block) for block in blocks],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        } | self.about.warned

    def _ending(self, last: Chunk | Completion) -> Json:
        reason = "stop_sequence" if last.stop else _STOP_REASONS[last.finish_reason or "stop"]
        if reason == "max_tokens" and self.about.fills_context():
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": last.stop}

    def _usage(self) -> Json:
        stats = self.about.stats[0]
        return {
            "input_tokens": stats.prompt_tokens - stats.cached_tokens,
            "cache_read_input_tokens": stats.cached_tokens,
            "output_tokens": stats.completion_tokens,
        }


def _block(block: Block) -> Json:
    if block.call:
        call = {
            "id": block.call.id,
            "name": block.call.name,
            "input": partial_arguments(block.text),
        }
        return {"type": "tool_use"} | call
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}
