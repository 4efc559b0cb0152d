"""Who waits and who gives way, with stand-ins for the processes."""

import asyncio
import functools
from contextlib import AsyncExitStack

import pytest
from starlette.exceptions import HTTPException

from pyllmtp.router.entry import ModelEntry
from pyllmtp.router.pool import Pool
from pyllmtp.server.service import Settings


class Process:
    mapped_bytes = 0

    @classmethod
    async def start(cls, *_):
        (process := cls()).ended = asyncio.Future()
        return process

    async def facts_once_loaded(self, _):
        await asyncio.sleep(0)
        return {}

    async def stop(self, _):
        await asyncio.sleep(0)
        self.ended.set_result(0)


class Models(Pool):
    def __init__(self, max_loaded, **settings):
        super().__init__(Settings([], **settings), max_loaded, None)
        self.update(ModelEntry(name, "preset", []) for name in "abc")
        self.served = []

    @property
    def loaded(self):
        return "".join(name for name, model in self.models.items() if model.status == "loaded")

    async def begin(self, name):
        answer = AsyncExitStack()
        await answer.enter_async_context(self.using(self.find(name), True))
        return answer

    async def ask(self, name):
        async with await self.begin(name):
            self.served.append(name)
            await asyncio.sleep(0)

    async def send(self, names):
        tasks = [asyncio.create_task(self.ask(name)) for name in names]
        await settle()
        return tasks


async def settle():
    for _ in range(100):
        await asyncio.sleep(0)


@pytest.fixture(autouse=True)
def room(monkeypatch):
    """The answers of the next plans. After them, all fits."""

    async def has_room(*_):
        return answers.pop(0) if answers else True

    answers = []
    monkeypatch.setattr("pyllmtp.router.model.ModelProcess", Process)
    monkeypatch.setattr("pyllmtp.router.pool.has_room", has_room)
    return answers


def in_a_loop(test):
    return functools.wraps(test)(lambda **given: asyncio.run(asyncio.wait_for(test(**given), 20)))


@in_a_loop
async def test_the_least_recently_used_gives_way():
    pool = Models(2)
    for name in "abac":
        await pool.ask(name)
    assert pool.loaded == "ac"


@in_a_loop
async def test_models_give_way_until_the_plan_has_room(room):
    pool = Models(0)
    for name in "ab":
        await pool.ask(name)
    room += False, True
    await pool.ask("c")
    assert pool.loaded == "bc"
    room += False, False
    await pool.ask("a")
    assert pool.loaded == "a"


@in_a_loop
async def test_an_answering_model_stays_and_the_queue_keeps_its_order():
    pool = Models(1)
    async with await pool.begin("a"):
        waiting = await pool.send("bcb") + await pool.send("a")
        assert (pool.loaded, pool.served) == ("a", [])
    await asyncio.gather(*waiting)
    assert pool.served == [*"bbca"]


@in_a_loop
async def test_many_requests_for_one_model_evict_one_that_is_idle():
    pool = Models(2)
    async with await pool.begin("a"):
        await pool.ask("b")
        await asyncio.gather(*await pool.send("ccc"))
    await settle()
    assert pool.loaded == "ac"


@in_a_loop
async def test_a_client_that_leaves_the_queue_evicts_nothing():
    pool = Models(1)
    async with await pool.begin("a"):
        (leaving,), (held,) = await pool.send("b"), await pool.send("a")
        leaving.cancel()
        await held
    await settle()
    assert (pool.loaded, pool.models["b"].status) == ("a", "unloaded")


@in_a_loop
async def test_an_unload_waits_for_the_answer_and_a_later_request_loads_again():
    pool = Models(2)
    async with await pool.begin("a"):
        first = pool.models["a"].process
        unloading = asyncio.create_task(pool.unload(pool.find("a")))
        await settle()
        later = await pool.send("a")
        assert not (unloading.done() or first.ended.done() or pool.served)
    await asyncio.gather(unloading, *later)
    assert first.ended.done() and pool.loaded == "a"


@in_a_loop
async def test_a_full_queue_refuses():
    pool = Models(1, max_queue=1)
    async with await pool.begin("a"):
        waiting = await pool.send("bb")
        with pytest.raises(HTTPException, match="queue is full"):
            await pool.ask("c")
    await asyncio.gather(*waiting)


@in_a_loop
async def test_only_a_changed_model_is_unloaded_by_a_reload():
    pool = Models(0)
    for name in "abc":
        await pool.ask(name)
    processes = [model.process for model in pool.models.values()]
    pool.update([ModelEntry("a", "preset", []), ModelEntry("b", "preset", ["-c=512"])])
    await settle()
    assert (pool.loaded, [p.ended.done() for p in processes]) == ("a", [False, True, True])
