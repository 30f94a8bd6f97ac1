"""All that has been computed for one run of tokens: the target's state and each drafter's."""

from collections.abc import Mapping, Sequence

import mlx.core as mx

from paceline.engines.drafters.base import Drafter
from paceline.engines.drafters.features import Features
from paceline.engines.models.base import rows_of
from paceline.engines.models.state import Piece
from paceline.engines.models.target import Target

# The owners of entries in the prefix cache. Each drafter is one too, by its identity.
TARGET, WINDOW = "target", "window"


class SequenceState:
    def __init__(self, target: Target, drafters: Sequence[Drafter]) -> None:
        self.target = target.new_state()
        self.sessions = {drafter.kind: drafter.start() for drafter in drafters}
        self._drafters = drafters
        for session in self.sessions.values():
            session.target = self.target

    def observe(self, taps: Mapping[int, mx.array], start: int, size: int) -> None:
        """Give the drafters the target's hidden states for rows that are now final."""
        for drafter in self._drafters:
            if rows := [rows_of(taps[tap], start, size) for tap in drafter.taps]:
                self.sessions[drafter.kind].features.add(rows)

    @property
    def length(self) -> int:
        return self.target.length

    def read(self, owner: str, start: int, end: int) -> list[mx.array]:
        if owner in (TARGET, WINDOW):
            return (self.target.read if owner == TARGET else self.target.read_window)(start, end)
        return [self._features(owner).copy(start, end)]

    def rewind(self, length: int) -> None:
        """Forget what follows. Opaque layers cannot do that, so a snapshot must come next."""
        self.target.rewind(length)
        for session in self.sessions.values():
            session.rewind(length)

    def extend(self, owner: str, pieces: Sequence[Piece]) -> None:
        """Append results of `read`. The target's `restore` then sets the length."""
        if owner in (TARGET, WINDOW):
            self.target.extend(pieces, sliding=owner == WINDOW)
            return
        for piece in pieces:
            self._features(owner).extend(piece[0])

    def _features(self, owner: str) -> Features:
        kind = next(drafter.kind for drafter in self._drafters if drafter.identity == owner)
        return self.sessions[kind].features
