"""Makes a library's forward one that MLX can differentiate, and on a CPU at a bearable speed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import mlx.core as mx

from paceline.engines.backends.hooks import replaced, uncompiled
from paceline.engines.backends.protocol import Backend
from paceline.engines.offline.quantizing.walk import on_kernels
from paceline.engines.offline.training.ops import Ops, choose_ops

_attention, _matmul = mx.fast.scaled_dot_product_attention, mx.array.__matmul__


def _attend(
    ops: Ops, q: mx.array, k: mx.array, v: mx.array, *, scale: float, mask: Any = None, **rest: Any
) -> mx.array:
    size, length = q.shape[2], k.shape[2]
    seen = mx.arange(length - size, length)[:, None] >= mx.arange(length) if isinstance(mask, str) else mask
    simple = isinstance(seen, mx.array) and seen.dtype == mx.bool_ and seen.size == size * length
    if not simple or len(q) > 1 or q.shape[3] != v.shape[3] or any(x is not None for x in rest.values()):
        return _attention(q, k, v, scale=scale, mask=mask, **rest)
    return ops.attend(q[0], k[0], v[0], seen.reshape(size, length), scale)[None]


def _product(ops: Ops, a: mx.array, b: Any) -> Any:
    both = isinstance(b, mx.array) and min(a.ndim, b.ndim) >= 2 and a.size and b.size
    return ops.matmul(a, b) if both else _matmul(a, b)


def _constant(function: Callable[..., mx.array], *given: Any, **named: Any) -> mx.array:
    return mx.stop_gradient(function(*given, **named))


@contextmanager
def differentiable(backend: Backend) -> Iterator[None]:
    changes: list[tuple[object, str, object]] = [
        (mx, name, partial(_constant, getattr(mx, name))) for name in ("argpartition", "argsort", "argmax")
    ]
    if on_kernels(backend):
        ops = choose_ops(backend, None)
        changes.append((mx.fast, "scaled_dot_product_attention", partial(_attend, ops)))
        changes.append((mx.array, "__matmul__", lambda a, b: _product(ops, a, b)))
    with uncompiled(), replaced(changes):
        yield
