"""An adapter's tensors in one form, whichever library wrote them."""

from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np
import numpy.typing as npt

from paceline.config.adapters import AdapterFolder, Tuned
from paceline.engines.models.readers import Tensors, read_file

Reals = npt.NDArray[np.float32]


@dataclass(frozen=True)
class Change:
    """A layer's weight [..., out, in] becomes weight + b @ a. A table has a row for each token."""

    a: Reals | None = None  # [..., rank, in]
    b: Reals | None = None  # [..., out, rank], with the scale
    magnitude: Reals | None = None  # [out]: DoRA then gives each row this length
    bias: Reals | None = None  # [out], in place of the layer's own
    shift: Reals | None = None  # [out], added with the product
    weight: mx.array | None = None  # in place of the layer's own

    @property
    def is_product(self) -> bool:
        return all(one is None for one in (self.magnitude, self.bias, self.shift, self.weight))

    @property
    def shape(self) -> tuple[int, ...] | None:
        if self.a is not None and self.b is not None:
            return (*self.b.shape[:-1], self.a.shape[-1])
        return None if self.weight is None else self.weight.shape

    def turned(self) -> "Change":
        """With the product transposed."""
        return self if self.a is None or self.b is None else replace(self, a=self.b.T, b=self.a.T)


def reals(array: mx.array) -> Reals:
    return np.array(array.astype(mx.float32))


def _change(name: str, tuned: Tuned, stored: Tensors, peft: bool) -> Change:
    arrays = {role: stored[tensor.name] for role, tensor in tuned.tensors.items()}
    if not all(mx.issubdtype(array.dtype, mx.floating) for array in arrays.values()):
        raise ValueError(f"its tensors for {name} are quantised")
    weight = arrays.pop("weight", None)
    own = {str(role): reals(array) for role, array in arrays.items()}
    if not all(np.isfinite(values).all() for values in own.values()):
        raise ValueError(f"its tensors for {name} hold infinities or NaNs, so its training has diverged")
    for role in own.keys() & {"b", "shift"}:
        own[role] *= tuned.scale
    if not peft and own["a"].ndim == 2:
        own["a"], own["b"] = own["a"].T, own["b"].T
    change = Change(**own, weight=weight)
    is_table = "a" in own and tuned.tensors["a"].name.endswith("embedding_A")
    return change.turned() if is_table else change


def read_changes(folder: AdapterFolder) -> dict[str, Change]:
    """Without products that are zero, as they stay in a vision tower when only text is trained on."""
    stored = read_file(folder.file)
    changes = {name: _change(name, tuned, stored, folder.peft) for name, tuned in folder.layers.items()}
    return {
        name: change
        for name, change in changes.items()
        if not change.is_product or (np.any(change.a) and np.any(change.b))
    }
