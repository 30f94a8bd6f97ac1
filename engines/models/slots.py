"""What the library's forward is given in place of its caches.

It sees a pass's T rows as T sequences of one token each, so all that works on one row works untouched. A
slot's `offset` is every row's position. For keys and values it hands back tickets, which `attention` redeems.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple, cast

import mlx.core as mx

from paceline.config.packing import KvBits
from paceline.engines.backends.protocol import Backend, Heads, KeyValues, Rows
from paceline.engines.backends.stock.attention import StockKeyValues, visible
from paceline.engines.models.base import Feed, Heard, Trip, join, rows_of
from paceline.engines.models.lora.rows import RowAdapters, Run
from paceline.engines.models.stack import Padding
from paceline.engines.models.state import AttentionState, LayerState, OpaqueState


@dataclass
class Pass:
    feeds: Sequence[Feed]
    rows: Rows
    packed: bool  # if not, the library is given one sequence and its own caches
    wanted_taps: frozenset[int] = frozenset()
    taps: dict[int, mx.array] = field(default_factory=dict)
    unstored: dict[int, tuple[mx.array, mx.array]] = field(default_factory=dict)  # keys and values, by slot
    narrowed: bool = False  # the head has been given only the rows whose logits are wanted
    stacked: Padding | None = None  # the first spans, whose recurrent layers run as one batch
    traced: bool = False  # all its spans are stacked single tokens, and few
    eager: bool = False  # the device has nothing to do, so layers are handed to it as they are built
    heard: list[Heard] | None = None  # filled, if somebody wants to know what attention is given
    trip: Trip = field(default_factory=Trip)

    @property
    def runs(self) -> list[Run]:
        return [(feed.state.adapter, feed.tokens.size) for feed in self.feeds]

    def of_some(self, members: Sequence[int]) -> "Pass":
        """For a layer that is given only those feeds."""
        if len(members) == len(self.feeds):
            return self
        if (key := ("some", *members)) not in self.rows.memo:
            spans = [self.rows.spans[index] for index in members]
            starts = accumulate((span.size for span in spans), initial=0)
            rows = Rows(
                [one._replace(start=at) for one, at in zip(spans, starts, strict=False)], self.rows.axes
            )
            rows.positions = join([rows_of(self.rows.positions, span.start, span.size) for span in spans])
            self.rows.memo[key] = Pass([self.feeds[index] for index in members], rows, self.packed)
        return cast(Pass, self.rows.memo[key])


class Current:
    """The pass under way, which every stand-in reads. Between passes the library's modules are themselves."""

    now: Pass | None = None
    watch: Callable[[mx.array], mx.array] | None = (
        None  # at load: sees each layer's rows, and may change them
    )

    def __init__(self, adapters: RowAdapters | None = None) -> None:
        self.adapters = adapters or RowAdapters()

    def get(self) -> Pass:
        assert self.now is not None
        return self.now


class Window(str):
    """In place of a mask. Like the libraries' "causal", it is a string so that their code passes it on."""

    @property
    def size(self) -> int:
        return int(self)


class Ticket:
    """It is no array, so a module that does more with its keys than attend fails, and is then wrapped."""

    def __init__(self, slot: "Slot", part: int, swapped: bool = False) -> None:
        self.slot, self.part, self._swapped = slot, part, swapped

    def swapaxes(self, first: int, second: int) -> "Ticket":
        if {first, second} != {-1, -2}:
            raise TypeError("only a ticket's last two axes can be swapped")
        return Ticket(self.slot, self.part, not self._swapped)

    def scored_by(self, queries: mx.array) -> "Scores":
        if not self._swapped or self.part != 1:
            raise TypeError("only latent attention's rotary keys can be multiplied")
        return Scores(self.slot, queries)

    @property
    def role(self) -> tuple["Slot", int, bool]:
        return self.slot, self.part, self._swapped


class Scores(NamedTuple):
    """Latent attention scores its rotary keys apart, and adds that to the rest as a mask."""

    slot: "Slot"
    queries: mx.array


