"""What the decode loop needs from a model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import mlx.core as mx
from mlx.utils import tree_flatten

from paceline.engines.backends.protocol import Heads, Mutual, RowMap

if TYPE_CHECKING:
    from paceline.engines.models.state import ModelState

FINAL = -1  # as a tap: the last layer's output after the final norm

Say = Callable[[str], None]  # is given a stage of loading, or a sentence for the user


class LoadError(Exception):
    """A checkpoint or a setting is at fault. The message is for the user."""


def detail(error: BaseException, most: int = 600) -> str:
    """A library's exception on one line. It follows a sentence, and never stands for one."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:most]}"


def reported(sentence: str, *details: str) -> str:
    return f"{sentence}. For a bug report: {'; '.join(details)}"


def some(names: Iterable[str], most: int) -> str:
    """The first few, and how many more there are."""
    every = sorted(names)
    return ", ".join(every[:most]) + f" and {len(every) - most} more" * (len(every) > most)


def tensors(tree: object) -> dict[str, mx.array]:
    """The arrays in nested lists and dictionaries, such as a module's parameters, by dotted name."""
    leaves: dict[str, object] = dict(tree_flatten(tree))
    return {name: leaf for name, leaf in leaves.items() if isinstance(leaf, mx.array)}


def join(arrays: Sequence[mx.array]) -> mx.array:
    return arrays[0] if len(arrays) == 1 else mx.concatenate(list(arrays))


def rows_of(x: mx.array, start: int, size: int) -> mx.array:
    return x if size == x.shape[0] else x[start : start + size]


@dataclass(slots=True)
class Feed:
    """One sequence's part of a pass."""

    state: "ModelState"
    tokens: mx.array  # [size]
    position: int  # of the first token, for RoPE
    wanted: int  # logits are computed for this many of the last tokens
    tentative: bool = False  # some of the tokens may be rolled back
    grid: mx.array | None = None  # [3, size] M-RoPE positions
    embeddings: mx.array | None = None  # [size, H]; replaces what the embedding table gives, for an image
    additions: dict[int, mx.array] = field(default_factory=dict)  # [size, H] to add after those layers
    mutual: Mutual = None
    positions: mx.array | None = None  # [size] int32, where they do not count up from `position`


@dataclass(slots=True)
class Trip:
    """A forward through one machine's layers of a split model. The arrays are rows, by `Flow`'s numbers."""

    given: Mapping[int, mx.array] | None = None  # from the machine before
    length: int = 0  # of a sequence that runs alone, before these rows
    entering: bool = False  # it runs no layer, and makes what the first ones are given
    made: dict[int, mx.array] = field(default_factory=dict)  # for the next machine
    done: int = 0  # rows, since a forward may be run in several pieces


class Heard(NamedTuple):
    """One layer's attention in a pass. The arrays are [T, heads, 1, width], after RoPE."""

    cache: int
    heads: Heads
    queries: mx.array
    keys: mx.array | None  # None where the cache holds them already


class Output(NamedTuple):
    logits: mx.array | None  # [wanted by all feeds, V] float32
    taps: dict[int, mx.array]  # [T, H]: the residual stream after each layer asked for


class Ends(NamedTuple):
    """All that a drafter may use of a target."""

    embed: RowMap
    head: RowMap
    hidden_size: int
    vocab_size: int
    layer_count: int
    # Of its last full layer and, under True, its last sliding one, if the backend attends. None is unknown.
    last_heads: Callable[[], Mapping[bool, Heads] | None] = lambda: None
