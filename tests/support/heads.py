"""Tiny random drafters in the layouts of speculators, SpecForge and llama.cpp, and a way to see their logits."""

import gguf
import mlx.core as mx
import numpy as np

from paceline.engines.drafters.base import Asking
from paceline.engines.loop.sampling import Sampler
from paceline.engines.messages import Sampling
from tests.support import checkpoints as made

LAYER = {key: made.DENSE[key] for key in made.DENSE if key not in ("eos_token_id", "num_hidden_layers")}
LAYER |= {"model_type": "llama", "num_hidden_layers": 1, "rope_theta": 3000.0, "hidden_act": "silu"}
KEPT = np.sort(np.random.default_rng(0).permutation(480)[:256])  # the tokens of a narrow head
GGUF_SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
}
GGUF_LAYER = {
    "input_layernorm": "attn_norm",
    "hidden_norm": "attn_norm_2",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"self_attn.{name}_norm": f"attn_{name}_norm" for name in "qk"},
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
}


def weights_of(folder):
    return mx.load(str(folder / "model.safetensors"))


def narrow_head():
    head = made.random_weights({"lm_head.weight": (len(KEPT), 64)}, mx.float32, "own")
    return head | {"d2t": mx.array(KEPT - np.arange(len(KEPT))), "t2d": mx.array(np.isin(range(512), KEPT))}


def write_eagle3(folder, layers=1, extra=None, **changes):
    """In speculators' layout. `extra` has the shapes of further tensors."""
    layer = LAYER | {"num_hidden_layers": layers}
    config = {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "transformer_layer_config": layer,
        "draft_vocab_size": len(KEPT),
        "eagle_aux_hidden_state_layer_ids": [1, 2, 4],
    }
    shapes = {"fc.weight": (64, 192), "norm.weight": (64,), "layers.0.hidden_norm.weight": (64,)}
    for index in range(layers):
        shapes |= made.dense_layer_shapes(layer, f"layers.{index}.", head_norms=False)
    for name in (f"layers.0.self_attn.{part}_proj.weight" for part in "qkv"):
        shapes[name] = (shapes[name][0], 128)
    weights = made.random_weights(shapes | (extra or {}), mx.float32, "eagle3") | narrow_head()
    return made.save(folder, config | changes, weights)


def write_gguf(path, architecture, metadata, tensors):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in metadata.items():
        name = key if key.startswith("tokenizer") else f"{architecture}.{key}"
        writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for name, array in tensors.items():
        writer.add_tensor(name, np.array(array))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def as_gguf(folder, path, architecture, ends, metadata):
    """A drafter in speculators' layout, as llama.cpp's converter writes it. `ends` has GGUF's other names."""
    layer, tensors = made.read_config(folder)["transformer_layer_config"], {"d2t": KEPT}
    for name, array in weights_of(folder).items():
        stem, _, last = name.rpartition(".")
        if name.startswith("layers."):
            _, index, part = stem.split(".", 2)
            if architecture == "eagle3" and part.endswith(("q_proj", "k_proj")):  # halves become pairs
                array = (
                    array.reshape(-1, 2, layer["head_dim"] // 2, array.shape[1]).swapaxes(1, 2).flatten(0, 2)
                )
            tensors[f"blk.{index}.{GGUF_LAYER[part]}.{last}"] = array
        elif stem:
            tensors[f"{({'norm': 'output_norm', 'lm_head': 'output'} | ends).get(stem, stem)}.{last}"] = array
    return write_gguf(
        path, architecture, {key: layer[own] for key, own in GGUF_SIZES.items()} | metadata, tensors
    )


def asking(rig, tokens, features):
    """For the rig's drafter, which is given these hidden states."""
    (drafter,) = rig.engine.drafters
    (session := drafter.start()).features.add(list(mx.split(features, len(drafter.taps), axis=1)))
    return [Asking(session, tokens, Sampler(rig.engine.target.backend, Sampling(), []))]


def logits_of(rig, tokens, features, depth=3):
    (steps,) = rig.engine.drafters[0].steps(asking(rig, tokens, features), depth)
    return np.concatenate([logits for logits, _ in steps])


class Greedy:
    """A sampler for mlx-vlm's drafters that keeps the logits."""

    def __init__(self):
        self.seen = []

    def __call__(self, logits):
        self.seen.append(np.array(logits).reshape(-1))
        return mx.argmax(logits, axis=-1)
