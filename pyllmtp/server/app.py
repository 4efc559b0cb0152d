"""The application: its routes, and what surrounds them."""

from collections.abc import Callable
from functools import partial

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from pyllmtp import __version__
from pyllmtp.errors import PyllmtpError
from pyllmtp.notices import Notices
from pyllmtp.server.bodies import BodyRoute
from pyllmtp.server.errors import error_response
from pyllmtp.server.guard import LOOPBACK, Guard
from pyllmtp.server.routes import embeddings, generation, page, slots, status, tokens
from pyllmtp.server.service import Service, Settings


def make_app(service: Service) -> FastAPI:
    return guarded_app(service.settings, service.notices, partial(add_api_routes, service=service))


def add_api_routes(routes: APIRouter, service: Service) -> None:
    for group in generation, tokens, embeddings, status, slots:
        group.add_routes(routes, service)


def guarded_app(
    settings: Settings, notices: Notices, add_routes: Callable[[APIRouter], None]
) -> FastAPI:
    """Those routes and the chat page, behind the checks of origin and key."""
    # FastAPI's pages of docs load scripts from the web.
    app = FastAPI(title="pyllmtp", version=__version__, docs_url=None, redoc_url=None)
    app.router.route_class, app.state.notices = BodyRoute, notices
    add_routes(app.router)
    open_paths = {*status.HEALTH_PATHS, *page.add_routes(app.router, settings.page_folder)}
    for kind in HTTPException, RequestValidationError, PyllmtpError, Exception:
        app.add_exception_handler(kind, _handle)
    app.add_middleware(Guard, keys=settings.keys, origins=settings.origins, open_paths=open_paths)
    app.add_middleware(  # outside the guard, since a browser's preflight carries no key
        CORSMiddleware,
        allow_origins=settings.origins,
        allow_origin_regex=LOOPBACK,
        allow_methods=["*"],
        allow_headers=["*"],
    )
    if settings.prefix:
        app.add_middleware(_WithoutPrefix, prefix=settings.prefix)
    return app


async def _handle(request: Request, error: Exception) -> Response:
    return error_response(request.scope["path"], error)


class _WithoutPrefix:
    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self._app, self._prefix = app, prefix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not scope["path"].startswith(f"{self._prefix}/"):
            error = HTTPException(404, f"Every path starts with {self._prefix}/.")
            return await error_response(scope["path"], error)(scope, receive, send)
        return await self._app({**scope, "path": scope["path"][len(self._prefix) :]}, receive, send)
