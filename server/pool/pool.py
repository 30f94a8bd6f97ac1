"""Loads models on demand inside one memory budget, and lends them to requests."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from paceline.config.settings import ConfigError, Settings
from paceline.config.values import format_bytes
from paceline.server.errors import ApiError
from paceline.server.pool import hub
from paceline.server.pool.catalog import Catalog
from paceline.server.pool.entry import Entry
from paceline.server.pool.lease import Lease, Slot
from paceline.server.pool.memory import default_budget, excess, more_room
from paceline.server.pool.nodes import Nodes, describe
from paceline.server.pool.pending import NO_RETRY
from paceline.server.pool.process import Spare
from paceline.server.pool.reports import CrashReports
from paceline.server.pool.rescan import Rescanner
from paceline.server.pool.served import Served
from paceline.server.pool.supervisor import Supervisor
from paceline.server.pool.tutor import Tutor

log = logging.getLogger(__name__)

_TICK_S = 0.5
_NODES_S = 5.0
_SPARE_AFTER_S = 3.0  # of quiet, so that its imports slow no answer
_SPARE_ANYWAY_S = 60.0  # after a load, on a server that is never quiet


def _changed(name: str) -> ApiError:
    message = f"The files of {name} changed on disk during this request. Send it again"
    return ApiError(503, message, code="model_changed", headers={"Retry-After": "1"})


def _replaced(entry: Entry) -> bool:
    _ = entry.fallbacks  # worked out here, in a thread, so that the event loop finds them ready
    return entry.replaced()


def _at_start(catalog: Catalog) -> list[Entry]:
    asked_for = (entry for name, entry in catalog.entries.items() if name not in catalog.downloaded)
    return [entry for entry in asked_for if entry.options.preload or entry.options.pinned]


def _is_pinned(catalog: Catalog, name: str) -> bool:
    return name in catalog.entries and name not in catalog.downloaded and catalog.entries[name].options.pinned


def _least_at_start(catalog: Catalog) -> int:
    return sum(entry.plan.least for entry in _at_start(catalog))


class Pool:
    def __init__(self, settings: Settings, fetch: Callable[[str], Path] = hub.fetch) -> None:
        """Needs no event loop. Raises ConfigError if a model named in the settings cannot be served."""
        self._settings = settings
        self.budget = default_budget() if settings.memory_bytes is None else settings.memory_bytes
        if warning := excess(self.budget):
            log.warning("%s", warning)
        self._more_room = more_room() if settings.memory_bytes is None else "raise memory_bytes"
        self.nodes = Nodes(settings)
        self.nodes.check()
        catalog = Catalog(settings, self.budget, fetch, companions=True, downloaded=True, nodes=self.nodes)
        self.nodes.stop_waiting()
        self._rescanner = Rescanner(catalog, self._adopt)
        self._reloads: set[asyncio.Task[None]] = set()
        self.reports = CrashReports(settings.home / "crashes", settings.recovery.crash_reports)
        self.spare = Spare()
        self.tutor = Tutor(settings.learn_idle_s, settings.recovery.backoff_s)
        self.started = False  # the models named at start have all been ready
        self.closed: ApiError | None = None
        self._slots: dict[str, Slot] = {}
        self._preloads = _at_start(self.catalog)
        for entry in list(self._preloads):
            slot = self._slot(entry.id)
            if entry.plan.least > self.budget:
                if not self._starts_without(entry, message := self._too_large(slot, []).message):
                    raise ConfigError(message)
                self._preloads.remove(entry)
        self._check_together(self._preloads)
        if self._preloads:
            self.spare.fill()  # its imports run beside the front end's own

    @property
    def catalog(self) -> Catalog:
        return self._rescanner.catalog

    async def refresh(self, *also: Entry) -> None:
        """Takes in what has changed on disk."""
        used = (self.catalog.entries.get(slot.id) for slot in self._slots.values() if slot.supervisor.loads)
        await self._rescanner.refresh([*also, *filter(None, used)])

    async def change_catalog(self, make: Callable[[Catalog], Catalog]) -> None:
        """It is finished even if the caller leaves, since `make` may have written a file."""
        await asyncio.shield(self._rescanner.change(make))

    def check_change(self, new: Catalog) -> None:
        """Raises ConfigError if a model would no longer fit, or the server would not start again."""
        for name, entry in new.entries.items():
            before = self.catalog.entries.get(name)
            if entry.plan.least > max(self.budget, before.plan.least if before else entry.plan.least):
                needs = f"{name} would need {entry.plan.describe_least()}"
                raise ConfigError(f"{needs}, and the memory budget is {format_bytes(self.budget)}")
        if _least_at_start(new) > _least_at_start(self.catalog):
            self._check_together(_at_start(new))

    def _check_together(self, entries: list[Entry]) -> None:
        if (least := sum(entry.plan.least for entry in entries)) > self.budget:
            each = ", ".join(f"{entry.id} {format_bytes(entry.plan.least)}" for entry in entries)
            raise ConfigError(
                f"The models to load at start need {format_bytes(least)} together ({each}),"
                f" and the memory budget is {format_bytes(self.budget)}"
            )
        elsewhere = [entry.plan.spread.elsewhere for entry in entries if entry.plan.spread]
        whole, room = (
            sum(entry.plan.whole_least for entry in entries),
            self.budget + max(elsewhere, default=0),
        )
        if len(elsewhere) > 1 and whole > room:
            raise ConfigError(
                f"The models to load at start need {format_bytes(whole)} together, and this machine and its"
                f" nodes have {format_bytes(room)}"
            )

    def resolve(self, name: str | None) -> Served:
        """Raises ApiError for a name that is not served. None is the default model."""
        return self.catalog.resolve(name)

    def listing(self) -> list[Served]:
        return self.catalog.listing()

    def slots(self) -> list[Slot]:
        return [self._slot(name) for name in self.catalog.entries]

    def slot(self, name: str | None) -> Slot:
        return self._slot(self.resolve(name).model_id)

    @property
    def reserved(self) -> int:
        return sum(slot.reserved for slot in self._slots.values())

    @asynccontextmanager
    async def lease(self, served: Served, asked: int | None = None) -> AsyncIterator[Lease]:
        """Waits until the model can answer, loading it if need be. Raises ApiError.

        `asked` is the request's own priority. All below its profile's count as one level, or each of a
        thousand values would have a queue of its own.
        """
        self.tutor.interrupt()
        await self._check_files(served)
        slot, priority = self._slot(served.model_id), served.defaults.priority or 0
        priority -= asked is not None and asked < priority
        self._admit(slot, priority)
        lease = Lease(slot.supervisor, priority, served.stamp)
        slot.leases.append(lease)
        try:
            self._arrange()
            await lease.settled.wait()
            if lease.error is not None:
                raise lease.error
            yield lease
        finally:
            # No await from here on: this also runs in a task that is being cancelled.
            slot.leases.remove(lease)
            lease.refuse(ApiError(499, "The request was closed"))
            slot.used = time.monotonic()
            self._arrange()

    async def load(self, name: str) -> None:
        async with self.lease(self.resolve(name)):
            pass

    async def unload(self, name: str) -> None:
        """Running requests finish first. Later ones wait, and then load the model again. It ends a pin."""
        (slot := self.slot(name)).pinned = False
        await self._unload(slot)

    async def _unload(self, slot: Slot) -> None:
        if slot.busy and not self.closed:
            log.info("Unloading %s when its requests have finished", slot.id)
        done = slot.unloading = slot.unloading or asyncio.Event()
        self._arrange()
        await done.wait()

    async def pin(self, name: str, pinned: bool) -> None:
        """A pinned model is loaded, and is never evicted or unloaded for being idle."""
        if pinned:
            async with self.lease(served := self.resolve(name)):
                self._slot(served.model_id).pinned = True
        else:
            self.slot(name).pinned = False
            self._arrange()

    def keep_alive(self, name: str, seconds: float) -> None:
        """Takes the place of `idle_unload_s` until the model is next loaded."""
        self.slot(name).idle_unload_s = max(seconds, 0.001)

    async def preload(self) -> None:
        """Loads the models named at start. Raises ApiError if one never can be."""
        for entry in self._preloads:
            while True:
                try:
                    await self.load(entry.id)
                    break
                except ApiError as error:
                    if error.status not in (429, 503):
                        if self._starts_without(entry, error.message):
                            break
                        raise
                    await asyncio.sleep(_TICK_S)
        self.started = True

    def _starts_without(self, entry: Entry, problem: str) -> bool:
        if optional := self.catalog.is_optional(entry.id) and len(self.catalog.entries) > 1:
            log.warning("Starting without %s: %s", entry.id, problem)
        return optional

    async def tend(self) -> None:
        """Runs for as long as the server does: idle unloads, time-outs, the spare worker and lessons."""
        while True:
            await asyncio.sleep(_TICK_S)
            now = time.monotonic()
            for slot in self._slots.values():
                idle = slot.supervisor.state in ("ready", "backoff") and not slot.leases and not slot.pinned
                if idle and 0 < slot.idle_unload_s <= now - slot.used:
                    log.info("Unloading %s: idle for %g s", slot.id, slot.idle_unload_s)
                    slot.supervisor.stop()
                for lease in slot.waiting:
                    if now - lease.since > self._settings.load_wait_s:
                        message = f"{slot.id} is waiting for memory that running requests still hold"
                        lease.refuse(ApiError(503, message, code="model_busy", headers={"Retry-After": "10"}))
            self._tend_spare(now)
            if not self.closed:
                self.tutor.tend(list(self._slots.values()), _TICK_S)

    async def tend_nodes(self) -> None:
        """A model that went on without a node takes it back, once that disturbs no request."""
        while self.nodes.addresses:
            await asyncio.sleep(min(_NODES_S, self._settings.recovery.node_silence_s))
            present = {one.address for one in await asyncio.to_thread(self.nodes.survey) if not one.trouble}
            for slot in self._slots.values():
                back = slot.supervisor.crew.is_back(present)
                if back and slot.supervisor.state == "ready" and not slot.leases:
                    log.info("%s takes back %s", slot.id, ", ".join(back))
                    slot.supervisor.restart()

    def refuse_all(self) -> None:
        """Ends every request with an error that its client can see."""
        self.closed = ApiError(
            503, "The server is shutting down", code="shutdown", headers={"Retry-After": "5"}
        )
        for slot in self._slots.values():
            for lease in slot.leases:
                lease.refuse(self.closed)

    async def close(self) -> None:
        self.refuse_all()
        self.spare.discard()
        await self.tutor.close()
        for slot in self._slots.values():
            slot.supervisor.stop()
        await asyncio.gather(*(self._unload(slot) for slot in self._slots.values()))

    def _slot(self, name: str) -> Slot:
        if name not in self._slots:
            entry = self.catalog.entries[name]
            supervisor = Supervisor(
                entry, self._settings, self.spare, self.reports, self._arrange, self.nodes
            )
            self._slots[name] = Slot(supervisor, _is_pinned(self.catalog, name), entry.options.idle_unload_s)
        return self._slots[name]

    async def _check_files(self, served: Served) -> None:
        """The request has read its tokenizer by now: the right one, if the files are still the same."""
        entry = self.catalog.entries.get(served.model_id)
        if entry is None or entry.stamp != served.stamp:
            raise _changed(served.model_id)
        self._slot(entry.id)  # while the catalog still has it
        if await asyncio.to_thread(_replaced, entry):
            await self.refresh(entry)
            raise _changed(served.model_id)

    def _adopt(self, old: Catalog) -> None:
        edited, again = self.catalog.settings is not old.settings, []
        for slot in self.slots() if edited else self._slots.values():
            entry, before = self.catalog.entries.get(slot.id), old.entries.get(slot.id)
            if entry is None or entry is before:
                continue
            if edited:
                if (pinned := _is_pinned(self.catalog, slot.id)) != _is_pinned(old, slot.id):
                    slot.pinned = pinned
                slot.idle_unload_s = entry.options.idle_unload_s
                if entry.runs_like(slot.supervisor.entry):
                    slot.supervisor.entry = entry
            again += [slot] * bool(slot.pinned or (edited and slot.reserved))
        self._arrange()
        for slot in again:
            if not slot.unloading:
                task = asyncio.create_task(self._reload(slot.id))
                self._reloads.add(task)
                task.add_done_callback(self._reloads.discard)

    async def _reload(self, name: str) -> None:
        with suppress(ApiError):  # the next request tries again, and is told why
            await self.load(name)

    def _follow_files(self, slot: Slot) -> bool:
        """Keeps each request to the weights of its tokenizer. True if the worker is out of date."""
        model, entry = slot.supervisor, self.catalog.entries.get(slot.id)
        if model.state == "ready" and slot.checked is not model.ready:
            slot.checked = model.ready
            # Not in a thread: a worker that took over after a crash must not get to say a single token.
            if model.entry.replaced():
                for lease in slot.leases:
                    if lease.stamp == model.entry.stamp:
                        lease.refuse(_changed(slot.id))
                model.stop()
        for lease in slot.waiting:
            if entry is None or lease.stamp != entry.stamp:
                lease.refuse(_changed(slot.id))
        if entry is not None and entry is not model.entry and not slot.reserved:
            model.entry = entry
            model.blame.lift()
        return bool(slot.reserved) and entry is not model.entry

    def _admit(self, slot: Slot, priority: int) -> None:
        entry = slot.supervisor.entry
        if error := self.closed or (
            slot.supervisor.refusal() if slot.supervisor.state == "backoff" else None
        ):
            raise ApiError(error.status, error.message, code=error.code, headers=error.headers)
        # Lower priorities do not count, so a queue full of agent jobs does not turn a voice command away.
        if (
            sum(lease.priority >= priority for lease in slot.leases)
            >= entry.max_parallel + entry.options.max_queue
        ):
            message = (
                f"The queue of {slot.id} is full: it runs {entry.max_parallel} requests at a time"
                f" and holds {entry.options.max_queue} more"
            )
            raise ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})

    def _arrange(self) -> None:
        """Brings workers and leases in line with what is wanted now. Called after every change.

        It keeps no state of its own, so a request that leaves takes its claim on memory with it.
        """
        slots = list(self._slots.values())
        leaving = {slot for slot in slots if self._follow_files(slot)}
        for slot in slots:
            self._settle(slot)
            if slot.unloading and not slot.reserved:
                slot.unloading.set()
                slot.unloading = None

        leaving |= {slot for slot in slots if slot.unloading or slot.supervisor.state == "unloading"}
        wanted = [slot for slot in slots if slot.waiting and not slot.reserved]
        for slot in sorted(wanted, key=lambda s: min((-lease.priority, lease.since) for lease in s.waiting)):
            if victims := self._make_room(slot, leaving):
                leaving |= victims
                break  # later loads would take the memory that this one waits for

        for slot in slots:
            if slot in leaving:
                if not slot.busy and slot.supervisor.state != "unloading":
                    slot.supervisor.stop()
            elif slot.reserved:
                self._grant(slot)
        self.tutor.follow(slots)

    def _grant(self, slot: Slot) -> None:
        for lease in slot.waiting:
            lease.granted, slot.used = True, time.monotonic()
        self._settle(slot)

    def _settle(self, slot: Slot) -> None:
        refusal = slot.supervisor.refusal()
        for lease in slot.leases:
            if lease.granted and not lease.settled.is_set():
                if refusal is not None:
                    lease.refuse(refusal)
                elif slot.supervisor.state == "ready":
                    lease.settled.set()

    def _make_room(self, slot: Slot, leaving: set[Slot]) -> set[Slot]:
        """Starts the model or refuses its requests; or else returns the models that must go first."""
        plan = slot.supervisor.entry.plan
        resident = [other for other in self._slots.values() if other.reserved]
        pinned = [other for other in resident if other.pinned and other not in leaving]
        free = self.budget - self.reserved
        if plan.least <= free:
            # Models that are due at start each keep their least, or the first would crowd out the rest.
            due = [] if self.started else [e for e in self._preloads if not self._slot(e.id).reserved]
            memory = plan.within(free - sum(e.plan.least for e in due if e.id != slot.id))
            log.info("Loading %s, with %s of memory", slot.id, format_bytes(memory.total))
            slot.idle_unload_s = slot.supervisor.entry.options.idle_unload_s
            slot.supervisor.start(memory)
            self._grant(slot)
            return set()
        if plan.least > self.budget - sum(other.reserved for other in pinned):
            for lease in slot.waiting:
                lease.refuse(self._too_large(slot, pinned))
            return set()
        victims: set[Slot] = set()
        for other in sorted(resident, key=lambda s: (s not in leaving, s.busy, s.used)):
            if free < plan.least and other not in pinned:
                victims.add(other)
                free += other.reserved
        return victims

    def _too_large(self, slot: Slot, pinned: list[Slot]) -> ApiError:
        held = "".join(
            f", of which the pinned {other.id} holds {format_bytes(other.reserved)}" for other in pinned
        )
        message = (
            f"{slot.id} does not fit in memory: it needs {slot.supervisor.entry.plan.describe_least()},"
            f" and the budget is {format_bytes(self.budget)}{held}."
            f" Use a smaller or quantised model, lower max_context, or {self._more_room}"
        )
        if slot.supervisor.entry.plan.spread and self.nodes.absent:
            message += f". Also, {describe(self.nodes.absent)}"
        return ApiError(507, message, code="insufficient_memory", headers=NO_RETRY)

    def _tend_spare(self, now: float) -> None:
        slots = self._slots.values()
        if not self._settings.recovery.spare_worker or self.closed or not self.reserved:
            self.spare.discard()
            return
        quiet = all(not slot.leases and now - slot.used >= _SPARE_AFTER_S for slot in slots)
        settled = all(slot.supervisor.state not in ("loading", "restarting", "backoff") for slot in slots)
        workers = [slot.supervisor.worker for slot in slots if slot.supervisor.worker]
        overdue = any(now - (worker.ready_at or now) >= _SPARE_ANYWAY_S for worker in workers)
        if settled and (quiet or overdue or any(slot.supervisor.restarts for slot in slots)):
            self.spare.fill()
