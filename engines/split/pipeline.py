"""A pass of a split model, as rank 0 runs it: send the embeddings off, and finish what comes back."""

from collections import deque
from collections.abc import Sequence
from typing import Any, cast

import mlx.core as mx

from paceline.config.footprint import StateSize
from paceline.engines.backends.protocol import Running
from paceline.engines.models.base import Feed, Output, Trip
from paceline.engines.models.state import LayerState, ModelState
from paceline.engines.models.target import Target
from paceline.engines.split.mirror import MirroredState
from paceline.engines.split.orders import FeedOrder, Loaded, Run
from paceline.engines.split.part import Part
from paceline.engines.split.ring import Cargo, Ring, RingError, manifest, pack
from paceline.engines.split.team import Team


def _listed(array: mx.array | None) -> Any:
    return None if array is None else array.tolist()


def _order(feed: Feed) -> FeedOrder:
    return FeedOrder(
        cast(MirroredState, feed.state).number,
        _listed(feed.tokens),
        feed.position,
        feed.wanted,
        feed.tentative,
        _listed(feed.grid),
        feed.mutual,
        _listed(feed.positions),
        0 if feed.embeddings is None else feed.embeddings.shape[-1],
        sorted(feed.additions),
    )


class Pipeline:
    def __init__(self, target: Target, team: Team, ring: Ring, others: Sequence[Loaded]) -> None:
        self._target, self._part, self.team, self._ring = target, cast(Part, target.part), team, ring
        self.packed = all(one.packed for one in others)
        self.counts_positions = any(one.counts_positions for one in others)
        self.has_disks = all(one.has_disk for one in others)
        self.elsewhere = sum((one.state_size for one in others), StateSize(0))
        # Passes that may be away at once. With more, the last rank could wait to send while this one does.
        self.depth = len(others)
        self._away: deque[tuple[Feed, Run]] = deque()  # each by its first feed
        self._lined_up: deque[Sequence[Feed]] = deque()

    def new_state(self, layers: dict[int, LayerState], window: int, running: Running) -> ModelState:
        return MirroredState(layers, window, running, self.team, self.elsewhere)

    def line_up(self, feeds: Sequence[Feed]) -> None:
        """A pass that `forward` will be given, in this order. Other machines may then begin it early."""
        self._lined_up.append(feeds)

    def _launch(self, taps: frozenset[int]) -> None:
        while self._lined_up and len(self._away) < self.depth:
            feeds = self._lined_up.popleft()
            self._away.append((feeds[0], run := Run([*map(_order, feeds)], sorted(taps))))
            self.team.launched += 1
            self.team.tell(run)
            cargo: Cargo = {("value", index): rows for index, rows in self._target.enter(feeds).items()}
            for number, feed in enumerate(feeds):
                cargo |= {("addition", number, layer): rows for layer, rows in feed.additions.items()}
                cargo |= {} if feed.embeddings is None else {("embeddings", number): feed.embeddings}
            self._ring.send(pack(manifest(run, self._part, leaving=True), cargo))

    def forward(self, feeds: Sequence[Feed], taps: frozenset[int]) -> Output:
        if not self._away and not self._lined_up:
            self.line_up(feeds)
        try:
            self._launch(taps)
            first, run = self._away.popleft()
            assert first is feeds[0], "passes are out of order"
            cargo = self._ring.receive(manifest(run, self._part, leaving=False))
            theirs = {tap: cargo["tap", tap] for tap in taps if ("tap", tap) in cargo}
            given = {index: cargo["value", index] for index in self._part.arriving}
            output = self._target.compute(feeds, taps - theirs.keys(), Trip(given))
            self._ring.wait()
            self._launch(taps)  # before this machine's layers, so that all are at work
        except RingError as error:
            self.team.broken(str(error))
            raise
        return Output(output.logits, output.taps | theirs)
