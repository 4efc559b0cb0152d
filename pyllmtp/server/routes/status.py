"""The routes that describe the server. None of them wakes a sleeping model."""

import asyncio

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException

from pyllmtp import __version__
from pyllmtp.apis.replies.base import listing
from pyllmtp.apis.replies.llama import generation_settings
from pyllmtp.apis.replies.models import model_card
from pyllmtp.apis.requests.fields import Json
from pyllmtp.errors import PyllmtpError
from pyllmtp.server.service import Service

HEALTH_PATHS = "/health", "/v1/health"


def add_routes(routes: APIRouter, service: Service) -> None:
    holder = service.holder

    @routes.get(HEALTH_PATHS[0])
    @routes.get(HEALTH_PATHS[1], include_in_schema=False)
    async def health() -> Json:
        if holder.wake_failure:
            raise HTTPException(503, holder.wake_failure)
        try:
            holder.check_health()
        except PyllmtpError as error:
            raise HTTPException(503, str(error)) from None
        return {"status": "ok"}

    @routes.get("/metrics")
    async def metrics() -> Response:
        text = generate_latest(service.metrics.registry)
        headers = {"Process-Start-Time-Unix": str(service.started)}
        return Response(text, headers=headers, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @routes.get("/v1/models")
    @routes.get("/models", include_in_schema=False)
    async def models() -> Json:
        return listing([_model(service, name) for name in service.settings.names])

    @routes.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        if name not in (names := service.settings.names):
            raise HTTPException(404, f"There is no such model. This server has {', '.join(names)}.")
        return _model(service, name)

    @routes.get("/props")
    async def props() -> Json:
        engine, kinds = holder.engine, holder.engine.media_kinds
        params = generation_settings(engine, service.defaults)
        return await asyncio.to_thread(service.model_facts, engine) | {
            "default_generation_settings": {"n_ctx": engine.n_ctx, "params": params},
            "total_slots": engine.n_parallel,
            "model_alias": service.name,
            "model_path": str(engine.path),
            "modalities": {"vision": engine.has_vision}
            | {k: k in kinds for k in ("audio", "video")},
            "drafter": path.name if (path := engine.drafter_path or engine.head_path) else None,
            "endpoint_slots": service.settings.shows_slots,
            "endpoint_metrics": True,
            "endpoint_props": False,
            "build_info": f"pyllmtp {__version__}",
            "warnings": engine.placement_warnings,
            "is_sleeping": holder.is_asleep,
        }


def _model(service: Service, name: str) -> Json:
    engine = service.holder.engine
    metadata = engine.metadata
    architecture = metadata.get("general.architecture")
    return model_card(name, service.started, engine.media_kinds) | {
        "aliases": service.settings.names,
        "tags": service.settings.tags,
        "max_input_tokens": engine.n_ctx,
        "max_model_len": engine.n_ctx,
        "meta": {
            "n_vocab": engine.n_vocab,
            "n_ctx": engine.n_ctx,
            "n_ctx_train": metadata.get(f"{architecture}.context_length"),
            "n_embd": metadata.get(f"{architecture}.embedding_length"),
        },
    }
