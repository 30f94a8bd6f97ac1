"""Runs the real governor against modelled machines and drafters, on a simulated clock."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from paceline.engines.governor import LOOKUP, Draft, Governor, RequestStats

STEP_S = 0.01


def through(points):
    """A cost in plain steps by the tokens verified: straight between the points, and on past them."""
    sizes, costs = list(points), list(points.values())
    slope = (costs[-1] - costs[-2]) / (sizes[-1] - sizes[-2])
    return lambda size: float(np.interp(size, sizes, costs)) + slope * max(0, size - sizes[-1])


def tokens_per_round(rate, width):
    return sum(rate**position for position in range(width + 1))


def rate_for(tokens, width):
    """The chance of each draft token at which `width` of them give so many tokens a round."""
    return min(np.linspace(0, 1, 2001), key=lambda rate: abs(tokens_per_round(rate, width) - tokens))


@dataclass
class Machine:
    verify: Callable[[int], float]
    draft: Callable[[int], float] = lambda depth: 0.5
    depth: int = 15

    def fixed_speed(self, rate, width, batch=1):
        """In plain speeds."""
        cost = self.verify(batch * (width + 1)) + (self.draft(width) if width else 0)
        return tokens_per_round(rate, width) * self.verify(batch) / cost

    def best_fixed_speed(self, rate, batch=1):
        return max(self.fixed_speed(rate, width, batch) for width in range(self.depth + 1))


@dataclass
class Run:
    """Every cost has 8% noise, one in 200 is five times too long, and the machine drifts by 25%."""

    machine: Machine
    seed: int = 0
    telling: bool = False  # the drafter's confidence says something about each token
    most: int = 63
    now: float = 0.0
    widths: list = field(default_factory=list)
    probing: float = 0.0  # plain steps

    def __post_init__(self):
        self.random = random.Random(self.seed)
        self.governor = Governor({"dflash": self.machine.depth}, self.most, lambda: self.now)
        self.steps = 0.0  # the time taken, in plain steps and without noise

    def spend(self, steps):
        drift = 1 + 0.25 * math.sin(self.steps / 400)
        hiccup = 5 if self.random.random() < 0.005 else 1
        self.steps += steps
        self.now += STEP_S * steps * drift * hiccup * self.random.lognormvariate(0, 0.08)

    def draft(self, rate, depth):
        """The answer is all zeros, so a 1 is a wrong token."""
        chances = [rate] * depth
        if self.telling:
            chances = [self.random.betavariate(0.5 * rate, 0.5 * (1 - rate)) for _ in range(depth)]
        return Draft(
            "dflash",
            [int(self.random.random() >= chance) for chance in chances],
            chances if self.telling else [0.6] * depth,
        )

    def answer(self, tokens, rate, kind="prose", batch=1, copying=None):
        """Returns the speed, in plain speeds. Lookup is off, or if `copying` right, or else at a loss."""
        governor, began, made = self.governor, self.steps, 0
        rows = [RequestStats(kind=kind, context=600, remaining=10**6) for _ in range(batch)]
        while made < tokens * batch:
            governor.begin()
            for row in rows if copying is not None else ():
                row.follow = lambda after: None
                row.drafts += [Draft(LOOKUP, [0] * 63, [0.98] * 63)] * copying
            for planned in governor.plan(rows):
                self.spend(cost := self.machine.draft(planned.depth))
                self.probing += cost * planned.probe
                for row in rows:
                    row.drafts.append(self.draft(rate, planned.depth))
                governor.drafted(rows, planned)
            choices = governor.choose(rows)
            drafted = sum(choice.width for choice in choices)
            self.widths.append(drafted / batch)
            self.spend(self.machine.verify(batch + drafted))
            governor.verified(rows, drafted)
            for row, (draft, width) in zip(rows, choices, strict=True):
                count = 1 + [*(draft.tokens[:width] if draft else ()), 1].index(1)
                governor.committed(row, [0] * count, last=False)
                row.drafts, made = [], made + count
        return made / batch * self.machine.verify(batch) / (self.steps - began)


def _block(rounds):
    """From the published cost of whole rounds, of which the drafter's own pass is half a step."""
    return Machine(through({1: 1} | {size: cost - 0.5 for size, cost in rounds.items()}))


def _head(points):
    """Only the cost of verifying was published; an MTP head is taken to cost a tenth of a step a token."""
    return Machine(through(points), lambda depth: 0.1 * depth, 11)


_M5 = _block({4: 15.4 / 7, 16: 29.1 / 7})
_MOE = _head({1: 1, 2: 1.59, 3: 1.85, 5: 2.44, 8: 3.32})
_DENSE_27B = _head({1: 1, 2: 1.11, 3: 1.34})
_DENSE_70B = _head({1: 1, 3: 1.12, 5: 1.42, 8: 2.21, 12: 3.88})

# Each case is a machine and the chance that a draft token is right. docs/testing.md gives the sources.
CASES = {
    "M4 Pro, thinking on": (_block({16: 7.3}), rate_for(9.49, 15)),
    "M4 Pro, thinking off, worst": (_block({16: 10.6}), rate_for(2.71, 15)),
    "M4 Pro, thinking off, best": (_block({16: 10.6}), rate_for(3.86, 15)),
    "M5 Max, blocks of 4 and 16": (_M5, rate_for(4.30, 15)),
    "M1 Max, agent prompt": (_block({16: 8.7}), rate_for(2.95, 15)),
} | {
    f"{name}, {rate:.0%} right": (machine, rate)
    for name, machine in (("MoE", _MOE), ("dense 27B", _DENSE_27B), ("dense 70B", _DENSE_70B))
    for rate in (0.1, 0.6, 0.85)
}

if __name__ == "__main__":
    for name, (machine, rate) in CASES.items():
        speeds = [Run(machine, seed).answer(4000, rate) for seed in range(10)]
        best, widest = machine.best_fixed_speed(rate), machine.fixed_speed(rate, machine.depth)
        print(
            f"{name:28} widest {widest:.2f}  best {best:.2f}"
            f"  governor {np.mean(speeds):.2f}, least {min(speeds):.2f}"
        )
