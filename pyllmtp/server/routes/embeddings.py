"""The routes for embeddings and reranking."""

from collections.abc import Callable
from time import perf_counter

from fastapi import APIRouter, Request, Response
from pydantic_core import to_json

from pyllmtp.apis.replies.embeddings import (
    llama_embeddings,
    openai_embeddings,
    pooled,
    ranking,
    token_lists,
)
from pyllmtp.apis.requests.embeddings import AdaptedBody, EmbeddingsBody, RerankBody
from pyllmtp.apis.requests.fields import only_one
from pyllmtp.apis.requests.job import lora_scales
from pyllmtp.engine import Engine
from pyllmtp.errors import InvalidOptionError
from pyllmtp.frontend.embeddings import Scales
from pyllmtp.server.request_log import log_embeddings
from pyllmtp.server.service import Service

Prompts = list[list[int]]


def add_routes(routes: APIRouter, service: Service) -> None:
    norm = service.settings.embedding_norm

    async def answer(
        request: Request,
        body: AdaptedBody,
        tokenize: Callable[[Engine], Prompts],
        reply: Callable[[Engine, Prompts, Scales], object],
    ) -> Response:
        def work(engine: Engine) -> bytes:
            own = body.lora and lora_scales(engine, {entry.id: entry.scale for entry in body.lora})
            started, prompts = perf_counter(), tokenize(engine)
            fields = reply(engine, prompts, own or service.defaults.get("lora_scales"))
            if isinstance(fields, dict) and (warnings := request.state.warnings.lines):
                fields["warnings"] = warnings
            data, n_tokens = to_json(fields), _n_tokens(prompts)
            log_embeddings(request.scope["path"], len(prompts), n_tokens, perf_counter() - started)
            return data

        return Response(await service.call(work), media_type="application/json")

    @routes.post("/v1/embeddings")
    async def openai(body: EmbeddingsBody, request: Request) -> Response:
        def reply(engine: Engine, prompts: Prompts, scales: Scales) -> object:
            if engine.pooling == "none":
                raise InvalidOptionError("This route needs a --pooling. Without, use /embeddings.")
            rows = pooled(engine, prompts, body, norm, scales)
            return openai_embeddings(
                rows, body.model or service.name, _n_tokens(prompts), body.encoding_format
            )

        return await answer(request, body, lambda engine: token_lists(engine, body), reply)

    @routes.post("/embeddings")
    @routes.post("/embedding", include_in_schema=False)
    async def llama(body: EmbeddingsBody, request: Request) -> Response:
        def reply(engine: Engine, prompts: Prompts, scales: Scales) -> object:
            if engine.pooling == "none":
                return llama_embeddings(engine.embed_tokens(prompts, lora_scales=scales))
            return llama_embeddings([*pooled(engine, prompts, body, norm, scales)])

        return await answer(request, body, lambda engine: token_lists(engine, body), reply)

    @routes.post("/v1/rerank")
    @routes.post("/v1/reranking", include_in_schema=False)
    @routes.post("/rerank", include_in_schema=False)
    @routes.post("/reranking", include_in_schema=False)
    async def rerank(body: RerankBody, request: Request) -> Response:
        def tokenize(engine: Engine) -> Prompts:
            if not (documents := only_one("lists of texts", body.texts, body.documents)):
                raise InvalidOptionError("Give the texts to rank, as documents or as texts.")
            return [engine.rerank_prompt(body.query, document) for document in documents]

        def reply(engine: Engine, prompts: Prompts, scales: Scales) -> object:
            return ranking(
                engine.embed(prompts, normalize=-1, lora_scales=scales)[:, 0],
                body,
                service.name,
                _n_tokens(prompts),
            )

        return await answer(request, body, tokenize, reply)


def _n_tokens(prompts: Prompts) -> int:
    return sum(map(len, prompts))
