"""Serving until a signal comes, the model fails to load, or a device fails."""

import asyncio
import socket
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI

from pyllmtp.engine import Engine
from pyllmtp.errors import PyllmtpError
from pyllmtp.server.app import make_app
from pyllmtp.server.service import Service, Settings

_GRACE = 2  # seconds for a client to receive the error that ends its request
_UNHEALTHY = 3  # seconds for which /health shows a failed device, before the server exits
_SPARE_THREADS = 64  # besides one for each request that may wait, so that none waits for a thread
_IDLE_CONNECTION = 600  # seconds; longer than clients keep one, so that they never reuse a dead one


class HttpServer(uvicorn.Server):
    def __init__(self, app: FastAPI, settings: Settings, verbose: bool) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            log_level="info" if verbose else "warning",
            lifespan="off",
            ws="none",
            timeout_keep_alive=_IDLE_CONNECTION,
            timeout_graceful_shutdown=_GRACE,
            ssl_keyfile=settings.tls[0] if settings.tls else None,
            ssl_certfile=settings.tls[1] if settings.tls else None,
        )
        super().__init__(config)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The command installs its own handlers."""
        yield


class Server(HttpServer):
    def __init__(self, loading: Future[Engine], settings: Settings, verbose: bool = False) -> None:
        self._service = Service(loading, settings)
        self.failure: PyllmtpError | None = None  # of a device, if that ended the server
        super().__init__(make_app(self._service), settings, verbose)
        loading.add_done_callback(self._exit_on_failure)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # First, so that running requests end instead of being awaited. The default threads may all
        # be busy.
        with ThreadPoolExecutor(1) as own:
            await asyncio.wrap_future(own.submit(self._service.holder.close))
        await super().shutdown(sockets)

    async def main_loop(self) -> None:
        service, seconds = self._service, self._service.settings.sleep_after
        threads = ThreadPoolExecutor(service.settings.max_queue + _SPARE_THREADS)
        asyncio.get_running_loop().set_default_executor(threads)
        if not seconds:
            return await super().main_loop()
        timer = asyncio.create_task(service.holder.sleep_when_idle(seconds, service.model_facts))
        try:
            await super().main_loop()
        finally:
            timer.cancel()

    async def on_tick(self, counter: int) -> bool:
        """A failed GPU works again only in a new process, so exit for a supervisor to start one."""
        if self._service.holder.is_loaded and not self.failure:
            try:
                self._service.holder.check_health()
            except PyllmtpError as error:
                self.failure = error
                asyncio.get_running_loop().call_later(
                    _UNHEALTHY, setattr, self, "should_exit", True
                )
        return await super().on_tick(counter)

    def _exit_on_failure(self, loading: Future[Engine]) -> None:
        if loading.exception():
            self.should_exit = True
