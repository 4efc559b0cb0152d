"""The engine as the routes see it, behind a queue of bounded length."""

import hashlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from starlette.exceptions import HTTPException

from pyllmtp.apis.replies.base import Answering
from pyllmtp.apis.requests.base import Body
from pyllmtp.apis.requests.job import GenerationJob, prompt_text
from pyllmtp.cancellation import in_thread
from pyllmtp.decode.engine_loop import AsyncStream
from pyllmtp.engine import Engine
from pyllmtp.errors import InvalidOptionError
from pyllmtp.notices import Notices
from pyllmtp.results import RenderedChat
from pyllmtp.server.engine_holder import EngineHolder
from pyllmtp.server.metrics import Metrics
from pyllmtp.server.response_store import ResponseStore

Result = TypeVar("Result")
PAGE_FOLDER = Path(__file__).with_name("page")


@dataclass(frozen=True)
class Settings:
    names: Sequence[str]
    defaults: Mapping[str, Any] = field(default_factory=dict)  # request options
    tags: Sequence[str] = ()
    keys: Sequence[str] = ()
    origins: Sequence[str] = ()
    max_queue: int = 64
    keep_alive: float = 1.0  # seconds
    page_folder: Path | None = PAGE_FOLDER
    shows_slots: bool = True
    slot_folder: Path | None = None
    embedding_norm: int = 2
    sleep_after: float | None = None  # idle seconds
    reload: Callable[[], Engine] | None = None  # after a sleep
    prefix: str = ""  # of every path
    tls: tuple[str, str] | None = None  # the files of the key and the certificate


class Service:
    def __init__(self, loading: Future[Engine], settings: Settings) -> None:
        self.settings, self.name = settings, settings.names[0]
        self.holder = holder = EngineHolder(loading, settings.reload)
        self.defaults, self.notices = dict(settings.defaults), Notices()
        self.metrics = Metrics(lambda: holder.engine if holder.is_loaded else None)
        self.responses, self._model_facts = ResponseStore(), dict[str, Any]()
        self._admitted, self.started = 0, int(time.time())

    def model_facts(self, engine: Engine) -> dict[str, Any]:
        """Those that need the model to be loaded. They are kept for when it is asleep."""
        if not self._model_facts:
            facts: dict[str, Any] = {"chat_template": "", "chat_template_caps": {}}
            with suppress(InvalidOptionError):  # the model's own template may be broken
                facts["chat_template"] = engine.chat_template
                facts["chat_template_caps"] = engine.chat_template_capabilities
            placement = Counter(engine.tensor_devices().values())
            self._model_facts = facts | {"tensors_by_device": dict(placement)}
        return self._model_facts

    async def call(self, function: Callable[[Engine], Result]) -> Result:
        """Run `function` in a thread, so that the event loop stays free."""
        async with self._admission() as engine:
            return await in_thread(partial(function, engine))

    async def render(self, body: Body, owner: str) -> RenderedChat:
        """An answer takes the nearest level of effort that the template has. This refuses."""

        def rendered(engine: Engine) -> RenderedChat:
            job = body.job()
            _require_level(engine, job.options.get("reasoning_effort"))
            request = self._request(engine, job, owner)
            return engine.apply_template(job.engine_messages, job.tools, **request)

        async with self.holder.awake() as engine:
            return await in_thread(partial(rendered, engine))

    @asynccontextmanager
    async def run(
        self, body: Body, owner: str, warnings: Sequence[str]
    ) -> AsyncIterator[tuple[Answering, list[AsyncStream]]]:
        """`owner` stands for the API key, and `warnings` are those about the body."""
        async with self._admission() as engine:
            about, streams = await in_thread(partial(self._start, engine, body, owner))
            about.warnings = [*warnings, *streams[0].warnings]
            try:
                yield about, streams
            finally:
                for stream in streams:
                    self.metrics.record(stream.stats)

    def _request(self, engine: Engine, job: GenerationJob, owner: str) -> dict[str, Any]:
        """Each API key has a prefix cache of its own, which `cache_salt` can divide further."""
        request = job.request(engine, self.defaults)
        if owner:
            salt = f"{owner} {request.get('cache_salt') or ''}"
            request["cache_salt"] = hashlib.sha256(salt.encode()).hexdigest()
        return request

    def _start(self, engine: Engine, body: Body, owner: str) -> tuple[Answering, list[AsyncStream]]:
        job = body.job()
        request = self._request(engine, job, owner)
        copies, texts = [request] * job.n, list[str]()
        if (seed := request.get("seed")) is not None and seed >= 0:
            copies = [request | {"seed": (seed + i) % 2**64} for i in range(job.n)]
        if job.messages is not None:
            messages = job.engine_messages
            streams = [engine.astream_chat(messages, job.tools, **copy) for copy in copies]
            if job.shows_prompts:
                texts = [engine.apply_template(messages, job.tools, **request).text] * job.n
        else:
            prompts = job.engine_prompts(engine, request)
            # One copy of each prompt comes first, so that a bad one is refused before the rest.
            by_copy = [[engine.astream(prompt, **copy) for prompt in prompts] for copy in copies]
            streams = [stream for of_prompt in zip(*by_copy, strict=True) for stream in of_prompt]
            for prompt in prompts if job.shows_prompts else ():
                texts += [prompt_text(engine, prompt)] * job.n
        stats = [stream.stats for stream in streams]
        return Answering(engine, self.name, stats, job.n, texts, request), streams

    @asynccontextmanager
    async def _admission(self) -> AsyncIterator[Engine]:
        if self._admitted >= self.holder.engine.n_parallel + self.settings.max_queue:
            self.metrics.n_refused += 1
            raise HTTPException(503, "The queue is full. Try again, or raise --max-queue.")
        self._admitted += 1
        try:
            async with self.holder.awake() as engine:
                yield engine
        finally:
            self._admitted -= 1


def _require_level(engine: Engine, effort: str | None) -> None:
    if effort in (None, "none"):
        return
    facts = engine.chat_template_capabilities
    if effort in facts["reasoning_effort_rejected"]:
        raise InvalidOptionError(
            f"The chat template has no reasoning effort {effort!r}. Choose from "
            f"{', '.join(facts['reasoning_effort_levels'])}."
        )
