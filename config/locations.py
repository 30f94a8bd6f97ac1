"""A model is named by its place: a path, a name in Ollama's store, or a Hub id.

A Hub id is OWNER/NAME[/SUBFOLDER][:TAG][@REVISION]. The tag, or the subfolder's last part, names a GGUF file.
"""

import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from paceline.config import ollama_store
from paceline.config.gguf.file_names import stem

_PART = r"\w[\w.+-]*"
# The revision comes last because it may hold slashes too, as refs/pr/1 does.
_HUB_ID = re.compile(
    rf"(?:hf\.co/|huggingface\.co/)?(\w[\w.-]*/\w[\w.-]*)((?:/{_PART})*)"
    rf"(?::(?!no-think$)({_PART}))?(?:@({_PART}(?:/{_PART})*))?",
    re.ASCII,
)
MAIN = "main"


class HubId(NamedTuple):
    repository: str
    subfolder: str  # empty for the top
    revision: str
    tag: str = ""


def in_ollama(location: str) -> tuple[str, Path] | None:
    """Ollama's name for it, and its manifest."""
    return None if os.path.exists(location) else ollama_store.find(location)


def is_hub_id(location: str) -> bool:
    return bool(_HUB_ID.fullmatch(location)) and not os.path.exists(location) and not in_ollama(location)


def is_pinned(name: str) -> bool:
    """A Hub id with a commit."""
    return bool((hub_id := as_hub_id(name)) and re.fullmatch("[0-9a-f]{40}", hub_id.revision))


def as_hub_id(name: str) -> HubId | None:
    """By its form alone: no path is looked at."""
    return parse_hub_id(name) if _HUB_ID.fullmatch(name) else None


def parse_hub_id(location: str) -> HubId:
    found = _HUB_ID.fullmatch(location)
    assert found, location
    tag = "" if found[3] in (None, "latest") else found[3]
    return HubId(found[1], found[2].removeprefix("/"), found[4] or MAIN, tag)


def from_address(name: str) -> str:
    """The Hub id of a page's address, which may end in /tree/REVISION/SUBFOLDER or /blob/REVISION/FILE."""
    name = re.sub(r"^(https?://)?(huggingface\.co|hf\.co)/", "", name).partition("?")[0].removesuffix("/")
    if not (page := re.fullmatch(r"([^/]+/[^/]+)/(?:tree|blob|resolve)/(refs/pr/\d+|[^/]+)(/.+)?", name)):
        return name
    return f"{page[1]}{page[3] or ''}@{unquote(page[2])}".removesuffix("@main")


def model_id(location: str) -> str:
    """A model's Hub id, Ollama's name for it, its folder's name, or its file's without .gguf."""
    if stored := in_ollama(location):
        return stored[0]
    if is_hub_id(location):
        return location
    name = Path(os.path.abspath(location)).name
    return name if os.path.isdir(location) else stem(name) or name


def file_name(model_id: str) -> str:
    """For what is stored about a model."""
    return quote(model_id.replace("/", "--"), safe="")
