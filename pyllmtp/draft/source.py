"""The interface that every draft source implements. docs/internals/extending.md has an example."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, Protocol

from pyllmtp.llama.context import Context, State
from pyllmtp.llama.context_params import MAX_DRAFT_TOKENS
from pyllmtp.llama.hidden import HiddenRows
from pyllmtp.llama.sampler import Sampler
from pyllmtp.models.file import ModelFile
from pyllmtp.options import EngineOptions


class RequestView(Protocol):
    """The parts of a request that a draft source may read."""

    @property
    def sampler(self) -> Sampler:
        """Its `sample_draft` picks a draft token with the noise that the model will use."""

    @property
    def prompt(self) -> Sequence[int]: ...

    @property
    def prediction(self) -> Sequence[int]:
        """The tokens of a text that the answer probably resembles, if the caller gave one."""

    @property
    def starts_afresh(self) -> bool:
        """If true, forget what earlier requests taught."""

    @property
    def cache_scope(self) -> object:
        """Forget what requests with another one taught, since acceptance would reveal it."""

    @property
    def n_max(self) -> int:
        """The longest draft that the request allows. With 0 it never drafts."""


class SequenceView(Protocol):
    """A running request as a draft source sees it. Only the scheduler changes it."""

    @property
    def request(self) -> RequestView: ...

    @property
    def slot(self) -> int:
        """The key under which a source keeps its state for this sequence."""

    @property
    def tokens(self) -> Sequence[int]:
        """The prompt, followed by the answer so far."""

    @property
    def n_uncomputed(self) -> int:
        """How many tokens are still to be prefilled."""

    @property
    def began_alone(self) -> bool:
        """True if no other sequence was running when this one got its slot."""


class Draft(NamedTuple):
    """Draft tokens for one sequence, each with a confidence from 0 to 1."""

    tokens: list[int]
    confidences: list[float]


class AcceptancePrior(NamedTuple):
    """How to read a source's confidences until its real acceptance has been measured.

    A token is accepted with probability sigmoid(bias + slope * feature), where
    feature = scale * confidence + offset. `bias` and `slope` are then learnt online.

    The defaults suit a confidence that is a model's own probability for the token: they give 14%
    at a confidence of 0, 55% at 0.5, and 90% at 1.
    """

    scale: float = 4.0
    offset: float = -2.5
    bias: float = 0.7
    slope: float = 1.0


def join_steps(
    steps: Iterable[list[Draft]], limit: int, min_confidence: float = 0.0
) -> list[Draft]:
    """Take steps until a draft is full, or a step is empty or has too little confidence."""
    drafts: list[Draft] = []
    for step in steps:
        drafts = drafts or [Draft([], []) for _ in step]
        for draft, (tokens, confidences) in zip(drafts, step, strict=True):
            draft.confidences.extend(confidences[: limit - len(draft.tokens)])
            draft.tokens.extend(tokens[: limit - len(draft.tokens)])
        newest = [part.confidences[-1] for part in step if part.tokens]
        is_full = any(len(draft.tokens) == limit for draft in drafts)
        if is_full or not newest or fmean(newest) < min_confidence:
            break
    return drafts


class DraftSource:
    """Something that predicts the model's next tokens. A wrong prediction only costs time.

    A source must define `name`, and `propose` or `draft`. The other members have defaults that
    suit a source with no state. Once the engine is loaded, only the engine thread calls a source.
    """

    name: str
    prior = AcceptancePrior()
    max_tokens = MAX_DRAFT_TOKENS  # the longest draft that it can make

    # A free source, such as a table lookup, is asked for its whole draft in every round. Any other
    # is timed, drafts only as far as the depth policy expects that to pay, and obeys the
    # options `p_min` and, unless it drafts blocks, `n_max`.
    is_free = False
    tokens_per_step = 1  # more than 1 for a source that drafts a block in one forward pass
    continues_drafts = False  # true if it is free and defines `propose_after`
    is_in_checkpoints = True  # if false, its state is saved only with a whole conversation

    @property
    def queues_steps(self) -> bool:
        """True if the steps are queued on a device, so that a draft cannot stop before its limit.

        It may change while the engine runs.
        """
        return False

    # Drafting

    def serves(self, request: RequestView) -> bool:
        """If false, a free source neither drafts nor observes in this request's rounds."""
        return True

    def draft(
        self, sequences: Sequence[SequenceView], limit: int, min_confidence: float = 0.0
    ) -> list[Draft]:
        """A draft of at most `limit` tokens for each sequence, or an empty list if there is none.

        It should stop after a step whose mean confidence is below `min_confidence`.

        By default it takes the steps of `propose`. Define it to run them all at once.
        """
        return join_steps(self.propose(sequences, limit), limit, min_confidence)

    def propose(self, sequences: Sequence[SequenceView], limit: int) -> Iterator[list[Draft]]:
        """Draft what follows each sequence's newest token, a step at a time.

        Each item extends the draft of every sequence, in their order. The caller may stop after
        any step, and ignores tokens beyond `limit`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define propose or draft.")

    def propose_after(
        self, sequence: SequenceView, draft: list[int], limit: int
    ) -> Iterator[list[Draft]]:
        """As `propose`, but go on from the end of the draft of a source that is not free."""
        return iter(())

    # Following the text. Hidden rows are valid only during the call.

    def begin(self, sequence: SequenceView) -> None:
        """The sequence has been given its slot. This comes after `restore` and `rewind`."""

    def prefill(self, sequence: SequenceView, hidden: HiddenRows) -> None:
        """The model has computed a batch of the prompt, with these hidden rows."""

    def observe(self, sequence: SequenceView, new_tokens: list[int], hidden: HiddenRows) -> None:
        """A round has appended `new_tokens`, which were sampled from these hidden rows.

        Every source is told, whichever of them drafted in that round.
        """

    # The prefix cache and sessions

    @property
    def state_id(self) -> str:
        """Identifies the weights and settings behind `save`. Empty if nothing is saved.

        A state from a session file is restored only if it was saved under the same id.
        """
        return ""

    @property
    def state_prefix(self) -> str:
        """Keeps this source's arrays apart from the others' in a saved state."""
        return f"{self.name}."

    def save(self, slot: int) -> State:
        """A copy of the slot's state, as arrays by name."""
        return {}

    def restore(self, slot: int, state: State) -> None:
        """Take back what `save` gave. `state` is empty if it was saved without this source."""

    def rewind(self, slot: int, position: int) -> None:
        """The model's cache now holds only the slot's first `position` tokens."""

    # Loading

    def memory(self) -> Mapping[str, int]:
        """The most bytes that the source will need, by device name. The host is "CPU"."""
        return {}

    def contexts(self) -> Sequence[Context]:
        """Its llama.cpp contexts, which the plan checks for work that falls back to the CPU."""
        return ()

    def warm_up(self, tokens: Sequence[int], hidden: HiddenRows) -> Iterable[str]:
        """Called once if the model or a drafter is on a device. Returns warnings about slow paths.

        The model has just computed `tokens` in slot 0, with these rows. `rewind` follows.
        """
        return ()


@dataclass(frozen=True)
class SourceSetup:
    """What a source is built from.

    Sources are built twice: for the plan, and then for real. The first time `target.model.dry` is
    true, nothing should be allocated, and only `memory` and `contexts` are called.
    """

    target: Context
    options: EngineOptions
    slot_size: int  # the context of one request, in tokens
    model_file: ModelFile
    head_file: ModelFile | None  # is `model_file` if the head is inside the model
    drafter_file: ModelFile | None  # a draft model, or an EAGLE-3 or DFlash drafter
    owner: ExitStack  # closes whatever is entered into it, when the engine closes


# Returns None if the options or the files do not call for this source.
SourceLoader = Callable[[SourceSetup], DraftSource | None]
