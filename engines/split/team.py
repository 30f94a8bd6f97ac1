"""Rank 0's connections to the nodes. Threads listen and keep the pulse; they do no MLX work."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from msgspec.structs import replace

from paceline.engines.messages import (
    Event,
    LoadFailed,
    Lost,
    MachineReport,
    Machines,
    Notice,
    Progress,
    Relayed,
)
from paceline.engines.models.base import LoadError
from paceline.engines.split import orders
from paceline.engines.split.link import Link, Unfit, Unreachable
from paceline.engines.split.orders import Gone, Join, Order, Passed, Ping, Pulse, Refused, Reply, Said

_PULSE_S = 1.0


class Member:
    def __init__(self, link: Link, report: MachineReport) -> None:
        self.link, self.report, self.address = link, report, link.address
        self.replies: queue.SimpleQueue[Reply | Progress | LoadFailed] = queue.SimpleQueue()
        self.passed = 0
        self.trips: deque[float] = deque(maxlen=5)  # seconds; a busy node answers some pings late


class Team:
    def __init__(self, own: MachineReport, silence_s: float, send: Callable[[Event], None]) -> None:
        """`send` does not return from a `Lost`: the ring cannot be mended, so the worker ends."""
        self.own, self._silence_s, self._send = own, silence_s, send
        self.members: list[Member] = []
        self.launched = 0  # passes
        self._waiting: deque[Order] = deque()
        self._lock = threading.Lock()

    @contextmanager
    def _reaching(self, address: str) -> Iterator[None]:
        try:
            yield
        except Unreachable as error:
            self._send(Lost(address, f"which {error}"))
            raise
        except Unfit as error:
            raise LoadError(f"the node {address} {error}") from None

    def add(self, report: MachineReport, owner: str, join: Join) -> None:
        with self._reaching(report.address):
            member = Member(Link(report.address, owner, self._silence_s), report)
            member.link.send(join)
        self.members.append(member)
        threading.Thread(target=self._listen, args=(member,), name="node", daemon=True).start()
        if len(self.members) == 1:
            threading.Thread(target=self._beat, name="pulse", daemon=True).start()

    def _listen(self, member: Member) -> None:
        with self._reaching(member.address):
            while True:
                match member.link.receive():
                    case Pulse(resident, sent):
                        member.report = replace(member.report, resident_bytes=resident)
                        member.trips += [] if sent is None else [time.perf_counter() - sent]
                    case Refused(reason):
                        member.replies.put(LoadFailed(reason))
                    case Gone(how, output):
                        self._send(Lost(member.address, f"whose worker {how}", True, output))
                    case Said(events):
                        for event in events:
                            self._hear(member, event)

    def _hear(self, member: Member, event: Event) -> None:
        if isinstance(event, Notice):
            self._send(Notice(f"on {member.address}, {event.message}"))
        elif isinstance(event, Progress | LoadFailed):
            member.replies.put(event)
        elif isinstance(event, Relayed):
            if isinstance(reply := orders.replies.decode(event.body), Passed):
                member.passed += 1
            else:
                member.replies.put(reply)

    def _beat(self) -> None:
        while True:
            self.ping()
            time.sleep(min(_PULSE_S, self._silence_s / 4))
            self.flush()
            self.report()

    def ping(self) -> None:
        for member in self.members.copy():
            with self._lock, self._reaching(member.address):
                member.link.send(Ping(time.perf_counter()))

    def report(self) -> None:
        reports = [
            replace(
                one.report,
                round_trip_s=min(one.trips.copy(), default=None),
                behind=one.passed < self.launched,
            )
            for one in self.members.copy()
        ]
        self._send(Machines([*reports, self.own]))

    def note(self, order: Order) -> None:
        """It goes with the next flush. Any thread may call this, and so may a finaliser."""
        self._waiting.append(order)

    def tell(self, order: Order) -> None:
        self.note(order)
        self.flush()

    def flush(self) -> None:
        with self._lock:
            if batch := [self._waiting.popleft() for _ in range(len(self._waiting))]:
                message = Relayed(orders.encode(batch))
                for member in self.members:
                    with self._reaching(member.address):
                        member.link.send(message)

    def tell_each(self, each: Sequence[Order]) -> None:
        with self._lock:
            for member, order in zip(self.members, each, strict=True):
                with self._reaching(member.address):
                    member.link.send(Relayed(orders.encode([order])))

    def replies(self, progress: Callable[[str], None] = lambda _: None) -> list[Reply]:
        """The next of each node."""
        found = []
        for member in self.members:
            while isinstance(reply := member.replies.get(), Progress):
                progress(f"{member.address}: {reply.stage}")
            if isinstance(reply, LoadFailed):
                raise LoadError(f"on the node {member.address}, {reply.message}")
            found.append(reply)
        return found

    def broken(self, why: str) -> None:
        """The ring has. A node's connection tells better whose fault that is, so it is given time to."""
        time.sleep(min(2 * _PULSE_S, self._silence_s))
        member = next((one for one in self.members if one.passed < self.launched), self.members[-1])
        self._send(Lost(member.address, f"to which the ring is broken ({why})"))
