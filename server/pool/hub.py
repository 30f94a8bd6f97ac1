"""From what the operator named to files on disk. No chat request ever reaches this module."""

import glob
import logging
import os
import posixpath
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NoReturn

from paceline.config import ollama_store
from paceline.config.checkpoint import CheckpointError, check_name, read_checkpoint
from paceline.config.files import visible
from paceline.config.gguf import file_names
from paceline.config.gguf.header import read_header, split_files
from paceline.config.locations import MAIN, HubId, in_ollama, is_hub_id, parse_hub_id
from paceline.config.settings import ConfigError
from paceline.server.pool.hub_files import GUIDES, gguf_model, needed, on_disk, under

log = logging.getLogger(__name__)

Progress = Callable[[int, int], None]  # bytes done, and in all
_PROGRESS_S = 0.2


def cache_folder() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).expanduser().resolve()


def announce_change() -> None:
    """A running server looks at this one time before each request."""
    with suppress(OSError):
        os.utime(cache_folder())


def find(location: str) -> Path | None:
    """A folder, a file or a manifest of Ollama's; None for a Hub id that has yet to be downloaded."""
    if stored := in_ollama(location):
        return stored[1]
    if not is_hub_id(location):
        path = Path(os.path.abspath(os.path.expanduser(location)))
        check_name(path)
        if not os.path.exists(path):
            raise ConfigError(_nowhere(location))
        return first if os.path.exists(first := split_files(path)[0]) else path
    return cached(location)


def cached(location: str) -> Path | None:
    """A Hub id's files, if the cache has them all."""
    hub_id = parse_hub_id(location)
    return (snapshot := _snapshot(hub_id)) and _whole(hub_id, snapshot)


def _nowhere(location: str) -> str:
    if file_names.has_suffix(location):
        return f"{location}: there is no such file"
    message = f"{location} is neither a folder that exists nor a Hub id such as owner/name"
    stored = [name for store in ollama_store.stores() for name, _ in ollama_store.manifests(store)]
    if "/" in location or not (stored or ":" in location):
        return message
    return (
        f"{message}, and Ollama's store ({ollama_store.stores()[0]}) has {', '.join(stored) or 'no models'}"
    )


def download(location: str, progress: Progress | None = None) -> Path:
    """Asks the Hub for the revision, and fetches what the cache lacks. By default with a bar on stderr."""
    log.info("Downloading %s", location)
    with explained(location), nullcontext(progress) if progress else _on_terminal() as told:
        place = _download(parse_hub_id(location), told)
    announce_change()
    return place


def abandon(signal_number: int, _: object) -> NoReturn:
    """A signal handler that exits at once, where a normal exit would wait for the files being downloaded.

    It deletes those, since the library never takes up a file that another process began.
    """
    try:
        if "huggingface_hub.file_download" in sys.modules:
            _delete_open_partials()
    finally:
        os._exit(128 + signal_number)


def _delete_open_partials() -> None:
    held = []
    for descriptor in os.listdir("/dev/fd"):
        with suppress(OSError):
            held.append(os.fstat(int(descriptor)))
    for file in cache_folder().glob("models--*/blobs/*.incomplete"):
        with suppress(OSError):
            if any(os.path.samestat(file.stat(), one) for one in held):
                file.unlink()


@contextmanager
def _on_terminal() -> Iterator[Progress]:
    """One bar of bytes on stderr, unless that is a file or a pipe."""
    from tqdm import tqdm  # type: ignore[import-untyped]

    with tqdm(unit="B", unit_scale=True, unit_divisor=1024, leave=False, disable=None) as bar:

        def show(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield show


def _bar(progress: Progress, total: int) -> Any:
    """In place of the library's bars. It has one for files, and two that count the same bytes."""
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})
            self._of_bytes, self._done = kwargs.get("unit") == "B", 0

        def update(self, size: float | None = 1) -> None:
            self._done += int(size or 0)
            if self._of_bytes and self._done > said[0] and time.monotonic() > said[1] + _PROGRESS_S:
                said[:] = self._done, time.monotonic()
                progress(min(self._done, total), total)

    said = [0.0, 0.0]
    progress(0, total)
    return Bar


