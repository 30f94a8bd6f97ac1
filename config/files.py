"""A checkpoint's folder as it is on disk: which files count, and whether they have changed."""

import os
import re
from pathlib import Path

Stamp = tuple[tuple[str, int, int, int], ...]

# Not every file: a log or a note that is written beside a model must not reload it.
_READ = re.compile(
    r".*\.(safetensors|gguf|jinja|index\.json)|.*config.*\.json"
    r"|(tokenizer|chat_template|special_tokens_map|modules)\.json"
)
SPLIT = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
LEDGER = "paceline-part.json"  # marks a partial copy
PARTS = re.compile(r"\d+_\w+|additional_chat_templates")  # subfolders, such as an embedder's 1_Pooling


def visible(folder: Path, pattern: str = "*") -> list[Path]:
    """Without macOS's `._NAME` companions, and the hidden files that copying tools and editors leave."""
    return sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))


def printable(text: object) -> str:
    """A name's bytes that are not UTF-8, as escapes such as \\xe9. JSON could not carry them."""
    return re.sub("[\ud800-\udfff]", lambda found: f"\\x{ord(found[0]) & 0xFF:02x}", str(text))


def is_text(name: Path | str) -> bool:
    return printable(name) == str(name)


def split_files(path: Path) -> list[Path]:
    """All the GGUF files of the model that this one belongs to, by its name alone. They may not exist."""
    if not (found := SPLIT.fullmatch(path.name)) or not 0 < int(found[2]) <= int(found[3]):
        return [path]
    stem, _, count, suffix = found.groups()
    return [path.with_name(f"{stem}-{at:05}-of-{count}{suffix}") for at in range(1, int(count) + 1)]


def stamp(path: Path) -> Stamp:
    """Differs once a file has been added, removed or written, even by a copy that keeps its times."""
    try:
        if ((path if path.is_dir() else path.parent) / LEDGER).exists():  # filling it changes no tensor
            return ((str(path), 0, 0, 0),)
        files = split_files(path) if path.is_file() else []
        for child in visible(path):
            inside = visible(child) if PARTS.fullmatch(child.name) else [child]
            files += [file for file in inside if _READ.fullmatch(file.name)]
    except OSError:
        return ()
    return tuple(map(_mark, files))


def _mark(file: Path) -> tuple[str, int, int, int]:
    try:
        status = os.stat(file)
    except OSError:
        return str(file), -1, 0, 0
    return str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns
