"""Several requests at once: each gets what it would get alone."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest

from pyllmtp import Completion, DecodeError, InvalidOptionError, PyllmtpError
from pyllmtp.decode import scheduler
from pyllmtp.decode.output import OutputQueue
from pyllmtp.llama import kernel_sets
from pyllmtp.llama.context import Context
from tests.cache.test_prefix import words
from tests.conftest import FAMILIES, load, load_family, user

pytestmark = pytest.mark.usefixtures("cheap_checkpoints")

PROMPTS = [words(seed, 10 + 17 * seed) for seed in range(6)]
SAMPLED = {"temperature": 0.8, "seed": 1, "max_tokens": 24, "ignore_eos": True}


def tokens(answer):
    """The tokens that must not depend on the batch.

    With our kernels that is all of them. ggml's round differently for each batch size, so a
    near-tie can change the rest. The first few still show whose text this is.
    """
    assert len(answer.token_ids) == SAMPLED["max_tokens"]
    return answer.token_ids if kernel_sets() else answer.token_ids[:3]


@pytest.fixture(scope="module")
def four():
    with load(n_parallel=4, n_ctx=4 * 2048) as engine:
        yield engine


@pytest.fixture(scope="module")
def alone(tiny):
    return [tokens(tiny.generate(prompt, n_max=0, **SAMPLED)) for prompt in PROMPTS]


@pytest.mark.parametrize("kind", ["tiny", "tiny-moe", "demo", *FAMILIES])
def test_a_batch_gives_each_prompt_its_own_text(kind):
    with load_family(kind) as engine:
        expected = [tokens(engine.generate(prompt, n_max=0, **SAMPLED)) for prompt in PROMPTS]
    with load_family(kind, n_parallel=4, n_threads=2) as engine:
        for adaptive in False, True:
            answers = engine.generate_batch(
                PROMPTS, adaptive=adaptive, cache_prompt=False, **SAMPLED
            )
            assert [tokens(answer) for answer in answers] == expected
            assert adaptive or all(answer.stats.accepted or kind == "demo" for answer in answers)


def test_four_requests_share_their_passes_and_draft_as_well_as_alone(four, tiny, monkeypatch):
    request, sizes = SAMPLED | {"adaptive": False, "cache_prompt": False}, []
    single = [tiny.generate(prompt, **request).stats for prompt in PROMPTS[:4]]

    def counted(context, spans, verify=Context.verify):
        sizes.append(len(spans))
        return verify(context, spans)

    monkeypatch.setattr(Context, "verify", counted)
    together = [answer.stats for answer in four.generate_batch(PROMPTS[:4], **request)]
    assert sizes.count(4) >= 5
    assert sum(s.rounds for s in together) <= 1.25 * sum(s.rounds for s in single)


def test_threads_join_and_leave_with_any_depths(four, alone):
    def run(i):
        time.sleep(0.01 * (i % 5))
        request = SAMPLED | {"n_max": i % 3 * 4, "adaptive": i % 2 == 0}
        return tokens(Completion.of(four.stream(PROMPTS[i % 6], **request)))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(run, range(18))) == alone * 3


def test_an_error_or_a_cancellation_touches_nobody_else(four, alone):
    streams = [four.stream(prompt, **SAMPLED) for prompt in PROMPTS[:2]]
    begun = [next(stream) for stream in streams]
    streams[1].close()
    ban = dict.fromkeys(four.tokenize("b"), -float("inf"))
    with pytest.raises(DecodeError, match="bans every token"):
        four.generate(PROMPTS[2], grammar='root ::= "b"', logit_bias=ban)
    assert tokens(Completion.of([begun[0], *streams[0]])) == alone[0]
    again = four.generate(PROMPTS[2], **SAMPLED)
    assert (tokens(again), again.stats.cached_tokens) == (alone[2], len(PROMPTS[2]) - 1)


def test_a_long_prompt_does_not_stall_the_others(four, monkeypatch):
    monkeypatch.setattr(scheduler, "_MAX_PREFILL_SECONDS", 0)  # as if every batch were slow
    long = four._generation.text(words(9, 2000), {"max_tokens": 1}, streamed=True)
    short = four._generation.text(PROMPTS[0], SAMPLED, streamed=False)
    prefilled_when_short_ended = SimpleQueue()
    long_output, short_output = OutputQueue(long.new_stats()), OutputQueue(short.new_stats())
    short_output.on_put = lambda: prefilled_when_short_ended.put(long_output.progress.n_prefilled)
    with four._loop.submitted([short, long], [short_output, long_output]):
        assert short_output.take(60).finish_reason == "length"
        assert 0 < prefilled_when_short_ended.get(timeout=60) < 1000


def test_asyncio_with_cancellation(four, alone):
    async def streamed(prompt):
        return Completion.of([chunk async for chunk in four.astream(prompt, **SAMPLED)])

    async def main():
        endless = asyncio.create_task(four.achat([user("Hi")], ignore_eos=True))
        whole = [four.agenerate(prompt, **SAMPLED) for prompt in PROMPTS[:3]]
        answers = await asyncio.gather(*whole, *map(streamed, PROMPTS[3:]))
        assert [tokens(answer) for answer in answers] == alone
        assert four.load == (1, 0)
        endless.cancel()
        await asyncio.wait([endless])
        assert four.load == (0, 0)
        with pytest.raises(InvalidOptionError):
            await four.agenerate("")

    asyncio.run(main())


def test_closing_ends_an_async_request():
    async def main():
        stream = engine.astream("Hi", ignore_eos=True)
        await anext(stream)
        engine.close()
        with pytest.raises(PyllmtpError, match="closed"):
            [chunk async for chunk in stream]

    engine = load()
    asyncio.run(main())


def test_bad_batches(four):
    assert four.generate_batch([]) == []
    for prompts in "one prompt", ["fine", ""]:
        with pytest.raises(InvalidOptionError):
            four.generate_batch(prompts)
    assert (four.n_ctx, four.load) == (2048, (0, 0))


def test_slots_that_share_the_context_wait_for_room():
    prompts = [list(range(start, start + 1500)) for start in range(1000, 9000, 2000)]
    with load(n_ctx=2048) as engine:
        expected = [engine.generate(p, **SAMPLED).token_ids[:3] for p in prompts]
    with load(n_ctx=2048, n_parallel=4, kv_unified=True) as engine:
        assert [out.token_ids[:3] for out in engine.generate_batch(prompts, **SAMPLED)] == expected
        # These fit at first, and then grow out of the cache.
        grown = engine.generate_batch([p[:400] for p in prompts], **SAMPLED | {"max_tokens": 300})
        assert [len(out.token_ids) for out in grown] == [300] * 4


def test_a_small_batch_lowers_the_depth():
    with load(n_ctx=4096, n_parallel=16, n_batch=32, n_max=4, adaptive=False) as engine:
        answers = engine.generate_batch(PROMPTS * 3, **SAMPLED)
    assert all(len(out.token_ids) == 24 for out in answers) and answers[0].stats.accepted
