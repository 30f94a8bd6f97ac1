"""First weights. On little data they matter more than anything else.

Each attention head begins by looking a fixed distance back. All inputs are given one constant direction,
and the query and key weights map it to RoPE's fastest pairs, the queries' turned back by that distance.
"""

from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from paceline.engines.drafters.source import Weights
from paceline.engines.offline.training.layers import Heads
from paceline.engines.offline.training.ops import Ops
from paceline.engines.offline.training.student import Floats, Sample

_PEAK = 12.0  # a head's score at its distance
_FAST = 0.05  # radians a position; slower pairs are left to the content
_CONTENT = 0.5  # the size of a query's or key's other numbers
_OUTPUTS = 0.1  # so that the layers begin by passing their input on
_RIDGE = 0.05
_LOGITS = 2.0
_DAMPED = 32  # principal components of the features


def normed(x: Floats) -> Floats:
    return np.asarray(x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + 1e-12), np.float32)


def unit(x: Floats) -> Floats:
    return np.asarray(x / (np.linalg.norm(x) + 1e-12), np.float32)


def without(matrix: Floats, direction: Floats) -> Floats:
    """No row of the result has a part along that unit vector."""
    return matrix - np.outer(matrix @ direction, direction)


def random_matrix(chance: np.random.Generator, *shape: int) -> Floats:
    return chance.standard_normal(shape, np.float32) * np.float32(shape[-1] ** -0.5)


def constant_reader(x: Floats) -> Floats:
    """The short vector whose product with every row is nearest to 1."""
    spread = x.T @ x / len(x) + _RIDGE * np.eye(x.shape[1], dtype=np.float32)
    reader = np.linalg.solve(spread, x.mean(axis=0))
    return np.asarray(reader / (np.mean(x @ reader) + 1e-12), np.float32)


@dataclass(frozen=True)
class Constant:
    """What every normed input of a layer has in common."""

    direction: Floats
    size: float

    def projection(self, chance: np.random.Generator, x: Floats, reader: Floats) -> Floats:
        """Maps the rows of x to unit numbers: this constant, and at random what varies among them."""
        width = len(self.direction)
        varying = without(random_matrix(chance, width, x.shape[1]), unit(x.mean(axis=0)))
        varying = without(varying.T, self.direction).T
        varying *= np.sqrt((1 - self.size**2 / width) / (np.mean((x @ varying.T) ** 2) + 1e-12))
        return np.ascontiguousarray(varying + np.outer(self.direction * self.size, reader), np.float32)


def first_weights(
    shapes: Weights, sample: Sample, heads: Heads, constant: Constant, reach: int, nearest: int = 1
) -> Weights:
    """Everything but `fc`. The heads share out `reach` distances, from `nearest` on."""
    weights: dict[str, Floats] = {}
    for name, array in shapes.items():
        if array.ndim == 1:
            weights[name] = np.full(array.shape, name.endswith("weight"), np.float32)
        elif name != "fc.weight":
            weights[name] = random_matrix(sample.chance, *array.shape)
            weights[name] *= _OUTPUTS if name.endswith(("o_proj.weight", "down_proj.weight")) else 1
    weights["norm.weight"] *= _LOGITS / sample.logit_size

    speeds = np.array(heads.rope.inv_freq)
    speeds = speeds[: max(1, int(np.sum(speeds >= _FAST)))]
    real, imaginary = (side[: len(speeds)] for side in heads.pairs())
    size = np.sqrt(_PEAK * heads.width**0.5 / len(speeds))
    along = constant.direction * size / constant.size
    layers = [name.removesuffix("q_proj.weight") for name in weights if name.endswith("q_proj.weight")]
    for index, layer in enumerate(layers):
        distances = (index * heads.count + np.arange(heads.count)) % reach + nearest
        for side, angles in (
            ("q", -np.outer(distances, speeds)),
            ("k", np.zeros((heads.kv_count, len(speeds)))),
        ):
            matrix = _CONTENT * without(weights[f"{layer}{side}_proj.weight"], constant.direction)
            by_head = matrix.reshape(len(angles), -1, matrix.shape[1])
            by_head[:, real] = np.cos(angles)[..., None] * along
            by_head[:, imaginary] = np.sin(angles)[..., None] * along
            weights[f"{layer}{side}_proj.weight"] = by_head.reshape(matrix.shape)
            if (norm := f"{layer}{side}_norm.weight") in weights:  # so that it changes nothing at first
                weights[norm] *= np.sqrt(_CONTENT**2 + size**2 * len(speeds) / heads.width)
    return {name: mx.array(array) for name, array in weights.items()}


class Whitener:
    """A fixed linear map that evens out the features, and that folds into the matrix which reads them.

    A few of their numbers, and their mean, are so large that Adam would otherwise learn from little else.
    """

    def __init__(self, ops: Ops, sample: Floats) -> None:
        spread = sample.std(axis=0)
        scale = 1 / (spread + 0.01 * np.median(spread) + 1e-3 * np.abs(sample.mean(axis=0)) + 1e-6)
        x = sample * scale
        energies, mixes = np.linalg.eigh(x @ x.T)  # there are fewer rows than columns
        count = max(1, min(_DAMPED, int(np.sum(energies > 1e-5 * energies[-1])) // 4))
        sizes = np.sqrt(np.maximum(energies[-count:], 1e-12))
        self._ops, self._scale = ops, mx.array(scale)
        self._axes = mx.array(np.ascontiguousarray((mixes[:, -count:] / sizes).T @ x))
        self._kept = mx.array(sizes[0] / sizes)

    def _damp(self, x: mx.array, kept: mx.array) -> mx.array:
        return x + self._ops.matmul(self._ops.matmul(x, self._axes.T) * (kept - 1), self._axes)

    def __call__(self, features: mx.array) -> mx.array:
        return self._damp(features * self._scale, self._kept)

    def fold(self, matrix: mx.array) -> mx.array:
        """From a matrix that reads evened features to one that reads them as they are."""
        return (matrix + (matrix @ self._axes.T * (self._kept - 1)) @ self._axes) * self._scale

    def unfold(self, matrix: mx.array) -> mx.array:
        matrix = matrix / self._scale
        return matrix + (matrix @ self._axes.T * (1 / self._kept - 1)) @ self._axes
