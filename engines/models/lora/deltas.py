"""What an adapter makes of one layer's result."""

from typing import Any, Literal

import mlx.core as mx
import numpy as np
import numpy.typing as npt
from mlx import nn

from paceline.engines.backends.protocol import Backend, Module, RowMap
from paceline.engines.models.lora.changes import Change, Reals, reals

Kind = Literal["linear", "table", "experts", "heads"]

_KINDS: dict[str, Kind] = {
    "Linear": "linear",
    "Embedding": "table",
    "SwitchLinear": "experts",
    "Experts": "experts",
    "MultiLinear": "heads",
    "Heads": "heads",
}
_ROWS_AT_ONCE = 4096  # of a weight, while its lengths are measured


def kind_of(module: Module) -> Kind | None:
    return _KINDS.get(type(module).__name__.removeprefix("Quantized").removeprefix("Packed"))


def _dense(module: Module) -> mx.array:
    weight: mx.array = module.weight
    if "scales" not in module:
        return weight
    form = {"group_size": module.group_size, "bits": module.bits, "mode": module.mode}
    return mx.dequantize(weight, module.scales, module.get("biases"), **form)


def _lengths(weight: mx.array, a: Reals, b: Reals) -> Reals:
    blocks = (slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(b), _ROWS_AT_ONCE))
    return np.concatenate([np.linalg.norm(reals(weight[rows]) + b[rows] @ a, axis=1) for rows in blocks])


def _held(values: npt.ArrayLike | None) -> mx.array | None:
    return None if values is None else mx.array(np.ascontiguousarray(values, np.float32))


def _packed(weight: Reals, backend: Backend) -> RowMap:
    layer = nn.Linear(1, 1, bias=False)
    layer.weight = _held(weight)
    return backend.linear(layer)


def _check(name: str, change: Change, shape: tuple[int, ...]) -> None:
    vectors = (one.shape for one in (change.magnitude, change.bias, change.shift) if one is not None)
    shapes = (change.shape, None if change.weight is None else change.weight.shape)
    if (wrong := next((one for one in shapes if one not in (None, shape)), None)) is not None:
        own, right = (" by ".join(map(str, one)) for one in (wrong, shape))
        raise ValueError(f"its {name} is {own} and the model's is {right}, so it is for another model")
    if any(one != shape[:-1] or len(one) > 1 for one in vectors):
        raise ValueError(f"its bias or magnitude for {name} does not have the layer's size")


class Delta:
    """y becomes gain * (y + x @ down @ up) + offset. The factors are float32, as they are in training."""

    def __init__(self, name: str, module: Module, change: Change, backend: Backend) -> None:
        self.name, self._kind, weight = name, kind_of(module), _dense(module)
        _check(name, change, weight.shape)
        self._whole: Module = None
        bias = reals(module.bias) if "bias" in module and not change.is_product else None
        given = bias  # is in y already
        if change.weight is not None:
            self._whole = nn.Embedding(1, 1) if self._kind == "table" else nn.Linear(1, 1, bias=False)
            self._whole.weight = weight = change.weight
            given = None
        gain, a, b = None, change.a, change.b
        if change.magnitude is not None and a is not None and b is not None:
            gain = change.magnitude / np.maximum(_lengths(weight, a, b), np.finfo(np.float32).tiny)
        factor = 1 if gain is None else gain
        terms: list[Any] = [bias if change.bias is None else change.bias]
        terms += [sign * factor * one for sign, one in ((-1, given), (1, change.shift)) if one is not None]
        offset = [term for term in terms if term is not None]
        self._gain, self._offset = _held(gain), _held(np.sum(offset, axis=0) if offset else None)
        self._down, self._up = (None if one is None else _held(one.swapaxes(-1, -2)) for one in (a, b))
        # Packed once, a plain layer's factors spare the backend most of a product's work.
        self._factors = [
            _packed(one, backend) for one in (a, b) if one is not None and self._kind == "linear"
        ]
        if self._factors:
            self._down = self._up = None
        arrays = (self._gain, self._offset, self._down, self._up, change.weight)
        self.nbytes = sum(array.nbytes for array in arrays if array is not None) + backend.settle(
            *self._factors
        )
        if self._whole is not None:
            backend.adopt(self._whole)

    def multiply(self, y: mx.array, x: mx.array, *more: mx.array, **named: bool) -> mx.array:
        """The arguments after `y` are those of the layer's own call."""
        z = y
        if self._whole is not None:
            z = self._whole.as_linear(x) if self._kind == "table" else self._whole(x)
        if self._factors:
            z = z + self._factors[1](self._factors[0](x))
        elif (down := self._down) is not None and (up := self._up) is not None:
            if self._kind == "experts":
                experts = more[0]
                inner = mx.gather_mm(x.astype(mx.float32), down, rhs_indices=experts)
                z = z + mx.gather_mm(inner, up, rhs_indices=experts)
            elif more[0] if more else named.get("transpose", True):
                z = z + x @ down @ up
            else:
                z = z + x @ up.swapaxes(-1, -2) @ down.swapaxes(-1, -2)
        z = z if self._gain is None else z * self._gain
        return (z if self._offset is None else z + self._offset).astype(y.dtype)

    def look_up(self, y: mx.array, tokens: mx.array) -> mx.array:
        z = y if self._whole is None else self._whole(tokens)
        if self._down is not None and self._up is not None:
            z = z + self._up.T[tokens] @ self._down.T
        return (z if self._gain is None else z * self._gain[tokens][..., None]).astype(y.dtype)
