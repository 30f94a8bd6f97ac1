"""The arrays that layers are given and give, and how one travels as a row for each token."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from paceline.engines.models.opaque import put_together, take_apart

Place = tuple[int | str, ...]  # of a leaf, in nested tuples, lists and dictionaries


def swap(tree: Any, change: Callable[[Place, Any], Any], at: Place = ()) -> Any:
    """The same nesting, with each leaf changed. A subclass, such as a module, is a leaf."""
    if type(tree) in (tuple, list):
        return type(tree)(swap(item, change, (*at, index)) for index, item in enumerate(tree))
    if type(tree) is dict:
        return {key: swap(item, change, (*at, key)) for key, item in tree.items()}
    return change(at, tree)


def arrays_at(tree: Any) -> dict[Place, mx.array]:
    found: dict[Place, Any] = {}
    swap(tree, found.__setitem__)
    return {place: leaf for place, leaf in found.items() if isinstance(leaf, mx.array)}


class Form(NamedTuple):
    """Of an array that has a part for each token of a forward on [B, L] tokens."""

    shape: tuple[int, ...]  # for one token
    dtype: mx.Dtype
    batch: int  # the axis that counts B
    length: int  # the one that counts L. It is the same where they are flattened

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def shape_for(self, batch: int, length: int) -> list[int]:
        shape = list(self.shape)
        shape[self.batch] *= batch
        shape[self.length] *= length
        return shape

    def _order(self) -> list[int]:
        return list(dict.fromkeys([self.batch, self.length, *range(len(self.shape))]))

    def to_rows(self, x: mx.array) -> mx.array:
        return x.transpose(self._order()).reshape(-1, self.size).astype(self.dtype)

    def from_rows(self, rows: mx.array, batch: int, length: int) -> mx.array:
        shape, order = self.shape_for(batch, length), self._order()
        return rows.reshape([shape[axis] for axis in order]).transpose([*map(order.index, range(len(order)))])


def form_of(one: mx.array | None, long: mx.array | None, wide: mx.array | None, length: int) -> Form | None:
    """From the same array in forwards on [1, 1], [1, length] and, if that can be run, [2, 1] tokens."""

    def axis(other: mx.array | None, count: int) -> int | None:
        if one is None or other is None or other.ndim != one.ndim:
            return None
        grown = [at for at in range(one.ndim) if other.shape[at] != one.shape[at]]
        return (
            grown[0]
            if len(grown) == 1 and (one.shape[grown[0]], other.shape[grown[0]]) == (1, count)
            else None
        )

    if one is None or not mx.issubdtype(one.dtype, mx.floating) or (along := axis(long, length)) is None:
        return None
    return Form(one.shape, one.dtype, along if (across := axis(wide, 2)) is None else across, along)


class Argument(NamedTuple):
    """In a layer's result: one of its own arguments, by position or by name."""

    key: int | str


def by_key(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[int | str, Any]:
    return dict(enumerate(args)) | {**kwargs}


def contents(holder: Any) -> tuple[Any, list[mx.array]]:
    """Of a list or an object that layers add to, such as the earlier rows that later layers attend over."""
    arrays: list[mx.array] = []
    return take_apart(holder, arrays), arrays


def refill(holder: Any, outline: Any, arrays: Sequence[mx.array]) -> None:
    whole = put_together(outline, iter(arrays), holder)  # an object is changed in place
    if isinstance(holder, list):
        holder[:] = whole
