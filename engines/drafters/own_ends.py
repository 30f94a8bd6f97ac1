"""The embedding and the head that a drafter's checkpoint may bring. The head may cover only some tokens."""

import mlx.core as mx
import numpy as np
from mlx import nn

from paceline.config.gguf.drafters import DRAFT_TOKENS
from paceline.engines.backends.protocol import Backend, Module, RowMap
from paceline.engines.drafters.shape import linear
from paceline.engines.drafters.source import DrafterSource, Weights
from paceline.engines.models.base import Ends, LoadError, tensors

_SAME = 0.15  # relative difference of two embeddings, one of which may be quantised to 4 bits
_FOR_TRAINING = ("t2d", "verifier_")


def widening(tokens: mx.array, vocab_size: int) -> RowMap:
    """From the logits of some tokens to those of all, with the others ruled out."""
    nothing = mx.full((1, vocab_size), -mx.inf)
    mx.eval(nothing, tokens)

    def widen(logits: mx.array) -> mx.array:
        blank = mx.broadcast_to(nothing, (len(logits), vocab_size))
        return mx.put_along_axis(blank, mx.broadcast_to(tokens, logits.shape), logits, axis=1)

    return widen


def with_own_ends(module: Module, source: DrafterSource, hidden_size: int, ends: Ends) -> Weights:
    """Gives the module places for them. Returns the tensors to fill it with, where `d2t` holds token ids."""
    named = ((name.removeprefix("model."), array) for name, array in source.weights.items())
    weights = {name: array for name, array in named if not name.startswith(_FOR_TRAINING)}
    if "embed_tokens.weight" in weights:
        module.embed_tokens = nn.Embedding(len(weights["embed_tokens.weight"]), hidden_size)
    if (head := weights.get("lm_head.weight")) is None:
        return weights
    module.lm_head, tokens = linear(hidden_size, len(head)), np.arange(len(head))
    if DRAFT_TOKENS in source.config:
        tokens = np.array(source.config[DRAFT_TOKENS])
    elif "d2t" in weights:  # each token's distance from its row
        tokens = np.array(weights["d2t"].astype(mx.int32)) + np.arange(weights["d2t"].size)
    elif len(head) < ends.vocab_size:
        raise LoadError(
            f"its head covers {len(head)} tokens, and it has no d2t to say which, so its files are incomplete"
        )
    if tokens.shape != (len(head),) or tokens.min() < 0 or tokens.max() >= ends.vocab_size:
        raise LoadError(
            f"its d2t does not map its head's {len(head)} rows to the model's {ends.vocab_size} tokens, "
            "so it was made for another model"
        )
    module.d2t = weights["d2t"] = mx.array(tokens.astype(np.int32))
    return weights


def _is_copy(own: Module, ends: Ends) -> bool:
    some = mx.arange(0, min(len(own.weight), ends.vocab_size), max(1, ends.vocab_size // 64))
    ours, theirs = own(some).astype(mx.float32), ends.embed(some).astype(mx.float32)
    return ours.shape == theirs.shape and bool(mx.linalg.norm(ours - theirs) < _SAME * mx.linalg.norm(theirs))


class OwnEnds:
    """Each is the target's where the module has none."""

    def __init__(self, module: Module, ends: Ends, backend: Backend) -> None:
        self.embed, self.narrow_head, self.weight_bytes = ends.embed, ends.head, 0
        self.widen: RowMap = lambda logits: logits
        if "embed_tokens" in module and not _is_copy(table := module.embed_tokens, ends):
            mx.eval(table.parameters())
            self.embed = lambda tokens: table(mx.minimum(tokens, len(table.weight) - 1))
            self.weight_bytes += sum(array.nbytes for array in tensors(table.parameters()).values())
        if "lm_head" in module:
            project = backend.linear(module.lm_head)
            self.narrow_head = lambda x: project(x).astype(mx.float32)
            self.weight_bytes += backend.settle(project)
            if not mx.array_equal(module.d2t, mx.arange(ends.vocab_size)):
                self.widen = widening(module.d2t, ends.vocab_size)
