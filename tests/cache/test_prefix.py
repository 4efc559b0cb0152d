"""What is prefilled again, on attention-only, sliding-window and hybrid models."""

import random
import threading

import pytest

from pyllmtp.decode.output import OutputQueue
from pyllmtp.decode.target import ModelTarget
from tests.chat.scripted import DEPTH, scripted
from tests.conftest import assert_same_until_a_near_tie, load, load_family, user
from tests.makers import synthetic

pytestmark = pytest.mark.usefixtures("cheap_checkpoints")

KINDS = "demo", "tiny", "gemma4", "chained", "qwen3next"
GREEDY = {"temperature": 0, "max_tokens": 12, "logprobs": 2, "adaptive": False, "ignore_eos": True}
SMALL = 8  # tokens


def words(seed, count):
    return random.Random(seed).choices(range(1000, 30_000), k=count)


def read(answer):
    return answer.stats.prompt_tokens - answer.stats.cached_tokens


def shared(a, b):
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), len(a))


@pytest.fixture(scope="module")
def hybrid():
    with load(synthetic("tiny-tags"), n_ctx=4096) as engine:
        yield engine


@pytest.mark.parametrize("kind", KINDS)
def test_a_longer_a_repeated_and_an_edited_prompt(kind):
    with load_family(kind) as engine:
        start = words(1, 150)
        first = engine.generate(start, **GREEDY)
        prompts = [start + first.token_ids + words(2, 20), start, start[:-3] + words(3, 5)]
        cached = [engine.generate(prompt, **GREEDY) for prompt in prompts]
        assert [read(answer) for answer in cached[:2]] == [21, 1]
        assert read(cached[2]) <= 5 + SMALL
        for prompt, answer in zip(prompts, cached, strict=True):
            fresh = engine.generate(prompt, cache_prompt=False, **GREEDY)
            assert fresh.stats.cached_tokens == 0
            assert_same_until_a_near_tie(answer, fresh, 0.05)
            assert answer.stats.accepted >= fresh.stats.accepted - 2


@pytest.mark.parametrize("thinking", ["kept", "dropped"])
def test_twenty_turns_read_only_what_changed(hybrid, thinking):
    # Qwen3.6's template has this switch, and is otherwise Qwen3.5's.
    old = "loop.index0 > ns.last_query_index"
    template = hybrid.chat_template.replace(old, f"preserve_thinking or {old}")
    options = {"chat_template_kwargs": {"preserve_thinking": thinking == "kept"}, "temperature": 0}
    history, before = [{"role": "system", "content": "Be brief. " * 30}], []
    with load(synthetic("tiny-tags"), n_ctx=4096, chat_template=template) as engine:
        for turn in range(20):
            history.append(user(f"Question {turn}, in some words."))
            prompt = engine.apply_template(history, **options).token_ids
            with scripted(engine, f"I think of {turn} things.\n</think>\n\nIt is {turn}, surely."):
                answer = engine.chat(history, **options)
            assert read(answer) <= len(prompt) - shared(before, prompt) + SMALL
            assert read(answer) < (25 if thinking == "kept" else 40) or not turn
            history.append(answer.message)
            before = prompt + answer.token_ids


def test_a_question_after_a_long_tool_loop_keeps_all_before_the_loop(hybrid):
    history = [{"role": "system", "content": "Rules. " * 200}, user("Do the work.")]
    opening = hybrid.apply_template(history).prompt_tokens
    for step in range(25):
        hybrid.chat(history, max_tokens=1)
        call = {"function": {"name": "step", "arguments": {"n": step}}}
        history.append({"role": "assistant", "reasoning": "Next.", "tool_calls": [call]})
        history.append({"role": "tool", "content": "done"})
    for later in [*history, user("Why?")], [history[0], user("Something else.")]:
        assert hybrid.chat(later, max_tokens=1).stats.cached_tokens >= opening - 2 * SMALL


@pytest.mark.parametrize("offset", range(DEPTH + 1))
@pytest.mark.parametrize("ending", ["end of turn", "stop string", "max_tokens"])
def test_the_next_turn_reuses_the_answer_however_it_ended(hybrid, ending, offset):
    prompt, text = words(f"{ending}{offset}", 40), " one two three four five six seven eight"
    request = {"stop string": {"stop": " and so on"}, "max_tokens": {"max_tokens": 8}}
    script = text + " and so on for ever" * (ending != "end of turn")
    with scripted(hybrid, script, first_draft=offset):
        answer = hybrid.generate(prompt, temperature=0, **request.get(ending, {}))
    assert answer.text == text and answer.stats.accepted
    following = prompt + hybrid.tokenize(text) + words(0, 5)
    cached = hybrid.generate(following, **GREEDY)
    assert read(cached) <= 6
    assert cached.token_ids == hybrid.generate(following, cache_prompt=False, **GREEDY).token_ids


def test_a_long_answer_that_comes_back_changed_at_its_end(hybrid):
    prompt = words(5, 20)
    answer = hybrid.generate(prompt, **GREEDY | {"max_tokens": 600, "logprobs": None})
    assert read(hybrid.generate(prompt + answer.token_ids[:-9] + [7], max_tokens=1)) < 150


def test_an_interrupted_prefill_is_not_lost(hybrid, monkeypatch):
    prompt = words(6, 2000)
    request, prefill = hybrid._generation.text(prompt, {}, streamed=True), ModelTarget.prefill
    in_second_batch, cancelled = threading.Event(), threading.Event()
    batch_sizes = []  # a batch ends at a checkpoint, whose position depends on measured costs

    def prefill_until_cancelled(target, sequence, max_tokens):
        if len(batch_sizes) == 1:
            in_second_batch.set()
            cancelled.wait(60)
        count, hidden = prefill(target, sequence, max_tokens)
        batch_sizes.append(count)
        return count, hidden

    monkeypatch.setattr(ModelTarget, "prefill", prefill_until_cancelled)
    with hybrid._loop.submitted([request], [OutputQueue(request.new_stats())]):
        assert in_second_batch.wait(60)
    cancelled.set()
    assert hybrid.generate(prompt, max_tokens=1).stats.cached_tokens == sum(batch_sizes[:2])


@pytest.mark.parametrize("kind", ["demo", "tiny"])
def test_conversations_that_take_turns(kind):
    with load(kind) as engine:
        system = words(0, 60)
        talks = [system + words(seed, 80) for seed in (1, 2, 3)]
        for turn in range(3):
            for talk in talks:
                answer = engine.generate(talk, **GREEDY)
                assert read(answer) == 6 or not turn
                talk += answer.token_ids + words(turn, 5)
        assert read(engine.generate(system + words(9, 40), max_tokens=1)) == 40


@pytest.mark.parametrize("budget", [0, 3])
def test_memory_stays_within_its_budget(budget):
    with load(cache_ram_mib=budget) as engine:
        for seed in range(12):
            answer = engine.generate(words(seed, 200), **GREEDY)
            assert engine._loaded.cache.bytes <= budget << 20
        assert read(engine.generate(words(11, 200) + answer.token_ids, max_tokens=1)) == 1
        assert (read(engine.generate(words(10, 200), max_tokens=1)) == 1) == bool(budget)
        assert read(engine.generate(words(0, 200), max_tokens=1)) == 200
