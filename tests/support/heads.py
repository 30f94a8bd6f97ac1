"""Tiny random drafters in the layouts of speculators, SpecForge and llama.cpp, and their logits."""

import json

import gguf
import mlx.core as mx
import numpy as np

from paceline.engines.drafters.base import Asking
from paceline.engines.loop.sampling import Sampler
from paceline.engines.messages import Sampling
from tests.support import architectures
from tests.support import checkpoints as made
from tests.support.vocabulary import write_tokenizer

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


def write_block(folder, markov=None, **changes):
    """A DFlash drafter in speculators' layout; with the type of a `markov` head, a DSpark."""
    layer = LAYER | {"model_type": "qwen3", "num_hidden_layers": 2, "sliding_window": 600}
    layer |= {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True}
    config = {
        "speculators_model_type": "dspark" if markov else "dflash",
        "transformer_layer_config": layer,
        "draft_vocab_size": len(KEPT),
        "aux_hidden_state_layer_ids": [1, 2, 4],
        "block_size": 5,
        "mask_token_id": 511,
    }
    shapes = {"fc.weight": (64, 192), "hidden_norm.weight": (64,), "norm.weight": (64,)}
    for index in range(2):
        shapes |= made.dense_layer_shapes(layer, f"layers.{index}.", head_norms=True)
    if markov:
        config |= {"markov_rank": 32, "markov_head_type": markov, "enable_confidence_head": True}
        own = {"markov_w1.weight": (512, 32), "markov_w2.weight": (len(KEPT), 32)}
        own |= {"gate_proj.weight": (32, 96), "gate_proj.bias": (32,)} if markov == "gated" else {}
        own |= {"joint_proj.weight": (96, 128), "joint_proj.bias": (96,)} if markov == "rnn" else {}
        shapes |= {f"markov_head.{name}": shape for name, shape in own.items()}
        shapes |= {"confidence_head.proj.weight": (1, 96), "confidence_head.proj.bias": (1,)}
    weights = made.random_weights(shapes, mx.float32, "block") | narrow_head()
    if markov:
        weights["markov_head.markov_w1.weight"] *= 8
    return made.save(folder, config | changes, weights)


def write_assistant(folder, dtype=mx.float32, **changes):
    """A Gemma 4 and its assistant."""
    from mlx_vlm.speculative.drafters import gemma4_assistant as library

    target = architectures.write("gemma4_text", folder / "gemma", dtype, enable_moe_block=False)
    text = made.read_config(target) | {"hidden_size": 32, "num_hidden_layers": 2, "num_kv_shared_layers": 0}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "use_double_wide_mlp": False}
    text["layer_types"] = ["sliding_attention", "full_attention"]
    config = {"model_type": "gemma4_assistant", "backbone_hidden_size": 64, "text_config": text} | changes
    config |= {"num_centroids": 16, "centroid_intermediate_top_k": 4}
    model = library.Model(library.ModelConfig.from_dict(json.loads(json.dumps(config))))
    weights = made.random_weights(made.shapes_of(model), mx.float32, "assistant")
    weights |= {name: one / 4 for name, one in weights.items() if name.endswith("q_norm.weight")}
    weights |= {name: one + 1 for name, one in weights.items() if name.endswith("layer_scalar")}
    if changes.get("use_ordered_embeddings"):
        weights["masked_embedding.token_ordering"] = mx.array(np.random.default_rng(0).permutation(512))
    return target, made.save(folder / "assistant", config, weights)


def write_nextn(folder, family, dtype=mx.float32):
    """A model that holds its MTP head as one more layer, as on the Hub."""
    more = {"index_topk": 1024} if family in ("glm_moe_dsa", "deepseek_v32") else {}
    deeper = architectures.write(family, folder / "deeper", dtype, num_hidden_layers=3, **more)
    shapes = {f"{name}.weight": (64,) for name in ("enorm", "hnorm", "shared_head.norm")}
    own = made.random_weights(shapes | {"eh_proj.weight": (64, 128)}, dtype, "nextn")
    weights = weights_of(deeper)
    if family != "glm_moe_dsa":  # the others repeat the model's ends
        own |= {"embed_tokens.weight": weights["model.embed_tokens.weight"]}
        own |= {"shared_head.head.weight": weights["lm_head.weight"]}
    weights |= {f"model.layers.2.{name}": array for name, array in own.items()}
    for name in [name for name in weights if "switch_mlp" in name]:
        apart = enumerate(weights.pop(name))
        weights |= {name.replace("switch_mlp", f"experts.{index}"): array for index, array in apart}
    config = made.read_config(deeper) | {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}
    write_tokenizer(made.save(folder / family, config, weights))
    return folder / family
