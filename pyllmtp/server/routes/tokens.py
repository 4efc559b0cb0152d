"""The routes that tokenize, apply the template and count."""

from fastapi import APIRouter, Request, Response
from pydantic_core import to_json

from pyllmtp.apis.requests.anthropic import MessagesBody
from pyllmtp.apis.requests.base import Body
from pyllmtp.apis.requests.fields import Json
from pyllmtp.apis.requests.llama import DetokenizeBody, TokenizeBody
from pyllmtp.apis.requests.openai import ChatBody
from pyllmtp.apis.requests.responses import ResponsesBody
from pyllmtp.cancellation import in_thread, raise_if_cancelled
from pyllmtp.engine import Engine
from pyllmtp.results import RenderedChat
from pyllmtp.server.service import Service

_COUNT: Json = {"object": "response.input_tokens"}


def add_routes(routes: APIRouter, service: Service) -> None:
    @routes.post("/tokenize")
    async def tokenize(body: TokenizeBody) -> Response:
        async with service.holder.awake() as engine:
            data = await in_thread(lambda: to_json({"tokens": _tokens(engine, body)}))
        return Response(data, media_type="application/json")

    @routes.post("/detokenize")
    async def detokenize(body: DetokenizeBody) -> Json:
        async with service.holder.awake() as engine:
            return {"content": await in_thread(lambda: engine.detokenize(body.tokens))}

    async def render(body: Body, request: Request) -> tuple[RenderedChat, Json]:
        rendered = await service.render(body, request.state.owner)
        warnings = [*request.state.warnings.lines, *rendered.warnings]
        return rendered, {"warnings": warnings} if warnings else {}

    async def count(body: Body, request: Request) -> Json:
        rendered, warned = await render(body, request)
        return {"input_tokens": rendered.prompt_tokens} | warned

    @routes.post("/apply-template")
    async def apply_template(body: ChatBody, request: Request) -> Json:
        rendered, warned = await render(body, request)
        return {"prompt": rendered.text} | warned

    @routes.post("/v1/messages/count_tokens")
    async def count_message(body: MessagesBody, request: Request) -> Json:
        return await count(body, request)

    @routes.post("/v1/chat/completions/input_tokens")
    @routes.post("/chat/completions/input_tokens", include_in_schema=False)
    async def count_chat(body: ChatBody, request: Request) -> Json:
        return _COUNT | await count(body, request)

    @routes.post("/v1/responses/input_tokens")
    @routes.post("/responses/input_tokens", include_in_schema=False)
    async def count_response(body: ResponsesBody, request: Request) -> Json:
        return _COUNT | await count(
            service.responses.with_history(request.state.owner, body), request
        )


def _tokens(engine: Engine, body: TokenizeBody) -> list[int] | list[Json]:
    tokens = []
    for i, part in enumerate([body.content] if isinstance(body.content, str) else body.content):
        raise_if_cancelled()
        how = {"add_special": body.add_special and not i, "parse_special": body.parse_special}
        tokens += engine.tokenize(part, **how) if isinstance(part, str) else [part]
    if not body.with_pieces:
        return tokens
    pieces = zip(tokens, engine.token_bytes(tokens), strict=True)
    return [{"id": token, "piece": _text_or_bytes(piece)} for token, piece in pieces]


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
