"""A context that turns whole sequences into embeddings, or into a reranker's scores."""

import threading
from collections.abc import Sequence

import numpy as np

from pyllmtp.llama.context import Context, Span
from pyllmtp.llama.context_params import context_params
from pyllmtp.llama.model import Model
from pyllmtp.llama.native import Floats, lib, view
from pyllmtp.options import EngineOptions

MAX_SEQUENCES = 64  # in one batch
_POOLINGS = {
    name: getattr(lib, f"LLAMA_POOLING_TYPE_{name.upper()}")
    for name in ("none", "mean", "cls", "last", "rank")
}


class Embedder(Context):
    def __init__(self, model: Model, options: EngineOptions, n_ctx: int, is_causal: bool) -> None:
        shared: EngineOptions = {"kv_unified": True, "n_batch": None}
        shared["n_parallel"] = 1 if model.recurrent or model.sliding_window else MAX_SEQUENCES
        if not is_causal:  # each token attends to all the others, so one pass must hold them all
            shared["n_ubatch"] = max(n_ctx, options["n_ubatch"])
        types = options["cache_type_k"], options["cache_type_v"]
        params = context_params(options | shared, n_ctx, *types)
        params.n_threads = params.n_threads_batch = model.prompt_threads
        params.embeddings, params.n_outputs_max = True, params.n_batch
        if options["pooling"]:
            params.pooling_type = _POOLINGS[options["pooling"]]
        super().__init__(model, params)
        self.lock = threading.Lock()  # a caller holds it through all the passes of a sequence
        self.n_ctx, used = n_ctx, lib.llama_pooling_type(self.llama)
        self.pooling = next(name for name, number in _POOLINGS.items() if number == used)
        self.width = model.n_classes if self.pooling == "rank" else model.n_embd

    def passes(self, sequences: Sequence[list[int]]) -> list[list[Span]]:
        """Several sequences must fit one pass. One alone may take more."""
        if len(sequences) > 1:
            return [[Span(i, 0, tokens, len(tokens)) for i, tokens in enumerate(sequences)]]
        starts = range(0, len(sequences[0]), self.n_ubatch)
        pieces = ((at, sequences[0][at : at + self.n_ubatch]) for at in starts)
        return [[Span(0, at, piece, len(piece))] for at, piece in pieces]

    def joined(self, passes: list[list[Span]], results: list[list[Floats]]) -> list[Floats]:
        """From what `run` gave for each pass, what it would give for one pass of them all."""
        if len(passes) == 1:
            return results[0]
        rows = np.concatenate([result[0] for result in results])
        match self.pooling:
            case "none":
                return [rows]
            case "mean":
                weights = np.array([[len(spans[0].tokens) for spans in passes]], np.float32)
                return [(weights @ rows / weights.sum()).astype(np.float32)]
        return [rows[:1] if self.pooling == "cls" else rows[-1:]]

    def run(self, spans: list[Span], adapter_scales: Sequence[float]) -> list[Floats]:
        """For each span one row, or with no pooling one for each token."""
        if not spans[0].start:
            lib.llama_memory_clear(self._memory, False)
        self.scale_adapters(adapter_scales)
        self.decode(spans)
        self.wait()
        if self.pooling != "none":
            pooled = (lib.llama_get_embeddings_seq(self.llama, span.slot) for span in spans)
            return [view(pointer, 1, self.width).copy() for pointer in pooled]
        ends = np.cumsum([len(span.tokens) for span in spans])
        rows = view(lib.llama_get_embeddings(self.llama), int(ends[-1]), self.width).copy()
        return np.split(rows, ends[:-1])
