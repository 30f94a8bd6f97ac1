"""Telling whether state computed earlier came from the same weights."""

import hashlib
from importlib.metadata import version
from pathlib import Path

import paceline
from paceline.config.files import visible
from paceline.config.gguf.header import is_gguf, read_header
from paceline.config.partial_copy import ledger_of

_SAMPLE = 2**16  # bytes
_PLACES = 256


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        return sorted([*visible(path, "*config.json"), *visible(path, "*.safetensors")])
    return sorted(read_header(path).files) if is_gguf(path) else [path]


def weights_identity(path: Path, *settings: object) -> str:
    """Of the weights alone, so it outlasts a copy, a second download and an upgrade.

    A fine-tune may change only a few kinds of layer, so each file is sampled all along.
    """
    digest = hashlib.blake2b(repr(settings).encode(), digest_size=8)
    if ledger := ledger_of(path):
        digest.update(ledger.hub_id.encode())
        return digest.hexdigest()
    for file in (one for one in _files(path) if one.suffix != ".json"):
        size = file.stat().st_size
        with file.open("rb", buffering=0) as stream:
            for place in range(_PLACES):
                stream.seek(size * place // _PLACES)
                digest.update(stream.read(_SAMPLE // _PLACES))
        digest.update(str(size).encode())
    return digest.hexdigest()


def checkpoint_identity(path: Path, *settings: object) -> str:
    """Changes with the files, the settings, and the versions of the code that lays state out.

    Hashing 20 GB would take longer than loading it, so a file counts by its size, time and two ends.
    """
    digest = hashlib.blake2b(repr((settings, paceline.__version__, version("mlx"))).encode(), digest_size=12)
    if ledger := ledger_of(path):
        digest.update(ledger.hub_id.encode())
        return digest.hexdigest()
    for file in _files(path):
        status = file.stat()
        digest.update(repr((file.name, status.st_size, status.st_mtime_ns)).encode())
        with file.open("rb") as stream:
            digest.update(stream.read(_SAMPLE))
            stream.seek(max(0, status.st_size - _SAMPLE))
            digest.update(stream.read())
    return digest.hexdigest()
