"""What the draft sources that run a network have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from pyllmtp.draft.head_check import check_head
from pyllmtp.draft.lm_head import DraftLMHead
from pyllmtp.draft.source import DraftSource, SequenceView
from pyllmtp.llama.context import Context
from pyllmtp.llama.hidden import HiddenRows
from pyllmtp.models.file import ModelFile

# Up to this many tokens that a drafter has not seen share a pass with its first draft step. More
# get a pass of their own, so that they do not distort the measured time of a step.
MAX_MERGED_TOKENS = 8
# A drafter catches up within this many tokens of a prompt's end. The checkpoints that are saved
# there then include its work, and the next turn does not repeat it.
_PROMPT_TAIL = 8


@dataclass(frozen=True)
class NetworkInfo:
    file: ModelFile
    settings: str  # the options that shape its saved state
    memory: Mapping[str, int]  # bytes by device


class NetworkSource(DraftSource, ABC):
    def __init__(self, context: Context, info: NetworkInfo) -> None:
        self.context, self._info = context, info

    @property
    def state_id(self) -> str:
        return f"{self._info.file.fingerprint} {self._info.settings}"

    def prefill(self, sequence: SequenceView, hidden: HiddenRows) -> None:
        self.push_hidden_states(sequence, hidden)
        if sequence.request.n_max and sequence.n_uncomputed < _PROMPT_TAIL:
            self.catch_up(sequence)

    def observe(self, sequence: SequenceView, new_tokens: list[int], hidden: HiddenRows) -> None:
        self.push_hidden_states(sequence, hidden)

    @abstractmethod
    def push_hidden_states(self, sequence: SequenceView, hidden: HiddenRows) -> None:
        """Keep what the next draft needs of the model's newest rows."""

    @abstractmethod
    def catch_up(self, sequence: SequenceView) -> None:
        """Process the text so far, until what is left can go with the first draft step."""

    def memory(self) -> Mapping[str, int]:
        return self._info.memory

    def contexts(self) -> Sequence[Context]:
        return [self.context]


class SteppingSource(NetworkSource):
    """Drafts one token in each forward pass."""

    _scope: object = None  # of the last request

    def __init__(self, lm_head: DraftLMHead, info: NetworkInfo) -> None:
        super().__init__(lm_head.context, info)
        self._lm_head = lm_head

    @property
    def queues_steps(self) -> bool:
        return self._lm_head.queues_steps

    def begin(self, sequence: SequenceView) -> None:
        if vocabulary := self._lm_head.vocabulary:
            # All slots share the vocabulary, so it stays while other requests are using it.
            request, earlier_scope = sequence.request, self._scope
            self._scope = request.cache_scope
            if sequence.began_alone and (request.starts_afresh or self._scope != earlier_scope):
                vocabulary.forget()
            vocabulary.learn(sequence.tokens)

    def observe(self, sequence: SequenceView, new_tokens: list[int], hidden: HiddenRows) -> None:
        self.push_hidden_states(sequence, hidden)
        if self._lm_head.vocabulary:
            self._lm_head.vocabulary.follow(new_tokens)

    def warm_up(self, tokens: Sequence[int], hidden: HiddenRows) -> Iterable[str]:
        if self.context.model.placement.uses_devices:
            yield from check_head(self, self._lm_head, tokens, hidden)

    def _room_in_first_step(self, n_sequences: int) -> int:
        """How many unseen tokens of each sequence fit in one batch."""
        return max(1, min(MAX_MERGED_TOKENS, self.context.n_ubatch // n_sequences))
