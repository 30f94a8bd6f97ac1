"""OpenAI's Responses API."""

from paceline.server.api.responses.routes import router
from paceline.server.api.responses.store import Store

__all__ = ["Store", "router"]
