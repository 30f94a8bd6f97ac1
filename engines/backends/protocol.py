"""What a device must provide to run a model.

A pass is packed. The new tokens of every sequence are the rows of one array, so the weights are read once
for all of them, and each sequence keeps a cache of its own length, so nothing is padded. Every call is lazy.

A target runs its library's own forward, and needs `adopt`, `attend` and `rotate`. Drafters have no forward
in any library, and are put together from blocks on [T, H] rows.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

import mlx.core as mx

from paceline.config.packing import KvBits
from paceline.engines.messages import Sampling

if TYPE_CHECKING:
    from paceline.engines.backends.stock.gpu import Gpu

Module = Any  # an mlx.nn.Module of a class that the libraries own
RowMap = Callable[[mx.array], mx.array]
Running = Callable[[], AbstractContextManager[object]]
Mutual = Literal["all", "sliding"] | None  # the layers in which a row also sees the later rows of its span


class Span(NamedTuple):
    """One sequence's rows in a pass."""

    start: int
    size: int
    position: int  # the first row's RoPE position; the others count up from it
    grid: mx.array | None = None  # [3, size] int32 M-RoPE positions near an image; replaces `position`
    mutual: Mutual = None

    def is_causal(self, window: int | None) -> bool:
        return self.mutual is None or (self.mutual == "sliding" and window is None)


@dataclass
class Rows:
    """The layout of one pass. The spans are in order and cover every row."""

    spans: Sequence[Span]
    axes: mx.array | None = None  # [pairs] int32: the row of a grid that each rotary pair reads
    memo: dict[object, Any] = field(default_factory=dict)  # for what a backend computes once a pass
    # Shared by passes whose entries will be dropped: a backend may keep them here, and not in the caches.
    aside: dict[object, Any] | None = None

    @property
    def has_grid(self) -> bool:
        return any(span.grid is not None for span in self.spans)

    @cached_property
    def positions(self) -> mx.array:
        """[T] int32."""
        return mx.array([span.position + i for span in self.spans for i in range(span.size)], mx.int32)

    @cached_property
    def grid(self) -> mx.array:
        """[3, T] int32. A text token has the same position in all three."""
        plain = mx.broadcast_to(self.positions, (3, self.positions.size))
        if not self.has_grid:
            return plain
        parts = [plain[:, s.start : s.start + s.size] if s.grid is None else s.grid for s in self.spans]
        return mx.concatenate(parts, axis=1)


@dataclass(frozen=True, eq=False)
class Rope:
    """Pair i of a head turns by position * inv_freq[i]. The layers of a model share one instance."""

    inv_freq: mx.array  # [pairs] float32; a head's dimensions past 2 * pairs do not turn
    interleaved: bool = False  # pair i is (2i, 2i + 1), not (i, i + pairs)
    scale: float = 1.0  # multiplies the dimensions that turn (YaRN)


class Heads(NamedTuple):
    """One layer's attention, without its projections."""

    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    scale: float
    window: int | None = None  # a row at cache index i sees index j only if i - j < window
    sinks: mx.array | None = None  # [heads]: a score that takes its share of the softmax, and has no value


@dataclass(frozen=True, kw_only=True)
class AttentionParts:
    norm: Module | None  # an RMSNorm on the input
    q_proj: Module  # the projections are Linear or QuantizedLinear, with or without a bias
    k_proj: Module
    v_proj: Module
    o_proj: Module
    q_norm: Module | None  # RMSNorms on each head, before RoPE
    k_norm: Module | None
    heads: Heads
    rope: Rope
    gated: bool = False  # q_proj gives [heads, (query, gate)]; sigmoid(gate) multiplies what attention gives
    causal: bool = True  # if not, a row also sees the later rows of its span
    kv_bits: KvBits = None


class KeyValues(Protocol):
    """One sequence's keys and values in one layer. It grows as needed."""

    length: int  # lower it to roll back

    def read(self, start: int, end: int) -> list[mx.array]:
        """A copy of those tokens' entries, as arrays whose first axis is the token."""

    def extend(self, pieces: Sequence[Sequence[mx.array]]) -> None:
        """Append results of `read` in order. They may have been cut along their first axis."""

    def arrays(self) -> list[mx.array]:
        """What to evaluate to end the lazy graph."""


class Attention(Protocol):
    token_bytes: int  # of cache

    def new_cache(self) -> KeyValues: ...

    def __call__(
        self, x: mx.array, rows: Rows, caches: Sequence[KeyValues], residual: mx.array | None
    ) -> mx.array:
        """Append each span to its cache; return residual + o_proj(attention over the cache)."""

    def write(self, x: mx.array, rows: Rows, caches: Sequence[KeyValues], *, normed: bool) -> None:
        """Only append keys and values. With `normed`, x skips the input norm."""


