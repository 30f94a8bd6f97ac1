"""A loaded model with all that its requests share."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, cast

from paceline.config.drafters import DRAFT_MODEL
from paceline.config.footprint import StateSize
from paceline.engines.cache import PrefixCache
from paceline.engines.drafters.base import Drafter
from paceline.engines.drafters.draft_model import DraftModel
from paceline.engines.drafters.lookup import Answers
from paceline.engines.governor import Policy
from paceline.engines.messages import EngineSpec
from paceline.engines.models.target import Target
from paceline.engines.warmup.tuning import Tuning

if TYPE_CHECKING:
    from paceline.engines.learning.keeper import Keeper


def draft_model_in(drafters: list[Drafter]) -> DraftModel | None:
    return next((cast(DraftModel, one) for one in drafters if one.kind == DRAFT_MODEL.name), None)


@dataclass
class LoadedModel:
    spec: EngineSpec
    target: Target
    drafters: list[Drafter]
    policy: Policy
    answers: Answers | None  # None turns lookup off
    cache: PrefixCache | None
    tuning: Tuning | None = None  # on a GPU
    scorer: DraftModel | None = None  # for sparse prefill; it need not be among the drafters
    keeper: "Keeper | None" = None  # with `learn`
    token_s: float = 0.05  # to prefill a token, as last measured
    remember: Callable[[], None] = lambda: None  # saves what the governor has learnt
    # By adapter. Each writes in its own way, so another's answers would mislead lookup.
    adapted_answers: dict[str, Answers] = field(default_factory=lambda: defaultdict(Answers))

    @property
    def path(self) -> Path:
        return Path(self.spec.path)

    @property
    def rolls_back(self) -> bool:
        """If not, no pass may hold a token that is in doubt."""
        return not (self.tuning and self.tuning.check and "rollback" in self.tuning.check.conceded)

    @cached_property
    def taps(self) -> frozenset[int]:
        return frozenset(tap for drafter in self.drafters for tap in drafter.taps)

    @cached_property
    def state_size(self) -> StateSize:
        """Of a sequence, with what the drafters keep for it."""
        own = self.target.state_size
        if small := draft_model_in(self.drafters):
            own += small.model.state_size
        return replace(own, token=own.token + sum(drafter.token_bytes for drafter in self.drafters))

    @property
    def cached_bytes(self) -> int:
        small = draft_model_in(self.drafters)
        return sum(cache.nbytes for cache in (self.cache, small and small.cache) if cache)

    def allowance(self, tokens: int) -> float:
        """Seconds that the watchdog should add for work on so many tokens. None where that is brief."""
        seconds = tokens * self.token_s
        return 4 * seconds if seconds > 2 else 0.0
