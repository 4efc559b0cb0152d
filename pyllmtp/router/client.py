"""One HTTP request to a model's process.

It uses h11 directly, since each streamed chunk takes time from the model's threads, and httpx takes
nearly twice as much.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import NamedTuple

import h11

Headers = Iterable[tuple[bytes, bytes]]
FAILURES = OSError, h11.RemoteProtocolError  # of a process that is not there, or ends too soon


class Reply(NamedTuple):
    status: int
    headers: Headers
    body: AsyncIterator[bytes]  # each part as it arrives


@asynccontextmanager
async def ask(
    socket_file: Path, method: str, target: str, headers: Headers, body: bytes
) -> AsyncIterator[Reply]:
    """Leaving the block closes the connection."""
    own = (b"host", b"localhost"), (b"content-length", b"%d" % len(body))
    request = h11.Request(method=method, target=target, headers=[*own, *headers])
    connection = h11.Connection(h11.CLIENT)
    reader, writer = await asyncio.open_unix_connection(socket_file)

    async def next_event() -> object:
        while (event := connection.next_event()) is h11.NEED_DATA:
            connection.receive_data(await reader.read(1 << 16))
        return event

    async def parts() -> AsyncIterator[bytes]:
        while isinstance(event := await next_event(), h11.Data):
            yield bytes(event.data)

    with closing(writer):
        for sent in request, h11.Data(body), h11.EndOfMessage():
            writer.write(connection.send(sent) or b"")
        response = await next_event()
        assert isinstance(response, h11.Response)  # we send no Expect, so no 1xx comes first
        yield Reply(response.status_code, response.headers, parts())
