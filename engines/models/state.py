"""What one sequence has computed: a state for each layer, of one of three kinds.

Full attention keeps every token's entries, which can be cut to any length. A sliding layer keeps those of its
window. Any other state is opaque: it can only be kept whole, as a snapshot.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import mlx.core as mx
import msgspec
import numpy as np

from paceline.config.footprint import WINDOW_STEP
from paceline.engines.backends.protocol import KeyValues, Running
from paceline.engines.models import opaque
from paceline.engines.models.lora.rows import Adapter
from paceline.engines.models.stack import Stack

Piece = Sequence[mx.array]  # some tokens' entries in several layers; each array's first axis is the token
_ROLLBACK_ROOM = 32  # tokens kept before the window


def window_start(length: int, window: int) -> int:
    """Where the entries must begin for the token at `length`.

    It is a whole number of the CPU kernels' pages, so that sums are made in the same order from any start.
    """
    return max(0, length - window + 1) // WINDOW_STEP * WINDOW_STEP


class AttentionState:
    def __init__(self, new_entries: Callable[[], KeyValues], sliding: bool) -> None:
        self._new_entries, self.sliding = new_entries, sliding
        self.start = 0  # the first token that it holds

    @cached_property
    def entries(self) -> KeyValues:
        """Made at first use, which is when a layer shows its shape."""
        return self._new_entries()

    def checkpoint(self) -> int:
        return self.start + self.entries.length

    def roll_back(self, length: int) -> None:
        self.entries.length = max(0, length - self.start)

    def read(self, start: int, end: int) -> list[mx.array]:
        return self.entries.read(start - self.start, end - self.start)

    def begin_at(self, start: int) -> None:
        self.entries, self.start = self._new_entries(), start

    def arrays(self) -> list[mx.array]:
        return self.entries.arrays()


class OpaqueState:
    def __init__(self, cache: Any) -> None:
        self._cache = cache
        self.stack: Stack | None = None  # while it is a row of one, it has no cache of its own
        self.row = 0

    @property
    def cache(self) -> Any:
        if self.stack is not None:
            self._cache, self.stack = self.stack.row(self.row), None
        return self._cache

    @cache.setter
    def cache(self, cache: Any) -> None:
        self._cache, self.stack = cache, None

    def enter(self, stack: Stack, row: int) -> None:
        self._cache, self.stack, self.row = None, stack, row

    def checkpoint(self) -> Any:
        return opaque.clone(self.cache)

    def roll_back(self, cache: Any) -> None:
        self.cache = cache

    def arrays(self) -> list[mx.array]:
        return opaque.arrays_in(self.cache)


LayerState = AttentionState | OpaqueState


class _Undo(NamedTuple):
    before: list[tuple[LayerState, Any]]
    size: int
    replay: Callable[[int], object]


def _extend(layers: Sequence[AttentionState], pieces: Sequence[Piece]) -> None:
    for index, layer in enumerate(layers if pieces else ()):
        each = len(pieces[0]) // len(layers)
        layer.entries.extend([piece[index * each : (index + 1) * each] for piece in pieces])


class ModelState:
    def __init__(self, layers: dict[int, LayerState], window: int, running: Running) -> None:
        """`window` is the widest of the sliding layers, which all begin at one token."""
        self.length = 0
        self.adapter: Adapter | None = None  # with which all its tokens are computed
        self.start = 0  # the first token that the sliding layers hold
        self.layers, self._window, self._running = layers, window, running
        attending = [layer for layer in layers.values() if isinstance(layer, AttentionState)]
        self._full = [layer for layer in attending if not layer.sliding]
        self._sliding = [layer for layer in attending if layer.sliding]
        self._opaque = [layer for layer in layers.values() if isinstance(layer, OpaqueState)]
        self._undos: list[_Undo] = []

    def begin_pass(self, size: int) -> None:
        self.length += size
        self._undos = []

    def tentatively(self, layers: Sequence[LayerState], size: int, replay: Callable[[int], object]) -> None:
        """Before the layers take in rows that may be rejected. `replay` must feed them the first so many.

        A recurrence cannot be rewound, and keeping its state after every draft token would cost 60 MiB a
        token on the 35B. So it goes back to before the pass, and takes in the accepted rows again.
        """
        if any(isinstance(layer, OpaqueState) for layer in layers):
            self._undos.append(_Undo([(layer, layer.checkpoint()) for layer in layers], size, replay))

    def trim(self, length: int) -> None:
        """Roll back to a length inside the last pass, which must have been fed as tentative."""
        undos, self._undos = self._undos, []
        if length != self.length and self._opaque:
            stacks = [(layer.stack, layer.row) for layer in self._opaque if layer.stack is not None]
            assert undos or stacks, "the last pass was not tentative"
            for stack, row in stacks:
                stack.drop(row, self.length - length)
            for undo in reversed(undos):  # two modules may share a layer's state
                for layer, before in undo.before:
                    layer.roll_back(before)
            with self._running():
                for undo in undos:
                    if kept := undo.size - self.length + length:
                        undo.replay(kept)
        self.rewind(length)

    def checkpoint(self) -> list[Any]:
        """Of the opaque layers, for `roll_back`. It is empty if there are none."""
        return [layer.checkpoint() for layer in self._opaque]

    def roll_back(self, length: int, checkpoint: list[Any]) -> None:
        """Over any number of passes, to the length at which the checkpoint was made."""
        for layer, before in zip(self._opaque, checkpoint, strict=True):
            layer.roll_back(before)
        self.rewind(length)

    def settle(self) -> list[mx.array]:
        """Builds what `trim` has put off for stacked layers, and gives the arrays to evaluate."""
        with self._running():
            return [array for layer in self._opaque if layer.stack for array in layer.stack.settle()]

    def rewind(self, length: int) -> None:
        """Drop the attention entries past any length. Opaque layers must then be restored."""
        if length != self.length:
            for layer in (*self._full, *self._sliding):
                layer.roll_back(length)
        self.length = length

    @property
    def next_start(self) -> int:
        """What `slide` would make of `start`."""
        wanted = window_start(self.length - _ROLLBACK_ROOM, self._window) if self._window else 0
        return max(self.start, wanted)

    def slide(self) -> None:
        if (start := self.next_start) > self.start:
            self.drop_before(start)

    def drop_before(self, start: int) -> None:
        self._hold_window(start, [self._read_window(start, self.length)])

    def read(self, start: int, end: int) -> list[mx.array]:
        return [array for layer in self._full for array in layer.read(start, end)]

    def read_window(self, start: int, end: int) -> list[mx.array]:
        return self._read_window(start, end)

    def _read_window(self, start: int, end: int) -> list[mx.array]:
        return [array for layer in self._sliding for array in layer.read(start, end)]

    def last_entries(self, *, sliding: bool) -> KeyValues:
        return (self._sliding if sliding else self._full)[-1].entries

    def snapshot(self) -> list[mx.array]:
        """Of the opaque layers, at `length`. Later passes leave these arrays as they are."""
        arrays: list[mx.array] = []
        outline = msgspec.msgpack.encode([opaque.take_apart(layer.cache, arrays) for layer in self._opaque])
        # A view would keep a whole chunk's inputs alive.
        return (
            [mx.array(np.frombuffer(outline, np.uint8)), *map(mx.contiguous, arrays)] if self._opaque else []
        )

    def extend(self, pieces: Sequence[Piece], *, sliding: bool) -> None:
        """Append results of `read`, or of `read_window`."""
        _extend(self._sliding if sliding else self._full, pieces)

    def entries(self, *, sliding: bool) -> list[mx.array]:
        """What to evaluate to let go of the pieces given to `extend`."""
        return [array for layer in (self._sliding if sliding else self._full) for array in layer.arrays()]

    def restore(self, length: int, pieces: Sequence[Piece], snapshot: Sequence[mx.array]) -> None:
        """Append results of `read` up to `length`, and take the snapshot that goes with it."""
        _extend(self._full, pieces)
        if snapshot:
            outlines, arrays = msgspec.msgpack.decode(np.array(snapshot[0]).tobytes()), iter(snapshot[1:])
            for layer, outline in zip(self._opaque, outlines, strict=True):
                layer.cache = opaque.put_together(outline, arrays, layer.cache)
        self.length = length

    def restore_window(self, start: int, pieces: Sequence[Piece]) -> None:
        """Hold these results of `read_window`, which run from `start` to `length`."""
        self._hold_window(start, pieces)

    def _hold_window(self, start: int, pieces: Sequence[Piece]) -> None:
        self.start = start if self._window else 0
        for layer in self._sliding:
            layer.begin_at(start)
        _extend(self._sliding, pieces)

    def arrays(self) -> list[mx.array]:
        """What to evaluate to end the lazy graph."""
        return [array for layer in self.layers.values() for array in layer.arrays()]
