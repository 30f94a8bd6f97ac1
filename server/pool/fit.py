"""Whether a model on the Hub would fit here, from its headers alone."""

import shutil
import tempfile
from pathlib import Path

from pydantic import BaseModel

from paceline.config.checkpoint import read_checkpoint
from paceline.config.values import format_bytes
from paceline.server.pool import hub, hub_parts
from paceline.server.pool.catalog import Catalog


class Fit(BaseModel):
    model: str
    fits: bool  # in memory and on disk
    message: str
    download_bytes: int
    memory_bytes: int  # at least; 0 for a drafter
    budget_bytes: int
    context: int | None


def fit_of(location: str, catalog: Catalog, budget: int) -> Fit:
    """Blocks. Raises ConfigError."""
    with tempfile.TemporaryDirectory(prefix="paceline-") as scratch:
        here = hub.cached(location)
        checkpoint = read_checkpoint(here or hub_parts.outline(location, Path(scratch), tower=False))
        size, plan = (
            0 if here else checkpoint.size,
            None if checkpoint.drafter else catalog.planned(checkpoint),
        )
        smaller = (
            plan
            and checkpoint.gguf is None
            and not checkpoint.quantized_bits
            and catalog.planned(checkpoint, 4)
        )
    cache = hub.cache_folder()
    free = shutil.disk_usage(next(one for one in (cache, *cache.parents) if one.exists())).free
    least, of = plan.least if plan else 0, f"of the {format_bytes(budget)} that models may use"
    if plan is None:
        message = "It is a drafter: it speeds up the model that it was made for, and cannot answer alone."
    elif least <= budget:
        where = ", with the nodes" if plan.spread else ""
        message = (
            f"It fits{where}: it needs {format_bytes(least)} {of}, with a context of {plan.context:,} tokens."
        )
    else:
        message = (
            f"It does not fit: it needs {format_bytes(least)}, and models may use {format_bytes(budget)}."
        )
        message += " It would with its quantize setting at 4." if smaller and smaller.least <= budget else ""
    if here:
        message += " It is downloaded already."
    else:
        message += (
            f" The download is {format_bytes(size)}"
            + f", and the disk has only {format_bytes(free)} free" * (size > free)
            + "."
        )
    return Fit(
        model=location,
        fits=least <= budget and size <= free,
        message=message,
        download_bytes=size,
        memory_bytes=least,
        budget_bytes=budget,
        context=plan.context if plan else None,
    )
