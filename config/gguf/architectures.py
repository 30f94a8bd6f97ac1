"""The GGUF architectures that are served. A new one is a row here, its names, and its config."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from paceline.config.gguf import configs, drafters, tables, towers
from paceline.config.gguf.keys import Json, Keys
from paceline.config.gguf.parts import Table


class Architecture(NamedTuple):
    config: Callable[[Keys], Json]
    layer: Table  # after "blk.N."
    ends: Table = tables.ENDS
    layers: str = "model.layers"
    tower: towers.Kind | None = None  # with one, the language model is a part of a larger model
    overflows: bool = False  # its activations, or its attention scores, may not fit in float16


_QWEN35 = Architecture(configs.qwen3_5, tables.QWEN35, tower=towers.QWEN)
_GPT_OSS = Architecture(configs.gpt_oss, tables.GPT_OSS, overflows=True)

ARCHITECTURES = {
    "llama": Architecture(configs.llama, tables.LLAMA),
    "mistral3": Architecture(configs.mistral3, tables.LLAMA),
    "smollm3": Architecture(configs.smollm3, tables.LLAMA),
    "qwen2": Architecture(partial(configs.dense, family="qwen2"), tables.QWEN, overflows=True),
    "qwen3": Architecture(partial(configs.dense, family="qwen3"), tables.QWEN),
    "qwen3moe": Architecture(configs.qwen3_moe, tables.QWEN_MOE),
    "qwen35": _QWEN35,
    "qwen35moe": _QWEN35,
    "gemma3": Architecture(
        configs.gemma3, tables.GEMMA3, tables.GEMMA3_ENDS, tower=towers.GEMMA3, overflows=True
    ),
    "gemma4": Architecture(
        configs.gemma4, tables.GEMMA4, tables.GEMMA4_ENDS, tower=towers.GEMMA4, overflows=True
    ),
    "gpt-oss": _GPT_OSS,
    "gptoss": _GPT_OSS,  # Ollama's spelling
    "phi3": Architecture(configs.phi3, tables.PHI3),
    "lfm2": Architecture(configs.lfm2, tables.LFM2, tables.LFM2_ENDS),
    "dflash": Architecture(drafters.dflash, tables.DFLASH, tables.DFLASH_ENDS, "layers", overflows=True),
    "gemma4-assistant": Architecture(
        drafters.gemma4_assistant, tables.GEMMA4, tables.ASSISTANT_ENDS, overflows=True
    ),
    "eagle3": Architecture(drafters.eagle3, tables.EAGLE3, tables.EAGLE3_ENDS, "layers", overflows=True),
}
