"""The public class. It loads a model, and passes requests to the engine thread."""

import os
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from time import monotonic
from typing import IO, Any, Never, Self, Unpack, cast

from tqdm import tqdm

from pyllmtp.cache.files import read_session, session_path, write_session
from pyllmtp.cancellation import in_thread, raise_if_cancelled
from pyllmtp.chat.infill import ExtraFiles
from pyllmtp.chat.messages import Message
from pyllmtp.chat.prompt import Tools
from pyllmtp.chat.template import template_source
from pyllmtp.decode.engine_loop import AsyncStream
from pyllmtp.decode.output import OutputQueue
from pyllmtp.decode.request import Request
from pyllmtp.errors import InvalidOptionError, PlacementWarning, UnsupportedError
from pyllmtp.frontend.embeddings import Embeddings, Scales, Texts
from pyllmtp.frontend.inputs import InputProcessor, PromptInput
from pyllmtp.llama import Floats, flush_log
from pyllmtp.load.assembly import create_cache, session_origin, start_loop
from pyllmtp.load.attempts import load_what_works
from pyllmtp.load.engine_files import EngineFiles, find_with_options
from pyllmtp.load.head_status import log_head_status, log_unused_sources
from pyllmtp.load.kernel_coverage import log_low_coverage
from pyllmtp.load.plan import LoadPlan, check_fit
from pyllmtp.load.resources import Resources, load_resources
from pyllmtp.options import ChatOptions, EngineOptions, RequestOptions, resolve
from pyllmtp.results import Chunk, Completion, RenderedChat, Slot

Messages = Iterable[Message]
SessionFile = str | os.PathLike[str] | IO[bytes]


