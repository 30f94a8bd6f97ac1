"""AdamW with clipping, on a warm-up and a cosine."""

import math

import mlx.core as mx

from paceline.engines.drafters.source import Weights
from paceline.engines.offline.training.batches import Batch
from paceline.engines.offline.training.job import TrainingError
from paceline.engines.offline.training.loss import Loss
from paceline.engines.offline.training.ops import Ops
from paceline.engines.offline.training.student import Student

_BETAS, _EPS, _DECAY, _CLIP = (0.9, 0.95), 1e-8, 0.01, 1.0
_WARM_UP = 0.04
_FINE_TUNING = 0.25  # of the learning rate, for a drafter that was trained elsewhere
_GAINS = 10  # a norm's weights are that much larger than a matrix's, so they move that much faster
_PARTS = ("weights", "means", "squares")


def learning_rate(student: Student, *, published: bool) -> float:
    return student.learning_rate * (_FINE_TUNING if published else 1)


def schedule(progress: float) -> float:
    if progress < _WARM_UP:
        return max(progress / _WARM_UP, 0.02)
    return (1 + math.cos(math.pi * min(1, (progress - _WARM_UP) / (1 - _WARM_UP)))) / 2


class Learner:
    def __init__(self, ops: Ops, student: Student, loss: Loss, weights: Weights) -> None:
        self._ops = ops
        self._gradients = mx.value_and_grad(
            lambda weights, batch: loss(student.hidden(weights, batch), batch)
        )
        self._state = {name: (one, mx.zeros_like(one), mx.zeros_like(one)) for name, one in weights.items()}

    @property
    def weights(self) -> Weights:
        return {name: parts[0] for name, parts in self._state.items()}

    def saved(self) -> Weights:
        return {
            f"{part}.{name}": own[i] for name, own in self._state.items() for i, part in enumerate(_PARTS)
        }

    def restore(self, saved: Weights) -> None:
        for name in self._state:
            weights, mean, square = (saved[f"{part}.{name}"] for part in _PARTS)
            self._state[name] = weights, mean, square
        mx.eval(self._state)

    def step(self, batch: Batch, rate: float, number: int) -> float:
        """`number` counts from 1. Returns the loss."""
        (_, loss), gradients = self._gradients(self.weights, batch)
        size = mx.sqrt(mx.stack([self._ops.squares(one) for one in gradients.values()]).sum())
        mx.eval(loss, size, gradients)
        if not math.isfinite(float(size)):
            raise TrainingError(f"training diverged at step {number}; try a lower --learning-rate")
        gain = mx.array(_CLIP / max(float(size), _CLIP))
        unbiased = rate * math.sqrt(1 - _BETAS[1] ** number) / (1 - _BETAS[0] ** number)
        for name, (weights, mean, square) in self._state.items():
            own, keep = (unbiased * _GAINS, 1.0) if weights.ndim == 1 else (unbiased, 1 - rate * _DECAY)
            before = weights, gradients.pop(name), mean, square
            weights, mean, square = self._ops.adam(before, gain, own, *_BETAS, _EPS, keep)
            self._state[name] = weights, mean, square
        mx.eval(self._state)
        return float(loss)
