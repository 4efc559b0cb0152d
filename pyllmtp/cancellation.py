"""Lets an asyncio task that is cancelled stop the work that it gave to a thread."""

import asyncio
from collections.abc import Callable
from contextvars import ContextVar
from threading import Event
from typing import TypeVar

Result = TypeVar("Result")
_cancelled: ContextVar[Event | None] = ContextVar("cancelled", default=None)


async def in_thread(work: Callable[[], Result]) -> Result:
    """If the task is cancelled, `work` ends at its next `raise_if_cancelled`."""
    token = _cancelled.set(event := Event())
    try:
        return await asyncio.to_thread(work)
    finally:
        event.set()
        _cancelled.reset(token)


def raise_if_cancelled() -> None:
    """Call this between the steps of work that can take long."""
    if (event := _cancelled.get()) and event.is_set():
        raise asyncio.CancelledError
