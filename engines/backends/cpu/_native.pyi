"""The extension. Constructors evaluate and copy their weights; every other call is lazy and gives float32."""

from collections.abc import Sequence
from enum import Enum
from typing import TypeAlias

import mlx.core as mx

_Norm: TypeAlias = tuple[mx.array, float] | None  # an RMS norm's weight and epsilon
_Spans: TypeAlias = Sequence[tuple[Cache, int, int, bool]]  # a cache, its length, its new rows, causal?

STRIP: int
MAX_HEAD: int

def instruction_sets() -> list[str]: ...
def attend(
    device: Device,
    shape: AttentionShape,
    queries: mx.array,
    entries: Sequence[mx.array],
    sinks: mx.array | None,
    spans: _Spans,
    receipts: Sequence[mx.array],
    /,
) -> list[mx.array]:
    """Attention alone. `entries` is the new keys and values, or empty if the caches already hold them."""

class Activation(Enum):
    silu = ...
    gelu = ...
    gelu_tanh = ...
    sigmoid = ...
    tanh = ...

class Device:
    instruction_set: str
    threads: int
    def __init__(self, instruction_set: str, threads: int, /) -> None: ...
    def turns(
        self, positions: mx.array, inv_freq: mx.array, axes: mx.array | None, scale: float, /
    ) -> mx.array:
        """RoPE's [T, (cos, sin), pairs] for positions [T], or [3, T] with axes."""
    def normalize(
        self, x: mx.array, weight: mx.array | None, bias: mx.array | None, eps: float, centred: bool, /
    ) -> mx.array:
        """A layer norm if centred, otherwise an RMS norm."""
    def sample(
        self,
        logits: mx.array,
        temperature: float,
        top_k: int,
        top_p: float,
        min_p: float,
        keys: Sequence[int],
        /,
    ) -> mx.array: ...
    def top(self, logits: mx.array, k: int, /) -> list[mx.array]: ...
    def logsumexp(self, logits: mx.array, /) -> mx.array: ...
    def softmax(self, x: mx.array, scale: float, /) -> mx.array: ...
    def activate(self, x: mx.array, kind: Activation, /) -> mx.array: ...
    def rotate(self, x: mx.array, turns: mx.array, interleaved: bool, /) -> mx.array:
        """x is [B, ..., L, D], and `turns` has L or B * L rows."""
    def convolve(self, x: mx.array, filter: mx.array, /) -> mx.array:
        """Each channel of [B, L, C] alone, with [taps, C] and no padding."""
    def scan(self, arrays: Sequence[mx.array], corrects: bool, /) -> list[mx.array]:
        """native/delta.h gives the six arrays. It returns the output and the next memory."""
    def swiglu(self, gate: mx.array, x: mx.array, /) -> mx.array: ...
    def quantize(self, weight: mx.array, group_size: int, bits: int, /) -> list[mx.array]: ...
    def compensate(
        self, weights: mx.array, feedback: mx.array, importance: mx.array, cuts: mx.array, bits: int, /
    ) -> list[mx.array]:
        """`Backend` describes these two."""
    def matmul(self, a: mx.array, b: mx.array, exact: bool, /) -> mx.array:
        """The leading axes must be equal."""
    def masked_softmax(self, x: mx.array, mask: mx.array, scale: float, /) -> mx.array:
        """The rows of x take the rows of the boolean mask in turn, again and again."""
    def softmax_gradient(self, shares: mx.array, change: mx.array, scale: float, /) -> mx.array: ...
    def swiglu_gradient(self, gate: mx.array, x: mx.array, change: mx.array, /) -> list[mx.array]: ...
    def norm_gradient(self, x: mx.array, weight: mx.array, change: mx.array, eps: float, /) -> list[mx.array]:
        """Of an RMS norm: by x, and each row's term of that by the weight."""
    def squares(self, x: mx.array, /) -> mx.array: ...
    def adam(self, before: Sequence[mx.array], gain: mx.array, /, *step: float) -> list[mx.array]:
        """native/learning.h gives the arrays, and the five numbers of a step."""

class Matrix:
    nbytes: int
    def __init__(
        self,
        device: Device,
        weight: mx.array,
        bias: mx.array | None,
        quantized: tuple[mx.array, mx.array | None, int, int]
        | None,  # scales, biases (not MXFP4), group, bits
        blocks: str | None,  # the GGUF type of a weight that is raw blocks
        /,
    ) -> None: ...
    def embed(self, tokens: mx.array, /) -> mx.array: ...
    def through_experts(self, x: mx.array, experts: mx.array, /) -> mx.array:
        """[*experts.shape, columns]. Each row of x takes an equal run of the experts."""

class Projection:
    """The norm, then the matrices side by side, plus the residual."""
    def __init__(self, norm: _Norm, matrices: Sequence[Matrix], /) -> None: ...
    def __call__(self, x: mx.array, residual: mx.array | None, /) -> mx.array: ...

class FeedForward:
    """`shared` and `experts` are each (gate, up, down) or empty. The shared expert's router comes second."""
    def __init__(
        self,
        norm: _Norm,
        shared: Sequence[Matrix],
        experts: Sequence[Matrix],
        routers: Sequence[Matrix],
        top_k: int,
        renormalize: bool,
        activation: Activation,
        /,
    ) -> None: ...
    def __call__(self, x: mx.array, residual: mx.array | None, /) -> mx.array: ...

class Cache:
    """It changes in place. Each use takes the last use's receipt, and its last result is the next receipt."""

    token_bytes: int
    def __init__(
        self, device: Device, heads: int, head_dim: int, key_bits: int, value_bits: int, /
    ) -> None: ...
    def read(self, first: int, count: int, receipts: Sequence[mx.array], /) -> list[mx.array]: ...
    def write(self, first: int, pieces: Sequence[mx.array], receipts: Sequence[mx.array], /) -> mx.array: ...

class AttentionShape:
    def __init__(
        self,
        heads: int,
        kv_heads: int,
        head_dim: int,
        value_dim: int,
        scale: float,
        pairs: int,
        interleaved: bool,
        gated: bool,
        window: int,
    ) -> None: ...

class Attention:
    def __init__(
        self,
        shape: AttentionShape,
        norm: _Norm,
        q_norm: _Norm,
        k_norm: _Norm,
        sinks: mx.array | None,
        qkvo: Sequence[Matrix],
        /,
    ) -> None: ...
    def __call__(
        self,
        x: mx.array,
        turns: mx.array,
        spans: _Spans,
        receipts: Sequence[mx.array],
        residual: mx.array | None,
        /,
    ) -> list[mx.array]: ...
    def write(
        self, x: mx.array, turns: mx.array, spans: _Spans, receipts: Sequence[mx.array], normed: bool, /
    ) -> mx.array: ...

class Delta:
    """native/delta.h gives the layouts. A call returns the output, the next window and the next memory."""
    def __init__(
        self,
        device: Device,
        key_heads: int,
        value_heads: int,
        key_dim: int,
        value_dim: int,
        filter: mx.array,
        a_log: mx.array,
        dt_bias: mx.array,
        norm: _Norm,
        /,
    ) -> None: ...
    def __call__(self, x: mx.array, window: mx.array, memory: mx.array, /) -> list[mx.array]: ...
