"""Choosing a group's scale, bias and codes in stock operations. native/isa/rounding.h does the same."""

import functools

import mlx.core as mx

_AT_ONCE = 1 << 22  # weights
# The steps that a try leaves out below and above a group's range.
_CUTS = ((0, 0), (0.4, 0), (0, 0.4), (0.4, 0.4), (-0.3, 0.1), (0.1, -0.3), (0.8, 0.2), (0.2, 0.8))


def pack(codes: mx.array, bits: int) -> mx.array:
    """Whole numbers to MLX's words, lowest bit first. Eight codes take `bits` bytes."""
    runs = codes.astype(mx.uint64).reshape(-1, 8)
    joined = functools.reduce(mx.bitwise_or, (runs[:, i : i + 1] << (bits * i) for i in range(8)))
    return joined.view(mx.uint8)[:, :bits].reshape(*codes.shape[:-1], -1).view(mx.uint32)


def _codes(x: mx.array, scale: mx.array, bias: mx.array, top: int) -> mx.array:
    return mx.round(mx.clip((x - bias) * mx.where(scale > 1e-30, 1 / scale, 0), 0, top))


def _held(x: mx.array, dtype: mx.Dtype) -> mx.array:
    return x.astype(dtype).astype(mx.float32)


def _search(x: mx.array, top: int, dtype: mx.Dtype) -> tuple[mx.array, mx.array]:
    """For [groups, size]. Each try's codes get the line that fits them best, and the closest fit wins."""
    low, high = x.min(axis=1, keepdims=True), x.max(axis=1, keepdims=True)
    if top == 255:  # a step is as small as the rounding of a 16-bit scale
        return _held(mx.maximum(high - _held(low, dtype), 0) / top, dtype), _held(low, dtype)
    squares = mx.square(x / mx.maximum(mx.maximum(high, -low), 1e-30))
    shares = squares + squares.mean(axis=1, keepdims=True) + 1e-6  # a large weight counts for more
    shares /= shares.sum(axis=1, keepdims=True)

    def average(values: mx.array) -> mx.array:
        return (shares * values).sum(axis=1, keepdims=True)

    mean = mx.where(high > low, average(x), low)
    best = scale = middle = mx.zeros_like(mean)
    for below, above in _CUTS:
        step = (high - low) / (top + below + above)
        codes = _codes(x, step, low + step * below, top)
        centre = average(codes)
        along = average((codes - centre) * (x - mean))
        slope = along / mx.maximum(average(mx.square(codes - centre)), 1e-30)
        better = slope * along > best
        best, scale = mx.where(better, slope * along, best), mx.where(better, slope, scale)
        middle = mx.where(better, centre, middle)
    scale = _held(scale, dtype)
    return scale, _held(mean - scale * middle, dtype)


def quantize(weight: mx.array, group: int, bits: int) -> list[mx.array]:
    groups, top, parts = weight.reshape(-1, group), (1 << bits) - 1, []
    for first in range(0, len(groups), _AT_ONCE // group):
        x = groups[first : first + _AT_ONCE // group].astype(mx.float32)
        scale, bias = _search(x, top, weight.dtype)
        codes = pack(_codes(x, scale, bias, top), bits)
        parts.append((codes, scale.astype(weight.dtype), bias.astype(weight.dtype)))
    return [mx.concatenate(list(part)).reshape(*weight.shape[:-1], -1) for part in zip(*parts, strict=True)]


def compensate(
    weights: mx.array, feedback: mx.array, importance: mx.array, cuts: mx.array, bits: int
) -> list[mx.array]:
    """All tries at once, on the axes [matrices, tries, group, rows]."""
    x, top, dtype = weights[:, None], (1 << bits) - 1, cuts.dtype
    below, above = (cuts[:, side, None, None].astype(mx.float32) for side in range(2))
    low, high = x.min(axis=2, keepdims=True), x.max(axis=2, keepdims=True)
    step = (high - low) / (top + below + above)
    scale, bias = _held(step, dtype), _held(low + step * below, dtype)
    left, loss, codes = x, mx.zeros_like(scale), []  # what is now wanted of the weights still to round
    for j in range(x.shape[2]):
        wanted = left[:, :, :1]
        codes.append(_codes(wanted, scale, bias, top))
        value = codes[-1] * scale + bias
        loss += importance[:, j, None, None, None] * mx.square(wanted - value)
        left = left[:, :, 1:] + feedback[:, None, j + 1 :, j, None] * (x[:, :, j : j + 1] - value)
    best = mx.argmin(loss, axis=1, keepdims=True)
    chosen = [
        mx.take_along_axis(one, best, axis=1)[:, 0]
        for one in (mx.concatenate(codes, axis=2), scale, bias, loss)
    ]
    return [chosen[0], *(one[:, 0] for one in chosen[1:])]
