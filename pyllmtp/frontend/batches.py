"""Runs the rows of a batch together. A row that fails costs no other its answer."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from pyllmtp.decode.request import Request
from pyllmtp.errors import InvalidOptionError, PyllmtpError
from pyllmtp.frontend.generation import Generation
from pyllmtp.results import Completion
from pyllmtp.system.progress import progress_bar

Row = TypeVar("Row")
Outcome = Completion | Exception


def run_batch(
    generation: Generation,
    rows: Iterable[Row],
    prepare: Callable[[Row], Request],
    return_exceptions: bool,
    shows_progress: bool,
) -> list[Outcome]:
    if isinstance(rows, str | bytes | Mapping) or not isinstance(rows, Iterable):
        raise InvalidOptionError("A batch is a list of rows. For one, use generate() or chat().")
    requests, outcomes = dict[int, Request](), dict[int, Outcome]()
    for number, row in enumerate(rows):
        try:
            requests[number] = prepare(row)
        except PyllmtpError as error:
            outcomes[number] = _naming_row(error, number)
    with (
        progress_bar("Answering", len(requests), shows_progress, "row") as bar,
        generation.submitted([*requests.values()]) as answers,
    ):
        for number, answer in zip(requests, answers, strict=True):
            try:
                outcomes[number] = Completion.of(answer)
            except Exception as error:  # a caller's callback may raise anything
                outcomes[number] = _naming_row(error, number)
            bar.update()
    results = [outcomes[number] for number in range(len(outcomes))]
    if not return_exceptions and (errors := [r for r in results if isinstance(r, Exception)]):
        vars(errors[0])["results"] = results
        errors[0].add_note(f"{len(errors)} of {len(results)} rows failed. See its `results`.")
        raise errors[0]
    return results


def _naming_row(error: Exception, number: int) -> Exception:
    if isinstance(error, PyllmtpError):  # a failed pass gives all its rows the same object
        error = copy.copy(error).with_traceback(error.__traceback__)
        error.args = (f"Row {number}: {error}",)
    else:
        error.add_note(f"It was raised in row {number}.")
    vars(error)["row"] = number
    return error
