"""One of the names that clients may ask for."""

from dataclasses import dataclass, replace
from pathlib import Path

from paceline.config.checkpoint import Task
from paceline.config.files import Stamp
from paceline.config.settings import Defaults

NO_THINK = ":no-think"


@dataclass(frozen=True)
class Served:
    """One name in /v1/models: a model, an alias, a profile or `<id>:no-think`."""

    name: str
    model_id: str
    path: Path
    created: int
    max_context: int
    defaults: Defaults  # profile over model over server
    task: Task = "chat"
    record_bytes: int | None = None  # the most to keep of its requests; None if they are not recorded
    chat_template: Path | None = None  # in place of the checkpoint's
    mmproj: Path | None = None
    adapter: str | None = None  # the name of a LoRA adapter
    thinks: bool = False
    stamp: Stamp = ()  # of the files that all this was read from

    def without_thinking(self) -> "Served":
        defaults = self.defaults.model_copy(update={"enable_thinking": False})
        return replace(self, name=self.name + NO_THINK, defaults=defaults)
