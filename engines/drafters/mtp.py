"""An MTP head: from the target's final hidden state at t and token t + 1, it predicts token t + 2.

That pair sits at position t of the head's own cache. Deeper drafts feed its output back.
"""

from collections.abc import Sequence
from pathlib import Path

import mlx.core as mx

from paceline.config.checkpoint import Checkpoint, weight_files
from paceline.config.drafters import MTP_PREFIXES
from paceline.engines.backends.protocol import Backend, Module, Rows, Span
from paceline.engines.drafters.base import Asking, LayerCache, Proposal, Session, working_dtype
from paceline.engines.drafters.chain import Steps, draw, proposal_of
from paceline.engines.drafters.features import Features
from paceline.engines.drafters.mtp_weights import OWN_TYPE, QWEN_TYPE, load_mtp_module
from paceline.engines.drafters.parts import attention_parts
from paceline.engines.drafters.source import DrafterSource, check_pairing, read_weights
from paceline.engines.messages import EngineSpec
from paceline.engines.models.base import FINAL, Ends, LoadError, join
from paceline.engines.models.gguf.weights import read_all


class Mtp:
    kind = "mtp"
    taps: tuple[int, ...] = (FINAL,)
    depth = 15  # it can go on for ever; acceptance decides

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
        """Without `output`, it goes only as far as the last layer's keys and values."""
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

    def catch_up(self, session: Session, tokens: list[int], most: int) -> None:
        first = session.layers[0].end
        if (last := min(session.features.length - 1, first + most)) > first:  # the last pair begins a draft
            following = mx.array(tokens[first + 1 : last + 1], mx.int32)
            rows = Rows([Span(0, last - first, first)])
            self._run(session.features.rows(first, last), following, rows, [session], output=False)

    def steps(self, asking: Sequence[Asking], depth: int) -> list[Steps]:
        sessions = [one.session for one in asking]
        for session, tokens, _ in asking:
            self.catch_up(session, tokens, len(tokens))
        lasts = [session.features.length - 1 for session in sessions]
        hidden = join([one.features.rows(last, last + 1) for one, last in zip(sessions, lasts, strict=True)])
        aside: dict[object, object] = {}

        def advance(step: int, ids: mx.array) -> mx.array:
            nonlocal hidden
            spans = [Span(index, 1, last + step) for index, last in enumerate(lasts)]
            hidden = self._run(hidden, ids, Rows(spans, aside=aside if step else None), sessions, output=True)
            return self._ends.head(hidden)

        made = draw(asking, depth, advance)
        for session, last in zip(sessions, lasts, strict=True):
            for layer in session.layers:
                layer.cut(last)
        return made

    def propose(self, asking: Sequence[Asking], depth: int) -> list[Proposal]:
        return [proposal_of(self._backend, own) for own in self.steps(asking, depth)]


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
            raise LoadError(f"its mtp_file {sidecar!r} is not in its folder")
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
