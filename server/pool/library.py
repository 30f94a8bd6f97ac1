"""All the models and drafters on this machine, served or not."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from paceline.config.checkpoint import Checkpoint, CheckpointError, read_checkpoint
from paceline.config.files import printable
from paceline.config.gguf.header import read_header
from paceline.config.gguf.tokens import scheme_of
from paceline.config.ollama_store import is_manifest, stores
from paceline.config.settings import Settings
from paceline.server.pool import hub
from paceline.server.pool.catalog import Catalog
from paceline.server.pool.discovery import discover
from paceline.server.pool.downloaded import is_ours, own_models
from paceline.server.pool.origin import origin_of


@dataclass
class Row:
    name: str
    state: str
    kind: str | None = None
    size_bytes: int | None = None
    bits: int | None = None
    context: int | None = None
    path: str | None = None
    drafters: list[str] = field(default_factory=list)
    other_names: list[str] = field(default_factory=list)
    problem: str | None = None


def _row(name: str, state: str, checkpoint: Checkpoint) -> Row:
    return Row(
        name,
        state,
        kind=checkpoint.kind if checkpoint.task == "chat" else checkpoint.task,
        size_bytes=checkpoint.size,
        bits=checkpoint.bits,
        context=None if checkpoint.drafter else checkpoint.context,
        path=str(checkpoint.path),
    )


def served_rows(catalog: Catalog, budget: int) -> Iterator[Row]:
    listing = catalog.listing()
    for name, entry in catalog.entries.items():
        options = entry.options
        state = "pinned" if options.pinned else "loads at start" if options.preload else "loads on demand"
        row = _row(name, "too large" if entry.plan.least > budget else state, entry.checkpoint)
        row.context = entry.plan.context
        row.drafters = [drafter.name for drafter in entry.drafters]
        row.drafters += [f"its own {kind.words}" for kind in entry.checkpoint.drafters_inside]
        row.other_names = [one.name for one in listing if one.model_id == name and one.name != name]
        yield row


def other_rows(settings: Settings, served: list[Row]) -> Iterator[Row]:
    """It reads every checkpoint's header."""
    seen = {Path(row.path).resolve() for row in served if row.path}
    named = {row.name for row in served}
    roots = dict.fromkeys((hub.cache_folder(), own_models(settings.home)), "downloaded")
    roots |= dict.fromkeys(stores(), "in Ollama's store")
    for root in (*settings.model_dir, *roots):
        own = root in settings.model_dir
        for name, path in discover(root):
            if is_manifest(path) and name in named:
                continue
            if path.resolve() in seen or any(row.name == name and not row.path for row in served):
                continue
            seen.add(path.resolve())
            try:
                checkpoint = read_checkpoint(origin_of(path).path)
                if checkpoint.path.is_file() and not checkpoint.drafter:
                    scheme_of(read_header(checkpoint.path))
            except CheckpointError as error:
                if own or path.is_file():
                    state = "cannot be served" if path.is_file() else "damaged"
                    yield Row(name, state, path=printable(path), problem=str(error))
                continue
            if own or is_ours(checkpoint):
                yield _row(name, "in model_dir" if own else roots[root], checkpoint)
