"""The disk and memory that a run will need, from shapes alone."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from paceline.config.learning import STEP_CONTEXT, STEP_ROWS, Shape, training_bytes
from paceline.config.values import format_bytes
from paceline.engines.models.base import Ends
from paceline.engines.offline.training.job import Prompts, RunJob, TrainingError
from paceline.engines.offline.training.store import Store
from paceline.engines.offline.training.student import Student, trainable
from paceline.engines.offline.training.tree import length

FREED_BYTES = 2**30  # that MLX may keep for reuse


@dataclass(frozen=True)
class Estimate:
    parameters: int
    rows: int  # of features yet to be stored, at most
    features: int  # this and the rest are bytes
    output: int
    answering: int
    training: int

    def describe(self) -> str:
        return (
            f"The drafter has {self.parameters / 1e6:.1f}M parameters to train. "
            f"Memory: about {format_bytes(self.answering)} to write answers, "
            f"then {format_bytes(self.training)} to train. "
            f"Disk: up to {format_bytes(self.features)} of features for {self.rows:,} tokens, "
            f"and {format_bytes(self.output)} of checkpoints."
        )


def _rows(prompts: Prompts, store: Store) -> int:
    prompt_rows = answer_rows = 0
    for prompt in prompts.by_key.values():
        tokens = prompts.tree.tokens(prompt.route)
        if store.example(prompt.key, tokens, None) is None:
            known = store.answers.get(prompt.key)
            prompt_rows += len(tokens) - length(store.tree.match(tokens))
            answer_rows += prompt.settings.max_tokens if known is None else len(known)
    return min(prompt_rows, prompts.tree.size) + answer_rows


def shape_of(student: Student) -> Shape:
    parameters = sum(array.size for array in trainable(student.module, student.frozen).values())
    frozen = sum(array.nbytes for array in student.frozen.values())
    return Shape(parameters, frozen, len(student.module.layers), len(student.taps))


def estimate(job: RunJob, prompts: Prompts, store: Store, student: Student, sizes: Ends) -> Estimate:
    shape, hidden, sight = shape_of(student), sizes.hidden_size, student.sight
    longest = max(length(one.route) + one.settings.max_tokens for one in prompts.by_key.values())
    context = max(STEP_CONTEXT, int(1.25 * (longest - sight.first(longest))))
    scores = sight.heads * sight.anchors(context) * sight.block * (context + STEP_ROWS)
    ends = 4 * sizes.vocab_size * hidden
    rows = _rows(prompts, store)
    return Estimate(
        parameters=shape.parameters,
        rows=rows,
        features=rows * store.row_bytes,
        output=(2 * 12 + 2) * shape.parameters + shape.frozen_bytes,  # a checkpoint and the one before
        answering=job.serving_bytes + longest * store.row_bytes,
        training=training_bytes(shape, hidden, sizes.vocab_size, context, scores) + ends + FREED_BYTES,
    )


def _existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.absolute().parents) if folder.exists())


def check_room(job: RunJob, need: Estimate) -> None:
    if max(need.answering, need.training) > job.memory_bytes:
        raise TrainingError(
            f"{need.describe()} But the memory budget is {format_bytes(job.memory_bytes)}. "
            "Raise memory_bytes, or use a smaller drafter, shorter prompts or --quantize."
        )
    cache, output = _existing(job.cache), _existing(job.output)
    together = cache.stat().st_dev == output.stat().st_dev
    for folder, size in ((cache, need.features + need.output * together), (output, need.output)):
        if size > (free := shutil.disk_usage(folder).free):
            raise TrainingError(
                f"{need.describe()} But {folder} has {format_bytes(free)} free. "
                "Make room, or lower --limit or --max-tokens."
            )
