"""`paceline launch`."""

import asyncio
import logging
import os
import shutil
import signal
import subprocess
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote, urlsplit

import typer
from typer import Argument
from typer.core import TyperCommand

from paceline.cli.options import Config, ServedModel, ServerKey, ServerUrl

if TYPE_CHECKING:
    from paceline.cli.agents import Connection
    from paceline.client.endpoint import Endpoint

_OWN_OPTIONS = ("--model", "--url", "--api-key", "--config")


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Hands on unknown words untouched. Click's own way would find our -h in a client's `-chello`."""
        ours, theirs, words = [], list[str](), iter(args)
        for word in words:
            if word == "--":
                theirs += words
            elif word in ctx.help_option_names or word.partition("=")[0] in _OWN_OPTIONS:
                ours.append(word)
                if word in _OWN_OPTIONS:
                    if (value := next(words, None)) is None:
                        return super().parse_args(ctx, ours)  # which says what is missing
                    ours.append(value)
            else:
                theirs.append(word)
        return super().parse_args(ctx, [*ours, "--", *theirs])


def launch(
    client: Annotated[str, Argument(metavar="CLIENT", help="claude, codex or opencode.")],
    arguments: Annotated[
        list[str] | None,
        Argument(
            metavar="[ARGUMENTS]...",
            help="These go to the client. After `--`, so do options that are named like those below.",
        ),
    ] = None,
    model: ServedModel = None,
    url: ServerUrl = None,
    api_key: ServerKey = None,
    config: Config = None,
) -> None:
    """Start Claude Code, Codex or OpenCode on a local model, leaving its config files alone."""
    from paceline.cli.agents import AGENTS
    from paceline.cli.connecting import connected
    from paceline.config.settings import ConfigError

    if (agent := AGENTS.get(client)) is None:
        raise ConfigError(f"{client!r} is not a client that can be launched. Choose from {', '.join(AGENTS)}")
    if (program := shutil.which(client)) is None:
        raise ConfigError(
            f"{agent.title} is not installed: there is no `{client}` on PATH. "
            f"Install it with `npm install -g {agent.package}`"
        )
    logging.getLogger("paceline").setLevel(logging.WARNING)

    with (
        asyncio.Runner() as runner,
        connected(runner, url=url, api_key=api_key, model=model, config=config) as endpoint,
    ):
        to = runner.run(_connection(endpoint))
        words, environment = agent.invoke(to, arguments or [], os.environ)
        if endpoint.local:
            environment |= _unproxied(to.url)
        typer.echo(f"Starting {agent.title} on {to.model} at {to.url}.", err=True)
        if to.context < agent.least_context:
            typer.echo(
                f"Warning: {to.model} has a context of {to.context:,} tokens, and {agent.title} needs about "
                f"{agent.least_context:,} to work well. Raise max_context, or choose another --model.",
                err=True,
            )
        try:
            status = _run([program, *words], environment)
        except OSError as error:
            raise ConfigError(f"{program} could not be started: {error.strerror}") from None
    raise typer.Exit(status)


async def _connection(endpoint: "Endpoint") -> "Connection":
    """Asking for the model also tries the key, and a client would report either mistake less clearly."""
    from paceline.cli.agents import Connection
    from paceline.config.settings import ConfigError

    assert endpoint.model is not None
    entry = await endpoint.get(f"/v1/models/{quote(endpoint.model)}")
    if not isinstance(entry, dict) or not isinstance(context := entry.get("max_model_len"), int):
        raise ConfigError(f"{endpoint.url} does not give the context size of {endpoint.model}")
    # With no key at all, a client would ask for a login, or send the one that it has.
    return Connection(endpoint.url, endpoint.api_key or "none", endpoint.model, context)


def _unproxied(url: str) -> dict[str, str]:
    """A proxy cannot reach this machine's loopback. Clients differ in which spelling they read."""
    names = ("NO_PROXY", "no_proxy")
    hosts = [host for name in names for host in os.environ.get(name, "").split(",") if host]
    value = "*" if "*" in hosts else ",".join(dict.fromkeys([*hosts, urlsplit(url).hostname or ""]))
    return dict.fromkeys(names, value)


def _run(command: list[str], environment: dict[str, str]) -> int:
    """The exit status as a shell gives it. We outlast the client, since a private server ends with us."""
    with subprocess.Popen(command, env=environment) as process:
        # The terminal sends its keys' signals to the client too, which decides what they mean.
        before = {key: signal.signal(key, signal.SIG_IGN) for key in (signal.SIGINT, signal.SIGQUIT)}
        for ending in (signal.SIGTERM, signal.SIGHUP):
            before[ending] = signal.signal(ending, lambda number, _: process.send_signal(number))
        try:
            status = process.wait()
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
    return 128 - status if status < 0 else status
