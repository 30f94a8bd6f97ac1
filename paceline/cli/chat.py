"""`paceline chat`."""

import asyncio
import contextlib
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from paceline.cli.options import Config, DraftModel, Quantize

if TYPE_CHECKING:
    from paceline.client.endpoint import Endpoint
    from paceline.config.settings import Settings


def chat(
    prompt: Annotated[
        list[str] | None, Argument(metavar="[PROMPT]...", help="Answer this and exit. `-` is standard input.")
    ] = None,
    model: Annotated[str | None, Option(metavar="NAME", help="A served name, a Hub id or a folder.")] = None,
    url: Annotated[
        str | None, Option("--url", metavar="URL", help="Default: the running server, or else a private one.")
    ] = None,
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar="PACELINE_API_KEY", help="The server's key.")
    ] = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="The system message.")] = None,
    temperature: Annotated[float | None, Option(metavar="T")] = None,
    max_tokens: Annotated[int | None, Option(metavar="N", help="Of each answer.")] = None,
    enable_thinking: Annotated[bool | None, Option("--enable-thinking/--no-enable-thinking")] = None,
    draft_model: DraftModel = None,
    quantize: Quantize = None,
    config: Config = None,
) -> None:
    """Talk to a model in the terminal."""
    from paceline.cli.conversation import Conversation
    from paceline.client.endpoint import Endpoint
    from paceline.config.load import load_settings
    from paceline.config.settings import ConfigError

    if url and (draft_model or quantize or config):
        raise ConfigError("--draft-model, --quantize and --config do not apply to the server at --url")
    words = prompt or ([] if sys.stdin.isatty() else ["-"])
    text = " ".join(
        sys.stdin.buffer.read().decode(errors="replace") if word == "-" else word for word in words
    )
    if words and not text.strip():
        raise ConfigError("The prompt is empty")
    logging.getLogger("paceline").setLevel(logging.WARNING)

    with asyncio.Runner() as runner, contextlib.ExitStack() as stack:
        endpoint = Endpoint(url, api_key, model) if url else None
        if endpoint is None and not (draft_model or quantize):
            endpoint = runner.run(_running(load_settings({"api_key": api_key}, config), model))
        if endpoint is None:
            endpoint = stack.enter_context(_private(model, draft_model or [], quantize, config))
        stack.callback(lambda: runner.run(endpoint.close()))
        if endpoint.model is None:
            if not (listing := runner.run(endpoint.models())):
                raise ConfigError(f"{endpoint.url} has no models")
            endpoint.model = listing[0]["id"]

        fields = {"temperature": temperature, "max_tokens": max_tokens}
        conversation = Conversation(runner, endpoint, system, fields, enable_thinking)
        if words:
            conversation.say(text)
        else:
            conversation.run()


async def _running(settings: "Settings", model: str | None) -> "Endpoint | None":
    """The Paceline that these settings describe, if it is up and has the model."""
    from paceline.cli.running import running_server
    from paceline.config.locations import model_id

    if (endpoint := await running_server(settings)) is None:
        return None
    names = [entry["id"] for entry in await endpoint.models()]
    if model is not None:
        endpoint.model = next((name for name in (model, model_id(model)) if name in names), None)
        if endpoint.model is None:
            typer.echo(f"The server at {endpoint.url} does not have {model}.", err=True)
            await endpoint.close()
            return None
    return endpoint


@contextlib.contextmanager
def _private(
    model: str | None, drafters: list[str], quantize: str | None, config: Path | None
) -> Iterator["Endpoint"]:
    from paceline.cli.private import private_server
    from paceline.client.endpoint import Endpoint
    from paceline.config.load import load_settings
    from paceline.config.settings import ConfigError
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
    typer.echo("Starting a server for this chat...", err=True)
    with private_server(*(f"{flag}={value}" for flag, value in given if value)) as server:
        for line in server.log().splitlines():
            if warning := line.partition(" WARNING ")[2]:
                typer.echo(f"Warning: {warning}", err=True)
        yield Endpoint(server.url, server.api_key, name)
