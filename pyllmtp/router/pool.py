"""Which models are loaded, and which gives way to the next.

Loads run one at a time, in the order of their first request, so that each plan sees the memory
that is really free. Only the event loop uses any of this.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from time import monotonic

from starlette.exceptions import HTTPException

from pyllmtp.router.entry import ModelEntry
from pyllmtp.router.model import Model, Ticket
from pyllmtp.router.process import ModelProcess, has_room
from pyllmtp.server.service import Settings
from pyllmtp.system.memory import host_memory

logger = logging.getLogger("pyllmtp")
_SHUTTING_DOWN = "The server is shutting down."


class Pool:
    def __init__(self, settings: Settings, max_loaded: int, socket_folder: Path) -> None:
        """`max_loaded` is 0 for no limit."""
        self._settings, self.max_loaded, self._socket_folder = settings, max_loaded, socket_folder
        self.models: dict[str, Model] = {}
        self._retiring: dict[Model, asyncio.Task[None]] = {}  # no longer listed, but still running
        self._turn, self._changed, self._is_closed = asyncio.Lock(), asyncio.Event(), False

    def update(self, entries: Iterable[ModelEntry]) -> None:
        """A model that is gone, or whose settings have changed, is unloaded."""
        before, self.models = self.models, {}
        for entry in entries:
            old = before.get(entry.name)
            is_same = old and old.entry == replace(entry, is_listed=old.entry.is_listed)
            model = before.pop(entry.name) if is_same else Model(entry, self._changed.set)
            self.models[entry.name], model.entry = model, entry
        self._retiring |= {m: asyncio.create_task(self._retire(m)) for m in before.values()}

    def find(self, name: object) -> Model:
        listed = ", ".join(m.entry.name for m in self.models.values() if m.entry.is_listed)
        choices = f"This server has: {listed or 'none'}."
        if not (name and isinstance(name, str)):
            raise HTTPException(400, f"Name a model, in the body or as ?model=. {choices}")
        by_alias = (model for model in self.models.values() if name in model.entry.aliases)
        if not (model := self.models.get(name) or next(by_alias, None)):
            raise HTTPException(404, f"There is no model {name!r:.80}. {choices}")
        return model

    @asynccontextmanager
    async def using(self, model: Model, counts_as_use: bool) -> AsyncIterator[ModelProcess]:
        """Loads the model if need be. It is not unloaded before the block ends."""
        is_open = model.is_ready and not model.n_drains
        n_waiting = sum(len(each.waiting) for each in self.models.values())
        if not is_open and n_waiting > self._settings.max_queue:
            raise HTTPException(503, "The queue is full. Try again, or raise --max-queue.")
        model.waiting.add(ticket := Ticket())
        try:
            if is_open:
                model.admit_waiting()
            else:
                self.load(model, is_pinned=False)
            yield await ticket
        finally:
            model.waiting.discard(ticket)
            model.answering.discard(ticket)
            model.last_use = monotonic() if counts_as_use else model.last_use
            if not (model.waiting or model.is_pinned or model.is_starting):
                model.cancel_load()
            self._changed.set()

    def load(self, model: Model, is_pinned: bool = True) -> None:
        if self._is_closed:
            raise HTTPException(503, _SHUTTING_DOWN)
        model.is_pinned |= is_pinned
        model.loading = model.loading or asyncio.create_task(self._load(model))

    async def unload(self, model: Model) -> None:
        """Waits for the answers that are running. Requests that wait for a load are refused."""
        model.refuse_waiting(503, f"{model.entry.name} was unloaded. Send the request again.")
        model.cancel_load()
        with model.draining():
            await self._until(lambda: not model.answering)
            model.is_asleep = False
            await model.stop()

    def put_idle_to_sleep(self) -> None:
        for model in self.models.values():
            limit, is_idle = model.entry.sleep_after, model.is_ready and not model.answering
            if limit and is_idle and monotonic() - model.last_use > limit:
                model.is_asleep = True
                model.begin_stop()

    async def close(self) -> None:
        self._is_closed = True
        for model in self.models.values():
            model.refuse_waiting(503, _SHUTTING_DOWN)
            model.cancel_load()
        await asyncio.gather(*(model.stop(keeps_conversations=False) for model in self._running()))
        for model in self.models.values():
            model.forget_conversations()

    def _running(self) -> list[Model]:
        """The least recently used first."""
        models = (model for model in [*self.models.values(), *self._retiring] if model.process)
        return sorted(models, key=lambda model: model.last_use)

    async def _load(self, model: Model) -> None:
        async with self._turn:
            try:
                await self._until(lambda: not model.n_drains)
                if not model.is_ready:
                    while not await self._has_room(model):
                        await self._evict_one()
                    await model.start(self._socket_folder, self._settings.keys)
                model.admit_waiting()
            except Exception as error:
                logger.error("%s", reason := f"{model.entry.name} could not be loaded. {error}")
                model.refuse_waiting(500, reason)
                model.begin_stop()
            model.loading, model.is_pinned = None, False

    async def _has_room(self, model: Model) -> bool:
        await self._until(lambda: not any(each.stopping for each in self._running()))
        if not (others := self._running()):
            return True
        if 0 < self.max_loaded <= len(others):
            return False
        mapped = sum(other.process.mapped_bytes for other in others if other.process)
        return await has_room(model.entry, host_memory()[0] - mapped)

    async def _evict_one(self) -> None:
        """If all are answering, the one that was used least recently takes no new request."""
        if not (candidates := self._running()):
            return
        with candidates[0].draining():
            await self._until(lambda: not all(model.answering for model in candidates))
            await next(model for model in candidates if not model.answering).stop()

    async def _retire(self, model: Model) -> None:
        await self.unload(model)
        model.forget_conversations()
        del self._retiring[model]

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()
