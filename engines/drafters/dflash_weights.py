"""A DFlash checkpoint's tensors as a module, under z-lab's names. It has no forward of its own."""

import mlx.core as mx
from mlx import nn

from paceline.engines.backends.protocol import Module
from paceline.engines.drafters.dflash_config import DFlashConfig
from paceline.engines.drafters.shape import group, linear


def _layer(config: DFlashConfig) -> Module:
    layer, hidden = config.layer(), config.hidden_size
    for name in ("attention_conv", "mlp_conv") if config.conv_taps else ():
        layer[name] = group(
            base_kernel=mx.zeros((2, config.conv_taps, hidden)),
            kernel_projection=linear(hidden, 2 * config.conv_taps * hidden // config.conv_group),
        )
    return layer


def dflash_module(config: DFlashConfig, vocab_size: int) -> Module:
    hidden = config.hidden_size
    module = group(
        fc=linear(len(config.taps) * hidden, hidden),
        hidden_norm=nn.RMSNorm(hidden, config.eps),
        layers=[_layer(config) for _ in config.windows],
        norm=nn.RMSNorm(hidden, config.eps),
    )
    if config.selector_rank:
        module.candidate_selector = group(
            hidden_projection=linear(hidden, config.selector_rank),
            predecessor_codebook=mx.zeros((vocab_size, config.selector_rank)),
            successor_codebook=mx.zeros((vocab_size, config.selector_rank)),
        )
    return module
