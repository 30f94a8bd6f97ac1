"""Finds, by trying, how much of a model can share a pass; and measures its state."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import accumulate
from typing import cast

import mlx.core as mx

from paceline.config.footprint import StateSize
from paceline.engines.backends.hooks import replaced
from paceline.engines.models.anatomy import PROBE_TOKENS
from paceline.engines.models.base import Feed, join
from paceline.engines.models.state import ModelState, OpaqueState
from paceline.engines.models.target import Target

# Of what a layer adds to a row. Rounding stays well below this, and a wrong position above.
_TOLERANCE = 0.15
_ROUNDING = 0.05  # of the row itself, which in 16 bits is rounded more coarsely than a small addition
_TIPPED = 2  # rows that may be wrong all the same, since rounding may tip a router
_LONG = 512  # tokens; the libraries' buffers grow in steps of half this

Trace = list[mx.array]  # [tokens, width] after each layer, and last the logits


def _trace(target: Target, feeds: list[Feed], forced: Trace | None = None) -> Trace:
    """With `forced`, each layer is given the rows from there, so that rounding cannot build up."""
    starts = dict(
        zip(map(id, feeds), accumulate((feed.tokens.size for feed in feeds), initial=0), strict=False)
    )
    traces: dict[int, Trace] = {}  # by their first row: sequences that are not packed have one each

    def watch(x: mx.array) -> mx.array:
        now = target.current.get()
        start, count = starts[id(now.feeds[0])], now.rows.positions.size
        # It may have several streams, or a forward for single tokens that goes around its layers.
        if x.size != count * x.shape[-1] or (forced is not None and len(forced) == 1):
            return x
        (trace := traces.setdefault(start, [])).append(x.reshape(count, -1).astype(mx.float32))
        if forced is None:
            return x
        return forced[len(trace) - 1][start : start + count].astype(x.dtype).reshape(x.shape)

    target.current.watch = watch
    try:
        logits = cast(mx.array, target.forward(feeds).logits)
    finally:
        target.current.watch = None
    return [*map(join, zip(*map(traces.get, sorted(traces)), strict=True)), logits]


def whole_keys(target: Target) -> AbstractContextManager[None]:
    """Sets `kv_bits` aside for a comparison: at 4 bits, rounding moves a row as far as a wrong position."""
    return replaced((slot, "kv_bits", None) for slot in target.slots)


def _own_forward(target: Target, tokens: list[int]) -> Trace:
    """One token at a time, with the library's own caches."""
    packed, dense, target.packed, target.dense = target.packed, target.dense, False, []
    state, steps = target.new_state(), []
    for position, token in enumerate(tokens):
        steps.append(_trace(target, [Feed(state, mx.array([token]), position, 1)]))
    target.packed, target.dense = packed, dense
    mx.eval(trace := [mx.concatenate(list(rows)) for rows in zip(*steps, strict=True)])
    return trace


def _misses(trace: Trace, expected: Trace) -> int:
    """The most rows that are wrong after any one layer."""
    norm, excess = mx.linalg.norm, []
    for index, (rows, right) in enumerate(zip(trace, expected, strict=True)):
        added = right - expected[index - 1] if 0 < index < len(expected) - 1 else right
        allowed = _TOLERANCE * (norm(added, axis=1) + _ROUNDING * norm(right, axis=1))
        excess.append(norm(rows - right, axis=1) > allowed)
    return int(mx.stack(excess).sum(axis=1).max())


