"""Sparse prefill: requests wait here while a small model chooses the chunks that the target will read."""

import hashlib
import math
import time
from collections import OrderedDict
from collections.abc import Callable, Generator
from dataclasses import dataclass

import msgspec
import numpy as np
import numpy.typing as npt
from msgspec.structs import replace

from paceline.config.drafters import DRAFT_MODEL
from paceline.config.features import Feature
from paceline.engines.loop.errors import RequestError
from paceline.engines.loop.importance import Scores, importance
from paceline.engines.loop.model import LoadedModel
from paceline.engines.loop.prompt import keys_under
from paceline.engines.messages import Event, Notice, Request, Spans, Sparse

CHUNK = 32  # tokens that are kept or skipped together
ENDING = 512  # tokens that are always read: without the question and the turn's markers, a model is lost
_ALONE, _BESIDE_ANSWERS = 512, 64  # tokens that the small model reads in a step
_REMEMBERED = 64  # choices, for a prompt that comes again
_NEEDS = "sparse_prefill needs a smaller model as a draft_model, and none that can score is loaded"

Chunks = npt.NDArray[np.bool_]


def _free(size: int, whole: Spans) -> Chunks:
    """For each chunk, whether it may be skipped."""
    free = np.ones(math.ceil(size / CHUNK), np.bool_)
    for start, end in whole:
        free[max(start, 0) // CHUNK : math.ceil(end / CHUNK)] = False
    return free


def choose(scores: Scores, free: Chunks, keep: float) -> Chunks:
    """Those to read: all that are not free, and the best share of the others.

    A chunk counts by its best token, so that a fact which crosses into it is kept whole.
    """
    peaks = np.pad(scores, (0, len(free) * CHUNK - len(scores))).reshape(-1, CHUNK).max(axis=1)
    ranked = np.flatnonzero(free)[np.argsort(-peaks[free], kind="stable")]
    kept = ~free
    kept[ranked[: math.ceil(keep * len(ranked))]] = True
    return kept


def _with_kept(request: Request, kept: Chunks, seconds: float = 0.0) -> Request:
    assert request.sparse is not None
    edges = np.minimum(
        CHUNK * np.flatnonzero(np.diff(kept, prepend=False, append=False)), len(request.prompt)
    )
    spans = tuple(zip(edges[::2].tolist(), edges[1::2].tolist(), strict=True))
    return replace(request, sparse=replace(request.sparse, kept=spans, choosing_s=seconds))


@dataclass
class _Waiting:
    request: Request
    sparse: Sparse
    free: Chunks
    key: bytes
    cached: int  # tokens that the prefix cache has whole, and that so cost nothing to keep
    work: Generator[None, None, Scores] | None = None
    began: float = 0.0


class Choosing:
    def __init__(self, engine: LoadedModel, emit: Callable[[Event], None]) -> None:
        self._engine, self._emit, self._beside_answers = engine, emit, False
        self._ending = max(ENDING, engine.target.window)
        self._chosen: OrderedDict[bytes, Chunks] = OrderedDict()
        self.waiting: list[_Waiting] = []

    def submit(self, request: Request) -> Request | None:
        """The request to admit now. None if it waits here. Raises RequestError."""
        engine, sparse, size = self._engine, request.sparse, len(request.prompt)
        if sparse is None or sparse.kept is not None:
            return request
        if engine.scorer is None:
            self._cannot_score(sparse)
            return request
        if not 0 <= min(request.prompt, default=-1) <= max(request.prompt) < engine.target.vocab_size:
            return request  # to be refused
        cache = engine.cache if request.reuse else None
        adapter = engine.target.adapters.get(request.adapter or "")
        cached = (
            cache.probe_resumable(keys_under(adapter, np.array(request.prompt, np.int64))) if cache else 0
        )
        free = _free(size, (*sparse.whole, (0, 1), (size - self._ending, size)))
        skippable = free[cached // CHUNK :].any() and sparse.keep < 1 and size < engine.spec.max_context
        if request.images or request.score_prompt or size - cached < sparse.threshold or not skippable:
            return request
        key = hashlib.blake2b(msgspec.msgpack.encode([request.prompt, sparse.keep, sparse.whole])).digest()
        waiting = _Waiting(request, sparse, free, key, cached)
        if cache and key in self._chosen:
            return self._admitted(waiting, self._chosen[key])
        self.waiting.append(waiting)
        # One that has begun stays first, since the small model holds its state.
        self.waiting.sort(key=lambda one: (one.work is None, -one.request.priority))
        return None

    def _cannot_score(self, sparse: Sparse) -> None:
        """A switch or a quarantine is no fault of the request, so that is read whole."""
        spec = self._engine.spec
        if Feature.SPARSE_PREFILL in spec.disabled:
            return
        if sparse.required and DRAFT_MODEL.name not in spec.disabled:
            raise RequestError(f"{_NEEDS}.")
        if not spec.sparse_prefill:  # or the load has said so
            self._emit(Notice(f"{_NEEDS}, so prompts are read whole"))

    def cancel(self, name: str) -> None:
        self.waiting = [one for one in self.waiting if one.request.id != name]

    @property
    def held_bytes(self) -> int:
        """The small model's state, and a copy of its keys."""
        if not self.waiting or (scorer := self._engine.scorer) is None:
            return 0
        return (
            3 * scorer.model.state_size.request(min(len(self.waiting[0].request.prompt), scorer.context)) // 2
        )

    def _step_tokens(self) -> int:
        return _BESIDE_ANSWERS if self._beside_answers and not self._engine.spec.deterministic else _ALONE

    def advance(self, *, beside_answers: bool) -> Request | None:
        """One step for the first in line. Gives its request once its chunks are chosen."""
        first, self._beside_answers = self.waiting[0], beside_answers
        if first.work is None:
            assert self._engine.scorer is not None
            first.began = time.perf_counter()
            first.work = importance(
                self._engine.scorer, first.request.prompt, self._ending, self._step_tokens
            )
        try:
            next(first.work)
        except StopIteration as done:
            kept = choose(done.value, first.free, first.sparse.keep)
        else:
            return None
        if first.request.reuse:
            self._chosen[first.key] = kept
            if len(self._chosen) > _REMEMBERED:
                self._chosen.popitem(last=False)
        return self._admitted(self.waiting.pop(0), kept)

    def _admitted(self, waiting: _Waiting, kept: Chunks) -> Request:
        kept = kept | (CHUNK * np.arange(len(kept)) < waiting.cached)
        return _with_kept(waiting.request, kept, time.perf_counter() - waiting.began if waiting.work else 0.0)
