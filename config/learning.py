"""Where `serve --learn` keeps what it knows, and how much memory training takes."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

from paceline.config.checkpoint import Checkpoint
from paceline.config.drafters import MTP_PREFIXES, DrafterKind
from paceline.config.locations import file_name

STEP_ROWS = 512  # of a training step: anchors times the block size
STEP_CONTEXT = 4096  # rows, unless one answer alone sees more
STEP_SCORES = 2**27  # of attention, in one layer
CHUNK_LOGITS = 2**25

LOCK = "lock"  # in a model's folder. When it has gone, all has been forgotten
NEW_KINDS = ("dflash", "eagle3")  # that can be made for any family, the better first
NEW_LAYERS = 1  # in the same time it learns as much as two, and it drafts faster
NEW_TAPS = 3
LESSON_TOKENS = 2**14  # of the vocabulary, that a lesson trains on
LESSON_FREED_BYTES = 2**28  # that MLX may keep for reuse
UNWRITTEN_BYTES = 2**27  # of answers on their way to the disk

_PROCESS_BYTES = 2**29
_ROW_STATES = 40  # of the hidden size, that a layer keeps for a drafted row and its gradient
_CONTEXT_STATES = 10
_NEW_SQUARES = 14  # a new drafter's parameters, in squares of the hidden size
_HEAD_WIDTH = 64


def learnt_folder(home: Path, model_id: str | None = None) -> Path:
    """Of all models, or of one name. Inside that is a folder for each checkpoint that has had the name."""
    name = file_name(model_id or "")
    return home / "learnt" / (f"%2E{name[1:]}" if name.startswith(".") else name)


class Shape(NamedTuple):
    """Of a drafter in training."""

    parameters: int
    frozen_bytes: int
    layers: int
    taps: int


def training_bytes(shape: Shape, hidden: int, tokens: int, context: int, scores: int) -> int:
    """Without the target's embedding and head. `tokens` are those that the loss covers."""
    floats = (
        5 * shape.parameters  # weights, gradients, two moments, and the results of a step on their way
        + tokens * hidden
        + 4 * min(CHUNK_LOGITS, STEP_ROWS * tokens)
        + scores * (shape.layers + 2)
        + context * hidden * (3 * shape.taps + _CONTEXT_STATES)
        + STEP_ROWS * hidden * shape.layers * _ROW_STATES
    )
    return 4 * floats + 2 * shape.frozen_bytes + _PROCESS_BYTES


def _sizes(model: Checkpoint) -> tuple[int, int]:
    """The hidden size and the vocabulary's. Where the config names them otherwise, the tensors tell."""
    norms = Counter(one.shape[0] for one in model.tensors if len(one.shape) == 1).most_common(1)
    tallest = max((one.shape[0] for one in model.tensors if len(one.shape) == 2), default=0)
    return model.hidden_size or (norms[0][0] if norms else 1), model.number("vocab_size") or tallest


def lesson_bytes(shape: Shape, model: Checkpoint) -> int:
    """All that learning adds: the process that trains, and the worker's drafter and unwritten answers."""
    hidden, vocabulary = _sizes(model)
    tables = [one for one in model.tensors if len(one.shape) == 2 and one.shape[0] >= 0.9 * vocabulary > 0]
    ends = 2 * min((one.size for one in tables), default=0)
    scores = min(STEP_SCORES, max(hidden // _HEAD_WIDTH, 1) * STEP_ROWS * (STEP_CONTEXT + STEP_ROWS))
    training = training_bytes(shape, hidden, min(vocabulary, LESSON_TOKENS), STEP_CONTEXT, scores)
    return training + ends + LESSON_FREED_BYTES + 2 * shape.parameters + UNWRITTEN_BYTES


def new_shape(model: Checkpoint) -> Shape:
    return Shape(_NEW_SQUARES * _sizes(model)[0] ** 2, 0, NEW_LAYERS, NEW_TAPS)


def shape_of(drafter: Checkpoint, kind: DrafterKind, model: Checkpoint) -> Shape:
    """From its tensors' headers alone. `drafter` is the model itself, for a head inside that."""
    tensors = [one for one in drafter.tensors if drafter is not model or one.name.startswith(MTP_PREFIXES)]
    if drafter is model and not tensors:  # in a GGUF file, or beside the model's own
        return new_shape(model)._replace(taps=1)
    packed = {one.name.removesuffix(".scales") for one in tensors if one.name.endswith(".scales")}
    parameters = frozen = taps = 0
    for one in tensors:
        if any(word in one.name for word in ("switch_mlp", ".experts.", "embed_tokens", "lm_head")):
            frozen += one.size
        elif not one.name.endswith((".scales", ".biases")):
            is_packed = one.name.removesuffix(".weight") in packed
            values = one.values * (32 // (drafter.quantized_bits or 4) if is_packed else 1)
            parameters += values
            taps = values // _sizes(model)[0] ** 2 if one.name.endswith("fc.weight") else taps
    if kind.inside:  # it reads the last hidden state alone
        return Shape(parameters, frozen, 1, 1)
    return Shape(parameters, frozen, drafter.number("num_hidden_layers") or 1, taps or NEW_TAPS)