def _try(target: Target, expected: Trace) -> None:
    """Interleaved sequences, one rolled back, must give what the library's own forward gave."""
    one, other, tokens = target.new_state(), target.new_state(), mx.array(PROBE_TOKENS)

    def run(far: int, *parts: tuple[ModelState, list[int]]) -> Trace:
        """The first row is a stranger's, far into its sequence."""
        feeds = [Feed(target.new_state(), tokens[:1], far, 1)] + [
            Feed(state, tokens[mx.array(at)], state.length, len(at), tentative=True) for state, at in parts
        ]
        rows = mx.array([0] + [index for _, at in parts for index in at])
        return [layer[1:] for layer in _trace(target, feeds, [layer[rows] for layer in expected])]

    first = run(37, (other, [0]), (one, [0, 1, 3]))
    again = run(101, (target.new_state(), [0]), (target.new_state(), [0, 1, 3]))
    if not mx.array_equal(mx.concatenate(first, axis=1), mx.concatenate(again, axis=1), equal_nan=True):
        raise ValueError("a row then depends on its neighbour's position")
    one.trim(2)
    second = run(251, (one, [2, 3]), (other, [1]))
    ours = [mx.concatenate([early[2:3], late]) for early, late in zip(first, second, strict=True)]
    if _misses(ours, [layer[mx.array([1, 2, 3, 1])] for layer in expected]) > _TIPPED - target.lockstep:
        raise ValueError("its layers then give other rows than in its own forward")


def _concessions(target: Target) -> Iterator[None]:
    """Each step gives the library's code more of what it is used to."""
    # A forward may look for a cache class of its own making, and would not know our stand-in for it.
    if all(slot.kind.__module__.endswith(("models.cache", "builtins")) for slot in target.slots):
        yield
        while open_mixers := [mixer for mixer in target.mixers if not mixer.wrapped]:
            failed = {mixer.kind for mixer in open_mixers if mixer.failed}
            for mixer in open_mixers:
                if not failed or mixer.kind in failed:
                    mixer.wrap()
            yield
    target.unpack()
    yield
    target.dense = []
    yield
    target.lockstep = False


def _agrees_with_itself(target: Target) -> bool:
    tokens = [token + step for step in range(4) for token in PROBE_TOKENS]
    expected = _own_forward(target, tokens)
    with whole_keys(target):
        whole = _trace(target, [Feed(target.new_state(), mx.array(tokens), 0, len(tokens))], expected)
    return _misses(whole, expected) <= _TIPPED


def fit(target: Target, warn: Callable[[str], None]) -> None:
    expected, reason = _own_forward(target, PROBE_TOKENS), ""
    for _ in _concessions(target):
        try:
            with whole_keys(target):
                _try(target, expected)
            target.state_size = _measure(target)
            break
        except Exception as error:  # the library's code, on arguments that it has never met
            reason = str(error).strip().partition("\n")[0][:160]
    else:
        warn(
            "requests cannot share a pass on this architecture, so batching gains nothing: several at once "
            f"take as long as one after another. For a bug report: {reason}"
        )
        target.state_size = _measure(target)
    if target.lockstep:
        warn(
            "requests share only this architecture's linear layers, so batching gains less than usual when "
            "several arrive at once"
        )
    if not target.packed and not _agrees_with_itself(target):
        warn(
            "the library's code for this architecture gives other results for a whole prompt than token by "
            "token, so its answers may be wrong. Prefer another model"
        )


def unshare(target: Target) -> None:
    """The last concession at once: the library's forward for each sequence, with its own caches."""
    target.unpack()
    target.dense, target.lockstep, target.stacking = [], False, False
    target.state_size = _measure(target)


def _nbytes(arrays: list[mx.array]) -> int:
    return sum(array.nbytes for array in arrays)


def _measure(target: Target) -> StateSize:
    target.forward([Feed(state := target.new_state(), mx.array(PROBE_TOKENS), 0, 0)])
    token, fixed = _nbytes(state.read(0, 1)), _nbytes(state.snapshot())
    window_token = _nbytes(state.read_window(0, 1))
    caches = [layer.cache for layer in state.layers.values() if isinstance(layer, OpaqueState)]
    if any(type(cache).__name__ != "ArraysCache" for cache in caches):  # it may grow; nothing is evaluated
        target.forward([Feed(state, mx.zeros(_LONG, mx.int32), state.length, 0)])
        token += max(0, _nbytes(state.snapshot()) - fixed) // _LONG
    return StateSize(token, window_token, target.window, fixed)
