"""A sequence's state on rank 0, whose every change the other ranks repeat on their own layers.

What the prefix cache copies out of it stays on those machines. In its place the cache holds a `Held`, which
it can cut and weigh as it does an array; so one cache decides for all ranks, under one budget.
"""

import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, cast

import mlx.core as mx

from paceline.config.footprint import StateSize
from paceline.engines.backends.protocol import Running
from paceline.engines.cache import DiskCache
from paceline.engines.cache.entry import Entry
from paceline.engines.models.state import LayerState, ModelState, Piece
from paceline.engines.split import orders
from paceline.engines.split.orders import Copy, Cut, Extend, Forget, Found, Read, Restore, Touch, Write
from paceline.engines.split.team import Team

_numbers = itertools.count()


def _numbered(owner: object, team: Team) -> int:
    """The nodes keep something under the number for as long as its owner lives."""
    weakref.finalize(owner, team.note, Forget(number := next(_numbers))).atexit = False
    return number


class Held:
    def __init__(self, team: Team, tokens: int, nbytes: int) -> None:
        self.nbytes, self.piece = nbytes, (_numbered(self, team), 0, tokens)

    def __getitem__(self, tokens: slice) -> "_Slice":
        return _Slice(self, (self.piece[0], *tokens.indices(self.piece[2])[:2]))


class _Slice:
    def __init__(self, whole: Held, piece: orders.Piece) -> None:
        self._whole, self.piece = whole, piece


def _apart(pieces: Sequence[Piece]) -> tuple[list[Piece], list[orders.Piece]]:
    return [piece[:-1] for piece in pieces], [cast(Held, piece[-1]).piece for piece in pieces]


class MirroredState(ModelState):
    def __init__(
        self, layers: dict[int, LayerState], window: int, running: Running, team: Team, elsewhere: StateSize
    ) -> None:
        super().__init__(layers, window, running)
        self._team, self._elsewhere = team, elsewhere
        self.number = _numbered(self, team)

    def _with_held(self, own: list[mx.array], kind: orders.Kind, span: range, nbytes: int) -> list[mx.array]:
        held: Any = Held(self._team, len(span), nbytes)
        self._team.tell(Copy(self.number, kind, held.piece[0], span.start, span.stop))
        return [*own, held]

    def trim(self, length: int) -> None:
        self._team.note(Cut(self.number, "trim", length))
        super().trim(length)

    def rewind(self, length: int) -> None:
        if length != self.length:
            self._team.note(Cut(self.number, "rewind", length))
        super().rewind(length)

    def drop_before(self, start: int) -> None:
        self._team.note(Cut(self.number, "drop_before", start))
        super().drop_before(start)

    def read(self, start: int, end: int) -> list[mx.array]:
        nbytes = (end - start) * self._elsewhere.token
        return self._with_held(super().read(start, end), "full", range(start, end), nbytes)

    def read_window(self, start: int, end: int) -> list[mx.array]:
        nbytes = (end - start) * self._elsewhere.window_token
        return self._with_held(super().read_window(start, end), "sliding", range(start, end), nbytes)

    def snapshot(self) -> list[mx.array]:
        return self._with_held(super().snapshot(), "snapshot", range(0), self._elsewhere.fixed)

    def extend(self, pieces: Sequence[Piece], *, sliding: bool) -> None:
        own, theirs = _apart(pieces)
        self._team.tell(Extend(self.number, sliding, theirs))
        super().extend(own, sliding=sliding)

    def restore(self, length: int, pieces: Sequence[Piece], snapshot: Sequence[mx.array]) -> None:
        own, theirs = _apart(pieces)
        handle = cast(Held, snapshot[-1]).piece[0] if snapshot else None
        self._team.note(Restore(self.number, False, length, theirs, handle))
        super().restore(length, own, snapshot[:-1])

    def restore_window(self, start: int, pieces: Sequence[Piece]) -> None:
        own, theirs = _apart(pieces)
        self._team.note(Restore(self.number, True, start, theirs))
        super().restore_window(start, own)


class MirroredDisk(DiskCache):
    """Each machine writes its own part of an entry, on its own disk. If any has lost it, it is a miss.

    Here an entry's last array is the bytes that the others hold of it, or -1 for a drafter's.
    """

    def __init__(
        self, root: Path, identity: str, capacity: int, warn: Callable[[str], None], team: Team
    ) -> None:
        super().__init__(root, identity, capacity, warn)
        self._team = team
        team.tell(orders.UseDisk(identity))

    def write(self, name: str, entry: Entry) -> None:
        own, nbytes, last = entry.arrays, -1, cast(object, entry.arrays[-1])
        if isinstance(last, Held):
            own, nbytes = own[:-1], last.nbytes
            self._team.tell(Write(name, last.piece[0], entry.keys.tolist()))
        super().write(name, Entry(entry.keys, [*own, mx.array([nbytes], mx.int64)]))

    def read(self, name: str) -> Entry | None:
        if (entry := super().read(name)) is None:
            return None
        if (nbytes := int(entry.arrays[-1])) < 0:
            return Entry(entry.keys, entry.arrays[:-1])
        held: Any = Held(self._team, len(entry.keys), nbytes)
        self._team.tell(Read(name, held.piece[0], entry.keys.tolist()))
        if all(reply == Found(True) for reply in self._team.replies()):
            return Entry(entry.keys, [*entry.arrays[:-1], held])
        self._forget(name)
        return None

    def touch(self, names: Iterable[str]) -> None:
        self._team.note(Touch(names := list(names)))
        super().touch(names)
