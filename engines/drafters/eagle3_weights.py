"""An EAGLE-3 checkpoint of SpecForge, speculators or llama.cpp, as one module with speculators' names."""

from dataclasses import dataclass
from typing import Any

from mlx import nn

from paceline.engines.backends.protocol import Module
from paceline.engines.drafters.own_ends import with_own_ends
from paceline.engines.drafters.shape import (
    Shape,
    check_taps,
    flattened,
    group,
    layer_outputs,
    linear,
    rope_settings,
    shape_fields,
)
from paceline.engines.drafters.source import DrafterSource, check_pairing, fill
from paceline.engines.models.base import Ends, LoadError

AUX_LAYERS = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True, kw_only=True)
class Eagle3Config(Shape):
    taps: tuple[int, ...]
    target_hidden_size: int
    norm_before_residual: bool  # the first layer adds to its normed input
    feeds_normed: bool  # a deeper step is given the output of the final norm
    head_normed: bool

    @classmethod
    def parse(cls, config: dict[str, Any], target_layers: int) -> "Eagle3Config":
        given, nested = flattened(config, "transformer_layer_config"), "transformer_layer_config" in config
        given.setdefault("rope_theta", rope_settings(given).get("rope_theta", 1e4))  # Llama's default
        if given.get("speculators_model_type", "eagle3") != "eagle3":
            raise LoadError(f"it is a {given['speculators_model_type']} speculator, which is not supported")
        outputs = (given.get("eagle_config") or {}).get(AUX_LAYERS)  # SpecForge's
        inputs = given.get(AUX_LAYERS) or (2, target_layers // 2, target_layers - 3)
        try:
            return cls(
                **shape_fields(given),
                taps=tuple(outputs or layer_outputs(inputs)),
                target_hidden_size=given.get("target_hidden_size", given["hidden_size"]),
                norm_before_residual=bool(given.get("norm_before_residual")),
                feeds_normed=nested and bool(given.get("norm_output")),
                head_normed=nested or bool(given.get("norm_output", True)),
            )
        except KeyError as error:
            raise LoadError(
                f"its config lacks {error}, so it is damaged or in a form that Paceline cannot read"
            ) from error


def eagle3_module(config: Eagle3Config, names: frozenset[str] = frozenset()) -> Module:
    """Without ends of its own. The variants of its layers and norms show in the tensors' `names`."""
    hidden, each, count = config.hidden_size, config.target_hidden_size, len(config.taps)
    attention = "layers.0.self_attn"
    variant = {
        "head_norms": f"{attention}.q_norm.weight" in names,
        "bias": f"{attention}.o_proj.bias" in names,
    }
    layers = [config.layer(inputs=hidden * (1 if at else 2), **variant) for at in range(len(config.windows))]
    layers[0].hidden_norm = nn.RMSNorm(hidden, config.eps)
    module = group(fc=linear(count * each, hidden), layers=layers, norm=nn.RMSNorm(hidden, config.eps))
    if "input_norm.weight" in names:
        module.input_norm = nn.RMSNorm(count * each, config.eps)
    if "fc_norm.0.weight" in names:
        module.fc_norm = [nn.RMSNorm(each, config.eps) for _ in config.taps]
    return module


def open_module(source: DrafterSource, ends: Ends) -> Module:
    config = Eagle3Config.parse(source.config, ends.layer_count)
    check_pairing(
        hidden_size=(config.target_hidden_size, ends.hidden_size),
        vocab_size=(config.vocab_size, ends.vocab_size),
    )
    check_taps(config.taps, ends.layer_count)
    own = group()
    weights = with_own_ends(own, source, config.hidden_size, ends)
    weights = {name.replace("midlayer.", "layers.0."): array for name, array in weights.items()}
    if config.hidden_size != ends.hidden_size and not {"embed_tokens", "lm_head"} <= own.keys():
        raise LoadError(
            "it is narrower or wider than the model, yet lacks an embedding or a head of its own, so it "
            "was probably made for another model"
        )
    module = group(**eagle3_module(config, frozenset(weights)), **own)
    fill(module, weights, source.config)
    return module
