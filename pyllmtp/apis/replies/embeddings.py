"""Embeddings and rankings, in the forms of OpenAI, llama-server, Jina and TEI."""

import base64
from collections.abc import Iterable

import numpy as np

from pyllmtp.apis.requests.embeddings import EmbeddingsBody, RerankBody
from pyllmtp.apis.requests.fields import Json
from pyllmtp.engine import Engine
from pyllmtp.errors import InvalidOptionError
from pyllmtp.frontend.embeddings import Scales, normalized
from pyllmtp.frontend.inputs import MixedPrompt
from pyllmtp.llama import Floats


def token_lists(engine: Engine, body: EmbeddingsBody) -> list[list[int]]:
    return [
        engine.embedding_prompt(p if isinstance(p, str) else MixedPrompt(p)) for p in body.input
    ]


def pooled(
    engine: Engine, prompts: list[list[int]], body: EmbeddingsBody, norm: int, scales: Scales
) -> Floats:
    rows = engine.embed(prompts, normalize=-1, lora_scales=scales)
    if (body.dimensions or 0) > rows.shape[1]:
        raise InvalidOptionError(f"dimensions can be at most the model's {rows.shape[1]}.")
    return normalized(
        rows[:, : body.dimensions], norm if body.embd_normalize is None else body.embd_normalize
    )


def openai_embeddings(
    rows: Iterable[Floats], model: str, n_tokens: int, encoding: str | None = None
) -> Json:
    def encoded(row: Floats) -> object:
        if encoding == "base64":
            return base64.b64encode(row.astype("<f4").tobytes()).decode()
        return row.tolist()

    data = [
        {"object": "embedding", "index": i, "embedding": encoded(r)} for i, r in enumerate(rows)
    ]
    return {"object": "list", "model": model, "data": data} | _usage(n_tokens)


def llama_embeddings(rows: list[Floats]) -> list[Json]:
    return [{"index": i, "embedding": np.atleast_2d(r).tolist()} for i, r in enumerate(rows)]


def ranking(scores: Floats, body: RerankBody, model: str, n_tokens: int) -> Json | list[Json]:
    order = np.argsort(-scores, kind="stable")[: body.top_n].tolist()
    if body.texts is not None:
        shown = body.texts if body.return_text else []
        return [{"index": i, "score": float(scores[i])} | _text(shown, i) for i in order]
    shown = body.documents if body.return_documents and body.documents else []
    results = [
        {"index": i, "relevance_score": float(scores[i])}
        | ({"document": _text(shown, i)} if shown else {})
        for i in order
    ]
    return {"object": "list", "model": body.model or model, "results": results} | _usage(n_tokens)


def _text(texts: list[str], index: int) -> Json:
    return {"text": texts[index]} if texts else {}


def _usage(n_tokens: int) -> Json:
    return {"usage": {"prompt_tokens": n_tokens, "total_tokens": n_tokens}}
