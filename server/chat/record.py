"""What one request cost and how it ended: the source of usage, timings and statistics."""

import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal

from paceline.server.chat.events import Done, Timings, Usage


@dataclass
class Drafting:
    rounds: int = 0
    drafted: int = 0
    accepted: int = 0


@dataclass
class Record:
    """Holds no text. Counts are summed over choices; times are `time.monotonic()` readings."""

    name: str | None = None  # this and the next stay None if the request names no served model
    model_id: str | None = None
    engine: str = ""
    outcome: Literal["stop", "length", "tool_calls", "cancelled", "error"] = "cancelled"
    status: int = 200  # of the error, if that is the outcome
    prompt_tokens: int = 0
    cached_tokens: int = 0
    skipped_tokens: int = 0  # by sparse prefill
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    first_round_tokens: int = 0
    rounds: int = 0
    drafters: defaultdict[str, Drafting] = field(default_factory=lambda: defaultdict(Drafting))
    resumes: int = 0
    looped: bool = False  # the loop guard ended a choice
    received_at: float = field(default_factory=time.monotonic)
    started_at: float | None = None  # when a worker took it
    first_token_at: float | None = None
    last_token_at: float | None = None
    ended_at: float | None = None

    @property
    def first_token_s(self) -> float | None:
        """As the client felt it: with rendering, loading and the queue."""
        return None if self.first_token_at is None else self.first_token_at - self.received_at

    @property
    def prefill_s(self) -> float:
        return _between(self.started_at, self.first_token_at)

    @property
    def decode_s(self) -> float:
        return _between(self.first_token_at, self.last_token_at)

    @property
    def tokens_per_second(self) -> float:
        """The first round's tokens came out of the prefill, so they do not count."""
        return (self.completion_tokens - self.first_round_tokens) / self.decode_s if self.decode_s else 0.0

    def done(self) -> Done:
        usage = Usage(
            self.prompt_tokens,
            self.cached_tokens,
            self.completion_tokens,
            self.reasoning_tokens,
            self.skipped_tokens,
        )
        computed = self.prompt_tokens - self.cached_tokens - self.skipped_tokens
        timings = Timings(
            prompt_n=computed,
            prompt_ms=round(self.prefill_s * 1000, 3),
            prompt_per_token_ms=_ratio(self.prefill_s * 1000, computed),
            prompt_per_second=_ratio(computed, self.prefill_s),
            cache_n=self.cached_tokens,
            predicted_n=self.completion_tokens,
            predicted_ms=round(self.decode_s * 1000, 3),
            predicted_per_token_ms=_ratio(1000, self.tokens_per_second),
            predicted_per_second=round(self.tokens_per_second, 3),
            draft_n=sum(drafter.drafted for drafter in self.drafters.values()),
            draft_n_accepted=sum(drafter.accepted for drafter in self.drafters.values()),
            engine=self.engine,
            rounds=self.rounds,
            resumes=self.resumes,
            skipped_n=self.skipped_tokens,
            looped=self.looped,
        )
        return Done(usage, timings)


def _ratio(amount: float, per: float) -> float:
    return round(amount / per, 3) if per else 0.0


def _between(start: float | None, end: float | None) -> float:
    return 0.0 if start is None or end is None else end - start
