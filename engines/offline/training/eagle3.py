"""An EAGLE-3 head in training, unrolled as it drafts. It is saved in speculators' layout."""

from typing import Any

import mlx.core as mx
import numpy as np

from paceline.config.checkpoint import Checkpoint
from paceline.engines.drafters.eagle3_weights import AUX_LAYERS, Eagle3Config, eagle3_module, open_module
from paceline.engines.drafters.shortlist import Shortlist
from paceline.engines.drafters.source import DrafterSource, Weights
from paceline.engines.models.base import Ends, LoadError
from paceline.engines.offline.training import start
from paceline.engines.offline.training.batches import Batch, Sight
from paceline.engines.offline.training.job import Job
from paceline.engines.offline.training.layers import Heads, Net, join
from paceline.engines.offline.training.ops import Ops
from paceline.engines.offline.training.student import Sample, trainable

_REACH = 3  # it learns of the latest token through attention alone, so a third of its heads begin on that
_FROZEN = ("embed_tokens.", "lm_head.", "d2t", "input_norm.", "fc_norm.")


def _new_shape(ends: Ends, job: Job) -> Eagle3Config:
    hidden, depth = ends.hidden_size, ends.layer_count
    width = 128 if hidden >= 2048 else 64 if hidden >= 512 else 32
    heads = 2 ** round(np.log2(max(hidden // width, 4)))
    layer = {
        "hidden_size": hidden,
        "intermediate_size": 2 * hidden,
        "num_hidden_layers": 1,
        "num_attention_heads": heads,
        "num_key_value_heads": min(heads, 8),
        "head_dim": width,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": job.spec.max_context,
    }
    taps = [min(2, depth), max(depth // 2, 1), max(depth - 1, 1)]
    own = {"transformer_layer_config": layer, AUX_LAYERS: taps, "norm_before_residual": True}
    return Eagle3Config.parse(own, depth)


def _config(
    shape: Eagle3Config, names: frozenset[str], block: int, job: Job, target: Checkpoint
) -> dict[str, Any]:
    rope = {"rope_type": "default"} | (shape.rope_scaling or {}) | {"rope_theta": shape.rope_theta}
    layer = {
        "model_type": "qwen3" if "layers.0.self_attn.q_norm.weight" in names else "llama",
        "hidden_size": shape.hidden_size,
        "intermediate_size": shape.intermediate_size,
        "hidden_act": "silu",
        "num_hidden_layers": 1,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "attention_bias": "layers.0.self_attn.o_proj.bias" in names,
        "rms_norm_eps": shape.eps,
        "rope_theta": shape.rope_theta,
        "rope_parameters": rope | {"partial_rotary_factor": shape.turned / shape.head_dim},
        "max_position_embeddings": shape.max_positions,
        "vocab_size": target.number("vocab_size"),
    }
    verifier = {"name_or_path": job.spec.model_id, "architectures": target.config.get("architectures") or []}
    return {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": block - 1}],
            "verifier": verifier,
        },
        "transformer_layer_config": layer,
        "target_hidden_size": shape.target_hidden_size,
        AUX_LAYERS: [tap + 1 for tap in shape.taps],
        "norm_before_residual": shape.norm_before_residual,
        "norm_before_fc": "input_norm.weight" in names,
        "fc_norm": "fc_norm.0.weight" in names,
        "norm_output": shape.feeds_normed,
    }


class Eagle3Student:
    logit_scale, logit_cap = 1.0, 0.0

    def __init__(self, job: Job, ends: Ends, earlier: DrafterSource | None, target: Checkpoint) -> None:
        self._new, self._fc_size = earlier is None, 1.0
        shape = Eagle3Config.parse(earlier.config, ends.layer_count) if earlier else _new_shape(ends, job)
        self.module = open_module(earlier, ends) if earlier else eagle3_module(shape)
        if shape.windows != (None,) or shape.interleaved or not shape.head_normed:
            raise LoadError(
                "only a head of one full-attention layer, with Llama's RoPE and a final norm, can be trained"
            )
        everything, block = trainable(self.module, {}), job.block_size or job.training.block_size
        self.frozen = {
            name: one.astype(mx.bfloat16) for name, one in everything.items() if name.startswith(_FROZEN)
        }
        self._own_head = (
            Shortlist(self.module.d2t, everything["lm_head.weight"]) if "d2t" in self.module else None
        )
        self._shape, self.taps = shape, shape.taps
        self.config = _config(shape, frozenset(everything), block, job, target)
        self._heads = Heads(shape.heads, shape.kv_heads, shape.head_dim, shape.rope())
        self.sight = Sight(block, None, shape.heads)
        self.learning_rate = 7e-4 * min(1024 / shape.hidden_size, 8) ** 0.5

    def keep_head(self, targets: Shortlist) -> Shortlist:
        """A head that it came with stays as it is."""
        tokens, rows = self._own_head or targets
        ids, size = np.array(tokens, np.int64), self.config["transformer_layer_config"]["vocab_size"]
        ids, rows = np.sort(ids), rows[mx.array(np.argsort(ids))]
        self.config["draft_vocab_size"] = len(ids)
        self.frozen["lm_head.weight"] = rows.astype(mx.bfloat16)
        self.frozen["d2t"] = mx.array(ids - np.arange(len(ids)))
        self.frozen["t2d"] = mx.array(np.bincount(ids, minlength=size)) > 0
        return Shortlist(mx.array(ids.astype(np.int32)), rows)

    def _inputs(self, features: mx.array) -> mx.array:
        """After the norms that some heads have before `fc`."""
        norms = [
            self.frozen[name] for name in sorted(self.frozen) if name.startswith(("input_norm.", "fc_norm."))
        ]
        if not norms:
            return features
        parts = zip(mx.split(features, len(norms), axis=1), norms, strict=True)
        return mx.concatenate(
            [self._ops.norm(x, one.astype(mx.float32), self._shape.eps) for x, one in parts], axis=1
        )

    def begin(self, sample: Sample, ends: Ends, ops: Ops) -> Weights:
        table = self.frozen.get("embed_tokens.weight")
        self._ops, self._embed = ops, ends.embed if table is None else table.__getitem__
        inputs = self._inputs(mx.array(sample.features))
        self._even = start.Whitener(ops, np.array(inputs))
        weights, features = trainable(self.module, self.frozen), self._even(inputs)
        if not self._new:  # trained at the size that suits the learning rate
            fc = self._even.unfold(weights["fc.weight"])
            self._fc_size = float(mx.sqrt(mx.mean(ops.matmul(features, fc.T) ** 2))) or 1.0
            return weights | {"fc.weight": fc / self._fc_size}

        width, evened = ends.hidden_size, np.array(features)
        constant = start.Constant(start.unit(start.random_matrix(sample.chance, width)), 0.4 * width**0.5)
        mean = evened.mean(axis=0)
        first = constant.projection(sample.chance, evened, mean / (mean @ mean + 1e-12))
        beside = start.Constant(np.pad(constant.direction, (width, 0)), constant.size)  # the embedding's half
        weights = start.first_weights(weights, sample, self._heads, beside, _REACH, nearest=0)
        return weights | {"fc.weight": mx.array(first)}

    def hidden(self, weights: Weights, batch: Batch) -> mx.array:
        net, shape = Net(self._ops, weights, self._heads, self._shape.eps), self._shape
        layer, own = net.layer(0), np.eye(len(batch.anchors), dtype=np.bool_)

        def pair(hidden: mx.array, tokens: mx.array) -> tuple[mx.array, mx.array]:
            """What attention reads, and what it adds to."""
            normed = layer.norm("hidden_norm", hidden)
            embedded = layer.norm("input_layernorm", self._embed(tokens).astype(mx.float32))
            return mx.concatenate(
                [embedded, normed], axis=1
            ), normed if shape.norm_before_residual else hidden

        features = net.linear("fc", self._even(self._inputs(batch.features))) * self._fc_size
        context = pair(features, mx.array(batch.following))
        seen, mask = layer.keys_values(context[0], self._heads.turn(batch.positions)), batch.visible
        y, x = (one[mx.array(batch.previous)] for one in context)  # the first step's pair is in the context
        outputs: list[mx.array] = []
        for step in range(self.sight.block - 1):
            turn = self._heads.turn(batch.anchors - 1 + step)
            if step:
                y, x = pair(outputs[-1] if shape.feeds_normed else x, mx.array(batch.tokens[:, step].copy()))
                seen, mask = join(seen, layer.keys_values(y, turn)), np.concatenate([mask, own], axis=1)
            x = x + layer.attention(y, turn, seen, mask)
            x = x + layer.mlp("mlp", layer.norm("post_attention_layernorm", x))
            outputs.append(net.norm("norm", x))
        return mx.stack(outputs, axis=1)

    def export(self, weights: Weights) -> Weights:
        return weights | {"fc.weight": self._even.fold(weights["fc.weight"] * self._fc_size)}


def new_student(job: Job, ends: Ends, earlier: DrafterSource | None, target: Checkpoint) -> Eagle3Student:
    return Eagle3Student(job, ends, earlier, target)
