"""`paceline doctor`."""

from pathlib import Path
from typing import Annotated

import typer

from paceline.cli.options import ChatTemplate, Config, DraftModel, ModelDir, Node, Quantize

_REPORT = "paceline-report.json"
_COLOURS = {"ok": "green", "warning": "yellow", "error": "red"}


def doctor(
    model: Annotated[
        str | None,
        typer.Option(metavar="HUB_ID_OR_FOLDER", help="The model to check, named as for `paceline serve`."),
    ] = None,
    draft_model: DraftModel = None,
    model_dir: ModelDir = None,
    quantize: Quantize = None,
    chat_template: ChatTemplate = None,
    node: Node = None,
    config: Config = None,
    report: Annotated[
        bool,
        typer.Option("--report", help=f"Also test and time the model, and write {_REPORT} for a bug report."),
    ] = False,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Where --report writes instead.")
    ] = None,
) -> None:
    """Find what is wrong with this installation, and say how to fix it.

    It checks the device, kernels, memory, settings, nodes, models and drafters. It downloads nothing, and
    exits with status 1 if it finds an error.
    """
    from paceline.cli.checks import examine
    from paceline.cli.report import write_report

    flags = {"model": model, "draft_model": draft_model, "model_dir": model_dir, "quantize": quantize}
    given, findings = flags | {"chat_template": chat_template, "node": node}, []
    for finding in examine(given, config):
        findings.append(finding)
        level = typer.style(f"{finding.level:8}", fg=_COLOURS[finding.level])
        lines = [*finding.text.splitlines(), *([f"Fix: {finding.fix}"] if finding.fix else [])]
        typer.echo(f"{level}{finding.topic:10}" + f"\n{'':18}".join(lines))
    levels = [finding.level for finding in findings]
    typer.echo(f"\n{levels.count('error')} error(s), {levels.count('warning')} warning(s)")
    if report or output:
        write_report(output or Path(_REPORT), given, config, findings, typer.echo)
    raise typer.Exit(1 if "error" in levels else 0)
