"""The costs that repeatable requests are planned with. Each entry is measured once, and stored."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from time import perf_counter

from pyllmtp.decode.costs import CostModel
from pyllmtp.decode.sequence import SequenceState
from pyllmtp.draft.example import draft_example
from pyllmtp.draft.source import DraftSource
from pyllmtp.llama.context import Context, Span
from pyllmtp.llama.device_checks import example_tokens, verify_afresh
from pyllmtp.llama.sampler import Sampler
from pyllmtp.load import cost_files
from pyllmtp.models.file import ModelFile
from pyllmtp.options import RequestOptions, resolve

FORMAT, VERSION = "pyllmtp-cost-table", 1
_LENGTHS = 0, 2, 4, 1, 3, 8, 15, 31, 64  # as many are timed as _SECONDS allow, and at least two
_SECONDS = 1.0
_EXAMPLE_TOKENS = 4


def tables_of(file: ModelFile) -> Path:
    return cost_files.costs_folder() / "tables" / cost_files.digest(file.fingerprint)


def forget_tables(file: ModelFile) -> None:
    shutil.rmtree(tables_of(file), ignore_errors=True)


class CostTable:
    """It has an entry for short contexts, and one for each doubling that a request has reached."""

    def __init__(
        self, folder: Path, context: Context, sources: Sequence[DraftSource], max_rollback: int
    ) -> None:
        """Every slot must be empty."""
        self._folder, self._context, self._sources = folder, context, sources
        self._max_rollback, self._entries = max_rollback, dict[int, Sequence[float]]()
        self._entry(0, 0, _EXAMPLE_TOKENS)

    def __call__(self, doublings: int, sequence: SequenceState) -> Sequence[float]:
        return self._entry(doublings, sequence.slot, sequence.n_computed)

    def _entry(self, doublings: int, slot: int, position: int) -> Sequence[float]:
        """One that cannot be stored would differ in the next run, so the prior stands in for it."""

        def stored() -> Sequence[float]:
            return cost_files.read_state(path, FORMAT, VERSION)[1] or ()

        path = self._folder / f"{doublings}.json"
        if doublings not in self._entries:
            if not stored():
                measured = self._measure(slot, position, self._entries.get(0, ()), not doublings)
                if not stored():  # or another process has been quicker
                    cost_files.write_state(path, FORMAT, VERSION, measured)
            self._entries[doublings] = stored()
        return self._entries[doublings]

    def _measure(
        self, slot: int, position: int, start: Sequence[float], is_first: bool
    ) -> list[float]:
        """Time verifies that follow `position`, and leave the slot as it was."""
        context, costs = self._context, CostModel(self._sources, self._max_rollback, start)
        tokens = example_tokens(context, max(_LENGTHS) + 1)
        hidden = verify_afresh(context, tokens[:position])[1] if is_first else None
        undo = context.save_for_undo(slot) if context.model.recurrent else None
        sampler = Sampler(context.model, resolve(RequestOptions, {}), ())

        def time_rounds(length: int) -> None:
            for _ in range(3):  # a change of length shows in the first two
                started = perf_counter()
                if length > self._max_rollback:
                    context.save_for_undo(slot)
                context.verify([Span(slot, position, tokens[: length + 1], length + 1)])
                costs.add_verify(length, perf_counter() - started)
                if undo:
                    undo()
                context.remove(slot, position)
                for index, source in enumerate(self._sources):
                    if (
                        hidden is not None
                        and not source.is_free
                        and 0 < length <= min(4, source.max_tokens)
                    ):
                        started = perf_counter()
                        draft_example(source, sampler, tokens[: position + 1], hidden, length)
                        costs.add_draft(index, length, perf_counter() - started)

        deadline, timed = perf_counter() + _SECONDS, list[int]()
        for length in _LENGTHS:
            if length < context.max_outputs and (len(timed) < 2 or perf_counter() < deadline):
                time_rounds(length)
                timed.append(length)
        for length in timed:  # the first time, a device may have had to compile its kernels
            time_rounds(length)
        if is_first:
            context.remove(0, 0)
            for source in self._sources:
                source.rewind(0, 0)
        costs.update()
        return costs.state
