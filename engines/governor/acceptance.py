"""How often one source's drafts are right on one kind of request.

An answer does not depend on what was drafted, so every draft is scored against it afterwards, even one
that was never verified. A probe thus costs only the drafter's own pass, and lookup learns for free.
"""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass

from paceline.engines.governor.learnt import Rates
from paceline.engines.governor.policy import GRAMMAR, LOOKUP, Draft

_KEPT = 0.99  # of the evidence, at each new draft
# A long memory is steady but slow, so a run of surprises all in one direction clears most of it (CUSUM).
_TOLERATED, _ALARM, _KEPT_AT_ALARM = 0.5, 5.0, 3.0  # standard deviations twice; drafts
_CONFIDENCES = (0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97, 0.99)
_HOPELESS = 0.01


@dataclass(slots=True)
class _Rate:
    hits: float = 0.0
    trials: float = 0.0

    def towards(self, prior: float, weight: float) -> float:
        return (self.hits + prior * weight) / (self.trials + weight)

    def fade(self, kept: float) -> None:
        self.hits *= kept
        self.trials *= kept


def _signal(draft: Draft, position: int) -> tuple[int, int, float]:
    """How sure the source is of that token, as a level; its group; and the chance to start from."""
    confidence = draft.confidence[position]
    if draft.groups:
        group = draft.groups[position]
    else:
        group = int(draft.recalled) if draft.source == LOOKUP else (position > 0) + (position > 3)
    return bisect_right(_CONFIDENCES, confidence), group, confidence


class Acceptance:
    def __init__(self) -> None:
        # Each rate is conditional on all the tokens before being right.
        self._by_position = [_Rate(1.6, 2.0)]  # hopeful, so that a new drafter is tried
        self._drafts = 0.0  # in the evidence
        self._better = self._worse = 0.0  # than expected, lately
        self._by_level: dict[int, _Rate] = defaultdict(_Rate)
        self._by_both: dict[tuple[int, int], _Rate] = defaultdict(_Rate)

    def rates(self, source: str, kind: str) -> Rates:
        return Rates(
            source,
            kind,
            self._drafts,
            [(rate.hits, rate.trials) for rate in self._by_position],
            {level: (rate.hits, rate.trials) for level, rate in self._by_level.items()},
            [(*key, (rate.hits, rate.trials)) for key, rate in self._by_both.items()],
        )

    def resume(self, rates: Rates) -> None:
        if rates.by_position[0][1]:
            self._drafts, self._by_position = rates.drafts, [_Rate(*tally) for tally in rates.by_position]
        self._by_level |= {level: _Rate(*tally) for level, tally in rates.by_level.items()}
        self._by_both |= {(level, group): _Rate(*tally) for level, group, tally in rates.by_both}

    def expected(self, depth: int) -> list[float]:
        """Before drafting: the chance that a draft is right up to each position."""
        first = self._by_position[0]
        rate = first.towards(0, 0)
        # The benefit of the doubt, since a parked drafter is slow to clear its name.
        chances, alive = [], 1 + 0.5 * (max(1 - rate, 0) / (rate * first.trials + 1)) ** 0.5
        for position in range(depth):
            if 0 < position < len(self._by_position):
                rate = self._by_position[position].towards(rate, 8)
            alive = min(alive * rate, 1.0)
            chances.append(alive)
        return chances

    def rate(self, draft: Draft, position: int) -> float:
        """The chance that a token is right, if all before it were."""
        level, group, prior = _signal(draft, position)
        return self._by_both[level, group].towards(self._by_level[level].towards(prior, 2), 3)

    def chances(self, draft: Draft, most: int) -> list[float]:
        """As `expected`, for a draft in hand, as far as it has any chance."""
        size = min(most, draft.usable, len(draft.tokens))
        if draft.source == GRAMMAR:
            return [1.0] * size
        chances, alive = [], 1.0
        for position in range(size):
            alive *= self.rate(draft, position)
            if alive < _HOPELESS:
                break
            chances.append(alive)
        return chances

    def _has_changed(self, draft: Draft, hits: int) -> bool:
        if draft.source == LOOKUP or draft.groups:  # its match already tells copying from prose
            return False
        chances = self.expected(len(draft.tokens))
        mean = sum(chances)
        variance = sum((2 * position + 1) * chance for position, chance in enumerate(chances)) - mean**2
        surprise = min(max((hits - mean) / (max(variance, 0) + 0.1) ** 0.5, -2.5), 2.5)
        self._better = max(0.0, self._better + surprise - _TOLERATED)
        self._worse = max(0.0, self._worse - surprise - _TOLERATED)
        return max(self._better, self._worse) > _ALARM

    def _forget(self) -> None:
        kept = _KEPT_AT_ALARM / max(self._drafts, _KEPT_AT_ALARM)
        for rate in (*self._by_position, *self._by_level.values(), *self._by_both.values()):
            rate.fade(kept)
        self._drafts *= kept
        self._better = self._worse = 0.0

    def score(self, draft: Draft, hits: int, *, missed: bool, staleness: float = 1.0) -> None:
        """`staleness` counts this draft as so many in fading the older ones."""
        kept, tried = _KEPT**staleness, hits + missed
        if (missed or hits == len(draft.tokens)) and self._has_changed(draft, hits):
            self._forget()
        self._drafts = self._drafts * kept + 1
        if draft.source != LOOKUP and not draft.groups:
            self._by_position += [_Rate() for _ in range(tried - len(self._by_position))]
            for position, rate in enumerate(self._by_position):
                rate.fade(kept)
                rate.trials += position < tried
                rate.hits += position < hits
        faded = set()
        for position in range(tried):
            level, group, _ = _signal(draft, position)
            for rate in (self._by_level[level], self._by_both[level, group]):
                if id(rate) not in faded:
                    faded.add(id(rate))
                    rate.fade(kept)
                rate.trials += 1
                rate.hits += position < hits
