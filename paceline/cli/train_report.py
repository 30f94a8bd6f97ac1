"""What `paceline train` shows while it runs, and at its end."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

import msgspec
import typer
from rich import box, markup, progress
from rich.console import Console
from rich.table import Table

from paceline.cli.measuring import show
from paceline.engines.offline.training.job import Outcome, RunJob, Stopped

_LOG_EVERY_S = 30
_NOTICEABLE = 1.01  # a ratio of tokens per round


class Display:
    """A bar for each stage. Away from a terminal, a line now and then."""

    def __init__(self) -> None:
        self.stopping = False
        self._console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
        self.bars = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(20),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            progress.TextColumn("{task.fields[detail]}"),
            console=self._console,
            refresh_per_second=1,
            disable=not self._console.is_terminal,
        )
        self._stage, self._logged = "", 0.0

    @contextmanager
    def until_stopped(self) -> Iterator[None]:
        """Shows the bars. Ctrl-C sets `stopping`, which the work answers by raising Stopped."""

        def stop(number: int, _: object) -> None:
            self.stopping = True
            signal.signal(number, signal.SIG_DFL)  # a second one ends it at once

        handlers = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            with self.bars:
                yield
        except Stopped:
            self.say("Stopped. The same command resumes.")
            raise typer.Exit(130) from None
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def say(self, message: str) -> None:
        self._console.print(message)

    def advance(self, stage: str, share: float, detail: str = "") -> None:
        if begins := stage != self._stage:
            for task in self.bars.task_ids[-1:]:
                self.bars.update(task, completed=1)
            self.bars.add_task(stage, total=1, detail=detail)
            self._stage = stage
        self.bars.update(self.bars.task_ids[-1], completed=share, detail=detail)
        if self.bars.disable and (begins or time.monotonic() > self._logged + _LOG_EVERY_S):
            self.say(f"{stage}: {share:.0%}" + f", {detail}" * bool(detail))
            self._logged = time.monotonic()


def report(outcome: Outcome, job: RunJob, command: str) -> None:
    scores = sorted(outcome.scores, key=lambda score: score.group)
    rows = [
        score.group._asdict() | {k: v for k, v in asdict(score).items() if k != "group"} for score in scores
    ]
    document = {"version": 1, "model": job.spec.model_id, "kind": job.kind, **asdict(outcome), "scores": rows}
    (job.output / "training.json").write_bytes(msgspec.json.format(msgspec.json.encode(document)) + b"\n")

    typer.echo(
        f"Trained for {outcome.steps} steps: {outcome.epochs:.1f} passes over {outcome.tokens:,} tokens "
        f"in {outcome.answers:,} answers.\nTokens per round, drafting {outcome.depth}:"
    )
    table = Table("held out", "thinking", "prompts", "before", "after", "lookup", box=box.SIMPLE_HEAD)
    remarks = []
    for score in scores:
        mode = "on" if score.group.thinking else "off"
        figures = (f"{figure:.2f}" for figure in (score.before, score.after, score.lookup))
        table.add_row(markup.escape(score.group.source), mode, str(score.prompts), *figures)
        where = f"On {score.group.source} with thinking {mode}, the result is no better than"
        if score.after < _NOTICEABLE * score.before:
            remarks.append(f"{where} {job.start or 'an untrained drafter'}.")
        elif score.after < _NOTICEABLE * score.lookup:
            remarks.append(f"{where} lookup, which needs no drafter.")
    show(table)
    typer.echo("\n".join([*remarks, f"The drafter is in {job.output}. To use it: {command}"]))