@contextmanager
def explained(location: str) -> Iterator[None]:
    """Turns whatever stops a download into a ConfigError."""
    from huggingface_hub import errors  # slow to import

    try:
        yield
        return
    except ConfigError as error:
        reason = str(error)
    except errors.GatedRepoError:
        reason = "it is gated: accept its terms on the Hub, then run `hf auth login`"
    except errors.RepositoryNotFoundError:
        local = "file" if file_names.has_suffix(location) else "folder"
        reason = f"there is no such {local}, and the Hub has no such model (a private one needs HF_TOKEN)"
    except errors.RevisionNotFoundError:
        reason = f"it has no branch, tag or commit {parse_hub_id(location).revision}"
    except Exception as error:  # the Hub's client lets the errors of several transports through
        reason = _first_line(error)
    raise ConfigError(f"Cannot download {location}: {reason}")


def complete(location: str) -> Path:
    """Downloads; failing that, makes do with a cached copy that has its config, weights and tokenizer."""
    try:
        return download(location)
    except ConfigError as error:
        hub_id = parse_hub_id(location)
        places = [_usable(hub_id, current, on_disk(current))] if (current := _snapshot(hub_id)) else []
        if hub_id.revision == MAIN and _ref(hub_id).is_file():
            # Another program's interrupted update, or that of another subfolder, has moved the branch on.
            older = sorted(visible(_repository(hub_id) / "snapshots"), key=os.path.getmtime, reverse=True)
            places += (_whole(hub_id, one) for one in older)
        if (path := next(filter(None, places), None)) is None:
            raise
        log.warning("%s. Using the files that are in the cache, in %s", error, path)
        return path


def fetch(location: str) -> Path:
    """The files of a folder or a Hub id, downloaded if need be. Raises ConfigError."""
    return find(location) or complete(location)


def companions(location: str, model: Path, *, tower: bool = True, drafter: str | None = None) -> list[str]:
    """Hub ids of what a downloaded GGUF model can use and lacks: one vision tower, and a drafter of a kind.

    They wait for the model, since only its header tells whether they are of use. Raises CheckpointError.
    """
    if not is_hub_id(location) or not model.is_file():
        return []
    from paceline.config.gguf.architectures import ARCHITECTURES  # with NumPy, which is slow to import

    checkpoint = read_checkpoint(model, "none")
    if checkpoint.drafter or not (found := repository_of(model)):
        return []
    repository, snapshot, paths = found
    name, choices = model.relative_to(snapshot).as_posix(), []
    if tower and ARCHITECTURES[read_header(model).architecture].tower:
        choices.append(file_names.projectors(name, paths))
    if drafter and drafter not in [kind.name for kind in checkpoint.drafters_inside]:
        choices.append(file_names.drafters(name, paths, drafter))
    lacking = (names[0] for names in choices if names and not any((snapshot / n).exists() for n in names))
    return [f"{repository}/{one}@{snapshot.name}" for one in lacking]


def repository_of(model: Path) -> tuple[str, Path, list[str]] | None:
    """For a model in the cache: its repository, its snapshot, and all the files that the commit has."""
    for snapshot in (model, *model.parents):
        name = snapshot.parent.parent.name.removeprefix("models--").replace("--", "/", 1)
        if snapshot.parent == _repository(hub_id := HubId(name, "", MAIN)) / "snapshots":
            return (name, snapshot, paths) if (paths := _listed(hub_id, snapshot)) else None
    return None


def file_sizes(hub_id: HubId, commit: str) -> dict[str, int]:
    from huggingface_hub import RepoFile, list_repo_tree

    tree = list_repo_tree(hub_id.repository, revision=commit, recursive=True)
    return {file.path: file.size for file in tree if isinstance(file, RepoFile)}


def download_bytes(location: str) -> int:
    """Asks the Hub for the size of a model's weights. Raises ConfigError."""
    hub_id = parse_hub_id(location)
    try:
        sizes = file_sizes(hub_id, ask_commit(hub_id))
    except Exception as error:
        raise ConfigError(f"the Hub does not give it ({_first_line(error)})") from None
    if model := gguf_model(hub_id, list(sizes)):
        return sum(sizes.get(file.as_posix(), 0) for file in split_files(Path(model)))
    own = (path for path in sizes if posixpath.dirname(path) == hub_id.subfolder)
    return sum(sizes[path] for path in own if path.endswith(".safetensors"))


def fetch_tower(location: str, model: Path) -> None:
    for hub_id in companions(location, model):
        fetch(hub_id)


