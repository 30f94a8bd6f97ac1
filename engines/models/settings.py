"""A checkpoint's config.json, in the words of both generations of transformers at once.

The MLX libraries read some families in the layout of transformers 4 and others in that of 5, and
pass over the rest. So every fact is written in both, and what is left out is asked of transformers.
"""

import copy
import dataclasses
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, logging

Json = dict[str, Any]

# Keys about tokens, training, generation, storage, other modalities and MTP heads.
INERT = re.compile(
    r"^_|token_(id|index)|_ids$|dropout|pdrop|layerdrop|jitter|(^|_)init(_|$)|initializer|loss|seq_aux|dtype"
    r"|vision|visual|image|video|audio|pixel|perceiver|resampler|projector|(^|_)(mm|mtp|nextn)_|quantiz"
    r"|^(output_(att|hidden|router|scores)|return_|summary_|transformers|unsloth|tokenizer|auto_map)"
    r"|cache_impl|_implementation$|flash_attn|checkpointing|label|beam|_penalty$|ngram_size$|suppress_tokens"
    r"|^(architectures|model_(type|name)|name_or_path|use_cache|pretraining_tp|ep_size|is_llama_config"
    r"|(mamba_)?chunk_size(_feed_forward)?|use_mamba_kernels|time_step_(min|max|floor)|num_logits_to_keep"
    r"|rescale_prenorm_residual|language_model_only|generation_config|task_specific_params|is_decoder"
    r"|do_sample|temperature|top_[kp]|typical_p|m(ax|in)_length|num_return_sequences|use_bfloat16)$"
)
ROPE = ("rope_theta", "partial_rotary_factor")  # inside rope_parameters, or beside rope_scaling
NEOX = ("rotary_emb_base", "rotary_pct")  # their older names
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"


def _float(tagged: Json) -> Any:
    return float(tagged["__float__"]) if tagged.keys() == {"__float__"} else tagged


def read_config(folder: Path) -> Json:
    config = json.loads((folder / "config.json").read_bytes(), object_hook=_float)
    if not isinstance(config, dict):
        raise ValueError("config.json does not hold an object")
    return config


def text_of(config: Json) -> Json:
    """The language model's part."""
    nested = (config.get(key) for key in ("text_config", "llm_config", "language_config"))
    return next((part for part in nested if part and isinstance(part, dict)), config)


def by_layer_type(rope: Any) -> bool:
    return isinstance(rope, dict) and any(isinstance(value, dict) for value in rope.values())


@dataclasses.dataclass
class Reference:
    """What transformers makes of the language model's config. Empty for a family that it lacks."""

    values: Json = dataclasses.field(default_factory=dict)  # the stated ones, and all that follow
    defaults: Json = dataclasses.field(default_factory=dict)  # of the keys that it has for the family
    synonyms: dict[str, str] = dataclasses.field(default_factory=dict)
    refusal: str | None = None


def consult(config: Json) -> Reference:
    text = text_of(config)
    kind = text.get("model_type") or config.get("model_type")
    name = next((name for name in (f"{kind}_text", kind) if name in CONFIG_MAPPING), None)
    if name is None or "text_config" in CONFIG_MAPPING[name].sub_configs:
        return Reference()
    family, verbosity = CONFIG_MAPPING[name], logging.get_verbosity()
    defaults = {field.name: field.default for field in dataclasses.fields(family)}
    defaults |= {new: defaults[old] for old, new in family.attribute_map.items() if old in defaults}
    reference = Reference({}, defaults, dict(family.attribute_map))
    logging.set_verbosity_error()
    try:
        # Without the dtype, for which it would import torch.
        stated = {key: value for key, value in copy.deepcopy(text).items() if not INERT.search(key)}
        reference.values = family(**stated).to_dict()
    except Exception as error:  # its validators raise types of their own
        reference.refusal = " ".join(str(error).split())[:200]
    finally:
        logging.set_verbosity(verbosity)
    return reference


