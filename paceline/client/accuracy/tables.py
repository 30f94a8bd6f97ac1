"""Results side by side, and what each ablated feature is worth."""

from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.table import Column, Table
from rich.text import Text

from paceline.client.accuracy.results import Result
from paceline.client.intervals import MedianRange, figure, paired_difference


def _table(labels: Sequence[str], numbers: Sequence[str]) -> Table:
    right = (Column(name, justify="right") for name in numbers)
    return Table(*(Column(name, overflow="fold") for name in labels), *right, box=box.MARKDOWN)


def _names(result: Result) -> list[str]:
    asked, seen = ("on" if flag else "off" for flag in (result.thinking, result.thinking_used))
    thinking = asked if asked == seen or result.total == result.errors else f"{seen} (asked: {asked})"
    return [result.model_id, result.benchmark, thinking]


def comparison(results: Sequence[Result]) -> Table:
    numbers = (
        "accuracy",
        "95% interval",
        "correct",
        "wrong",
        "cut off",
        "unparsed",
        "errors",
        "tokens",
        "time",
    )
    table = _table(("model", "benchmark", "thinking"), numbers)
    for result in sorted(results, key=lambda result: result.benchmark):
        model, *names = _names(result)
        low, high = result.interval
        minutes, seconds = divmod(round(result.time_s), 60)
        cells = (
            f"{model} (no {result.ablated})" if result.ablated else model,
            *names,
            f"{result.accuracy:.1%}",
            f"{100 * low:.1f}-{high:.1%}",
            f"{result.correct}/{result.total}",
            *map(str, (result.wrong, result.cut_off, result.unparsed, result.errors)),
            f"{result.output_tokens:,}",
            f"{minutes // 60}:{minutes % 60:02}:{seconds:02}",
        )
        table.add_row(*map(Text, cells))
    return table


def remarks(results: Iterable[Result]) -> Iterator[str]:
    for result in results:
        name = f"{result.model_id}, {result.benchmark}"
        if result.total > result.errors and result.thinking != result.thinking_used:
            asked, seen = ("on", "no reply") if result.thinking else ("off", "some reply")
            yield f"{name}: thinking was {asked}, but {seen} holds any."
        if result.cut_off > result.total / 10:
            limit = result.settings["max_tokens"]
            yield f"{name}: {result.cut_off} answers were cut off at {limit} tokens; see --max-tokens."
        if failed := [answer for answer in result.questions if answer.outcome == "error"]:
            yield f"{name}: {len(failed)} requests failed. The first: {failed[0].detail}"


def _worth(pairs: Sequence[tuple[float, float]], unit: str, *, less_is_better: bool) -> list[str]:
    """Each pair is with the feature and without it."""
    if not (pairs := [(a, b) for a, b in pairs if a and b]):
        return ["-", "-", "-"]
    sides = [f"{figure(MedianRange.of(side).median)} {unit}" for side in zip(*pairs, strict=True)]
    return [*sides, MedianRange.quartiles([b / a if less_is_better else a / b for a, b in pairs]).as_ratio()]


def _ablation_rows(full: Result, ablated: Result) -> Iterator[list[str]]:
    others = {tuple(turn.ids): turn for turn in ablated.turns}
    turns = [(turn, others[tuple(turn.ids)]) for turn in full.turns if tuple(turn.ids) in others]
    by_id = {answer.id: answer for answer in ablated.questions}
    answers = [(answer, by_id[answer.id]) for answer in full.questions if answer.id in by_id]

    speeds = [(a.output_tokens / a.time_s, b.output_tokens / b.time_s) for a, b in turns]
    yield ["speed", *_worth(speeds, "tok/s", less_is_better=False)]
    waits = [(1000 * a.first_token_s, 1000 * b.first_token_s) for a, b in answers]
    yield ["first token", *_worth(waits, "ms", less_is_better=True)]
    sizes = [((a.memory_bytes or 0) / 2**20, (b.memory_bytes or 0) / 2**20) for a, b in turns]
    yield ["memory", *_worth(sizes, "MiB", less_is_better=True)]
    gained = sum(a.correct and not b.correct for a, b in answers)
    lost = sum(b.correct and not a.correct for a, b in answers)
    low, high = paired_difference(gained, lost, len(answers))
    change = (
        f"{100 * (gained - lost) / max(1, len(answers)):+.1f} points ({100 * low:+.1f} to {100 * high:+.1f})"
    )
    yield ["accuracy", f"{full.accuracy:.1%}", f"{ablated.accuracy:.1%}", change]
    same = sum((a.reasoning, a.raw_response) == (b.reasoning, b.raw_response) for a, b in answers)
    yield ["identical answers", "", "", f"{same} of {len(answers)}"]


def ablation(groups: Iterable[Sequence[Result]]) -> Table:
    """Each group is a result with every feature, followed by those without one."""
    table = _table(("model", "benchmark", "thinking", "feature", "measure"), ("with", "without", "worth"))
    for full, *others in groups:
        for ablated in others:
            names = [*_names(full), str(ablated.ablated)]
            for row in _ablation_rows(full, ablated):
                table.add_row(*map(Text, names + row))
                names = [""] * len(names)
    return table
