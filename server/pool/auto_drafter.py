"""`--draft-model auto`: the first candidate that goes with the model and leaves it room."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from paceline.config.checkpoint import CheckpointError, read_checkpoint
from paceline.config.settings import ConfigError
from paceline.config.values import format_bytes
from paceline.server.pool import hub
from paceline.server.pool.entry import Entry
from paceline.server.pool.origin import origin_of
from paceline.server.pool.pairing import Finder, goes_with, own_head

log = logging.getLogger(__name__)

_KEPT_CONTEXT = 8192  # tokens; to make room for a drafter, a default context is cut no further


def with_drafter(
    plain: Entry,
    paired: Callable[[str, Path], Entry],
    finder: Finder,
    budget: int,
    fetch: Callable[[str], Path] | None,
) -> Entry:
    """`paired` makes the entry with one more drafter. Without `fetch`, nothing is downloaded."""
    model, options, plan = plain.checkpoint, plain.options, plain.plan
    if model.task != "chat":
        return plain
    if options.draft_tokens == 0:
        return replace(plain, notes=(*plain.notes, "draft_model=auto has no effect: draft_tokens is 0"))
    if head := own_head(model, options):
        return _chosen(plain, head)
    context = min(plan.context, options.max_context or _KEPT_CONTEXT)
    room, passed = budget - plan.footprint.fixed - plan.footprint.state.request(context), []
    for location, why, drafter in finder.candidates(plain.id, model, options):
        try:
            if drafter is None:
                if fetch is None:
                    raise ConfigError(f"it is not downloaded yet, which `paceline pull {location}` does")
                if (size := hub.download_bytes(location)) > room:
                    raise ConfigError(f"its {format_bytes(size)} do not fit in memory_bytes")
                drafter = read_checkpoint(origin_of(fetch(location)).path, "none")
                if not goes_with(drafter, model, options):
                    raise ConfigError("it was made for another model, or its kind is disabled")
            if drafter.as_drafter and drafter.as_drafter.name in plain.drafter_kinds:
                continue
            entry = paired(location, drafter.path)
            if entry.plan.least > budget or entry.plan.context < context:
                raise ConfigError("it does not fit in memory_bytes")
        except (ConfigError, CheckpointError) as error:
            passed.append(f"draft_model=auto passed over {location}: {error}")
        else:
            return _chosen(replace(entry, notes=(*entry.notes, *passed)), f"{location}, {why}")
    further = "further " * bool(plain.drafter_kinds)
    nothing = f"draft_model=auto found no {further}drafter; name a smaller relative, or run `paceline train`"
    return replace(plain, notes=(*plain.notes, *passed, nothing))


def _chosen(entry: Entry, what: str) -> Entry:
    log.info("%s", pairing := f"for {entry.id}, draft_model=auto chose {what}")
    return replace(entry, pairing=pairing)
