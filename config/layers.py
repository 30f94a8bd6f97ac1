"""What each layer of a checkpoint keeps for a sequence, judged by its tensors' shapes and its config."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from paceline.config.checkpoint import Checkpoint, Tensor

_IN_LAYER = re.compile(r"(?:^|\.)(?:layers|h|blocks)\.(\d+)\.(.+)")
_ELSEWHERE = re.compile(r"vision|visual|audio|(^|\.)mtp\.")
_PART = re.compile(r"(?:(.*?)\.)?(\w+(?:\.scales|\.biases|\.bias)?)(?:\.weight)?")  # its module, and itself
_ATTENDS = re.compile(r"attn|attention|qkv")
_KEYS, _VALUES = ("k_proj", "wk", "c_k"), ("v_proj", "wv", "c_v")
_FUSED = ("qkv_proj", "c_attn", "query_key_value", "W_pack", "Wqkv")
_OUT = ("out_proj", "o_proj", "c_proj", "dense")
# mlx-lm expands these families' latent rows before it caches them. Nothing in a checkpoint tells that.
_EXPANDED = ("deepseek_v2", "minicpm3", "youtu_llm")
_STRIP = 32
_PATTERN_KEYS = ("sliding_window_pattern", "_sliding_window_pattern")
_STATE_KEYS = ("linear_key_head_dim", "mamba_d_state", "ssm_state_size", "state_size", "d_state")

Parts = dict[str, Tensor]  # of one module, by name without ".weight"


@dataclass(frozen=True)
class Layer:
    """In values."""

    key_values: int = 0  # for each token
    window: int | None = None  # tokens, if it slides
    recurrent: int = 0  # for a whole sequence, a convolution's last inputs included
    heads: int = 0  # that hold the keys and values


class _Held(NamedTuple):
    key_values: int
    heads: int


def read_layers(model: Checkpoint) -> list[Layer]:
    modules: defaultdict[int, defaultdict[str, Parts]] = defaultdict(lambda: defaultdict(dict))
    for tensor in model.tensors:
        found = None if _ELSEWHERE.search(tensor.name) else _IN_LAYER.search(tensor.name)
        if found and tensor.shape and (part := _PART.fullmatch(found[2])):
            modules[int(found[1])][part[1] or ""][part[2]] = tensor
    stored = len(modules) - model.number("num_nextn_predict_layers")  # MTP layers may follow the model's own
    count = max(stored, model.number("num_hidden_layers", "n_layer", "num_layers", "n_layers"))
    own = count - model.number("num_kv_shared_layers")  # the rest read earlier layers' keys
    return [_layer(model, index, list(modules[index].values())) for index in range(own)]


def layer_fractions(model: Checkpoint) -> list[float]:
    """Each layer's share of all that is stored."""
    sizes, total = defaultdict[int, int](int), max(model.size, 1)
    for tensor in model.tensors:
        if found := None if _ELSEWHERE.search(tensor.name) else _IN_LAYER.search(tensor.name):
            sizes[int(found[1])] += tensor.size
    return [size / total for size in sizes.values()]


def _layer(model: Checkpoint, index: int, modules: list[Parts]) -> Layer:
    held = [_key_values(model, parts) for parts in modules if "A_log" not in parts]
    key_values, heads = sum(one.key_values for one in held), sum(one.heads for one in held)
    recurrent = sum(_recurrent(model, parts) for parts in modules)
    matrices = [tensor.name for parts in modules for tensor in parts.values() if len(tensor.shape) > 1]
    decays = any("A_log" in parts for parts in modules)
    if not key_values and not decays and (not matrices or any(map(_ATTENDS.search, matrices))):
        key_values, heads = _stated_key_values(model)  # its tensors have names that are unknown here
    return Layer(key_values, _window(model, index) if key_values else None, recurrent, heads)


def _key_values(model: Checkpoint, parts: Parts) -> _Held:
    heads = model.number("num_attention_heads", "n_head", "n_heads", "num_heads")
    if latent := _outputs(parts, ("kv_a_proj_with_mqa",)):
        if model.text_config.get("model_type") not in _EXPANDED:
            return _held(latent, 1)
        return _held(heads * (model.number("qk_nope_head_dim") + model.number("qk_rope_head_dim")), heads)
    fused = next((max(parts[name].shape) for name in _FUSED if name in parts), 0)  # GPT-2's is transposed
    widest = max(_outputs(parts, _KEYS), _outputs(parts, _VALUES), (fused - _inputs(model, parts, _OUT)) // 2)
    return _held(widest, model.number("num_key_value_heads") or heads)


def _held(width: int, heads: int) -> _Held:
    """As the CPU kernels hold them, which is the most: keys and values alike, each head in whole strips."""
    return _Held(2 * _in_strips(width, heads), max(heads, 1) if width else 0)


def _in_strips(width: int, heads: int) -> int:
    heads = heads if heads and width % heads == 0 else 1
    return heads * math.ceil(width / heads / _STRIP) * _STRIP


def _outputs(parts: Parts, names: tuple[str, ...]) -> int:
    """Quantising packs a matrix's inputs, and leaves its outputs as they are."""
    return next((parts[name].shape[0] for name in names if name in parts), 0)


def _stated_key_values(model: Checkpoint) -> _Held:
    heads = model.number("num_attention_heads", "n_head", "n_heads") or 1
    width = model.number("head_dim") or model.hidden_size // heads
    heads = model.number("num_key_value_heads") or heads
    return _held(heads * width, heads)


def _recurrent(model: Checkpoint, parts: Parts) -> int:
    kernels = [tensor for name, tensor in parts.items() if "conv" in name and len(tensor.shape) == 3]
    inputs = sum(kernel.values - kernel.shape[0] for kernel in kernels)  # all its taps but the newest
    if (decay := parts.get("A_log")) is None:
        return inputs
    if len(decay.shape) == 2:  # one decay for each value of the state, as in the first Mamba
        return inputs + decay.values
    # Each value that the mixer puts out has a vector of state.
    width = _inputs(model, parts, _OUT) or 2 * model.hidden_size
    heads = max(1, decay.values)
    return inputs + _in_strips(width, heads) * (model.number(*_STATE_KEYS) or width // heads)


def _inputs(model: Checkpoint, parts: Parts, names: tuple[str, ...]) -> int:
    if (name := next((name for name in names if name in parts), None)) is None:
        return 0
    if (scales := parts.get(f"{name}.scales")) is None:
        return parts[name].shape[-1]
    return scales.shape[-1] * group_size(model, scales)


def group_size(model: Checkpoint, scales: Tensor) -> int:
    """How many quantised values share each of these scales."""
    stated = model.config.get("quantization")
    stated = stated if isinstance(stated, dict) else {}
    own = stated.get(scales.name.removesuffix(".scales"))
    group = (own if isinstance(own, dict) else stated).get("group_size")
    return group if isinstance(group, int) and group > 0 else 64


def _window(model: Checkpoint, index: int) -> int | None:
    config, window = model.text_config, model.number("sliding_window")
    if not window or config.get("use_sliding_window") is False:
        return None
    if isinstance(kinds := config.get("layer_types"), list):
        return window if kinds[index : index + 1] == ["sliding_attention"] else None
    if "max_window_layers" in config:  # it names the first layer that slides
        return (
            window
            if config.get("use_sliding_window") and index >= model.number("max_window_layers")
            else None
        )
    # Families that leave their pattern unsaid attend to everything in at most every other layer.
    return window if (index + 1) % (model.number(*_PATTERN_KEYS) or 2) else None
