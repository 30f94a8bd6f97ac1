"""Begins a partial copy of a model on the Hub: all but its weights. See `config.partial_copy`."""

import posixpath
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from paceline.config.errors import CheckpointError
from paceline.config.files import split_files
from paceline.config.gguf import file_names
from paceline.config.gguf.header import read_header
from paceline.config.locations import file_name, parse_hub_id
from paceline.config.partial_copy import Ledger, Span, fill_spans, ledger_of, write_ledger
from paceline.config.settings import ConfigError
from paceline.server.pool import hub
from paceline.server.pool.hub_files import GUIDES, gguf_model, needed, under

_FIRST_BYTES = 2**16  # of a file, in the hope that they hold its header
_MOST_HEADER_BYTES = 2**27
_SMALL_BYTES = 2**20  # of a GGUF tensor outside the layers, such as RoPE's factors, that its config may need
_IN_CACHE = re.compile(r".*/models--([^/]+?)--([^/]+)/snapshots/([0-9a-f]{40})(/.+)?")


def pinned_id(path: Path) -> str | None:
    """The Hub id, with its commit, of a partial copy or of a model in a Hugging Face cache."""
    if ledger := ledger_of(path):
        return ledger.hub_id
    found = _IN_CACHE.fullmatch(path.as_posix())
    return found and f"{found[1]}/{found[2]}{found[4] or ''}@{found[3]}"


def find(location: str, home: Path) -> Path | None:
    folder = home / "parts" / file_name(location)
    if not folder.is_dir() or (ledger := ledger_of(folder)) is None:
        return None
    return folder / first if file_names.has_suffix(first := min(ledger.paths)) else folder


def discard(location: str, home: Path) -> None:
    shutil.rmtree(home / "parts" / file_name(location), ignore_errors=True)


def outline(location: str, home: Path, *, tower: bool) -> Path:
    """`tower` asks for a GGUF model's vision tower too. Raises ConfigError."""
    if found := find(location, home):
        return found
    with hub.explained(location):
        (home / "parts").mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=home / "parts", prefix=".") as scratch:
            _outline(location, Path(scratch, "model"), Path(scratch, "downloads"), tower)
            with suppress(OSError):  # another process was quicker
                Path(scratch, "model").rename(home / "parts" / file_name(location))
        if found := find(location, home):
            return found
        raise ConfigError(f"{home / 'parts' / file_name(location)} is in the way. Delete it, and try again")


def _outline(location: str, folder: Path, downloads: Path, tower: bool) -> None:
    from huggingface_hub import hf_hub_download

    hub_id = parse_hub_id(location)
    repository, commit = hub_id.repository, hub.ask_commit(hub_id)
    sizes = hub.file_sizes(hub_id, commit)

    def get(path: str, name: str) -> None:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Path(hf_hub_download(repository, path, revision=commit, local_dir=downloads)).replace(folder / name)

    folder.mkdir()
    if model := gguf_model(hub_id, list(sizes)):
        paths = {file.name: file.as_posix() for file in split_files(Path(model))}
        for path in file_names.projectors(model, sizes)[:tower]:
            get(path, posixpath.basename(path))
    elif "config.json" in (names := under(hub_id.subfolder, sizes)) and not hub_id.tag:
        for name in {*GUIDES} & {*names}:
            get(posixpath.join(hub_id.subfolder, name), name)
        paths = {name: posixpath.join(hub_id.subfolder, name) for name in needed(names, folder)}
        for name in [name for name in paths if "/" in name or not name.endswith(".safetensors")]:
            get(paths.pop(name), name)
    else:
        raise ConfigError(hub.no_model(hub_id, list(sizes)))
    if not paths:
        raise ConfigError("it has no .safetensors weights")
    pinned = f"{posixpath.join(repository, model or hub_id.subfolder).rstrip('/')}@{commit}"
    write_ledger(folder, Ledger(hub_id=pinned, repository=repository, commit=commit, paths=paths))
    for name, path in paths.items():
        with (folder / name).open("wb") as stream:
            stream.truncate(sizes[path])
    (_gguf_headers if model else _safetensors_headers)([folder / name for name in paths])


def _get_starts(ends: dict[Path, int]) -> None:
    spans = [Span(file, 0, min(end, file.stat().st_size)) for file, end in ends.items()]
    fill_spans(spans[0].file.parent, spans, lambda _: None)


def _safetensors_headers(files: list[Path]) -> None:
    _get_starts(ends := dict.fromkeys(files, 8))
    for file in files:
        with file.open("rb") as stream:
            ends[file] += min(int.from_bytes(stream.read(8), "little"), _MOST_HEADER_BYTES)
    _get_starts(ends)


def _gguf_headers(files: list[Path]) -> None:
    """Only reading a header tells its length. One that runs into a hole may seem sound."""
    size = _FIRST_BYTES
    while True:
        _get_starts(dict.fromkeys(files, size := 2 * size))
        try:
            infos = read_header(files[0]).tensors.values()
        except CheckpointError:
            if size >= _MOST_HEADER_BYTES:
                raise
            continue
        if all(min((one.offset for one in infos if one.file == file), default=0) <= size for file in files):
            break
    small = (one for one in infos if not one.name.startswith("blk.") and one.size <= _SMALL_BYTES)
    fill_spans(files[0].parent, [Span(x.file, x.offset, x.offset + x.size) for x in small], lambda _: None)