def _download(hub_id: HubId, progress: Progress) -> Path:
    """By commit. Given a branch, the library moves it before it has the files, and hides an absent Hub."""
    from huggingface_hub import snapshot_download

    commit = ask_commit(hub_id)
    paths = list(sizes := file_sizes(hub_id, commit))
    names = under(hub_id.subfolder, paths)

    def get(subfolder: str, wanted: list[str], progress: Progress = progress) -> Path:
        files = [posixpath.join(subfolder, name) for name in wanted]
        bar = _bar(progress, sum(sizes.get(file, 0) for file in files))
        patterns = [*map(glob.escape, files)]
        snapshot = snapshot_download(
            hub_id.repository, revision=commit, allow_patterns=patterns, tqdm_class=bar
        )
        return Path(snapshot, subfolder)

    if model := gguf_model(hub_id, paths):
        place = get("", [file.as_posix() for file in split_files(Path(model))]) / model
    elif "config.json" in names and not hub_id.tag:
        place = get(hub_id.subfolder, needed(names, get(hub_id.subfolder, list(GUIDES), lambda *_: None)))
    else:
        raise ConfigError(no_model(hub_id, paths))
    _check(place)
    ref = _ref(hub_id)
    if hub_id.revision != commit and not (ref.is_file() and ref.read_text() == commit):
        ref.parent.mkdir(parents=True, exist_ok=True)
        partial = ref.with_name(f".{ref.name}.{os.getpid()}")
        partial.write_text(commit)
        partial.replace(ref)
    return place


def ask_commit(hub_id: HubId) -> str:
    from huggingface_hub import errors, model_info

    try:
        return str(model_info(hub_id.repository, revision=hub_id.revision, timeout=30).sha)
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
        raise
    except Exception as error:
        raise ConfigError(f"the Hub could not be reached ({_first_line(error)})") from None


def no_model(hub_id: HubId, paths: list[str]) -> str:
    if hub_id.tag or file_names.has_suffix(hub_id.subfolder):
        files = [file_names.tag_of(path, paths) or path for path in paths if file_names.is_first(path)]
        wanted = f"with the tag {hub_id.tag}" if hub_id.tag else hub_id.subfolder
        return f"it has no GGUF file {wanted}" + (f"; it has {', '.join(files)}" if files else "")
    folders = [posixpath.dirname(path) for path in paths if posixpath.basename(path) == "config.json"]
    revision = "" if hub_id.revision == MAIN else f"@{hub_id.revision}"
    choices = ", ".join(f"{hub_id.repository}/{folder}".rstrip("/") + revision for folder in folders)
    return "it has no config.json" + (
        f"; name one of {choices}" if choices else " and no GGUF file, so it is not a model"
    )


def _first_line(error: Exception) -> str:
    return str(error.__cause__ or error).strip().partition("\n")[0] or type(error).__name__


def _repository(hub_id: HubId) -> Path:
    return cache_folder() / f"models--{hub_id.repository.replace('/', '--')}"


def _ref(hub_id: HubId) -> Path:
    return _repository(hub_id) / "refs" / hub_id.revision


def _snapshot(hub_id: HubId) -> Path | None:
    commit = hub_id.revision
    try:
        if not re.fullmatch("[0-9a-f]{40}", commit):
            commit = _ref(hub_id).read_text().strip()
    except (OSError, ValueError):
        return None
    return _repository(hub_id) / "snapshots" / commit


def _listed(hub_id: HubId, snapshot: Path) -> list[str] | None:
    """The commit's files, if the cache has a list of them."""
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        return [file.path for file in get_cached_repo_tree(hub_id.repository, revision=snapshot.name)]
    except (errors.CachedRepoTreeNotFoundError, ValueError):
        return None


def _whole(hub_id: HubId, snapshot: Path) -> Path | None:
    """The model, if it has all that the commit's list of files has for it.

    A cache that has no list is taken at its word.
    """
    if (paths := _listed(hub_id, snapshot)) is None:
        return _usable(hub_id, snapshot, on_disk(snapshot))
    folder = snapshot / hub_id.subfolder
    whole = gguf_model(hub_id, paths) or all(
        os.path.isfile(folder / name) for name in needed(under(hub_id.subfolder, paths), folder)
    )
    return _usable(hub_id, snapshot, paths) if whole else None


def _check(place: Path) -> None:
    if place.is_file():  # whether it can be served is not for a download to say
        read_header(place)
    elif not read_checkpoint(place).drafter and not visible(place, "tokenizer*"):
        raise CheckpointError(f"{place} has no tokenizer")


def _usable(hub_id: HubId, snapshot: Path, paths: list[str]) -> Path | None:
    if not (model := gguf_model(hub_id, paths)) and hub_id.tag:
        return None
    try:
        _check(place := snapshot / (model or hub_id.subfolder))
    except CheckpointError:
        return None
    return place
