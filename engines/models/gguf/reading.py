"""One tensor of a GGUF file, as the arrays of its layer."""

import mmap
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np

from paceline.config.gguf.header import TensorInfo
from paceline.config.gguf.holding import BLOCKS, PLAIN, Dtype, Form, whole_runs
from paceline.config.gguf.parts import Array, Part
from paceline.config.gguf.types import BY_NAME
from paceline.engines.models.base import LoadError
from paceline.engines.models.gguf.blocks import dequantise, in_groups, pack

_PIECE = 2**19  # values that one thread converts at a time: few enough to stay in its cache
_MOST_THREADS = 8
_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


def _mapped(info: TensorInfo) -> Array:
    """uint8 [..., bytes of a row]. The pages leave the process with the last view of them."""
    lead = info.offset % mmap.ALLOCATIONGRANULARITY
    try:
        with info.file.open("rb") as stream:
            pages = mmap.mmap(
                stream.fileno(), lead + info.size, access=mmap.ACCESS_READ, offset=info.offset - lead
            )
    except (OSError, ValueError) as error:
        raise LoadError(
            f"{info.name} cannot be read from {info.file}, so the file is damaged or incomplete. Download "
            f"it again. For a bug report: {error}"
        ) from error
    pages.madvise(mmap.MADV_WILLNEED)
    return np.frombuffer(pages, np.uint8, offset=lead).reshape(*info.shape[:-1], -1)


def _floats(info: TensorInfo) -> Array:
    return dequantise(info.type.name, _mapped(info))


def _stored(part: Part) -> Array:
    """Its sources' bytes together, of `part.type`."""
    pieces = [
        _mapped(info) if info.type.name == part.type else _floats(info).view(np.uint8)
        for info in part.sources
    ]
    return (pieces[0] if len(pieces) == 1 else np.concatenate(pieces)).reshape(*part.stored_shape[:-1], -1)


def _rounded(values: Array, dtype: Dtype) -> Array:
    """float32 values as the bytes of `dtype`."""
    if dtype != "bfloat16":
        return np.ascontiguousarray(values, dtype).view(np.uint8)
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).view(np.uint8)  # to nearest, or even


def _as(data: Array, dtype: mx.Dtype, shape: Sequence[int]) -> mx.array:
    return mx.array(data.view(f"u{dtype.size}").reshape(shape)).view(dtype)


def _by_rows(
    convert: Callable[[slice], list[Array]], part: Part, kinds: Sequence[mx.Dtype]
) -> list[mx.array]:
    """`convert` gives some rows' bytes of each output. They go straight into MLX's memory."""
    rows, step = part.values // part.shape[-1], max(1, _PIECE // part.shape[-1])

    def piece(some: slice) -> list[Array]:
        with np.errstate(all="ignore"):
            return convert(some)

    arrays = [mx.zeros((rows, first.size), mx.uint8) for first in piece(slice(1))]
    mx.eval(arrays)
    outputs = [np.array(array, copy=False) for array in arrays]

    def work(start: int) -> None:  # NumPy works outside the interpreter's lock
        for output, made in zip(outputs, piece(some := slice(start, start + step)), strict=True):
            output[some] = made

    with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as pool:
        list(pool.map(work, range(0, rows, step)))
    return [
        array.view(kind).reshape(*part.shape[:-1], -1) for array, kind in zip(arrays, kinds, strict=False)
    ]


def _moved(data: Array, part: Part, size: int) -> Array:
    """[rows, ...] with its runs of `size` columns in the part's order."""
    if part.columns is None or (runs := whole_runs(part.columns, size)) is None:
        return data
    return data.reshape(len(data), len(runs), -1).take(runs, axis=1).reshape(len(data), -1)


def _factors(part: Part, rows: int) -> Array | None:
    """[rows, 1]."""
    if part.factor is None:
        return None
    each = _floats(part.factor)
    return each.repeat(rows // each.size)[:, None]


def _changed(part: Part, data: Array, dtype: Dtype) -> mx.array:
    values = dequantise(part.type, data)
    if part.rows is not None:
        values = values.take(part.rows, axis=part.row_axis)
    with np.errstate(all="ignore"):
        values = part.change(values) if part.change else values
    dtype = "float32" if part.name.endswith("A_log") else dtype  # as the libraries keep it
    return _as(_rounded(values.reshape(-1), dtype), getattr(mx, dtype), part.shape)


def _plain(part: Part, rows: Array, dtype: Dtype) -> mx.array:
    factors = _factors(part, len(rows))

    def convert(some: slice) -> list[Array]:
        values = dequantise(part.type, rows[some])
        return [_moved(_rounded(values if factors is None else values * factors[some], dtype), part, 1)]

    if part.type != _TYPES[dtype]:
        return _by_rows(convert, part, [getattr(mx, dtype)])[0]
    return _as(_moved(rows, part, 1), getattr(mx, dtype), part.shape)


def _quantised(part: Part, rows: Array, form: Form, dtype: Dtype) -> dict[str, mx.array]:
    factors = _factors(part, len(rows))

    def convert(some: slice) -> list[Array]:
        count = len(rows[some])
        codes, scales, biases = in_groups(part.type, form, rows[some].reshape(-1, BY_NAME[part.type].size))
        made = [pack(codes, form.bits), scales]
        if biases is not None:
            scales, biases = (
                one.reshape(count, -1) * (1 if factors is None else factors[some]) for one in (scales, biases)
            )
            made[1] = _rounded(scales, dtype)
            # The bias takes up the scale's rounding at the middle code, around which the weights lie.
            lost = scales - dequantise(_TYPES[dtype], made[1])
            made.append(_rounded(biases + lost * 2 ** (form.bits - 1), dtype))
        return [_moved(one.reshape(count, -1), part, form.group) for one in made]

    real = getattr(mx, dtype) if form.mode == "affine" else mx.uint8
    return dict(
        zip(("weight", "scales", "biases"), _by_rows(convert, part, (mx.uint32, real, real)), strict=False)
    )


def read_part(part: Part, form: Form, dtype: Dtype) -> dict[str, mx.array]:
    """By the last words of their names: a quantised weight comes with its scales and biases."""
    data, last = _stored(part), part.name.rpartition(".")[2]
    if part.change or part.row_axis == -1:
        return {last: _changed(part, data, dtype)}
    if part.rows is not None:
        data = data.take(part.rows, axis=-2)
    rows = data.reshape(-1, data.shape[-1])
    if form is PLAIN:
        return {last: _plain(part, rows, dtype)}
    if form is BLOCKS:
        return {last: _as(_moved(rows, part, BY_NAME[part.type].values), mx.uint8, data.shape)}
    return _quantised(part, rows, form, dtype)
