"""Which files of the Hugging Face cache are one model's, and deleting those."""

import shutil
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from paceline.config.files import split_files
from paceline.config.settings import ConfigError
from paceline.server.pool import hub
from paceline.server.pool.discovery import discover

if TYPE_CHECKING:
    from huggingface_hub import CachedRepoInfo, HFCacheInfo


def from_cache(path: Path, pinned: Collection[str] | None) -> tuple[int, Callable[[], None]]:
    """Its repository, unless that holds another model, such as another quantisation or revision.

    The copies that updates have left behind go with it, but for the `pinned` commits. None is all of them.
    """
    from huggingface_hub import scan_cache_dir

    cache = scan_cache_dir(hub.cache_folder())
    repository = next((one for one in cache.repos if path.is_relative_to(one.repo_path)), None)
    revisions = repository.revisions if repository else frozenset()
    own = next((one for one in revisions if path.is_relative_to(one.snapshot_path)), None)
    if repository is None or own is None:
        raise ConfigError(f"The cache's folder for {path} is damaged. Delete that folder yourself")
    loose = {one for one in revisions if not one.refs} - {own}
    kept = {one for one in loose if pinned is None or not repository.refs or one.commit_hash in pinned}
    copies = {one.snapshot_path / path.relative_to(own.snapshot_path) for one in {own, *loose} - kept}
    files = [file for revision in revisions for file in revision.files]

    others = {other for _, other in discover(repository.repo_path)} | {one.snapshot_path for one in kept}
    for folder in {file.file_path.parent for file in files if file.file_name.endswith(".safetensors")}:
        if (folder / "tokenizer.json").exists() or not copies & {*folder.parents}:  # or it is a part of one
            others.add(folder)
    if not (others := others - copies):
        return repository.size_on_disk, partial(_remove_repository, cache, repository)

    def is_of(copy: Path, file: Path) -> bool:
        if path.is_file():
            return file in split_files(copy)
        inner = [one for one in others if one.is_relative_to(copy)]
        return file.is_relative_to(copy) and not any(file.is_relative_to(one) for one in inner)

    strategy = cache.delete_files(*(one for one in files if any(is_of(at, one.file_path) for at in copies)))
    return strategy.expected_freed_size, strategy.execute


def _remove_repository(cache: "HFCacheInfo", repository: "CachedRepoInfo") -> None:
    """Another repository may have the same commit, as a copy does, so the library is shown this one alone."""
    alone = replace(cache, repos=frozenset([repository]))
    alone.delete_revisions(*(revision.commit_hash for revision in repository.revisions)).execute()
    if repository.repo_path.exists():  # the library only logs what it could not delete
        shutil.rmtree(repository.repo_path)
