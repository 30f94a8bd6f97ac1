"""`paceline ps`."""

import json
from typing import Annotated, Any

import typer
from typer import Option

from paceline.cli.options import Config


def ps(
    url: Annotated[
        str | None,
        Option("--url", metavar="URL", help="The server to ask. Default: the one in the settings."),
    ] = None,
    api_key: Annotated[
        str | None, Option(metavar="KEY", help="The server's key. Or set PACELINE_API_KEY.")
    ] = None,
    config: Config = None,
    as_json: Annotated[bool, Option("--json", help="Print each model's whole status.")] = False,
) -> None:
    """List the models that the running server has in memory."""
    import asyncio
    import logging

    from paceline.cli.running import loaded_models
    from paceline.cli.tables import print_table
    from paceline.config.load import load_settings
    from paceline.config.values import format_bytes

    logging.getLogger("paceline").setLevel(logging.WARNING)
    models = asyncio.run(loaded_models(load_settings({"api_key": api_key}, config), url))

    def row(model: dict[str, Any]) -> list[object]:
        state = f"waiting to {model['pending']}" if model.get("pending") else model["state"]
        machines = f", on {len(model['machines'])} machines" if model.get("machines") else ""
        figures = (format_bytes(model["memory"]["total"]), model["max_context"], str(model["requests"]))
        return [
            model["id"],
            *figures,
            ", ".join(model["drafters"]),
            state + ", pinned" * model["pinned"] + machines,
        ]

    if as_json:
        typer.echo(json.dumps(models, indent=2))
    elif models:
        numbers = ("reserved", "context", "requests")
        print_table(["name", *numbers, "drafters", "state"], numbers, map(row, models))
    else:
        typer.echo("No model is loaded.")
