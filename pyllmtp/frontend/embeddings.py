"""Embeddings and reranking: checks the texts, packs them into batches, and scales the results."""

import re
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from pyllmtp.cancellation import raise_if_cancelled
from pyllmtp.chat.length import LengthLimit
from pyllmtp.errors import ContextOverflowError, InvalidOptionError, UnsupportedError
from pyllmtp.frontend.inputs import InputProcessor, PromptInput
from pyllmtp.llama import Floats
from pyllmtp.load.assembly import LoadedEngine

Texts = str | Iterable[PromptInput]
Scales = Iterable[float] | None
# Attention costs the square of a batch's length, even between texts that do not see each other.
_BATCH_TOKENS = 256
_INT16_RANGE = 32760  # llama.cpp's scale for the largest value


class Embeddings:
    """Runs on callers' threads. Each pass goes to the engine thread, between two of its steps."""

    def __init__(self, loaded: LoadedEngine, inputs: InputProcessor) -> None:
        if not (embedder := loaded.resources.embedder):
            raise UnsupportedError(
                "This model was loaded to write text. To embed with it too, set embeddings=True "
                "and a pooling (--embeddings --pooling mean)."
            )
        self._embedder, self._model = embedder, embedder.model
        self._loop, self._inputs = loaded.loop, inputs
        self._rerank_template = loaded.files.model.values.get("tokenizer.chat_template.rerank", "")
        self._limit = LengthLimit(self._model, embedder.n_ctx + 1)

    def pooled(self, texts: Texts, normalize: int, lora_scales: Scales) -> Floats:
        if self._embedder.pooling == "none":
            raise UnsupportedError(
                "The model gives an embedding for each token. For one for each text, set pooling "
                "(--pooling) to mean, cls or last."
            )
        no_rows = np.zeros((0, self._embedder.width), np.float32)
        return normalized(np.concatenate([no_rows, *self.rows(texts, lora_scales)]), normalize)

    def rows(self, texts: Texts, lora_scales: Scales) -> list[Floats]:
        if not isinstance(texts, Iterable) or isinstance(texts, bytes):
            raise InvalidOptionError(f"Give a list of texts, not {texts!r:.60}.")
        with self._loop.using_model():
            sequences = [self.prompt(t) for t in ([texts] if isinstance(texts, str) else texts)]
        scales = self._inputs.adapter_scales(lora_scales)
        return [rows for batch in self._batches(sequences) for rows in self._embed(batch, scales)]

    def rerank_prompt(self, query: str, document: str) -> list[int]:
        if self._embedder.pooling != "rank":
            raise UnsupportedError(
                "Reranking needs a reranker model, with pooling='rank' (--reranking)."
            )
        if not (isinstance(query, str) and isinstance(document, str)):
            raise InvalidOptionError("The query and each document must be text.")
        raise_if_cancelled()
        model, texts = self._model, {"{query}": query, "{document}": document}
        with self._loop.using_model():
            self._limit.check_text(query + document)
            if self._rerank_template:
                escaper = self._inputs.prompt_builder.template.escaper
                parts = re.split(r"(\{query\}|\{document\})", self._rerank_template)
                filled = (escaper.escape(texts[p]) if p in texts else p for p in parts)
                return escaper.tokenize("".join(filled))
            sep = model.special_token("sep")
            end = (model.special_token("eos") or sep) * model.adds_eos
            first, second = (model.tokenize(text, False, False) for text in texts.values())
            return [*model.start, *first, *end, *sep * model.adds_sep, *second, *end]

    def prompt(self, text: PromptInput) -> list[int]:
        raise_if_cancelled()
        tokens = self._inputs.tokens(text, self._limit)
        if not tokens:
            raise InvalidOptionError("A text to embed is empty. Give at least one token.")
        if len(tokens) > (most := self._embedder.n_ctx):
            raise ContextOverflowError(
                f"A text has {len(tokens)} tokens, and an embedding takes {most}. Split the text, "
                "or raise n_ctx if the model was trained for more.",
                len(tokens),
                most,
            )
        return tokens

    def _embed(self, batch: list[list[int]], scales: tuple[float, ...]) -> list[Floats]:
        embedder, results = self._embedder, []
        passes = embedder.passes(batch)
        with embedder.lock:
            for spans in passes:
                raise_if_cancelled()
                results.append(self._loop.call(partial(embedder.run, spans, scales)))
        return embedder.joined(passes, results)

    def _batches(self, sequences: list[list[int]]) -> Iterator[list[list[int]]]:
        embedder, batch, size = self._embedder, list[list[int]](), 0
        on_gpu = self._model.placement.uses_devices
        most = embedder.n_ubatch if on_gpu else min(embedder.n_ubatch, _BATCH_TOKENS)
        for tokens in sequences:
            if batch and (size + len(tokens) > most or len(batch) == embedder.n_slots):
                yield batch
                batch, size = [], 0
            batch.append(tokens)
            size += len(tokens)
        if batch:
            yield batch


def normalized(rows: Floats, norm: int) -> Floats:
    """As llama-server's embd_normalize: -1 is none, 0 fills an int16, and p is the p-norm."""
    if norm < 0:
        return rows
    sizes = np.linalg.norm(rows.astype(np.float64), norm or np.inf, axis=1, keepdims=True)
    sizes /= 1 if norm else _INT16_RANGE
    scaled: Floats = np.divide(rows, sizes, out=np.zeros_like(rows), where=sizes > 0)
    return scaled
