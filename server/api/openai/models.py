"""/v1/models."""

from typing import Any

from fastapi import APIRouter, Request

from paceline.server.api.transport import chat_of
from paceline.server.pool import Served

router = APIRouter(tags=["OpenAI"])


def _model(served: Served) -> dict[str, Any]:
    return {
        "id": served.name,
        "object": "model",
        "created": served.created,
        "owned_by": "paceline",
        "root": served.model_id,  # this and the next are vLLM's names, which some clients read
        "max_model_len": served.max_context,
    }


@router.get("/v1/models")
async def list_models(http: Request) -> dict[str, Any]:
    """Every name that `model` may hold: models, aliases and profiles."""
    data = [_model(served) for served in chat_of(http).pool.listing()]
    return {"object": "list", "data": data, "models": []}  # Codex cannot read a list that lacks `models`


@router.get("/v1/models/{model:path}")
async def retrieve_model(http: Request, model: str) -> dict[str, Any]:
    return _model(chat_of(http).pool.resolve(model))
