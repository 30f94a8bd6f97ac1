"""The models that are served without being named: those in the Hugging Face cache, and in `home/models`."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from paceline.config import locations
from paceline.config.checkpoint import Checkpoint, read_checkpoint
from paceline.config.files import visible
from paceline.config.gguf import file_names
from paceline.server.pool import hub
from paceline.server.pool.discovery import discover

Mark = tuple[int, ...]


class Download(NamedTuple):
    path: Path
    mark: Mark | None  # the same until its repository changes. None if that cannot be told


def own_models(home: Path) -> Path:
    """Where the dashboard puts the models that it quantises."""
    return home / "models"


def is_ours(checkpoint: Checkpoint) -> bool:
    """The cache also holds what other programs have downloaded, such as models for speech."""
    stated = checkpoint.config.get("architectures")
    writes = not stated or re.search("CausalLM|LMHead|ConditionalGeneration", str(stated))
    answers = writes and checkpoint.hidden_size and not checkpoint.config.get("is_encoder_decoder")
    return bool(answers or checkpoint.gguf or checkpoint.embeds or checkpoint.drafter)


def _changed_at(path: Path) -> int:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return 0


def _mark(repository: Path) -> Mark:
    snapshots = visible(repository / "snapshots")
    return tuple(map(_changed_at, (repository / "blobs", repository / "refs", *snapshots)))


def _in_repository(path: Path) -> str:
    """Two subfolders may hold files of one name."""
    return re.sub(r".*/models--[^/]+/snapshots/[^/]+/|.*/", "", path.as_posix(), count=1)


def spelled_as(name: str, places: Mapping[str, Path]) -> str | None:
    """The name under which a Hub id is listed. It may have hf.co/ first, and any case or no tag."""
    if (wanted := locations.as_hub_id(name)) is None:
        return None
    own = {
        _in_repository(path): listed
        for listed, path in places.items()
        if (other := locations.as_hub_id(listed)) and other.repository.lower() == wanted.repository.lower()
        if other.revision == wanted.revision
    }
    for listed in own.values():
        if locations.parse_hub_id(listed)[1:] == wanted[1:]:
            return listed
    return own.get(wanted.subfolder or file_names.choose(own, wanted.tag) or "")


class Downloads:
    """A repository is read again only when it has changed, since a request may wait for the scan."""

    def __init__(self, home: Path) -> None:
        self._home, self._scanned = home, -1
        self._repositories: dict[Path, tuple[Mark, dict[str, Download]]] = {}

    @property
    def announced(self) -> bool:
        """Whether a download or a removal has ended since the last scan."""
        return _changed_at(hub.cache_folder()) != self._scanned

    def _read(self, repository: Path, mark: Mark) -> dict[str, Download]:
        found = {}
        for name, path in discover(repository):
            with suppress(Exception):  # whatever one folder holds, the others are served
                if (path.is_file() or hub.cached(name)) and is_ours(read_checkpoint(path, "none")):
                    found[name] = Download(path, mark)
        return found

    def scan(self) -> dict[str, Download]:
        self._scanned, known = _changed_at(hub.cache_folder()), self._repositories
        marks = {one: _mark(one) for one in visible(hub.cache_folder(), "models--*")}
        self._repositories = {
            one: known[one] if one in known and known[one][0] == mark else (mark, self._read(one, mark))
            for one, mark in marks.items()
        }
        made = {name: Download(path, None) for name, path in discover(own_models(self._home))}
        return made | {name: one for _, found in self._repositories.values() for name, one in found.items()}
