"""Reads a request's body within limits, and parses it in a thread, since that can take seconds.

The work on a request ends when its client disconnects.
"""

import asyncio
import json
import re
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, get_type_hints

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from pyllmtp.notices import ReplyWarnings

Result = TypeVar("Result")

MAX_BODY_BYTES = 64 << 20
# Parsing holds the GIL, for a time that grows with these. A million token ids must fit.
_MAX_CONTAINERS, _MAX_VALUES = 1 << 17, 5 << 18
_INLINE_BYTES = 1 << 14  # a smaller body is parsed sooner than a thread would start on it
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
# JavaScript can cut a string inside a surrogate pair, and an agent then resends that half forever.
_HALF_CHARACTER = re.compile(r"(\\\\|\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f]..", re.IGNORECASE)


class BodyRoute(APIRoute):
    """Hands the endpoint's parameter `body` to FastAPI already validated."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler, kind = super().get_route_handler(), get_type_hints(self.endpoint).get("body")
        if kind is None:
            return handler
        adapter = TypeAdapter(kind)

        async def handle(request: Request) -> Response:
            data, body = await read_body(request, adapter)
            if len(data) * (getattr(body, "n", None) or 1) > MAX_BODY_BYTES:
                raise HTTPException(
                    413, f"A body's size times its n may be {MAX_BODY_BYTES >> 20} MiB. Lower n."
                )
            headers = MutableHeaders(scope=request.scope)
            headers["content-type"] = "application/json"  # curl omits it
            work = handler(_ParsedRequest(request, data, body))
            return await while_connected(work, request.receive) or Response(status_code=499)

        return handle


async def read_body(request: Request, adapter: TypeAdapter[Result]) -> tuple[bytes, Result]:
    """Sets the request's `state.warnings`."""
    data = await _read(request)
    warnings = request.state.warnings = ReplyWarnings(request.app.state.notices)
    if len(data) < _INLINE_BYTES:
        return data, _parse(adapter, data, warnings)
    return data, await asyncio.to_thread(_parse, adapter, data, warnings)


async def while_connected(work: Coroutine[Any, Any, Result], receive: Receive) -> Result | None:
    """The body must have been read, so that the only message left is a disconnect."""
    task, gone = asyncio.create_task(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([task, gone], return_when=asyncio.FIRST_COMPLETED)
    finally:
        task.cancel()
        gone.cancel()
        await asyncio.wait([task])
    return None if task.cancelled() else task.result()


class _ParsedRequest(Request):
    def __init__(self, request: Request, data: bytes, parsed: object) -> None:
        super().__init__(request.scope, request.receive)
        self._data, self._parsed = data, parsed

    async def body(self) -> bytes:
        return self._data

    async def json(self) -> object:
        return self._parsed


async def _read(request: Request) -> bytes:
    if (coding := request.headers.get("content-encoding", "identity")).lower() != "identity":
        raise HTTPException(415, f"The body is compressed, with {coding!r:.40}. Send it plain.")
    too_large = HTTPException(413, f"A body may have {MAX_BODY_BYTES >> 20} MiB. Send less.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    try:
        async for part in request.stream():
            data += part
            if len(data) > MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise HTTPException(400, "The client left before it had sent the body.") from None
    return bytes(data) or b"{}"


def _parse(adapter: TypeAdapter[Result], data: bytes, warnings: ReplyWarnings) -> Result:
    try:
        text = data.decode(json.detect_encoding(data))
        data = _HALF_CHARACTER.sub(lambda found: found[1] or "\ufffd", text).encode()
        if _is_too_complex(data) and _is_too_complex(_STRING.sub(b"", data, 2 * _MAX_VALUES)):
            raise HTTPException(
                413,
                f"A body may have {_MAX_VALUES:,} values, of which {_MAX_CONTAINERS:,} may be "
                "lists or objects. Send less.",
            )
        value = from_json(data, allow_inf_nan=False)  # which stops at a depth of 200
    except UnicodeError as error:
        raise HTTPException(400, f"The body must be JSON in UTF-8, and is not: {error}.") from None
    except ValueError as error:
        raise HTTPException(400, f"The body must be JSON, at most 200 deep: {error}.") from None
    try:
        return adapter.validate_python(value, context=warnings)
    except ValidationError as error:
        errors = error.errors(include_url=False, include_input=False)
        raise RequestValidationError([e | {"loc": ("body", *e["loc"])} for e in errors]) from None


def _is_too_complex(data: bytes) -> bool:
    return data.count(b"[") + data.count(b"{") > _MAX_CONTAINERS or data.count(b",") > _MAX_VALUES
