"""Batching for a model whose forward must be run once for each sequence.

The forwards run as coroutines on the one thread. Each waits at a linear layer until the others have come to
it, and the layer then takes all their rows at once. So its weights are read once a pass, as in a packed one.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

import mlx.core as mx
from greenlet import getcurrent, greenlet  # type: ignore[import-untyped]

from paceline.engines.backends.hooks import intercept, uncompiled
from paceline.engines.backends.protocol import Module, RowMap
from paceline.engines.models.base import join


class _Arrival(NamedTuple):
    place: int  # of the layer, in the order of the forward
    call: RowMap
    x: mx.array


class _Forward(greenlet):  # type: ignore[misc]
    pass


def meet(place: int, call: RowMap, x: mx.array) -> mx.array:
    if not isinstance(own := getcurrent(), _Forward) or own.parent is None or not x.size:
        return call(x)
    y: mx.array = own.parent.switch(_Arrival(place, call, x))
    return y


def meet_at(linears: Sequence[Module]) -> None:
    for place, linear in enumerate(linears):
        intercept(linear, partial(meet, place))


def in_lockstep(
    jobs: Sequence[Callable[[], mx.array]],
    resume: Callable[[int], None],
    sharing: Callable[[dict[int, int]], AbstractContextManager[None]],
) -> list[mx.array]:
    """`resume` is told which job is about to go on, and `sharing` how many rows each gives to a layer."""
    forwards = [_Forward(job) for job in jobs]

    def advance(index: int, *given: mx.array) -> _Arrival | mx.array:
        resume(index)
        reached: _Arrival | mx.array = forwards[index].switch(*given)
        return reached

    with uncompiled():  # a trace would take in the other sequences' operations
        reached = [advance(index) for index in range(len(jobs))]
        while waiting := {index: one for index, one in enumerate(reached) if isinstance(one, _Arrival)}:
            first = min(waiting.values(), key=lambda one: one.place)
            met = {index: one.x for index, one in waiting.items() if one.place == first.place}
            with sharing({index: x.size // x.shape[-1] for index, x in met.items()}):
                y, start = first.call(join([x.reshape(-1, x.shape[-1]) for x in met.values()])), 0
            for index, x in met.items():
                end = start + x.size // x.shape[-1]
                reached[index] = advance(index, y[start:end].reshape(*x.shape[:-1], -1))
                start = end
    return [one for one in reached if isinstance(one, mx.array)]
