"""Options that the small commands share with `paceline serve`."""

import math
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from paceline.config.drafters import KINDS, listed

_DRAFTERS = f"{KINDS[0].article.title()} {listed([kind.words for kind in KINDS], 'or')}"

Config = Annotated[
    Path | None,
    Option(metavar="FILE", help="The settings file. Default: paceline.toml, here or in PACELINE_HOME."),
]
ModelDir = Annotated[list[str] | None, Option(metavar="DIR", help="A folder of models. Repeatable.")]
DraftModel = Annotated[
    list[str] | None,
    Option(
        metavar="HUB_ID_OR_FOLDER",
        help=f"Speeds up --model by speculative decoding: it guesses tokens, and the model checks them."
        f" {_DRAFTERS}, or auto to find one. Repeatable.",
    ),
]
ChatTemplate = Annotated[
    str | None,
    Option(
        metavar="FILE", help="A Jinja chat template, or a name such as chatml, in place of the model's own."
    ),
]
Node = Annotated[
    list[str] | None,
    Option(metavar="HOST:PORT", help="A `paceline node`, to share a model that is too large. Repeatable."),
]
ServedModel = Annotated[
    str | None,
    Option(metavar="NAME", help="A name from `paceline models`, OWNER/NAME on Hugging Face, or a folder."),
]
ServerUrl = Annotated[
    str | None,
    Option(
        "--url", metavar="URL", help="The server to use. Default: the running one, or else a private one."
    ),
]
ServerKey = Annotated[
    str | None, Option(metavar="KEY", envvar="PACELINE_API_KEY", help="The server's API key.")
]
Quantize = Annotated[str | None, Option(metavar="4|8", help="Quantise an unquantised model at load.")]


def positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise BadParameter("it must be more than 0")
    return value
