"""`paceline train`."""

import shlex
import time
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from paceline.cli.options import Config, positive
from paceline.config.drafters import KINDS, kind_named, kind_names, listed

if TYPE_CHECKING:
    from paceline.config.settings import Settings
    from paceline.engines.messages import EngineSpec
    from paceline.server.pool import Served
    from paceline.server.pool.entry import Entry

_PARALLEL = 32  # answers written together, unless the settings say otherwise


_TAUGHT = {kind: kind.training for kind in KINDS if kind.training}
_BLOCKS = listed([f"{how.block_size} for {kind.title}" for kind, how in _TAUGHT.items()], "and")
_LAYERED = {kind.words: how.layers for kind, how in _TAUGHT.items() if how.layers}
_LAYERS = "; ".join(f"The layers of a new {words}; {layers} by default" for words, layers in _LAYERED.items())

Kind = StrEnum("Kind", [kind.name for kind in _TAUGHT])  # type: ignore[misc]  # Typer lists an enum's members


class Thinking(StrEnum):
    off = "off"
    on = "on"
    both = "both"


_MODES: dict[Thinking | None, list[bool | None]] = {
    None: [None],
    Thinking.off: [False],
    Thinking.on: [True],
    Thinking.both: [False, True],
}


def _target(settings: "Settings", model: str, budget: int) -> tuple["Served", "Entry", "EngineSpec"]:
    """The model as the settings serve it, but without drafters, which may not exist yet, or other models."""
    import msgspec

    from paceline.config import locations
    from paceline.config.features import Feature
    from paceline.config.settings import UNNAMED_MODELS
    from paceline.server.pool.catalog import Catalog

    names = {model, settings.model, locations.model_id(model), UNNAMED_MODELS}
    unset = {"draft_model": (), "draft_kind": None, "draft_tokens": "auto", "deterministic": False}
    unset |= {"learn": False}
    own = {
        name: section.model_copy(update=unset)
        for name, section in settings.models.items()
        if names & {name, section.path, *section.aliases}
    }
    update = {"models": own, "profiles": {}, "max_parallel": settings.given().get("max_parallel", _PARALLEL)}
    catalog = Catalog(settings.model_copy(update=unset | update), budget)
    served = catalog.resolve(None)
    entry = catalog.entries[served.model_id]
    spec = entry.spec(
        settings, entry.plan, frozenset({*kind_names(), Feature.DISK_CACHE, Feature.SPARSE_PREFILL})
    )
    return served, entry, msgspec.structs.replace(spec, draft_min_probability=0.0)


def train(
    model: Annotated[str, Option(help="The model to speed up: a Hub id, a folder or a GGUF file.")],
    kind: Annotated[Kind, Option(help="The kind of drafter.")],
    output: Annotated[Path, Option(metavar="DIR", help="A new folder, or that of a run to resume.")],
    data: Annotated[
        list[Path] | None,
        Option(
            metavar="FILE",
            help="Requests as JSON Lines, JSON or CSV, or a .txt of prompts. By default, the recording.",
        ),
    ] = None,
    start: Annotated[
        str | None, Option("--from", metavar="DRAFTER", help="A drafter to start from. It is not changed.")
    ] = None,
    minutes: Annotated[
        float | None, Option(callback=positive, help="A time budget, writing the answers included.")
    ] = None,
    thinking: Annotated[
        Thinking | None,
        Option(help="Whether the answers begin with thinking. By default, as each request asks."),
    ] = None,
    held_out: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Requests to score on. By default, a tenth of the data."),
    ] = None,
    limit: Annotated[
        int | None, Option(min=1, help="Train on the first so many requests of each file.")
    ] = None,
    max_tokens: Annotated[int, Option(min=2, help="The longest answer.")] = 1024,
    temperature: Annotated[
        float | None,
        Option(min=0, max=100, help="The answers' temperature. By default, as each request asks."),
    ] = None,
    epochs: Annotated[float, Option(callback=positive, help="The most passes over the answers.")] = 6,
    learning_rate: Annotated[
        float | None,
        Option(
            callback=positive, help="The size of a training step. By default it suits the drafter's size."
        ),
    ] = None,
    block_size: Annotated[
        int | None, Option(min=2, max=64, help=f"Drafts in a round, plus one. By default {_BLOCKS}.")
    ] = None,
    layers: Annotated[int | None, Option(min=1, max=16, help=f"{_LAYERS}.")] = None,
    whole_vocabulary: Annotated[
        bool, Option("--whole-vocabulary", help="Draft from every token, not only those in the answers.")
    ] = False,
    keep_features: Annotated[
        bool, Option("--keep-features", help="Keep the model's hidden states on disk, for the next run.")
    ] = False,
    quantize: Annotated[
        int | None, Option(metavar="4|8", help="Quantise the model, as when serving.")
    ] = None,
    seed: Annotated[int, Option(min=0, help="The seed of all random choices.")] = 0,
    config: Config = None,
) -> None:
    """Fit a drafter for speculative decoding to your own requests.

    The model writes the answers itself. Ctrl-C saves, and the same command resumes.
    """
    began = time.monotonic()
    from paceline.cli.train_data import Reader
    from paceline.cli.train_report import Display, report
    from paceline.config.load import load_settings
    from paceline.config.settings import Defaults
    from paceline.engines.offline.training.job import RunJob, TrainingError
    from paceline.server.chat.recording import recording_path
    from paceline.server.errors import ApiError
    from paceline.server.pool import hub
    from paceline.server.pool.memory import default_budget

    if layers and (start or not _TAUGHT[kind_named(kind)].layers):
        raise TrainingError(f"--layers applies only to a new {listed(_LAYERED, 'or')}")
    settings = load_settings({"model": model, "quantize": quantize}, config)
    budget = settings.memory_bytes or default_budget()
    try:
        served, entry, spec = _target(settings, model, budget)
    except ApiError as error:
        raise TrainingError(error.message) from None
    if True in _MODES[thinking] and not (entry.checkpoint.thinks or entry.checkpoint.may_think):
        raise TrainingError(f"--thinking {thinking} does not apply: {served.model_id} does not think")
    recording = recording_path(settings.home, served.model_id)
    if not data and not recording.exists():
        raise TrainingError(
            f"there is no --data, and no recording at {recording}. "
            "To make one, serve with record_requests = true"
        )
    job = RunJob(
        spec=spec,
        kind=kind.value,
        output=output,
        cache=settings.home / "training",
        memory_bytes=budget,
        serving_bytes=entry.plan.least,
        start=hub.fetch(start) if start else None,
        minutes=minutes,
        epochs=epochs,
        learning_rate=learning_rate,
        block_size=block_size,
        layers=layers,
        whole_vocabulary=whole_vocabulary,
        keep_features=keep_features,
        seed=seed,
    )
    display = Display()
    reader = Reader(served, _MODES[thinking], Defaults(temperature=temperature), max_tokens, seed)
    prompts = reader.read(list(dict.fromkeys(data or [recording])), held_out or [], limit, display.say)

    from paceline.engines.offline.training.run import (
        train as run,  # MLX is slow to import, so bad data shows first
    )

    with display.until_stopped():
        outcome = run(job, prompts, display, began)
    flags = [
        "--model",
        model,
        "--draft-model",
        str(output),
        *(["--quantize", str(quantize)] if quantize else []),
    ]
    report(outcome, job, f"paceline serve {shlex.join(flags)}")
