"""A module that mixes tokens otherwise than by plain attention is called once for each sequence, or stack.

Its first and last linear layers still run once on all rows, so a batch shares their weights, and replaying
the module after a rejected draft does not read them again.
"""

import copy
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import mlx.core as mx

from paceline.engines.backends.hooks import intercept
from paceline.engines.backends.protocol import Rows, Span
from paceline.engines.backends.stock.gpu import traced
from paceline.engines.models.anatomy import MixerParts, children, first_array, leaves, members
from paceline.engines.models.base import Feed, join
from paceline.engines.models.slots import Current, DenseCache, Pass, Slot, Window
from paceline.engines.models.stack import Advance, Padding, Stack, with_arrays
from paceline.engines.models.state import OpaqueState


def map_caches(value: Any, change: Callable[[Any], Any]) -> Any:
    """The same nesting of lists, with each leaf changed."""
    if (inner := members(value)) is None:
        return change(value)
    changed = [map_caches(member, change) for member in inner]
    if isinstance(value, list | tuple):
        return type(value)(changed)
    twin = copy.copy(value)
    twin.caches = tuple(changed)
    return twin


def _cut(x: mx.array, total: int, start: int, size: int) -> mx.array:
    """Some rows of a pass as one sequence: [T, 1, ...] to [1, size, ...], and so for M-RoPE's [3, T, 1]."""
    for axis in (0, 1):
        if x.shape[axis : axis + 2] == (total, 1) and (axis or x.shape != (3, 1, 1)):
            x = x[start : start + size] if axis == 0 else x[:, start : start + size]
            length = 2 if x.shape[1:] == (1, 1, 1) else axis + 1  # a factor for [B, heads, L, width]
            return x.swapaxes(axis, length) if size > 1 else x
    return x


def _gather(results: Sequence[Any]) -> Any:
    if isinstance(results[0], tuple):
        return tuple(_gather(parts) for parts in zip(*results, strict=True))
    if results[0] is None:  # such as the keys that an indexer picks, once there are enough to pick from
        raise TypeError("one layer may hand the next more than rows")
    whole = results[0] if len(results) == 1 else mx.concatenate(list(results), axis=1)
    return whole.swapaxes(0, 1) if whole.shape[1] > 1 else whole


