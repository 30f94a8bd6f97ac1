"""Deleting a model's files. Only the Hugging Face cache and Paceline's own folders are ever touched."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from paceline.config import locations, ollama_store
from paceline.config.files import split_files
from paceline.config.load import nearest
from paceline.config.partial_copy import ledger_of
from paceline.config.settings import AUTO, UNNAMED_MODELS, ConfigError, Settings
from paceline.server.pool import hub, hub_parts
from paceline.server.pool.discovery import discover_all, named
from paceline.server.pool.downloaded import own_models, spelled_as
from paceline.server.pool.hub_removal import from_cache
from paceline.server.pool.sections import model_behind, section_labels


class NoSuchModel(ConfigError):
    pass


@dataclass(frozen=True)
class Removal:
    name: str
    path: Path
    nbytes: int
    notes: list[str]  # what the user should know first
    _delete: Callable[[], None]

    def run(self) -> None:
        """Raises ConfigError."""
        try:
            self._delete()
        except OSError as error:
            raise ConfigError(f"{error.filename} cannot be deleted: {error.strerror}") from None
        hub.announce_change()


def _real(path: Path) -> Path:
    """A file in the cache is a link to its blob, and is known by the link."""
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def _inside(path: Path, folder: Path) -> bool:
    """By where it really lies: a link in our folder does not make its target ours."""
    return folder in _real(path).parents


def why_kept(path: Path, settings: Settings) -> str | None:
    """None for a model that Paceline may delete."""
    if ollama_store.is_manifest(path) or any(_inside(path, one.resolve()) for one in ollama_store.stores()):
        return "it is in Ollama's store. Remove it with `ollama rm`"
    home, users = settings.home.resolve(), [folder.resolve() for folder in settings.model_dir]
    made = _inside(path, own_models(home)) and not any(
        _inside(path, folder) and folder.is_relative_to(own_models(home)) for folder in users
    )
    ours = made or _inside(path, hub.cache_folder()) or _inside(path, home / "parts")
    if ours and not (path.is_dir() and path.is_symlink()):
        return None
    return f"Paceline did not download {path}. Delete it yourself, or with the program that put it there"


def _remove_own(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    for file in split_files(path):
        file.unlink(missing_ok=True)


class _Places:
    """Where names lead. It looks through the disk once."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._found = settings, discover_all(settings.model_dir)
        self.ours = discover_all((own_models(settings.home), hub.cache_folder()))

    def find(self, name: str) -> tuple[str, Path] | None:
        section = section_labels(self._settings).get(name)
        location = (self._settings.models[section].path or section) if section else name
        if path := named(self._found, location):
            return location, path
        if listed := location if location in self.ours else spelled_as(location, self.ours):
            return listed, self.ours[listed]
        with suppress(ConfigError, OSError, ValueError):
            path = hub.find(location) or hub_parts.find(location, self._settings.home)
            if path and (locations.is_hub_id(location) or self._is_one_model(path)):
                return location, path
        return None

    def _is_one_model(self, path: Path) -> bool:
        """A path may as well be that of a data set in the cache, or of a folder of several models."""
        listed = _real(path) in map(_real, self.ours.values())
        return bool(listed or why_kept(path, self._settings) or ledger_of(path))

    def leads_to(self, name: str | None, path: Path) -> bool:
        return bool(name and (found := self.find(name)) and _real(found[1]) == _real(path))


def _named_locations(settings: Settings) -> set[str]:
    """What a start looks for."""
    sections = {name: one for name, one in settings.models.items() if name != UNNAMED_MODELS}
    wanted = {one.path or name for name, one in sections.items()}
    wanted |= {one for own in (settings, *sections.values()) for one in own.draft_model} - {AUTO}
    return wanted | (
        {settings.model} if settings.model and settings.model not in section_labels(settings) else set()
    )


def _comes_back(name: str, path: Path, settings: Settings, places: _Places) -> bool:
    """Whether the next start downloads it again. Raises ConfigError if that start would fail instead."""
    wanted = [one for one in _named_locations(settings) if places.leads_to(one, path)]
    if not all(map(locations.is_hub_id, wanted)):
        raise ConfigError(
            f"{name} is not removed: the settings name it, so the server would not start again."
            f" Take it out of {settings.file or 'the settings'} first, and restart a running server"
        )
    profiles = [one for one in settings.profiles if places.leads_to(model_behind(settings, one), path)]
    if profiles and not wanted:
        raise ConfigError(
            f"{name} is not removed: the profile {profiles[0]} needs it, so the server would not start again."
            " Remove that profile first"
        )
    return bool(wanted)


def plan_removal(name: str, settings: Settings, path: Path | None = None) -> Removal:
    """Deletes nothing yet. `path` is where a server has found it. Raises ConfigError."""
    places = _Places(settings)
    if not (found := (name, path) if path else places.find(name)):
        close = nearest(name, places.ours, cutoff=0.85)  # a shared owner alone makes two names look alike
        hint = f"; the nearest is {close}" if close else ". `paceline models` lists those that are"
        raise NoSuchModel(f"There is no model {name[:200]!r} on this machine{hint}")
    name, path = found
    if reason := why_kept(path, settings):
        raise ConfigError(f"{name} is not removed: {reason}")
    notes = []
    if _inside(path, hub.cache_folder()):
        commits = {
            locations.parse_hub_id(one).revision
            for one in _named_locations(settings)
            if locations.is_pinned(one)
        }
        plan = partial(from_cache, _real(path), None if locations.is_pinned(name) else commits)
        nbytes = plan()[0]

        def delete() -> None:
            plan()[1]()  # anew: another model of its repository may have come while this waited

        notes.append("It is in the Hugging Face cache, which other programs may use too.")
    else:
        whole = path.parent if ledger_of(path) and path.is_file() else path
        files = split_files(whole) if whole.is_file() else [one for one in whole.rglob("*") if one.is_file()]
        nbytes, delete = sum(512 * file.lstat().st_blocks for file in files), partial(_remove_own, whole)
    if _comes_back(name, path, settings, places):
        notes.append("The settings name it, so the next start will download it again.")
    return Removal(name, path, nbytes, notes, delete)
