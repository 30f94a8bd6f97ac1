"""The MTP head of DeepSeek V3 and GLM: one more layer of the target's architecture, stored after its last.

It runs as a model of that one layer, whose embeddings are a projection of a hidden state and a token.
"""

import re
from collections.abc import Sequence
from typing import Any, cast

import mlx.core as mx
from mlx import nn

from paceline.config.checkpoint import Checkpoint, weight_files
from paceline.config.drafters import NEXTN_LAYER
from paceline.engines.backends.protocol import Backend, KeyValues, Module, Rows
from paceline.engines.drafters.base import LayerCache, Session, working_dtype
from paceline.engines.drafters.features import Features
from paceline.engines.drafters.shape import group, linear
from paceline.engines.drafters.source import DrafterSource, check_pairing, fill, read_weights
from paceline.engines.drafters.stepwise import Stepwise
from paceline.engines.messages import EngineSpec
from paceline.engines.models import settings
from paceline.engines.models.anatomy import dissect
from paceline.engines.models.base import FINAL, Ends, Feed, LoadError, rows_of, tensors
from paceline.engines.models.fitting import fit
from paceline.engines.models.mends import mend
from paceline.engines.models.readers import LM
from paceline.engines.models.source import LIBRARY_ERRORS, Source
from paceline.engines.models.state import ModelState
from paceline.engines.models.target import Target
from paceline.engines.models.tensors import Stored

_PREFIX = re.compile(r"^(.*?layers\.\d+|mtp|model\.mtp_block|model)\.")  # the Hub's, and mlx-vlm's
_FINAL_NORM = re.compile(r"^(shared_head[._]norm|final_layernorm)\.")
_INPUTS = ("enorm.", "hnorm.", "eh_proj.")
_COPIES = ("embed_tokens.", "shared_head.head.", "lm_head.")  # of the target's ends
_STAND_IN_TOKENS = 256  # in the one-layer model's own ends, which only its check at load uses


class _Entries:
    """The one-layer model's state, with what a session asks of `KeyValues`."""

    def __init__(self, state: ModelState) -> None:
        self.state, self.arrays = state, state.arrays

    @property
    def length(self) -> int:
        return self.state.length

    @length.setter
    def length(self, length: int) -> None:
        self.state.rewind(length)


class NextN(Stepwise):
    kind = "mtp"
    taps: tuple[int, ...] = (FINAL,)

    def __init__(self, name: str, identity: str, inputs: Module, layer: Target, ends: Ends) -> None:
        self.name, self.identity, self._layer, self._ends = name, identity, layer, ends
        self._backend, self._stored = layer.backend, inputs.enorm.weight.dtype
        self._dtype = working_dtype(ends, self._stored)
        self._norms = [self._backend.norm(norm) for norm in (inputs.enorm, inputs.hnorm)]
        self._project = self._backend.linear(inputs.eh_proj)
        self.weight_bytes = layer.weight_bytes + self._backend.settle(self._project, *self._norms)
        self.token_bytes = ends.hidden_size * self._stored.size + layer.state_size.token

    def start(self) -> Session:
        entries = cast(KeyValues, _Entries(self._layer.new_state()))
        return Session(Features(lambda hidden: hidden.astype(self._stored)), [LayerCache(entries)])

    def _run(
        self, hidden: mx.array, tokens: mx.array, rows: Rows, sessions: Sequence[Session], *, output: bool
    ) -> mx.array:
        pair = zip(self._norms, (self._ends.embed(tokens), hidden), strict=True)
        x, feeds = (
            self._project(mx.concatenate([norm(part.astype(self._dtype)) for norm, part in pair], axis=1)),
            [],
        )
        for session, span in zip(sessions, rows.spans, strict=True):
            state, own = cast(_Entries, session.layers[0].entries).state, rows_of(x, span.start, span.size)
            feeds.append(Feed(state, mx.zeros(span.size, mx.int32), span.position, 0, embeddings=own))
        return self._layer.forward(feeds, frozenset({FINAL})).taps[FINAL]

    def _logits(self, hidden: mx.array) -> mx.array:
        return self._ends.head(hidden)


def _as_first_layer(named: dict[str, Any]) -> dict[str, Any]:
    """Tensors, or their entries under `quantization`, by their names in a model of one layer."""
    renamed = {}
    for name, value in named.items():
        short = _FINAL_NORM.sub("model.norm.", _PREFIX.sub("", name))
        if not f"{short}.".startswith(_COPIES):
            own = f"{short}.".startswith((*_INPUTS, "model.norm."))
            renamed[short if own else f"model.layers.0.{short}"] = value
    return renamed


