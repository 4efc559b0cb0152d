"""The round. Plain decoding is a round with an empty draft, and one request is a batch of one."""

from time import perf_counter
from typing import NamedTuple, Protocol

from pyllmtp.decode.sequence import Sequence
from pyllmtp.llama import Floats
from pyllmtp.llama.context import HiddenRows


class Rows(NamedTuple):
    """The model's output for a sequence's newest token and for each of its drafts."""

    logits: Floats
    hidden: HiddenRows


class Target(Protocol):
    def begin(self, sequence: Sequence) -> None:
        """Make the sequence's slot ready for it."""

    def prefill(self, sequence: Sequence) -> HiddenRows:
        """Cache one batch of the unread tokens, and return their hidden rows."""

    def verify(self, sequences: list[Sequence], drafts: list[list[int]]) -> list[Rows]: ...

    def commit(self, sequence: Sequence) -> None:
        """Roll the cache back so that it holds all but the sequence's newest token."""


class Drafter(Protocol):
    def begin(self, sequence: Sequence) -> None: ...

    def read(self, sequence: Sequence, hidden: HiddenRows) -> None:
        """Take the hidden rows of prefilled tokens."""

    def propose(self, sequences: list[Sequence]) -> list[list[int]]:
        """A draft for each sequence, shorter than its room."""

    def observe(self, sequence: Sequence, written: list[int], hidden: HiddenRows) -> None:
        """Take the tokens of a round, and the hidden rows that they were drawn from."""

    def charge(self, seconds: float) -> None:
        """Take the time that verifying the last proposal cost."""


def run_round(target: Target, drafter: Drafter, sequences: list[Sequence]) -> None:
    drafts = drafter.propose(sequences)

    started = perf_counter()
    outputs = target.verify(sequences, drafts)
    drafter.charge(perf_counter() - started)

    for sequence, draft, rows in zip(sequences, drafts, outputs, strict=True):
        written = accept(sequence, draft, rows.logits)
        drafter.observe(sequence, written, rows.hidden[: len(written)])

    # Last, because a rollback may decode again, which overwrites every sequence's rows.
    for sequence in sequences:
        target.commit(sequence)


def accept(sequence: Sequence, draft: list[int], logits: Floats) -> list[int]:
    """Draw the model's own tokens for as long as the draft foresaw them."""
    written, accepted = [], 0
    for row, guess in zip(logits, [*draft, None], strict=True):
        written.append(sequence.draw(row))
        if written[-1] != guess or sequence.done:
            break
        accepted += 1
    sequence.stats.count_round(len(draft), accepted)
    return written