class Slot:
    lengths = left_padding = None  # no sequence is padded

    def __init__(self, index: int, cache: Any, current: Current, backend: Backend, bits: KvBits) -> None:
        """`cache` is the library's own, whose class tells what kind of state the layer has."""
        self.index, self._current, self._backend = index, current, backend
        self.kv_bits = bits  # a cache that has `bits` is taken for a quantised one of the libraries' own
        self.kind, kind = type(cache), type(cache).__name__
        self.window: int | None = cache.max_size if kind == "RotatingKVCache" and not cache.keep else None
        self.attends = kind == "KVCache" or self.window is not None
        self.wrapped = not self.attends  # its module is called for each sequence, with real arrays
        self.heads: Heads | None = None  # as last seen
        self.widths: list[int] = []  # of its keys and values, when it is wrapped

    def new_state(self, cache: Any) -> LayerState:
        return (
            AttentionState(self._new_entries, self.window is not None) if self.attends else OpaqueState(cache)
        )

    def _new_entries(self) -> KeyValues:
        if self.wrapped:
            return StockKeyValues(self.kv_bits)
        if self.heads is None:
            raise TypeError("a layer's cache is never attended to")
        return self._backend.new_cache(self.heads, self.kv_bits)

    def entries(self) -> list[KeyValues]:
        states = (feed.state.layers[self.index] for feed in self._current.get().feeds)
        return [cast(AttentionState, state).entries for state in states]

    @property
    def offset(self) -> mx.array:
        return self._current.get().rows.positions

    def make_mask(
        self, size: int, return_array: bool = False, window_size: int | None = None
    ) -> Window | None:
        return Window(window_size) if window_size else None

    def window_under(self, mask: object) -> int | None:
        """Where the library's mask and its cache disagree, the mask is what its whole forward obeys."""
        if not isinstance(mask, Window):
            return self.window
        if self.window is not None:
            self.window = mask.size
        return mask.size

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Ticket, Ticket]:
        if self.wrapped or self.index in self._current.get().unstored or keys.shape[2] != 1:
            raise TypeError("a cache is used outside its layer's attention")
        self._current.get().unstored[self.index] = (keys, values)
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[Ticket, Ticket]:
        return Ticket(self, 0), Ticket(self, 1)

    def attend(
        self, queries: mx.array, values: Ticket, scale: float, mask: Any, sinks: mx.array | None
    ) -> mx.array:
        now = self._current.get()
        entries: Sequence[mx.array] = now.unstored.pop(self.index, ())  # later layers may share them
        if isinstance(mask, Scores) and mask.slot is self and values.role == (self, 0, False):
            queries = mx.concatenate([queries, mask.queries / scale], axis=-1)
            entries = [mx.concatenate(list(entries), axis=-1), entries[0]]
        elif values.role != (self, 1, False) or not (mask is None or isinstance(mask, Window)):
            raise TypeError("its attention has a mask or values of its own")
        window = self.window_under(mask)
        known = cast(Heads, self.heads)
        kv_heads, value_dim = entries[1].shape[1::2] if entries else (known.kv_heads, known.value_dim)
        heads = Heads(queries.shape[1], kv_heads, queries.shape[3], value_dim, float(scale), window, sinks)
        if entries:
            self.heads = heads
        if now.heard is not None:
            now.heard.append(Heard(self.index, heads, queries, entries[0] if entries else None))
        return self._backend.attend(heads, queries, entries, now.rows, self.entries())


def attention(
    plain: Callable[..., mx.array], queries: mx.array, keys: Any, values: Any, **named: Any
) -> mx.array:
    """Takes the place of `mx.fast.scaled_dot_product_attention` during a pass."""
    if not isinstance(keys, Ticket):
        return plain(queries, keys, values, **named)
    if (
        keys.role != (keys.slot, 0, False)
        or queries.shape[2] != 1
        or named.keys() - {"scale", "mask", "sinks"}
    ):
        raise TypeError("its attention is of a kind of its own")
    return keys.slot.attend(queries, values, named["scale"], named.get("mask"), named.get("sinks"))


def matmul_with_tickets(plain: Callable[[mx.array, Any], mx.array]) -> Callable[[mx.array, Any], Any]:
    """MLX's operator raises where Python's own would ask the right operand."""
    return lambda a, b: b.scored_by(a) if isinstance(b, Ticket) else plain(a, b)


class DenseCache:
    """One sequence's attention state with the interface of the libraries' KVCache, for a wrapped module."""

    def __init__(self, slot: Slot, state: AttentionState) -> None:
        self._slot, self._entries = slot, cast(StockKeyValues, state.entries)
        self.offset = state.checkpoint()
        self._first = self._entries.length
        self._oldest = max(0, self._first - slot.window + 1) if slot.window else 0
        self.keys: mx.array | None = None
        self.values: mx.array | None = None
        if self._first:
            self.keys, self.values = self._held()

    def _held(self) -> list[mx.array]:
        return self._entries.unpacked(self._oldest, self._slot.widths)

    def __getattr__(self, name: str) -> Any:
        """A full cache's other methods only read its keys, values and offset."""
        if self._slot.window is not None:
            raise AttributeError(f"a sliding layer's cache has no {name}")
        member = getattr(self._slot.kind, name)
        return member.__get__(self) if hasattr(member, "__get__") else member

    def make_mask(self, size: int, return_array: bool = False, window_size: int | None = None) -> Any:
        if window := window_size or self._slot.window:
            return self.mask(size, window, True)
        return self._slot.kind.make_mask(self, size, return_array=return_array, window_size=None)

    def mask(self, size: int, window: int | None, causal: bool) -> mx.array | None:
        if size == 1 and window == self._slot.window:
            return None
        return visible(self._first, size, self._oldest, window, causal)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        self._slot.widths = [keys.shape[-1], values.shape[-1]]
        self._entries.append(keys, values)
        self.offset += keys.shape[2]
        self.keys, self.values = held = self._held()
        return held[0], held[1]
