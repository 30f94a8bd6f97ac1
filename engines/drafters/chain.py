"""Drafting a token at a time, each from the one before, for several sequences at once."""

from collections.abc import Callable, Sequence

import mlx.core as mx

from paceline.engines.backends.protocol import Backend
from paceline.engines.drafters.base import Asking, Proposal, confidence
from paceline.engines.models.base import join, rows_of

Steps = list[tuple[mx.array, mx.array]]  # at each depth, the logits [1, V] and the token [1] picked from them


def _taken_at(one: Asking, steps: Steps, at: int) -> mx.array:
    lead = one.session.lead
    return mx.array([lead[at]], mx.int32) if at < len(lead) else steps[at][1]


def taken(one: Asking, steps: Steps) -> list[mx.array]:
    """The tokens that the draft went on from: its own, after the session's lead."""
    return [_taken_at(one, steps, at) for at in range(len(steps))]


def draw(asking: Sequence[Asking], depth: int, advance: Callable[[int, mx.array], mx.array]) -> list[Steps]:
    """`advance` is given the step and each sequence's latest token, and gives a row of logits for each."""
    made: list[Steps] = [[] for _ in asking]
    ids = mx.array([one.tokens[-1] for one in asking], mx.int32)
    for one in asking:
        one.session.stepwise = True
    for step in range(depth):
        logits = advance(step, ids)
        for index, (one, own) in enumerate(zip(asking, made, strict=True)):
            ahead = join(taken(one, own)) if own and one.sampler.adjusts else None
            adjusted = one.sampler.adjust(rows_of(logits, index, 1), ahead)
            own.append((adjusted, one.sampler.pick(adjusted, step)))
        ids = join([_taken_at(one, own, step) for one, own in zip(asking, made, strict=True)])
    return made


def proposal_of(backend: Backend, steps: Steps) -> Proposal:
    logits, tokens = (join(parts) for parts in zip(*steps, strict=True))
    return Proposal(tokens, confidence(backend, logits, tokens))
