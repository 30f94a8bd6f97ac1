"""The second moments of a matrix's inputs. They turn an error in its weights into one in its output."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from scipy.linalg import blas

from paceline.engines.offline.quantizing.matrices import Use, flat

Floats = np.ndarray[Any, np.dtype[np.float32]]

_BLOCK = 512  # rows of a square matrix that are copied at a time
# A few tokens have activations a thousand times the usual, which would leave the others no say.
_LONGEST = 64  # times the median row's squared length
_MOST_FURTHER = 4  # times the weight of all the others, so that float32 can still factorise them


class Moments:
    """A sum of outer products for each expert, or one for a plain matrix."""

    def __init__(self, shape: Sequence[int]) -> None:
        self.width, self.experts = shape[-1], shape[0] if len(shape) == 3 else 1
        self.counts = np.zeros(self.experts, np.int64)
        self.diagonals = np.zeros((self.experts, self.width), np.float32)
        self._sum: Floats | None = None
        self._rows: list[list[Floats]] = [[] for _ in range(self.experts)]  # smaller than an expert's sum

    def add(self, use: Use) -> None:
        rows = np.array(flat(use, use.x))
        lengths = np.einsum("ij,ij->i", rows, rows)
        if not np.isfinite(lengths).all():
            raise FloatingPointError(
                f"the inputs of {use.matrix.path} are not finite, so the model is damaged or its numbers "
                "overflow"
            )
        longest = _LONGEST * np.median(lengths)
        long = (lengths > longest) & (longest > 0)
        rows[long] *= np.sqrt(longest / lengths[long])[:, None]
        if use.experts is None:
            self._note(0, rows)
            self._sum = self._added(rows, self._sum)
            return
        shape = mx.broadcast_shapes(use.x.shape[:-2], use.experts.shape)
        experts = np.broadcast_to(np.array(use.experts), shape).reshape(-1)
        for expert in np.unique(experts):
            self._rows[expert].append(own := rows[experts == expert])
            self._note(expert, own)

    def _note(self, expert: int, rows: Floats) -> None:
        self.counts[expert] += len(rows)
        self.diagonals[expert] += np.einsum("ij,ij->j", rows, rows)

    def _added(self, rows: Floats, total: Floats | None) -> Floats:
        """Only the upper triangle."""
        total = np.zeros((self.width, self.width), np.float32) if total is None else total
        if len(rows):
            blas.ssyrk(1.0, rows.T, 1.0, total.T, lower=1, overwrite_c=1)
        return total

    def take(self, expert: int, further: Floats) -> Floats:
        """The whole symmetric matrix, with these rows too. It is the caller's to overwrite."""
        most = _MOST_FURTHER * float(self.diagonals.sum()) / (float(np.square(further).sum()) + 1e-30)
        rows = np.concatenate([further * min(1, most) ** 0.5, *self._rows[expert]])
        total, self._sum, self._rows[expert] = self._added(rows, self._sum), None, []
        for at in range(0, self.width, _BLOCK):
            own = slice(at, at + _BLOCK)
            total[own, :at] = total[:at, own].T
            total[own, own] += np.triu(total[own, own], 1).T
        return total

    def smoothed(self) -> Floats:
        """[experts, width]. One that saw few rows leans on the others, and no input counts for nothing."""
        usual = self.diagonals.sum(axis=0) / max(self.counts.sum(), 1)
        usual = usual + 0.1 * np.median(usual) + 1e-20
        smoothed: Floats = (self.diagonals + (8 + 0.05 * self.counts[:, None]) * usual).astype(np.float32)
        return smoothed


class Gatherer:
    """Matrices that read one and the same input share its moments."""

    def __init__(self) -> None:
        self.by_path: dict[str, Moments] = {}

    def add(self, uses: Sequence[Use]) -> None:
        """Of one pass."""
        inputs: dict[tuple[int, int], Moments] = {}
        added: set[tuple[int, int]] = set()
        for use in uses:
            key = id(use.x), id(use.experts)
            if use.matrix.path not in self.by_path:
                self.by_path[use.matrix.path] = inputs.get(key) or Moments(use.matrix.shape)
            inputs[key] = moments = self.by_path[use.matrix.path]
            if (id(moments), id(use.x)) not in added:
                added.add((id(moments), id(use.x)))
                moments.add(use)
