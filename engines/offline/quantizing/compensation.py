"""Rounding in which later weights make up for the errors of earlier ones (GPTQ, in its LDL form).

With moments H = A' D A, where A is unit upper triangular, the loss of an error e is the sum of D * (A e)^2.
So the weights are rounded from the last to the first, each moved by its row of A times the errors so far.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from scipy.linalg import lapack

from paceline.engines.backends.protocol import Backend
from paceline.engines.offline.quantizing.moments import Floats

_BLOCK = 256  # rows of a square matrix that are copied at a time
_LEAST_CUT, _MOST_CUT = -0.15, 0.9  # steps, at either end of a group's range


class Factor(NamedTuple):
    """Of one matrix's moments. The inputs are in `order`."""

    order: np.ndarray[Any, np.dtype[np.intp]]
    carry: Floats  # A. What lies below its diagonal means nothing
    importance: Floats  # D


def _order(diagonal: Floats, groups: Collection[int]) -> np.ndarray[Any, np.dtype[np.intp]]:
    """The largest inputs last, so that most others are left to make up for them. Groups stay together."""
    keys: list[Any] = [diagonal]
    for group in sorted(groups):
        keys += [np.arange(diagonal.size) // group, diagonal.reshape(-1, group).max(axis=1).repeat(group)]
    return np.lexsort(keys)


def factorise(moments: Floats, scales: Floats, added: Floats, groups: Collection[int]) -> Factor:
    """Overwrites the moments. `added` joins their diagonal, and the inputs are divided by `scales`."""
    width = len(moments)
    moments[np.diag_indices(width)] += added
    sizes = np.sqrt(moments.diagonal())
    order = _order((sizes / scales).astype(np.float32), groups)
    for at in range(0, width, _BLOCK):  # to correlations, which float32 can factorise whatever the sizes
        own = slice(at, at + _BLOCK)
        moments[own] = (moments[own] / sizes / sizes[own, None]).take(order, axis=1)
    for at in range(0, width, _BLOCK):
        moments[:, at : at + _BLOCK] = moments[order, at : at + _BLOCK]
    if lapack.spotrf(moments.T, lower=1, clean=0, overwrite_a=1)[1]:
        raise FloatingPointError("its inputs' moments cannot be factorised. Try other text in --data")
    moments *= (sizes / scales)[order]
    roots = moments.diagonal().copy()
    moments /= roots[:, None]
    return Factor(order, moments, roots**2)


def _cuts(tries: int, dtype: mx.Dtype) -> mx.array:
    """Evenly spread pairs, however many are taken. The first cuts nothing."""
    points = (
        np.arange(tries)[:, None] * np.array([0.7548776662, 0.5698402910]) % 1 * (_MOST_CUT - _LEAST_CUT)
        + _LEAST_CUT
    )
    points[0] = 0
    return mx.array(points.astype(np.float32)).astype(dtype)


class Rounded(NamedTuple):
    codes: np.ndarray[Any, np.dtype[np.uint8]]  # [matrices, rows, width]
    scales: Floats  # [matrices, rows, groups]
    biases: Floats
    losses: Floats  # [matrices, rows]


class Rounder:
    """Some rows of some matrices, each with its factor."""

    def __init__(self, weights: Floats, factors: Sequence[Factor], backend: Backend) -> None:
        self._factors, self._backend = factors, backend
        pairs = zip(weights, factors, strict=True)
        self._weights = np.stack([_turned(own.take(factor.order, axis=1)) for own, factor in pairs])

    def round(self, bits: int, group: int, dtype: mx.Dtype, tries: int) -> Rounded:
        weights, factors, cuts = self._weights, self._factors, _cuts(tries, dtype)
        count, width, rows = weights.shape
        errors, codes = np.empty_like(weights), np.empty(weights.shape, np.uint8)
        scales, biases = np.empty((2, count, width // group, rows), np.float32)
        losses, each = np.zeros((count, rows), np.float32), np.arange(count)
        order = np.stack([factor.order for factor in factors])
        for end in range(width, 0, -group):
            own = slice(end - group, end)
            within = np.stack([np.triu(factor.carry[own, own]) for factor in factors])
            wanted = weights[:, own].copy()  # the best values of this group, given the errors so far
            for i, factor in enumerate(factors if end < width else ()):
                inverse = lapack.strtri(within[i], unitdiag=1)[0]
                wanted[i] += (inverse @ factor.carry[own, end:]) @ errors[i, end:]
            importance = np.stack([factor.importance[own] for factor in factors])
            last_first = wanted[:, ::-1], within[:, ::-1, ::-1], importance[:, ::-1]
            x, feedback, costs = (mx.array(np.ascontiguousarray(one)) for one in last_first)
            mx.eval(made := self._backend.compensate(x, feedback, costs, cuts, bits))
            chosen, scale, bias, loss = map(np.asarray, made)
            chosen = chosen[:, ::-1]
            errors[:, own] = weights[:, own] - (chosen * scale[:, None] + bias[:, None])
            codes[each[:, None], order[:, own]] = chosen
            scales[each, order[:, end - 1] // group], biases[each, order[:, end - 1] // group] = scale, bias
            losses += loss
        return Rounded(
            np.stack([_turned(own) for own in codes]), scales.swapaxes(1, 2), biases.swapaxes(1, 2), losses
        )


def _turned(matrix: Any) -> Any:
    """The transpose, in bands that stay in the cache."""
    turned = np.empty(matrix.shape[::-1], matrix.dtype)
    for at in range(0, len(matrix), 32):
        turned[:, at : at + 32] = matrix[at : at + 32].T
    return turned
