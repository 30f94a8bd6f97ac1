"""From a job to its student, and from the stored answers to that student's first weights and its loss."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import NoReturn, cast

import mlx.core as mx
import numpy as np

from paceline.config.checkpoint import Checkpoint
from paceline.config.drafters import kind_named
from paceline.engines.drafters.loading import builder, describe, known_kind, open_drafter
from paceline.engines.drafters.shortlist import Shortlist, read_shortlist
from paceline.engines.drafters.source import DrafterSource
from paceline.engines.models.base import Ends, LoadError, detail, reported
from paceline.engines.offline.training.job import Job, TrainingError
from paceline.engines.offline.training.learner import Learner
from paceline.engines.offline.training.loss import Loss, head_rows
from paceline.engines.offline.training.ops import Ops
from paceline.engines.offline.training.store import Example, Examples
from paceline.engines.offline.training.student import KeepsHead, Recipe, Sample, Student
from paceline.engines.offline.training.tree import Ints, rows

_SAMPLE = 1024  # rows


def _unloaded(_: mx.array) -> NoReturn:
    raise AssertionError("the model is not loaded")


def sizes_of(model: Checkpoint) -> Ends:
    hidden, vocabulary, layers = map(model.number, ("hidden_size", "vocab_size", "num_hidden_layers"))
    ends = Ends(_unloaded, _unloaded, hidden, vocabulary, layers)
    if not all(ends):
        raise TrainingError(
            f"no drafter can be trained for the {model.config.get('model_type')} architecture"
        )
    return ends


def open_start(job: Job, path: Path) -> DrafterSource:
    """A whole model stands for the drafter inside it."""
    kind, whole = kind_named(job.kind), describe(path)
    source = builder(kind).open_inside(whole) if kind in whole.drafters_inside else open_drafter(path)
    if (found := known_kind(source).name) != job.kind:
        raise LoadError(f"--kind is {job.kind}, but it is of the kind {found}")
    return source


def make_student(job: Job, model: Checkpoint, loaded: Ends | None = None) -> Student:
    sizes = loaded or sizes_of(model)
    try:
        earlier = open_start(job, job.start) if job.start else None
        if job.start:
            read_shortlist(job.start, sizes)
        return cast(Recipe, import_module(job.training.module)).new_student(job, sizes, earlier, model)
    except LoadError as error:
        reason = str(error)
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        reason = reported("its config is malformed", detail(error))
    raise TrainingError(f"cannot start from {job.start}: {reason}" if job.start else reason)


def _vocabulary(job: Job, ends: Ends, counts: Ints) -> tuple[Ints, bool]:
    """The tokens to train on, given each one's count in the answers; and whether it drafts only those.

    A drafter that came without a shortlist knows more than this data shows, and keeps every token.
    """
    earlier = job.start and read_shortlist(job.start, ends)
    whole = job.whole_vocabulary or bool(job.start and not earlier)
    wanted = np.ones(len(counts), np.bool_) if whole else counts > 0
    if earlier:
        wanted[np.array(earlier.tokens)] = True
    ranked = np.argsort(-counts, kind="stable")  # a tokenizer's first tokens are its commonest
    tokens = np.sort(ranked[wanted[ranked]][: job.most_tokens]).astype(np.int32)
    return tokens, not whole and len(tokens) < ends.vocab_size


def make_learner(
    job: Job, student: Student, store: Examples, examples: Sequence[Example], ends: Ends, ops: Ops
) -> tuple[Learner, Shortlist | None]:
    chance = np.random.default_rng(job.seed)
    answered = np.concatenate([store.tokens(example)[example.prompt_size :].copy() for example in examples])
    counts = np.bincount(answered, minlength=ends.vocab_size).astype(np.int32)
    used, (tokens, narrowed) = np.flatnonzero(counts).astype(np.int32), _vocabulary(job, ends, counts)
    head = head_rows(ends, tokens)
    shortlist = Shortlist(mx.array(tokens), head)
    if isinstance(student, KeepsHead):
        kept, head = student.keep_head(shortlist)
        tokens = np.array(kept)

    sizes = np.array([len(example.anchors) for example in examples])
    drawn = [examples[index] for index in chance.choice(len(examples), _SAMPLE, p=sizes / sizes.sum())]
    places = [(example, chance.integers(example.anchors.start, example.anchors.stop)) for example in drawn]
    features = store.read(np.array([rows(example.route)[place - 1] for example, place in places], np.int32))
    embeddings = ends.embed(mx.array([int(store.tokens(example)[place]) for example, place in places]))
    some = np.asarray(head)[:: len(tokens) // _SAMPLE + 1]
    sample = Sample(
        features=np.array(features.astype(mx.float32)),
        embeddings=np.array(embeddings.astype(mx.float32)),
        used=used,
        logit_size=float(np.sqrt(some.var(axis=0).sum())) or 1.0,
        chance=chance,
    )
    weights = student.begin(sample, ends, ops)
    mx.eval(weights)
    student.module = None  # its weights are held in float32 from here on
    learner = Learner(ops, student, Loss(ops, student, tokens, head), weights)
    return learner, shortlist if narrowed and not isinstance(student, KeepsHead) else None
