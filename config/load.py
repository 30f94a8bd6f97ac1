"""Gathering the settings: flags, then PACELINE_* variables, then paceline.toml."""

import difflib
import logging
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from paceline.config.settings import (
    AUTO,
    PAIRED,
    ConfigError,
    Limits,
    ModelOptions,
    ModelSettings,
    Profile,
    Recovery,
    Section,
    Settings,
)
from paceline.config.text_files import read_text

log = logging.getLogger(__name__)

PREFIX = "PACELINE_"
FILE_NAME = "paceline.toml"
_GROUPS: dict[str, type[Section]] = {"limits": Limits, "recovery": Recovery}
_NAMED: dict[str, type[Section]] = {"models": ModelSettings, "profiles": Profile}


def load_settings(
    flags: Mapping[str, object] | None = None,
    config: Path | None = None,
    environ: Mapping[str, str] = os.environ,
) -> Settings:
    """`flags` maps a setting's name to its value; None and an empty list mean that it was not given."""
    given = {key: value for key, value in (flags or {}).items() if value is not None and value != []}
    upper = _merge(_validate(given, _Flags()), _validate(_variables(environ), _Variables()))
    path = _find_file(config, environ, upper.home)
    if path is None:
        return upper
    settings = _over_file(upper, read_config(path), path)
    log.info("Settings from %s", path)
    return settings


def _over_file(upper: Settings, own: Settings, path: Path) -> Settings:
    settings = _merge(upper, own)
    # A flag also beats a model's own section: otherwise the file would win over it.
    forced = {k: v for k, v in upper.part(ModelOptions).given().items() if k not in (*PAIRED, "disable")}
    models = {name: section.model_copy(update=forced) for name, section in settings.models.items()}
    return settings.model_copy(update={"models": models} if models else {}).read_from(path, upper)


def reread(running: Settings, text: str, path: Path) -> Settings:
    """With the models and profiles that the text has. The rest of a file counts only at the start."""
    new = _over_file(running.from_outside, _parse(text, path), path)
    live = ("model", "models", "profiles", *PAIRED)
    values = {k: v for k, v in running.given().items() if k not in live}
    values |= {k: v for k, v in new.given().items() if k in live}
    return Settings().model_copy(update=values).read_from(path, running.from_outside)


def read_config(path: Path) -> Settings:
    if path.suffix.lower() == ".ini":
        from paceline.config.importers.preset import read_preset  # only now: it is slow to import

        return _validate(read_preset(path), _File(path), path.absolute().parent)
    return _parse(read_text(path), path)


def _parse(text: str, path: Path) -> Settings:
    try:
        data = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path}: {error}{_quote_line(text, error)}") from None
    except RecursionError:
        raise ConfigError(f"{path}: values are nested too deeply") from None
    return _validate(_respell(data, path), _File(path), path.absolute().parent)


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(word, list(known), n=1, cutoff=cutoff)), None)


class _Flags:
    def name(self, key: list[str]) -> str:
        return "--" + key[0].removeprefix("node_").replace("_", "-")


class _Variables:
    def name(self, key: list[str]) -> str:
        return PREFIX + "__".join(key).upper()


class _File:
    def __init__(self, path: Path) -> None:
        self._path = path

    def name(self, key: list[str]) -> str:
        return f"{self._path}: " + ".".join(p if re.fullmatch(r"[\w-]+", p) else f'"{p}"' for p in key)


def _find_file(config: Path | None, environ: Mapping[str, str], home: Path) -> Path | None:
    if named := config or environ.get(PREFIX + "CONFIG"):
        return Path(os.path.expanduser(named))
    return next((path for path in (Path.cwd() / FILE_NAME, home / FILE_NAME) if path.is_file()), None)


def _quote_line(text: str, error: tomllib.TOMLDecodeError) -> str:
    lines = text.split("\n")
    found = re.search(r"at line (\d+)", str(error))
    line = lines[int(found[1]) - 1 if found else -1].strip()
    if re.match(r"api.key", line):
        return ", at api_key"
    return f": {ascii(line[:100])[1:-1]}" if line else ""


def _respell(table: dict[str, Any], path: Path) -> dict[str, Any]:
    """Accepts keys spelled as their flags are (`max-context`). Names of models and profiles are kept."""
    result: dict[str, Any] = {}
    for written, value in table.items():
        key = written.replace("-", "_")
        if key in result:
            raise ConfigError(f"{path}: {key} is set twice")
        if isinstance(value, dict) and key in _NAMED:
            value = {name: _respell(v, path) if isinstance(v, dict) else v for name, v in value.items()}
        elif isinstance(value, dict) and key in _GROUPS:
            value = _respell(value, path)
        result[key] = value
    return result


