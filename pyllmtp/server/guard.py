"""Checks a request's origin and API key before any route sees it."""

import hashlib
import re
import secrets
from collections.abc import Collection, Sequence

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from pyllmtp.server.errors import error_response

LOOPBACK = r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?"
_ADDRESS = re.compile(r"([\d.]+|\[[\da-f:.]+\])(:\d+)?")
# Nobody can register these names, so no page from the web can be served under one.
_LOCAL_NAME = re.compile(r"([\w-]*|.*\.(localhost|local|internal|lan|home\.arpa|svc))\.?(:\d+)?")


class Guard:
    """It sets the request's `state.owner`, which stands for its API key."""

    def __init__(
        self, app: ASGIApp, keys: Sequence[str], origins: Sequence[str], open_paths: Collection[str]
    ) -> None:
        """A GET of one of the `open_paths` needs no key."""
        self._app, self._keys, self._origins = app, [key.encode() for key in keys], origins
        self._open_paths, self._hosts = open_paths, {o.partition("://")[2] for o in origins}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        is_open = scope["path"] in self._open_paths and scope["method"] in ("GET", "HEAD")
        try:
            if "*" not in self._origins:
                self._check_origin(headers, is_open)
            scope.setdefault("state", {})["owner"] = "" if is_open else self._owner(headers)
        except HTTPException as error:
            return await error_response(scope["path"], error)(scope, receive, send)
        return await self._app(scope, receive, send)

    def _check_origin(self, headers: Headers, is_open: bool) -> None:
        origin, host = headers.get("origin"), headers.get("host", "").lower()
        # A page's own name can resolve to this machine, and the page then counts as our own. A key
        # stops it, and without one only the name gives it away.
        is_ours = _ADDRESS.fullmatch(host) or _LOCAL_NAME.fullmatch(host) or host in self._hosts
        if not (is_ours or self._keys):
            raise HTTPException(
                403,
                f"The host name {host!r:.80} is refused. Set --api-key, or allow it with "
                "--cors-origins http://NAME:PORT.",
            )
        if origin is None:  # a program, or a page that loads us as an image or a script
            is_link = is_open and headers.get("sec-fetch-mode") == "navigate"
            if headers.get("sec-fetch-site") in ("cross-site", "same-site") and not is_link:
                raise HTTPException(403, "Other sites' pages are refused. Open the address itself.")
        elif not (
            origin in self._origins
            or re.fullmatch(LOOPBACK, origin)
            or origin.partition("://")[2] == host
        ):
            raise HTTPException(
                403, f"Pages of {origin} are refused. Allow it with --cors-origins."
            )

    def _owner(self, headers: Headers) -> str:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = headers.get("x-api-key", ""), bearer.strip() if scheme.lower() == "bearer" else ""
        for key in self._keys:
            if any(secrets.compare_digest(text.encode("latin-1"), key) for text in offered):
                return hashlib.sha256(key).hexdigest()
        if self._keys:
            raise HTTPException(401, "Give the API key, as a bearer token or in x-api-key.")
        return ""
