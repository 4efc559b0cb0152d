"""A scripted model and draft source, around the real scheduler, drafter and prefix cache."""

import numpy as np

from pyllmtp import Completion, DecodeError
from pyllmtp.cache.checkpoints import PromptLayout
from pyllmtp.cache.prefix import PrefixCache
from pyllmtp.chat.text import TextDetokenizer
from pyllmtp.decode.drafter import Drafter
from pyllmtp.decode.output import OutputQueue
from pyllmtp.decode.planner import Planner
from pyllmtp.decode.request import Request
from pyllmtp.decode.scheduler import Scheduler
from pyllmtp.decode.target import TargetOutput
from pyllmtp.draft.source import Draft, DraftSource
from pyllmtp.llama.hidden import HiddenRows

PROMPT, END, DEPTH = list(b"Q:"), 0, 4
ANSWER = b"abcdefghijklmnop"
BATCH = 64
ONE_HOT = np.eye(256, dtype=np.float32)


def positions_as_rows(start, stop):
    return HiddenRows.from_array(np.arange(start, stop)[:, None])


class Bytes:
    """A vocabulary of bytes, and a greedy sampler."""

    def piece(self, token, special):
        return bytes([token])

    def ends_turn(self, token):
        return token == END

    def sample(self, logits, position, row):
        return int(logits[row].argmax())


class FakeSlots:
    """A slot's state is its list of tokens, at 4 bytes each.

    If it cannot truncate, it refuses to go back without a checkpoint, as a recurrent model does.
    """

    def __init__(self, n_slots=1, can_truncate=True):
        self.can_truncate = can_truncate
        self.caches = {slot: [] for slot in range(n_slots)}

    def size(self, slot):
        return 4 * len(self.caches[slot])

    def save(self, slot, whole):
        return {"model": np.array(self.caches[slot], np.int32)}

    def restore(self, slot, state, whole):
        tokens = state["model"].tolist()
        assert whole or tokens == self.caches[slot][: len(tokens)]
        self.caches[slot] = tokens

    def truncate(self, slot, position):
        if not self.can_truncate and position not in (0, len(self.caches[slot])):
            raise DecodeError("a recurrent state cannot be truncated")
        del self.caches[slot][position:]


class ScriptedModel(FakeSlots):
    """It writes `answer` after any prompt, for as long as its cache holds exactly that text."""

    min_prefill_batch = 32

    def __init__(self, answer, **slots):
        super().__init__(**slots)
        self.answer = [*answer, *[END] * (DEPTH + 2)]
        self.passes = []  # ("prefill", slot, tokens) or ("verify", slots)

    def prefill(self, sequence, max_tokens):
        cache, start, count = (
            self.caches[sequence.slot],
            sequence.n_computed,
            min(max_tokens, BATCH),
        )
        assert cache == sequence.tokens[:start]
        cache += sequence.tokens[start : start + count]
        self.passes.append(("prefill", sequence.slot, count))
        return count, positions_as_rows(start, start + count)

    def verify(self, sequences, drafts):
        self.passes.append(("verify", [sequence.slot for sequence in sequences]))
        return list(map(self._verify, sequences, drafts))

    def roll_back(self, sequence):
        del self.caches[sequence.slot][len(sequence.tokens) - 1 :]

    def _verify(self, sequence, draft):
        """A hidden row is just its token's position."""
        cache, script = self.caches[sequence.slot], [*sequence.request.prompt, *self.answer]
        start, next_tokens = len(cache), []
        for token in [sequence.tokens[-1], *draft]:
            cache.append(token)
            next_tokens.append(script[len(cache)] if cache == script[: len(cache)] else ord("?"))
        return TargetOutput(ONE_HOT[next_tokens], positions_as_rows(start, len(cache)))


class ScriptedSource(DraftSource):
    """Drafts the model's answer, with one wrong token at the offset `wrong_at`."""

    name = "scripted"

    def __init__(self, answer, wrong_at=None):
        self._answer = [token + (i == wrong_at) for i, token in enumerate(answer)]
        self.observed_positions = []

    def propose(self, sequences, limit):
        offsets = [len(s.tokens) - len(s.request.prompt) for s in sequences]
        for depth in range(limit):
            yield [Draft([self._answer[offset + depth]], [0.9]) for offset in offsets]

    def observe(self, sequence, new_tokens, hidden):
        self.observed_positions += hidden.to_array().ravel().tolist()


class QueuedSource(ScriptedSource):
    """Yields each draft whole. Its third token has a low confidence."""

    queues_steps = True

    def __init__(self, answer, wrong_at=None):
        super().__init__(answer, wrong_at)
        self.limits = []

    def propose(self, sequences, limit):
        self.limits.append(limit)
        offsets = [len(s.tokens) - len(s.request.prompt) for s in sequences]
        confidences = [0.3 if i == 2 else 0.9 for i in range(limit)]
        yield [Draft(self._answer[offset : offset + limit], confidences) for offset in offsets]


def make_request(prompt=PROMPT, max_tokens=99, stop=None, **fields):
    detokenizer = TextDetokenizer(Bytes(), [stop] if stop else [])
    fields = {"sampler": Bytes(), "n_max": DEPTH, "adaptive": False} | fields
    layout, max_length = fields.pop("layout", PromptLayout(len(prompt))), len(prompt) + max_tokens
    return Request(prompt, layout, max_length, detokenizer=detokenizer, **fields)


class Rig:
    """A scheduler that the test steps by hand."""

    def __init__(
        self,
        answer=ANSWER,
        n_slots=1,
        can_truncate=True,
        wrong_at=None,
        source=ScriptedSource,
        p_min=0,
        budget=1 << 20,
    ):
        self.model = ScriptedModel(answer, n_slots=n_slots, can_truncate=can_truncate)
        self.source = source(self.model.answer, wrong_at)
        planner, drafter = Planner([self.source], DEPTH), Drafter([self.source], p_min)
        cache = PrefixCache(self.model, n_slots, budget)
        self.scheduler = Scheduler(planner, drafter, self.model, cache, n_slots)

    def submit(self, *arguments, **keywords):
        request = make_request(*arguments, **keywords)
        self.scheduler.submit(request, output := OutputQueue(request.new_stats()))
        return output

    def finish(self, output):
        chunks = []
        while not (chunks and chunks[-1].finish_reason):
            if chunk := output.take(0):
                chunks.append(chunk)
            else:
                assert self.scheduler.has_work()
                self.scheduler.step()
        return Completion.of(chunks)
