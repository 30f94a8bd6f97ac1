"""The backend on stock MLX operations: Metal, CUDA, and the CPU without our kernels."""

from collections.abc import Sequence
from contextlib import nullcontext

import mlx.core as mx

from paceline.config.packing import KvBits
from paceline.engines.backends.protocol import (
    AttentionParts,
    Heads,
    KeyValues,
    Layer,
    Module,
    Rope,
    RowMap,
    Rows,
    Running,
)
from paceline.engines.backends.stock import rounding
from paceline.engines.backends.stock import sampling as choosing
from paceline.engines.backends.stock.attention import StockAttention, StockKeyValues, attend, rotate
from paceline.engines.backends.stock.block import Block, StockFeedForward, StockRowMap, widen_experts
from paceline.engines.backends.stock.gpu import Gpu
from paceline.engines.messages import Sampling
from paceline.engines.models.base import tensors


class StockBackend:
    def __init__(self) -> None:
        on_gpu = mx.default_device() == mx.gpu
        self.name = ("metal" if mx.metal.is_available() else "cuda") if on_gpu else "stock-cpu"
        self.fallbacks: list[str] = []
        self.gpu = Gpu() if on_gpu else None

    def adopt(self, module: Module) -> Running:
        widen_experts(module)
        mx.eval(module.parameters())
        if self.gpu is None:
            return nullcontext
        self.gpu.note(module)
        return self.gpu.running

    def new_cache(self, heads: Heads, bits: KvBits) -> StockKeyValues:
        return StockKeyValues(bits)

    def attend(
        self,
        heads: Heads,
        queries: mx.array,
        entries: Sequence[mx.array],
        rows: Rows,
        caches: Sequence[KeyValues],
    ) -> mx.array:
        if queries.shape[0] == len(caches):  # a row each, which is already the layout of a batch of one
            return attend(heads, queries, entries, rows, caches, self.gpu, axis=0)
        swapped = [entry.swapaxes(0, 2) for entry in entries]
        return attend(heads, queries.swapaxes(0, 2), swapped, rows, caches, self.gpu).swapaxes(0, 2)

    def rotate(self, x: mx.array, rope: Rope, rows: Rows) -> mx.array:
        return rotate(x, rope, rows)

    def fuse(self, layer: Layer) -> None:
        if self.gpu is not None:
            for part in layer.parts:
                self.gpu.trace(part)

    def linear(self, module: Module) -> RowMap:
        return StockRowMap(module)

    def norm(self, module: Module) -> RowMap:
        return StockRowMap(module)

    def attention(self, parts: AttentionParts) -> StockAttention:
        return StockAttention(parts, self.gpu)

    def feed_forward(self, norm: Module | None, mlp: Module) -> StockFeedForward:
        return StockFeedForward(norm, mlp)

    def quantize(self, weight: mx.array, group_size: int, bits: int) -> Sequence[mx.array]:
        return rounding.quantize(weight, group_size, bits)

    def compensate(
        self, weights: mx.array, feedback: mx.array, importance: mx.array, cuts: mx.array, bits: int
    ) -> Sequence[mx.array]:
        return rounding.compensate(weights, feedback, importance, cuts, bits)

    def sample(self, logits: mx.array, sampling: Sampling, keys: Sequence[int]) -> mx.array:
        return choosing.sample(logits, sampling, keys)

    def top(self, logits: mx.array, k: int) -> tuple[mx.array, mx.array]:
        return choosing.top(logits, k)

    def logsumexp(self, logits: mx.array) -> mx.array:
        return mx.logsumexp(logits, axis=-1)

    def settle(self, *blocks: object) -> int:
        modules = [module for block in blocks if isinstance(block, Block) for module in block.modules]
        weights = list(tensors([module.parameters() for module in modules]).values())
        mx.eval(weights)
        return sum(array.nbytes for array in weights)
