"""OpenAI's chat completions, completions and models."""

from paceline.server.api.openai import chat, completions, models

routers = (chat.router, completions.router, models.router)
