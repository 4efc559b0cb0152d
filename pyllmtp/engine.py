"""The engine: it owns a model's resources, and wires the parts of the loop together."""

import os
import threading
import warnings
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Never, Self, Unpack

import numpy as np
from tqdm import tqdm

from pyllmtp.chat.text import TextWriter
from pyllmtp.decode.depth import DepthPolicy
from pyllmtp.decode.drafter import AdaptiveDrafter
from pyllmtp.decode.scheduler import Scheduler
from pyllmtp.decode.sequence import Sequence
from pyllmtp.decode.target import ModelTarget
from pyllmtp.errors import (
    ContextOverflowError,
    InvalidOptionError,
    PlacementWarning,
    PyllmtpError,
)
from pyllmtp.llama import flush_log
from pyllmtp.llama.model import Model
from pyllmtp.llama.sampler import Sampler
from pyllmtp.load.parts import Parts
from pyllmtp.load.plan import check_fit, make_plan
from pyllmtp.load.sources import Sources
from pyllmtp.options import EngineOptions, RequestOptions, resolve
from pyllmtp.results import Chunk, Completion

Prompt = str | Iterable[int]


class Engine:
    """A loaded model. Threads may share one; their requests take turns."""

    def __init__(self, model: str | os.PathLike[str], **options: Unpack[EngineOptions]) -> None:
        """`model` is the path of a GGUF file, or `owner/repo[:quant]` on Hugging Face."""
        self._options = options = resolve(EngineOptions, options)
        sources = Sources.find(model, options)
        plan = make_plan(sources, options)
        check_fit(plan, options)
        for warning in plan.warnings:
            warnings.warn(warning, PlacementWarning, stacklevel=2)
        with self._bar("Loading", 100, bar_format="{l_bar}{bar}| {elapsed}") as bar:
            self._parts = parts = Parts(
                sources,
                options,
                plan.placement,
                plan.n_ctx,
                on_progress=lambda share: bar.update(100 * share - bar.n),
            )
        self._file, self._model = sources.model, parts.model
        self._lifetime = threading.RLock()
        self._closed = False
        self.n_ctx: int = plan.n_ctx
        self.has_head: bool = parts.head is not None

        target = ModelTarget(parts.context, parts.head.fetch_rows if parts.head else lambda: None)
        lookup = options["spec_type"] in ("auto", "ngram")
        policy = DepthPolicy(target.free_rollback)
        drafter = AdaptiveDrafter(parts.head, lookup, policy, options["p_min"], target.most_drafts)
        self._scheduler = Scheduler(target, drafter)

    def generate(self, prompt: Prompt, **request: Unpack[RequestOptions]) -> Completion:
        """Continue a string or a list of token ids."""
        with closing(self.stream(prompt, **request)) as stream:
            chunks = list(stream)
        last = chunks[-1]
        assert last.finish_reason and last.stats
        return Completion(
            "".join(chunk.text for chunk in chunks),
            [token for chunk in chunks for token in chunk.token_ids],
            last.finish_reason,
            last.stats,
            None if last.logprobs is None else [p for c in chunks for p in c.logprobs or ()],
        )

    def stream(
        self, prompt: Prompt, **request: Unpack[RequestOptions]
    ) -> Generator[Chunk, None, None]:
        """As `generate`, a chunk at a time. Bad input raises here, before the first chunk."""
        return self._chunks(self._sequence(prompt, request))

    def tokenize(
        self, text: str, *, add_special: bool = True, parse_special: bool = True
    ) -> list[int]:
        """The ids of `text`, by default as a prompt gets them: with BOS, if the model uses one."""
        if not isinstance(text, str):
            raise InvalidOptionError(f"The text must be a str, not {type(text).__name__}.")
        with self._open() as model:
            return model.tokenize(text, add_special, parse_special)

    def detokenize(self, tokens: Iterable[int], *, special: bool = True) -> str:
        with self._open() as model:
            return model.detokenize(self._token_ids(tokens), special)

    def tensor_devices(self) -> dict[str, str]:
        """The device that each of the model's tensors landed on."""
        with self._open() as model:
            return model.tensor_devices()

    def close(self) -> None:
        """Free the model. A request that another thread is running ends with an error."""
        with self._lifetime:
            self._closed = True
            self._scheduler.close()
            self._parts.close()
            flush_log()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _question(self, text: str) -> list[int]:
        """`text` as the user's turn of a chat, if the model has a chat template."""
        with self._open() as model:
            templated = "tokenizer.chat_template" in self._file.values
            return model.tokenize_question(text) if templated else self.tokenize(text)

    @contextmanager
    def _open(self) -> Iterator[Model]:
        with self._lifetime:
            if self._closed:
                raise PyllmtpError("This engine is closed. Create a new Engine.")
            yield self._model

    def _sequence(self, prompt: Prompt, given: RequestOptions) -> Sequence:
        request = resolve(RequestOptions, {**self._file.sampling_defaults, **given})
        with self._open() as model:
            tokens = self.tokenize(prompt) if isinstance(prompt, str) else self._token_ids(prompt)
            if not tokens or (isinstance(prompt, str) and not prompt):
                raise InvalidOptionError("The prompt is empty. Give at least one token.")
            if len(tokens) >= self.n_ctx:
                raise ContextOverflowError(
                    f"The prompt has {len(tokens)} tokens, and the context holds {self.n_ctx} "
                    "with the answer. Shorten the prompt, or raise n_ctx."
                )
            self._token_ids(request["logit_bias"] or (), "logit_bias")
            sampler = Sampler(model, request, tokens)
        n_max, adaptive, most = request["n_max"], request["adaptive"], request["max_tokens"]
        return Sequence(
            tokens,
            self.n_ctx if most is None else min(self.n_ctx, len(tokens) + most),
            sampler,
            TextWriter(model, request["stop"]),
            self._options["n_max"] if n_max is None else n_max,
            self._options["adaptive"] if adaptive is None else adaptive,
            request["logprobs"],
            request["cache_prompt"],
        )

    def _chunks(self, sequence: Sequence) -> Generator[Chunk, None, None]:
        if not sequence.room:
            sequence.finish_reason = "length"
            sequence.publish()
        self._scheduler.submit(sequence)
        try:
            with self._bar("Reading", sequence.unread, unit="token") as bar:
                while not sequence.chunks and not sequence.error:
                    self._scheduler.advance(sequence)
                    bar.update(min(sequence.cached, sequence.stats.prompt_tokens - 1) - bar.n)
            while True:
                if sequence.chunks:
                    chunk = sequence.chunks.popleft()
                    yield chunk
                    if chunk.finish_reason:
                        return
                elif sequence.error:
                    raise sequence.error
                else:
                    self._scheduler.advance(sequence)
        finally:
            sequence.cancelled = True
            flush_log()

    def _token_ids(self, tokens: Iterable[int], what: str = "The token list") -> list[int]:
        try:
            ids = np.array([] if isinstance(tokens, bytes) else list(tokens))
        except (TypeError, ValueError):
            ids = np.array(None)
        if isinstance(tokens, bytes) or ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise InvalidOptionError(
                f"{what} must be a flat list of token ids, not {tokens!r:.60}."
            )
        outside = ids[(ids < 0) | (ids >= self._model.n_vocab)]
        if outside.size:
            raise InvalidOptionError(
                f"{what} holds the id {outside[0]}; this model's ids run from 0 to "
                f"{self._model.n_vocab - 1}."
            )
        return list(ids.tolist())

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
