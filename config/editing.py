"""Changing paceline.toml for its owner. Comments, order and spelling stay as they were."""

import os
import shutil
import tempfile
import tomllib
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from paceline.config.load import FILE_NAME, reread
from paceline.config.settings import ConfigError, Settings
from paceline.config.text_files import read_text

Table = MutableMapping[str, Any]


def spelled(table: Mapping[str, Any], key: str) -> str:
    return next((own for own in table if own.replace("-", "_") == key), key)


def change(table: Table, values: Mapping[str, Any]) -> None:
    """None removes a key."""
    for key, value in values.items():
        try:
            if value is None:
                table.pop(spelled(table, key), None)
            elif isinstance(value, dict):
                table[spelled(table, key)] = inline = tomlkit.inline_table()
                inline.update(value)
            else:
                table[spelled(table, key)] = value
        except (TOMLKitError, ValueError, TypeError):
            raise ConfigError(f"{key[:100]}: a TOML file cannot hold that value") from None


class SettingsFile:
    """The file as it is on disk now, so that nothing typed into it since the start is lost."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self.path = settings, settings.file or settings.home / FILE_NAME
        if settings.is_preset:
            raise ConfigError(
                f"{self.path} is llama.cpp's, and Paceline does not write to it."
                " `paceline config import` makes a paceline.toml of it"
            )
        try:
            self.document = tomlkit.parse(read_text(self.path) if self.path.exists() else "")
        except TOMLKitError as error:
            raise ConfigError(f"{self.path}: {error}") from None

    def find(self, group: str, name: str) -> Table | None:
        sections = self.document.get(group)
        return own if isinstance(sections, dict) and isinstance(own := sections.get(name), dict) else None

    def section(self, group: str, name: str) -> Table:
        """It is made if need be."""
        if self.find(group, name) is None:
            sections = self.document.setdefault(group, tomlkit.table(is_super_table=True))
            if not isinstance(sections, dict):
                raise ConfigError(f"{self.path}: {group} should be sections, as in [{group}.NAME]")
            dotted = any(key and key.key == group and key.is_dotted() for key, _ in self.document.body)
            inline = dotted or isinstance(sections, tomlkit.items.InlineTable)
            self.document[group][name] = tomlkit.inline_table() if inline else tomlkit.table()
        table: Table = self.document[group][name]
        return table

    def remove(self, group: str, name: str) -> None:
        if self.find(group, name) is not None:
            del self.document[group][name]
            if not self.document[group]:
                del self.document[group]

    def checked(self) -> Settings:
        """The server's settings, with the models and profiles as they now stand here. Raises ConfigError."""
        with suppress(tomllib.TOMLDecodeError):
            if tomllib.loads(text := self.document.as_string()) == self.document.unwrap():
                return reread(self._settings, text, self.path)
        raise ConfigError(
            f"The layout of {self.path} would make this change move other keys. Edit it by hand"
        )

    def save(self) -> None:
        """Whole or not at all, in UTF-8."""
        real = self.path.resolve()
        try:
            real.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            ending = "\r\n" if real.exists() and b"\r" in real.read_bytes() else "\n"
            if real.exists() and not os.access(real, os.W_OK):
                raise PermissionError(0, "it is read-only")
            with tempfile.TemporaryDirectory(dir=real.parent, prefix=".") as scratch:
                (draft := Path(scratch, real.name)).touch(0o600)
                draft.write_text(self.document.as_string(), "utf-8", newline=ending)
                if real.exists():
                    shutil.copymode(real, draft)
                draft.replace(real)
        except OSError as error:
            raise ConfigError(
                f"{self.path} cannot be written: {error.strerror}. Nothing is changed"
            ) from None