def _one_rope(rope: Json, text: Json) -> Json:
    rope = {key: value for key, value in rope.items() if value is not None}
    kind = rope.get("rope_type") or rope.get("type") or "default"
    kind = "longrope" if "long_factor" in rope else "default" if kind == "mrope" else kind
    if kind in ("yarn", "longrope", "llama3") and (longest := text.get("max_position_embeddings")):
        if trained := text.get("original_max_position_embeddings"):
            rope["original_max_position_embeddings"] = trained
        rope.setdefault("factor", longest / rope.setdefault("original_max_position_embeddings", longest))
    return rope | {"rope_type": kind, "type": kind}


def _rope(text: Json, reference: Reference, complete: bool) -> None:
    older, newer = text.get("rope_scaling") or {}, text.get("rope_parameters") or {}
    beside = {key: text[key] for key in ROPE if text.get(key) is not None}
    theirs = reference.values.get("rope_parameters") or {}
    if by_layer_type(older) or not isinstance(older, dict) or list in map(type, beside.values()):
        return  # a family's own layout
    if by_layer_type(newer) or by_layer_type(theirs):
        if "rope_local_base_freq" in text:
            text.setdefault("layer_types", reference.values.get("layer_types"))
        elif not (complete or newer):
            return
        ropes = theirs if by_layer_type(theirs) else newer
        ropes = {key: _one_rope(one, text) if isinstance(one, dict) else one for key, one in ropes.items()}
        text["rope_parameters"] = ropes
        if theta := (ropes.get(SLIDING) or {}).get("rope_theta"):
            text["rope_local_base_freq"] = theta
        rope = ropes.get(FULL) or {}
        if theta := rope.get("rope_theta"):
            text["rope_theta"] = text["rope_global_base_freq"] = theta
        return
    if not (older or newer) and any(key.endswith("_rope_theta") and text[key] for key in text):
        return  # some layers have a base of their own, which `rope_parameters` would override
    if not (rope := (theirs if complete else {}) | beside | newer | older):
        return
    if older:  # its kind wins, however it is spelt
        rope["rope_type"] = older.get("rope_type") or older.get("type") or rope.get("rope_type")
    text["rope_parameters"] = rope = _one_rope(rope, text)
    text |= {key: rope[key] for key in ROPE if key in rope}
    text |= {old: rope[key] for key, old in zip(ROPE, NEOX, strict=True) if key in rope and old not in text}
    scaling = {key: value for key, value in rope.items() if key not in ROPE}
    if older or rope["type"] != "default" or len(scaling) > 2:
        text["rope_scaling"] = scaling


def _layers(text: Json) -> None:
    """`layer_types` and `per_layer_config`, for a class that wants a period and a second head size."""
    if not isinstance(kinds := text.get("layer_types"), list):
        return
    period = kinds.index(FULL) + 1 if FULL in kinds else len(kinds) + 1
    regular = all((kind == FULL) == (at % period == 0) for at, kind in enumerate(kinds, 1))
    if regular and (LINEAR in kinds or "full_attention_interval" in text):
        text["full_attention_interval"] = period
    if isinstance(text.get("sliding_window_pattern", 0), int):
        if regular and FULL in kinds:
            text["sliding_window_pattern"] = period
        elif by_layer_type(text.get("rope_parameters")):
            text["sliding_window_pattern"] = 1  # built as full layers; each then gets its window and rope
    if isinstance(layers := text.get("per_layer_config"), dict) and FULL in kinds:
        own = {int(index): changes for index, changes in layers.items()}.get(period - 1, {})
        text["global_head_dim"] = own.get("head_dim", text.get("head_dim"))
        text["num_global_key_value_heads"] = own.get("num_key_value_heads")


def _tie(config: Json, text: Json, tensors: Collection[str]) -> None:
    """The outer and the inner config often disagree. Whether a head is stored settles it."""
    said = [part.get(key) for part in (config, text) for key in ("tie_word_embeddings", "tie_embedding")]
    if any(name.endswith("lm_head.weight") for name in tensors):
        config["tie_word_embeddings"] = text["tie_word_embeddings"] = True in said and False not in said
    elif True in said:
        config["tie_word_embeddings"] = text["tie_word_embeddings"] = True


