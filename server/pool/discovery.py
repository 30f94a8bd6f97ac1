"""Finding checkpoints under a `model_dir`."""

import os
from collections.abc import Iterator
from pathlib import Path


def discover(root: Path) -> Iterator[tuple[str, Path]]:
    """Names and folders, laid out as NAME, PUBLISHER/NAME or a Hugging Face cache."""
    if _is_checkpoint(root):
        yield Path(os.path.abspath(root)).name, root
        return
    for child in _folders(root):
        if _is_checkpoint(child):
            yield child.name, child
        elif child.name.startswith("models--"):
            if snapshot := _snapshot(child):
                yield child.name.removeprefix("models--").replace("--", "/", 1), snapshot
        else:
            yield from ((inner.name, inner) for inner in _folders(child) if _is_checkpoint(inner))


def _is_checkpoint(folder: Path) -> bool:
    return os.path.isfile(folder / "config.json")


def _folders(parent: Path) -> list[Path]:
    try:
        children = sorted(parent.iterdir())
    except OSError:  # such as lost+found, or a disk that was unplugged
        return []
    return [child for child in children if not child.name.startswith(".") and os.path.isdir(child)]


def _snapshot(repository: Path) -> Path | None:
    try:
        candidates = [repository / "snapshots" / (repository / "refs" / "main").read_text().strip()]
    except (OSError, ValueError):
        candidates = _folders(repository / "snapshots")
    return next(filter(_is_checkpoint, candidates), None)
