"""`paceline bench`."""

import json
import secrets
import sys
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

Command = MeasuringCommand


def bench(
    context: typer.Context,
    model: Annotated[
        str | None, Option(help="The model to start a server for: a Hub id or a folder.")
    ] = None,
    url: Annotated[
        list[str] | None,
        Option(metavar="NAME=URL#MODEL", help="A running server to compare. NAME= and #MODEL are optional."),
    ] = None,
    ablate: Ablate = None,
    variant: Annotated[
        list[str] | None, Option(metavar="NAME=FLAGS", help="Compare a server with these flags added.")
    ] = None,
    mlx_lm: Annotated[bool, Option("--mlx-lm", help="Compare mlx_lm.server on the same model.")] = False,
    full: Annotated[
        bool,
        Option("--full", help="Add --ablate drafting and verify; on a Mac, --no-wired-memory and --mlx-lm."),
    ] = False,
    work: Annotated[
        list[str] | None,
        Option(
            metavar="KIND...",
            help="What to time: decode, short, edit, prefill, streams, beside, cache, requests or verify.",
        ),
    ] = None,
    requests: Annotated[
        list[Path] | None,
        Option(metavar="FILE...", help="Your own requests, as JSON Lines, JSON, CSV or .txt."),
    ] = None,
    limit: Annotated[int | None, Option(min=1, help="Use only the first so many of your requests.")] = None,
    reuse: Annotated[bool, Option("--reuse", help="Let your requests gain from those before them.")] = False,
    runs: Annotated[int, Option(min=1, help="How often each kind of work is repeated.")] = 3,
    tokens: Annotated[int, Option(min=2, help="The length of an answer.")] = 200,
    prompt_tokens: Annotated[
        int, Option(min=1, help="The rough length of a prompt in prefill and cache.")
    ] = 512,
    streams: Annotated[list[int] | None, Option(min=1, help="Concurrent streams; 4 by default.")] = None,
    temperature: Annotated[
        float | None, Option(min=0, help="The temperature. By default 0, or what your request says.")
    ] = None,
    thinking: Annotated[
        bool, Option("--enable-thinking/--no-enable-thinking", help="Ask for thinking.")
    ] = False,
    seed: Annotated[
        int | None, Option(help="Repeat an earlier run's prompts. By default they are new.")
    ] = None,
    swap: Swap = None,
    api_key: ApiKey = None,
    json_file: Annotated[
        Path | None,
        Option("--json", metavar="FILE", help="Write every figure and reply as JSON; - is stdout."),
    ] = None,
) -> None:
    """Compare speed over HTTP, in interleaved runs.

    Any other flag, such as --quantize or --draft-model, goes to `paceline serve`.
    """
    from paceline.client.errors import EvalError
    from paceline.client.files import replace_file
    from paceline.client.servers import ServerGroup, Variant
    from paceline.client.speed import lineup, report
    from paceline.client.speed.requests import load_requests
    from paceline.client.speed.runner import Measurements, measure
    from paceline.client.speed.works import Sizes, choose_works

    flags = serve_flags(context, ablating=bool(ablate or full))
    bodies = load_requests(requests or ())[:limit]
    works = choose_works(split(work), own_requests=bool(bodies), full=full)
    if (limit or reuse) and not bodies:
        raise EvalError("--limit and --reuse go with --requests")
    needs_own = bool(flags or ablate or variant or mlx_lm or full or "verify" in works)
    if not model and (needs_own or not url):
        raise EvalError("name a model to start a server for with --model, or compare only servers with --url")
    to_stdout = str(json_file) == "-"
    if json_file and (json_file.is_dir() or not json_file.parent.is_dir()):
        raise EvalError(f"cannot write {json_file}: it must be a file in a folder that exists")
    seed = secrets.randbelow(10**6) if seed is None else seed
    sizes = Sizes(runs, tokens, prompt_tokens, streams or [4], temperature, thinking, reuse, seed)
    base = Variant("paceline", model, flags)
    own = lineup.own_variants(base, ablate or (), variant or (), mlx_lm=mlx_lm, full=full) if model else []
    parts: list[Measurements] = []

    async def compare() -> None:
        peers = [await lineup.peer(text, model, api_key) for text in url or ()]
        running = any(serves_model for _, serves_model in peers) and not needs_own
        download([] if running else own)
        groups = [
            ([*([] if running else own), *(peer for peer, _ in peers)], [w for w in works if w != "verify"])
        ]
        if "verify" in works:
            groups.append((lineup.verify_variants(base), ["verify"]))
        with progress_bar() as bar:
            task = bar.add_task("starting", total=sum(len(vs) * len(ws) * runs for vs, ws in groups))

            def advance(text: str) -> None:
                bar.update(task, advance=1, description=text)

            for variants, kinds in groups:
                if kinds:
                    async with ServerGroup(variants, swap, bar.console.print) as servers:
                        parts.append(await measure(servers, kinds, sizes, bodies, advance))

    try:
        run(compare(), "Stopped.")
    finally:  # what is complete is shown, even if a later part fails
        if parts and not to_stdout:
            typer.echo(f"{report.machine()}\nInterleaved runs: {runs}. Seed: {seed}.\n")
            for found in parts:
                typer.echo("\n".join(f"- {name}: {text}" for name, text in report.describe(found).items()))
                show(report.table(found))
                typer.echo("".join(f"{remark}\n" for remark in report.remarks(found)))
    if json_file:
        content = json.dumps(report.document(parts, sizes), indent=1) + "\n"
        if to_stdout:
            sys.stdout.write(content)
        else:
            replace_file(json_file, content.encode())
