"""Puts adapters in the way of a model's rows. With no adapter's row in a pass, each hook only calls on."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any

import mlx.core as mx

from paceline.engines.backends.hooks import intercept, unhooked
from paceline.engines.backends.protocol import Module
from paceline.engines.models.lora.deltas import Delta, kind_of
from paceline.engines.models.lora.rows import Adapter, RowAdapters, Take, changes

Call = Callable[..., mx.array]


def adapt(rows: RowAdapters, module: Module, method: str, deltas: Mapping[Adapter | None, Delta]) -> None:
    """The layer's own weights still take all rows at once."""
    apply = Delta.look_up if kind_of(module) == "table" and method == "__call__" else Delta.multiply

    def run(call: Call, x: mx.array, *more: Any, **named: Any) -> mx.array:
        y = call(x, *more, **named)
        if not rows.change(module):
            return y

        def compute(delta: Delta | None, _: Sequence[int], take: Take) -> mx.array:
            if delta is not None and rows.reached is not None:
                rows.reached.add((delta, method))
            own: mx.array = take(y)
            return own if delta is None else apply(delta, own, take(x), *more, **named)

        return rows.apart(x, deltas.get, compute)

    intercept(module, run, method)


def _route(rows: RowAdapters, module: Module, plain: Call, key: Callable[[Adapter | None], object]) -> None:
    """Rows with a true key go to `plain`, which calls the module's parts; the others go on as before."""

    def run(call: Call, *args: Any, **named: Any) -> mx.array:
        if not rows.change(module):
            return call(*args, **named)

        def compute(own: object, _: Sequence[int], take: Take) -> mx.array:
            return (plain if own else call)(*take(args), **{name: take(one) for name, one in named.items()})

        return rows.apart(args[0], key, compute)

    intercept(module, run)


def part_experts(rows: RowAdapters, holder: Module) -> None:
    """A block of experts sorts its rows, so it is given those of one adapter at a time."""
    _route(rows, holder, unhooked(holder), lambda adapter: adapter if changes(holder, adapter) else None)


@contextmanager
def around_fusing(rows: RowAdapters, modules: Sequence[Module], *, exact: bool) -> Iterator[None]:
    """Leads adapters' rows past whatever a backend puts in the place of these modules meanwhile.

    With `exact`, their neighbours stay on the fused block, whose last bits differ from the library's.
    """
    kinds = [type(module) for module in modules]
    yield
    for module, kind in zip(modules, kinds, strict=True):
        if type(module) is not kind:
            key = partial(changes, module) if exact else lambda _: True
            _route(rows, module, MethodType(kind.__call__, module), key)
