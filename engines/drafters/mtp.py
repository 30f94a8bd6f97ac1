"""An MTP head: a decoder layer on the target's final hidden state and the next token's embedding."""

from collections.abc import Sequence
from pathlib import Path

import mlx.core as mx

from paceline.config.checkpoint import Checkpoint, weight_files
from paceline.config.drafters import MTP_PREFIXES
from paceline.engines.backends.protocol import Backend, Module, Rows
from paceline.engines.drafters.base import LayerCache, Session, working_dtype
from paceline.engines.drafters.features import Features
from paceline.engines.drafters.mtp_weights import OWN_TYPE, QWEN_TYPE, load_mtp_module
from paceline.engines.drafters.parts import attention_parts
from paceline.engines.drafters.source import DrafterSource, check_pairing, read_weights
from paceline.engines.drafters.stepwise import Stepwise
from paceline.engines.messages import EngineSpec
from paceline.engines.models.base import FINAL, Ends, LoadError
from paceline.engines.models.gguf.weights import read_all


class Mtp(Stepwise):
    kind = "mtp"
    taps: tuple[int, ...] = (FINAL,)

    def __init__(self, name: str, identity: str, module: Module, ends: Ends, backend: Backend) -> None:
        self.name, self.identity, self._ends, self._backend = name, identity, ends, backend
        self._stored = module.norm.weight.dtype
        self._dtype = working_dtype(ends, self._stored)
        self._fc, self._norm = backend.linear(module.fc), backend.norm(module.norm)
        self._embedding_norm = backend.norm(module.pre_fc_norm_embedding)
        self._hidden_norm = backend.norm(module.pre_fc_norm_hidden)
        self._attentions = [backend.attention(attention_parts(layer)) for layer in module.layers]
        self._mlps = [
            backend.feed_forward(layer.post_attention_layernorm, layer.mlp) for layer in module.layers
        ]
        self.weight_bytes = backend.settle(
            self._fc, self._norm, self._embedding_norm, self._hidden_norm, *self._attentions, *self._mlps
        )
        self.token_bytes = ends.hidden_size * self._stored.size + sum(
            one.token_bytes for one in self._attentions
        )

    def start(self) -> Session:
        caches = [LayerCache(attention.new_cache()) for attention in self._attentions]
        return Session(Features(lambda hidden: hidden.astype(self._stored)), caches)

    def _run(
        self,
        hidden: mx.array,
        tokens: mx.array,
        rows: Rows,
        sessions: Sequence[Session],
        *,
        output: bool,
    ) -> mx.array:
        embedded = self._embedding_norm(self._ends.embed(tokens).astype(self._dtype))
        x = self._fc(mx.concatenate([embedded, self._hidden_norm(hidden.astype(self._dtype))], axis=1))
        for index, (attention, mlp) in enumerate(zip(self._attentions, self._mlps, strict=True)):
            caches = [session.layers[index].entries for session in sessions]
            if not output and attention is self._attentions[-1]:
                attention.write(x, rows, caches, normed=False)
                return x
            x = attention(x, rows, caches, x)
            x = mlp(x, x)
        return self._norm(x)

    def _logits(self, hidden: mx.array) -> mx.array:
        return self._ends.head(hidden)


def open_module(source: DrafterSource, ends: Ends) -> Module:
    if (form := source.config.get("model_type")) not in (QWEN_TYPE, OWN_TYPE):
        raise LoadError(f"its model_type is {form}, and an MTP head's must be {QWEN_TYPE} or {OWN_TYPE}")
    text = source.config["text_config"]
    check_pairing(
        hidden_size=(text["hidden_size"], ends.hidden_size),
        vocab_size=(text.get("vocab_size"), ends.vocab_size),
        num_hidden_layers=(text.get("num_hidden_layers"), ends.layer_count),
    )
    return load_mtp_module(source)


def open_inside(target: Checkpoint) -> DrafterSource:
    folder, config = target.path, target.config
    if not str(family := config.get("model_type")).startswith("qwen3_5"):
        raise LoadError(f"a head inside a model of the {family} architecture is not supported")
    own = {"model_type": QWEN_TYPE, "text_config": config.get("text_config", config)}
    if gguf := target.gguf:
        return DrafterSource(folder, own, read_all(gguf.head, gguf.dtype))
    files = {*weight_files(folder)}
    if isinstance(sidecar := config.get("mtp_file"), str):
        if ".." in Path(sidecar).parts or Path(sidecar).is_absolute() or not (folder / sidecar).is_file():
            raise LoadError(f"its mtp_file {sidecar!r} is not in its folder. Download the whole model again")
        files.add(folder / sidecar)
    weights = {
        name.removeprefix("language_model.mtp."): array
        for name, array in read_weights(list(files)).items()
        if name.startswith(MTP_PREFIXES)
    }
    return DrafterSource(folder, own | {"quantization": config.get("quantization", {})}, weights)


def build(
    name: str,
    identity: str,
    module: Module,
    source: DrafterSource,
    spec: EngineSpec,
    ends: Ends,
    backend: Backend,
) -> Mtp:
    return Mtp(name, identity, module, ends, backend)
