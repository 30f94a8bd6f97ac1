"""The forms that an MTP head comes in, each as a module with mlx-community's tensor names."""

import importlib
from typing import Any

from mlx import nn
from mlx_vlm.speculative.drafters.qwen3_5_mtp.config import Qwen3_5MTPConfig
from mlx_vlm.speculative.drafters.qwen3_5_mtp.qwen3_5_mtp import Qwen3_5MTPDraftModel

from paceline.engines.backends.protocol import Module
from paceline.engines.drafters.shape import group
from paceline.engines.drafters.source import DrafterSource, fill
from paceline.engines.models.base import LoadError

QWEN_TYPE = "qwen3_5_mtp"
OWN_TYPE, OWN_VERSION = "paceline_mtp", 1  # for other targets: the same names around their own decoder layer
OWN_FAMILIES = ("llama", "qwen2", "qwen3")


def mtp_module(config: dict[str, Any]) -> Module:
    """With its weights not yet loaded."""
    if config["model_type"] == QWEN_TYPE:
        return Qwen3_5MTPDraftModel(Qwen3_5MTPConfig.from_dict(config))
    if config.get("format_version") != OWN_VERSION:
        raise LoadError(
            f"its format_version is {config.get('format_version')}, and this release reads "
            f"{OWN_VERSION}. Use the release of Paceline that wrote it"
        )
    text = config["text_config"]
    if text["model_type"] not in OWN_FAMILIES:
        raise LoadError(
            f"its layer is of the {text['model_type']} architecture, not {', '.join(OWN_FAMILIES)}"
        )
    package = importlib.import_module(f"mlx_vlm.models.{text['model_type']}")
    settings, hidden = package.ModelConfig.from_dict(dict(text)), text["hidden_size"]
    norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    return group(
        fc=nn.Linear(2 * hidden, hidden, bias=False),
        layers=[package.language.TransformerBlock(settings)],
        **{name: nn.RMSNorm(hidden, settings.rms_norm_eps) for name in norms},
    )


def load_mtp_module(source: DrafterSource) -> Module:
    module, weights = mtp_module(source.config), source.weights
    if source.config["model_type"] == QWEN_TYPE:
        weights = module.sanitize(weights)  # stacks the experts, and adds 1 to norms under the Hub's `mtp.`
    fill(module, weights, source.config)
    return module
