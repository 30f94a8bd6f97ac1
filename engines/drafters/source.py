"""Reading a drafter's files, and fitting its tensors to a module."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import mlx.core as mx
from mlx import nn

from paceline.config.checkpoint import Checkpoint
from paceline.config.drafters import DrafterKind, kind_of
from paceline.engines.backends.protocol import Module
from paceline.engines.models.base import LoadError, some, tensors

Weights = dict[str, mx.array]


@dataclass
class DrafterSource:
    """What a drafter is built from."""

    path: Path
    config: dict[str, Any]  # in the Hub's terms, whatever the file's format
    weights: Weights
    bits: int | None = None  # to quantise to, unless the user says otherwise
    whole: Checkpoint | None = None  # for a model of its own, whose weights are not read here

    @property
    def kind(self) -> DrafterKind | None:
        return self.whole.as_drafter if self.whole else kind_of(self.config, self.weights.keys())


def read_weights(files: list[Path]) -> Weights:
    """Lazily: only the files' headers are read."""
    weights: Weights = {}
    for file in sorted(files):
        try:
            weights |= cast(Weights, mx.load(str(file)))
        except (RuntimeError, ValueError) as error:
            raise LoadError(
                f"{file.name} cannot be read, so it is damaged or incomplete. Download it again. For a bug "
                f"report: {error}"
            ) from error
    return weights


def fill(module: Module, weights: Weights, config: dict[str, Any]) -> None:
    """Loads every tensor, and refuses any that is missing, unknown or misshapen."""

    def stored_as(path: str, layer: Module) -> dict[str, object] | bool:
        # The shapes tell the bits, so it does not matter under which prefix an override was written.
        if (
            f"{path}.scales" not in weights
            or f"{path}.weight" not in weights
            or not hasattr(layer, "to_quantized")
        ):
            return False
        width, packed, scales = layer.weight.shape[-1], weights[f"{path}.weight"], weights[f"{path}.scales"]
        group = width // scales.shape[-1]
        usual = "affine" if scales.dtype != mx.uint8 else "nvfp4" if group == 16 else "mxfp4"
        mode = "affine" if f"{path}.biases" in weights else config.get("quantization", {}).get("mode", usual)
        return {"group_size": group, "bits": 32 * packed.shape[-1] // width, "mode": mode}

    nn.quantize(module, class_predicate=stored_as)
    shapes = {name: array.shape for name, array in tensors(module.parameters()).items()}
    if unknown := weights.keys() - shapes.keys():
        raise LoadError(
            f"it is a variant that is not supported, since it has unknown tensors: {some(unknown, 3)}"
        )
    if missing := shapes.keys() - weights.keys():
        raise LoadError(
            "it is incomplete, or a variant that is not supported, since it lacks tensors: "
            f"{some(missing, 3)}"
        )
    for name, shape in shapes.items():
        if weights[name].shape != shape:
            raise LoadError(
                f"its files do not belong together: its {name} has the shape {weights[name].shape}, but its "
                f"config says {shape}. Download it again"
            )
    module.load_weights(list(weights.items()))
    module.eval()


def check_pairing(**sizes: tuple[int | None, int]) -> None:
    """Each is the drafter's figure, if it states one, and the target's."""
    wrong = [
        f"{name} {own} against {wanted}" for name, (own, wanted) in sizes.items() if own not in (None, wanted)
    ]
    if wrong:
        raise LoadError(
            f"it was made for another model ({', '.join(wrong)}). Choose a drafter that was trained for "
            "this one"
        )
