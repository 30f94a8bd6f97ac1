"""The configs of drafters in llama.cpp's GGUF, in the Hub's terms. The worker checks the values."""

import numpy as np

from paceline.config.gguf.configs import gemma4
from paceline.config.gguf.keys import Json, Keys
from paceline.config.gguf.rope import rope_of

DRAFT_TOKENS = "head_token_ids"  # in a config: the target's token for each row of the drafter's head
_MOST_TOKENS = 2**22
_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.causal": "is_causal",
    "attention.value_scale": "attention_value_scale",
    "hidden_activation": "hidden_act",
    "rope.freq_base": "rope_theta",
    "embedding_scale": "input_embedding_scale",
    "logit_scale": "output_multiplier",
    **{name: name for name in ("block_size", "final_logit_softcapping", "selector_rank", "selector_top_k")},
    **{name: name for name in ("conv_kernel_size", "conv_group_size")},
}


def _target_layers(keys: Keys) -> list[int]:
    """Each names a hidden state by the layer that it enters."""
    if not isinstance(taps := keys.get("target_layers"), list) or not taps:
        raise keys.error(
            f"lacks {keys.header.architecture}.target_layers; convert it again with a current llama.cpp"
        )
    return keys.each("target_layers", len(taps))


def _draft_tokens(keys: Keys) -> Json:
    if not keys.has("d2t"):
        return {}
    if (
        (info := keys.tensor("d2t")).type.name not in ("I32", "I64")
        or len(info.shape) != 1
        or info.shape[0] > _MOST_TOKENS
    ):
        raise keys.error(f"has d2t as {info.type.name} {info.shape}, not as a list of tokens")
    return {
        DRAFT_TOKENS: np.fromfile(
            info.file, f"<i{info.type.size}", info.shape[0], offset=info.offset
        ).tolist()
    }


def eagle3(keys: Keys) -> Json:
    hidden, heads = keys.count("embedding_length"), keys.count("attention.head_count")
    head = keys.count("attention.key_length", hidden // heads)
    return _draft_tokens(keys) | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "hidden_size": hidden,
        "target_hidden_size": keys.count("target_hidden_size", hidden),
        "vocab_size": keys.count("vocab_size", 0) or None,
        "intermediate_size": keys.count("feed_forward_length"),
        "num_hidden_layers": keys.layers(),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.count("attention.head_count_kv", heads),
        "head_dim": head,
        "rms_norm_eps": keys.real("attention.layer_norm_rms_epsilon"),
        "max_position_embeddings": keys.count("context_length"),
        "rope_parameters": rope_of(keys, head, 1e4, "linear"),
        "eagle_aux_hidden_state_layer_ids": _target_layers(keys),
        "norm_before_residual": bool(keys.get("norm_before_residual")),
    }


def dflash(keys: Keys) -> Json:
    keys.get(
        "attention.value_length", "rope.dimension_sections"
    )  # the sections put all of a head on one axis
    config, layers = {name: keys.get(key) for key, name in _KEYS.items()}, keys.layers()
    config["num_hidden_layers"] = layers
    config["architectures"] = ["DFlash2DraftModel" if config["selector_rank"] else "DFlashDraftModel"]
    config["sample_from_anchor"] = keys.get("sample_from_anchor")
    if keys.has("markov_w1.weight"):
        config |= {
            "architectures": ["DSparkDraftModel"],
            "markov_rank": keys.tensor("markov_w1.weight").shape[-1],
        }
    config["target_layer_ids"] = [layer - 1 for layer in _target_layers(keys)]
    config["mask_token_id"] = keys.header.metadata.get("tokenizer.ggml.mask_token_id")
    if (turned := keys.count("rope.dimension_count", 0)) and (head := keys.count("attention.key_length", 0)):
        config["partial_rotary_factor"] = turned / head
    if config["sliding_window"]:
        pattern = keys.each("attention.sliding_window_pattern", layers, 1)
        config["layer_types"] = ["sliding_attention" if sliding else "full_attention" for sliding in pattern]
    if (scaling := keys.get("rope.scaling.type")) not in (None, "none"):
        config["rope_scaling"] = {
            "rope_type": scaling,
            "factor": keys.get("rope.scaling.factor"),
            "original_max_position_embeddings": keys.get("rope.scaling.original_context_length"),
        }
    return config | _draft_tokens(keys)


def gemma4_assistant(keys: Keys) -> Json:
    """The file has no clusters, so its head scores every token."""
    text = gemma4(keys)
    return {
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": keys.count("embedding_length_out"),
        "num_hidden_layers": text["num_hidden_layers"],
        "text_config": text
        | {"attention_k_eq_v": True},  # so that its full layers have their own count of heads
    }
