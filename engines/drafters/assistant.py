"""Gemma 4's assistant: a small Gemma with no cache, whose layers attend to the target's keys and values.

It reads those of the target's last sliding and last full layer, from one position for the whole draft.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx_lm.models import gemma4_text

from paceline.engines.backends.hooks import intercept
from paceline.engines.backends.protocol import Backend, Heads, KeyValues, Module, Rows, Span
from paceline.engines.drafters.base import Asking, Proposal, Session, working_dtype
from paceline.engines.drafters.chain import Steps, draw, proposal_of
from paceline.engines.drafters.features import Features
from paceline.engines.drafters.shape import group, linear
from paceline.engines.drafters.source import DrafterSource, check_pairing, fill
from paceline.engines.messages import EngineSpec
from paceline.engines.models import settings
from paceline.engines.models.base import FINAL, Ends, LoadError, join, tensors

_PLAIN = {"hidden_size_per_layer_input": 0, "enable_moe_block": False, "use_double_wide_mlp": False}


class Assistant:
    kind = "mtp"
    taps: tuple[int, ...] = (FINAL,)
    depth = 15

    def __init__(
        self, name: str, identity: str, module: Module, clusters: int, ends: Ends, backend: Backend
    ) -> None:
        """It scores the tokens of so many clusters, if its tokens are in clusters."""
        self.name, self.identity, self._ends, self._backend = name, identity, ends, backend
        self._module, self._clusters, self._stored = module, clusters, module.model.norm.weight.dtype
        self._dtype = working_dtype(ends, self._stored)
        self.weight_bytes = sum(array.nbytes for array in tensors(module.parameters()).values())
        self.token_bytes = ends.hidden_size * self._stored.size
        if (lent := ends.last_heads()) is None:  # the target is only sketched
            return
        for layer in module.model.layers:
            if (heads := lent.get((own := layer.self_attn).is_sliding)) is None:
                raise LoadError(
                    f"it reads the keys of a {layer.layer_type} layer, and the model lends none, so it was "
                    "made for another model"
                )
            check_pairing(
                head_dim=(own.head_dim, heads.key_dim), num_key_value_heads=(own.n_kv_heads, heads.kv_heads)
            )
            intercept(own, partial(self._attend, own, heads._replace(heads=own.n_heads, scale=own.scale)))
        self._running = backend.adopt(module)

    def start(self) -> Session:
        return Session(Features(lambda hidden: hidden.astype(self._stored)), [])

    def catch_up(self, session: Session, tokens: list[int], most: int) -> None:
        """It is never behind."""

    def _attend(
        self,
        own: Module,
        heads: Heads,
        call: Callable[..., Any],
        x: mx.array,
        *unused: object,
        shared_kv: Sequence[KeyValues],
        offset: Rows,
    ) -> tuple[mx.array, None, None]:
        """In place of a layer's attention, on [sequences, 1, width]."""
        queries = own.q_norm(own.q_proj(x).reshape(len(x), heads.heads, 1, -1))
        y = self._backend.attend(heads, own.rope(queries, offset=offset.positions), (), offset, shared_kv)
        return own.o_proj(y.reshape(len(x), 1, -1)), None, None

    def _logits(self, x: mx.array) -> mx.array:
        module, table = self._module, self._module.model.embed_tokens
        if "masked_embedding" not in module:
            return mx.array(module.lm_head(x) if "lm_head" in module else table.as_linear(x), mx.float32)
        scores = module.masked_embedding.centroids(x).astype(mx.float32)
        members = module.masked_embedding.token_ordering.reshape(scores.shape[1], -1)
        tokens = members[self._backend.top(scores, self._clusters)[0]].flatten(1)
        own = (table(tokens).astype(mx.float32) @ x.astype(mx.float32)[..., None])[..., 0]
        return mx.put_along_axis(mx.full((len(x), members.size), -mx.inf), tokens, own, axis=1)

    def steps(self, asking: Sequence[Asking], depth: int) -> list[Steps]:
        sessions, module = [one.session for one in asking], self._module
        ends = [session.features.length for session in sessions]
        hidden = join([one.features.rows(end - 1, end) for one, end in zip(sessions, ends, strict=True)])
        rows = Rows([Span(at, 1, end + sessions[at].shift) for at, end in enumerate(ends)])
        targets = [session.target for session in sessions if session.target]

        def advance(step: int, ids: mx.array) -> mx.array:
            nonlocal hidden
            embedded = self._ends.embed(ids).astype(self._dtype) * self._ends.hidden_size**0.5
            with self._running():
                x = module.pre_projection(mx.concatenate([embedded, hidden.astype(self._dtype)], axis=1))[
                    :, None
                ]
                for layer in module.model.layers:
                    lent = [target.last_entries(sliding=layer.self_attn.is_sliding) for target in targets]
                    x = layer(x, shared_kv=lent, offset=rows)[0]
                x = module.model.norm(x[:, 0])
                hidden = module.post_projection(x)
                return self._logits(x)

        return draw(asking, depth, advance)

    def propose(self, asking: Sequence[Asking], depth: int) -> list[Proposal]:
        return [proposal_of(self._backend, own) for own in self.steps(asking, depth)]


def open_module(source: DrafterSource, ends: Ends) -> Module:
    config, weights, stated = source.config, dict(source.weights), source.config["text_config"]
    check_pairing(
        hidden_size=(config["backbone_hidden_size"], ends.hidden_size),
        vocab_size=(stated.get("vocab_size"), ends.vocab_size),
    )
    text = settings.normalise(stated, settings.consult(stated), (), complete=False)
    layers, hidden = text["num_hidden_layers"], text["hidden_size"]
    args = gemma4_text.ModelArgs.from_dict(text | _PLAIN | {"num_kv_shared_layers": layers})
    module = group(
        model=group(
            embed_tokens=nn.Embedding(ends.vocab_size, hidden),
            layers=[gemma4_text.DecoderLayer(args, index) for index in range(layers)],
            norm=nn.RMSNorm(hidden, args.rms_norm_eps),
        ),
        pre_projection=linear(2 * ends.hidden_size, hidden),
        post_projection=linear(hidden, ends.hidden_size),
    )
    if config.get("use_ordered_embeddings"):
        centroids = linear(hidden, config.get("num_centroids", 2048))
        module.masked_embedding = group(centroids=centroids, token_ordering=mx.zeros(ends.vocab_size))
        if (name := "masked_embedding.token_ordering") in weights:
            weights[name] = mx.clip(weights[name].astype(mx.int32), 0, ends.vocab_size - 1)
    if config.get("tie_word_embeddings", True) or "masked_embedding" in module:
        weights = {name: array for name, array in weights.items() if not name.startswith("lm_head.")}
    else:
        module.lm_head = linear(hidden, ends.vocab_size)
    fill(module, weights, config)
    return module


def build(
    name: str,
    identity: str,
    module: Module,
    source: DrafterSource,
    spec: EngineSpec,
    ends: Ends,
    backend: Backend,
) -> Assistant:
    return Assistant(
        name, identity, module, source.config.get("centroid_intermediate_top_k", 32), ends, backend
    )
