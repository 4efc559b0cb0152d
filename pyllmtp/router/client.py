"""One HTTP request to a model's process.

It uses h11 directly, since each streamed chunk takes time from the model's threads, and httpx takes
nearly twice as much.
"""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from contextlib import closing
from pathlib import Path

import h11

Headers = Iterable[tuple[bytes, bytes]]
Reply = AsyncGenerator[h11.Response | bytes, None]
FAILURES = OSError, h11.RemoteProtocolError  # of a process that is not there, or ends too soon


async def ask(socket_file: Path, method: str, target: str, headers: Headers, body: bytes) -> Reply:
    """Yields the reply's status and headers, and then each part of its body."""
    own = (b"host", b"localhost"), (b"content-length", b"%d" % len(body))
    request = h11.Request(method=method, target=target, headers=[*own, *headers])
    connection = h11.Connection(h11.CLIENT)
    reader, writer = await asyncio.open_unix_connection(socket_file)
    with closing(writer):
        for event in request, h11.Data(body), h11.EndOfMessage():
            writer.write(connection.send(event) or b"")
        while not isinstance(received := connection.next_event(), h11.EndOfMessage):
            if isinstance(received, h11.Data):
                yield bytes(received.data)
            elif isinstance(received, h11.Response):
                yield received
            else:
                connection.receive_data(await reader.read(1 << 16))
