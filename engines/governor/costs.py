"""What this machine takes to draft and to verify, by width, batch size and context length.

Seconds are a shared pace times a curve's value. A warming chip or a busy neighbour moves the pace,
so widths measured at different times stay comparable. What is unmeasured or stale is estimated low,
so that it gets tried when, and only when, it might pay.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from paceline.engines.governor.learnt import Learnt, Timings
from paceline.engines.governor.policy import RequestStats

_PLAIN_EVERY = 256  # rounds; every width is judged against the plain step, so that must stay known
_GUESSED_ROW = 0.05  # plain steps for one more token, until a width has been measured
_GUESSED_DRAFT = 0.02  # likewise for each token of a drafter's pass
# A wide draft is dear to try again, so a cost that was measured twice is doubted only slowly.
_TRUST, _TRUSTED_FOR = 0.9, 2000  # of that cost, at least; and the rounds in which that halves, at most
_FEW = 4  # measurements
_HOPE = 0.9  # of the slope so far, for widths that are beyond all that were measured
_RECENT = 0.95  # of the latest rounds' speed, that is kept at each
SECOND_HAND = 3  # measurements that a cost from elsewhere counts as: it guides, and soon gives way


@dataclass(slots=True)
class _Cell:
    value: float
    count: int
    at: int


class Curve:
    """A cost that never falls as its size grows."""

    def __init__(self) -> None:
        self.cells: dict[int, _Cell] = {}
        self.now = 0

    def record(self, size: int, value: float) -> float:
        """Returns the value over what was expected, or 1 where too little was known to tell."""
        self.now += 1
        cell = self.cells.setdefault(size, _Cell(value, 0, self.now))
        age, surprise = self.now - cell.at, min(max(value / cell.value, 0.6), 1.5)
        cell.count, cell.at = cell.count + 1, self.now
        # A first run may compile a kernel, and a width that has once seemed dear is seldom tried again.
        if cell.count <= _FEW and value < 0.75 * cell.value:
            cell.value = value
            return 1.0
        cell.value *= surprise ** max(1 / cell.count, 0.02, min(0.5, age / 400))
        return surprise if age < 32 and cell.count > 8 else 1.0

    def values(self, most: int, guessed_slope: float) -> list[float]:
        """The estimates for the sizes from 0 to `most`."""
        base = self.cells[0].value if 0 in self.cells else 0.0
        sizes, ceiling, believed = sorted(self.cells.keys() - {0}), float("inf"), {}
        for size in reversed(sizes):  # a size seldom measured costs no more than a larger one
            cell = self.cells[size]
            ceiling = believed[size] = cell.value if cell.count > _FEW else min(ceiling, cell.value)
        points = [(0, base)]
        for size in sizes:
            cell, below = self.cells[size], points[-1][1]
            doubt = 1 + (self.now - cell.at) / (10 * min(cell.count, 8) ** 3) if below else 1
            doubted = below + max(believed[size] - below, 0) / doubt
            span = _TRUSTED_FOR * min(cell.count / (2 * _FEW), 1) ** 2
            trust = _TRUST / (1 + (self.now - cell.at) / span) if cell.count > 1 else 0.0
            points.append((size, max(doubted, trust * believed[size])))
        result = [base]
        for (low, start), (high, end) in pairwise(points):
            if low >= most:
                break
            result += [start + (end - start) * (i / (high - low)) ** 1.3 for i in range(1, high - low + 1)]
        measured = points if base else points[1:]  # a drafter's pass has a fixed part
        slope = guessed_slope
        if len(measured) > 1:
            # The first rows are nearly free, so the later ones tell more of what lies beyond.
            size, value = measured[-1]
            middle = max((point for point in measured if point[0] <= size / 2), default=measured[0])
            slope = _HOPE * max((value - point[1]) / (size - point[0]) for point in (measured[0], middle))
        last = result[-1]
        return result + [last + slope * i for i in range(1, most - len(result) + 2)]


class RecentSpeed:
    """In plain speeds. It falls at once when an easy stretch, such as a copy, has ended."""

    def __init__(self) -> None:
        self.value = self._tokens = self._cost = 1.0
        self._latest: deque[float] = deque(maxlen=4)

    def add(self, tokens: float, cost: float) -> None:
        self._latest.append(tokens / cost)
        self._cost += (1 - _RECENT) * (cost - self._cost)
        self._tokens += (1 - _RECENT) * (tokens - self._tokens)
        self._tokens = min(self._tokens, max(self._latest) * self._cost)
        self.value = max(self._tokens / self._cost, 1.0)


def load_of(rows: Sequence[RequestStats]) -> tuple[int, int]:
    """The batch size, and the context length to within a factor of two."""
    return len(rows), (sum(row.context for row in rows) // 512).bit_length()


class Costs:
    def __init__(self) -> None:
        self.pace = 1.0
        self._verifying: dict[tuple[int, int], Curve] = defaultdict(Curve)
        self._drafting: dict[tuple[str, tuple[int, int]], Curve] = defaultdict(Curve)
        self._catching_up: dict[str, float] = {}  # for each token
        self._unpaced = 0  # plain steps still to time, before remembered costs can be trusted

    def learnt(self) -> Learnt:
        curves = [*(((None, load), one) for load, one in self._verifying.items()), *self._drafting.items()]
        timings = [
            Timings(*key, {size: (cell.value * self.pace, cell.count) for size, cell in curve.cells.items()})
            for key, curve in curves
            if curve.cells
        ]
        return Learnt(timings, {name: each * self.pace for name, each in self._catching_up.items()})

    def resume(self, learnt: Learnt) -> None:
        for one in learnt.timings:
            curve = self._drafting[one.drafter, one.load] if one.drafter else self._verifying[one.load]
            curve.cells = {size: _Cell(value, min(count, 8), 0) for size, (value, count) in one.cells.items()}
        self._catching_up, self._unpaced = dict(learnt.catching_up), 2 * bool(learnt.timings)

    def _borrow(self, load: tuple[int, int]) -> None:
        """A new length of context starts from a shorter one's costs, which are no higher."""
        shorter = (other for other, curve in self._verifying.items() if 0 in curve.cells and other < load)
        if (near := max(shorter, default=(0, 0)))[0] != load[0]:
            return
        curve, added = self._verifying[load], max(self.plain(load) - self.plain(near), 0)
        pairs = [(curve, self._verifying[near], added)]
        for name in [name for name, other in self._drafting if other == near]:
            pairs.append((self._drafting[name, load], self._drafting[name, near], 0.0))
        for own, other, more in pairs:
            for size, cell in other.cells.items():
                own.cells.setdefault(size, _Cell(cell.value + more, min(cell.count, SECOND_HAND), own.now))

    def plain_is_due(self, load: tuple[int, int]) -> bool:
        curve = self._verifying[load]
        cell = curve.cells.get(0)
        return cell is None or cell.count < 2 or bool(self._unpaced) or curve.now - cell.at > _PLAIN_EVERY

    def plain(self, load: tuple[int, int]) -> float:
        return self._verifying[load].cells[0].value

    def verifying(self, load: tuple[int, int], most: int) -> list[float]:
        """By the number of draft tokens in the whole batch."""
        return self._verifying[load].values(most, _GUESSED_ROW * self.plain(load) / load[0])

    def drafting(self, drafter: str, load: tuple[int, int], most: int) -> list[float]:
        """By depth."""
        return self._drafting[drafter, load].values(most, _GUESSED_DRAFT * self.plain(load))

    def catching_up(self, drafter: str, rows: Sequence[RequestStats]) -> float:
        return self._catching_up.get(drafter, 0.0) * sum(row.behind.get(drafter, 0) for row in rows)

    def verified(self, load: tuple[int, int], drafted: int, seconds: float) -> None:
        curve = self._verifying[load]
        if self._unpaced and not drafted:
            self._unpaced -= 1
            if 0 in curve.cells and curve.cells[0].count > 1:  # the machine may be warmer or busier now
                self.pace = seconds / curve.cells[0].value
                return
        self.pace *= curve.record(drafted, seconds / self.pace) ** 0.2
        if not drafted and len(curve.cells) == 1 and curve.cells[0].count == 2:
            self._borrow(load)

    def drafted(self, drafter: str, load: tuple[int, int], depth: int, seconds: float) -> None:
        self._drafting[drafter, load].record(depth, seconds / self.pace)

    def caught_up(self, drafter: str, tokens: int, seconds: float) -> None:
        each = seconds / self.pace / tokens
        # A short run is mostly overhead, so a lower figure is believed at once.
        self._catching_up[drafter] = min(each, 0.9 * self._catching_up.get(drafter, each) + 0.1 * each)