def normalise(stated: Json, reference: Reference, tensors: Collection[str], complete: bool) -> Json:
    """With `complete`, a key that is left out takes transformers' default and not the library's."""
    config = copy.deepcopy(stated)
    text = text_of(config)
    if size := text.get("vocab_size") or config.get("vocab_size"):
        config["vocab_size"] = text["vocab_size"] = size
    _tie(config, text, tensors)
    if complete:
        for key, value in copy.deepcopy(reference.values).items():
            if not INERT.search(key) and not key.startswith("rope_param") and key not in ROPE:
                text[key] = value if text.get(key) is None else text[key]
        if text.get("hidden_size") and isinstance(text.get("num_attention_heads"), int):
            text.setdefault("head_dim", text["hidden_size"] // text["num_attention_heads"])
            text.setdefault("block_dim", text["hidden_size"])
    for pair in reference.synonyms.items():
        for one, other in (pair, pair[::-1]):
            if one in text:
                text.setdefault(other, text[one])
    if text.get("position_embedding_type", "") is None:
        text["position_embedding_type"] = "nope"
    if text.get("num_local_experts") == 0 and text.get("shared_intermediate_size"):
        text["intermediate_size"] = text["shared_intermediate_size"]  # the shared expert is all there is
    _rope(text, reference, complete)
    _layers(text)
    return config


def spellings(config: Json) -> Iterator[Json]:
    """The config, and then the same for a class that refuses some of its words."""
    yield copy.deepcopy(config)
    config = copy.deepcopy(config)
    text = text_of(config)
    if config.get("vision_config", {}) is None:
        del config["vision_config"]
        yield copy.deepcopy(config)
    if "rope_scaling" not in text:
        text["rope_scaling"] = None
        yield copy.deepcopy(config)
    if text.get("num_experts_per_tok") and "norm_topk_prob" not in text:
        text["norm_topk_prob"] = True  # transformers drops the key where it has no other way
        yield copy.deepcopy(config)
    if "n_positions" in text and "n_ctx" not in text:
        text["n_ctx"] = text["n_positions"]  # an older twin, which transformers no longer writes
        yield copy.deepcopy(config)
    if LINEAR in (kinds := text.get("layer_types") or ()):
        older = copy.deepcopy(config)
        text_of(older)["layer_types"] = [{LINEAR: "mamba", FULL: "attention"}.get(k, k) for k in kinds]
        yield older
    if text.get("rope_scaling") and "type" in (rope := text.get("rope_parameters") or {}):
        text["rope_scaling"] = None  # the scaling is put back once the model is built
        rope["type"] = rope["rope_type"] = "default"
        yield config


def vlm_spellings(config: Json) -> Iterator[Json]:
    """Some of mlx-vlm's classes look for a key at the other level, or know a part by its older name."""
    config = copy.deepcopy(config)
    text, kind = text_of(config), config.get("model_type")
    if "mm_tokens_per_image" in config:
        text["mm_tokens_per_image"] = config["mm_tokens_per_image"]
    yield from spellings(config)
    if (vision := config.get("vision_config") or {}).get("model_type") == f"{kind}_vision":
        vision["model_type"] = kind
        yield from spellings(config)
    if text is not config:
        yield from spellings(text | config)
    elif not vision:
        yield from spellings(config | {"model_type": f"{kind}_text"})


def window(config: Json) -> int | None:
    """The sliding window, if it is switched on and a sequence can outgrow it."""
    text = text_of(config)
    size = text.get("sliding_window") if text.get("use_sliding_window") is not False else None
    longest = text.get("max_position_embeddings")
    return size if isinstance(size, int) and 0 < size < (longest or size + 1) else None


def windows(config: Json, reference: Reference, layers: int) -> dict[int, int]:
    """The layers that see only a window, and how many positions that is."""
    if (size := window(config)) is None:
        return {}
    everywhere = "sliding_window" in reference.defaults and reference.values.get("sliding_window")
    kinds = text_of(config).get("layer_types") or reference.values.get("layer_types")
    kinds = kinds or [SLIDING if everywhere else FULL] * layers
    return {index: size for index, kind in enumerate(kinds[:layers]) if kind == SLIDING}
