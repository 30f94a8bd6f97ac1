"""A copy of a checkpoint on the Hub that has only some of its tensors, for one machine of a split model.

Its weight files have their full length and their headers, and holes that take no room on disk. So it opens as
any checkpoint does. A ledger beside them says which bytes are there; a hole must never be read as weights.
"""

import fcntl
import json
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from paceline.config.errors import CheckpointError
from paceline.config.files import LEDGER, visible
from paceline.config.gguf.header import read_header
from paceline.config.values import format_bytes

FORMAT_VERSION = 1
_PIECE = 2**28  # bytes of one request, and so the most that an interruption loses
_SAY_EVERY = 2**24

Say = Callable[[str], None]


class Span(NamedTuple):
    file: Path
    start: int
    end: int


class Ledger(msgspec.Struct, kw_only=True):
    version: int = FORMAT_VERSION
    hub_id: str  # with the commit
    repository: str
    commit: str
    paths: dict[str, str]  # of each weight file in the repository, by its name here
    held: dict[str, list[tuple[int, int]]] = {}  # by file: ranges of bytes, in order


def _folder(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def ledger_of(path: Path) -> Ledger | None:
    """None for a whole checkpoint."""
    if not (file := _folder(path) / LEDGER).exists():
        return None
    try:
        ledger = msgspec.json.decode(file.read_bytes(), type=Ledger)
    except (OSError, msgspec.DecodeError) as error:
        raise CheckpointError(f"{file} cannot be read ({error}); delete its folder") from None
    if ledger.version != FORMAT_VERSION:
        raise CheckpointError(f"{file} is from a later Paceline; delete its folder")
    return ledger


def write_ledger(folder: Path, ledger: Ledger) -> None:
    (draft := folder / f".{LEDGER}").write_bytes(msgspec.json.encode(ledger))
    draft.replace(folder / LEDGER)


def _stored(path: Path) -> Iterator[tuple[str, Span]]:
    if path.is_file():
        for one in read_header(path).tensors.values():
            yield one.name, Span(one.file, one.offset, one.offset + one.size)
    for file in visible(path, "*.safetensors"):
        with file.open("rb") as stream:
            header = json.loads(stream.read(size := int.from_bytes(stream.read(8), "little")))
        header.pop("__metadata__", None)
        for name, entry in () if file.name.startswith("consolidated") else header.items():
            yield name, Span(file, *(8 + size + at for at in entry["data_offsets"]))


def tensor_spans(path: Path) -> dict[str, Span]:
    """Where each stored tensor is, in any checkpoint. A drafter's file beside the model may repeat a name."""
    return dict(sorted(_stored(path), key=lambda item: item[1].file.name.startswith("model")))


def _merged(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, end in sorted(ranges):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        elif start < end:
            merged.append((start, end))
    return merged


def lacking(wanted: Iterable[tuple[int, int]], held: list[tuple[int, int]]) -> list[tuple[int, int]]:
    gaps = []
    for start, end in _merged(wanted):
        for first, last in held:
            if first < end and start < last:
                gaps.append((start, first))
                start = last
        gaps.append((start, end))
    return [(at, min(at + _PIECE, end)) for start, end in gaps for at in range(start, end, _PIECE)]


def _download(ledger: Ledger, span: Span, advance: Callable[[int], None]) -> None:
    import httpx
    from huggingface_hub import constants, hf_hub_url
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    url = hf_hub_url(ledger.repository, ledger.paths[span.file.name], revision=ledger.commit)
    wanted = f"{span.start}-{span.end - 1}"
    headers = build_hf_headers() | {"Range": f"bytes={wanted}", "Accept-Encoding": "identity"}
    try:
        with (
            httpx.stream(
                "GET", url, headers=headers, follow_redirects=True, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
            ) as response,
            span.file.open("r+b") as stream,
        ):
            if not response.headers.get("Content-Range", "").startswith(f"bytes {wanted}/"):
                raise OSError(f"asked for a part of {span.file.name}, the Hub answers {response.status_code}")
            stream.seek(span.start)
            for piece in response.iter_bytes():
                advance(stream.write(piece))
            if stream.tell() != span.end:
                raise OSError(f"a part of {span.file.name} came cut short")
            stream.flush()
            os.fsync(stream.fileno())
    except (OSError, httpx.HTTPError) as error:
        raise CheckpointError(f"Cannot download {ledger.hub_id}: {error}") from None


def fill_spans(folder: Path, spans: Collection[Span], progress: Say) -> None:
    with (folder / f".{LEDGER}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        ledger = ledger_of(folder)
        assert ledger is not None
        gaps = [
            Span(folder / name, *gap)
            for name in ledger.paths
            for gap in lacking((one[1:] for one in spans if one.file.name == name), ledger.held.get(name, []))
        ]
        total, done = format_bytes(sum(gap.end - gap.start for gap in gaps)), 0

        def advance(size: int) -> None:
            nonlocal done
            if done // _SAY_EVERY != (done + size) // _SAY_EVERY or not done:
                progress(f"downloading its layers: {format_bytes(done)} of {total}")
            done += size

        for gap in gaps:
            _download(ledger, gap, advance)
            ledger.held[gap.file.name] = _merged([*ledger.held.get(gap.file.name, []), gap[1:]])
            write_ledger(folder, ledger)


def fill(path: Path, names: Collection[str] | None, progress: Say) -> None:
    """Downloads those tensors, or all, if this is a partial copy that lacks any. Raises CheckpointError."""
    if ledger_of(path) is not None:
        spans = [span for name, span in _stored(path) if names is None or name in names]
        fill_spans(_folder(path), spans, progress)
