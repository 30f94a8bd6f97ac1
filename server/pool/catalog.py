"""The names that clients may ask for."""

from dataclasses import dataclass
from pathlib import Path

from paceline.config.settings import Defaults


@dataclass(frozen=True)
class Served:
    """One name in /v1/models: a model, an alias, a profile or `<id>:no-think`."""

    name: str
    model_id: str
    path: Path
    created: int
    max_context: int
    defaults: Defaults  # profile over model over server
