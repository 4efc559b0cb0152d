"""HTTP errors, each in the format of the API that was called."""

import logging
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from pyllmtp.errors import (
    ContextOverflowError,
    DecodeError,
    InvalidOptionError,
    PyllmtpError,
    SessionError,
    UnsupportedError,
)
from pyllmtp.server.request_log import log_refusal

logger = logging.getLogger("pyllmtp")
_TYPES = {  # by status: OpenAI's and llama-server's word, and Anthropic's
    401: ("authentication_error", "authentication_error"),
    403: ("permission_error", "permission_error"),
    404: ("not_found_error", "not_found_error"),
    413: ("invalid_request_error", "request_too_large"),
    500: ("server_error", "api_error"),
    501: ("not_supported_error", "api_error"),
    503: ("unavailable_error", "overloaded_error"),
}


def error_response(path: str, error: Exception) -> JSONResponse:
    status, body = error_body(path, error)
    headers = {"Retry-After": "1"} if status == 503 else getattr(error, "headers", None)
    return JSONResponse(body, status, headers)


def error_body(path: str, error: Exception) -> tuple[int, dict[str, Any]]:
    status, message = _explained(error)
    if not path.endswith(("/health", "/models")):  # which are polled while a model loads
        log_refusal(path, status, message)
    usual, anthropic = _TYPES.get(status, ("invalid_request_error",) * 2)
    # Agents compact their history when they see these words or codes.
    overflow = error if isinstance(error, ContextOverflowError) else None
    if path.startswith("/v1/messages"):
        if overflow:
            count, most = overflow.prompt_tokens, overflow.n_ctx - 1
            message = f"prompt is too long: {count} tokens > {most} maximum"
        return status, {"type": "error", "error": {"type": anthropic, "message": message}}
    kind = "exceed_context_size_error" if overflow else usual
    fields: dict[str, Any] = {"message": message, "type": kind}
    if path.startswith(("/v1/", "/chat/", "/responses")):
        fields |= {"param": None, "code": "context_length_exceeded" if overflow else None}
    else:
        fields["code"] = status
    if overflow:
        fields["message"] = (
            f"This model's maximum context length is {overflow.n_ctx} tokens, and the request "
            f"exceeds the available context size. {message}"
        )
        fields |= {"n_prompt_tokens": overflow.prompt_tokens, "n_ctx": overflow.n_ctx}
    return status, {"error": fields}


def _explained(error: Exception) -> tuple[int, str]:
    match error:
        case HTTPException():
            return error.status_code, error.detail
        case RequestValidationError():
            # A union gives an error for each member. The deepest is for the one the client meant.
            worst = max(error.errors(), key=lambda complaint: len(complaint["loc"]))
            parts = [f"{p!s:.80}" for p in worst["loc"][1:] if p != "str" and "[" not in str(p)]
            return (
                400,
                f"{'.'.join(parts) or 'The body'}: {worst['msg'].removeprefix('Value error, ')}.",
            )
        case UnsupportedError():
            return 501, str(error)
        case InvalidOptionError() | ContextOverflowError() | SessionError():
            return 400, str(error)
        case DecodeError():
            return 500, str(error)
        case PyllmtpError():
            is_closed = type(error) is PyllmtpError
            return 503, "The server is shutting down." if is_closed else str(error)
    logger.error("A request failed.", exc_info=error)
    return 500, "An internal error, which the server's log shows. Please report it."
