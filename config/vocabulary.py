"""Whether two models have the same tokenizer, so that one can draft for the other."""

from pathlib import Path

import msgspec

from paceline.config.errors import CheckpointError
from paceline.config.model_text import tokenizer_file

_SHARED = 0.9  # of the larger vocabulary: a fine-tune may have added a few words


class _Added(msgspec.Struct):
    id: int


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]


class _Tokenizer(msgspec.Struct):
    model: _Model
    added_tokens: list[_Added] = []


def ordinary_tokens(model: Path) -> dict[int, str]:
    """Without the added ones, which a base model and its fine-tunes name differently. Blocks."""
    try:
        tokenizer = msgspec.json.decode(tokenizer_file(model), type=_Tokenizer)
    except (OSError, msgspec.DecodeError) as error:
        raise CheckpointError(f"the tokenizer of {model} cannot be read: {error}") from None
    vocab, added = tokenizer.model.vocab, {token.id for token in tokenizer.added_tokens}
    ids = vocab.items() if isinstance(vocab, dict) else ((one[0], at) for at, one in enumerate(vocab))
    return {id: text for text, id in ids if id not in added}


def difference(own: dict[int, str], target: dict[int, str]) -> str | None:
    """Between two results of `ordinary_tokens`, in words. The models' tables may be padded differently."""
    both = own.keys() & target.keys()
    if wrong := [id for id in both if own[id] != target[id]]:
        first = min(wrong)
        example = f"token {first} is {own[first]!r:.40}, not {target[first]!r:.40}"
        return f"{len(wrong)} of {len(both)} tokens differ; {example}"
    if len(both) < _SHARED * max(len(own), len(target)):
        return f"it has {len(own)} ordinary tokens, not {len(target)}"
    return None
