"""Finding the server that is already running."""

from typing import Any

from paceline.client.endpoint import Endpoint
from paceline.client.errors import RequestError
from paceline.config.settings import ConfigError, Settings
from paceline.server.listener import local_url


async def running_server(settings: Settings, url: str | None = None) -> Endpoint | None:
    """The Paceline at `url`, or else the one that these settings describe, if it is up."""
    if url is None:
        if not settings.port:
            return None
        url = local_url(settings.host, settings.port)
        stranger = Endpoint(url)  # another program may have the port, and must not see the key
        try:
            health = await stranger.get("/health")
            if not isinstance(health, dict) or "models" not in health:
                return None
        except RequestError as error:
            if error.status != 503:  # one that is starting makes requests wait, or says why not
                return None
        finally:
            await stranger.close()
    return Endpoint(url, settings.api_key.get_secret_value() if settings.api_key else None)


async def loaded_models(settings: Settings, url: str | None) -> list[dict[str, Any]]:
    if (endpoint := await running_server(settings, url)) is None:
        where = local_url(settings.host, settings.port)
        raise ConfigError(
            f"No Paceline is running at {where}. Start one with `paceline serve`, or give --url"
        )
    try:
        status = await endpoint.get("/admin/api/models")
    finally:
        await endpoint.close()
    return [model for model in status["models"] if model["state"] not in ("unloaded", "failed")]
