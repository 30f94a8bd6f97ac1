"""The HTTP dialects. Each is a translation to chat's request type, and from its event stream."""

from fastapi import FastAPI

from paceline.server.api import openai
from paceline.server.api.errors import error_response, install_handlers
from paceline.server.chat import Chat

__all__ = ["error_response", "install"]


def install(app: FastAPI) -> None:
    """Needs `app.state.pool` and `app.state.settings`, and adds `app.state.chat`."""
    app.state.chat = Chat(app.state.pool, app.state.settings)
    install_handlers(app)
    for router in openai.routers:
        app.include_router(router)
