"""The Llama-like decoder layer that DFlash, DSpark and EAGLE-3 are made of: its sizes, tensors and RoPE."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx_vlm.models.qwen3.language import MLP
from mlx_vlm.models.rope_utils import initialize_rope

from paceline.engines.backends.protocol import AttentionParts, Heads, Module, Rope
from paceline.engines.backends.rope import read_rope
from paceline.engines.models.base import LoadError


def group(**members: object) -> Module:
    module = nn.Module()
    for name, member in members.items():
        setattr(module, name, member)
    return module


def linear(inputs: int, outputs: int) -> Module:
    return nn.Linear(inputs, outputs, bias=False)


def flattened(config: dict[str, Any], *sections: str) -> dict[str, Any]:
    """With the keys of these sections over those at the top, and without any that are null."""
    parts = (config, *(config.get(name) or {} for name in sections))
    return {key: value for part in parts for key, value in part.items() if value is not None}


def rope_settings(given: dict[str, Any]) -> dict[str, Any]:
    return given.get("rope_parameters") or given.get("rope_scaling") or {}


def require(given: dict[str, Any], **usual: object) -> None:
    """Refuses any other value of these keys."""
    for key, wanted in usual.items():
        if (value := rope_settings(given).get(key, given.get(key, wanted))) != wanted:
            raise LoadError(f"it sets {key} to {value}, and only {wanted} is supported")


def layer_outputs(inputs: Collection[int]) -> tuple[int, ...]:
    """speculators and llama.cpp name a hidden state by the layer it enters; a tap, by the one it leaves."""
    return tuple(layer - 1 for layer in inputs)


def check_taps(taps: Collection[int], layer_count: int) -> None:
    if not all(0 <= tap < layer_count for tap in taps):
        raise LoadError(
            f"it reads layers {list(taps)}, but the model has {layer_count}, so it was made for another model"
        )


@dataclass(frozen=True, kw_only=True)
class Shape:
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    vocab_size: int | None
    windows: tuple[int | None, ...]  # one for each layer
    rope_theta: float
    rope_scaling: dict[str, Any] | None
    max_positions: int | None
    turned: int  # of a head's dimensions
    interleaved: bool

    def rope(self) -> Rope:
        scaling = dict(self.rope_scaling or {})
        kinds, divisors = {scaling.get("type"), scaling.get("rope_type")}, scaling.get("divisors")
        if kinds & {"dynamic", "longrope"}:  # it changes with the length
            raise LoadError(f"its RoPE scaling is not supported: {self.rope_scaling}")
        plain = divisors or "mrope" in kinds  # a drafter reads every position as one of text
        made = initialize_rope(
            self.turned,
            self.rope_theta,
            self.interleaved,
            None if plain else self.rope_scaling,
            self.max_positions,
        )
        rope = read_rope(made, self.head_dim)
        return Rope(rope.inv_freq / mx.array(divisors), rope.interleaved) if divisors else rope

    def layer(self, *, inputs: int | None = None, head_norms: bool = True, bias: bool = False) -> Module:
        """Its tensors under the Hub's names. `inputs` is the width that attention reads."""
        hidden, queries, keys = self.hidden_size, self.heads * self.head_dim, self.kv_heads * self.head_dim
        outputs = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        return group(
            input_layernorm=nn.RMSNorm(hidden, self.eps),
            self_attn=group(
                **{name: nn.Linear(inputs or hidden, size, bias) for name, size in outputs.items()},
                o_proj=nn.Linear(queries, hidden, bias),
                **{name: nn.RMSNorm(self.head_dim, self.eps) for name in ("q_norm", "k_norm") * head_norms},
            ),
            post_attention_layernorm=nn.RMSNorm(hidden, self.eps),
            mlp=MLP(hidden, self.intermediate_size),
        )

    def attention(
        self, layer: Module, norm: Module | None, rope: Rope, window: int | None, *, causal: bool = True
    ) -> AttentionParts:
        heads = Heads(self.heads, self.kv_heads, self.head_dim, self.head_dim, self.head_dim**-0.5, window)
        parts = {"q_norm": None, "k_norm": None} | layer.self_attn.children()
        return AttentionParts(norm=norm, **parts, heads=heads, rope=rope, causal=causal)


def shape_fields(given: dict[str, Any]) -> dict[str, Any]:
    """Those of `Shape`, from a flat config. Raises KeyError for one that it lacks."""
    layers, heads, rope = given["num_hidden_layers"], given["num_attention_heads"], rope_settings(given)
    kinds = given.get("layer_types") or ["full_attention"] * layers
    if len(kinds) != layers or not set(kinds) <= {"full_attention", "sliding_attention"}:
        raise LoadError(f"its layer_types must name full or sliding attention for {layers} layers: {kinds}")
    require(given, hidden_act="silu")
    head_dim = given.get("head_dim") or given["hidden_size"] // heads
    return {
        "hidden_size": given["hidden_size"],
        "intermediate_size": given["intermediate_size"],
        "heads": heads,
        "kv_heads": given["num_key_value_heads"],
        "head_dim": head_dim,
        "eps": given["rms_norm_eps"],
        "vocab_size": given.get("vocab_size"),
        "windows": tuple(given["sliding_window"] if kind == "sliding_attention" else None for kind in kinds),
        "rope_theta": given.get("rope_theta") or rope["rope_theta"],
        "rope_scaling": rope or None,
        "max_positions": given.get("max_position_embeddings"),
        "turned": int(head_dim * rope.get("partial_rotary_factor", given.get("partial_rotary_factor", 1))),
        "interleaved": not given.get("rope_is_neox_style", True),
    }
