"""The layers that can be quantised, and a hold on what goes through them."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import mlx.core as mx
from mlx import nn
from mlx_lm.models.switch_layers import SwitchLinear

from paceline.engines.backends.hooks import intercept
from paceline.engines.backends.protocol import Backend, Module
from paceline.engines.models.anatomy import holds_experts
from paceline.engines.models.base import join
from paceline.engines.models.quantize import least_bits
from paceline.engines.offline.quantizing.walk import on_kernels

_AT_ONCE = 2**23  # weights


def in_parts(
    quantize: Callable[[mx.array, int, int], Sequence[mx.array]], weight: mx.array, group: int, bits: int
) -> list[mx.array]:
    """Quantises some rows at a time, since that makes copies of what it is given. Nothing is evaluated."""
    step = max(1, _AT_ONCE // weight[0].size)
    parts = (quantize(weight[at : at + step], group, bits) for at in range(0, len(weight), step))
    return [join(one) for one in zip(*parts, strict=True)]


class Use(NamedTuple):
    """One product, or one look-up in a table."""

    matrix: "Matrix"
    x: mx.array  # the rows, or the tokens
    experts: mx.array | None = None
    looks_up: bool = False


Hook = Callable[[Use], mx.array]


class Matrix:
    def __init__(self, path: str, module: Module, least: int | None, backend: Backend) -> None:
        self.path, self.module, self._backend = path, module, backend
        self.least = least  # the fewest bits that it may take; None if it stays as it is
        self.hook: Hook | None = None
        self.unhooked = partial(type(module).__call__, module)
        self._twins: dict[bool, Module] = {}
        self._table = isinstance(module, nn.Embedding | nn.QuantizedEmbedding)
        self.shape, self.dtype = self.weight.shape, self.weight.dtype
        if self._table:
            intercept(module, self._look_up)
        intercept(module, self._multiply, "as_linear" if self._table else "__call__")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def weight(self) -> mx.array:
        own = self.module
        if "scales" not in own:
            return cast(mx.array, own.weight)
        return mx.dequantize(own.weight, own.scales, own.get("biases"), own.group_size, own.bits, own.mode)

    def _look_up(self, call: Callable[..., mx.array], tokens: mx.array) -> mx.array:
        return self.hook(Use(self, tokens, looks_up=True)) if self.hook else call(tokens)

    def _multiply(self, call: Callable[..., mx.array], x: mx.array, *rest: Any, **named: Any) -> mx.array:
        if self.hook and holds_experts(self.module):
            return self.hook(Use(self, x, rest[0] if rest else named["indices"]))
        if self.hook and len(self.shape) == 2 and not rest and not named:
            return self.hook(Use(self, x))
        return call(x, *rest, **named)  # such as a matrix for each head, which is used both ways round

    def _twin(self, transposed: bool) -> Module:
        """A quick copy, without a bias. On the CPU kernels, 8 bits are three times as fast as 16."""
        if transposed not in self._twins:
            twin = SwitchLinear(1, 1, 1, bias=False) if len(self.shape) == 3 else nn.Linear(1, 1, bias=False)
            twin.weight = self.weight.swapaxes(-1, -2) if transposed else self.weight
            if on_kernels(self._backend) and not twin.weight.shape[-1] % 32:
                weight, twin = twin.weight, twin.to_quantized(group_size=32, bits=8)
                twin.weight, twin.scales, twin.biases = in_parts(self._backend.quantize, weight, 32, 8)
            self._backend.adopt(twin)
            self._twins[transposed] = twin
        return self._twins[transposed]

    def prepare(self) -> None:
        """Nothing may be evaluated while a gradient is traced."""
        for transposed in (False, True):
            self._twin(transposed)

    def product(self, x: mx.array, experts: mx.array | None, *, transposed: bool = False) -> mx.array:
        y: mx.array = self._twin(transposed)(x, *(() if experts is None else (experts,)))
        return y

    def with_bias(self, y: mx.array, experts: mx.array | None) -> mx.array:
        if (bias := self.module.get("bias")) is None:
            return y
        return mx.add(y, bias if experts is None else mx.expand_dims(bias[experts], -2))

    def forget(self) -> None:
        self._twins.clear()
        self.hook = None


def result_of(use: Use, backend: Backend) -> mx.array:
    """What the layer itself would give."""
    matrix = use.matrix
    if use.looks_up:
        rows: mx.array = matrix.unhooked(use.x)
        return rows.astype(mx.float32) if on_kernels(backend) else rows
    return matrix.with_bias(matrix.product(use.x, use.experts), use.experts)


def flat(use: Use, x: mx.array) -> mx.array:
    """[uses, width] in float32: an expert's rows are repeated for each expert that takes them."""
    if use.experts is not None:
        x = mx.broadcast_to(x, (*mx.broadcast_shapes(x.shape[:-2], use.experts.shape), *x.shape[-2:]))
    return x.reshape(-1, x.shape[-1]).astype(mx.float32)


class Matrices:
    def __init__(self, model: Module, backend: Backend) -> None:
        least = partial(least_bits, model)
        found = (
            Matrix(path, module, least(path, module), backend)
            for path, module in sorted(model.named_modules(), key=lambda item: item[0])
            if hasattr(module, "to_quantized") or "scales" in module
        )
        self._by_module = {id(matrix.module): matrix for matrix in found}

    def among(self, modules: Iterable[Module]) -> list[Matrix]:
        found = {id(module) for module in modules}
        return [matrix for key, matrix in self._by_module.items() if key in found]

    def all(self) -> list[Matrix]:
        return list(self._by_module.values())
