"""Deleting a model's files. Only the Hugging Face cache and Paceline's own folders are ever touched."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from paceline.config import locations, ollama_store
from paceline.config.files import split_files
from paceline.config.load import nearest
from paceline.config.partial_copy import ledger_of
from paceline.config.settings import ConfigError, Settings
from paceline.server.pool import hub, hub_parts
from paceline.server.pool.discovery import discover, discover_all, named
from paceline.server.pool.downloaded import Download, own_models, spelled_as
from paceline.server.pool.sections import section_labels

if TYPE_CHECKING:
    from huggingface_hub import CachedRepoInfo, HFCacheInfo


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
    return folder.resolve() in _real(path).parents


def why_kept(path: Path, settings: Settings) -> str | None:
    """None for a model that Paceline may delete."""
    if any(
        _inside(path, one) for one in (hub.cache_folder(), own_models(settings.home), settings.home / "parts")
    ):
        return None
    if ollama_store.is_manifest(path) or any(_inside(path, store) for store in ollama_store.stores()):
        return "it is in Ollama's store. Remove it with `ollama rm`"
    return f"Paceline did not download {path}. Delete it yourself, or with the program that put it there"


def _from_cache(path: Path) -> tuple[int, Callable[[], None]]:
    """Its repository, unless that holds another model, such as another quantisation or revision."""
    from huggingface_hub import scan_cache_dir

    cache = scan_cache_dir(hub.cache_folder())
    if (repository := next((one for one in cache.repos if path.is_relative_to(one.repo_path)), None)) is None:
        raise ConfigError(f"The cache's folder for {path} is damaged. Delete that folder yourself")
    others = {other for _, other in discover(repository.repo_path)} - {path}
    if not others:
        return repository.size_on_disk, partial(_remove_repository, cache, repository)

    def is_its(file: Path) -> bool:
        if path.is_file():
            return file in split_files(path)
        inner = [one for one in others if one.is_relative_to(path)]
        return file.is_relative_to(path) and not any(file.is_relative_to(one) for one in inner)

    files = (file for revision in repository.revisions for file in revision.files)
    strategy = cache.delete_files(*(file for file in files if is_its(file.file_path)))
    return strategy.expected_freed_size, strategy.execute


def _remove_repository(cache: "HFCacheInfo", repository: "CachedRepoInfo") -> None:
    """Another repository may have the same commit, as a copy does, so the library is shown this one alone."""
    alone = replace(cache, repos=frozenset([repository]))
    alone.delete_revisions(*(revision.commit_hash for revision in repository.revisions)).execute()
    if repository.repo_path.exists():  # the library only logs what it could not delete
        shutil.rmtree(repository.repo_path)


def _remove_own(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    for file in split_files(path):
        file.unlink(missing_ok=True)


def _locate(name: str, settings: Settings) -> tuple[str, Path]:
    section = section_labels(settings).get(name)
    location = (settings.models[section].path or section) if section else name
    roots = (own_models(settings.home), hub.cache_folder())
    ours = {listed: Download(path, None) for listed, path in discover_all(roots).items()}
    if path := named(discover_all(settings.model_dir), location):
        return location, path
    if listed := location if location in ours else spelled_as(location, ours):
        return listed, ours[listed].path
    with suppress(ConfigError):
        if path := hub.find(location) or hub_parts.find(location, settings.home):
            return location, path
    close = nearest(name, ours)
    hint = f"; the nearest is {close}" if close else ". `paceline models` lists them"
    raise NoSuchModel(f"There is no model {name[:200]!r} on this machine{hint}")


def plan_removal(name: str, settings: Settings, path: Path | None = None) -> Removal:
    """Deletes nothing yet. `path` is where a server has found it. Raises ConfigError."""
    name, path = (name, path) if path else _locate(name, settings)
    if reason := why_kept(path, settings):
        raise ConfigError(f"{name} is not removed: {reason}")
    notes = []
    if _inside(path, hub.cache_folder()):
        nbytes, delete = _from_cache(_real(path))
        notes.append("It is in the Hugging Face cache, which other programs may use too.")
    else:
        whole = path.parent if ledger_of(path) and path.is_file() else path
        files = split_files(whole) if whole.is_file() else [one for one in whole.rglob("*") if one.is_file()]
        nbytes, delete = sum(512 * file.lstat().st_blocks for file in files), partial(_remove_own, whole)
    sections = (settings, *settings.models.values())
    used = {settings.model, *section_labels(settings), *(one for own in sections for one in own.draft_model)}
    used |= {profile.model for profile in settings.profiles.values()}
    if {name, str(path), locations.model_id(name)} & used:
        notes.append("The settings name it, so the next start will want it again.")
    return Removal(name, path, nbytes, notes, delete)
