"""The server for a command that talks to a model: the one named, the one running, or one of its own."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import quote

import typer

from paceline.cli.running import running_server
from paceline.client.endpoint import Endpoint
from paceline.client.errors import RequestError
from paceline.config.load import load_settings, nearest
from paceline.config.locations import is_hub_id, model_id
from paceline.config.settings import ConfigError, Settings


@contextlib.contextmanager
def connected(
    runner: asyncio.Runner,
    *,
    url: str | None,
    api_key: str | None,
    model: str | None,
    config: Path | None,
    drafters: Sequence[str] = (),
    quantize: str | None = None,
) -> Iterator[Endpoint]:
    """Its `model` is set. A server that was started for it ends with the block."""
    own = {"--draft-model": drafters, "--quantize": quantize, "--config": config}
    if url and (given := [flag for flag, value in own.items() if value]):
        raise ConfigError(f"Leave out {' and '.join(given)}: settings do not apply to the server at --url")
    with contextlib.ExitStack() as stack:
        endpoint = Endpoint(url, api_key, model) if url else None
        if endpoint is None and not (drafters or quantize):
            endpoint = runner.run(_running(load_settings({"api_key": api_key}, config), model))
        if endpoint is None:
            endpoint = stack.enter_context(_private(model, list(drafters), quantize, config))
        stack.callback(lambda: runner.run(endpoint.close()))
        if endpoint.model is None:
            if not (listing := runner.run(endpoint.models())):
                raise ConfigError(f"{endpoint.url} has no models")
            endpoint.model = listing[0]["id"]
        yield endpoint


async def _running(settings: Settings, model: str | None) -> Endpoint | None:
    """The Paceline that these settings describe, if it is up and has the model."""
    if (endpoint := await running_server(settings)) is None:
        return None
    names = [entry["id"] for entry in await endpoint.models()]
    if model is not None:
        endpoint.model = next((name for name in (model, model_id(model)) if name in names), None)
        if endpoint.model is None and is_hub_id(model):  # in another letter case, say, or with no tag
            with contextlib.suppress(RequestError):
                endpoint.model = (await endpoint.get(f"/v1/models/{quote(model)}"))["id"]
        if endpoint.model is None:
            hint = f" The nearest is {close}." if (close := nearest(model, names)) else ""
            typer.echo(f"The server at {endpoint.url} does not have {model}.{hint}", err=True)
            await endpoint.close()
            return None
    return endpoint


@contextlib.contextmanager
def _private(
    model: str | None, drafters: list[str], quantize: str | None, config: Path | None
) -> Iterator[Endpoint]:
    from paceline.cli.private import private_server
    from paceline.server.pool import hub
    from paceline.server.pool.sections import model_behind, only_default
    from paceline.server.pool.survey import Survey

    name = None
    # A profile or `<id>:no-think` is a name to ask for, and its model is the one to load.
    if model and (behind := model_behind(load_settings(config=config), model)) != model:
        name, model = model, behind
    flags = {"model": model, "draft_model": drafters, "quantize": quantize}
    survey = Survey(only_default(load_settings(flags, config)))
    if survey.mistakes:
        raise ConfigError("\nError: ".join(survey.mistakes))
    for hub_id in survey.downloads:
        hub.fetch_tower(hub_id, hub.fetch(hub_id))

    given = [("--model", model), ("--quantize", quantize), ("--config", config)]
    given += [("--draft-model", drafter) for drafter in drafters]
    typer.echo("Starting a server for this session...", err=True)
    with private_server(*(f"{flag}={value}" for flag, value in given if value)) as server:
        for line in server.log().splitlines():
            if warning := line.partition(" WARNING ")[2]:
                typer.echo(f"Warning: {warning}", err=True)
        yield Endpoint(server.url, server.api_key, name)
