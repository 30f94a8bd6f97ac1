"""Each way of computing logits, against the library's plain forward, on the machine that will serve.

The tolerance is a multiple of how far the library differs from itself when it is fed in other pieces.
"""

import math
import statistics
from collections.abc import Callable, Iterator
from typing import Literal

import mlx.core as mx
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from paceline.config.device_trouble import device_trouble
from paceline.engines.backends.stock.gpu import Ways
from paceline.engines.models.base import Feed, detail
from paceline.engines.models.fitting import unshare, whole_keys
from paceline.engines.models.source import LIBRARY_ERRORS
from paceline.engines.models.state import ModelState
from paceline.engines.models.target import Target

_PIECES = (22, 5, 1, 6)  # tokens; each size meets other kernels
_PREFIX, _LENGTH = _PIECES[0], sum(_PIECES)
_TIMES_ROUNDING = 4
_LEAST_TOLERANCE = 1e-4
_UNRELATED = 0.9  # the error of logits that have little to do with the right ones
_NO_RESULT = 9.0

Way = Literal["one pass", "stepwise", "rolled back", "restored", "batched"]
Concession = Literal["alternatives", "packing", "stacking", "batching", "rollback", "restoring", "trust"]
Run = list[tuple[int, mx.array]]  # one sequence's logits, each with the position of their first row


class Check(Struct, frozen=True):
    rounding: float  # all of these are shares of the logits' spread
    tolerance: float
    errors: dict[Way, float]  # before any concession
    conceded: tuple[Concession, ...]
    raised: dict[Way, str] = {}


def _errors(logits: mx.array, right: mx.array) -> list[float]:
    """Of each row. A constant added to a row changes no probability."""
    ours, theirs = (np.array(one.astype(mx.float32), np.float64) for one in (logits, right))
    barred = np.isneginf(ours) & np.isneginf(theirs)
    with np.errstate(invalid="ignore"):
        ours, theirs = np.where(barred, 0, ours), np.where(barred, 0, theirs)
        errors = (ours - theirs).std(axis=1) / np.maximum(theirs.std(axis=1), 1e-9)
    return [float(error) if math.isfinite(error) else _NO_RESULT for error in errors]


class _Trials:
    def __init__(self, target: Target) -> None:
        self._target = target
        first, count = (1000, 997) if target.vocab_size > 4000 else (40, 199)  # ordinary ones
        self.tokens = mx.array([first + (7 * at * at + 13 * at) % count for at in range(_LENGTH)], mx.int32)
        self._wrong = self.tokens[::-1] + 1

    def _feed(self, state: ModelState, size: int, wrong: int = 0) -> Feed:
        at = state.length
        tokens = mx.concatenate([self.tokens[at : at + size], self._wrong[:wrong]])
        return Feed(state, tokens, at, size + wrong, tentative=bool(wrong))

    def _pass(self, *parts: tuple[ModelState, int, int]) -> list[Run]:
        """Each part is a state, its right tokens, and the wrong ones after them, which are rolled back."""
        feeds, runs, start = [self._feed(*part) for part in parts], [], 0
        logits = self._target.forward(feeds, eager=True).logits
        assert logits is not None
        mx.eval(logits)
        for feed, (state, size, _) in zip(feeds, parts, strict=True):
            state.trim(feed.position + size)
            runs.append([(feed.position, logits[start : start + size])])
            start += feed.wanted
        return runs

    def _alone(self, state: ModelState, size: int, wrong: int = 0) -> Run:
        return self._pass((state, size, wrong))[0]

    def whole(self) -> Iterator[Run]:
        yield self._alone(self._target.new_state(), _LENGTH)

    def stepwise(self) -> Iterator[Run]:
        self._state = state = self._target.new_state()
        self._alone(state, _PREFIX)
        self._saved = state.read(0, _PREFIX), state.read_window(0, _PREFIX), state.snapshot()
        yield [piece for _ in range(3) for piece in self._alone(state, 1)]

    def rolled_back(self) -> Iterator[Run]:
        """After `stepwise`."""
        self._alone(self._state, 2, wrong=7)
        yield self._alone(self._state, 5)

    def restored(self) -> Iterator[Run]:
        """After `stepwise`, whose state has moved on since."""
        state, (full, window, snapshot) = self._target.new_state(), self._saved
        state.restore(_PREFIX, [full], snapshot)
        state.restore_window(0, [window])
        yield self._alone(state, 4)

    def batched(self, *, rolling: bool = True) -> Iterator[Run]:
        one, other = self._target.new_state(), self._target.new_state()
        self._pass((one, 9, 0), (other, 20, 0))
        ragged = self._pass((one, 3, 3 if rolling else 0), (other, 1, 1 if rolling else 0))
        later = [self._pass((one, 1, 0), (other, 1, 0)), self._pass((other, 3, 0), (one, 3, 0))[::-1]]
        yield from (first + second + third for first, second, third in zip(ragged, *later, strict=True))


