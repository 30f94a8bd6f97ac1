"""LoRA adapters in mlx-lm's and PEFT's formats, as their folders describe them. No weights are read."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from paceline.config.checkpoint import Checkpoint, Tensor, check_name, read_object, read_tensors
from paceline.config.errors import CheckpointError

CONFIG = "adapter_config.json"
_MLX_FILE, _PEFT_FILE = "adapters.safetensors", "adapter_model.safetensors"

# `weight` and `bias` take the place of the layer's own. `shift` is added, with the scale of the product.
Role = Literal["a", "b", "magnitude", "weight", "bias", "shift"]
_MLX_ROLES: dict[str, Role] = {"lora_a": "a", "lora_b": "b", "m": "magnitude"}
_PEFT_ROLES: dict[str, Role] = {
    "lora_A.weight": "a",
    "lora_B.weight": "b",
    "lora_B.bias": "shift",
    "lora_embedding_A": "a",
    "lora_embedding_B": "b",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
    "base_layer.weight": "weight",
    "base_layer.bias": "bias",
    "weight": "weight",
    "bias": "bias",
}
# PEFT's settings that are honoured, that show in the tensors, or that matter only in training. Any other
# must be off, so that a variant which is newer than this list is refused.
_PEFT_KEYS = re.compile(
    r"r|lora_(alpha|bias|dropout)|use_(rslora|dora)|(rank|alpha|layers)_pattern|fan_in_fan_out|bias"
    r"|(target|exclude)_modules|modules_to_save|layers_to_transform|ensure_weight_tying|init_lora_weights"
    r"|peft_(type|version)|task_type|auto_mapping|base_model_name_or_path|revision|inference_mode"
    r"|megatron_(core|config)|qalora_group_size|(eva|loftq|corda|runtime)_config"
)
_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")  # of PEFT's initialisations
_PANEL = 32  # the CPU kernels pad a rank to a multiple of this
_LAYER = re.compile(r"(?:^|\.)(?:layers|h|blocks)\.(\d+)\.")
_TOWER = re.compile(r"vision|visual|audio")


@dataclass(frozen=True)
class Tuned:
    """What an adapter holds for one layer of the model."""

    tensors: dict[Role, Tensor]
    scale: float
    sizes: tuple[int, ...]  # of the layer's input and output; empty if only its bias changes


@dataclass(frozen=True)
class AdapterFolder:
    file: Path
    peft: bool  # its layers have Hugging Face's names, and not those of mlx-lm's modules
    layers: dict[str, Tuned]
    tied: bool = True  # a change of the embedding table also changes a head that shares it


def _number(value: object, key: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError(f"its {CONFIG} gives no number for {key}")
    return value


def _by_layer(tensors: list[Tensor], roles: dict[str, Role]) -> dict[str, dict[Role, Tensor]]:
    layers: dict[str, dict[Role, Tensor]] = {}
    for tensor in tensors:
        name = tensor.name.removeprefix("base_model.model.")
        end = next((end for end in roles if name.endswith(f".{end}")), None)
        if end is None:
            raise ValueError(f"its tensor {tensor.name} is no part of a LoRA or a DoRA")
        layers.setdefault(name.removesuffix(f".{end}"), {})[roles[end]] = tensor
    if not layers:
        raise ValueError("it holds no tensors")
    return layers


def _sizes(name: str, own: dict[Role, Tensor], rank: float, *, peft: bool, dora: bool) -> tuple[int, ...]:
    if "weight" in own and len(own["weight"].shape) != 2:
        raise ValueError(f"it replaces {name} (modules_to_save), and only a matrix can be replaced")
    if own.keys() <= {"weight", "bias"}:
        return own["weight"].shape[::-1] if "weight" in own else ()
    if not own.keys() >= {"a", "b"}:
        raise ValueError(f"it lacks one of the two matrices for {name}")
    if dora != ("magnitude" in own):
        raise ValueError(f"its {CONFIG} and its tensors for {name} disagree on whether it is a DoRA")
    a, b = own["a"].shape, own["b"].shape
    if len(a) != len(b) or len(a) not in ((2,) if peft else (2, 3)) or a[:-2] != b[:-2] or 0 in a + b:
        raise ValueError(f"its matrices for {name} are not those of a linear layer")
    if not peft and len(a) == 2:  # mlx-lm turns all but an expert's
        a, b = a[::-1], b[::-1]
    if not a[-2] == b[-1] == rank:
        raise ValueError(f"its {CONFIG} gives {name} a rank of {rank}, and its tensors have {a[-2]}")
    return a[-1], b[-2]


def _read_mlx(file: Path, config: dict[str, Any]) -> AdapterFolder:
    usual = "dora" if config.get("use_dora") else "lora"  # as mlx-lm said it before it had fine_tune_type
    if (kind := config.get("fine_tune_type", usual)) not in ("lora", "dora"):
        raise ValueError(f"its fine_tune_type is {kind}, not lora or dora: merge it with mlx_lm.fuse")
    stated = stated if isinstance(stated := config.get("lora_parameters"), dict) else {}
    scale, rank = (_number(stated.get(key), f"lora_parameters.{key}") for key in ("scale", "rank"))
    layers = {
        name: Tuned(own, scale, _sizes(name, own, rank, peft=False, dora=kind == "dora"))
        for name, own in _by_layer(read_tensors(file), _MLX_ROLES).items()
    }
    return AdapterFolder(file, False, layers)


def _for_layer(config: dict[str, Any], key: str, exceptions: str, name: str) -> float:
    """The first pattern that matches the end of the layer's name wins, as in PEFT."""
    try:
        patterns = dict(config.get(exceptions) or {})
        found = [value for one, value in patterns.items() if re.fullmatch(rf"(.*\.)?({one})", name)]
    except (re.error, TypeError, ValueError):
        raise ValueError(f"its {exceptions} is not a table of regular expressions") from None
    return _number(found[0], exceptions) if found else _number(config.get(key), key)


