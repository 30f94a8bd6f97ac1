"""`--draft-model auto`: the first candidate that goes with the model and leaves it room."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from paceline.config.checkpoint import CheckpointError, read_checkpoint
from paceline.config.drafters import DRAFT_MODEL, KINDS, kind_names
from paceline.config.features import Feature
from paceline.config.settings import ConfigError, ModelOptions
from paceline.config.values import format_bytes
from paceline.server.pool import hub
from paceline.server.pool.entry import Entry
from paceline.server.pool.memory import KEPT_CONTEXT
from paceline.server.pool.origin import origin_of
from paceline.server.pool.pairing import Finder, goes_with, own_head

log = logging.getLogger(__name__)


def with_drafter(
    plain: Entry,
    paired: Callable[[dict[str, Path]], Entry],
    finder: Finder,
    budget: int,
    fetch: Callable[[str], Path] | None,
    *,
    to_learn: bool = False,
) -> Entry:
    """`paired` makes the entry with these drafters besides. Without `fetch`, nothing is downloaded.

    With `to_learn`, it looks only for one that can be trained, and finding none is no fault.
    """
    asker = "learn" if to_learn else "draft_model=auto"
    model, options = plain.checkpoint, plain.options
    if model.task != "chat":
        return plain
    context = min(plain.plan.context, options.max_context or KEPT_CONTEXT)
    entry, added, chosen, notes = plain, dict[str, Path](), list[str](), list[str]()

    def add(wanted: ModelOptions, purpose: str = "") -> bool:
        nonlocal entry
        room = budget - entry.plan.footprint.fixed - entry.plan.footprint.state.request(context)
        room += entry.plan.spread.elsewhere if entry.plan.spread else 0
        for location, why, drafter in finder.candidates(plain.id, model, wanted):
            try:
                if drafter is None:
                    if fetch is None:
                        raise ConfigError(f"it is not downloaded yet; `paceline pull {location}` gets it")
                    if (size := hub.download_bytes(location)) > room:
                        raise ConfigError(f"its {format_bytes(size)} do not fit in memory_bytes")
                    drafter = read_checkpoint(origin_of(fetch(location)).path, "none")
                    if not goes_with(drafter, model, wanted):
                        raise ConfigError("it was made for another model, or its kind is disabled")
                if drafter.as_drafter and drafter.as_drafter.name in entry.drafter_kinds:
                    continue
                both = paired(added | {location: drafter.path})
                if not both.plan.fits_like(plain.plan, budget) or both.plan.context < context:
                    raise ConfigError("it does not fit in memory_bytes")
            except (ConfigError, CheckpointError) as error:
                notes.append(f"{asker} passed over {location}: {error}")
            else:
                entry, added[location] = both, drafter.path
                chosen.append(f"{purpose}{location}, {why}")
                return True
        return False

    scores = options.sparse_prefill and not to_learn and Feature.SPARSE_PREFILL not in options.disable
    if options.draft_tokens == 0:
        notes += [] if scores else ["draft_model=auto has no effect: draft_tokens is 0"]
    elif head := own_head(model, options):
        chosen.append(head)
    elif to_learn:
        untrainable = (kind.name for kind in KINDS if not kind.training)
        add(options.model_copy(update={"disable": (*options.disable, *untrainable)}))
    elif not add(options):
        further = "further " * bool(plain.drafter_kinds)
        notes.append(
            f"draft_model=auto found no {further}drafter; name a smaller relative, or run `paceline train`"
        )
    if scores and DRAFT_MODEL.name not in entry.drafter_kinds:
        others = (*options.disable, *(name for name in kind_names() if name != DRAFT_MODEL.name))
        if not add(options.model_copy(update={"disable": others}), "to score prompts, "):
            notes.append("draft_model=auto found no smaller model for sparse_prefill")
    if pairing := f"for {entry.id}, {asker} chose {'; and '.join(chosen)}" * bool(chosen):
        log.info("%s", pairing)
    return replace(entry, notes=(*entry.notes, *dict.fromkeys(notes)), pairing=pairing)
