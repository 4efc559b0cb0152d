"""The routes that write text."""

from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from starlette.exceptions import HTTPException

from pyllmtp.apis.replies.anthropic import MessagesReply
from pyllmtp.apis.replies.base import listing
from pyllmtp.apis.replies.llama import CompletionReply
from pyllmtp.apis.replies.openai import ChatReply, TextReply
from pyllmtp.apis.replies.responses import ResponsesReply
from pyllmtp.apis.requests.anthropic import MessagesBody
from pyllmtp.apis.requests.fields import Json
from pyllmtp.apis.requests.llama import CompletionBody, InfillBody
from pyllmtp.apis.requests.openai import ChatBody, TextBody
from pyllmtp.apis.requests.responses import ResponsesBody
from pyllmtp.errors import UnsupportedError
from pyllmtp.server.exchange import Exchange
from pyllmtp.server.service import Service

_NO_SPEECH = "pyllmtp writes only text. Use llama-server for speech."
_NO_TRANSCRIPTS = "Send the sound as an input_audio part to /v1/chat/completions."
_LACKING = {
    "/tts": _NO_SPEECH,
    "/audio/speech": _NO_SPEECH,
    "/v1/audio/speech": _NO_SPEECH,
    "/audio/transcriptions": _NO_TRANSCRIPTS,
    "/v1/audio/transcriptions": _NO_TRANSCRIPTS,
    "/v1/systemone": "pyllmtp does not run decision models. Use llama-server.",
    "/v1/chat/completions/control": "Set reasoning_budget in the request instead.",
    "/props": "No property can be changed. Restart the server with other flags.",
}


def add_routes(routes: APIRouter, service: Service) -> None:
    store = service.responses

    @routes.post("/v1/chat/completions")
    @routes.post("/chat/completions", include_in_schema=False)
    async def chat(body: ChatBody) -> Response:
        return Exchange(service, body, partial(ChatReply, body))

    @routes.post("/v1/completions")
    async def text(body: TextBody) -> Response:
        return Exchange(service, body, partial(TextReply, body))

    @routes.post("/v1/responses")
    @routes.post("/responses", include_in_schema=False)
    async def response(body: ResponsesBody, request: Request) -> Response:
        body = store.with_history(request.state.owner, body)
        remember = partial(store.add, request.state.owner, body, len(await request.body()))
        return Exchange(service, body, partial(ResponsesReply, body, remember))

    @routes.get("/v1/responses/{response_id}")
    async def stored_response(response_id: str, request: Request) -> Json:
        return store.get(request.state.owner, response_id)

    @routes.get("/v1/responses/{response_id}/input_items")
    async def input_items(
        response_id: str,
        request: Request,
        after: str | None = None,
        limit: Annotated[int, Query(ge=1, le=100)] = 20,
        order: Literal["asc", "desc"] = "desc",
    ) -> Json:
        items = store.input_items(request.state.owner, response_id)[:: 1 if order == "asc" else -1]
        ids = [None, *(item["id"] for item in items)]
        if after not in ids:
            raise HTTPException(404, f"The response has no input item {after!r:.60}.")
        start = ids.index(after)
        return listing(items[start : start + limit], has_more=start + limit < len(items))

    @routes.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str, request: Request) -> Json:
        store.delete(request.state.owner, response_id)
        return {"id": response_id, "object": "response", "deleted": True}

    @routes.post("/v1/messages")
    async def message(body: MessagesBody) -> Response:
        return Exchange(service, body, MessagesReply)

    @routes.post("/completion")
    @routes.post("/completions", include_in_schema=False)
    async def completion(body: CompletionBody) -> Response:
        return Exchange(service, body, partial(CompletionReply, body))

    @routes.post("/infill")
    async def infill(body: InfillBody) -> Response:
        return Exchange(service, body, partial(CompletionReply, body))

    async def lacking(request: Request) -> Response:
        raise UnsupportedError(_LACKING[request.scope["path"]])

    for path in _LACKING:
        routes.post(path, include_in_schema=False)(lacking)