def _variables(environ: Mapping[str, str]) -> dict[str, Any]:
    keys = [[key] for key in Settings.model_fields if key not in _GROUPS and key not in _NAMED]
    keys += [[group, key] for group, kind in _GROUPS.items() for key in kind.model_fields]
    known = {"__".join(key).upper(): key for key in keys}
    data: dict[str, Any] = {}
    for variable, value in environ.items():
        name = variable.removeprefix(PREFIX)
        if name in (variable, "CONFIG", "NODE_KEY", "CPU_ISA"):  # the CPU kernels read the last
            continue
        if name not in known:
            # Other programs use the prefix too: Kubernetes sets PACELINE_SERVICE_HOST for such a service.
            inner = [full for full in known if full.endswith("__" + name)]
            if close := next(iter(inner), None) or nearest(name, known, cutoff=0.8):
                raise ConfigError(f"{variable} is not a setting; the nearest is {PREFIX}{close}")
            log.warning("%s is not a setting of the server", variable)
        elif value:  # Compose files leave a variable empty to mean "not set"
            *group, key = known[name]
            (data.setdefault(group[0], {}) if group else data)[key] = value
    return data


def _validate(
    data: Mapping[str, Any], source: _Flags | _Variables | _File, base: Path | None = None
) -> Settings:
    try:
        return Settings.model_validate(data, context={"base": base or Path.cwd()})
    except ValidationError as error:
        problems: dict[str, list[str]] = {}
        for detail in error.errors():
            key, problem = _explain(detail)
            problems.setdefault(source.name(key), []).append(problem)
        raise ConfigError("\n".join(f"{at}: {'; or '.join(all_)}" for at, all_ in problems.items())) from None


def _explain(detail: ErrorDetails) -> tuple[list[str], str]:
    first = str(detail["loc"][0])
    depth = 3 if first in _NAMED else 2 if first in _GROUPS else 1  # the rest names list items and unions
    key = [str(part) for part in detail["loc"][:depth]]
    if detail["type"] == "extra_forbidden":
        return key, _unknown(key, detail["input"])
    if detail["type"] in ("model_type", "dict_type"):
        return key, f"should be a section, as in [{first}{'.NAME' * (first in _NAMED)}]"
    problem = detail["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return key, problem if first == "api_key" else f"{problem} (got {repr(detail['input'])[:80]})"


def _unknown(key: list[str], value: object) -> str:
    if key[0] in _NAMED and isinstance(value, dict):
        return f'unknown key; quote a name that holds a dot: [{key[0]}."{key[1]}.{key[2]}"]'
    kind = (_GROUPS | _NAMED).get(key[0], Settings)
    places: dict[str, type[Section]] = {
        "above the first section": Settings,
        "in [models.NAME]": ModelSettings,
    }
    places |= {f"in [{group}]": other for group, other in _GROUPS.items()}
    place = next((where for where, other in places.items() if key[-1] in other.model_fields), None)
    if place:
        return f"{key[-1]} belongs {place}"
    close = nearest(key[-1].lower(), kind.model_fields)
    return (
        f"unknown key; the nearest is {close}" if close else "unknown key; docs/configuration.md lists them"
    )


def _merge(upper: Settings, lower: Settings) -> Settings:
    groups = {key: getattr(upper, key).over(getattr(lower, key)) for key in _GROUPS if key in upper.given()}
    if (
        upper.model
        and lower.model not in (None, upper.model)
        and lower.draft_model not in ((), (AUTO,))
        and not upper.draft_model
    ):
        log.warning("draft_model goes with %s, so it is not used for %s", lower.model, upper.model)
        lower = lower.model_copy(update={"draft_model": (), "draft_kind": None, "mmproj": None})
    for key, none in (("mmproj", None), ("adapter", ())):
        if (
            upper.model
            and lower.model not in (None, upper.model)
            and getattr(lower, key)
            and not getattr(upper, key)
        ):
            log.warning("%s goes with %s, so it is not used for %s", key, lower.model, upper.model)
            lower = lower.model_copy(update={key: none})
    return upper.over(lower).model_copy(update=groups)
