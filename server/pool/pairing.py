"""What `--draft-model auto` can choose from, best first. Nothing here uses the network."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from paceline.config import locations, ollama_store, pairs
from paceline.config.checkpoint import Checkpoint, CheckpointError, read_checkpoint
from paceline.config.drafters import DRAFT_MODEL, KINDS
from paceline.config.files import visible
from paceline.config.gguf import file_names
from paceline.config.model_text import text_file, text_settings
from paceline.config.settings import ConfigError, ModelOptions
from paceline.config.vocabulary import difference, ordinary_tokens
from paceline.server.pool import hub
from paceline.server.pool.discovery import discover
from paceline.server.pool.origin import origin_of

_SMALLER = 2  # times, at least, for a relative to be worth its passes
_PADDING = 0.1  # of a vocabulary, at most. It spares reading most tokenizers
_NEIGHBOURS = 200  # files and folders that are looked at beside a model
_DRAFTER_FOLDER = re.compile(r"(?i)draft|dflash|dspark|eagle|mtp|assistant")


class Candidate(NamedTuple):
    location: str  # as --draft-model takes it
    why: str
    checkpoint: Checkpoint | None  # None until it is downloaded


def _read(place: Path) -> Checkpoint | None:
    with suppress(Exception):  # whatever one folder holds, the others are looked at
        return read_checkpoint(origin_of(place).path, "none")
    return None


def _takes(kind: str, options: ModelOptions) -> bool:
    return kind not in options.disable and options.draft_kind in (None, kind)


def _kind_by_name(location: str) -> str:
    words = location.lower().replace("assistant", "mtp")
    return next((kind.name for kind in KINDS if kind.name in words), DRAFT_MODEL.name)


def goes_with(drafter: Checkpoint, model: Checkpoint, options: ModelOptions) -> bool:
    if not (drafter.as_drafter and _takes(drafter.as_drafter.name, options)):
        return False
    if drafter.drafter:
        return pairs.has_shape_for(drafter, model)
    own, wanted = drafter.number("vocab_size"), model.number("vocab_size")
    if abs(own - wanted) > _PADDING * wanted or _SMALLER * pairs.weights_read(drafter) > pairs.weights_read(
        model
    ):
        return False
    with suppress(CheckpointError):
        return difference(ordinary_tokens(drafter.path), ordinary_tokens(model.path)) is None
    return False


def own_head(model: Checkpoint, options: ModelOptions) -> str | None:
    """In words, if it holds a drafter that will run."""
    return next((f"its own {one.words}" for one in model.drafters_inside if _takes(one.name, options)), None)


def _chats(model: Checkpoint) -> bool:
    with suppress(CheckpointError, ValueError):
        stated = "chat_template" in text_settings(model.path, "tokenizer_config.json")
        return stated or text_file(model.path, "chat_template.jinja") is not None
    return False


class Finder:
    """It looks through the disk once, when it is first needed."""

    def __init__(self, model_dirs: Sequence[Path]) -> None:
        self._model_dirs, self._read = model_dirs, cache(_read)

    @cached_property
    def _on_disk(self) -> list[tuple[str, Checkpoint]]:
        from huggingface_hub.constants import HF_HUB_CACHE  # slow to import

        stores = (Path(HF_HUB_CACHE), *ollama_store.stores())
        places = [(str(path), path) for root in self._model_dirs for _, path in discover(root)]
        places += [pair for root in stores for pair in discover(root)]
        return [(location, read) for location, path in places if (read := self._read(path))]

    def candidates(self, name: str, model: Checkpoint, options: ModelOptions) -> Iterator[Candidate]:
        seen = {model.path.resolve()}
        for one in self._all(name, model, options) if model.task == "chat" else ():
            if one.checkpoint is None:
                if _takes(_kind_by_name(one.location), options):
                    yield one
            elif (place := one.checkpoint.path.resolve()) not in seen:
                seen.add(place)
                if goes_with(one.checkpoint, model, options):
                    yield one

    def _all(self, name: str, model: Checkpoint, options: ModelOptions) -> Iterator[Candidate]:
        names = pairs.names_of(model, name)
        near = [(str(one), read) for one in _near(model.path) if (read := self._read(one))]

        def likeness(pair: tuple[str, Checkpoint]) -> float:
            return -max(SequenceMatcher(None, Path(pair[0]).name, one).ratio() for one in names)

        beside = sorted((pair for pair in near if pair[1].drafter), key=likeness)
        for location, one in beside:
            # A folder may hold the files of many models, some of one shape.
            if one.path.is_relative_to(model.path) or pairs.is_named_for(Path(location).name, names):
                yield Candidate(location, "which lies beside it", one)
        for location in _in_repository(model):
            yield _from_hub(location, "which is in its repository")
        if published := pairs.published(names):
            yield _from_hub(published, "which was published for it")
        for location, one in sorted(self._on_disk, key=likeness):
            if one.drafter and any(pairs.is_named_for(own, names) for own in pairs.names_of(one, location)):
                yield Candidate(location, "which is on disk and named for it", one)
        yield from (Candidate(location, "which lies beside it", one) for location, one in beside)

        if _takes(DRAFT_MODEL.name, options):
            most = pairs.weights_read(model) / _SMALLER
            others = [pair for pair in (*self._on_disk, *near) if pair[1].as_drafter is DRAFT_MODEL]
            alike = [pair for pair in others if pairs.weights_read(pair[1]) <= most]
            alike = [pair for pair in alike if goes_with(pair[1], model, options)]
            chats = bool(alike) and _chats(model)
            for location, one in sorted(alike, key=lambda pair: (_chats(pair[1]) != chats, pair[1].size)):
                yield Candidate(location, "a smaller model on disk with the same tokenizer", one)

    def suggestion(self, name: str, model: Checkpoint, options: ModelOptions) -> str | None:
        """For a model that could draft with more than lookup, and does not."""
        if options.draft_model or options.draft_tokens == 0 or own_head(model, options):
            return None
        best = next(self.candidates(name, model, options), None)
        verb = "take" if best and best.checkpoint else "download"
        return (
            best and f"{name} has no drafter; `--draft-model auto` would {verb} {best.location}, {best.why}"
        )


def _near(place: Path) -> list[Path]:
    """In its folder and beside that. In the Hub's cache, what is beside a snapshot is an older one."""
    folders = [place] * place.is_dir() + [place.parent] * (place.parent.name != "snapshots")
    if place.is_file() and file_names.quantisation(place.parent.name):
        folders.append(place.parent.parent)
    found = [one for folder in folders for one in visible(folder) if one != place]
    found = [one for one in found if file_names.is_first(one.name) or posixpath.isfile(one / "config.json")]
    return found[:_NEIGHBOURS]


def _in_repository(model: Checkpoint) -> Iterator[str]:
    """Hub ids, by the names in the cache's list of the repository's files."""
    if not (found := hub.repository_of(model.path)):
        return
    repository, snapshot, paths = found
    own = model.path.relative_to(snapshot).as_posix()
    folders = [posixpath.dirname(one) for one in paths if posixpath.basename(one) == "config.json"]
    files = [one for kind in KINDS for one in file_names.drafters(own, paths, kind.name)]
    for one in (*files, *filter(_DRAFTER_FOLDER.search, folders)):
        if one != own:
            yield f"{repository}/{one}@{snapshot.name}"


def _from_hub(location: str, why: str) -> Candidate:
    with suppress(ConfigError):
        if locations.is_hub_id(location) and (place := hub.find(location)):
            return Candidate(location, why, _read(place))
    return Candidate(location, why, None)
