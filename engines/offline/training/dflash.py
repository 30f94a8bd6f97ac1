"""A DFlash drafter in training. All blocks go in one pass; each sees the context before it, and itself."""

from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np

from paceline.config.checkpoint import Checkpoint
from paceline.engines.drafters.dflash import open_module
from paceline.engines.drafters.dflash_config import DFlashConfig
from paceline.engines.drafters.dflash_weights import dflash_module
from paceline.engines.drafters.source import DrafterSource, Weights
from paceline.engines.models.base import Ends, LoadError
from paceline.engines.offline.training import start
from paceline.engines.offline.training.batches import Batch, Mask, Sight
from paceline.engines.offline.training.job import Job
from paceline.engines.offline.training.layers import Heads, Net, join
from paceline.engines.offline.training.ops import Ops
from paceline.engines.offline.training.student import Sample, trainable

_TAPS = 3
# A window bounds the cost of a step and of a draft, and makes a long context look like a short one.
_WINDOW = 256
_MASK_CANDIDATES = 512


def new_config(ends: Ends, job: Job) -> dict[str, Any]:
    hidden, layers = ends.hidden_size, job.layers or job.training.layers or 1
    width = 128 if hidden >= 2048 else 64 if hidden >= 512 else 32
    heads = max(hidden // width, 8)
    first, last = (1, ends.layer_count - 3) if ends.layer_count >= 8 else (0, ends.layer_count - 1)
    taps = sorted({round(tap) for tap in np.linspace(first, last, max(_TAPS, layers)).tolist()})
    return {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "dflash_config": {
            "block_size": job.training.block_size,
            "mask_token_id": ends.vocab_size - 1,
            "target_layer_ids": taps,
        },
        "hidden_size": hidden,
        "intermediate_size": 2 * hidden,
        "hidden_act": "silu",
        "attention_bias": False,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": max(count for count in range(1, heads // 3 + 1) if heads % count == 0),
        "head_dim": width,
        "layer_types": ["sliding_attention"] * layers,
        "sliding_window": _WINDOW,
        "use_sliding_window": True,
        "is_causal": True,  # so a draft's beginning is the same at whatever width the governor asks
        "rms_norm_eps": 1e-6,
        "rope_parameters": {"rope_theta": 10000, "rope_type": "default"},
        "max_position_embeddings": job.spec.max_context,
        "num_target_layers": ends.layer_count,
        "vocab_size": ends.vocab_size,
    }


class DFlashStudent:
    def __init__(self, job: Job, ends: Ends, earlier: DrafterSource | None) -> None:
        self._new, self._fc_size = earlier is None, 1.0
        if earlier is None:
            self.config = new_config(ends, job)
            shape = DFlashConfig.parse(self.config, ends.layer_count)
            self.module = dflash_module(shape, ends.vocab_size)
        else:
            self.module = open_module(earlier, ends)
            shape = DFlashConfig.parse(earlier.config, ends.layer_count)
            # A GGUF file leaves out some of what z-lab's loader needs.
            needed = ("model_type", "max_position_embeddings", "num_target_layers", "vocab_size")
            self.config = {key: value for key, value in new_config(ends, job).items() if key in needed}
            self.config |= {key: value for key, value in earlier.config.items() if value is not None}
            self.config["head_dim"] = shape.head_dim
        if shape.conv_taps:
            raise LoadError("it is a DFlash2, whose convolutions and selector cannot be trained here")
        if (
            shape.anchor_drafts
            or {"lm_head", "embed_tokens"} & self.module.keys()
            or "transformer_layer_config" in self.config
        ):
            raise LoadError(
                "it is in speculators' layout, or has ends of its own, and cannot be trained here"
            )
        causal = shape.causal if job.spec.draft_causal is None else job.spec.draft_causal
        self._shape = replace(shape, block_size=job.block_size or shape.block_size, causal=causal)
        self._heads = Heads(shape.heads, shape.kv_heads, shape.head_dim, shape.rope())
        self.frozen: Weights = {}
        self.taps, self.logit_scale, self.logit_cap = shape.taps, shape.logit_scale, shape.logit_cap
        window = None if None in shape.windows else max(one or 0 for one in shape.windows)
        self.sight = Sight(self._shape.block_size, window, shape.heads)
        # Adam moves every weight alike, so a wider layer needs a lower rate.
        self.learning_rate = 4e-4 * min(1024 / shape.hidden_size, 8) ** 0.5

    def begin(self, sample: Sample, ends: Ends, ops: Ops) -> Weights:
        self._ends, self._ops, self._even = ends, ops, start.Whitener(ops, sample.features)
        weights, features = trainable(self.module, {}), self._even(mx.array(sample.features))
        if self._new:
            weights = self._first(weights, sample, np.array(features))
        else:  # a norm follows, so the matrix can be brought to the size that suits the learning rate
            fc = self._even.unfold(weights["fc.weight"])
            self._fc_size = float(mx.sqrt(mx.mean(ops.matmul(features, fc.T) ** 2))) or 1.0
            weights["fc.weight"] = fc / self._fc_size
        shape = self._shape
        own = {
            "block_size": shape.block_size,
            "mask_token_id": shape.mask_token,
            "target_layer_ids": [*shape.taps],
        }
        self.config["dflash_config"] = (self.config.get("dflash_config") or {}) | own
        self.config |= {"block_size": shape.block_size} | (
            {} if shape.causal is None else {"is_causal": shape.causal}
        )
        return weights

    def _first(self, shapes: Weights, sample: Sample, features: np.ndarray[Any, Any]) -> Weights:
        # The last tokens are rarely used, but some are padding whose rows are nearly zero.
        last = np.arange(
            max(0, self._ends.vocab_size - _MASK_CANDIDATES), self._ends.vocab_size, dtype=np.int32
        )
        rows = np.array(self._ends.embed(mx.array(last)).astype(mx.float32))
        usual = np.linalg.norm(sample.embeddings, axis=1).mean()
        oddness = np.abs(np.log(np.linalg.norm(rows, axis=1) / usual + 1e-9)) + np.isin(last, sample.used)
        chosen = int(oddness.argmin())
        self._shape = replace(self._shape, mask_token=int(last[chosen]))

        inputs = np.concatenate([sample.embeddings, np.tile(rows[chosen], (len(features) // 3 + 1, 1))])
        reader = start.constant_reader(start.normed(inputs))
        constant = start.Constant(
            start.unit(reader), min(1 / float(np.linalg.norm(reader)), 0.6 * len(reader) ** 0.5)
        )
        mean = features.mean(axis=0)
        fc = constant.projection(sample.chance, features, mean / (mean @ mean + 1e-12))
        weights = start.first_weights(shapes, sample, self._heads, constant, self.sight.block + 1)
        return weights | {"fc.weight": mx.array(fc)}

    def _mask(self, batch: Batch, window: int | None) -> Mask:
        block, count = self.sight.block, len(batch.anchors)
        context, own = np.repeat(batch.visible, block, axis=0), np.ones((block, block), np.bool_)
        if window is not None:
            context &= (batch.anchors[:, None] + np.arange(block)).reshape(-1, 1) - window < batch.positions
            own = np.triu(own, 1 - window)
        if window is not None if self._shape.causal is None else self._shape.causal:
            own = np.tril(own)
        return np.concatenate([context, np.kron(np.eye(count, dtype=np.bool_), own)], axis=1)

    def hidden(self, weights: Weights, batch: Batch) -> mx.array:
        shape, net = self._shape, Net(self._ops, weights, self._heads, self._shape.eps)
        context = net.norm("hidden_norm", net.linear("fc", self._even(batch.features)))
        tokens = np.full_like(batch.tokens, shape.mask_token)
        tokens[:, 0] = batch.tokens[:, 0]
        x = self._ends.embed(mx.array(tokens.ravel())).astype(mx.float32) * shape.embedding_scale
        earlier = self._heads.turn(batch.positions)
        turn = self._heads.turn(
            (batch.anchors[:, None] + np.arange(shape.block_size)).astype(np.int32).ravel()
        )
        masks = {window: self._mask(batch, window) for window in {*shape.windows}}
        for index, window in enumerate(shape.windows):
            layer = net.layer(index)
            y = layer.norm("input_layernorm", x)
            seen = join(layer.keys_values(context, earlier), layer.keys_values(y, turn))
            x = x + layer.attention(y, turn, seen, masks[window])
            x = x + layer.mlp("mlp", layer.norm("post_attention_layernorm", x))
        return net.norm("norm", x).reshape(*tokens.shape, -1)[:, 1:]

    def export(self, weights: Weights) -> Weights:
        return weights | {"fc.weight": self._even.fold(weights["fc.weight"] * self._fc_size)}


def new_student(job: Job, ends: Ends, earlier: DrafterSource | None, target: Checkpoint) -> DFlashStudent:
    return DFlashStudent(job, ends, earlier)
