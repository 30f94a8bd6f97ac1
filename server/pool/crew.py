"""Which nodes a split model's next worker gets, and how long it waits for them."""

import asyncio
import logging
import time
from collections.abc import Callable

from paceline.config.settings import Recovery
from paceline.config.values import format_bytes
from paceline.engines.messages import SplitSpec
from paceline.server.pool.entry import Entry
from paceline.server.pool.memory import Plan
from paceline.server.pool.nodes import RETRY_S, Nodes, Sighting, describe
from paceline.server.pool.splitting import is_enough, split_spec

log = logging.getLogger(__name__)

_DOUBT_S = 600.0  # for which a node that answers, but cannot do its part, is left out if it can be spared


class Missing(Exception):
    """The machines that answer cannot hold the model."""


class Crew:
    """It lasts from a model's load to its unload."""

    def __init__(self, nodes: Nodes, recovery: Recovery) -> None:
        self._nodes, self._recovery = nodes, recovery
        self.absent: list[Sighting] = []  # the nodes that it runs without, or waits for
        self._doubted: dict[str, tuple[str, float]] = {}  # why, and until when
        self._too_few = -1  # so many nodes have the memory in all, but no cut fits them
        self._last_lost: str | None = None  # while loading
        self._has_run = False

    def _doubts(self, address: str) -> bool:
        return address in self._doubted and time.monotonic() < self._doubted[address][1]

    def is_back(self, present: set[str]) -> list[str]:
        return [
            one.address for one in self.absent if one.address in present and not self._doubts(one.address)
        ]

    def _usable(self, memory: Plan, seen: list[Sighting]) -> list[Sighting] | None:
        trusted = [
            Sighting(one.address, self._doubted[one.address][0]) if self._doubts(one.address) else one
            for one in seen
        ]
        enough = (some for some in (trusted, seen) if is_enough(memory, some))
        return next((some for some in enough if sum(not one.trouble for one in some) > self._too_few), None)

    async def gather(self, entry: Entry, memory: Plan, stopping: Callable[[], bool]) -> SplitSpec | None:
        """Waits until enough machines answer. None is this one alone. Raises Missing."""
        name, wait_s, self.absent = entry.id, self._recovery.node_wait_s, []
        deadline = time.monotonic() + wait_s
        while (
            usable := self._usable(memory, seen := await asyncio.to_thread(self._nodes.survey, name))
        ) is None:
            before, self.absent = self.absent, [one for one in seen if one.trouble]
            free = ", ".join(f"{one.address} has {format_bytes(one.free_bytes)} free" for one in seen)
            why = describe(self.absent) or f"their memory is in use: {free}"
            if time.monotonic() >= deadline or stopping():
                raise Missing(f"{name} does not fit without its nodes, and after {wait_s:g} s {why}")
            if len(before) != len(self.absent):
                log.warning("%s is waiting for its nodes: %s", name, why)
            await asyncio.sleep(RETRY_S)
        self.absent = [one for one in usable if one.trouble]
        if self.absent:
            log.warning("%s goes on with the other machines: %s", name, describe(self.absent))
        return split_spec(entry, memory, usable, self._nodes.owner(name), self._recovery)

    def worked(self) -> None:
        self._has_run, self._last_lost = True, None

    def lost_while_loading(self, address: str, how: str) -> None:
        if address == self._last_lost:
            self._doubted[address] = f"was lost twice while loading, {how}", time.monotonic() + _DOUBT_S
        self._last_lost = address

    def tries_again(self, refusal: str) -> bool:
        """After a failed load. A model that has run may only have met another set of machines."""
        if not self._has_run:
            return False
        if address := next((one for one in self._nodes.addresses if f"the node {one}" in refusal), None):
            fresh = not self._doubts(address)
            self._doubted[address] = f"cannot do its part ({refusal})", time.monotonic() + _DOUBT_S
            return fresh
        present = len(self._nodes.addresses) - len(self.absent)
        fresh, self._too_few = bool(self.absent) and present > self._too_few, present
        return fresh
