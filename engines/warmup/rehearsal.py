"""Real rounds before the first request, so that a pairing that cannot run fails at load.

A GPU also compiles a kernel when it first meets it, which the governor would take for that width's cost. So
there every width is run once, and a few again for the governor's first costs.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import mlx.core as mx

from paceline.engines.backends.stock.gpu import ROUND_ROWS
from paceline.engines.drafters.base import Drafter
from paceline.engines.governor import LOOKUP, Choice, Draft, FixedWidth, Pass, RequestStats
from paceline.engines.governor.costs import SECOND_HAND, load_of
from paceline.engines.governor.learnt import Learnt, Timings
from paceline.engines.loop.model import LoadedModel
from paceline.engines.loop.scheduler import Scheduler
from paceline.engines.messages import Event, Failed, Request, Sampling
from paceline.engines.models.base import LoadError

_TIMED = (2, 6, ROUND_ROWS - 1, 0)  # draft tokens
_PROMPT = 136  # enough for the kernels of prompts, and of long lookup drafts
_READ = 48
_SAMPLING = Sampling(temperature=0.7, top_k=20, top_p=0.9, presence_penalty=1.0)


class _Script(FixedWidth):
    """Runs every drafter to each width in turn, and verifies that many tokens, whatever they propose."""

    def __init__(self, widths: Sequence[int], depths: Mapping[str, int]) -> None:
        super().__init__(0, None, 0, blind=False)
        self.widths, self._depths, self._mark = list(widths), depths, 0.0
        self.seconds: dict[str | None, dict[int, float]] = {}  # the latest, by drafter and width
        self.load = (1, 0)

    def begin(self) -> None:
        self._mark = time.perf_counter()

    def _lap(self, drafter: str | None, width: int) -> None:
        self.seconds.setdefault(drafter, {})[width] = max(time.perf_counter() - self._mark, 1e-9)
        self.begin()

    def plan(self, rows: Sequence[RequestStats]) -> list[Pass]:
        return [
            Pass(name, min(self.widths[0], most)) for name, most in self._depths.items() if self.widths[0]
        ]

    def caught_up(self, drafter: str, tokens: int) -> None:
        self.begin()

    def drafted(self, rows: Sequence[RequestStats], done: Pass) -> None:
        self._lap(done.drafter, done.depth)

    def choose(self, rows: Sequence[RequestStats]) -> list[Choice]:
        width = min(self.widths[0], rows[0].remaining - 1)
        return [Choice(Draft(LOOKUP, [*range(40, 40 + width)]) if width else None, width)]

    def verified(self, rows: Sequence[RequestStats], drafted: int | None) -> None:
        self._lap(None, drafted or 0)
        self.load = load_of(rows)
        self.widths.pop(0)


def reading_cost(drafter: Drafter) -> float:
    """Seconds for each token that a draft model reads, lest its first long prompt seem free."""
    tokens, seconds = [40 + at % 61 for at in range(_READ + 1)], []
    for _ in range(2):  # the first may compile kernels
        session, began = drafter.start(), time.perf_counter()
        session.begin(tokens, (), reuse=False)
        drafter.catch_up(session, tokens, size := session.behind)
        mx.eval(session.arrays())
        seconds.append((time.perf_counter() - began) / max(size, 1))
    return min(seconds)


def rehearse(engine: LoadedModel, widest: int, progress: Callable[[str], None], *, timed: bool) -> Learnt:
    """`widest` is the longest draft that the policy may verify. Only a GPU is ever `timed`."""
    gpu, widest = engine.target.backend.gpu, min(widest, ROUND_ROWS - 1)
    on_gpu = gpu is not None
    again = [*dict.fromkeys(min(width, widest) for width in _TIMED)] if timed and on_gpu else []
    rows = max([widest + 1, *gpu.ways.affine_rows]) if gpu else 0  # a batch meets those without any draft
    depths = {drafter.kind: drafter.depth for drafter in engine.drafters if drafter.depth}
    script = _Script([*range(rows), *again] if on_gpu else [min(2, widest) * bool(depths)], depths)
    stage = replace(engine, policy=script, cache=None, answers=None, keeper=None, token_s=1e-9)
    events: list[Event] = []
    scheduler, size = Scheduler(stage, events.extend), _PROMPT if on_gpu else 4
    prompt = [40 + at % 61 for at in range(max(1, min(size, engine.spec.max_context // 2)))]
    scheduler.submit(Request(id="warm-up", prompt=prompt, max_tokens=2**20, sampling=_SAMPLING))
    began = time.perf_counter()
    while scheduler.busy and script.widths:
        if on_gpu:
            progress(f"compiling {script.widths[0] + 1} rows")
        if len(script.widths) == len(again):
            script.seconds.clear()
        scheduler.step()
        if not script.seconds and began:
            engine.token_s, began = (time.perf_counter() - began) / max(len(prompt), 8), 0.0
    if failure := next((event for event in events if isinstance(event, Failed)), None):
        raise LoadError(failure.message)
    if script.widths or not again:
        return Learnt()
    cells = {name: {at: (own[at], SECOND_HAND) for at in own} for name, own in script.seconds.items()}
    return Learnt([Timings(name, script.load, own) for name, own in cells.items()])
