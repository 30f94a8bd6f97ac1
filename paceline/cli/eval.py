"""`paceline eval`."""

import itertools
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from paceline.cli.measuring import (
    Ablate,
    ApiKey,
    MeasuringCommand,
    Swap,
    download,
    progress_bar,
    run,
    serve_flags,
    show,
    split,
)
from paceline.config.settings import ConfigError

Command = MeasuringCommand
_COMPARING = ("model", "against", "data", "limit", "output")


class Thinking(StrEnum):
    OFF = "off"
    ON = "on"
    BOTH = "both"


def _compare(
    context: typer.Context,
    models: list[str],
    against: str,
    data: list[str],
    limit: int | None,
    output: Path | None,
) -> None:
    from paceline.cli.comparing import compare, save_qualities, show_qualities
    from paceline.config.load import load_settings

    words = [part for word in context.args for part in word.split("=", 1)]
    flags = dict(itertools.zip_longest(words[::2], words[1::2], fillvalue=""))
    unused = [flag for flag in flags if flag not in ("--quantize", "--config", "--threads")]
    for option in context.command.params:
        source = context.get_parameter_source(str(option.name))
        if option.name not in _COMPARING and source and source.name == "COMMANDLINE":
            unused.append(option.opts[0])
    if unused:
        raise ConfigError(f"{unused[0]} does not apply with --against, which starts no server")
    config = Path(flags.pop("--config")) if "--config" in flags else None
    settings = load_settings({flag.removeprefix("--"): value for flag, value in flags.items()}, config)
    qualities = compare(settings, against, models, [*map(Path, data)], limit)
    show_qualities(against, qualities)
    if output:
        save_qualities(output / "divergence.json", against, qualities)


def eval(
    context: typer.Context,
    model: Annotated[list[str], Option(help="A Hub id or a folder; with --url, the server's name for it.")],
    benchmark: Annotated[
        list[str] | None,
        Option(
            metavar="NAME...",
            help="mmlu, mmlu_pro, truthfulqa, arc_challenge, mathqa, gsm8k, humaneval, mbpp, livecodebench, "
            "bbq, safetybench or bfcl. NAME=N sets a limit for one.",
        ),
    ] = None,
    output: Annotated[
        Path | None, Option(metavar="DIR", help="The folder for results. A run resumes from it.")
    ] = None,
    against: Annotated[
        str | None,
        Option(
            metavar="MODEL",
            help="In place of benchmarks, measure each model's KL divergence from this one, on --data.",
        ),
    ] = None,
    url: Annotated[str | None, Option(help="Use this running server instead of starting one.")] = None,
    data: Annotated[
        list[str] | None,
        Option(
            metavar="PATH",
            help="A file or folder to use instead of the download; NAME=PATH for one of several.",
        ),
    ] = None,
    limit: Annotated[
        int | None, Option(min=1, help="The size of each benchmark's sample; all by default.")
    ] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="The longest answer, thinking included.")] = None,
    thinking: Annotated[Thinking, Option(help="Which thinking modes to run.")] = Thinking.OFF,
    ablate: Ablate = None,
    temperature: Annotated[float, Option(min=0)] = 0.0,
    seed: Annotated[int, Option(help="Chooses the sample, and seeds the answers.")] = 0,
    parallel: Annotated[int, Option(min=1, help="Questions in flight at once.")] = 4,
    allow_code_execution: Annotated[
        bool, Option("--allow-code-execution", help="Run the code that the model writes, to score it.")
    ] = False,
    restart: Annotated[bool, Option("--restart", help="Discard this run's saved answers.")] = False,
    swap: Swap = None,
    api_key: ApiKey = None,
) -> None:
    """Measure accuracy on public benchmarks, or how close a quantised model is to its original.

    Any other flag, such as --deterministic or --draft-model, goes to `paceline serve`.
    """
    if against:
        _compare(context, model, against, data or [], limit, output)
        return
    if not benchmark or not output:
        raise ConfigError("give --benchmark and --output, or --against to compare checkpoints")
    from paceline.client.accuracy import matrix, tables
    from paceline.client.accuracy.plan import Plan, read_servers, read_tasks
    from paceline.client.accuracy.results import Result
    from paceline.client.accuracy.sandbox import isolator

    tasks = read_tasks(split(benchmark), limit, data or (), allow_code=allow_code_execution)
    flags = serve_flags(context, ablating=bool(ablate and not url))
    servers = read_servers(model, url, api_key, flags, ablating=bool(ablate))
    modes = [False, True] if thinking is Thinking.BOTH else [thinking is Thinking.ON]
    plan = Plan(
        servers, tasks, modes, output, ablate or (), max_tokens, temperature, seed, parallel, swap, restart
    )
    if any(task.benchmark.runs_code for task in tasks) and not isolator():
        typer.echo(
            "This system cannot take the network away from generated code; it will run with it.", err=True
        )

    with matrix.exclusive(output):
        models = matrix.prepare(plan)
        download(servers)
        groups = [[sheet.result for sheet in cell.values()] for cells in models for cell in cells]
        results = [result for group in groups for result in group]

        async def answer() -> None:
            await matrix.check_names(plan)
            if saved := sum(len(result.questions) for result in results):
                typer.echo(f"Resuming: {saved} answers are already in {output}.", err=True)
            with progress_bar() as bar:
                task = bar.add_task(
                    "starting", total=sum(result.planned for result in results), completed=saved
                )

                def advance(result: Result) -> None:
                    bar.update(task, advance=1, description=f"{result.model_id}, {result.benchmark}")

                for cells in models:
                    await matrix.run_model(cells, plan, bar.console.print, advance)

        run(answer(), f"Stopped. The answers so far are in {output}; the same command resumes.")

    show(tables.comparison(results))
    if ablate:
        show(tables.ablation(groups))
    for remark in tables.remarks(results):
        typer.echo(remark)
    typer.echo(f"Results are in {output}.")
    if errors := sum(result.errors for result in results):
        typer.echo(
            f"Error: the server refused {errors} of the questions; resuming asks them again.", err=True
        )
        raise typer.Exit(1)