def _read_peft(file: Path, config: dict[str, Any]) -> AdapterFolder:
    if (kind := config.get("peft_type")) != "LORA":
        raise ValueError(f"its peft_type is {kind}, and only LORA is supported")
    if (task := config.get("task_type")) not in (None, "CAUSAL_LM"):
        raise ValueError(f"its task_type is {task}, and only CAUSAL_LM is supported")
    if (start := config.get("init_lora_weights")) not in _KEEP_THE_BASE:
        raise ValueError(
            f"with init_lora_weights={start} it may have been trained on changed weights: "
            "have PEFT convert it to a plain LoRA"
        )
    if unknown := [key for key, value in config.items() if value and not _PEFT_KEYS.fullmatch(key)]:
        raise ValueError(f"its setting {unknown[0]} is not supported: merge it into the model instead")
    layers, dora = {}, bool(config.get("use_dora"))
    for name, own in _by_layer(read_tensors(file), _PEFT_ROLES).items():
        rank = _for_layer(config, "r", "rank_pattern", name)
        sizes = _sizes(name, own, rank, peft=True, dora=dora)
        if dora and "a" in own and own["a"].name.endswith("embedding_A"):
            raise ValueError(f"use_dora is not supported on the embedding table {name}")
        divisor = math.sqrt(max(rank, 1)) if config.get("use_rslora") else max(rank, 1)
        layers[name] = Tuned(own, _for_layer(config, "lora_alpha", "alpha_pattern", name) / divisor, sizes)
    return AdapterFolder(file, True, layers, tied=bool(config.get("ensure_weight_tying")))


def read_adapter(folder: Path) -> AdapterFolder:
    check_name(folder)
    try:
        if not folder.is_dir():
            raise ValueError("it is a file, not a folder" if folder.exists() else "there is no such folder")
        if not (folder / CONFIG).is_file():
            raise ValueError(f"it has no {CONFIG}, which mlx-lm and PEFT write beside the weights")
        config = read_object(folder / CONFIG)
        file = folder / (_PEFT_FILE if (peft := "peft_type" in config) else _MLX_FILE)
        if file.is_file():
            return (_read_peft if peft else _read_mlx)(file, config)
        if (folder / "adapter_model.bin").exists():
            raise ValueError("adapter_model.bin is a pickle, which could run code: save it as safetensors")
        raise ValueError(f"it has no {file.name}")
    except CheckpointError:
        raise
    except ValueError as error:
        raise CheckpointError(f"{folder} cannot be used as an adapter: {error}") from None
    except OSError as error:
        raise CheckpointError(f"{error.filename or folder}: {error.strerror}") from None


def _misfit(adapter: AdapterFolder, model: Checkpoint) -> str | None:
    """What the headers show. Only the worker knows where a layer of another name belongs."""
    stored = {tensor.name: tensor for tensor in model.tensors}
    depth = model.number("num_hidden_layers", "n_layer")
    layers = {name: one.sizes for name, one in adapter.layers.items() if not _TOWER.search(name)}
    for name, sizes in layers.items():
        if (own := stored.get(f"{name}.weight")) is None:
            if depth and (number := _LAYER.search(name)) and int(number[1]) >= depth:
                return f"it changes {name}, and the model has {depth} layers"
        elif sizes and len(own.shape) > 1:
            if f"{name}.scales" in stored:  # its columns are packed
                fits = own.shape[-2] in sizes
            else:
                packed = not model.gguf and own.size < 2 * own.values
                fits = packed or sorted(own.shape[-2:]) == sorted(sizes)
            if not fits:
                return f"its {name} is {sizes[1]} by {sizes[0]}, and the model's is not"
    widths = {size for sizes in layers.values() for size in sizes}
    if (
        widths
        and model.hidden_size
        and model.hidden_size not in widths
        and not any(f"{name}.weight" in stored for name in layers)
    ):
        return f"none of its layers has the model's width of {model.hidden_size}"
    return None


def _held_bytes(layer: Tuned) -> int:
    """All but a whole weight is held in float32."""
    total = sum(one.size if role == "weight" else 4 * one.values for role, one in layer.tensors.items())
    if (a := layer.tensors.get("a")) and len(a.shape) == 2:
        total += 4 * layer.sizes[0] * (-(a.values // layer.sizes[0]) % _PANEL)
    return total


def adapter_bytes(folder: Path, model: Checkpoint) -> int:
    """In a worker. Raises CheckpointError if it is no adapter, or cannot be this model's."""
    adapter = read_adapter(folder)
    if reason := _misfit(adapter, model):
        raise CheckpointError(f"the adapter {folder} is for another model than {model.path.name}: {reason}")
    return sum(map(_held_bytes, adapter.layers.values()))