def compile_batches(target: Target) -> None:
    """For a load that needs no check."""
    list(_Trials(target).batched())


def _score(trial: Callable[[], Iterator[Run]], right: mx.array) -> float:
    """The worst sequence's median row, since rounding may tip a router in any one row."""
    return max(
        statistics.median(error for at, rows in run for error in _errors(rows, right[at : at + len(rows)]))
        for run in trial()
    )


def concede(target: Target, concession: Concession) -> None:
    """Those that are not the target's own are the loader's to honour."""
    if concession == "alternatives" and (gpu := target.backend.gpu) is not None:
        gpu.ways, gpu.tracing = Ways(), False
    elif concession == "packing":
        unshare(target)
    elif concession == "stacking":
        target.stacking = False


class _AlternativesSuspectError(Exception):
    """Something failed while they were in use."""


def self_check(target: Target, progress: Callable[[str], None]) -> Check:
    """It takes 17 passes, and one more with quantised keys. Each concession takes some again."""
    errors, raised = dict[Way, float](), dict[Way, str]()
    try:
        return _check(target, progress, errors, raised)
    except _AlternativesSuspectError:
        concede(target, "alternatives")
    check = _check(target, progress, errors, raised)
    return replace(check, conceded=("alternatives", *check.conceded))


def _check(
    target: Target, progress: Callable[[str], None], errors: dict[Way, float], raised: dict[Way, str]
) -> Check:
    trials, conceded = _Trials(target), list[Concession]()
    progress("checking this machine's rounding")
    right, stepped = target.plain_forward()(trials.tokens), target.plain_forward()
    pieces = [stepped(part) for part in mx.split(trials.tokens, np.cumsum(_PIECES[:-1]).tolist())]
    rounding = statistics.quantiles(_errors(mx.concatenate(pieces[1:]), right[_PREFIX:]), n=4)[-1]
    coarsest = right.dtype if target.backend.gpu else mx.bfloat16  # in which the CPU kernels hold keys
    tolerance = max(_TIMES_ROUNDING * max(rounding, mx.finfo(coarsest).eps / 2), _LEAST_TOLERANCE)
    if rounding >= _UNRELATED:
        return Check(rounding, tolerance, {}, ("trust",))

    def fails(way: Way, trial: Callable[[], Iterator[Run]]) -> bool:
        progress(f"checking logits: {way}")
        try:
            score = _score(trial, right)
        except LIBRARY_ERRORS as error:
            if device_trouble(str(error)):  # which passes, so nothing of it should be remembered
                raise
            score, raised[way] = _NO_RESULT, detail(error, 300)
        errors.setdefault(way, score)
        return score > tolerance

    def give_up(concession: Concession) -> None:
        if target.backend.gpu is not None and target.backend.gpu.tracing:
            raise _AlternativesSuspectError
        concede(target, concession)
        conceded.append(concession)

    with whole_keys(target):
        wrong = fails("one pass", trials.whole)
    if not wrong and any(slot.kv_bits for slot in target.slots):
        # A rounded key may fall on the next code, so the features can differ as much as quantising does.
        [[(_, own)]] = trials.whole()
        loss = statistics.median(_errors(own[_PREFIX:], right[_PREFIX:]))
        right, tolerance, wrong = own, max(tolerance, loss), loss >= _UNRELATED
    if wrong or fails("stepwise", trials.stepwise):
        give_up("packing")
        right = target.plain_forward()(trials.tokens)
        if fails("stepwise", trials.stepwise):
            give_up("trust")

    rolling = not fails("rolled back", trials.rolled_back)
    if not rolling and target.stacking:
        give_up("stacking")
        rolling = not (fails("stepwise", trials.stepwise) or fails("rolled back", trials.rolled_back))
    if not rolling:
        give_up("rollback")
    if fails("restored", trials.restored):
        give_up("restoring")
    while fails("batched", lambda: trials.batched(rolling=rolling)):
        if not target.stacking:
            give_up("batching")
            break
        give_up("stacking")
    return Check(rounding, tolerance, errors, tuple(conceded), raised)
