"""The other machines that the settings name, as last seen."""

import logging
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from paceline.config.settings import ConfigError, Settings
from paceline.engines.split.link import Link, Unfit, Unreachable

log = logging.getLogger(__name__)

_ASKING_S = 3.0
RETRY_S = 0.25


class Sighting(NamedTuple):
    address: str
    trouble: str | None = None  # completes "the node ..."
    unfit: bool = False  # waiting will not help
    memory_bytes: int = 0
    free_bytes: int = 0
    round_trip_s: float | None = None


def describe(absent: list[Sighting]) -> str:
    return "; ".join(f"the node {one.address} {one.trouble}" for one in absent)


class Nodes:
    def __init__(self, settings: Settings, *, patient: bool = True) -> None:
        """`patient` is for `capacities`."""
        self.addresses, self._recovery, self._patient = (
            list(dict.fromkeys(settings.node)),
            settings.recovery,
            patient,
        )
        self.seen = [Sighting(address, "has not been asked yet") for address in self.addresses]
        self._capacities: dict[str, int] = {}
        self._server = uuid.uuid4().hex

    def owner(self, model: str) -> str:
        return f"{self._server}/{uuid.uuid5(uuid.NAMESPACE_URL, ascii(model)).hex}"

    @property
    def absent(self) -> list[Sighting]:
        return [one for one in self.seen if one.trouble]

    def _ask(self, address: str, model: str) -> Sighting:
        link = None
        try:
            link = Link(address, self.owner(model), min(_ASKING_S, self._recovery.node_silence_s))
            return Sighting(
                address, None, False, link.offer.memory_bytes, link.offer.free_bytes, link.round_trip_s()
            )
        except (Unreachable, Unfit) as error:
            return Sighting(address, str(error), isinstance(error, Unfit))
        except ConfigError as error:
            return Sighting(address, f"cannot be used: {error}", True)
        finally:
            if link:
                link.close()

    def survey(self, model: str = "") -> list[Sighting]:
        """Blocks. What that model's last worker holds counts as free."""
        with ThreadPoolExecutor(max(len(self.addresses), 1)) as threads:
            self.seen = seen = list(threads.map(lambda address: self._ask(address, model), self.addresses))
        self._capacities |= {one.address: one.memory_bytes for one in seen if not one.trouble}
        return seen

    def check(self) -> None:
        """At the start. Raises ConfigError for a node with another key or version, or without a key."""
        if unfit := [one for one in self.survey() if one.unfit]:
            raise ConfigError(f"T{describe(unfit)[1:]}")
        for one in self.absent:
            log.warning("The node %s %s", one.address, one.trouble)

    @property
    def known(self) -> int:
        """How many have ever answered."""
        return len(self._capacities)

    def capacities(self, *, needed: bool) -> list[int]:
        """The memory of those. The first time that it is `needed`, this waits for the others to start."""
        if needed and self._patient and self.known < len(self.addresses):
            self._patient, deadline = False, time.monotonic() + self._recovery.node_wait_s
            waited = ", ".join(one.address for one in self.absent)
            log.info("Waiting up to %g s for %s", self._recovery.node_wait_s, waited)
            while self.known < len(self.addresses) and time.monotonic() < deadline:
                time.sleep(RETRY_S)
                self.survey()
        return list(self._capacities.values())

    def stop_waiting(self) -> None:
        self._patient = False
