"""The place of the drafter that `serve --learn` trains. It may be empty, and its weights change.

Its sessions keep the target's hidden states as they came, and project them only when they are read. So what
the prefix cache holds serves every generation, and an answer can be kept with all that training needs.
"""

from collections.abc import Callable, Sequence

import mlx.core as mx

from paceline.engines.drafters.base import Asking, Drafter, Proposal, Session
from paceline.engines.drafters.features import Features


class RawFeatures(Features):
    def __init__(self) -> None:
        super().__init__(lambda taps: taps.astype(mx.bfloat16))
        self.view: Callable[[mx.array], mx.array] = self.project

    def rows(self, start: int, end: int) -> mx.array:
        return self.view(super().rows(start, end))

    def copy(self, start: int, end: int) -> mx.array:
        return mx.contiguous(super().rows(start, end))


class LearntDrafter:
    def __init__(self, kind: str, taps: tuple[int, ...], hidden_size: int, first: Drafter | None) -> None:
        self.kind, self.taps, self.serving = kind, taps, first
        self.name = first.name if first else "learnt from the traffic"
        self.identity = f"hidden states {taps}"
        self.depth, self.weight_bytes = (first.depth, first.weight_bytes) if first else (0, 0)
        projected = 2 * hidden_size
        self.token_bytes = len(taps) * projected + (first.token_bytes - projected if first else projected)

    def replace(self, drafter: Drafter, sessions: Sequence[Session]) -> None:
        """`sessions` are all that exist, and none is in use."""
        self.serving, self.depth, self.weight_bytes = drafter, drafter.depth, drafter.weight_bytes
        for session in sessions:
            self._fit(session)

    def _fit(self, session: Session) -> Session:
        if self.serving is not None:
            assert isinstance(session.features, RawFeatures)
            own = self.serving.start()
            session.features.view, session.layers = own.features.project, own.layers
        return session

    def start(self) -> Session:
        return self._fit(Session(RawFeatures(), []))

    def catch_up(self, session: Session, tokens: list[int], most: int) -> None:
        assert self.serving is not None
        self.serving.catch_up(session, tokens, most)

    def propose(self, asking: Sequence[Asking], depth: int) -> list[Proposal]:
        assert self.serving is not None
        return self.serving.propose(asking, depth)
