"""Which adapter each row has, in the arrays that a model's modules are being given."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, groupby
from typing import Any, TypeVar

import mlx.core as mx

from paceline.engines.backends.protocol import Module

Key = TypeVar("Key", bound=Hashable)
Take = Callable[[Any], Any]  # gives some rows of an array that has rows, and anything else as it is


@dataclass(frozen=True, eq=False)
class Adapter:
    name: str
    digest: bytes  # of its content
    nbytes: int
    inside: frozenset[int]  # the ids of the modules that it changes, and of all that hold those


Run = tuple[Adapter | None, int]  # one sequence's adapter, and the number of its rows


class RowsUnknown(TypeError):
    """A module is given an array in which the sequences cannot be told apart."""


def changes(module: Module, adapter: Adapter | None) -> bool:
    return adapter is not None and id(module) in adapter.inside


def _row_axis(shape: tuple[int, ...], total: int) -> int | None:
    """A packed pass is [T, 1, ...], perhaps behind an axis of streams, or flattened."""
    for axis, begins in ((0, (total, 1)), (1, (*shape[:1], total, 1)), (0, (total,)), (1, (1, total))):
        if shape[: len(begins)] == begins:
            return axis
    return None


def _cut(x: mx.array, axis: int, start: int, end: int) -> mx.array:
    return x if end - start == x.shape[axis] else x[:, start:end] if axis else x[start:end]


def _take(total: int, ranges: Sequence[tuple[int, int]], value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_take(total, ranges, member) for member in value)
    if not isinstance(value, mx.array) or (axis := _row_axis(value.shape, total)) is None:
        return value
    parts = [_cut(value, axis, *one) for one in ranges]
    return parts[0] if len(parts) == 1 else mx.concatenate(parts, axis)


class RowAdapters:
    def __init__(self) -> None:
        self.runs: Sequence[Run] = ()  # empty while no row has an adapter
        self.reached: set[object] | None = None  # at load: filled with the changes that are applied

    @contextmanager
    def using(self, runs: Sequence[Run]) -> Iterator[None]:
        before, self.runs = self.runs, runs if any(adapter for adapter, _ in runs) else ()
        try:
            yield
        finally:
            self.runs = before

    def only(self, adapter: Adapter | None) -> AbstractContextManager[None]:
        """A context in which all rows are one sequence's, whatever their shape."""
        return self.using([(adapter, 0)])

    def change(self, module: Module) -> bool:
        return bool(self.runs) and any(changes(module, adapter) for adapter, _ in self.runs)

    def apart(
        self,
        x: mx.array,
        key: Callable[[Adapter | None], Key],
        compute: Callable[[Key, Sequence[int], Take], mx.array],
    ) -> mx.array:
        """Computes the runs of each key together, and puts the results in the order of x's rows.

        `compute` is also given the numbers of its runs, and what takes their rows.
        """
        runs, keys = self.runs, [key(adapter) for adapter, _ in self.runs]
        if len(set(keys)) == 1:
            return compute(keys[0], range(len(runs)), lambda value: value)
        edges = [0, *accumulate(size for _, size in runs)]
        if (axis := _row_axis(x.shape, edges[-1])) is None:
            raise RowsUnknown(f"{edges[-1]} rows have the shape {x.shape}")
        stretches = [(own, [*members]) for own, members in groupby(range(len(runs)), keys.__getitem__)]
        pieces: dict[int, mx.array] = {}  # by their first row
        for wanted in dict.fromkeys(keys):
            ranges = [(edges[some[0]], edges[some[-1] + 1]) for own, some in stretches if own == wanted]
            members = [index for index, own in enumerate(keys) if own == wanted]
            with self.using([runs[index] for index in members]):
                y, done = compute(wanted, members, partial(_take, edges[-1], ranges)), 0
            for start, end in ranges:
                pieces[start] = _cut(y, axis, done, done := done + end - start)
        return mx.concatenate([pieces[start] for start in sorted(pieces)], axis)
