"""Whether a model can learn, and the memory that is set aside for that."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from paceline.config.checkpoint import Checkpoint
from paceline.config.footprint import Footprint
from paceline.config.learning import lesson_bytes, new_shape, shape_of
from paceline.config.settings import ModelOptions
from paceline.server.pool.memory import KEPT_CONTEXT, Plan


def why_not_learn(model: Checkpoint, options: ModelOptions) -> list[str]:
    """Notes for the model's `fallbacks`."""
    if not options.learn:
        return ["learn_bytes has no effect: learn is off"] * ("learn_bytes" in options.given())
    if model.task != "chat":
        return ["learn has no effect on a model for embeddings or reranking: it writes no text"]
    if options.deterministic:
        return ["learn has no effect: deterministic reuses nothing from earlier requests"]
    return ["learn has no effect: draft_tokens is 0"] * (options.draft_tokens == 0)


def with_learning(
    plain: Plan,
    planned: Callable[[Footprint], Plan],
    model: Checkpoint,
    drafters: Sequence[Checkpoint],
    options: ModelOptions,
    budget: int,
) -> Plan:
    """With room to train the first drafter that fits, or else a new one. The worker says if none does."""
    named = [(one, one.drafter) for one in drafters if one.drafter]
    inside = [(model, kind) for kind in model.drafters_inside if kind.name not in options.disable]
    shapes = [shape_of(one, kind, model) for one, kind in (*named, *inside) if kind.training]
    size, new = plain.footprint, new_shape(model)
    for shape in (*shapes, new):
        # It may turn out that the drafter cannot be trained, and a new one then is.
        need = max(lesson_bytes(one, model) for one in (shape, new))
        state = replace(size.state, token=size.state.token + 2 * model.hidden_size * (shape.taps + 1))
        both = planned(replace(size, state=state, learning=need))
        if both.fits_like(plain, budget) and both.context >= min(plain.context, KEPT_CONTEXT):
            return both
    return plain