class Engine:
    """A loaded model. Threads and tasks may share one; `n_parallel` requests run at a time."""

    def __init__(self, model: str | os.PathLike[str], **options: Unpack[EngineOptions]) -> None:
        """`model` is a GGUF file's path, `demo`, `owner/repo[:quant]` or `owner/repo/file.gguf`.

        Its MTP head and its projector are looked for in the same folder or repository.
        """
        found, options = find_with_options(model, options)
        self._options, template = options, template_source(options["chat_template"])
        files, plan, resources = load_what_works(found, options, self._load_resources)
        log_head_status(files.model, files.head, files.head_problem, files.drafter)
        log_unused_sources(options)
        log_low_coverage(files.model, resources.model)
        self._resources = resources
        self._file, self._model = files.model, resources.model
        self.n_ctx: int = resources.slot_size
        self.n_parallel: int = options["n_parallel"]
        self.has_head: bool = files.head is not None
        self.media_kinds = frozenset(resources.vision.kinds if resources.vision else ())
        self.has_vision: bool = "image" in self.media_kinds
        self.n_vocab: int = resources.model.n_vocab
        self.pooling: str | None = resources.embedder.pooling if resources.embedder else None
        self.lora = [(adapter.path, scale) for adapter, scale in files.adapters]
        self.path: Path = files.model.path
        self.head_path: Path | None = files.head.path if files.head else None
        self.drafter_path: Path | None = files.drafter.path if files.drafter else None
        self.mmproj_path: Path | None = files.projector.path if files.projector else None
        self.placement_warnings = [*self._plan_warnings, *resources.warnings]
        with ExitStack() as on_failure:
            on_failure.callback(resources.close)
            for warning in resources.warnings:
                warnings.warn(warning, PlacementWarning, stacklevel=2)
            self._inputs = InputProcessor(resources, options, files, template)
            if template:
                _ = self._inputs.prompt_builder  # a bad one fails now, not at the first request
            self._origin = session_origin(files, resources, options)
            self._cache = create_cache(self._origin, resources, options, plan)
            self._loop = start_loop(self._file, resources, self._cache, options)
            on_failure.pop_all()

    def generate(self, prompt: PromptInput, **request: Unpack[RequestOptions]) -> Completion:
        """Continue a string or a list of token ids."""
        return self.generate_batch([prompt], **request)[0]

    def generate_batch(
        self, prompts: Iterable[PromptInput], **request: Unpack[RequestOptions]
    ) -> list[Completion]:
        """Continue each prompt, `n_parallel` at a time."""
        if isinstance(prompts, str | bytes) or not isinstance(prompts, Iterable):
            raise InvalidOptionError("generate_batch takes a list of prompts. For one, generate().")
        return self._complete([self._text(prompt, request, False) for prompt in prompts])

    def stream(
        self, prompt: PromptInput, **request: Unpack[RequestOptions]
    ) -> Generator[Chunk, None, None]:
        """As `generate`, a chunk at a time. Bad input raises here, before the first chunk."""
        return self._stream(self._text(prompt, request, True))

    def chat(
        self, messages: Messages, tools: Tools = None, **request: Unpack[ChatOptions]
    ) -> Completion:
        """Answer messages in OpenAI's form. A last message of the assistant's is continued."""
        return self._complete([self._chat(messages, tools, request, False)])[0]

    def stream_chat(
        self, messages: Messages, tools: Tools = None, **request: Unpack[ChatOptions]
    ) -> Generator[Chunk, None, None]:
        return self._stream(self._chat(messages, tools, request, True))

    def infill(
        self, prefix: str, suffix: str, *, extra: ExtraFiles = (), **request: Unpack[RequestOptions]
    ) -> Completion:
        """Write the text between `prefix` and `suffix`. `extra` is other files, as context."""
        prompt = self.infill_prompt(prefix, suffix, extra=extra, **request)
        return self.generate(prompt, **request)

    def infill_prompt(
        self,
        prefix: str | list[str],
        suffix: str,
        *,
        extra: ExtraFiles = (),
        **request: Unpack[RequestOptions],
    ) -> list[int]:
        """The prompt that `infill` would continue, for `stream` and the asyncio calls.

        If `prefix` is a list, its pieces are tokenized one by one.
        """
        room = resolve(RequestOptions, request)["max_tokens"] or self.n_ctx
        with self._loop.using_model():
            return self._inputs.infill_prompt(prefix, suffix, extra, room)

    def embed(self, texts: Texts, *, normalize: int = 2, lora_scales: Scales = None) -> Floats:
        """A row for each text or list of token ids. `normalize` is a p-norm, or -1 for none."""
        return self._embeddings().pooled(texts, normalize, lora_scales)

    def embed_tokens(self, texts: Texts, *, lora_scales: Scales = None) -> list[Floats]:
        """With `pooling="none"`: for each text, a row for each token."""
        return self._embeddings().rows(texts, lora_scales)

    def embedding_prompt(self, text: PromptInput) -> list[int]:
        """The tokens that `embed` would read. It raises if they are too many."""
        with self._loop.using_model():
            return self._embeddings().prompt(text)

    def rerank(self, query: str, documents: Iterable[str], *, lora_scales: Scales = None) -> Floats:
        """A score for each document, in their order. A higher one is more relevant."""
        if isinstance(documents, str) or not isinstance(documents, Iterable):
            raise InvalidOptionError("rerank takes a list of documents.")
        prompts = [self.rerank_prompt(query, document) for document in documents]
        return self.embed(prompts, normalize=-1, lora_scales=lora_scales)[:, 0]

    def rerank_prompt(self, query: str, document: str) -> list[int]:
        return self._embeddings().rerank_prompt(query, document)

    async def agenerate(self, prompt: PromptInput, **request: Unpack[RequestOptions]) -> Completion:
        """`generate` for asyncio. Cancelling the task stops the work."""
        return await self._complete_async(lambda: self._text(prompt, request, False))

    async def achat(
        self, messages: Messages, tools: Tools = None, **request: Unpack[ChatOptions]
    ) -> Completion:
        return await self._complete_async(lambda: self._chat(messages, tools, request, False))

    def astream(self, prompt: PromptInput, **request: Unpack[RequestOptions]) -> AsyncStream:
        """`stream` for `async for`. The call itself tokenizes, in the caller's thread."""
        return AsyncStream(self._loop, self._text(prompt, request, True))

    def astream_chat(
        self, messages: Messages, tools: Tools = None, **request: Unpack[ChatOptions]
    ) -> AsyncStream:
        return AsyncStream(self._loop, self._chat(messages, tools, request, True))

    def tokenize(
        self, text: str, *, add_special: bool = True, parse_special: bool = True
    ) -> list[int]:
        """The ids of `text`, by default as a prompt gets them: with BOS, if the model uses one."""
        if not isinstance(text, str):
            raise InvalidOptionError(f"The text must be a str, not {type(text).__name__}.")
        with self._loop.using_model():
            return self._model.tokenize(text, add_special, parse_special)

    def detokenize(self, tokens: Iterable[int], *, special: bool = True) -> str:
        with self._loop.using_model():
            return self._model.detokenize(self._inputs.token_ids(tokens), special)

    def token_bytes(self, tokens: Iterable[int], *, special: bool = True) -> list[bytes]:
        """Each token's bytes, which may be part of a character."""
        with self._loop.using_model():
            return [self._model.piece(token, special) for token in self._inputs.token_ids(tokens)]

    def apply_template(
        self, messages: Messages, tools: Tools = None, **request: Unpack[ChatOptions]
    ) -> RenderedChat:
        """The prompt that `chat` would read, whether or not it fits."""
        with self._loop.using_model():
            prompt = self._inputs.prompt_builder.prompt(
                messages, tools, resolve(ChatOptions, request)
            )
        return RenderedChat(prompt.text, prompt.tokens, prompt.cells, prompt.warnings)

    @property
    def chat_template(self) -> str:
        with self._loop.using_model():
            return self._inputs.prompt_builder.template.native.source

    @property
    def chat_template_capabilities(self) -> dict[str, Any]:
        with self._loop.using_model():
            return self._inputs.prompt_builder.template.native.capabilities

    @property
    def metadata(self) -> dict[str, Any]:
        """The model file's keys and values, except for its arrays."""
        values = self._file.values | dict(self._options["override_kv"] or {})
        return {key: value for key, value in values.items() if not isinstance(value, range)}

    @property
    def request_defaults(self) -> dict[str, Any]:
        """Each request option's default, which for sampling may come from the model file."""
        return dict(resolve(RequestOptions, self._file.sampling_defaults))

    @property
    def load(self) -> tuple[int, int]:
        """How many requests are running, and how many wait for a slot."""
        return self._loop.load

    @property
    def pass_counts(self) -> tuple[int, int]:
        """How many passes the model has run, and the sum of their numbers of requests."""
        return self._loop.pass_counts

    @property
    def n_decodes(self) -> int:
        """How many batches the model and its drafters have decoded, prefill included."""
        drafting = [c for source in self._resources.draft_sources for c in source.contexts()]
        return sum(context.n_decodes for context in [self._resources.context, *drafting])

    def check_health(self) -> None:
        """Raise if the engine can serve no more requests: it is closed, or a device failed."""
        with self._loop.using_model():
            self._model.placement.raise_known_failure()

    def slots(self) -> list[Slot]:
        return self._loop.slots()

    def erase_slot(self, slot: int) -> int:
        """Forget the conversation in a slot, in `cache_dir` too. Returns its number of tokens."""
        self._inputs.checked_slot(slot)
        return self._loop.call_between_requests(partial(self._cache.erase, slot))

    def save_session(self, path: SessionFile, *, slot: int | None = None) -> None:
        """Write the conversations of the prefix cache, or that of one slot, to a file."""
        with self._loop.using_model():
            export = partial(self._cache.export, self._inputs.checked_slot(slot))
        write_session(_session_file(path), self._origin, self._loop.call_between_requests(export))

    def load_session(self, path: SessionFile, *, slot: int | None = None) -> None:
        """Add a file's conversations to the prefix cache, prefilling them again if need be."""
        self.check_health()
        for conversation in read_session(_session_file(path), self._origin):
            adopt = partial(self._cache.adopt, conversation, self._inputs.checked_slot(slot))
            if len(conversation.key) <= self.n_ctx and self._loop.call_between_requests(adopt):
                continue
            with self._loop.using_model():
                request = self._inputs.recompute_request(conversation, slot)
            self._complete([request])

    def tensor_devices(self) -> dict[str, str]:
        """The device that each of the model's tensors landed on."""
        with self._loop.using_model():
            return self._model.tensor_devices()

    def close(self) -> None:
        """Write `cache_dir` and free the model. Requests that are running end with an error.

        It returns within ten seconds. What is unfinished by then goes on in the background.
        """
        try:
            self._loop.close()
        finally:
            flush_log()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _load_resources(self, files: EngineFiles, plan: LoadPlan) -> Resources:
        self._plan_warnings = [*check_fit(plan, self._options), *plan.warnings]
        for warning in self._plan_warnings:
            warnings.warn(warning, PlacementWarning, stacklevel=4)
        _ = (
            files.model.fingerprint,
            files.model.tensor_fingerprint,
        )  # the file may be replaced later
        with self._bar("Loading", 100, bar_format="{l_bar}{bar}| {elapsed}") as bar:
            return load_resources(
                files,
                self._options,
                plan.placement,
                plan.n_ctx,
                on_progress=lambda share: bar.update(100 * share - bar.n),
            )

    def _embeddings(self) -> Embeddings:
        if not (embedder := self._resources.embedder):
            raise UnsupportedError(
                "This model was loaded to write text. To embed with it too, set embeddings=True "
                "and a pooling (--embeddings --pooling mean)."
            )
        rerank_template = self._file.values.get("tokenizer.chat_template.rerank", "")
        return Embeddings(embedder, self._loop, self._inputs, rerank_template)

    def _text(self, prompt: PromptInput, options: RequestOptions, streamed: bool) -> Request:
        return self._prepared(lambda: self._inputs.text(prompt, options, streamed))

    def _chat(
        self, messages: Messages, tools: Tools, options: ChatOptions, streamed: bool
    ) -> Request:
        return self._prepared(lambda: self._inputs.chat(messages, tools, options, streamed))

    def _prepared(self, make_request: Callable[[], Request]) -> Request:
        arrival_time = monotonic()
        raise_if_cancelled()
        self.check_health()
        with self._loop.using_model():
            return replace(make_request(), arrival_time=arrival_time)

    def _complete(self, requests: list[Request]) -> list[Completion]:
        outputs = [OutputQueue(request.new_stats()) for request in requests]
        with self._loop.submitted(requests, outputs):
            return [Completion.of(chunks) for chunks in map(self._read, requests, outputs)]

    def _stream(self, request: Request) -> Generator[Chunk, None, None]:
        output = OutputQueue(request.new_stats())
        with self._loop.submitted([request], [output]):
            yield from self._read(request, output)

    def _read(self, request: Request, output: OutputQueue) -> Iterator[Chunk]:
        """The request's chunks, with a progress bar while its prompt is prefilled."""
        n_to_prefill = len(request.prompt) - 1
        with self._bar("Reading", n_to_prefill, unit="token") as bar:

            def show_progress() -> None:
                raise_if_cancelled()
                if (n_prefilled := output.progress.n_prefilled) < n_to_prefill:
                    bar.update(n_prefilled - bar.n)
                else:
                    bar.close()

            chunks = self._loop.read(output, show_progress)
            first = next(chunks)
        for chunk in chain([first], chunks):
            if request.check:
                request.check(chunk)
            yield chunk

    async def _complete_async(self, make_request: Callable[[], Request]) -> Completion:
        request = await in_thread(make_request)
        return Completion.of([chunk async for chunk in AsyncStream(self._loop, request)])

    def _bar(self, title: str, total: int, unit: str = "", bar_format: str = "") -> "tqdm[Never]":
        return tqdm(
            desc=title,
            total=total,
            unit=unit,
            bar_format=bar_format or None,
            disable=not self._options["progress"],
            delay=0.5,
            leave=False,
        )


def _session_file(given: SessionFile) -> Path | IO[bytes]:
    return cast(IO[bytes], given) if hasattr(given, "seek") else session_path(given)
