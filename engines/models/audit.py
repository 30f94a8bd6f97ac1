"""Finds the config keys and the tensors of a checkpoint that its model does not use."""

import dataclasses
import inspect
import io
import json
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from paceline.engines.backends.protocol import Module
from paceline.engines.models.base import some
from paceline.engines.models.mends import SCALINGS, TRAINED
from paceline.engines.models.readers import HEAD, Tensors, is_spare
from paceline.engines.models.settings import INERT, ROPE, Json, Reference, by_layer_type, text_of
from paceline.engines.models.tensors import Stored

# A model that disagreed with one of these would not have taken the tensors.
SHAPES = re.compile(
    r"(?!.*(window|chunk|rot|rope|group|sink)).*(_(size|dim|dim_out|rank|bias|heads|expand)"
    r"|(num|n)(_local|_routed|_shared)?_experts|num_hidden_layers)|per_layer_config|mlp_layer_types"
    r"|(use_)?qk_norm"
)
ARITHMETIC = re.compile(
    r"rope|rotary|window|softcap|multiplier|scal(e|ar|ing)|_eps|(^|_)act|clip|alibi|causal"
)
# These are turned into other keys, or into the caches and the context's length.
TRANSLATED = re.compile(
    r"rope_(scaling|parameters)|tie_(word_)?embeddings?|use_sliding_window|max_window_layers"
    r"|(original_)?max_(position_embeddings|seq(uence)?_len(gth)?)|model_max_length|seq_length|n_positions"
    r"|n_ctx|initial_context_length"
)
# Values that ask for what a class does when it does not look.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "attention_method": ("MLA",),
    "attn_output_gate": (True,),
    "block_use_swiglu": (True,),
    "full_attn_mod": (1,),
    "interpolate_factor": (1,),
    "mla_use_nope": (True,),
    "moe_layer_freq": (1,),
    "normalization_function": ("rmsnorm",),
    "output_gate_type": ("swish", "silu"),
    "partial_rotary_factor": (1,),
    "scoring_func": ("sigmoid",),
    "use_bidirectional_attention": ("vision",),
    "use_pos_enc": (True,),
}
REPEATS = {
    "block_norm_eps": "norm_eps",
    "experts_per_token": "num_experts_per_tok",
    "hidden_act": "hidden_activation",
    "theta": "rope_theta",
}


@cache
def _words(file: str) -> tuple[set[str], set[str]]:
    """The attributes, and the strings, that a source file names."""
    source = Path(file).read_text(encoding="utf-8")
    return set(re.findall(r"\.(\w+)", source)), set(re.findall(r"""["'](\w+)["']""", source))


class Reading:
    """The keys that a model's code reads. A field that is declared and never used is not one."""

    def __init__(self, model: Module) -> None:
        modules = model.modules()
        held = (value for module in modules for value in vars(module).values())
        configs: set[Any] = {type(value) for value in held if dataclasses.is_dataclass(value)}
        classes = {base for kind in configs | set(map(type, modules)) for base in kind.__mro__}
        files = {inspect.getfile(kind) for kind in classes if re.match(r"mlx_v?lm\.", kind.__module__)}
        words = [_words(file) for file in files if not file.endswith("rope_utils.py")]
        self.defaults = {field.name: field.default for kind in configs for field in dataclasses.fields(kind)}
        self.keys = {word for named, quoted in words for word in quoted | (named & self.defaults.keys())}
        if not any(re.search("ro(pe|tary)", kind.__name__.lower()) for kind in classes):
            self.keys.add("rope_theta")  # it has no positions to turn


def _unused_rope(text: Json, reading: Reading, used: set[str]) -> Iterator[tuple[str, Any]]:
    ropes = text.get("rope_parameters") or {}
    for rope in ropes.values() if by_layer_type(ropes) else [ropes]:
        if not isinstance(rope, dict):
            continue
        kind = rope.get("type", "default")
        known = {"type", "rope_type", "max_position_embeddings", "finetuned", TRAINED, *ROPE} | reading.keys
        known |= {*SCALINGS.get(kind, rope)} if "rope_parameters" in used else set()
        for key, value in rope.items():
            if key not in known and not key.startswith("mrope") and (value or key == "truncate"):
                yield f"the {kind} rope's {key}", value