class Mixer:
    def __init__(self, parts: MixerParts, slots: Sequence[Slot], current: Current) -> None:
        self.kind, self.failed = type(parts.module).__name__, False
        self._parts, self._current = parts, current
        self._slots = [slots[index] for index in parts.caches]
        self._names = list(inspect.signature(type(parts.module).__call__).parameters)[1:]
        self._masks = [name for name in self._names if name.endswith("mask")]
        self._given: list[mx.array] | None = None  # while it runs on one sequence: what its `inputs` give
        ends = {id(linear) for linear in (*parts.inputs, parts.output)}
        self._inner = [child for child in children(parts.module) if id(child) not in ends]
        self.wrapped = False
        self.takes_offset = False  # it has been handed a first position, from which it counts
        self._traced: Callable[..., Any] | None = None
        self.stacks = False  # its one cache is a list of arrays with a row for each sequence
        intercept(parts.module, self._run)
        if any(slot.wrapped for slot in self._slots):
            self.wrap()

    def wrap(self) -> None:
        if self.wrapped:
            return
        self.wrapped = True
        for slot in self._slots:
            slot.wrapped = True
        for index, linear in enumerate(self._parts.inputs):
            intercept(
                linear, lambda call, x, index=index: call(x) if self._given is None else self._given[index]
            )
        if self._parts.output is not None:
            intercept(self._parts.output, lambda call, x: call(x) if self._given is None else x)

    def _run(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._current.now is None or not self._current.now.packed or not self.wrapped:
            try:
                return call(*args, **kwargs)
            except Exception:
                self.failed = True
                raise
        now, arguments = self._current.now, dict(zip(self._names, args, strict=False)) | kwargs
        x, stacked = first_array(list(arguments.values())), now.stacked
        if x is None or not (self.stacks and self._takes_a_stack(arguments, x)):
            stacked = None
        elif stacked and now.traced:
            # A single token is kept or dropped whole, so nothing from inside the module is needed again.
            return self._on_stack(now, stacked, partial(self._step_traced, call, arguments, x))
        projected = [linear(x) for linear in self._parts.inputs]
        results, done = [], 0
        if stacked is not None:
            done, padded = len(stacked.sizes), [stacked.pad(cast(mx.array, one)) for one in (x, *projected)]
            advance = partial(self._advance, call, arguments, padded[0], padded[1:])
            results.append(stacked.unpad(self._on_stack(now, stacked, advance)))
        if done < len(now.feeds):
            slots = [leaf for leaf in leaves(list(arguments.values())) if isinstance(leaf, Slot)]
            apart = []
            for feed, span in zip(now.feeds[done:], now.rows.spans[done:], strict=True):
                step = partial(self._step, call, arguments, projected, now.rows, feed, span)
                if feed.tentative:
                    feed.state.tentatively([feed.state.layers[slot.index] for slot in slots], span.size, step)
                apart.append(step(span.size))
            results.append(_gather(apart))
        y = join(results)
        return y if self._parts.output is None else self._parts.output(y)

    def _takes_a_stack(self, arguments: dict[str, Any], x: mx.array | None) -> bool:
        if (adapters := self._current.adapters).runs and any(map(adapters.change, self._inner)):
            return False
        return all(value is None or value is x or value is self._slots[0] for value in arguments.values())

    def _on_stack(self, now: Pass, padding: Padding, advance: Advance) -> mx.array:
        feeds, index = now.feeds[: len(padding.sizes)], self._slots[0].index
        stack = Stack.of(cast("list[OpaqueState]", [feed.state.layers[index] for feed in feeds]))
        return stack.run(advance, padding, tentative=any(feed.tentative for feed in feeds))

    def _step_traced(
        self,
        call: Callable[..., mx.array],
        arguments: dict[str, Any],
        x: mx.array,
        cache: Any,
        padding: Padding,
    ) -> mx.array:
        if padding.ragged:
            return self._advance(call, arguments, x, None, cache, padding)
        if self._traced is None:
            blank = with_arrays(cache, [])

            def step(x: mx.array, arrays: list[mx.array | None]) -> tuple[mx.array, list[mx.array | None]]:
                own = with_arrays(blank, list(arrays))
                return self._advance(call, arguments, x, None, own, padding), own.cache

            self._traced = traced(step)
        y, cache.cache = self._traced(x, cache.cache)
        return cast(mx.array, y)

    def _advance(
        self,
        call: Callable[..., mx.array],
        arguments: dict[str, Any],
        x: mx.array,
        projected: list[mx.array] | None,
        cache: Any,
        padding: Padding,
    ) -> mx.array:
        """The module on a stack. Rows past a sequence's end are masked, as in the library's own batches."""
        if (size := padding.longest) != x.shape[1]:
            x, projected = x[:, :size], projected and [one[:, :size] for one in projected]
        given = {
            name: None if value is None else cache if value is self._slots[0] else x
            for name, value in arguments.items()
        }
        if padding.ragged:
            cache.lengths = copy.copy(padding.lengths)  # the module counts it down in place
            given |= dict.fromkeys(self._masks[:1], padding.mask)
        self._given = projected
        try:
            with self._current.adapters.only(None):  # a replay may fall into any sequence's turn
                return call(**given)
        finally:
            self._given = cache.lengths = None

    def _step(
        self,
        call: Callable[..., Any],
        arguments: dict[str, Any],
        projected: list[mx.array],
        rows: Rows,
        feed: Feed,
        span: Span,
        size: int,
    ) -> Any:
        """The module on the first `size` rows of one sequence."""
        dense: list[tuple[DenseCache, int | None]] = []  # each with the window to mask
        masks = self._masks
        asked = arguments.get(masks[0]) if masks else None

        def own(value: Any) -> Any:
            if value is rows.positions:
                self.takes_offset = True
                return span.position
            if isinstance(value, mx.array):
                return _cut(value, rows.positions.size, span.start, size)
            if not isinstance(value, Slot):
                return value
            if isinstance(state := feed.state.layers[value.index], OpaqueState):
                return state.cache
            window = value.window_under(asked)
            dense.append((DenseCache(value, state), window))
            return dense[-1][0]

        given = {name: map_caches(value, own) for name, value in arguments.items()}
        if masks and dense and (asked is None or isinstance(asked, Window)):
            cache, window = dense[0]
            given[masks[0]] = cache.mask(size, window, span.is_causal(window))
        self._given = [own(one) for one in projected]
        try:
            with self._current.adapters.only(feed.state.adapter):
                return call(**given)
        finally:
            self._given = None
