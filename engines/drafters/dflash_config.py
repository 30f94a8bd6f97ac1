"""The configs of DFlash checkpoints: z-lab's, speculators', DFlash2 and DSpark. Other dialects are named."""

from dataclasses import dataclass
from typing import Any

from paceline.config.drafters import described_as
from paceline.engines.drafters.shape import Shape, flattened, layer_outputs, require, shape_fields
from paceline.engines.models.base import LoadError

# They may call themselves DFlash, but each needs a forward pass of its own.
_OTHER_DIALECTS = {
    "projector_type": "Domino",
    "use_swa": "vLLM's sliding-window DFlash",
    "swa_window_size": "vLLM's sliding-window DFlash",
}


def refuse_other_dialects(config: dict[str, Any]) -> None:
    settings = config | (config.get("dflash_config") or {})
    for key, name in _OTHER_DIALECTS.items():
        if settings.get(key) and settings[key] != "dspark":
            raise LoadError(f"it is in the {name} dialect (it sets {key}), which is not supported")


@dataclass(frozen=True, kw_only=True)
class DFlashConfig(Shape):
    target_layers: int | None
    taps: tuple[int, ...]
    block_size: int
    mask_token: int
    causal: bool | None  # inside the block; None is on sliding layers alone, as in the authors' code
    anchor_drafts: bool = False  # row k predicts the token after position k, not the one at it
    markov_rank: int = 0  # DSpark's
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float = 0.0
    conv_taps: int = 0  # this and the rest are DFlash2's
    conv_group: int = 0
    selector_rank: int = 0
    selector_top_k: int = 0

    @classmethod
    def parse(cls, config: dict[str, Any], target_layers: int) -> "DFlashConfig":
        given = flattened(config, "transformer_layer_config", "dflash_config")
        try:
            return cls._parse(given, target_layers)
        except KeyError as error:
            raise LoadError(
                f"its config lacks {error}, so it is damaged or in a form that Paceline cannot read"
            ) from error

    @classmethod
    def _parse(cls, given: dict[str, Any], target_layers: int) -> "DFlashConfig":
        layers = given["num_hidden_layers"]
        require(given, attention_bias=False, attention_value_scale=1, partial_rotary_factor=1)
        spark = "markov_rank" in given or "dspark" in described_as(given)
        anchor_drafts = bool(given.get("sample_from_anchor", spark and not given.get("dspark_bonus_anchor")))
        if (block_size := int(given.get("block_size", 16))) < 2 - anchor_drafts:
            raise LoadError(f"its block_size of {block_size} leaves no room for a draft")
        spread = (
            [round(1 + i * (target_layers - 4) / (layers - 1)) for i in range(layers)] if layers > 1 else None
        )
        second = "DFlash2DraftModel" in given.get("architectures", ())
        return cls(
            **shape_fields(given),
            target_layers=given.get("num_target_layers"),
            taps=tuple(
                layer_outputs(given.get("aux_hidden_state_layer_ids", ()))
                or given.get("target_layer_ids")
                or spread
                or [target_layers // 2]
            ),
            block_size=block_size,
            mask_token=given["mask_token_id"],
            causal=given.get(
                "is_causal", given.get("causal", False if given.get("sliding_window_non_causal") else None)
            ),
            anchor_drafts=anchor_drafts,
            markov_rank=given.get("markov_rank", 256 if spark else 0),
            embedding_scale=given.get("input_embedding_scale", 1.0),
            logit_scale=given.get("output_multiplier", 1.0),
            logit_cap=given.get("final_logit_softcapping", 0.0),
            conv_taps=given["conv_kernel_size"] if second else 0,
            conv_group=given["conv_group_size"] if second else 0,
            selector_rank=given["selector_rank"] if second else 0,
            selector_top_k=given["selector_top_k"] if second else 0,
        )
