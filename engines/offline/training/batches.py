"""What one step learns from: some anchors of several answers, and the context that they can see."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import numpy as np
import numpy.typing as npt

from paceline.config.learning import STEP_CONTEXT, STEP_ROWS, STEP_SCORES
from paceline.engines.offline.training.store import Example, Examples
from paceline.engines.offline.training.tree import Ints, rows

Mask = npt.NDArray[np.bool_]

_PIECE_ROWS = 64
_SPAN = 256  # positions that a piece's anchors lie within, so that a window bounds its context
_PADDING = 64  # rows; with few shapes, MLX can reuse its buffers


class Sight(NamedTuple):
    """How a drafter looks at a sequence."""

    block: int  # an anchor and its drafts
    window: int | None  # the widest of any layer
    heads: int

    def first(self, anchor: int) -> int:
        return 0 if self.window is None else max(0, anchor - self.window)

    def anchors(self, context: int) -> int:
        """The most in one step."""
        return max(1, min(STEP_ROWS, STEP_SCORES // (self.heads * context)) // self.block)


class Piece(NamedTuple):
    example: Example
    anchors: Ints  # in order

    def positions(self, sight: Sight) -> slice:
        return slice(max(sight.first(int(self.anchors[0])), self.example.first), int(self.anchors[-1]))


@dataclass
class Batch:
    """A anchors and C rows of context. A row that several answers share is here once."""

    features: mx.array  # [C, taps * H]
    positions: Ints  # [C]
    following: Ints  # [C]: the token after each row
    visible: Mask  # [A, C]: the rows strictly before each anchor, in its own sequence
    anchors: Ints  # [A] positions
    previous: Ints  # [A]: the row just before each anchor
    tokens: Ints  # [A, block]: each anchor, and the tokens to be drafted from it
    valid: Mask  # [A, block]: False past the end of the answer


def _pieces(examples: Sequence[Example], sight: Sight, chance: np.random.Generator) -> list[Piece]:
    """Every anchor once. A piece has enough of them to be worth the context that is its alone."""
    pieces = []
    for example in examples:
        shared = example.size - 1 - (example.route[-1][1] - example.route[-1][0])
        for start in example.anchors[::_SPAN]:
            span = chance.permutation(
                np.arange(start, min(start + _SPAN, example.anchors.stop), dtype=np.int32)
            )
            end = start + len(span)
            first = max(sight.first(start), example.first)
            own = end - max(shared, first)
            size = min(max(_PIECE_ROWS, own) // sight.block or 1, sight.anchors(end - first))
            pieces += [Piece(example, np.sort(part)) for part in np.array_split(span, -(-len(span) // size))]
    return [pieces[index] for index in chance.permutation(len(pieces))]


def steps(examples: Sequence[Example], sight: Sight, seed: int) -> Iterator[list[Piece]]:
    """Epoch after epoch, and the same for the same seed."""
    step: list[Piece] = []
    context, anchors = np.empty(0, np.int32), 0
    for epoch in itertools.count():
        pieces = _pieces(examples, sight, np.random.default_rng([seed, epoch]))
        for piece in pieces:
            own = rows(piece.example.route)[piece.positions(sight)]
            joined = np.union1d(context, own)
            crowded = len(joined) > max(STEP_CONTEXT, 1.25 * len(own))
            full = len(step) == len(pieces) or anchors + len(piece.anchors) > sight.anchors(len(joined))
            if step and (crowded or full):
                yield step
                step, joined, anchors = [], own, 0
            step.append(piece)
            context, anchors = joined, anchors + len(piece.anchors)


def gather(store: Examples, pieces: Sequence[Piece], sight: Sight) -> Batch:
    entries, places, blocks = [], [], []
    for piece in pieces:
        tokens, seen = store.tokens(piece.example), piece.positions(sight)
        # An MTP head reads a row together with the token after it, so those two make an entry.
        entries.append(rows(piece.example.route)[seen].astype(np.int64) << 32 | tokens[1:][seen])
        places.append(np.arange(seen.start, seen.stop, dtype=np.int32))
        padded = np.pad(tokens, (0, sight.block), constant_values=-1)
        blocks.append(padded[piece.anchors[:, None] + np.arange(sight.block)])
    unique, firsts = np.unique(np.concatenate(entries), return_index=True)
    padding = (0, -len(unique) % _PADDING)

    visible, previous = [], []
    for piece, own, place in zip(pieces, entries, places, strict=True):
        columns = np.searchsorted(unique, own)
        visible.append(np.zeros((len(piece.anchors), len(unique) + padding[1]), np.bool_))
        visible[-1][:, columns] = place < piece.anchors[:, None]
        previous.append(columns[piece.anchors - 1 - place[0]].astype(np.int32))
    unique, block = np.pad(unique, padding, "edge"), np.concatenate(blocks)
    return Batch(
        features=store.read((unique >> 32).astype(np.int32)).astype(mx.float32),
        positions=np.pad(np.concatenate(places)[firsts], padding),
        following=(unique & 0xFFFFFFFF).astype(np.int32),
        visible=np.concatenate(visible),
        anchors=np.concatenate([piece.anchors for piece in pieces]),
        previous=np.concatenate(previous),
        tokens=np.where(block < 0, block[:, :1], block),
        valid=block >= 0,
    )
