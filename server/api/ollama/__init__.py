"""Ollama's API."""

from paceline.server.api.ollama import answers, embed, models

routers = (answers.router, embed.router, models.router)
