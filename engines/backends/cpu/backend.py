"""The backend on our kernels. Rows are float32. A block that no kernel covers goes to stock MLX."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import mlx.core as mx

from paceline.config.packing import KvBits
from paceline.engines.backends.cpu._native import Device
from paceline.engines.backends.cpu.attention import CpuAttention, CpuKeyValues, attend, turns
from paceline.engines.backends.cpu.blocks import CpuFeedForward, CpuLinear, CpuNorm
from paceline.engines.backends.cpu.functions import Functions
from paceline.engines.backends.cpu.fusion import Fuser
from paceline.engines.backends.cpu.substitution import substitute
from paceline.engines.backends.cpu.weights import Packed, Uncovered
from paceline.engines.backends.protocol import (
    Attention,
    AttentionParts,
    FeedForward,
    Heads,
    KeyValues,
    Layer,
    Module,
    Rope,
    RowMap,
    Rows,
    Running,
)
from paceline.engines.backends.stock import StockBackend
from paceline.engines.backends.stock.gpu import Gpu
from paceline.engines.messages import Sampling

Ours = TypeVar("Ours")
Stock = TypeVar("Stock")


class CpuBackend:
    def __init__(self, device: Device) -> None:
        self.name = f"cpu-{device.instruction_set}"
        self.fallbacks: list[str] = []
        self.gpu: Gpu | None = None
        self._device = device
        self._stock = StockBackend()
        self._functions, self._fuser = Functions(device, self._report), Fuser(device)

    def _report(self, reason: Uncovered) -> None:
        sentence = (
            "part of the model runs slowly, though its answers are right: "
            f"the CPU kernels do not cover {reason}, which run on stock MLX"
        )
        if sentence not in self.fallbacks:
            self.fallbacks.append(sentence)

    def _build(self, ours: Callable[..., Ours], stock: Callable[..., Stock], *parts: object) -> Ours | Stock:
        try:
            return ours(self._device, *parts)
        except Uncovered as reason:
            self._report(reason)
            return stock(*parts)

    def adopt(self, module: Module) -> Running:
        substitute(self._device, module, self._report)
        return self._functions.running

    def new_cache(self, heads: Heads, bits: KvBits) -> KeyValues:
        return CpuKeyValues(self._device, heads, bits)

    def attend(
        self,
        heads: Heads,
        queries: mx.array,
        entries: Sequence[mx.array],
        rows: Rows,
        caches: Sequence[KeyValues],
    ) -> mx.array:
        return attend(self._device, heads, queries, entries, rows, caches)

    def rotate(self, x: mx.array, rope: Rope, rows: Rows) -> mx.array:
        return self._device.rotate(x, turns(self._device, rope, rows), rope.interleaved)

    def fuse(self, layer: Layer) -> RowMap | None:
        with self._functions.running():
            return self._fuser.fuse(layer)

    def linear(self, module: Module) -> RowMap:
        return self._build(CpuLinear, self._stock.linear, module)

    def norm(self, module: Module) -> RowMap:
        return self._build(CpuNorm, self._stock.norm, module)

    def attention(self, parts: AttentionParts) -> Attention:
        return self._build(CpuAttention, self._stock.attention, parts)

    def feed_forward(self, norm: Module | None, mlp: Module) -> FeedForward:
        return self._build(CpuFeedForward, self._stock.feed_forward, norm, mlp)

    def quantize(self, weight: mx.array, group_size: int, bits: int) -> Sequence[mx.array]:
        return self._device.quantize(weight, group_size, bits)

    def compensate(
        self, weights: mx.array, feedback: mx.array, importance: mx.array, cuts: mx.array, bits: int
    ) -> Sequence[mx.array]:
        return self._device.compensate(weights, feedback, importance, cuts, bits)

    def sample(self, logits: mx.array, sampling: Sampling, keys: Sequence[int]) -> mx.array:
        top_k = min(sampling.top_k, logits.shape[-1])
        return self._device.sample(logits, sampling.temperature, top_k, sampling.top_p, sampling.min_p, keys)

    def top(self, logits: mx.array, k: int) -> tuple[mx.array, mx.array]:
        tokens, values = self._device.top(logits, k)
        return tokens, values

    def logsumexp(self, logits: mx.array) -> mx.array:
        return self._device.logsumexp(logits)

    def settle(self, *blocks: object) -> int:
        return sum(block.nbytes for block in blocks if isinstance(block, Packed)) + self._stock.settle(
            *blocks
        )
