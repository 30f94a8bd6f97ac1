"""What is counted of each request."""

import bisect
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from paceline.server.chat.record import Drafting, Record

BOUNDS_S = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)


@dataclass
class Histogram:
    counts: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS_S) + 1))  # the last is unbounded
    total: float = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect.bisect_left(BOUNDS_S, seconds)] += 1
        self.total += seconds


@dataclass
class Counters:
    """Of one model. Every count only grows, whether a request is added while it runs or when it has ended."""

    outcomes: Counter[str] = field(default_factory=Counter)
    running: int = 0  # this and the next are gauges
    waiting: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    rounds: int = 0
    resumes: int = 0
    drafters: defaultdict[str, Drafting] = field(default_factory=lambda: defaultdict(Drafting))
    first_token: Histogram = field(default_factory=Histogram)
    duration: Histogram = field(default_factory=Histogram)

    def add(self, record: Record) -> None:
        self.prompt_tokens += record.prompt_tokens
        self.cached_tokens += record.cached_tokens
        self.output_tokens += record.completion_tokens
        self.rounds += record.rounds
        self.resumes += record.resumes
        for name, own in record.drafters.items():
            drafter = self.drafters[name]
            drafter.rounds += own.rounds
            drafter.drafted += own.drafted
            drafter.accepted += own.accepted
        if record.first_token_s is not None:
            self.first_token.observe(record.first_token_s)
        if record.ended_at is not None:
            self.outcomes[record.outcome] += 1
            self.duration.observe(record.ended_at - record.received_at)
        elif record.started_at is None:
            self.waiting += 1
        else:
            self.running += 1
