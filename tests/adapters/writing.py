"""Random adapters in both formats, each with the logits of the model that NumPy merges it into."""

import json
import re
import shutil

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import dequantize_model
from safetensors.numpy import save_file

from paceline.engines.messages import AdapterSpec
from paceline.engines.models.base import Feed
from tests.support.architectures.libraries import forward, load
from tests.support.sweep import TOKENS

RANK = 4
LINEAR = r"layers.*(proj|\.w\d)$"


def spec(folder):
    return AdapterSpec(name=folder.name, path=str(folder))


def save(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    name = "adapter_model" if "peft_type" in config else "adapters"
    save_file(
        {key: np.ascontiguousarray(one, np.float32) for key, one in tensors.items()},
        folder / f"{name}.safetensors",
    )
    return folder


def _array(value):
    return np.array(value.astype(mx.float32))


def _factors(rng, weight, rank, scale):
    """Their scaled product is about a third as large as the weight."""
    a = rng.normal(0, 1, (*weight.shape[:-2], rank, weight.shape[-1]))
    return a, rng.normal(0, weight.std() / (3 * scale * rank**0.5), (*weight.shape[:-1], rank))


def _with_lengths(rng, weight):
    lengths = np.linalg.norm(weight, axis=1)
    magnitude = lengths * rng.uniform(0.7, 1.3, len(weight))
    return magnitude, weight * (magnitude / np.maximum(lengths, 1e-30))[:, None]


def write_mlx(folder, base, *, ends=False, dora=False, layers=0, seed=0):
    """mlx-lm's own classes choose the layers, and the tensors' names and shapes. Gives the merged model."""
    merged, trained = (dequantize_model(load(base)) for _ in range(2))
    merged.set_dtype(mx.float32)
    stated, rng, tensors = {"rank": RANK, "scale": 20.0, "dropout": 0.0}, np.random.default_rng(seed), {}
    trained.freeze()
    linear_to_lora_layers(getattr(trained, "language_model", trained), layers, stated, dora)
    if ends:
        keys = [name for name, _ in trained.named_modules() if name.endswith(("embed_tokens", "lm_head"))]
        linear_to_lora_layers(trained, 1, stated | {"keys": keys}, dora)
    modules, shapes = dict(merged.named_modules()), dict(tree_flatten(trained.trainable_parameters()))
    for name in sorted(key.removesuffix(".lora_a") for key in shapes if key.endswith(".lora_a")):
        weight = _array(modules[name].weight)
        a, b = _factors(rng, weight, RANK, 20)
        weight = weight + 20 * b @ a
        if dora:
            tensors[f"{name}.m"], weight = _with_lengths(rng, weight)
        modules[name].weight = mx.array(weight.astype(np.float32))
        pair = (b, a) if isinstance(modules[name], nn.Embedding) else (a.T, b.T) if a.ndim == 2 else (a, b)
        tensors[f"{name}.lora_a"], tensors[f"{name}.lora_b"] = pair
    assert all(shapes[name].shape == one.shape for name, one in tensors.items())
    kind = "dora" if dora else "lora"
    save(folder, {"fine_tune_type": kind, "num_layers": layers, "lora_parameters": stated}, tensors)
    return merged


def write_peft(folder, base, targets=LINEAR, *, scales=None, seed=0, **settings):
    """For a checkpoint with Hugging Face's names. `scales` has the rank and scale that the settings mean."""
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": RANK, "lora_alpha": 8} | settings
    weights = {name: _array(one) for name, one in mx.load(str(base / "model.safetensors")).items()}
    rng, tensors, turned = np.random.default_rng(seed), {}, config.get("fan_in_fan_out")
    for name in sorted(key.removesuffix(".weight") for key in weights if key.endswith(".weight")):
        weight, bias = weights[f"{name}.weight"], weights.get(f"{name}.bias")
        if name.endswith(tuple(config.get("modules_to_save", ()))):
            tensors[f"{name}.weight"] = weights[f"{name}.weight"] = weight * rng.uniform(
                0.5, 1.5, weight.shape
            )
        if not re.search(targets, name):
            continue
        rank, scale = (scales or {}).get(name.rpartition(".")[2], (RANK, 2))
        weight = weight.T if turned else weight
        a, b = _factors(rng, weight, rank, scale)
        weight = weight + scale * b @ a
        if config.get("use_dora"):
            tensors[f"{name}.lora_magnitude_vector"], weight = _with_lengths(rng, weight)
        if bias is not None and config.get("bias") == "lora_only":
            tensors[f"{name}.base_layer.bias"] = weights[f"{name}.bias"] = bias + rng.normal(
                0, 0.3, len(bias)
            )
        if config.get("lora_bias"):
            tensors[f"{name}.lora_B.bias"] = shift = rng.normal(0, 0.1, len(bias))
            weights[f"{name}.bias"] = weights[f"{name}.bias"] + scale * shift
        if "embed_tokens" in name:
            tensors |= {f"{name}.lora_embedding_A": b.T, f"{name}.lora_embedding_B": a.T}
        else:
            tensors |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
        weights[f"{name}.weight"] = weight.T if turned else weight
    save(folder, config, {f"base_model.model.{name}": one for name, one in tensors.items()})
    merged = shutil.copytree(base, folder.with_name(f"{folder.name}-merged"))
    rewrite(merged, weights)
    return load(merged)


def rewrite(folder, weights):
    """As transformers saves a checkpoint."""
    plain = {name: np.ascontiguousarray(one, np.float32) for name, one in weights.items()}
    save_file(plain, folder / "model.safetensors", {"format": "pt"})


def expected(model):
    return _array(forward(model, TOKENS[:12]))


def served(target, *names):
    """For each adapter, or None, all in the same passes: a prompt, a rejected draft, and single tokens."""
    tokens, states = mx.array(TOKENS[:12]), [target.new_state() for _ in names]
    for state, name in zip(states, names, strict=True):
        state.adapter = name and target.adapters[name]

    def run(fed, kept):
        feeds = [Feed(state, fed, state.length, fed.size, kept < fed.size) for state in states]
        logits = np.array(target.forward(feeds).logits).reshape(len(states), fed.size, -1)
        for state in states:
            state.trim(state.length - fed.size + kept)
        return logits[:, :kept]

    draft = mx.concatenate([tokens[7:10], tokens[:2]])
    return np.concatenate(
        [run(tokens[:7], 7), run(draft, 3), run(tokens[10:11], 1), run(tokens[11:], 1)], axis=1
    )
