"""Passes one request to a model's process, and its reply back as it comes."""

import asyncio
from collections.abc import Sequence
from urllib.parse import quote

from fastapi import Request, Response
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from pyllmtp.apis.replies.base import encode_event
from pyllmtp.router.client import FAILURES, ask
from pyllmtp.router.model import Model
from pyllmtp.router.pool import Pool
from pyllmtp.router.process import ModelProcess
from pyllmtp.server.bodies import while_connected
from pyllmtp.server.errors import error_body, error_response

_PASSED_ON = b"authorization", b"x-api-key"  # the router has checked the origin
_OWN = b"connection", b"date", b"server", b"transfer-encoding"


class Relay(Response):
    """A reply of 404 is passed on only from the last of the `models`."""

    def __init__(self, pool: Pool, models: Sequence[Model], request: Request, body: bytes) -> None:
        super().__init__()
        self._pool, self._models, self._request, self._body = pool, models, request, body
        self._content_type: bytes | None = None  # once the reply has begun

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await while_connected(self._answer(scope, receive, send), receive)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            for model in self._models:
                async with self._pool.using(model, scope["method"] != "GET") as process:
                    if await self._ask(model, process, send):
                        return
        except HTTPException as error:
            if self._content_type is None:
                await error_response(scope["path"], error)(scope, receive, send)
            elif b"event-stream" in self._content_type:
                event = encode_event(error_body(scope["path"], error)[1])
                await send({"type": "http.response.body", "body": f"\n\n{event}".encode()})
            # Otherwise the connection breaks, which clients do notice.

    async def _ask(self, model: Model, process: ModelProcess, send: Send) -> bool:
        scope = self._request.scope
        target = f"{quote(scope['path'])}?{self._request.query_params}"
        passed_on = [header for header in scope["headers"] if header[0] in _PASSED_ON]
        asking = ask(process.socket_file, scope["method"], target, passed_on, self._body)
        try:
            async with asking as reply:
                if reply.status == 404 and model is not self._models[-1]:
                    return False
                headers = [header for header in reply.headers if header[0] not in _OWN]
                self._content_type = dict(headers).get(b"content-type", b"")
                start = {"status": reply.status, "headers": headers}
                await send({"type": "http.response.start"} | start)
                async for part in reply.body:
                    await send({"type": "http.response.body", "body": part, "more_body": True})
        except FAILURES:
            await asyncio.wait([process.ended], timeout=1)
            raise HTTPException(
                500,
                f"{model.entry.name} failed while it answered. {process.why_it_ended()} The next "
                "request loads it again.",
            ) from None
        await send({"type": "http.response.body"})
        return True
