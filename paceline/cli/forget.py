"""`paceline forget`."""

import re
import secrets
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Annotated
from urllib.parse import unquote

from typer import Option

from paceline.cli.options import Config
from paceline.config.files import printable, visible

_OURS = re.compile(r"[0-9a-f]{16}(\.forgotten-\w+)?")  # the folder may be a link to one that holds more


def _empty(folder: Path) -> int:
    """Returns the bytes that it deleted."""
    size = 0
    for own in [one for one in visible(folder) if _OURS.fullmatch(one.name)]:
        # Moved first, so that a running server can add nothing to it.
        moved = own.rename(folder / f"{own.name[:16]}.forgotten-{secrets.token_hex(4)}")
        size += sum(file.stat().st_size for file in moved.rglob("*") if file.is_file())
        shutil.rmtree(moved.resolve())
        moved.unlink(missing_ok=True)
    with suppress(OSError):  # a link, or a server has begun again
        folder.rmdir()
    return size


def forget(
    model: Annotated[
        str | None,
        Option(
            "--model", metavar="MODEL", help="Forget only what this model has learnt. Default: every model."
        ),
    ] = None,
    config: Config = None,
) -> None:
    """Delete all that `serve --learn` has kept: prompts, answers and drafters.

    A running server notices, and starts afresh.
    """
    from paceline.config import locations
    from paceline.config.learning import learnt_folder
    from paceline.config.load import load_settings
    from paceline.config.settings import ConfigError
    from paceline.config.values import format_bytes
    from paceline.server.pool.sections import model_behind, section_labels

    settings = load_settings({}, config)
    root = learnt_folder(settings.home)
    folders = known = visible(root)
    if model is not None:
        behind = model_behind(settings, model) or model
        names = filter(
            None, (model, behind, behind and locations.model_id(behind), section_labels(settings).get(behind))
        )
        wanted = {learnt_folder(settings.home, name) for name in names}
        if not (folders := [folder for folder in known if folder in wanted]) and known:
            choices = ", ".join(unquote(folder.name).replace("--", "/") for folder in known)
            raise ConfigError(printable(f"Nothing is kept for {model!r}. These have learnt: {choices}"))
    if not folders:
        print(f"Nothing is kept in {root}.")
    try:
        for folder in folders:
            print(f"Forgot {format_bytes(_empty(folder))} in {folder}")
    except OSError as error:
        raise ConfigError(f"{error.filename} cannot be deleted: {error.strerror}") from None
    cache = settings.disk_cache_dir or settings.home / "cache"
    for place, what in ((cache, "the disk cache"), (settings.home / "recordings", "recordings")):
        if visible(place):
            print(f"Prompts are also in {what}, which you may delete at any time: {place}")
