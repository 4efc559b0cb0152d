"""Sends one reply: keep-alives while it waits, and cancellation if the client disconnects."""

import asyncio
import json
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from pyllmtp.apis.replies.base import Answering, Reply, encode_event, timings
from pyllmtp.apis.requests.base import Body
from pyllmtp.apis.requests.fields import Json
from pyllmtp.decode.engine_loop import AsyncStream
from pyllmtp.errors import ContextOverflowError
from pyllmtp.results import Chunk, Completion
from pyllmtp.server.bodies import while_connected
from pyllmtp.server.errors import error_body, error_response
from pyllmtp.server.prefill_progress import PrefillProgress
from pyllmtp.server.request_log import log_answer
from pyllmtp.server.service import Service

# After this many keep-alive intervals, a reply that is not streamed starts sending line breaks.
_PATIENCE = 20
Chunks = AsyncGenerator[tuple[int, Chunk], None]  # each with the index of its answer


class Exchange(Response):
    def __init__(self, service: Service, body: Body, reply: Callable[[Answering], Reply]) -> None:
        super().__init__()
        self._service, self._body, self._reply = service, body, reply
        self._begun = self._spoke = False
        self._streams: list[AsyncStream] = []
        self._endings: dict[int, str] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        await while_connected(self._answer(scope, receive), receive)

    async def _answer(self, scope: Scope, receive: Receive) -> None:
        owner, warnings = scope["state"]["owner"], scope["state"]["warnings"].lines
        try:
            async with (
                self._service.run(self._body, owner, warnings) as (about, self._streams),
                aclosing(self._chunks(about)) as chunks,
            ):
                if self._body.stream:
                    await self._events(scope["path"], self._reply(about), chunks)
                else:
                    await self._whole(self._reply(about), chunks)
        except Exception as error:
            await self._refuse(scope, receive, error)
        finally:
            for index, stream in enumerate(self._streams):
                log_answer(scope["path"], stream.stats, self._endings.get(index, "unfinished"))

    async def _refuse(self, scope: Scope, receive: Receive, error: Exception) -> None:
        if self._body.stream and isinstance(error, ContextOverflowError):
            reply = self._reply(Answering(self._service.holder.engine, self._service.name, []))
            if reply.streams_overflow:
                events = [*reply.start(), reply.failure(error_body(scope["path"], error)[1])]
                return await self._write(
                    "".join(map(encode_event, events)), "text/event-stream", more=False
                )
        response = error_response(scope["path"], error)
        if not self._begun:  # otherwise the connection breaks, which clients do notice
            await response(scope, receive, self._send)
        return None

    async def _chunks(self, about: Answering) -> Chunks:
        """The chunks of all the answers, as they come."""
        waits = {asyncio.ensure_future(anext(s)): i for i, s in enumerate(self._streams)}
        try:
            while waits:
                done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
                for wait in done:
                    index, chunk = waits.pop(wait), wait.result()
                    about.slots[index] = self._streams[index].slot
                    if chunk.finish_reason:
                        self._endings[index] = chunk.finish_reason
                    else:
                        waits[asyncio.ensure_future(anext(self._streams[index]))] = index
                    yield index, chunk
        finally:
            for wait in waits:
                wait.cancel()
            await asyncio.gather(*waits, return_exceptions=True)
            for stream in self._streams:
                await stream.aclose()

    async def _events(self, path: str, reply: Reply, chunks: Chunks) -> None:
        async def say(*events: Json | None) -> None:
            await self._write("".join(map(encode_event, events)), "text/event-stream")

        async def report_progress() -> None:
            while True:
                await progress.changed.wait()
                await say(*progress.take_events())

        progress = PrefillProgress(reply, bool(self._body.timings_per_token))
        await say(*reply.start())
        tasks = [asyncio.create_task(self._keep_alive(lambda: say(reply.keep_alive()), 1))]
        if self._body.return_progress:
            progress.watch(self._streams)
            tasks.append(asyncio.create_task(report_progress()))
        try:
            async for index, chunk in chunks:
                before, events = progress.finish(index), [*reply.events(index, chunk)]
                for event in events if self._body.timings_per_token else ():
                    event["timings"] = timings(self._streams[index].stats)
                await say(*before, *events)
            ending = "".join(map(encode_event, reply.end())) + reply.last_word
        except Exception as error:
            ending = encode_event(reply.failure(error_body(path, error)[1]))
        finally:
            for task in tasks:
                task.cancel()
        await self._write(ending, "text/event-stream", more=False)

    async def _whole(self, reply: Reply, chunks: Chunks) -> None:
        def text() -> str:
            return json.dumps(reply.whole([*map(Completion.of, answers)]), ensure_ascii=False)

        answers: list[list[Chunk]] = [[] for _ in self._streams]
        pings = asyncio.create_task(self._keep_alive(lambda: self._write("\n"), _PATIENCE))
        try:
            async for index, chunk in chunks:
                answers[index].append(chunk)
        finally:
            pings.cancel()
        is_slow = any(answer[0].logprobs for answer in answers)
        await self._write(await asyncio.to_thread(text) if is_slow else text(), more=False)

    async def _keep_alive(self, ping: Callable[[], Awaitable[None]], after: int) -> None:
        await asyncio.sleep((after - 1) * self._service.settings.keep_alive)
        while True:
            self._spoke = False
            await asyncio.sleep(self._service.settings.keep_alive)
            if not self._spoke:
                await ping()

    async def _write(self, text: str, kind: str = "application/json", more: bool = True) -> None:
        body = text.encode()
        if not self._begun:
            self._begun = True
            unbuffered = {"cache-control": "no-cache", "x-accel-buffering": "no"}
            fields = {"content-type": kind} | (
                unbuffered if more else {"content-length": str(len(body))}
            )
            headers = [(name.encode(), value.encode()) for name, value in fields.items()]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        if body or not more:
            self._spoke = True
            await self._send({"type": "http.response.body", "body": body, "more_body": more})
