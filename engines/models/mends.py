"""Gives a built model the parts of its config that its class passes over and its library can compute.

Every rope stays one of the library's, with fixed frequencies: a row depends on its own position alone.
"""

import math
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx_lm.models import rope_utils
from mlx_lm.models.nemotron_h import MambaRMSNormGated

from paceline.engines.backends.hooks import intercept
from paceline.engines.backends.protocol import Module
from paceline.engines.models.settings import Json, by_layer_type

ROPES = ("RoPE", "EagerRoPE", "Llama3RoPE", "YarnRoPE", "SuScaledRoPE", "DynamicNTKScalingRoPE")
SHARED = ("mlx.nn.layers.positional_encoding", "mlx_lm.models.rope_utils", "mlx_vlm.models.rope_utils")
_UNCAPPED = ("mlx_lm.models.gemma3", "mlx_lm.models.gemma3_text")
TRAINED = "original_max_position_embeddings"
SCALINGS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "proportional": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "divisors"),
    "yarn": ("factor", "beta_fast", "beta_slow", "truncate", "attention_factor", "mscale", "mscale_all_dim"),
    "longrope": ("factor", "attention_factor", "short_factor", "long_factor", "short_mscale", "long_mscale"),
}


def _yarn(made: Module, rope: Json, base: float) -> None:
    factor, dims = rope["factor"], made.dims
    if "attention_factor" in rope:
        made.mscale = rope["attention_factor"]
    if not rope.get("truncate", True):  # the ramp's ends lie between pairs
        low, high = (
            dims * math.log(rope[TRAINED] / (2 * math.pi * turns)) / (2 * math.log(base))
            for turns in (rope.get("beta_fast", 32), rope.get("beta_slow", 1))
        )
        low, high, pairs = max(low, 0), min(high, dims - 1), mx.arange(dims // 2)
        stretched = mx.clip((pairs - low) / (high - low or 0.001), 0, 1)
        made._freqs = base ** (2 * pairs / dims) / (1 - stretched + stretched / factor)


def _build(old: Module, rope: Json, text: Json, usual_base: float, notes: list[str]) -> Module:
    dims, kind = getattr(old, "dims", None) or old.dim, rope["type"]
    base = rope.get("rope_theta") or getattr(old, "base", usual_base)
    longest, paired = text.get("max_position_embeddings"), getattr(old, "traditional", False)
    if kind == "dynamic":
        notes.append(
            f"dynamic RoPE scaling is not applied, so answers are right up to {longest} tokens. Keep "
            "max_context within that"
        )
        return nn.RoPE(dims, paired, base)
    if kind == "longrope":
        # transformers recomputes a sequence when it outgrows the short factors. Keys that are
        # cached cannot be, and keys of one set do not match queries of the other.
        trained = rope[TRAINED]
        which = "long" if longest is None or longest > trained else "short"
        if which == "long" and rope["short_factor"] != rope["long_factor"]:
            notes.append(
                "LongRoPE uses its long factors throughout, as if every text were long, so a sequence "
                f"of up to {trained} tokens may get another answer than from the original model"
            )
        stretch, scale = trained * rope.get("factor", 1), rope.get(f"{which}_mscale")
        scale = scale or rope.get("attention_factor")
        factors = rope[f"{which}_factor"]
        return rope_utils.SuScaledRoPE(dims, base, stretch, trained, factors, factors, scale, scale)
    fresh = _is_plain(old) or by_layer_type(text["rope_parameters"])
    made = rope_utils.initialize_rope(dims, base, paired, rope, longest) if fresh else old
    if type(made).__name__ == "YarnRoPE":
        _yarn(made, rope, base)
    if "divisors" in rope:  # a GGUF file keeps these, and not the settings that they came from
        made._freqs = base ** (mx.arange(0, dims, 2) / dims) * mx.array(rope["divisors"])
    return made


def _is_plain(rope: Module) -> bool:
    return type(rope).__name__ in ("RoPE", "EagerRoPE") and rope.scale == 1


def _holders(part: Module) -> list[Module]:
    """The modules whose rope is one that the libraries share between families."""
    found = ((module, type(module.get("rope"))) for module in part.modules())
    return [module for module, kind in found if kind.__name__ in ROPES and kind.__module__ in SHARED]


def _ropes(language: Module, text: Json, notes: list[str]) -> bool:
    """Whether the ropes are now known to be those of the config."""
    rope, kinds = text.get("rope_parameters") or {}, text.get("layer_types") or ()
    wanted: list[tuple[Module, Any]] = []
    if not by_layer_type(rope):
        holders = _holders(language)
        scaled = [holder for holder in holders if not _is_plain(holder.rope)]
        if rope.get("type", "default") != "default":  # a class may scale only some of its layers
            wanted = [(holder, rope) for holder in scaled or holders]
    elif len(kinds) == len(layers := getattr(language, "layers", ())):
        pairs = zip(layers, kinds, strict=True)
        wanted = [(holder, rope.get(kind)) for layer, kind in pairs for holder in _holders(layer)]
    held = (value for module in language.modules() for value in vars(module).values())
    usual_base = next((args.rope_theta for args in held if hasattr(args, "rope_theta")), 10000.0)
    for holder, one in wanted:
        if one and (one["type"] in SCALINGS or _is_plain(holder.rope)):  # an unknown kind raises
            holder.rope = _build(holder.rope, one, text, usual_base, notes)
    return bool(wanted)


def _group_norm(mixer: Module, groups: int) -> None:
    """Mamba 2 normalises each group of heads apart."""
    if not {"group_size", "n_groups"} & vars(old := mixer.norm).keys():
        mixer.norm = MambaRMSNormGated(old.weight.size, old.eps, old.weight.size // groups)
        mixer.norm.weight = old.weight


def mend(language: Module, text: Json, notes: list[str]) -> set[str]:
    """Returns the keys that it has seen to."""
    done = {"rope_parameters"} if _ropes(language, text, notes) else set()
    if text.get("rope_interleave") is not None:
        for holder in _holders(language):
            if "kv_a_proj_with_mqa" in holder:
                holder.rope.traditional = text["rope_interleave"]
                done.add("rope_interleave")
    if (cap := text.get("final_logit_softcapping")) and type(language).__module__ in _UNCAPPED:
        intercept(language, lambda call, *args, **named: mx.tanh(call(*args, **named) / cap) * cap)
        done.add("final_logit_softcapping")
    for index in text.get("cross_attention_layers") or ():  # with no image to attend to, they are skipped
        intercept(language.layers[index], lambda _, x, **rest: x)
    for module in language.modules():
        if text.get("mamba_n_groups", 1) > 1 and "A_log" in module and "norm" in module:
            _group_norm(module, text["mamba_n_groups"])
        if text.get("time_step_limit") and hasattr(module, "time_step_limit"):
            module.time_step_limit = tuple(text["time_step_limit"])
            done.add("time_step_limit")
        for name in ("alpha", "limit") if type(module).__name__ == "SwigluOAI" else ():
            if text.get(f"swiglu_{name}") is not None:
                setattr(module, f"_{name}", text[f"swiglu_{name}"])
                done.add(f"swiglu_{name}")
    return done
