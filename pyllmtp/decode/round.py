"""One round: decide, draft, verify, learn.

Plain decoding is a round with an empty draft, and a single request is a batch of one.
"""

from time import perf_counter

from pyllmtp.decode.drafter import Drafter
from pyllmtp.decode.planner import Planner, RoundRecord
from pyllmtp.decode.sequence import SequenceState
from pyllmtp.decode.target import Target


def run_round(
    planner: Planner, drafter: Drafter, target: Target, sequences: list[SequenceState]
) -> dict[SequenceState, Exception]:
    """Append at least one token to each sequence. Returns those whose sampling failed."""
    plan = planner.plan(sequences)

    started = perf_counter()
    length, drafts, proposals = drafter.draft(plan, sequences)
    drafted = perf_counter()

    # One pass takes as many tokens of each sequence, so shorter drafts are padded.
    outputs = target.verify(sequences, [(d.tokens + [0] * length)[:length] for d in drafts])
    draft_seconds, verify_seconds = drafted - started, perf_counter() - drafted
    written, failures = [], {}
    for sequence, draft, (logits, hidden) in zip(sequences, drafts, outputs, strict=True):
        try:
            new_tokens = sequence.accept(draft.tokens[:length], draft.sources, logits)
        except Exception as error:  # from its own settings or callbacks, so the others can go on
            new_tokens, failures[sequence] = [], error
        else:
            drafter.observe(sequence, new_tokens, hidden.part(0, len(new_tokens)))
        written.append(new_tokens)

    # This comes last because a rollback may decode again, which overwrites all the outputs.
    rollback_seconds = []
    for sequence in sequences:
        started = perf_counter()
        if sequence not in failures:
            target.roll_back(sequence)
            sequence.n_computed = len(sequence.tokens) - 1
        rollback_seconds.append(perf_counter() - started)
        sequence.stats.draft_seconds += draft_seconds
        sequence.stats.verify_seconds += verify_seconds
        sequence.stats.rollback_seconds += rollback_seconds[-1]

    planner.learn(RoundRecord(length, verify_seconds, proposals, written, rollback_seconds))
    return failures
