"""How much each token of a prompt matters, by where a small model looks as it answers (SpecPrefill)."""

from collections import defaultdict
from collections.abc import Callable, Generator
from typing import cast

import mlx.core as mx
import numpy as np
import numpy.typing as npt

from paceline.engines.drafters.draft_model import DraftModel
from paceline.engines.models.base import Feed, Heard

Scores = npt.NDArray[np.float32]

LOOKAHEAD = 16  # tokens of the answer. In the paper's 8, a small model often only repeats the question
_SMOOTHING = 13  # positions


def can_score(small: DraftModel) -> bool:
    return False in small.model.last_heads()


def _attention(queries: list[Heard], keys: mx.array) -> mx.array:
    """[steps, tokens]: the most that any head of one layer gives each token, with its neighbours."""
    heads, stacked = queries[0].heads, mx.concatenate([one.queries[-1:, :, 0] for one in queries])
    grouped = stacked.astype(mx.float32).swapaxes(0, 1).reshape(heads.kv_heads, -1, heads.key_dim)
    shares = mx.softmax((grouped * heads.scale) @ keys.astype(mx.float32).transpose(1, 2, 0), axis=-1)
    sums = mx.cumsum(mx.pad(shares, [(0, 0), (0, 0), (_SMOOTHING // 2 + 1, _SMOOTHING // 2)]), axis=-1)
    return (
        (sums[..., _SMOOTHING:] - sums[..., :-_SMOOTHING]).reshape(heads.heads, len(queries), -1).max(axis=0)
    )


def _score(small: DraftModel, tokens: list[int], most: Callable[[], int]) -> Generator[None, None, Scores]:
    model, state, ids = small.model, small.model.new_state(), small.known(mx.array(tokens, mx.int32))
    keys, queries = defaultdict[int, list[mx.array]](list), defaultdict[tuple[int, int], list[Heard]](list)

    def read(own: mx.array, wanted: int) -> mx.array | None:
        heard: list[Heard] = []
        of_prompt = state.length < len(tokens)
        logits = model.forward([Feed(state, own, state.length, wanted)], heard=heard).logits
        for turn, one in enumerate(one for one in heard if one.heads.window is None):
            if of_prompt and one.keys is not None:  # a layer may share an earlier one's
                keys[one.cache].append(one.keys[:, :, 0].astype(mx.float16))
            if wanted:
                queries[one.cache, turn].append(one)
        mx.eval(state.arrays(), [pieces[-1] for pieces in keys.values()])
        state.slide()
        return logits

    while (left := len(tokens) - 1 - state.length) > 0:
        read(ids[state.length : state.length + min(left, most())], 0)
        yield
    latest = ids[-1:]
    for _ in range(LOOKAHEAD + 1):
        latest = mx.argmax(cast(mx.array, read(latest, 1)), axis=1).astype(mx.int32)
    best = mx.array(0.0)
    for (cache, _), asked in queries.items():
        mx.eval(best := mx.maximum(best, _attention(asked, mx.concatenate(keys[cache]))))
    return np.array(mx.nan_to_num(best.mean(axis=0)), np.float32)


def importance(
    small: DraftModel, tokens: list[int], ending: int, most: Callable[[], int]
) -> Generator[None, None, Scores]:
    """For each token but the last `ending`. It pauses after every `most()` tokens that it has read.

    A prompt that outgrows the small model's context is read in equal parts, each followed by its end.
    """
    body, room = len(tokens) - ending, small.context - LOOKAHEAD - 1
    end = tokens[-min(ending, room // 2) :] if len(tokens) > room else tokens[body:]
    parts = np.array_split(np.array(tokens[:body]), -(-body // (room - len(end))))
    scores = []
    for part in parts:
        scores.append((yield from _score(small, part.tolist() + end, most))[: len(part)])
    return np.concatenate(scores)