def unused_keys(stated: Json, config: Json, reference: Reference, model: Module, done: set[str]) -> list[str]:
    text, reading = text_of(config), Reading(model)
    used = reading.keys | done
    used |= {key for pair in reference.synonyms.items() if used & {*pair} for key in pair}
    if "rope_parameters" in used and text.get("rope_parameters"):
        used |= {"rope_theta", "rope_local_base_freq"}
    asked = dict(text_of(stated))
    if not by_layer_type(text.get("rope_parameters")):
        rope = asked.get("rope_parameters") or {}
        asked |= {key: rope[key] for key in ROPE if key in rope}
    ignored, unknown = dict(_unused_rope(text, reading, done)), Json()
    for key, value in stated.items() if text is not config else ():  # the rest out there is about images
        if key.startswith(("rope_", "sliding_")) and key not in asked and value and value != text.get(key):
            ignored[f"the outer {key}"] = value
    for key, value in asked.items():
        if key in used or INERT.search(key) or SHAPES.fullmatch(key) or TRANSLATED.fullmatch(key):
            continue
        usual = reference.defaults.get(key, reading.defaults.get(key))
        usual = None if usual is dataclasses.MISSING else usual
        if value is None or not (value or usual) or value == usual or value in NEUTRAL.get(key, ()):
            continue
        if key in REPEATS and value == text.get(REPEATS[key]):
            continue
        known = key in reference.defaults or key in reading.defaults or ARITHMETIC.search(key)
        (ignored if known else unknown)[key] = value

    def listed(keys: Json) -> str:
        return some((f"{key} = {json.dumps(value)[:40]}" for key, value in keys.items()), 20)

    family = config.get("model_type")
    return [
        sentence.format(family, listed(keys))
        for keys, sentence in (
            (ignored, "the {} architecture does not apply {} from config.json, so its answers may be wrong"),
            (
                unknown,
                (
                    "the {} architecture does not know {} in config.json, and runs without. That is "
                    "usually harmless"
                ),
            ),
        )
        if keys
    ]


def _ingredients(model: Module, tensors: Tensors) -> set[str]:
    """Nothing has been computed yet, so each weight's graph still leads back to the tensors it is made of."""
    flat: Any = tree_flatten(model)
    weights = [value for _, value in flat if isinstance(value, mx.array)]
    # The graph names its arrays itself. One node that takes all the tensors, in order, tells which is which.
    made, listing = (mx.depends(mx.array(0), arrays) for arrays in (weights, list(tensors.values())))
    mx.export_to_dot(drawing := io.StringIO(), made, listing=listing)
    edges = re.findall(r"(\S+) -> (\S+)", drawing.getvalue())
    node = next(start for start, end in edges if end == '"listing"')
    labels = [start for start, end in edges if end == node][1:]
    used = {start for start, end in edges if end != node}
    return {name for name, label in zip(tensors, labels, strict=True) if label in used}


def unused_tensors(stored: Stored, config: Json, model: Module) -> list[str]:
    reached = _ingredients(model, stored.tensors)
    text = text_of(config)

    def is_copy(name: str) -> bool:
        tables = [other for other in reached if other.endswith("embed_tokens." + name.rpartition(".")[2])]
        return any(stored.start(name) == stored.start(table) for table in tables)

    left = [name for name in stored.tensors if name not in reached and not is_spare(name, text)]
    left = [name for name in left if not (HEAD.search(name) and is_copy(name))]
    return [
        (
            f"the {config.get('model_type')} architecture does not use the stored {some(left, 6)}. If those "
            "weights belong to the model, its answers may differ from the original's"
        )
    ] * bool(left)
