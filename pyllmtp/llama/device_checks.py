"""A context's faster paths on a device. Each is turned on only if it agrees with the host's."""

from collections.abc import Callable, Iterator
from operator import eq

import numpy as np

from pyllmtp.errors import DecodeError
from pyllmtp.llama.context import Context, Span
from pyllmtp.llama.context_params import MAX_DRAFT_TOKENS
from pyllmtp.llama.hidden import HiddenRows
from pyllmtp.llama.logits import Logits

_SPARE_BYTES = 64 << 20  # must remain on a device after the states that are saved there
_FURTHER_ON = 500  # at 512 cells llama.cpp widens its view of the cache, and attention may split
_REMEDY = "The text is not affected. Please report this, with the output of `pyllmtp check`."


def disagreement(context: Context, agrees_with_host: Callable[[], bool]) -> str | None:
    """The end of a warning if the comparison fails or cannot run, and None if it passes."""
    try:
        return None if agrees_with_host() else f"Its result differs from the host's. {_REMEDY}"
    except DecodeError as error:
        context.model.placement.forget_device_error()  # the warm-up's last pass tests the device
        return f"{error} {_REMEDY}"


def saves_undo_states_on_device(context: Context) -> bool:
    """A sliding window's state changes size, and llama.cpp would allocate its copy again."""
    model = context.model
    return model.placement.uses_devices and model.recurrent and not model.sliding_window


def example_tokens(context: Context, count: int) -> list[int]:
    """They all differ, so that they go to different experts."""
    return [(1000 + 37 * i) % context.model.n_vocab for i in range(count)]


def gives_the_same_bits_at_every_width(context: Context) -> bool:
    """Compares the widest verify with narrow ones, at a text's start and then further on."""
    widest = min(context.max_outputs, MAX_DRAFT_TOKENS + 1)
    narrow = [*range(1, 8), widest - sum(range(8))]
    tokens = example_tokens(context, _FURTHER_ON + widest)

    def logits(start: int, n_batch: int, widths: list[int]) -> Iterator[bytes]:
        context.remove(0, 0)
        for first in range(0, start, n_batch):
            context.decode([Span(0, first, tokens[first:start][:n_batch], 0)])
        for width in widths:
            rows, _ = context.verify([Span(0, start, tokens[start : start + width], width)])
            yield from [row.tobytes() for row in rows]
            start += width

    def agree(start: int) -> bool:
        wide = list(logits(start, context.n_batch, [widest]))
        return all(map(eq, wide, logits(start, min(100, context.n_batch), narrow)))

    return all(agree(start) for start in (0, _FURTHER_ON) if start + widest <= context.slot_cells)


def verify_afresh(context: Context, tokens: list[int]) -> tuple[Logits, HiddenRows]:
    context.remove(0, 0)
    logits, hidden = context.verify([Span(0, 0, tokens, len(tokens))])
    return logits, hidden.part(0, len(tokens))


def keep_logits_on_device(context: Context, tokens: list[int]) -> Iterator[str]:
    rows, expected_hidden = verify_afresh(context, tokens)
    expected_rows = np.array([*rows])

    def agrees() -> bool:
        rows, hidden = verify_afresh(context, tokens)
        return _close(hidden.to_array(), expected_hidden.to_array()) and all(
            _close(rows[i], expected) and (not rows.tokens or _holds_the_best(rows, i))
            for i, expected in enumerate(expected_rows)
        )

    context.logits_stay_on_device = True
    if reason := disagreement(context, agrees):
        context.logits_stay_on_device = False
        yield f"The device cannot pick the model's best logits, so all are read from it. {reason}"


def _holds_the_best(rows: Logits, index: int) -> bool:
    (values, names, count), whole = rows.pointers(index), rows[index]
    tokens, logits = list(names[0:count]), list(values[0:count])
    if len(set(tokens) & set(range(len(whole)))) != count:
        return False
    best = np.sort(whole)[-count:]
    return np.array_equal(whole[tokens], logits) and np.array_equal(sorted(logits), best)


def _close(got: np.ndarray, expected: np.ndarray) -> bool:
    """Two runs of one graph can differ a little, where a GPU adds in no fixed order."""
    largest = np.abs(expected).max(initial=0, where=np.isfinite(expected))
    return bool(np.allclose(got, expected, rtol=0, atol=0.01 * largest))


def keep_undo_states_on_device(context: Context, tokens: list[int]) -> Iterator[str]:
    """Each slot saves once here, because llama.cpp aborts if it cannot allocate a copy."""
    needs, n_slots = context.model.recurrent_state_bytes(), context.n_slots
    for device in context.model.placement.devices:
        if needs[device.name] and n_slots * needs[device.name] + _SPARE_BYTES > device.memory()[0]:
            yield (
                f"{device.name} has no room for a copy of the recurrent state, so long drafts copy "
                "it to the host. Lower n_ctx to make room."
            )
            return

    def agrees() -> bool:
        context.decode([Span(slot, 0, tokens[:1], 0) for slot in range(n_slots)])
        expected = context.save(0, whole=False)
        undo, *_ = [context.save_for_undo(slot) for slot in range(n_slots)]
        context.decode([Span(0, 1, tokens[1:], 0)])
        undo()
        return np.array_equal(context.save(0, whole=False), expected)

    context.undo_states_stay_on_device = True
    if reason := disagreement(context, agrees):
        context.undo_states_stay_on_device = False
        yield f"The device cannot copy the recurrent state, so long drafts read it. {reason}"
    for slot in range(n_slots):
        context.remove(slot, 0)
