"""`paceline forget`."""

import shutil
import tempfile
from pathlib import Path
from typing import Annotated
from urllib.parse import unquote

from typer import Option

_FORGOTTEN = ".forgotten-"


def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def forget(
    model: Annotated[
        str | None, Option("--model", metavar="MODEL", help="Only this one. Default: every model.")
    ] = None,
    config: Annotated[Path | None, Option(metavar="FILE", help="Settings, as for `paceline serve`.")] = None,
) -> None:
    """Delete all that `serve --learn` has kept: prompts, answers and drafters.

    A running server notices, and starts afresh.
    """
    from paceline.config import locations
    from paceline.config.files import printable, visible
    from paceline.config.learning import learnt_folder
    from paceline.config.load import load_settings
    from paceline.config.settings import ConfigError
    from paceline.config.values import format_bytes

    settings = load_settings({}, config)
    root = learnt_folder(settings.home)
    folders = known = visible(root)
    if model is not None:
        sections = (name for name, one in settings.models.items() if model in (one.path, *one.aliases))
        names = filter(None, (model, model and locations.model_id(model), *sections))
        wanted = {learnt_folder(settings.home, name) for name in names}
        if not (folders := [folder for folder in known if folder in wanted]) and known:
            choices = ", ".join(unquote(folder.name).replace("--", "/") for folder in known)
            raise ConfigError(printable(f"Nothing is kept for {model!r}. These have learnt: {choices}"))
    if not folders:
        print(f"Nothing is kept in {root}.")
    try:
        for folder in folders:
            # Moved first, so that a running server can add nothing to it.
            moved = folder.rename(Path(tempfile.mkdtemp(prefix=_FORGOTTEN, dir=root)) / folder.name)
            print(f"Forgot {format_bytes(_size(moved))} in {folder}")
        for folder in root.glob(f"{_FORGOTTEN}*"):
            shutil.rmtree(folder)
    except OSError as error:
        raise ConfigError(f"{error.filename} cannot be deleted: {error.strerror}") from None
    cache = settings.disk_cache_dir or settings.home / "cache"
    for place, what in ((cache, "the disk cache"), (settings.home / "recordings", "recordings")):
        if visible(place):
            print(f"Prompts are also in {what}, which you may delete at any time: {place}")
