"""The chat page, or the files of another folder."""

import logging
from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse
from starlette.routing import Route

from pyllmtp.apis.requests.fields import Json
from pyllmtp.server.markdown import MarkdownBody, rendered_blocks
from pyllmtp.server.service import PAGE_FOLDER

logger = logging.getLogger("pyllmtp")
# Our page can load nothing from elsewhere, and run no script but its own files.
_POLICY = "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'"


def add_routes(routes: APIRouter, folder: Path | None) -> list[str]:
    """Returns the paths. They are those of the files that are there now, except hidden ones.

    Call it last, so that no file can stand for a route of the API, and take the key off it.
    """
    if not folder:
        return []
    if folder == PAGE_FOLDER:
        routes.post("/markdown", include_in_schema=False)(_markdown)
    files = {f"/{f.relative_to(folder).as_posix()}": f for f in folder.rglob("*") if f.is_file()}
    files |= {p.removesuffix(f.name): f for p, f in files.items() if f.name == "index.html"}
    files = {path: file for path, file in files.items() if "/." not in path and "{" not in path}
    patterns = [route.path_regex for route in routes.routes if isinstance(route, Route)]
    for path in [path for path in files if any(pattern.match(path) for pattern in patterns)]:
        logger.warning("%s is not served, since a route has that path. Rename it.", files.pop(path))
    headers = {"cache-control": "no-cache"}
    headers |= {"content-security-policy": _POLICY} if folder == PAGE_FOLDER else {}

    def sender(file: Path) -> Callable[[Request], Awaitable[Response]]:
        async def send(_: Request) -> Response:
            # An installer may link our own files from elsewhere.
            is_inside = folder == PAGE_FOLDER or file.resolve().is_relative_to(folder.resolve())
            if not (is_inside and file.is_file()):
                raise HTTPException(
                    404, "That file is gone, or is a link out of the page's folder."
                )
            return FileResponse(file, headers=headers)

        return send

    for path, file in files.items():
        routes.add_route(path, sender(file), ["GET"], include_in_schema=False)
    return list(files)


def _markdown(body: MarkdownBody) -> Json:
    return {"blocks": rendered_blocks(body.text)}
