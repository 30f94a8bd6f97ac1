"""For each family, the config.json that a GGUF file's keys stand for. What they omit is as in llama.cpp."""

from paceline.config.gguf.keys import Json, Keys
from paceline.config.gguf.rope import factors, rope_of

_SLIDING, _FULL = "sliding_attention", "full_attention"
_UNTURNED = 1e20  # a divisor of a frequency that stands for no turning at all


def _sizes(keys: Keys, family: str, eps: float | None = None) -> Json:
    hidden, heads = keys.count("embedding_length"), keys.count("attention.head_count")
    if not (head := keys.count("attention.key_length", hidden // heads)):
        raise keys.wrong("attention.head_count", "which is more than its embedding_length")
    if keys.count("attention.value_length", head) != head:
        raise keys.wrong("attention.value_length", "which differs from its key_length")
    extra = keys.count("nextn_predict_layers", 0)  # an assistant counts all of its layers so
    if (layers := keys.layers() - extra * (keys.header.architecture != "gemma4-assistant")) < 1:
        raise keys.wrong("nextn_predict_layers", "which leaves no other layer")
    return {
        "model_type": family,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "head_dim": head,
        "rms_norm_eps": keys.real("attention.layer_norm_rms_epsilon", eps),
        "max_position_embeddings": keys.count("context_length"),
        "vocab_size": keys.tensor("token_embd.weight").shape[0],
        "tie_word_embeddings": not keys.has("output.weight"),
    }


def dense(keys: Keys, family: str, eps: float | None = None, base: float = 1e4, kind: str = "linear") -> Json:
    config = _sizes(keys, family, eps)
    keys.get("feed_forward_length")  # some files have it wrong, and some with experts have none
    up = keys.header.tensors.get("blk.0.ffn_up.weight")
    return config | {
        "intermediate_size": up.shape[0] if up else keys.count("feed_forward_length", 0),
        "num_key_value_heads": keys.count("attention.head_count_kv", config["num_attention_heads"]),
        "rope_parameters": rope_of(keys, config["head_dim"], base, kind),
    }


def _experts(keys: Keys, count: str = "num_experts", used: str = "num_experts_per_tok") -> Json:
    if keys.count("expert_used_count") > keys.count("expert_count"):
        raise keys.wrong("expert_used_count", "which is more than its expert_count")
    return {count: keys.count("expert_count"), used: keys.count("expert_used_count")}


def _expert_width(keys: Keys) -> int:
    stated = keys.count("expert_feed_forward_length", 0)
    return stated or keys.tensor("blk.0.ffn_down_exps.weight").shape[-1]


def _layer_types(keys: Keys, layers: int, period: int) -> list[str]:
    key = "attention.sliding_window_pattern"
    if isinstance(keys.get(key), list):
        return [_SLIDING if slides else _FULL for slides in keys.each(key, layers)]
    period = keys.count(key, period)
    return [_SLIDING if number % period else _FULL for number in range(1, layers + 1)]


def llama(keys: Keys, family: str = "llama") -> Json:
    if keys.count("expert_count", 0):
        return (
            dense(keys, "mixtral")
            | _experts(keys, "num_local_experts")
            | {"intermediate_size": _expert_width(keys)}
        )
    biases = {"attention_bias": keys.has("blk.0.attn_output.bias"), "mlp_bias": keys.has("blk.0.ffn_up.bias")}
    return dense(keys, family) | biases


def mistral3(keys: Keys) -> Json:
    if not (beta := keys.real("attention.temperature_scale", keys.real("rope.scaling_beta", 0))):
        return llama(keys)
    config = dense(keys, "ministral3")
    trained = keys.count("rope.scaling.original_context_length", config["max_position_embeddings"])
    config["rope_parameters"] |= {"llama_4_scaling_beta": beta, "original_max_position_embeddings": trained}
    return config


def smollm3(keys: Keys) -> Json:
    config = llama(keys, "smollm3")
    layers = config["num_hidden_layers"]
    turns = [number % 4 for number in range(1, layers + 1)]
    if keys.get("attention.rope_pattern") is not None:
        turns = keys.each("attention.rope_pattern", layers)
    return config | {"no_rope_layers": [int(bool(one)) for one in turns]}


def qwen3_moe(keys: Keys, family: str = "qwen3_moe") -> Json:
    routing = {"norm_topk_prob": keys.get("norm_top_k_prob") is not False, "decoder_sparse_step": 1}
    sizes = {"moe_intermediate_size": _expert_width(keys), "mlp_only_layers": []}
    return dense(keys, family) | _experts(keys) | routing | sizes


def qwen3_5(keys: Keys) -> Json:
    if keys.count("expert_count", 0):
        config = qwen3_moe(keys, "qwen3_5_moe_text")
        config["shared_expert_intermediate_size"] = keys.count("expert_shared_feed_forward_length")
    else:
        config = dense(keys, "qwen3_5_text")
    sections = keys.get("rope.dimension_sections", "mrope_sections", "rope.mrope_section")
    if not isinstance(sections, list) or len(sections) < 3 or not all(isinstance(n, int) for n in sections):
        raise keys.wrong("rope.dimension_sections", "which should be three or four counts")
    keys.get("rope.mrope_interleaved", "attention.recurrent_layers")  # a layer's kind shows in its tensors
    rope = {"partial_rotary_factor": 1.0, "mrope_interleaved": True, "mrope_section": sections[:3]}
    period, heads = keys.count("full_attention_interval", 4), keys.count("ssm.time_step_rank")
    numbers = range(1, config["num_hidden_layers"] + 1)
    return config | {
        "rope_parameters": rope | config["rope_parameters"],
        "attention_bias": False,
        "full_attention_interval": period,
        "layer_types": ["linear_attention" if number % period else _FULL for number in numbers],
        "linear_conv_kernel_dim": keys.count("ssm.conv_kernel"),
        "linear_key_head_dim": keys.count("ssm.state_size"),
        "linear_num_key_heads": keys.count("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": keys.count("ssm.inner_size") // heads,
        "mtp_num_hidden_layers": keys.count("nextn_predict_layers", 1),
    }


def _capped(keys: Keys) -> Json:
    return {"final_logit_softcapping": keys.real("final_logit_softcapping", 0) or None}


def gemma3(keys: Keys) -> Json:
    config = dense(keys, "gemma3_text", 1e-6, base=keys.real("rope.global.freq_base", 1e6))
    layers, full = config["num_hidden_layers"], config["rope_parameters"]
    if "gemma3.mm.tokens_per_image" in keys.header.metadata or keys.has("v.patch_embedding.weight"):
        # Ollama's files of the sizes with a tower leave their scaling unsaid.
        unsaid = full["rope_type"] == "default" and config["max_position_embeddings"] >= 2**17
        full |= {"rope_type": "linear", "factor": 8.0} if unsaid else {}
    local = keys.real("rope.freq_base_swa", keys.real("rope.local.freq_base", 1e4))
    window = keys.count("attention.sliding_window", 0)
    # No key holds the scale of the scores. Only the 27B, with 62 layers, does not go by its heads' width.
    scalar = config["hidden_size"] // config["num_attention_heads"] if layers == 62 else config["head_dim"]
    config |= _capped(keys)
    if layers == 26 and window:  # Ollama's file of the 1B has Gemma 2's cap, which Ollama itself leaves out
        config["final_logit_softcapping"] = None
    return config | {
        "rope_parameters": {_FULL: full, _SLIDING: {"rope_type": "default", "rope_theta": local}},
        "layer_types": _layer_types(keys, layers, 6) if window else [_FULL] * layers,
        "sliding_window": window or config["max_position_embeddings"],
        "query_pre_attn_scalar": scalar,
    }  # fmt: skip


def gemma4(keys: Keys) -> Json:
    config = _sizes(keys, "gemma4_text")
    layers, wide, narrow = (
        config["num_hidden_layers"],
        config["head_dim"],
        keys.count("attention.key_length_swa"),
    )
    kinds, widths = _layer_types(keys, layers, 6), keys.each("feed_forward_length", layers)
    heads = dict(zip(kinds, keys.each("attention.head_count_kv", layers), strict=True))
    keys.get("attention.value_length_swa")  # the tensors must agree with the keys' length
    for key, head in (("rope.dimension_count", wide), ("rope.dimension_count_swa", narrow)):
        if keys.count(key, head) != head:
            raise keys.wrong(key, "which is not a whole head")
    turned = [one for one in factors(keys, "rope_freqs", wide // 2) if one < _UNTURNED]
    if set(turned) != {1} or _FULL not in kinds:
        raise keys.error("has rope_freqs that are not those of proportional RoPE in full layers")
    full = {"rope_type": "proportional", "partial_rotary_factor": 2 * len(turned) / wide}
    per_layer = keys.count("embedding_length_per_layer_input", 0)
    if experts := bool(keys.count("expert_count", 0)):
        config |= _experts(keys, used="top_k_experts") | {"moe_intermediate_size": _expert_width(keys)}
    table = keys.tensor("per_layer_token_embd.weight", "token_embd.weight")
    first_full = f"blk.{kinds.index(_FULL)}.attn"
    return config | _capped(keys) | {
        "head_dim": narrow,
        "global_head_dim": wide,
        "num_key_value_heads": heads.get(_SLIDING, heads[_FULL]),
        "num_global_key_value_heads": heads[_FULL],
        "attention_k_eq_v": keys.has(f"{first_full}_k.weight") and not keys.has(f"{first_full}_v.weight"),
        "num_kv_shared_layers": keys.count("attention.shared_kv_layers", 0),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "enable_moe_block": experts,
        "hidden_size_per_layer_input": per_layer,
        "vocab_size_per_layer_input": table.shape[0],
        "use_bidirectional_attention": None if per_layer else "vision",  # no key says; the small ones do not
        "layer_types": kinds,
        "sliding_window": keys.count("attention.sliding_window"),
        "rope_parameters": {
            _FULL: full | {"rope_theta": keys.real("rope.freq_base", 1e6)},
            _SLIDING: {"rope_type": "default", "rope_theta": keys.real("rope.freq_base_swa", 1e4)},
        },
    }  # fmt: skip


def gpt_oss(keys: Keys) -> Json:
    config = dense(keys, "gpt_oss", kind="yarn") | _experts(keys, "num_local_experts")
    if config["rope_parameters"]["rope_type"] == "yarn":  # older files do not say, and no gpt-oss truncates
        config["rope_parameters"]["truncate"] = keys.get("rope.scaling.yarn_truncate") is True
    return config | {
        "intermediate_size": _expert_width(keys),
        "layer_types": _layer_types(keys, config["num_hidden_layers"], 2),
        "sliding_window": keys.count("attention.sliding_window"),
    }


def phi3(keys: Keys) -> Json:
    config = dense(keys, "phi3")
    trained = keys.count("rope.scaling.original_context_length", config["max_position_embeddings"])
    return config | {
        "intermediate_size": config["intermediate_size"] // 2,  # its `ffn_up` holds the gate too
        "original_max_position_embeddings": trained,
        "sliding_window": keys.count("attention.sliding_window", 0) or None,
    }


def lfm2(keys: Keys) -> Json:
    config = dense(keys, "lfm2")
    heads = keys.each("attention.head_count_kv", config["num_hidden_layers"])
    config["norm_eps"] = config.pop("rms_norm_eps")
    return config | {
        "layer_types": [_FULL if count else "conv" for count in heads],
        "conv_L_cache": keys.count("shortconv.l_cache"),
        "conv_bias": False,
        "block_dim": config["hidden_size"],
        "block_auto_adjust_ff_dim": False,
        "block_multiple_of": 256,
        "block_ffn_dim_multiplier": 1.0,
    }
