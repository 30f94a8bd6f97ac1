"""How much text and how many tries a run takes, to end in about the time that it is given."""

import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from paceline.engines.offline.quantizing.job import SEQUENCE_TOKENS, USUAL_SEQUENCES, Job, Tokens

_PROBE_TOKENS = 256  # a recurrence keeps its state for every token until the gradient comes back
_LEVELS = (0.1, 0.15, 0.25, 0.4, 0.6, 1, 1.5, 2.5, 4)


class Effort(NamedTuple):
    sequences: int  # for the moments
    probed: int  # for the gradients
    tries: int  # grids for each group

    def probes(self, calibration: Sequence[Tokens]) -> list[Tokens]:
        return [tokens[:_PROBE_TOKENS] for tokens in calibration[: self.probed]]


def _at(level: float) -> Effort:
    return Effort(
        round(USUAL_SEQUENCES * level), min(12, max(2, round(12 * level))), 4 * math.ceil(8 * level)
    )


def _multiplications_a_second() -> float:
    x, times = np.ones((1024, 1024), np.float32), []
    for _ in range(5):
        began = time.perf_counter()
        x @ x.copy()
        times.append(time.perf_counter() - began)
    return 1024**3 / min(times)


def _work(effort: Effort, shapes: Sequence[Sequence[int]], held_out: int) -> float:
    """In multiplications of a float32 product. The constants are from runs on a CPU."""
    weights = sum(map(math.prod, shapes))
    squares = sum(shape[-1] ** 2 for shape in shapes)
    rounding = sum(math.prod(shape) * (1.1 * shape[-1] + 300 * effort.tries + 5800) for shape in shapes)
    passes = 2.2 * (effort.probed * _PROBE_TOKENS + held_out)
    return passes * weights + effort.sequences * SEQUENCE_TOKENS * 0.36 * (weights + squares) + rounding


def choose_effort(job: Job, shapes: Sequence[Sequence[int]], say: Callable[[str], None]) -> Effort:
    if job.minutes is None:
        return _at(1)
    rate, held_out = 60 * _multiplications_a_second(), sum(map(len, job.held_out))
    minutes = {level: _work(_at(level), shapes, held_out) / rate for level in _LEVELS}
    level = max((level for level in _LEVELS if minutes[level] <= job.minutes), default=_LEVELS[0])
    if minutes[level] > job.minutes:
        say(f"Note: the quickest run takes about {minutes[level]:.1f} minutes, more than --minutes.")
    return _at(level)
