"""Gumbel-max sampling on stock operations. See `Backend.sample` for the rule."""

import math
from collections.abc import Sequence

import mlx.core as mx

from paceline.engines.messages import Sampling
from paceline.engines.noise import gumbel


def top(logits: mx.array, k: int) -> tuple[mx.array, mx.array]:
    k = min(k, logits.shape[-1])
    tokens = mx.sort(mx.argpartition(-logits, k - 1, axis=-1)[:, :k], axis=-1)
    values = mx.take_along_axis(logits, tokens, axis=-1)
    order = mx.argsort(-values, axis=-1)
    return mx.take_along_axis(tokens, order, axis=-1).astype(mx.int32), mx.take_along_axis(
        values, order, axis=-1
    )


def sample(logits: mx.array, sampling: Sampling, keys: Sequence[int]) -> mx.array:
    if sampling.temperature == 0:
        return mx.argmax(logits, axis=-1).astype(mx.int32)
    vocabulary = logits.shape[-1]
    # With the best at zero, a tiny temperature cannot overflow.
    scores = (logits - logits.max(axis=-1, keepdims=True)) / max(sampling.temperature, 1e-30)
    floor = mx.array(math.log(sampling.min_p) if sampling.min_p > 0 else -math.inf)
    candidates = scores
    if 0 < sampling.top_k < vocabulary:
        candidates = mx.topk(scores, sampling.top_k, axis=-1)
        floor = mx.maximum(floor, candidates.min(axis=-1, keepdims=True))
    if sampling.top_p < 1:
        ordered = -mx.sort(-candidates, axis=-1)
        ahead = mx.cumsum(mx.softmax(ordered, axis=-1), axis=-1, inclusive=False)
        floor = mx.maximum(floor, mx.where(ahead < sampling.top_p, ordered, 0.0).min(axis=-1, keepdims=True))
    noise = gumbel(keys, mx.arange(vocabulary)[None])
    return mx.argmax(mx.where(scores >= floor, scores + noise, -math.inf), axis=-1).astype(mx.int32)
