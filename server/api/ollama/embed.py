"""/api/embed, and the older /api/embeddings."""

import time

from fastapi import APIRouter, Request, Response
from pydantic import Field

from paceline.server.api.ollama.common import LoadingBody, nanoseconds
from paceline.server.api.transport import JsonRoute, chat_of, json_response, while_connected
from paceline.server.chat.embeddings import Embedded, embed

router = APIRouter(route_class=JsonRoute, tags=["Ollama"])


class EmbedBody(LoadingBody):
    input: str | list[str] = Field(default_factory=list)
    truncate: bool = True
    dimensions: int = Field(0, ge=0, description="0 is all.")


class PromptBody(LoadingBody):
    prompt: str = ""


async def _embed(
    http: Request, body: LoadingBody, texts: str | list[str], *, truncate: bool = True, dimensions: int = 0
) -> Embedded:
    chat, served = chat_of(http), body.served(http)
    inputs = [texts] if texts and isinstance(texts, str) else list(texts)
    work = embed(chat, served.name, inputs, truncate=truncate, dimensions=dimensions or None)
    embedded = await while_connected(http, work)
    body.keep(chat.pool, served)
    return embedded


@router.post("/api/embed")
async def ollama_embed(http: Request, body: EmbedBody) -> Response:
    began = time.monotonic()
    embedded = await _embed(http, body, body.input, truncate=body.truncate, dimensions=body.dimensions)
    reply = {
        "model": body.model or embedded.model,
        "embeddings": embedded.as_lists(),
        "total_duration": nanoseconds(time.monotonic() - began),
        "prompt_eval_count": embedded.tokens,
    }
    return json_response(reply)


@router.post("/api/embeddings")
async def ollama_embeddings(http: Request, body: PromptBody) -> Response:
    embedded = await _embed(http, body, body.prompt)
    return json_response({"embedding": next(iter(embedded.as_lists()), [])})
