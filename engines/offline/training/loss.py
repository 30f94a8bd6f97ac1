"""Cross-entropy through the target's frozen head, a few rows at a time."""

import mlx.core as mx
import numpy as np

from paceline.config.learning import CHUNK_LOGITS
from paceline.engines.models.base import Ends
from paceline.engines.offline.training.batches import Batch
from paceline.engines.offline.training.ops import Ops
from paceline.engines.offline.training.student import Student
from paceline.engines.offline.training.tree import Ints


def head_rows(ends: Ends, tokens: Ints) -> mx.array:
    """[tokens, H], however the backend holds the head: its logits for the unit vectors are its weights."""
    rows, size = (
        np.empty((len(tokens), ends.hidden_size), np.float32),
        max(1, CHUNK_LOGITS // ends.vocab_size),
    )
    for first in range(0, ends.hidden_size, size):
        units = np.eye(min(size, ends.hidden_size - first), ends.hidden_size, first, np.float32)
        rows[:, first : first + size] = np.asarray(ends.head(mx.array(units)))[:, tokens].T
    return mx.array(rows)


class Loss:
    def __init__(self, ops: Ops, student: Student, tokens: Ints, rows: mx.array) -> None:
        """Over those `tokens` alone, which are in order. `rows` are the head's for them."""
        self._ops, self._student, self._tokens, self._rows = ops, student, tokens, rows
        # A draft counts only if all before it were right. The paper's gamma is 4, 5 and 7 at 8, 10 and 16.
        block = student.sight.block
        self._decay = np.exp(-np.arange(block - 1) / np.interp(block, [8, 10, 16], [4, 5, 7]))

    def __call__(self, hidden: mx.array, batch: Batch) -> tuple[mx.array, mx.array]:
        """A number that has the loss's gradient, and the loss.

        The gradient by `hidden` is taken at once, so that no logits are kept for the backward pass.
        """
        ops, scale, cap = self._ops, self._student.logit_scale, self._student.logit_cap
        places = np.minimum(np.searchsorted(self._tokens, batch.tokens[:, 1:]), len(self._tokens) - 1)
        covered = (
            self._tokens[places] == batch.tokens[:, 1:]
        )  # a head that the drafter came with may lack some
        counts = (batch.valid[:, 1:] * covered * self._decay).ravel()
        weights = mx.array((counts / (counts.sum() or 1)).astype(np.float32))
        labels = mx.array(places.ravel().astype(np.int32))
        hidden = hidden.flatten(0, 1)
        fixed, size = mx.stop_gradient(hidden) * scale, max(1, CHUNK_LOGITS // len(self._tokens))
        slopes: list[mx.array] = []
        rights: list[mx.array] = []
        for first in range(0, len(hidden), size):
            x, own = fixed[first : first + size], labels[first : first + size]
            if slopes:  # otherwise MLX would be free to hold every chunk at once
                x = mx.depends([x], [slopes[-1], rights[-1]])[0]
            logits, wanted = ops.matmul(x, self._rows.T), self._rows[own]
            squashed = mx.tanh(logits / cap) if cap > 0 else None
            shares = ops.softmax(logits if squashed is None else squashed * cap)
            rights.append(mx.take_along_axis(shares, own[:, None], axis=1)[:, 0])
            if squashed is not None:
                passing = 1 - squashed * squashed
                shares, wanted = shares * passing, wanted * mx.take_along_axis(passing, own[:, None], axis=1)
            slopes.append(ops.matmul(shares, self._rows) - wanted)
        slope = mx.stop_gradient(mx.concatenate(slopes) * (scale * weights[:, None]))
        return mx.sum(hidden * slope), -mx.sum(weights * mx.log(mx.concatenate(rights) + 1e-30))