class FeedForward(Protocol):
    def __call__(self, x: mx.array, residual: mx.array | None) -> mx.array:
        """residual + mlp(norm(x))."""


class Layer(Protocol):
    """A target's layer, as a backend that would fuse it sees it."""

    module: Module
    parts: list[Module]  # its children, in the order of their calls
    width: int  # of a row
    kv_bits: KvBits

    @property
    def heads(self) -> Heads | None:
        """If all that it keeps is one cache, which `Backend.attend` reads."""

    def caches(self) -> tuple[Rows, list[KeyValues]]:
        """Of the pass under way, for a layer with `heads`."""

    def recur(self, step: Callable[[mx.array, Any], mx.array], x: mx.array) -> mx.array:
        """For a layer with one opaque cache: `step` on each sequence's rows of x, with that cache."""

    def trial(self, function: RowMap | None, x: mx.array) -> mx.array:
        """The function's result, or the module's own, on TRIAL_SPANS of new sequences. x is [T, 1, width]."""


# Some families scale their queries only far into a sequence.
TRIAL_SPANS = (Span(0, 3, 0), Span(3, 3, 140_000))


class Backend(Protocol):
    name: str
    fallbacks: list[str]  # each kind of thing that it has handed to stock MLX
    gpu: "Gpu | None"

    def adopt(self, module: Module) -> Running:
        """Load the weights of a module that runs its library's own forward, and speed it up in place.

        Call the module inside a context made by the result.
        """

    def new_cache(self, heads: Heads, bits: KvBits) -> KeyValues: ...

    def attend(
        self,
        heads: Heads,
        queries: mx.array,
        entries: Sequence[mx.array],
        rows: Rows,
        caches: Sequence[KeyValues],
    ) -> mx.array:
        """Append `entries` to the caches by span, and attend. All arrays are [T, heads, 1, width].

        `entries` is the keys and the values, or empty where the caches already hold these rows.
        """

    def rotate(self, x: mx.array, rope: Rope, rows: Rows) -> mx.array:
        """RoPE on [T, heads, 1, width], at the positions of `rows.grid`."""

    def fuse(self, layer: Layer) -> RowMap | None:
        """A faster way to the result of an adopted layer, if there is one. It may also change its parts."""

    def linear(self, module: Module) -> RowMap: ...

    def norm(self, module: Module) -> RowMap: ...

    def attention(self, parts: AttentionParts) -> Attention: ...

    def feed_forward(self, norm: Module | None, mlp: Module) -> FeedForward:
        """`mlp` is a SwiGLU (gate_proj, up_proj, down_proj) or a sparse block (gate, switch_mlp, ...)."""

    def quantize(self, weight: mx.array, group_size: int, bits: int) -> Sequence[mx.array]:
        """As `mx.quantize`, but each group takes the best of several scales and biases."""

    def compensate(
        self, weights: mx.array, feedback: mx.array, importance: mx.array, cuts: mx.array, bits: int
    ) -> Sequence[mx.array]:
        """Rounds one group of weights, [matrices, group, rows], in turn, making up for the errors so far.

        Weight j is first moved by feedback[matrix, j, i] times the error of each weight i before it. Its
        loss is importance[matrix, j] times its squared distance to the grid. Each of `cuts`, [tries, 2], is
        a grid that leaves out so many steps below and above the group's range, with a scale and a bias that
        the cuts' type can hold. The tries are a multiple of 4, and each row takes that of the least loss.

        Gives the codes, and [matrices, rows] scales, biases and losses, all in float32.
        """

    def sample(self, logits: mx.array, sampling: Sampling, keys: Sequence[int]) -> mx.array:
        """One int32 token for each row of float32 logits, by temperature, top_k, top_p and min_p.

        It is the argmax of logit / temperature plus `noise.gumbel(key, token)` over the tokens that
        the filters keep. A tie goes to the lowest token, and a tie at a filter's edge is kept.
        """

    def top(self, logits: mx.array, k: int) -> tuple[mx.array, mx.array]:
        """Each row's k best int32 tokens and their logits, best first."""

    def logsumexp(self, logits: mx.array) -> mx.array:
        """[R, V] to [R]."""

    def settle(self, *blocks: object) -> int:
        """Finish loading these results of the methods above; return the bytes of their weights."""