def _one_layer(source: DrafterSource) -> dict[str, Any]:
    """The config of that model. A list with an entry for each layer keeps the last."""
    text = dict(source.config.get("text_config") or source.config)
    depth, routed = text["num_hidden_layers"], any(".mlp.gate." in name for name in source.weights)
    text |= {
        key: value[-1:] for key, value in text.items() if key.endswith("_types") and len(value or ()) == depth
    }
    for key in ("quantization", "quantization_config"):
        if isinstance(stated := source.config.get(key), dict):
            prefixes = tuple({found[0] for name in source.weights if (found := _PREFIX.match(name))})
            own = {path: entry for path, entry in stated.items() if path.startswith(prefixes)}
            text[key] = {
                name: entry for name, entry in stated.items() if "." not in name and name != "lm_head"
            }
            text[key] |= _as_first_layer(own)
    sizes = {"num_hidden_layers": 1, "num_nextn_predict_layers": 0, "first_k_dense_replace": int(not routed)}
    text |= sizes | {"vocab_size": _STAND_IN_TOKENS, "tie_word_embeddings": False}
    text = {key: value for key, value in text.items() if not key.endswith("_token_id")}
    return settings.normalise(text, settings.consult(text), (), complete="transformers_version" in text)


def open_module(source: DrafterSource, ends: Ends) -> Module:
    text, weights = source.config.get("text_config") or source.config, _as_first_layer(source.weights)
    if not all(f"{name}weight" in weights for name in _INPUTS) or not LM.has(text):
        raise LoadError(f"an MTP head of the {source.config.get('model_type')} architecture is not supported")
    check_pairing(
        hidden_size=(text["hidden_size"], ends.hidden_size),
        vocab_size=(text.get("vocab_size"), ends.vocab_size),
    )
    config, hidden = _one_layer(source), ends.hidden_size
    norms = {name: nn.RMSNorm(hidden, config["rms_norm_eps"]) for name in ("enorm", "hnorm")}
    inputs = group(eh_proj=linear(2 * hidden, hidden), **norms)
    fill(inputs, {name: weights.pop(name) for name in list(weights) if name.startswith(_INPUTS)}, config)

    table = mx.random.normal((_STAND_IN_TOKENS, hidden), key=mx.random.key(0)).astype(
        inputs.enorm.weight.dtype
    )
    stored, complaints = Stored(source.path, source.config), []
    stored.tensors = weights | {"model.embed_tokens.weight": table, "lm_head.weight": table}
    for layout, added in stored.layouts(config):
        for spelling in LM.spellings(config):
            try:
                language = LM.build(source.path, spelling | added, layout)
            except LIBRARY_ERRORS as error:
                complaints.append(" ".join(str(error).split())[:300])
            else:
                mend(language, config, [])
                return group(inputs=inputs, language=language)
    raise LoadError(
        f"its tensors are not those of a {config['model_type']} layer, so it is damaged or was made for "
        f"another model. For a bug report: {complaints[0]}"
    )


def open_inside(target: Checkpoint) -> DrafterSource:
    """Of several heads, the first: the others would each draft one position further."""
    found = (found for tensor in target.tensors if (found := NEXTN_LAYER.fullmatch(tensor.name)))
    prefix = min(found, key=lambda one: int(one[2]))[1]
    stored = read_weights(weight_files(target.path))
    weights = {name: array for name, array in stored.items() if name.startswith(prefix)}
    own = {
        "model_type": f"{target.config.get('model_type')}_mtp",
        "text_config": settings.text_of(target.config),
    }
    return DrafterSource(target.path, target.config | own, weights)


def build(
    name: str,
    identity: str,
    module: Module,
    source: DrafterSource,
    spec: EngineSpec,
    ends: Ends,
    backend: Backend,
) -> NextN:
    size = sum(array.nbytes for array in tensors(module.language.parameters()).values())
    own, running = Source(source.path, source.config, module.language), backend.adopt(module.language)
    with running():
        anatomy = dissect(own)
    layer = Target(own, anatomy, backend, running, None)
    fit(layer, lambda sentence: backend.fallbacks.append(f"about the drafter {name}: {sentence}"))
    if layer.ends is None or layer.state_size.fixed:
        raise LoadError("its layer keeps a state that cannot be cut, which is not supported")
    if layer.packed:
        layer.fuse(lambda stage: None)
    layer.weight_bytes = size
    return NextN(name, identity, module.inputs, layer, ends)
