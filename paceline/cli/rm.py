"""`paceline rm`."""

import sys
from typing import Annotated

import typer

from paceline.cli.options import Config, ModelDir


def rm(
    names: Annotated[list[str], typer.Argument(metavar="MODEL...", help="As `paceline models` lists them.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    config: Config = None,
    model_dir: ModelDir = None,
) -> None:
    """Delete downloaded models. It asks first.

    It never deletes from your own folders, or from Ollama's or LM Studio's. A running server notices.
    """
    from paceline.config.files import printable
    from paceline.config.load import load_settings
    from paceline.config.settings import ConfigError
    from paceline.config.values import format_bytes
    from paceline.server.pool.removal import plan_removal

    settings = load_settings({"model_dir": model_dir}, config)
    names = list({plan_removal(name, settings).path: name for name in names}.values())  # a mistake stops all
    for name in names:
        removal = plan_removal(name, settings)  # again: two may share a repository
        what = printable(f"{removal.name} ({format_bytes(removal.nbytes)})")
        typer.echo("\n".join([printable(f"{removal.name} is in {removal.path}"), *removal.notes]))
        try:
            agreed = yes or typer.confirm(f"Delete {what}?")
        except typer.Abort:
            if sys.stdin.isatty():
                raise
            raise ConfigError("Nobody is there to ask, so nothing is deleted. Add --yes") from None
        if agreed:
            removal.run()
        typer.echo(f"Deleted {what}." if agreed else "It is kept.")
