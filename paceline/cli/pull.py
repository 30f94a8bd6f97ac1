"""`paceline pull`."""

import os
import signal
from typing import Annotated

import typer

from paceline.cli.options import Config


def pull(
    hub_ids: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[HUB_ID]...",
            help="A model on Hugging Face: OWNER/NAME[/SUBFOLDER][:TAG][@REVISION]."
            " Default: those that the settings name, if they are missing.",
        ),
    ] = None,
    config: Config = None,
    in_lines: Annotated[bool, typer.Option("--in-lines", hidden=True, help="Progress for a server.")] = False,
) -> None:
    """Download or update models and drafters, in the Hugging Face cache.

    A running server serves them at once.
    """
    from paceline.config.load import load_settings
    from paceline.config.settings import ConfigError
    from paceline.server.pool.hub import abandon
    from paceline.server.pool.survey import Survey

    problems = []
    if not hub_ids:
        survey = Survey(load_settings(config=config))
        hub_ids, problems = survey.downloads, survey.mistakes
        if not hub_ids and not problems:
            typer.echo("Every model that the settings name is already here.")
    elif config:
        raise ConfigError("Give Hub ids or --config, not both")
    before = {number: signal.signal(number, abandon) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        for hub_id in hub_ids:
            try:
                typer.echo(_pull(hub_id, in_lines))
            except ConfigError as error:  # the others are still worth having
                problems.append(str(error))
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if problems:
        raise ConfigError("\nError: ".join(problems))


def _say_progress(done: int, total: int) -> None:
    print(f"Downloaded {done} of {total} bytes", flush=True)


def _pull(name: str, in_lines: bool) -> str:
    from paceline.config import locations
    from paceline.config.checkpoint import read_checkpoint
    from paceline.config.settings import ConfigError
    from paceline.config.values import format_bytes
    from paceline.server.pool import hub

    hub_id = locations.from_address(name)
    if not locations.is_hub_id(hub_id):
        here = os.path.exists(name) or locations.in_ollama(name)
        if here:
            raise ConfigError(f"{name} is here already")
        raise ConfigError(
            f"{name} is not a Hub id such as owner/name. Paceline downloads from Hugging Face, not from"
            " Ollama's library: find the model at https://huggingface.co/models"
        )
    hub.fetch_tower(hub_id, place := hub.download(hub_id, _say_progress if in_lines else None))
    checkpoint = read_checkpoint(place)
    size = format_bytes(checkpoint.size)
    flags = "--model ITS_TARGET --draft-model" if checkpoint.drafter else "--model"
    use = (
        f"paceline chat --model {hub_id}\n  " if checkpoint.task == "chat" and not checkpoint.drafter else ""
    )
    return f"{hub_id}: {size} in {checkpoint.path}\n  {use}paceline serve {flags} {hub_id}"
