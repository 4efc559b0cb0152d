"""The head's warm-up on a device. Each faster way to draft is compared with a plainer one."""

from collections.abc import Callable, Iterator, Sequence

from pyllmtp.draft.example import draft_example
from pyllmtp.draft.lm_head import DraftLMHead
from pyllmtp.draft.source import DraftSource
from pyllmtp.llama.device_checks import disagreement
from pyllmtp.llama.hidden import HiddenRows
from pyllmtp.llama.lm_head import Scoring
from pyllmtp.llama.sampler import Sampler
from pyllmtp.options import RequestOptions, resolve

_N_STEPS = 3
# Rounding can flip a near-tie, so a path passes if it agrees on any of this many examples.
_N_EXAMPLES = 3


def check_head(
    head: DraftSource, lm_head: DraftLMHead, tokens: Sequence[int], hidden: HiddenRows
) -> Iterator[str]:
    """Leaves `lm_head` set to the paths that work, and yields a warning for each that does not."""
    n_steps = min(_N_STEPS, head.max_tokens)

    def draft(example: int, temperature: float) -> list[int]:
        options = resolve(RequestOptions, {"temperature": temperature, "seed": example})
        with Sampler(lm_head.context.model, options, ()) as sampler:
            drafts = draft_example(head, sampler, [*tokens, tokens[example]], hidden, n_steps)
        return drafts[0].tokens

    def problem(paths_agree: Callable[[int], bool]) -> str | None:
        return disagreement(lm_head.context, lambda: any(map(paths_agree, range(_N_EXAMPLES))))

    def top_k_agrees(example: int) -> bool:
        lm_head.untrimmed_scoring = Scoring.ALL_ON_HOST
        expected = draft(example, temperature=1)
        lm_head.untrimmed_scoring = Scoring.ALL
        return draft(example, temperature=1) == expected

    def trimming_agrees(example: int) -> bool:
        assert vocabulary
        lm_head.vocabulary = None
        vocabulary.learn(expected := draft(example, temperature=0))
        lm_head.vocabulary = vocabulary
        return draft(example, temperature=0) == expected

    def queueing_agrees(example: int) -> bool:
        lm_head.may_queue = False
        expected = draft(example, temperature=1)
        lm_head.may_queue = True
        return draft(example, temperature=1) == expected

    lm_head.is_warming_up = True
    vocabulary, lm_head.vocabulary = lm_head.vocabulary, None
    if reason := problem(top_k_agrees):
        lm_head.untrimmed_scoring = Scoring.ALL_ON_HOST
        yield f"The device cannot pick the head's best logits, so all are read from it. {reason}"
    if vocabulary and (reason := problem(trimming_agrees)):
        lm_head.vocabulary = None
        yield f"The device cannot trim the head's vocabulary, so every token is scored. {reason}"
    if lm_head.vocabulary and lm_head.can_queue and (reason := problem(queueing_agrees)):
        lm_head.may_queue = False
        yield f"The device cannot queue the head's steps, so each is waited for. {reason}"
    if vocabulary:
        vocabulary.forget()
    lm_head.is_warming_up = False
