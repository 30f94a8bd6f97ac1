"""DFlash: a whole block of tokens from one pass over masks, which attend to the target's hidden states."""

from collections.abc import Sequence
from dataclasses import replace

import mlx.core as mx

from paceline.engines.backends.protocol import Backend, Module, Rope, Rows, Span
from paceline.engines.drafters.base import Asking, LayerCache, Proposal, Session, confidence, working_dtype
from paceline.engines.drafters.dflash2 import Convolutions, Selector
from paceline.engines.drafters.dflash_config import DFlashConfig, refuse_other_dialects
from paceline.engines.drafters.dflash_weights import dflash_module
from paceline.engines.drafters.features import Features
from paceline.engines.drafters.own_ends import OwnEnds, with_own_ends
from paceline.engines.drafters.shape import check_taps
from paceline.engines.drafters.source import DrafterSource, Weights, check_pairing, fill
from paceline.engines.messages import EngineSpec
from paceline.engines.models.base import Ends, LoadError, rows_of

_SLACK = 256  # tokens kept before a sliding window, so that a slightly shorter prompt can reuse the cache


class _Layer:
    def __init__(
        self, backend: Backend, module: Module, config: DFlashConfig, rope: Rope, window: int | None
    ) -> None:
        self.window = window
        norms = [module.input_layernorm, module.post_attention_layernorm]
        self._convolutions = []
        if config.conv_taps:  # they come between each norm and its sublayer
            wrapped = zip(norms, (module.attention_conv, module.mlp_conv), strict=True)
            self._convolutions = [Convolutions(backend, norm, own, config) for norm, own in wrapped]
            norms = [None, None]
        causal = window is not None if config.causal is None else config.causal
        self.attention = backend.attention(config.attention(module, norms[0], rope, window, causal=causal))
        self._feed_forward = backend.feed_forward(norms[1], module.mlp)
        self.weight_bytes = backend.settle(self.attention, self._feed_forward)
        self.weight_bytes += sum(pair.weight_bytes for pair in self._convolutions)

    def __call__(self, x: mx.array, rows: Rows, caches: Sequence[LayerCache]) -> mx.array:
        block, entries = rows.spans[0].size, [cache.entries for cache in caches]
        if self._convolutions:
            first, second = self._convolutions
            y, kernels = first.before(x, block)
            x = x + first.after(self.attention(y, rows, entries, None), kernels)
            y, kernels = second.before(x, block)
            x = x + second.after(self._feed_forward(y, None), kernels)
        else:
            x = self.attention(x, rows, entries, x)
            x = self._feed_forward(x, x)
        for entry in entries:  # only the context stays
            entry.length -= block
        return x

    def slide(self, cache: LayerCache, length: int) -> None:
        """Moves the cache's start so that it covers the window at `length`, and little more."""
        if self.window is None:
            return
        needed = max(0, length - self.window + 1)
        start = max(0, needed // _SLACK - 1) * _SLACK
        if cache.start > needed or cache.end < start:
            cache.entries, cache.start = self.attention.new_cache(), start
        elif start - cache.start > self.window:
            kept = (
                [cache.entries.read(start - cache.start, cache.entries.length)] if cache.end > start else []
            )
            cache.entries, cache.start = self.attention.new_cache(), start
            cache.entries.extend(kept)


class DFlash:
    kind = "dflash"

    def __init__(
        self, name: str, identity: str, module: Module, config: DFlashConfig, ends: Ends, backend: Backend
    ) -> None:
        self.name, self.identity, self.taps = name, identity, config.taps
        self.depth = config.block_size - 1 + config.anchor_drafts
        self._config, self._ends, self._backend = config, OwnEnds(module, ends, backend), backend
        self._stored = module.norm.weight.dtype
        self._dtype = working_dtype(ends, self._stored)
        self._fc, self._hidden_norm = backend.linear(module.fc), backend.norm(module.hidden_norm)
        self._norm = backend.norm(module.norm)
        rope = config.rope()
        self._layers = [
            _Layer(backend, module.layers.pop(0), config, rope, window) for window in config.windows
        ]
        self._selector = None
        if config.selector_rank:
            self._selector = Selector(backend, module.candidate_selector, config.selector_top_k)
        self.weight_bytes = backend.settle(self._fc, self._hidden_norm, self._norm)
        self.weight_bytes += sum(
            part.weight_bytes for part in (*self._layers, self._selector, self._ends) if part
        )
        # A sliding layer's cache is counted as if it grew, which it does up to twice its window.
        self.token_bytes = config.hidden_size * self._stored.size
        self.token_bytes += sum(layer.attention.token_bytes for layer in self._layers)

    def _project(self, taps: mx.array) -> mx.array:
        return self._hidden_norm(self._fc(taps.astype(self._dtype))).astype(self._stored)

    def start(self) -> Session:
        caches = [LayerCache(layer.attention.new_cache(), layer.window) for layer in self._layers]
        return Session(Features(self._project), caches)

    def catch_up(self, session: Session, tokens: list[int], most: int) -> None:
        length = session.features.length
        for layer, cache in zip(self._layers, session.layers, strict=True):
            layer.slide(cache, length)
        first = min(cache.end for cache in session.layers)
        if (last := min(length, first + most)) == first:
            return
        context = session.features.rows(first, last).astype(self._dtype)
        for layer, cache in zip(self._layers, session.layers, strict=True):
            if (size := last - cache.end) > 0:
                rows = Rows([Span(0, size, cache.end)])
                layer.attention.write(
                    rows_of(context, cache.end - first, size), rows, [cache.entries], normed=True
                )

    def forward(self, asking: Sequence[Asking], depth: int) -> tuple[mx.array, mx.array]:
        """The final hidden states and the logits of `depth` positions for each sequence in turn."""
        hidden, logits = self._block(asking, depth)
        return hidden, self._ends.widen(logits)

    def _block(self, asking: Sequence[Asking], depth: int) -> tuple[mx.array, mx.array]:
        """As `forward`, with logits for its head's own tokens alone."""
        config, block = self._config, depth + (not self._config.anchor_drafts)
        for session, tokens, _ in asking:
            self.catch_up(session, tokens, len(tokens))
        ids = [token for one in asking for token in (one.tokens[-1], *[config.mask_token] * (block - 1))]
        x = self._ends.embed(mx.array(ids, mx.int32)).astype(self._dtype)
        if config.embedding_scale != 1:
            x = x * config.embedding_scale
        rows = Rows([Span(i * block, block, one.session.features.length) for i, one in enumerate(asking)])
        for index, layer in enumerate(self._layers):
            x = layer(x, rows, [one.session.layers[index] for one in asking])
        hidden = self._norm(x.reshape(len(asking), block, -1)[:, block - depth :].flatten(0, 1))
        logits = self._ends.narrow_head(hidden)
        if config.logit_scale != 1:
            logits = logits * config.logit_scale
        if config.logit_cap > 0:
            logits = mx.tanh(logits / config.logit_cap) * config.logit_cap
        return hidden, logits

    def propose(self, asking: Sequence[Asking], depth: int) -> list[Proposal]:
        hidden, logits = self.forward(asking, depth)
        proposals = []
        for index, (_, tokens, sampler) in enumerate(asking):
            own = sampler.adjust(rows_of(logits, index * depth, depth))
            if self._selector is not None:
                proposals.append(
                    self._selector.walk(rows_of(hidden, index * depth, depth), own, tokens[-1], sampler)
                )
            else:
                picked = sampler.pick(own)
                proposals.append(Proposal(picked, confidence(self._backend, own, picked)))
        return proposals


def open_block(source: DrafterSource, ends: Ends) -> tuple[Module, Weights]:
    """The module, and the tensors to fill it with."""
    refuse_other_dialects(source.config)
    if (source.path / "mask_embedding.pt").exists():
        raise LoadError("it is in vLLM's dialect with a mask_embedding.pt, which is not supported")
    config = DFlashConfig.parse(source.config, ends.layer_count)
    check_pairing(
        hidden_size=(config.hidden_size, ends.hidden_size),
        vocab_size=(config.vocab_size, ends.vocab_size),
        num_target_layers=(config.target_layers, ends.layer_count),
    )
    check_taps(config.taps, ends.layer_count)
    if not 0 <= config.mask_token < ends.vocab_size:
        raise LoadError(
            f"its mask token {config.mask_token} is outside the model's {ends.vocab_size} tokens, so it was "
            "made for another model"
        )
    module = dflash_module(config, ends.vocab_size)
    return module, with_own_ends(module, source, config.hidden_size, ends)


def open_module(source: DrafterSource, ends: Ends) -> Module:
    module, weights = open_block(source, ends)
    fill(module, weights, source.config)
    return module


def config_for(source: DrafterSource, spec: EngineSpec, ends: Ends) -> DFlashConfig:
    config = DFlashConfig.parse(source.config, ends.layer_count)
    return config if spec.draft_causal is None else replace(config, causal=spec.draft_causal)


def build(
    name: str,
    identity: str,
    module: Module,
    source: DrafterSource,
    spec: EngineSpec,
    ends: Ends,
    backend: Backend,
) -> DFlash:
    return DFlash(name, identity, module, config_for(source, spec, ends), ends, backend)
