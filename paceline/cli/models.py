"""`paceline models`."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from paceline.cli.options import Config, ModelDir

if TYPE_CHECKING:
    from paceline.server.pool.library import Row


def models(
    config: Config = None,
    model_dir: ModelDir = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with each model's path.")] = False,
) -> None:
    """List the models and drafters on this machine, the served ones first."""
    import logging

    from paceline.config.load import load_settings
    from paceline.config.settings import ConfigError
    from paceline.server.pool.library import Row, other_rows, served_rows
    from paceline.server.pool.survey import Survey

    settings = load_settings({"model_dir": model_dir}, config)
    logging.getLogger("paceline").setLevel(logging.ERROR)  # the rows say what the catalog would warn of
    survey = Survey(settings)
    catalog = survey if survey.mistakes else survey.rescanned()  # downloaded models come with a rescan
    rows = [row for row in served_rows(catalog, survey.budget) if row.name not in survey.missing]
    for name, wanted in survey.missing.items():
        rows.append(Row(name, "not downloaded", problem=f"`paceline pull` downloads {', '.join(wanted)}"))
    rows += list(other_rows(settings, rows))
    if as_json:
        typer.echo(json.dumps([asdict(row) for row in rows], indent=2))
    else:
        _print(rows)
    if survey.mistakes:
        raise ConfigError("\nError: ".join(survey.mistakes))


def _print(rows: list["Row"]) -> None:
    from paceline.cli.tables import print_table
    from paceline.config.values import format_bytes

    numbers = ("size", "bits", "context")
    cells = (
        (
            row.name,
            row.kind,
            row.size_bytes and format_bytes(row.size_bytes),
            row.bits,
            row.context,
            row.state,
        )
        for row in rows
    )
    print_table(["name", "kind", *numbers, "state"], numbers, cells)
    notes = [
        f"{row.name}{link} {text}"
        for row in rows
        for link, text in (
            (" drafts with", ", ".join(row.drafters)),
            (" also answers as", ", ".join(row.other_names)),
            (":", row.problem),
        )
        if text
    ]
    if notes:
        typer.echo("\n" + "\n".join(notes))
