"""The server's engine over time: loading, awake, or closed while nobody needs it."""

import asyncio
import logging
import tempfile
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from time import monotonic
from typing import IO

from starlette.exceptions import HTTPException

from pyllmtp.engine import Engine
from pyllmtp.errors import PyllmtpError, SessionError

logger = logging.getLogger("pyllmtp")


class EngineHolder:
    """Only the event loop uses it."""

    def __init__(self, loading: Future[Engine], reload: Callable[[], Engine] | None) -> None:
        self._loading, self._reload = loading, reload
        self._woken: Engine | None = None
        self._n_users, self._last_use = 0, monotonic()
        self._change: asyncio.Future[None] | None = None  # falling asleep, or waking
        self._session: IO[bytes] | None = None  # it has no name, so it goes when the process does
        self.is_asleep = False
        self.wake_failure = ""  # until a wake succeeds

    @property
    def is_loaded(self) -> bool:
        return self._loading.done() and not self._loading.exception()

    @property
    def engine(self) -> Engine:
        """While it is asleep, only its plain attributes work."""
        if not self.is_loaded:
            raise HTTPException(503, "Loading model")
        return self._woken or self._loading.result()

    def check_health(self) -> None:
        if not self.is_asleep:
            self.engine.check_health()

    @asynccontextmanager
    async def awake(self) -> AsyncIterator[Engine]:
        self._n_users += 1
        try:
            while self.is_asleep:
                if not self._change or self._change.done():
                    self._change = asyncio.ensure_future(asyncio.to_thread(self._wake))
                await asyncio.shield(self._change)  # it goes on if this client leaves
            yield self.engine
        finally:
            self._n_users, self._last_use = self._n_users - 1, monotonic()

    async def sleep_when_idle(self, seconds: float, before: Callable[[Engine], object]) -> None:
        while True:
            await asyncio.sleep(min(1, seconds / 4))
            if not self.is_loaded:
                self._last_use = monotonic()
            elif not (self.is_asleep or self._n_users) and monotonic() - self._last_use > seconds:
                await asyncio.to_thread(before, self.engine)
                if not self._n_users:
                    self.is_asleep = True
                    self._change = asyncio.ensure_future(asyncio.to_thread(self._sleep))

    def close(self) -> None:
        if self.is_loaded:
            self.engine.close()
        if self._session:
            self._session.close()

    def _sleep(self) -> None:
        try:
            self._session = tempfile.TemporaryFile()  # noqa: SIM115 (the wake closes it)
            self.engine.save_session(self._session)
        except (PyllmtpError, OSError) as error:
            logger.warning("The conversations could not be kept for after the sleep. %s", error)
        self.engine.close()
        logger.info("Asleep: the model is unloaded until the next request.")

    def _wake(self) -> None:
        assert self._reload
        try:
            self._woken = self._reload()
        except PyllmtpError as error:
            self.wake_failure = f"The model could not be loaded again. {error}"
            raise HTTPException(503, self.wake_failure) from None
        session, self._session, self.wake_failure = self._session, None, ""
        if session:
            with session:
                try:
                    session.seek(0)
                    self._woken.load_session(session)
                except SessionError as error:
                    logger.warning("The conversations from before the sleep are lost. %s", error)
        self.is_asleep = False
        logger.info("Awake.")
