"""Every failure, in the shape of the dialect that was spoken."""

from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from paceline.server.api.transport import json_response
from paceline.server.errors import ApiError

_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}
_MOST_CHARS = 8000
THREAD_UNSUPPORTED = "thread_unsupported_request"


def openai_error(error: ApiError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else _OPENAI_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def anthropic_error(error: ApiError) -> dict[str, Any]:
    kind = _ANTHROPIC_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    # Claude Code shortens the conversation when it reads Anthropic's words for this.
    lead = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    details = {"details": {"error_code": error.code}} if error.code else {}
    return {"type": "error", "error": {"type": kind, "message": lead + error.message, **details}}


def ollama_error(error: ApiError) -> dict[str, Any]:
    return {"error": error.message}


# By the beginning of the path. Any other path gets OpenAI's shape.
_SHAPES: dict[str, Callable[[ApiError], dict[str, Any]]] = {
    "/v1/messages": anthropic_error,
    "/messages": anthropic_error,
    "/api/": ollama_error,
}


def error_response(path: str, error: ApiError) -> Response:
    shape = next((shape for prefix, shape in _SHAPES.items() if path.startswith(prefix)), openai_error)
    if len(error.message) > _MOST_CHARS:  # it quotes the request
        error.message = error.message[:_MOST_CHARS] + "..."
    return json_response(shape(error), status=error.status, headers=error.headers)


def install_handlers(app: FastAPI) -> None:
    async def handle(request: Request, error: Exception) -> Response:
        return error_response(request.url.path, _as_api_error(request, error))

    for kind in (ApiError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, handle)


def _as_api_error(request: Request, error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case RequestValidationError():
            return _invalid(error)
        case HTTPException():
            message = f"{error.detail}: {request.method} {request.url.path}"
            return ApiError(error.status_code, message, headers=dict(error.headers or {}))
    return ApiError(500, f"The server failed unexpectedly ({type(error).__name__}). Its log has the details.")


def _invalid(error: RequestValidationError) -> ApiError:
    """A union gives one complaint for each member; the one that got furthest into the value says most."""
    problems = [(_path(problem, error.body), problem["msg"]) for problem in error.errors()]
    first = problems[0][0]
    path, message = max((p for p in problems if p[0][: len(first)] == first), key=lambda p: len(p[0]))
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).lstrip(".")[:200]
    message = message.removeprefix("Value error, ")
    return ApiError(
        400, f"{param or 'The request body'}: {message}.", code="invalid_value", param=param or None
    )


def _path(problem: dict[str, Any], body: Any) -> list[str | int]:
    """The problem's place in the body, without the names of union members that pydantic puts between."""
    source, *steps = problem["loc"]
    if source != "body":
        return list(steps)
    path = []
    for position, step in enumerate(steps, 1):
        if (isinstance(body, dict) and step in body) or (isinstance(body, list) and isinstance(step, int)):
            body = body[step]
            path.append(step)
        elif problem["type"] == "missing" and position == len(steps):
            path.append(step)
    return path
