"""The events of `return_progress`: one as a prefill starts, and one for each of its batches."""

import asyncio
from collections.abc import Sequence
from functools import partial
from time import monotonic

from pyllmtp.apis.replies.base import Reply, timings
from pyllmtp.apis.requests.fields import Json
from pyllmtp.decode.engine_loop import AsyncStream
from pyllmtp.results import Stats


class PrefillProgress:
    def __init__(self, reply: Reply, with_timings: bool) -> None:
        self._reply, self._with_timings, self._started = reply, with_timings, monotonic()
        self._n_reported: dict[int, int] = {}  # by answer, while its prompt is being read
        self._events: list[Json] = []
        self.changed = asyncio.Event()

    def watch(self, streams: Sequence[AsyncStream]) -> None:
        for index, stream in enumerate(streams):
            self._n_reported[index] = -1
            stream.watch_prefill(partial(self._after_batch, index))

    def take_events(self) -> list[Json]:
        events, self._events = self._events, []
        self.changed.clear()
        return events

    def finish(self, index: int) -> list[Json]:
        """The events that are due before a chunk of this answer."""
        if index in self._n_reported:
            del self._n_reported[index]
            self._add(index, self._reply.about.stats[index])
        return self.take_events()

    def _after_batch(self, index: int, so_far: Stats) -> None:
        total, n_done = self._reply.about.stats[index].prompt_tokens, so_far.prompt_tokens
        before = self._n_reported.get(index, total)
        # The first round reads the prompt's last token, so `finish` reports the last batch.
        if before < 0 or before < n_done < total - 1:
            self._n_reported[index] = n_done
            self._add(index, so_far)
            self.changed.set()

    def _add(self, index: int, so_far: Stats) -> None:
        fields = {
            "total": self._reply.about.stats[index].prompt_tokens,
            "cache": so_far.cached_tokens,
            "processed": so_far.prompt_tokens,
            "time_ms": round(1000 * (monotonic() - self._started)),
        }
        event = self._reply.empty_event(index) | {"prompt_progress": fields}
        self._events.append(event | ({"timings": timings(so_far)} if self._with_timings else {}))
