"""Prepares requests, submits them to the engine thread, and reads their chunks."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from time import monotonic

from pyllmtp.cancellation import in_thread, raise_if_cancelled
from pyllmtp.chat.messages import Message
from pyllmtp.chat.prompt import Tools
from pyllmtp.decode.engine_loop import AsyncStream
from pyllmtp.decode.output import OutputQueue
from pyllmtp.decode.request import Request
from pyllmtp.frontend.inputs import InputProcessor, PromptInput
from pyllmtp.load.assembly import LoadedEngine
from pyllmtp.options import ChatOptions, RequestOptions
from pyllmtp.results import Chunk, Completion
from pyllmtp.system.progress import progress_bar


class Generation:
    def __init__(self, loaded: LoadedEngine, inputs: InputProcessor) -> None:
        self._loaded, self._loop, self._inputs = loaded, loaded.loop, inputs

    def text(self, prompt: PromptInput, options: RequestOptions, streamed: bool) -> Request:
        return self.prepared(lambda: self._inputs.text(prompt, options, streamed))

    def chat(
        self, messages: Iterable[Message], tools: Tools, options: ChatOptions, streamed: bool
    ) -> Request:
        return self.prepared(lambda: self._inputs.chat(messages, tools, options, streamed))

    def prepared(self, make_request: Callable[[], Request]) -> Request:
        arrival_time = monotonic()
        raise_if_cancelled()
        self._loaded.check_health()
        with self._loop.using_model():
            return replace(make_request(), arrival_time=arrival_time)

    @contextmanager
    def submitted(self, requests: list[Request]) -> Iterator[list[Iterator[Chunk]]]:
        """The chunks of each. Leaving the block cancels those that have not ended."""
        outputs = [OutputQueue(request.new_stats()) for request in requests]
        with self._loop.submitted(requests, outputs):
            yield [*map(self._read, requests, outputs)]

    def complete(self, request: Request) -> Completion:
        with self.submitted([request]) as (chunks,):
            return Completion.of(chunks)

    async def complete_async(self, make_request: Callable[[], Request]) -> Completion:
        request = await in_thread(make_request)
        return Completion.of([chunk async for chunk in AsyncStream(self._loop, request)])

    def stream(self, request: Request) -> Generator[Chunk, None, None]:
        with self.submitted([request]) as (chunks,):
            yield from chunks

    def _read(self, request: Request, output: OutputQueue) -> Iterator[Chunk]:
        """The request's chunks, with a progress bar while its prompt is prefilled."""
        n_to_prefill, shows_bar = len(request.prompt) - 1, self._loaded.options["progress"]
        with progress_bar("Reading", n_to_prefill, shows_bar, "token") as bar:

            def show_progress() -> None:
                raise_if_cancelled()
                if (n_prefilled := output.progress.n_prefilled) < n_to_prefill:
                    bar.update(n_prefilled - bar.n)
                else:
                    bar.close()

            chunks = self._loop.read(request, output, show_progress)
            first = next(chunks)
        yield first
        yield from chunks
