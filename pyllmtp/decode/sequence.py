"""The changing state of a submitted request."""

import numpy as np

from pyllmtp.cache.checkpoints import CheckpointPlan
from pyllmtp.cache.conversation import TokenKey
from pyllmtp.decode.output import OutputQueue, Progress, Status
from pyllmtp.decode.request import Request
from pyllmtp.llama import Floats
from pyllmtp.llama.logits import Logits
from pyllmtp.results import Chunk, FinishReason, TokenLogprob


class SequenceState:
    """Lives on the engine thread. Only the scheduler, and the round that it runs, change it.

    The target and the draft sources only read it, and the prefix cache never sees it.
    """

    def __init__(self, request: Request, output: OutputQueue) -> None:
        self.request, self.output, self.stats = request, output, output.stats
        self.status = Status.WAITING
        self.tokens = list(request.prompt)  # the prompt, followed by the answer so far
        self.finish_reason: FinishReason | None = None
        self.was_preempted = False

        # These are set on each admission to a slot.
        self.slot = -1
        self.began_alone = False  # no other sequence was running
        self.n_cached = 0  # how many of the tokens the prefix cache had
        self.n_computed = 0  # how many of the tokens are in the model's cache
        self.checkpoint_positions: set[int] = set()
        self._stop_checkpoints_left = 0

        self._n_published = len(self.tokens)
        self._logprobs: list[TokenLogprob] = []  # of the tokens that are not published yet
        self._sources: list[str] = []  # the same
        self._n_drafted_published = 0

    @property
    def room(self) -> int:
        """How many more tokens the answer may have."""
        return self.request.max_length - len(self.tokens)

    @property
    def n_uncomputed(self) -> int:
        """How many tokens are still to be prefilled. The newest token is left for a round."""
        return len(self.tokens) - 1 - self.n_computed

    def key(self, n_tokens: int) -> TokenKey:
        """The first `n_tokens` tokens, as the prefix cache compares them."""
        key = np.array(self.tokens, np.int32)
        for start, chunk in self.request.image_chunks.items():
            key[start : start + len(chunk.signature)] = chunk.signature
        return key[:n_tokens]

    def set_status(self, status: Status) -> None:
        self.status = status
        self.publish_progress()

    def publish_progress(self) -> None:
        self.output.set_progress(Progress(self.status, self.n_computed, self.slot))

    def take_slot(self, slot: int, n_cached: int, checkpoints: CheckpointPlan) -> None:
        self.slot, self.n_cached, self.n_computed = slot, n_cached, n_cached
        self.checkpoint_positions = set(checkpoints.positions)
        self._stop_checkpoints_left = checkpoints.n_for_stop_strings
        self.set_status(Status.RUNNING)

    def allow_another_stop_checkpoint(self) -> None:
        self._stop_checkpoints_left += 1

    def accept(self, draft: list[int], sources: list[str], logits: Logits) -> list[int]:
        """Sample the model's own tokens, for as long as each equals the draft's.

        `sources` names the source of each draft token.
        """
        start = len(self.tokens)
        for i, expected in enumerate([*draft, None]):
            # A checkpoint can only be saved between rounds, so the round ends where one is planned.
            is_right = self._sample(logits, i) == expected
            if not is_right or self.finish_reason or start + i in self.checkpoint_positions:
                break
        self.stats.count_round(sources[: len(draft)], i)
        self._sources += [*sources[:i], ""]
        return self.tokens[start:]

    def _sample(self, logits: Logits, row: int) -> int:
        """Sample the next token and append it. Sets `finish_reason` if it ends the answer."""
        request, position = self.request, len(self.tokens)
        if callbacks := request.callbacks:
            processed = callbacks.process(logits[row].copy())
            token = request.sampler.sample(processed, position)
        else:
            token = request.sampler.sample(logits, position, row)
        self.tokens.append(token)
        if (n_top := request.top_logprobs) is not None:
            self._logprobs.append(
                request.sampler.logprob_after_chain(token, n_top)
                if request.logprobs_after_chain
                else _logprob(logits[row], token, n_top)
            )
        if request.detokenizer.push(token) or (
            callbacks and callbacks.should_stop(token, processed)
        ):
            self.finish_reason = "stop"
        elif position + 1 == request.max_length:
            self.finish_reason = "length"
        elif self._stop_checkpoints_left and request.detokenizer.partial_stop_match:
            # A stop string is left out of the answer, so the next prompt would differ from here.
            self.checkpoint_positions.add(position)
            self._stop_checkpoints_left -= 1
        return token

    def take_chunk(self) -> Chunk:
        """Everything that the answer has gained since the last chunk."""
        new_tokens, self._n_published = self.tokens[self._n_published :], len(self.tokens)
        logprobs, self._logprobs = self._logprobs, []
        sources, self._sources = self._sources, []
        n_drafted = self.stats.drafted - self._n_drafted_published
        self._n_drafted_published, reason = self.stats.drafted, self.finish_reason
        delta = self.request.detokenizer.take_output(last=reason is not None)
        if reason == "stop" and not delta.stop and delta.is_at_limit:
            reason = "length"
        return Chunk(
            delta.text,
            new_tokens,
            None if self.request.top_logprobs is None else logprobs,
            "tool_calls" if reason == "stop" and delta.has_tool_calls else reason,
            self.stats if reason else None,
            delta.reasoning,
            list(delta.tool_calls),
            delta.stop,
            sources,
            n_drafted,
            list(self.request.warnings) if reason else [],
        )


def _logprob(logits: Floats, token: int, alternatives: int) -> TokenLogprob:
    shifted = logits - logits.max()
    scores = shifted - np.log(np.exp(shifted).sum())
    top = np.argpartition(-scores, alternatives)[:alternatives].tolist()
    ranked = sorted(top, key=lambda i: (-scores[i], i))
    return TokenLogprob(token, float(scores[token]), {i: float(scores[i]) for i in ranked})
