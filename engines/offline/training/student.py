"""What the training loop needs from each kind of drafter."""

from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import mlx.core as mx
import numpy as np
import numpy.typing as npt

from paceline.config.checkpoint import Checkpoint
from paceline.engines.backends.protocol import Module
from paceline.engines.drafters.shortlist import Shortlist
from paceline.engines.drafters.source import DrafterSource, Weights
from paceline.engines.models.base import Ends, tensors
from paceline.engines.offline.training.batches import Batch, Sight
from paceline.engines.offline.training.job import Job
from paceline.engines.offline.training.ops import Ops
from paceline.engines.offline.training.tree import Ints

Floats = npt.NDArray[np.float32]


@dataclass
class Sample:
    """Some of the training data, to fit the first weights to."""

    features: Floats  # [N, taps * H]
    embeddings: Floats  # [N, H]
    used: Ints  # every token in the answers
    logit_size: float  # the spread of the logits for a hidden state of unit numbers
    chance: np.random.Generator


class Student(Protocol):
    """Making one reads no weights, so that its size is known before anything is loaded."""

    config: dict[str, Any]  # as it is saved
    module: Module  # the shapes, and the weights to begin from if there are any
    frozen: Weights  # saved as they came
    taps: tuple[int, ...]
    sight: Sight
    learning_rate: float
    logit_scale: float
    logit_cap: float

    def begin(self, sample: Sample, ends: Ends, ops: Ops) -> Weights:
        """The first weights. It comes before the other two methods."""

    def hidden(self, weights: Weights, batch: Batch) -> mx.array:
        """What the head turns into each draft's logits: [anchors, block - 1, H]."""

    def export(self, weights: Weights) -> Weights:
        """In the terms of the format on disk."""


@runtime_checkable
class KeepsHead(Protocol):
    """A student whose format holds a head, so that it needs no shortlist beside it."""

    def keep_head(self, targets: Shortlist) -> Shortlist:
        """Given the target's rows for some tokens, it gives the head to train through. Before `begin`."""


class Recipe(Protocol):
    """The module that a kind's `Training` names."""

    def new_student(self, job: Job, ends: Ends, earlier: DrafterSource | None, target: Checkpoint) -> Student:
        """`earlier` is the drafter to start from."""


def trainable(module: Module, frozen: Weights) -> Weights:
    """Lazily, in float32, whether or not they were stored quantised."""
    weights = tensors(module.parameters())
    for path, layer in module.named_modules():
        if "scales" in layer:
            weights[f"{path}.weight"] = mx.dequantize(
                layer.weight, layer.scales, layer.get("biases"), layer.group_size, layer.bits, layer.mode
            )
    return {
        name: array.astype(mx.float32)
        for name, array in weights.items()
        if name not in frozen and not name.endswith((".scales", ".biases"))
    }
