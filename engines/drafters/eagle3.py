"""EAGLE-3: a head on three of the target's hidden states. Its first layer attends to a token beside them."""

from collections.abc import Sequence

import mlx.core as mx

from paceline.engines.backends.protocol import Backend, Module, Rows
from paceline.engines.drafters.base import LayerCache, Session, working_dtype
from paceline.engines.drafters.eagle3_weights import Eagle3Config
from paceline.engines.drafters.eagle3_weights import open_module as open_module
from paceline.engines.drafters.features import Features
from paceline.engines.drafters.own_ends import OwnEnds
from paceline.engines.drafters.source import DrafterSource
from paceline.engines.drafters.stepwise import Stepwise
from paceline.engines.messages import EngineSpec
from paceline.engines.models.base import Ends


class Eagle3(Stepwise):
    kind = "eagle3"

    def __init__(
        self, name: str, identity: str, module: Module, config: Eagle3Config, ends: Ends, backend: Backend
    ) -> None:
        self.name, self.identity, self.taps = name, identity, config.taps
        self._config, self._backend, self._ends = config, backend, OwnEnds(module, ends, backend)
        self._stored = module.norm.weight.dtype
        self._dtype = working_dtype(ends, self._stored)
        first, rope = module.layers[0], config.rope()
        before = [module.input_norm] if "input_norm" in module else module.get("fc_norm", [])
        self._input_norms = [backend.norm(norm) for norm in before]
        self._fc, self._norm = backend.linear(module.fc), backend.norm(module.norm)
        self._embedding_norm, self._hidden_norm = map(
            backend.norm, (first.input_layernorm, first.hidden_norm)
        )
        self._attentions = [
            backend.attention(
                config.attention(layer, None if layer is first else layer.input_layernorm, rope, window)
            )
            for layer, window in zip(module.layers, config.windows, strict=True)
        ]
        self._mlps = [backend.feed_forward(one.post_attention_layernorm, one.mlp) for one in module.layers]
        norms = (*self._input_norms, self._norm, self._embedding_norm, self._hidden_norm)
        self.weight_bytes = backend.settle(self._fc, *norms, *self._attentions, *self._mlps)
        self.weight_bytes += self._ends.weight_bytes
        self.token_bytes = config.hidden_size * self._stored.size
        self.token_bytes += sum(attention.token_bytes for attention in self._attentions)

    def _project(self, taps: mx.array) -> mx.array:
        x = taps.astype(self._dtype)
        if norms := self._input_norms:
            parts = zip(norms, mx.split(x, len(norms), axis=1), strict=True)
            x = mx.concatenate([norm(part) for norm, part in parts], axis=1)
        x = self._fc(x)
        if self._stored == mx.float16:  # no norm follows, and a model's first token has huge hidden states
            x = mx.clip(x, mx.finfo(mx.float16).min, mx.finfo(mx.float16).max)
        return x.astype(self._stored)

    def start(self) -> Session:
        return Session(Features(self._project), [LayerCache(one.new_cache()) for one in self._attentions])

    def _run(
        self, hidden: mx.array, tokens: mx.array, rows: Rows, sessions: Sequence[Session], *, output: bool
    ) -> mx.array:
        normed = self._hidden_norm(hidden := hidden.astype(self._dtype))
        x = mx.concatenate(
            [self._embedding_norm(self._ends.embed(tokens).astype(self._dtype)), normed], axis=1
        )
        residual = normed if self._config.norm_before_residual else hidden
        for index, (attention, mlp) in enumerate(zip(self._attentions, self._mlps, strict=True)):
            caches = [session.layers[index].entries for session in sessions]
            if not output and attention is self._attentions[-1]:
                attention.write(x, rows, caches, normed=False)
                return x
            x = attention(x, rows, caches, residual)
            x = residual = mlp(x, x)
        return self._norm(x) if self._config.feeds_normed else x

    def _logits(self, hidden: mx.array) -> mx.array:
        unnormed = self._config.head_normed and not self._config.feeds_normed
        return self._ends.widen(self._ends.narrow_head(self._norm(hidden) if unnormed else hidden))


def build(
    name: str,
    identity: str,
    module: Module,
    source: DrafterSource,
    spec: EngineSpec,
    ends: Ends,
    backend: Backend,
) -> Eagle3:
    return Eagle3(name, identity, module, Eagle3Config.parse(source.config, ends.layer_count), ends, backend)
