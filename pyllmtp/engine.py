"""The public class. `load/` puts it together, and `frontend/` does the work of its calls."""

import asyncio
import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Self, Unpack

from pyllmtp.chat.infill import ExtraFiles
from pyllmtp.chat.messages import Message
from pyllmtp.chat.prompt import Tools
from pyllmtp.decode.engine_loop import AsyncStream
from pyllmtp.errors import InvalidOptionError
from pyllmtp.frontend.batches import run_batch
from pyllmtp.frontend.embeddings import Embeddings, Scales, Texts
from pyllmtp.frontend.generation import Generation
from pyllmtp.frontend.inputs import InputProcessor, PromptInput
from pyllmtp.frontend.sessions import SessionFile, Sessions
from pyllmtp.llama import Floats
from pyllmtp.load.assembly import load_engine
from pyllmtp.load.kernel_choice import KernelChoice
from pyllmtp.options import ChatOptions, EngineOptions, RequestOptions, resolve
from pyllmtp.results import Chunk, Completion, RenderedChat, Slot

Messages = Iterable[Message]


class Engine:
    """A loaded model. Threads and tasks may share one; `n_parallel` requests run at a time."""

    def __init__(self, model: str | os.PathLike[str], **options: Unpack[EngineOptions]) -> None:
        """`model` is a GGUF file's path, `demo`, `owner/repo[:quant]` or `owner/repo/file.gguf`.

        Its MTP head and its projector are looked for in the same folder or repository.
        """
        self._loaded = loaded = load_engine(model, options)
        files, resources, self._loop = loaded.files, loaded.resources, loaded.loop
        self._file, self._model = files.model, resources.model
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._inputs = InputProcessor(resources, loaded.options, files, loaded.template)
            on_failure.pop_all()
        self._generation = Generation(loaded, self._inputs)
        self._sessions = Sessions(loaded, self._inputs, self._generation)

        self.n_ctx: int = resources.slot_size
        self.n_parallel: int = loaded.options["n_parallel"]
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
        self.placement_warnings = loaded.warnings

    def generate(self, prompt: PromptInput, **request: Unpack[RequestOptions]) -> Completion:
        """Continue a string or a list of token ids."""
        return self._generation.complete(self._generation.text(prompt, request, False))

    def generate_batch(
        self,
        prompts: Iterable[PromptInput],
        *,
        return_exceptions: bool = False,
        progress: bool = False,
        **request: Unpack[RequestOptions],
    ) -> list[Any]:
        """A `Completion` for each prompt, `n_parallel` at a time.

        If rows fail, the others still run. The first error is then raised, with its `row` and all
        the `results`. With `return_exceptions` the errors stand in their rows instead.
        """
        resolve(RequestOptions, request)  # a bad option is no one row's fault
        prepare = partial(self._generation.text, options=request, streamed=False)
        return run_batch(self._generation, prompts, prepare, return_exceptions, progress)

    def stream(
        self, prompt: PromptInput, **request: Unpack[RequestOptions]
    ) -> Generator[Chunk, None, None]:
        """As `generate`, a chunk at a time. Bad input raises here, before the first chunk."""
        return self._generation.stream(self._generation.text(prompt, request, True))

    def chat(
        self, messages: Messages, tools: Tools = None, **request: Unpack[ChatOptions]
    ) -> Completion:
        """Answer messages in OpenAI's form. A last message of the assistant's is continued."""
        return self._generation.complete(self._generation.chat(messages, tools, request, False))

    def chat_batch(
        self,
        conversations: Iterable[Messages],
        tools: Tools = None,
        *,
        return_exceptions: bool = False,
        progress: bool = False,
        **request: Unpack[ChatOptions],
    ) -> list[Any]:
        """As `generate_batch`, for a list of messages in each row."""
        resolve(ChatOptions, request)
        tools = [*tools] if isinstance(tools, Iterator) else tools
        prepare = partial(self._generation.chat, tools=tools, options=request, streamed=False)
        return run_batch(self._generation, conversations, prepare, return_exceptions, progress)

    def stream_chat(
        self, messages: Messages, tools: Tools = None, **request: Unpack[ChatOptions]
    ) -> Generator[Chunk, None, None]:
        return self._generation.stream(self._generation.chat(messages, tools, request, True))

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
        return await self._generation.complete_async(
            lambda: self._generation.text(prompt, request, False)
        )

    async def achat(
        self, messages: Messages, tools: Tools = None, **request: Unpack[ChatOptions]
    ) -> Completion:
        return await self._generation.complete_async(
            lambda: self._generation.chat(messages, tools, request, False)
        )

    def astream(self, prompt: PromptInput, **request: Unpack[RequestOptions]) -> AsyncStream:
        """`stream` for `async for`. The call itself tokenizes, in the caller's thread."""
        return AsyncStream(self._loop, self._generation.text(prompt, request, True))

    def astream_chat(
        self, messages: Messages, tools: Tools = None, **request: Unpack[ChatOptions]
    ) -> AsyncStream:
        return AsyncStream(self._loop, self._generation.chat(messages, tools, request, True))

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
        values = self._file.values | dict(self._loaded.options["override_kv"] or {})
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
        return sum(context.n_decodes for context in self._loaded.resources.contexts)

    def check_health(self) -> None:
        """Raise if the engine can serve no more requests: it is closed, or a device failed."""
        self._loaded.check_health()

    def slots(self) -> list[Slot]:
        return self._loop.slots()

    def erase_slot(self, slot: int) -> int:
        """Forget the conversation in a slot, in `cache_dir` too. Returns its number of tokens."""
        return self._sessions.erase(slot)

    def save_session(self, path: SessionFile, *, slot: int | None = None) -> None:
        """Write the conversations of the prefix cache, or that of one slot, to a file."""
        self._sessions.save(path, slot)

    def load_session(self, path: SessionFile, *, slot: int | None = None) -> None:
        """Add a file's conversations to the prefix cache, prefilling them again if need be."""
        self._sessions.load(path, slot)

    @property
    def gpu_kernels(self) -> list[KernelChoice]:
        """What each GPU's trials found, and the kernels that it runs."""
        return self._loaded.resources.gpu_kernels

    def tensor_devices(self) -> dict[str, str]:
        """The device that each of the model's tensors landed on."""
        with self._loop.using_model():
            return self._model.tensor_devices()

    def close(self) -> None:
        """Write `cache_dir` and free the model. Requests that are running end with an error.

        It returns within ten seconds. What is unfinished by then goes on in the background.
        """
        self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def _embeddings(self) -> Embeddings:
        return Embeddings(self._loaded, self._inputs)
