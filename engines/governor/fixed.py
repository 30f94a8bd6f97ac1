"""A width that never looks at the clock, for `--draft-tokens N` and `--deterministic`."""

from collections.abc import Sequence

from paceline.engines.governor.policy import GRAMMAR, LOOKUP, Choice, Draft, Pass, RequestStats

_SURE_MATCH = 8  # a lookup match this long is taken instead of running the drafter


class FixedWidth:
    def __init__(self, width: int, drafter: str | None, depth: int, *, blind: bool) -> None:
        """`depth` is the most that the drafter can propose. `blind` is False under a confidence cut."""
        self._width, self._blind = width, blind
        self._passes: list[Pass] = []
        self.reason = f"fixed at {width} draft tokens"
        if drafter:
            self.adopt(drafter, depth)

    def adopt(self, drafter: str, depth: int) -> None:
        self._passes = [Pass(drafter, min(self._width, depth), self._blind)] if self._width and depth else []

    def plan(self, rows: Sequence[RequestStats]) -> list[Pass]:
        return [] if all(any(self._sure(draft) for draft in row.drafts) for row in rows) else self._passes

    def _sure(self, draft: Draft) -> bool:
        forced = draft.source == GRAMMAR and len(draft.tokens) >= self._width
        return forced or (draft.match >= _SURE_MATCH and draft.usable > 0)

    def choose(self, rows: Sequence[RequestStats]) -> list[Choice]:
        choices = []
        for row in rows:
            offered = [draft for draft in row.drafts if draft.source != LOOKUP or draft.match > 1]
            best = max(offered, key=lambda draft: (self._reach(draft), draft.source != LOOKUP), default=None)
            choices.append(Choice(best, self._reach(best) if best else 0))
        return choices

    def _reach(self, draft: Draft) -> int:
        return min(self._width, draft.usable, len(draft.tokens))

    def begin(self) -> None:
        pass

    def caught_up(self, drafter: str, tokens: int) -> None:
        pass

    def drafted(self, rows: Sequence[RequestStats], done: Pass) -> None:
        pass

    def verified(self, rows: Sequence[RequestStats], drafted: int | None) -> None:
        pass

    def committed(self, row: RequestStats, tokens: Sequence[int], *, last: bool) -> None:
        pass

    def worked(self, seconds: float) -> None:
        pass
