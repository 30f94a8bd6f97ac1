"""Comparing checkpoints of one model by their predictions, for `paceline quantize` and `paceline eval`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import msgspec
from rich import box, markup
from rich.table import Table

from paceline.cli.measuring import show
from paceline.cli.quantize_text import Text
from paceline.cli.train_report import Display
from paceline.config import locations
from paceline.config.checkpoint import CheckpointError, read_checkpoint
from paceline.config.partial_copy import ledger_of
from paceline.config.settings import Defaults, Settings
from paceline.engines.offline.quantizing.job import Quality, QuantizingError
from paceline.server.pool import Served, hub

_SEQUENCES = 16  # of the user's text, unless they say otherwise


def open_model(settings: Settings, model: str) -> Served:
    """Just what reading text needs. It may be far too large to serve."""
    sections = settings.models.items()
    name, section = next((pair for pair in sections if model in (pair[0], *pair[1].aliases)), (model, None))
    try:
        checkpoint = read_checkpoint(hub.fetch(section.path or name if section else name), "none")
    except CheckpointError as error:
        raise QuantizingError(str(error)) from None
    if checkpoint.drafter or checkpoint.embeds:
        kind = checkpoint.drafter.one if checkpoint.drafter else "an embedding model or a reranker"
        raise QuantizingError(f"{model} is {kind}, and this command takes a model that writes text")
    if ledger := ledger_of(checkpoint.path):
        raise QuantizingError(
            f"{model} has only some of its layers. `paceline pull {ledger.hub_id}` gets them all"
        )
    template = (section and section.chat_template) or settings.chat_template
    name = locations.model_id(name)
    return Served(name, name, checkpoint.path, 0, checkpoint.context, Defaults(), chat_template=template)


def compare(
    settings: Settings, reference: str, models: Sequence[str], data: Sequence[Path], limit: int | None
) -> list[Quality]:
    display, original = Display(), open_model(settings, reference)
    text, others = Text(original, display.say), [open_model(settings, model) for model in models]
    sequences = text.read(data)[: limit or _SEQUENCES] if data else text.held_out(limit)
    for other in others:
        if not text.spells_alike(Text(other, display.say), sequences):
            raise QuantizingError(
                f"{other.name} has another tokenizer than {original.name}, so it is another model"
            )

    from paceline.engines.offline.quantizing.divergence import compare_checkpoints  # MLX is slow to import

    paths = {name: other.path for name, other in zip(models, others, strict=True)}
    with display.bars:
        advance = partial(display.advance, "Comparing")
        return compare_checkpoints(original.path, paths, sequences, settings, display.say, advance)


def save_qualities(file: Path, reference: str, qualities: Sequence[Quality]) -> None:
    document = {"version": 1, "reference": reference, "results": [one._asdict() for one in qualities]}
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(msgspec.json.format(msgspec.json.encode(document)) + b"\n")
    except OSError as error:
        raise QuantizingError(f"cannot write {file}: {error.strerror}") from None


def show_qualities(reference: str, qualities: Sequence[Quality]) -> None:
    columns = ("", "GB", "bits a weight", "KL divergence", "99th percentile", "same top token", "perplexity")
    table = Table(*columns, box=box.SIMPLE_HEAD)
    for one in qualities:
        table.add_row(
            markup.escape(one.name),
            f"{one.size / 1e9:.3f}",
            f"{one.bits:.2f}",
            f"{one.kl:.4f} ± {one.kl_error:.4f}",
            f"{one.kl_99:.3f}",
            f"{one.agreement:.1%}",
            f"{one.perplexity_ratio - 1:+.1%}",
        )
    print(f"Against {reference}, on {qualities[0].tokens:,} tokens. A lower KL divergence is closer to it.")
    show(table)
