"""Each round, the drafter and the width with the most expected tokens for a measured second."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from paceline.engines.governor.acceptance import Acceptance
from paceline.engines.governor.costs import Costs, RecentSpeed, load_of
from paceline.engines.governor.learnt import Learnt
from paceline.engines.governor.policy import GRAMMAR, LOOKUP, Bet, Choice, Draft, Pass, RequestStats
from paceline.engines.governor.splice import splice

PROBE_SHARE = 0.012  # of the working time, at most, goes to drafters that are not expected to pay
_MOST_DRAFTED = 127  # tokens in one round of a whole batch
_MARGIN = 1.02  # a draft must beat the plain step by this, since that can be queued ahead
_HORIZON = 128  # tokens over which catching up is expected to pay off; later, as many as have been answered
_LONGEST_WAIT = 512  # rounds between probes
_FREE_SPEEDS = (1.1, 1.5, 2.0, 2.5, 3.0, 3.5, 4.0, 5.0, 7.0)  # what a drafter adds to is learnt for each
_LIFTS_TO_TRUST = 2
_MOST_PRUDENCE = 3.0  # times its cost, that a drafter must add to a lookup that does well


@dataclass
class _Record:
    """One source on one kind of request."""

    acceptance: Acceptance = field(default_factory=Acceptance)
    ran_at: int = 0  # round
    scored_at: int = 0
    wait: int = 4  # rounds until the next probe
    bonus: float = 1.0  # what cutting by confidence gains over the best fixed width
    # By the speed of the free drafts: the tokens that the drafter has added to a round, and in how many.
    lifts: dict[int, tuple[float, int]] = field(default_factory=dict)


class _Outlook(NamedTuple):
    speed: float  # in plain speeds
    width: int
    depth: int  # worth drafting, so that a confident draft can go past `width`
    probe_depth: int
    probe_cost: float


class _Round(NamedTuple):
    """What some choices are expected to give each row, and their cost in plain steps."""

    tokens: float
    cost: float
    choices: list[Choice]

    @property
    def speed(self) -> float:
        return self.tokens / self.cost


def _paying_cut(chances: Sequence[float], costs: Sequence[float], price: float) -> tuple[float, int]:
    """The most tokens to gain beyond what their time is worth, and the number of draft tokens for that."""
    tokens, best, width = 0.0, (_MARGIN - 1) * price * costs[0], 0
    for count, chance in enumerate(chances[:_MOST_DRAFTED], 1):
        tokens += chance
        if (gain := tokens - price * (costs[count] - costs[0])) > best:
            best, width = gain, count
    return best, width


def _best_cut(chances: Sequence[float], rows: int, costs: Sequence[float], sunk: float) -> tuple[float, int]:
    """The tokens per unit of cost, and the number of draft tokens that gives it. `chances` descend."""
    tokens = float(rows)
    best, width = _MARGIN * tokens / (sunk + costs[0]), 0
    for count, chance in enumerate(chances[:_MOST_DRAFTED], 1):
        tokens += chance
        if (speed := tokens / (sunk + costs[count])) > best:
            best, width = speed, count
    return best, width


class Governor:
    def __init__(self, depths: Mapping[str, int], most: int, clock: Callable[[], float]) -> None:
        """`depths` has the most that each drafter can propose, and `most` caps every draft."""
        self._depths = {name: min(depth, most) for name, depth in depths.items()}
        self._most, self._clock = most, clock
        self._costs = Costs()
        self._records: dict[tuple[str, str], _Record] = defaultdict(_Record)
        self._round, self._mark = 0, clock()
        self._free: _Round | None = None  # this round, were no drafter to run
        self._sunk = 0.0  # the cost of this round's drafting, in plain steps
        self._speed = RecentSpeed()  # what a round's time would give if it were left to the next
        self._free_speed = RecentSpeed()  # that free drafts alone would have given
        self._catching_up = 0.0  # seconds, since the last pass of a drafter
        self._credit = 0.0  # seconds that probes may take
        self._outlooks: dict[str, _Outlook] = {}
        self._outlooks_for: object = None
        self.reason = "nothing has been decoded yet"

    def learnt(self) -> Learnt:
        costs, records = self._costs.learnt(), self._records.items()
        rates = [replace(one.acceptance.rates(*key), lifts=dict(one.lifts)) for key, one in records]
        return Learnt(costs.timings, costs.catching_up, rates)

    def resume(self, learnt: Learnt) -> None:
        """Before the first round. A parked drafter is probed again soon, as the traffic may have changed."""
        self._costs.resume(learnt)
        for rates in learnt.rates:
            self._records[rates.source, rates.kind].acceptance.resume(rates)
            self._records[rates.source, rates.kind].lifts = dict(rates.lifts)

    def adopt(self, drafter: str, depth: int) -> None:
        """Its costs stay, since its shape is the same."""
        self._depths[drafter], self._outlooks_for = min(depth, self._most), None
        for key in [key for key in self._records if key[0].partition("+")[0] == drafter]:
            del self._records[key]

    def _lap(self) -> float:
        before, self._mark = self._mark, self._clock()
        return max(self._mark - before, 1e-9)

    def begin(self) -> None:
        self._lap()

    def worked(self, seconds: float) -> None:
        self._credit += PROBE_SHARE * seconds

    def plan(self, rows: Sequence[RequestStats]) -> list[Pass]:
        if not self._depths or self._costs.plain_is_due(load := load_of(rows)):
            return []
        # Weighing the drafters would be most of a parked round's bookkeeping, so it is kept a while.
        situation = (load, [row.kind for row in rows], self._round // 8)
        if situation != self._outlooks_for:
            self._outlooks = {name: self._outlook(name, rows) for name in self._depths}
            self._outlooks_for = situation
        name, best = max(self._outlooks.items(), key=lambda item: item[1].speed)
        passes = []
        if best.speed <= _MARGIN:
            self.reason = f"{name} is parked on {rows[0].kind}: it would run at {best.speed:.2f}x plain"
        elif self._adds(name, rows, free := self._weigh(rows)):
            self.reason = f"{name} drafts about {best.width} on {rows[0].kind}: {best.speed:.2f}x plain"
            passes.append(Pass(name, best.depth, spliced=True))
        else:
            self.reason = f"free drafts give {free.speed:.2f}x plain, and {name} would add too little to them"
        return passes + self._probe(rows, [other for other in self._depths if not passes or other != name])

    def _adds(self, name: str, rows: Sequence[RequestStats], free: _Round) -> bool:
        """Whether to run a drafter beside the free drafts.

        Unless it is plainly the better source, its average does not tell: where lookup is sure it has little
        to add, and where lookup is at a loss it often is too.
        """
        outlook, self._free = self._outlooks[name], free
        self._free_speed.add(free.tokens, free.cost)
        if outlook.speed > max(free.speed, self._free_speed.value):
            return True
        if rows[0].follow is None:
            return outlook.speed > free.speed
        lift, count = self._records[name, rows[0].kind].lifts.get(
            bisect_right(_FREE_SPEEDS, free.speed), (0, 0)
        )
        if count < _LIFTS_TO_TRUST:
            return 1.5 * outlook.speed > free.speed
        load = load_of(rows)
        cost = self._costs.drafting(name, load, outlook.depth)[outlook.depth] / self._costs.plain(load)
        # The better lookup does, the more of the tokens that a drafter adds would have come cheaply anyway.
        return lift > min(self._free_speed.value, _MOST_PRUDENCE) * self._speed.value * cost

    def _probe(self, rows: Sequence[RequestStats], parked: Sequence[str]) -> list[Pass]:
        if not parked:
            return []
        name = min(parked, key=lambda name: self._due(name, rows))  # so neither starves the other
        outlook = self._outlooks[name]
        price = (outlook.probe_cost + self._costs.catching_up(name, rows)) * self._costs.pace
        self._credit = min(self._credit, 2 * price)  # a good spell does not buy a burst of probes
        if self._round < self._due(name, rows) or self._credit < price:
            return []
        return [Pass(name, outlook.probe_depth, probe=True)]

    def _due(self, name: str, rows: Sequence[RequestStats]) -> int:
        return min(record.ran_at + record.wait for record in (self._records[name, row.kind] for row in rows))

    def _outlook(self, name: str, rows: Sequence[RequestStats]) -> _Outlook:
        load, count = load_of(rows), len(rows)
        most = max(1, min(self._depths[name], _MOST_DRAFTED // count))
        records = [self._records[name, row.kind] for row in rows]
        gains = [
            sum(at) for at in zip(*(record.acceptance.expected(most) for record in records), strict=True)
        ]
        drafting, verifying = (
            self._costs.drafting(name, load, most),
            self._costs.verifying(load, most * count),
        )
        horizon = sum(max(1, min(row.remaining, max(_HORIZON, row.answered))) for row in rows)
        backlog = self._costs.catching_up(name, rows) / horizon  # for each token
        tokens, best, width = float(count), 0.0, 1
        for size in range(1, most + 1):
            tokens += gains[size - 1]
            if (speed := tokens / (drafting[size] + verifying[size * count] + backlog * tokens)) > best:
                best, width = speed, size
        bonus = sum(record.bonus for record in records) / count
        allowed = drafting[width] + (0.02 + max(bonus - 1, 0) / 2) * (
            drafting[width] + verifying[width * count]
        )
        depth = max(size for size in range(width, min(most, 2 * width + 2) + 1) if drafting[size] <= allowed)
        probe_depth = min(most, 1 + sum(gain > 0.1 * count for gain in gains))
        speed = best * verifying[0] / count * bonus
        return _Outlook(speed, width, depth, probe_depth, drafting[probe_depth])

    def caught_up(self, drafter: str, tokens: int) -> None:
        self._costs.caught_up(drafter, tokens, seconds := self._lap())
        self._catching_up += seconds

    def drafted(self, rows: Sequence[RequestStats], done: Pass) -> None:
        seconds, load = self._lap(), load_of(rows)
        self._costs.drafted(done.drafter, load, done.depth, seconds)
        if done.probe:
            self._credit -= seconds + self._catching_up
        else:
            self._sunk += seconds / self._costs.pace / self._costs.plain(load)
        self._catching_up, self._outlooks_for = 0.0, None

        # The outlook knows only fixed widths. See what the drafter's confidence adds to that.
        records = [self._records[done.drafter, row.kind] for row in rows]
        each = [
            record.acceptance.chances(row.drafts[-1], done.depth)
            for record, row in zip(records, rows, strict=True)
        ]
        width, sunk = min(self._outlooks[done.drafter].width, done.depth), seconds / self._costs.pace
        costs = self._costs.verifying(load, done.depth * len(rows))
        fixed = (len(rows) + sum(sum(chances[:width]) for chances in each)) / (
            sunk + costs[width * len(rows)]
        )
        cut, _ = _best_cut(
            sorted((c for chances in each for c in chances), reverse=True), len(rows), costs, sunk
        )
        for record in records:
            record.ran_at = self._round
            record.bonus += 0.05 * (min(cut / fixed, 1.5) - record.bonus)

        for row in rows:
            self._splice(row)
        if free := self._free:
            both = self._weigh(rows, (done.drafter, LOOKUP, GRAMMAR))
            gain = both.tokens - free.tokens - self._speed.value * (both.cost - free.cost)
            lift, count = records[0].lifts.get(level := bisect_right(_FREE_SPEEDS, free.speed), (0.0, 0))
            records[0].lifts[level] = lift + (gain - lift) * max(1 / (count + 1), 0.05), count + 1

    def _splice(self, row: RequestStats) -> None:
        def rates(draft: Draft, position: int) -> float:
            return self._records[draft.source, row.kind].acceptance.rate(draft, position)

        if row.follow is not None:
            found = next((draft for draft in row.drafts if draft.source == LOOKUP), None)
            both = splice(row.drafts[-1], found, row.follow, rates, self._most)
            if both.tokens:
                both.usable = row.allows(both.tokens)
                row.drafts.append(both)

    def choose(self, rows: Sequence[RequestStats]) -> list[Choice]:
        chosen = self._weigh(rows)
        self._speed.add(chosen.tokens, chosen.cost + self._sunk)
        if not self._depths:
            drafting = next((choice.draft for choice in chosen.choices if choice.width), None)
            self.reason = (
                f"{drafting.source} drafts: {chosen.speed:.2f}x plain" if drafting else "no draft would pay"
            )
        return chosen.choices

    def _weigh(self, rows: Sequence[RequestStats], sources: Collection[str] | None = None) -> _Round:
        """Each row's best draft, cut where the whole batch stops gaining."""
        if not any(row.drafts for row in rows) or self._costs.plain_is_due(load := load_of(rows)):
            return _Round(1.0, 1.0, [Choice(None, 0)] * len(rows))
        offers = [
            [
                (draft, self._records[draft.record, row.kind].acceptance.chances(draft, self._most))
                for draft in row.drafts
                if sources is None or draft.source in sources
            ]
            for row in rows
        ]
        longest = sum(max((len(chances) for _, chances in offer), default=0) for offer in offers)
        costs = self._costs.verifying(load, min(longest, _MOST_DRAFTED))
        price = self._speed.value * len(rows) / costs[0]
        best: list[tuple[Draft | None, list[float]]] = [
            max(offer, key=lambda one: _paying_cut(one[1], costs, price), default=(None, []))
            for offer in offers
        ]
        merged = sorted(
            ((c, index) for index, (_, chances) in enumerate(best) for c in chances), reverse=True
        )
        _, total = _paying_cut([chance for chance, _ in merged], costs, price)
        widths = [0] * len(rows)
        for _, index in merged[:total]:
            widths[index] += 1
        choices = [Choice(draft, width) for (draft, _), width in zip(best, widths, strict=True)]
        return _Round(
            1 + sum(chance for chance, _ in merged[:total]) / len(rows), costs[total] / costs[0], choices
        )

    def verified(self, rows: Sequence[RequestStats], drafted: int | None) -> None:
        seconds = self._lap()
        if drafted is not None:
            self._costs.verified(load_of(rows), drafted, seconds)
        self.worked(seconds)
        self._round += 1
        self._sunk, self._free = 0.0, None

    def committed(self, row: RequestStats, tokens: Sequence[int], *, last: bool) -> None:
        for draft in row.drafts:
            # While a lookup stays right, each round offers the rest of the same draft.
            repeated = draft.source == LOOKUP and any(bet.draft.source == LOOKUP for bet in row.bets)
            if draft.source != GRAMMAR and not repeated:
                row.bets.append(Bet(draft, row.kind))
        row.bets = [bet for bet in row.bets if not self._settle(bet, tokens, last)]

    def _settle(self, bet: Bet, tokens: Sequence[int], last: bool) -> bool:
        missed = False
        for guess, token in zip(bet.draft.tokens[bet.hits :], tokens, strict=False):
            if missed := guess != token:
                break
            bet.hits += 1
        if not (missed or last or bet.hits == len(bet.draft.tokens)):
            return False
        record, staleness = self._records[bet.draft.record, bet.kind], 1.0
        if bet.draft.source != LOOKUP and not bet.draft.groups:
            staleness = min(
                max((self._round - record.scored_at) / 8, 1), 4
            )  # probes are few, so each counts more
            record.scored_at, self._outlooks_for = self._round, None
            record.wait = max(record.wait // 4, 4) if bet.hits else min(record.wait * 2, _LONGEST_WAIT)
        record.acceptance.score(bet.draft, bet.hits, missed=missed, staleness=staleness)
        return True
