"""One layer of a target: where its hidden states are tapped, and where a backend may put a fused block."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import mlx.core as mx

from paceline.config.packing import KvBits
from paceline.engines.backends.hooks import intercept
from paceline.engines.backends.protocol import Heads, KeyValues, RowMap, Rows
from paceline.engines.models.anatomy import LayerParts, first_array
from paceline.engines.models.base import join, rows_of
from paceline.engines.models.lora.rows import Take, changes
from paceline.engines.models.slots import Current, Pass, Slot
from paceline.engines.models.state import OpaqueState

_SUBMIT_EVERY = 4  # layers. Each submission ends a command buffer, so not after every one


class TargetLayer:
    """See `backends.protocol.Layer`."""

    def __init__(
        self,
        number: int,
        parts: LayerParts,
        slots: Sequence[Slot],
        current: Current,
        width: int,
        kv_bits: KvBits,
    ) -> None:
        self.module, self.parts, self.width, self.kv_bits = parts.module, parts.parts, width, kv_bits
        self._number, self._current = number, current
        self._slot = slots[parts.caches[0]] if len(parts.caches) == parts.calls == 1 else None
        self.fused: RowMap | None = None
        self.new_trial: Callable[[], Pass] | None = None  # while it is set, calls are remembered
        self._own: RowMap | None = None
        intercept(parts.module, self._run)

    def _run(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (now := self._current.now) is None:
            return call(*args, **kwargs)
        if self.new_trial is not None:
            self._own = lambda x: call(x, *args[1:], **kwargs)
        fused = None if now.heard is not None and self.heads else self.fused  # it would hide its queries
        if fused is None:
            result = call(*args, **kwargs)
        elif self._current.adapters.change(self.module):
            compute = partial(self._run_some, now, call, args, kwargs)
            result = self._current.adapters.apart(args[0], partial(changes, self.module), compute)
        else:
            result = fused(args[0])
        if (watch := self._current.watch) is not None:
            result = watch(result) if isinstance(result, mx.array) else (watch(result[0]), *result[1:])
        if any(self._number in feed.additions for feed in now.feeds):
            result = self._add(now, result)
        if now.eager and self._number % _SUBMIT_EVERY == 0:
            mx.async_eval(first_array(result))
        if self._number in now.wanted_taps:
            rows = cast(mx.array, first_array(result)).reshape(-1, self.width)
            now.taps[self._number] = rows_of(rows, 0, now.rows.positions.size)  # Gemma 3n's first stream
        return result

    def _run_some(
        self,
        now: Pass,
        call: Callable[..., mx.array],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        adapted: bool,
        members: Sequence[int],
        take: Take,
    ) -> mx.array:
        """A fused block knows no adapter. The other rows stay on it, so that their bits stay the same."""
        self._current.now = some = now.of_some(members)

        def own(value: Any) -> Any:
            return some.rows.positions if value is now.rows.positions else take(value)

        try:
            if adapted:
                return call(*map(own, args), **{name: own(value) for name, value in kwargs.items()})
            return cast(RowMap, self.fused)(take(args[0]))
        finally:
            self._current.now = now

    def _add(self, now: Pass, x: mx.array) -> mx.array:
        blank = [mx.zeros((feed.tokens.size, self.width), x.dtype) for feed in now.feeds]
        more = [feed.additions.get(self._number, zeros) for feed, zeros in zip(now.feeds, blank, strict=True)]
        return x + join(more).astype(x.dtype).reshape(x.shape)

    @property
    def heads(self) -> Heads | None:
        return None if self._slot is None or self._slot.wrapped else self._slot.heads

    def caches(self) -> tuple[Rows, list[KeyValues]]:
        return self._current.get().rows, cast(Slot, self._slot).entries()

    def recur(self, step: Callable[[mx.array, Any], mx.array], x: mx.array) -> mx.array:
        def advance(state: OpaqueState, start: int, size: int) -> mx.array:
            return step(rows_of(x, start, size), state.cache)

        now, results = self._current.get(), []
        for feed, span in zip(now.feeds, now.rows.spans, strict=True):
            state = cast(OpaqueState, feed.state.layers[cast(Slot, self._slot).index])
            if feed.tentative:
                feed.state.tentatively([state], span.size, partial(advance, state, span.start))
            results.append(advance(state, span.start, span.size))
        return join(results)

    def trial(self, function: RowMap | None, x: mx.array) -> mx.array:
        assert self.new_trial is not None
        self._current.now = self.new_trial()
        try:
            return (function or cast(RowMap, self._own))(x)
        finally:
            self._current.now = None

    def settle(self, fused: RowMap | None) -> None:
        self.fused, self.new_trial, self._own = fused, None, None
