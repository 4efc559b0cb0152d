"""The server's engine over time: loading, awake, or closed while nobody needs it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from time import monotonic

from starlette.exceptions import HTTPException

from pyllmtp.engine import Engine
from pyllmtp.errors import PyllmtpError
from pyllmtp.server.kept_conversations import KeptConversations

logger = logging.getLogger("pyllmtp")


class EngineHolder:
    """Only the event loop uses it."""

    def __init__(self, loading: Future[Engine], reload: Callable[[], Engine] | None) -> None:
        self._loading, self._reload = loading, reload
        self._woken: Engine | None = None
        self._n_users, self._last_use = 0, monotonic()
        self._change: asyncio.Future[None] | None = None  # falling asleep, or waking
        self._conversations = KeptConversations()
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
        self._conversations.close()

    def _sleep(self) -> None:
        self._conversations.save(self.engine)
        self.engine.close()
        logger.info("Asleep: the model is unloaded until the next request.")

    def _wake(self) -> None:
        assert self._reload
        try:
            self._woken = self._reload()
        except PyllmtpError as error:
            self.wake_failure = f"The model could not be loaded again. {error}"
            raise HTTPException(503, self.wake_failure) from None
        self.wake_failure = ""
        self._conversations.restore(self._woken)
        self.is_asleep = False
        logger.info("Awake.")
