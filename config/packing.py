"""The widths at which weights, keys and values are held."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

# The GGUF block types that the CPU kernels multiply as they are, and the bits that they hold for a weight.
KERNEL_BITS = {
    "Q4_0": 4.5,
    "Q4_1": 5.0,
    "Q5_0": 5.5,
    "Q5_1": 6.0,
    "Q8_0": 8.5,
    "Q2_K": 2.625,
    "Q3_K": 3.4375,
    "Q4_K": 4.5,
    "Q5_K": 5.5,
    "Q6_K": 6.5625,
    "IQ4_NL": 4.5,
    "IQ4_XS": 4.3125,
    "MXFP4": 4.25,
}

_ATTENTION = {"v_proj": 6, "wv": 6, "c_v": 6, "k_proj": 5, "wk": 5, "c_k": 5}
_HEAD_BITS = 6
_DOWN = re.compile(r"\.(\d+)\..*(down_proj|w2|fc2|4h_to_h|mlp\.c_proj)$")
# The first and last MLPs make and cancel the few activations that are thousands of times the rest.
_END_LAYERS, _END_BITS = 2, 5
_TABLE = re.compile(r"embed(?!_out)|wte")


def fragile(shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """The fewest bits for those of a model's matrices in which an error costs several times the usual."""
    outside = {name: shape for name, shape in shapes.items() if not re.search(r"\.\d+\.", name)}
    by_token = {name: shape for name, shape in outside.items() if len(shape) == 2 and shape[0] > 2 * shape[1]}
    heads = [name for name in by_token if not _TABLE.search(name)]
    tied = sorted(by_token, key=lambda name: (-by_token[name][0], by_token[name][1]))[:1]
    attention = {name: bits for name in shapes if (bits := _ATTENTION.get(name.rpartition(".")[2]))}
    downs = {name: int(match[1]) for name in shapes if (match := _DOWN.search(name))}
    layers = sorted({*downs.values()})
    ends = {*layers[:_END_LAYERS], *layers[-_END_LAYERS:]} if len(layers) > 2 * _END_LAYERS else set()
    mlps = {name: _END_BITS for name, layer in downs.items() if layer in ends}
    return attention | mlps | dict.fromkeys(heads or tied, _HEAD_BITS)


PLAIN = 16  # the width of keys or values that are not quantised
KvBits = int | tuple[int, int] | None  # for both, or for keys and then values; None quantises neither


class KvWidths(NamedTuple):
    keys: int
    values: int


def kv_widths(bits: KvBits) -> KvWidths:
    return KvWidths(*bits) if isinstance(bits, tuple) else KvWidths(bits or PLAIN, bits or PLAIN)


def kv_settings(bits: KvBits) -> str:
    """As a user would set them, for messages."""
    keys, values = kv_widths(bits)
    return f"kv_bits={bits}" if bits in (4, 8) else f"key_bits={keys} with value_bits={values}"
