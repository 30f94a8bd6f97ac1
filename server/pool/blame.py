"""Who is at fault for a crash: a drafter, a request, the GPU, or the model. Pure: no clock, no I/O."""

from collections.abc import Collection
from dataclasses import dataclass, field

from paceline.config.settings import Recovery

_SUSPECT_STRIKES = 2
_STEADY_S = 60.0  # a worker that lived this long was not in a crash loop
_MOST_CAUTION = 4


@dataclass(eq=False)
class Record:
    """One request's part in crashes."""

    crashes: int = 0  # at which it was being worked on
    strikes: int = 0  # those since it was last cleared
    lone: int = 0  # strikes at which it was the only one
    tokens: int = 0  # made since the last crash

    @property
    def suspect(self) -> bool:
        """A suspect runs alone, so that the next crash has one possible cause."""
        return self.strikes >= _SUSPECT_STRIKES

    def advanced(self, tokens: int) -> None:
        # The proof needed grows, so one that gets a little further in each worker is still caught.
        self.tokens += tokens
        if self.tokens >= 2 ** (self.crashes // 2):
            self.strikes = self.lone = 0


@dataclass
class Verdict:
    quarantined: frozenset[str] = frozenset()
    guilty: Record | None = None
    backoff_s: float = 0.0


@dataclass
class Blame:
    """The crash history of one model."""

    settings: Recovery
    quarantine: dict[str, str] = field(default_factory=dict)  # a drafter's kind, and the reason
    caution: int = 0  # see `EngineSpec`
    _drafted: list[tuple[float, set[Record]]] = field(default_factory=list)  # recent crashes with a drafter
    _rivals: set[Record] = field(default_factory=set)  # present at every crash behind the quarantine
    _streak: int = 0

    def worked(self) -> None:
        self._streak = 0

    def overloaded(self) -> bool:
        """Whether the next worker will ask less of the GPU at once."""
        before, self.caution = self.caution, min(self.caution + 1, _MOST_CAUTION)
        return self.caution > before

    def lift(self) -> None:
        self.quarantine, self._drafted, self._rivals = {}, [], set()

    def crashed(
        self, now: float, lived_s: float, how: str, drafters: Collection[str], active: Collection[Record]
    ) -> Verdict:
        settings = self.settings
        only = next(iter(active)) if len(active) == 1 else None
        if lived_s >= _STEADY_S:
            self._streak = 0
        # A suspect's trial is expected to crash, and must not bring the others a 503.
        on_trial = only is not None and only.suspect
        self._streak += not on_trial
        for record in active:
            record.crashes, record.strikes, record.tokens = record.crashes + 1, record.strikes + 1, 0
            record.lone += record is only

        if drafters:
            self._drafted = [
                crash for crash in self._drafted if now - crash[0] < settings.quarantine_window_s
            ]
            self._drafted.append((now, set(active)))
            if len(self._drafted) >= settings.quarantine_crashes:
                reason = f"it was present in {len(self._drafted)} crashes; in the last, the worker {how}"
                self.quarantine |= dict.fromkeys(drafters, reason)
                self._rivals = set.intersection(*(records for _, records in self._drafted))
                self._drafted, self._streak = [], 0
                for record in active:  # it may only have been the drafter's victim
                    record.lone = 0
                return Verdict(quarantined=frozenset(drafters))

        if only is not None and only.lone >= settings.request_crashes:
            self._drafted = [crash for crash in self._drafted if only not in crash[1]]
            if only in self._rivals:  # it crashes without the drafter too
                self.lift()
            return Verdict(guilty=only)
        if not on_trial and (excess := self._streak - settings.loop_crashes) >= 0:
            return Verdict(backoff_s=min(settings.backoff_s * 2 ** min(excess, 30), settings.max_backoff_s))
        return Verdict()
