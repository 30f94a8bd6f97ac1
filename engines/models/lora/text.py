"""Where the tokenizer and chat template that were saved with an adapter differ from the model's."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from paceline.config.errors import CheckpointError
from paceline.config.model_text import text_file, text_settings, tokenizer_file
from paceline.config.vocabulary import difference, ordinary_tokens

_MERGE = "so the adapter may answer badly. Merge it into the model, and serve that with its own tokenizer"


class _Added(msgspec.Struct):
    id: int
    content: str


class _Tokenizer(msgspec.Struct):
    added_tokens: list[_Added] = []


def _added_tokens(path: Path) -> dict[int, str]:
    tokenizer = msgspec.json.decode(tokenizer_file(path), type=_Tokenizer)
    return {token.id: token.content for token in tokenizer.added_tokens}


def _templates(path: Path) -> set[str]:
    if (source := text_file(path, "chat_template.jinja")) is not None:
        return {source.decode().strip()}
    stated = (text_settings(path, name) for name in ("chat_template.json", "tokenizer_config.json"))
    found: Any = next(filter(None, (one.get("chat_template") for one in stated)), [])
    return {found.strip()} if isinstance(found, str) else {one["template"].strip() for one in found}


def _end_token(path: Path) -> object:
    token = text_settings(path, "tokenizer_config.json").get("eos_token")
    return token.get("content") if isinstance(token, dict) else token


def _other_template(folder: Path, model: Path) -> str | None:
    if not (own := _templates(folder)) or own <= _templates(model):
        return None
    return (
        "comes with another chat template than the model's, and may answer badly without it. "
        "It is used only if the chat_template setting names a file that holds it"
    )


def _other_tokens(folder: Path, model: Path) -> str | None:
    """By content, since saving a tokenizer again changes its file."""
    how = None
    if (folder / "tokenizer.json").exists():
        ordinary = ordinary_tokens(model)
        known = ordinary | _added_tokens(model)
        new = [text for id, text in _added_tokens(folder).items() if known.get(id) != text]
        how = f"it adds {new[0]!r:.40}" if new else difference(ordinary_tokens(folder), ordinary)
    if not how and (end := _end_token(folder)) and end != _end_token(model):
        how = f"it ends an answer with {end!r:.40}"
    return how and f"comes with another tokenizer than the model's ({how}). The model's is used, {_MERGE}"


def unread_text(folder: Path, model: Path) -> list[str]:
    """Each follows the adapter's name in a sentence for the model's `fallbacks`."""

    def attempt(compare: Callable[[Path, Path], str | None], what: str) -> str | None:
        with suppress(CheckpointError, OSError, ValueError, LookupError, TypeError, AttributeError):
            return compare(folder, model)
        return f"comes with a {what} that cannot be compared with the model's. The model's is used"

    return list(
        filter(None, (attempt(_other_template, "chat template"), attempt(_other_tokens, "tokenizer")))
    )
