"""For each family, the library's name of each GGUF tensor, and what undoes the converter's work on it.

Several names that lead to the same one are llama.cpp's and Ollama's spellings.
"""

import numpy as np

from paceline.config.gguf.keys import Keys
from paceline.config.gguf.parts import Array, Order, Rule, Table


def minus_one(values: Array) -> Array:
    return values - 1


def _kernel(values: Array) -> Array:
    """A convolution with one channel to a group, as MLX has it: [channels, taps, 1]."""
    return values.reshape(len(values), -1, 1)


def _share(index: int, count: int = 2) -> Order:
    return lambda _, rows: rows.reshape(count, -1)[index]


def _head_width(keys: Keys) -> int:
    return keys.count(
        "attention.key_length", keys.count("embedding_length") // keys.count("attention.head_count")
    )


def _in_halves(keys: Keys, rows: Array) -> Array:
    """The rows that RoPE turns together are neighbours in the file, and half a head apart in the library."""
    return rows.reshape(-1, _head_width(keys) // 2, 2).swapaxes(1, 2)


def _fused_attention(then: Order = lambda _, rows: rows) -> tuple[Rule, ...]:
    """`then` applies to queries and keys."""

    def split(keys: Keys, rows: Array) -> list[Array]:
        queries = keys.count("attention.head_count") * _head_width(keys)
        return [rows[:queries], *rows[queries:].reshape(2, -1)]

    return (
        Rule("self_attn.q_proj", lambda keys, rows: then(keys, split(keys, rows)[0])),
        Rule("self_attn.k_proj", lambda keys, rows: then(keys, split(keys, rows)[1])),
        Rule("self_attn.v_proj", lambda keys, rows: split(keys, rows)[2]),
    )


def _by_key_head(keys: Keys, rows: Array) -> Array:
    """With K key heads and r value heads to each, the library's head k·r + j is the file's j·K + k."""
    key_heads, value_heads = keys.count("ssm.group_count"), keys.count("ssm.time_step_rank")
    if keys.get("ssm.v_head_reordered") is False:
        return rows
    return rows.reshape(value_heads // key_heads, key_heads, rows.size // value_heads).swapaxes(0, 1)


def _values_by_key_head(keys: Keys, rows: Array) -> Array:
    """Queries and keys come first, and stay."""
    start = 2 * keys.count("ssm.group_count") * keys.count("ssm.state_size")
    return np.concatenate([rows[:start], _by_key_head(keys, rows[start:]).ravel()])


def _experts(to: str) -> Table:
    return {
        **{f"ffn_{name}_exps": f"{to}.{name}_proj" for name in ("gate", "up", "down")},
        "ffn_gate_up_exps": (Rule(f"{to}.gate_proj", _share(0)), Rule(f"{to}.up_proj", _share(1))),
    }


ENDS: Table = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
QWEN: Table = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    "attn_qkv": _fused_attention(),
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
LLAMA: Table = {
    **QWEN,
    **{f"attn_{name}": Rule(f"self_attn.{name}_proj", _in_halves) for name in "qk"},
    "attn_qkv": _fused_attention(_in_halves),
    "ffn_gate_inp": "block_sparse_moe.gate",
    **_experts("block_sparse_moe.switch_mlp"),
}
QWEN_MOE: Table = {**QWEN, "ffn_gate_inp": "mlp.gate", **_experts("mlp.switch_mlp")}
QWEN35: Table = {
    **QWEN_MOE,
    "post_attention_norm": "post_attention_layernorm",
    **{f"ffn_{name}_shexp": f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")},
    "ffn_gate_inp_shexp": Rule("mlp.shared_expert_gate", change=lambda values: values.reshape(1, -1)),
    "attn_qkv": Rule("linear_attn.in_proj_qkv", _values_by_key_head),
    "attn_gate": Rule("linear_attn.in_proj_z", _by_key_head),
    "attn_qkv_gate": (
        Rule(
            "linear_attn.in_proj_qkv",
            lambda k, rows: _values_by_key_head(k, rows[: -k.count("ssm.inner_size")]),
        ),
        Rule("linear_attn.in_proj_z", lambda k, rows: _by_key_head(k, rows[-k.count("ssm.inner_size") :])),
    ),
    "ssm_alpha": Rule("linear_attn.in_proj_a", _by_key_head),
    "ssm_beta": Rule("linear_attn.in_proj_b", _by_key_head),
    "ssm_beta_alpha": (
        Rule("linear_attn.in_proj_b", lambda keys, rows: _by_key_head(keys, _share(0)(keys, rows))),
        Rule("linear_attn.in_proj_a", lambda keys, rows: _by_key_head(keys, _share(1)(keys, rows))),
    ),
    **dict.fromkeys(("ssm_dt.bias", "ssm_dt"), Rule("linear_attn.dt_bias", _by_key_head)),
    "ssm_a": Rule("linear_attn.A_log", _by_key_head, change=lambda values: np.log(-values)),
    "ssm_conv1d": Rule("linear_attn.conv1d", _values_by_key_head, change=_kernel),
    "ssm_norm": "linear_attn.norm",
    "ssm_out": Rule("linear_attn.out_proj", columns=_by_key_head),
}
MTP: Table = {
    "nextn.eh_proj": "fc",
    "nextn.enorm": "pre_fc_norm_embedding",
    "nextn.hnorm": "pre_fc_norm_hidden",
    "nextn.shared_head_norm": "norm",
}

_SANDWICH = {
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
}
GEMMA3_ENDS: Table = {**ENDS, "output_norm": Rule("model.norm", change=minus_one)}
GEMMA3: Table = {**QWEN, **{name: Rule(to, change=minus_one) for name, to in _SANDWICH.items()}}
GEMMA4_ENDS: Table = {
    **ENDS,
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
GEMMA4: Table = {
    **QWEN,
    **_SANDWICH,
    **_experts("experts.switch_glu"),
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    **dict.fromkeys(("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale"), "router.per_expert_scale"),
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    **{f"post_ffw_norm_{number}": f"post_feedforward_layernorm_{number}" for number in (1, 2)},
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
}
ASSISTANT_ENDS: Table = {
    **ENDS,
    **{f"nextn.{side}_projection": f"{side}_projection" for side in ("pre", "post")},
}
GPT_OSS: Table = {
    **QWEN,
    **{f"ffn_{name}_exps": f"mlp.experts.{name}_proj" for name in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.router",
    "post_attention_norm": "post_attention_layernorm",
    "attn_out": "self_attn.o_proj",
    **dict.fromkeys(("attn_sinks.weight", "attn_sinks"), "self_attn.sinks"),
}
PHI3: Table = {**QWEN, "attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
LFM2_ENDS: Table = {**ENDS, **dict.fromkeys(("token_embd_norm", "output_norm"), "model.embedding_norm")}
LFM2: Table = {
    **QWEN,
    "attn_norm": "operator_norm",
    "ffn_norm": "ffn_norm",
    "attn_output": "self_attn.out_proj",
    **{f"attn_{name}_norm": f"self_attn.{name}_layernorm" for name in "qk"},
    **{f"ffn_{name}": f"feed_forward.w{at}" for at, name in enumerate(("gate", "down", "up"), 1)},
    **{f"shortconv.{name}": f"conv.{name}" for name in ("in_proj", "out_proj")},
    "shortconv.conv": Rule("conv.conv", change=_kernel),
}

_DRAFTER_ENDS: Table = {"fc": "fc", "output_norm": "norm", "token_embd": "embed_tokens", "output": "lm_head"}
EAGLE3_ENDS: Table = {**_DRAFTER_ENDS, "enc.output_norm": "input_norm"}
EAGLE3: Table = {**LLAMA, "attn_norm_2": "hidden_norm"}
DFLASH_ENDS: Table = {
    **_DRAFTER_ENDS,
    "enc.output_norm": "hidden_norm",
    **{name: f"markov_head.{name}" for name in ("markov_w1", "markov_w2", "joint_proj")},
    "conf_proj": Rule("confidence_head.proj", change=lambda values: values),  # so it is never left quantised
    "selector_hidden": "candidate_selector.hidden_projection",
    **{
        f"selector_{name}{ending}": f"candidate_selector.{name}_codebook"
        for name in ("predecessor", "successor")
        for ending in ("", ".weight")
    },
}
DFLASH: Table = {
    **QWEN,
    **{
        f"{name}_conv_{part}": f"{block}_conv.{to}"
        for name, block in (("attn", "attention"), ("ffn", "mlp"))
        for part, to in (
            ("base", "base_kernel"),
            ("base.weight", "base_kernel"),
            ("proj", "kernel_projection"),
        )
    },
}
