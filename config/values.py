"""Value types that accept what people write in a file, a variable or a flag."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, TypeAdapter, ValidationInfo

from paceline.config.chat_templates import NAMED
from paceline.config.drafters import kind_names, listed
from paceline.config.features import switches

T = TypeVar("T")
RESERVED_ARGUMENTS = (
    "messages",
    "tools",
    "add_generation_prompt",
)  # of a chat template: the server sets them
NODE_PORT = 8100
_byte_size = TypeAdapter(ByteSize)


def _to_bytes(value: object) -> object:
    if not isinstance(value, str):
        return value
    try:
        if "," not in value:  # ByteSize would read "1,5GB" as one byte
            return int(_byte_size.validate_python(value))
    except ValueError:
        pass
    raise ValueError("expected a size such as 512MiB or 1.5GB")


def _plausible_size(size: int) -> int:
    if 0 < size < 1024:
        raise ValueError(f'{size} would be bytes; add a unit, as in "{size}GiB"')
    return size


def _origin(text: str) -> str:
    origin = text.removesuffix("/")
    if origin not in ("*", "null") and not re.fullmatch(r"[\w*+.-]+://[^/]+", origin):
        raise ValueError("expected an origin such as http://localhost:3000, or *")
    return origin


def _node(text: str) -> str:
    found = re.fullmatch(r"([\w.-]+)(?::(\d{1,5}))?", text.strip(), re.ASCII)
    if not found or not 0 < (port := int(found[2] or NODE_PORT)) < 2**16:
        raise ValueError(
            f"expected a host name or an IPv4 address, and a port, such as studio.local:{NODE_PORT}"
        )
    return f"{found[1].lower()}:{port}"


def _one_of(choices: Callable[[], list[str]]) -> BeforeValidator:
    def check(value: object) -> object:
        if value not in choices():
            raise ValueError(f"should be {listed(map(repr, choices()), 'or')}")
        return value

    return BeforeValidator(check)


def _to_list(value: object) -> object:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def _one_or_more(value: object) -> object:
    return (value,) if isinstance(value, str) else value


def _to_int(value: object) -> object:
    return int(value) if isinstance(value, str) and value.strip().isdecimal() else value


def _from_json(value: object) -> object:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise ValueError("expected a table, or a JSON object") from None


def _template_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    if reserved := [key for key in RESERVED_ARGUMENTS if key in arguments]:
        raise ValueError(f"cannot set {reserved[0]!r}")
    return arguments


def _base(info: ValidationInfo) -> Path:
    """What relative paths start from: the config file's folder, or else the working directory."""
    return info.context["base"] if info.context else Path.cwd()


def _absolute(path: Path, info: ValidationInfo) -> Path:
    if "\0" in str(path):
        raise ValueError("a path cannot hold a NUL character")
    try:
        return _base(info) / path.expanduser()
    except RuntimeError:
        raise ValueError("the home folder that ~ stands for is unknown") from None


def _template(path: Path, info: ValidationInfo) -> Path:
    """The name of one of our own stays as it is, unless a file has that name."""
    file = _absolute(path, info)
    return path if str(path) in NAMED and not os.path.isfile(file) else file


def _anchor(location: str, info: ValidationInfo) -> str:
    """Makes a path absolute, and leaves alone what can only be a Hub id or a model's name."""
    path = _absolute(Path(location), info)
    return str(path) if location.startswith(("~", "./", "../")) or os.path.exists(path) else location


Bytes = Annotated[int, BeforeValidator(_to_bytes), Field(ge=0), AfterValidator(_plausible_size)]
Many = Annotated[tuple[T, ...], BeforeValidator(_to_list)]  # a list, or one string with commas
Numeric = Annotated[T, BeforeValidator(_to_int)]  # lets "4" match Literal[4]
Name = Annotated[str, Field(min_length=1)]
# One string is one stop, commas and all. The limits are those of a request.
Stops = Annotated[
    tuple[Annotated[str, Field(min_length=1, max_length=1024)], ...],
    Field(max_length=256),
    BeforeValidator(_one_or_more),
]
TemplateArguments = Annotated[
    dict[str, Any], BeforeValidator(_from_json), AfterValidator(_template_arguments)
]
KindName = Annotated[str, _one_of(kind_names)]
Switch = Annotated[str, _one_of(switches)]
Origin = Annotated[str, AfterValidator(_origin)]
NodeAddress = Annotated[str, AfterValidator(_node)]
Folder = Annotated[Path, AfterValidator(_absolute)]
File = Folder
ChatTemplate = Annotated[Path, AfterValidator(_template)]
Location = Annotated[Name, AfterValidator(_anchor)]  # a path or a Hub id


def format_bytes(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
