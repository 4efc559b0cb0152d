"""The router's own routes, and those that it passes on to the model that a request names."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from time import time
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from pydantic import TypeAdapter
from starlette.exceptions import HTTPException

from pyllmtp import __version__
from pyllmtp.apis.replies.base import listing
from pyllmtp.apis.replies.models import model_card
from pyllmtp.apis.requests.fields import Fields, Json
from pyllmtp.errors import UnsupportedError
from pyllmtp.router.entry import ModelEntry
from pyllmtp.router.model import Model
from pyllmtp.router.pool import Pool
from pyllmtp.router.relay import Relay
from pyllmtp.server.app import add_api_routes
from pyllmtp.server.bodies import read_body
from pyllmtp.server.routes.status import HEALTH_PATHS
from pyllmtp.server.service import Service, Settings

Catalog = Callable[[], Sequence[ModelEntry]]  # reads the folder and the presets again
_ANY_JSON = TypeAdapter[Any](Any)


class ModelBody(Fields):
    model: str


def add_routes(routes: APIRouter, pool: Pool, catalog: Catalog, autoloads: bool) -> None:
    started = int(time())

    @routes.get(HEALTH_PATHS[0])
    @routes.get(HEALTH_PATHS[1], include_in_schema=False)
    async def health() -> Json:
        return {"status": "ok"}

    @routes.get("/props")
    async def props(request: Request) -> Any:
        if request.query_params.get("model"):
            return await relay(request)
        return {
            "role": "router",
            "max_instances": pool.max_loaded,
            "models_autoload": autoloads,
            "build_info": f"pyllmtp {__version__}",
        }

    @routes.get("/v1/models")
    @routes.get("/models", include_in_schema=False)
    async def models(reload: bool = False) -> Json:
        if reload:
            pool.update(await asyncio.to_thread(catalog))
        return listing([_described(m, started) for m in pool.models.values() if m.entry.is_listed])

    @routes.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        return _described(pool.find(name), started)

    @routes.post("/models/load")
    async def load(body: ModelBody) -> Json:
        pool.load(pool.find(body.model))
        return {"success": True}

    @routes.post("/models/unload")
    async def unload(body: ModelBody) -> Json:
        await asyncio.shield(pool.unload(pool.find(body.model)))
        return {"success": True}

    @routes.api_route("/models", methods=["POST", "DELETE"], include_in_schema=False)
    @routes.get("/models/sse", include_in_schema=False)
    async def lacking() -> Json:
        raise UnsupportedError(
            "This router downloads and deletes no models, and sends no events. Use the `hf` "
            "command, and then GET /models?reload=1."
        )

    async def relay(request: Request) -> Response:
        data, body = await read_body(request, _ANY_JSON)
        query = request.query_params
        name = (body.get("model") if isinstance(body, dict) else None) or query.get("model")
        if not name and "response_id" in request.path_params:
            if not (loaded := [model for model in pool.models.values() if model.is_ready]):
                raise HTTPException(404, "No response is stored, since no model is loaded.")
            return Relay(pool, loaded, request, data)
        model = pool.find(name)
        may_load = query["autoload"] in ("true", "1") if "autoload" in query else autoloads
        if model.is_asleep:  # a look at /metrics must not wake it
            may_load = request.method != "GET"
        if not (may_load or model.is_ready or model.loading):
            raise HTTPException(400, f"{model.entry.name} is not loaded. POST it to /models/load.")
        return Relay(pool, [model], request, data)

    add_api_routes(of_a_model := APIRouter(), Service(Future(), Settings([""])))
    for route in of_a_model.routes:  # the routes above come first, where both have one
        assert isinstance(route, APIRoute)
        routes.add_route(route.path, relay, route.methods, include_in_schema=False)


def _described(model: Model, started: int) -> Json:
    entry = model.entry
    status: Json = {"value": model.status, "args": ["pyllmtp", "serve", *entry.arguments]}
    if model.exit_code:
        status |= {"failed": True, "exit_code": model.exit_code}
    own = {"aliases": entry.aliases, "tags": entry.tags, "source": entry.source, "status": status}
    return model_card(entry.name, started) | model.facts | own
