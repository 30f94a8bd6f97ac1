"""One worker, from its start to whatever ends it."""

import asyncio
import signal
import time
from collections.abc import Callable
from datetime import UTC, datetime

import msgspec

from paceline.config.device_trouble import DeviceTrouble, device_trouble
from paceline.engines.messages import (
    OPENING_RING,
    EngineSpec,
    Event,
    Load,
    LoadFailed,
    Lost,
    MachineReport,
    Machines,
    Progress,
    Ready,
    Report,
)
from paceline.server.pool.process import WorkerProcess, how_it_ended, signal_name
from paceline.server.pool.reports import CrashReport, split_output
from paceline.server.pool.watchdog import SLOW_DISK, Watchdog

_EXIT_GRACE_S = 2.0  # to finish printing a traceback
_STOP_GRACE_S = 15.0  # beyond the time to write its state to the disk cache; it exits sooner if it is stuck


class Worker:
    def __init__(
        self, spec: EngineSpec, watchdog: Watchdog, handle: Callable[[Event], None], busy: Callable[[], bool]
    ) -> None:
        self.spec = spec
        self.process: WorkerProcess | None = None
        self.ready: Ready | None = None
        self.ready_at: float | None = None
        self.progress = Progress("starting")
        self.refusal: str | None = None  # why the model cannot be loaded
        self.crash: str | None = None  # completes "the worker ..."
        self.trouble: DeviceTrouble | None = None
        self.machines: list[MachineReport] = []  # of a split model
        self.lost: Lost | None = None  # the machine that ended it
        self._handle, self._busy = handle, busy
        self._watchdog = watchdog
        self._born = time.monotonic()
        self._status: int | None = None
        self._hung = self._stopped = False
        self._over = asyncio.Event()

    def retire(self) -> None:
        """Ends it on purpose."""
        self._over.set()

    async def run(self, take: Callable[[], WorkerProcess]) -> None:
        """Returns when the process is gone. If neither `crash` nor `refusal` is set, it was retired."""
        try:
            process = self.process = take()
        except OSError as error:
            self.crash = f"could not be started: {error.strerror}"
            return
        tasks = []
        try:
            await process.connect()
            process.send(Load(self.spec))
            tasks = [asyncio.create_task(self._listen(process)), asyncio.create_task(self._watch(process))]
            await self._over.wait()
        finally:
            for task in tasks:
                task.cancel()
            if self._hung:
                await process.dump_stack()
            writing = (self.spec.request_bytes + self.spec.prefix_cache_bytes) / SLOW_DISK
            polite = _EXIT_GRACE_S if self.crash else _STOP_GRACE_S + writing if self.ready else 0.0
            self._status = await process.end(0.0 if self._hung or process.stopped else polite)
        if self.progress.stage == OPENING_RING and self._status == -signal.SIGALRM and self.spec.split:
            nodes = ", ".join(node.address for node in self.spec.split.nodes)
            self.lost = Lost(nodes, "to which the ring did not open: a firewall must let all ports through")
        if self.crash and self.lost:
            self.trouble = device_trouble(self.lost.output)
            self.crash = f"lost the node {self.lost.address}, {self.lost.how}"
            self.crash += f" when it {self.trouble.how}" if self.trouble else ""
        elif (
            self._hung
            and not self._stopped
            and (late := next((one for one in self.machines if one.behind), None))
        ):
            self.lost = Lost(late.address, "which made no progress", crashed=True)
            self.crash = f"{self.crash}, waiting for the node {late.address}"
        elif self.crash and not self._hung and self._status is not None:
            name, self.crash = signal_name(self._status), how_it_ended(self._status)
            self.trouble = device_trouble(process.stderr)
            if self.trouble:
                self.crash = f"{self.trouble.how} and {self.crash}"
            # Such as a broken installation's ImportError. Before it is ready, a worker has seen no prompt.
            if self.ready is None and (last := process.stderr.strip().rpartition("\n")[2]) and not name:
                self.crash += f" ({last[:300]})"

    def report(self, engine: str, active: int) -> CrashReport:
        assert self.crash is not None
        now = datetime.now(UTC)
        stack, stderr = split_output(self.process.stderr if self.process else "")
        status = self._status
        return CrashReport(
            id=f"{now:%Y%m%dT%H%M%S.%f}Z",
            time=now.isoformat(timespec="milliseconds"),
            model=self.spec.model_id,
            engine=engine,
            backend=self.ready.backend if self.ready else None,
            pid=self.process.pid if self.process else None,
            cause=f"The worker {self.crash}",
            signal="SIGKILL" if self.process and status is None else signal_name(status or 0),
            exit_code=status if status is not None and status >= 0 else None,
            stage=self.progress.stage,
            uptime_s=round(time.monotonic() - self._born, 1),
            active_requests=active,
            stack=stack,
            stderr=stderr,
        )

    def _lost(self, how: str) -> None:
        if not self._over.is_set():
            self.crash = how
            self._over.set()

    async def _listen(self, process: WorkerProcess) -> None:
        how = "closed its socket"
        try:
            while (events := await process.receive()) is not None and not self._over.is_set():
                for event in events:
                    self._note(event)
                    self._handle(event)
        except msgspec.DecodeError as error:
            how = f"sent a message that cannot be read ({error})"
        finally:
            self._lost(how)

    def _note(self, event: Event) -> None:
        if isinstance(event, Machines):
            self.machines = event.machines
            return
        self._watchdog.heard(event.allow_s if isinstance(event, Progress) else None)
        if isinstance(event, Progress):
            self.progress = event
        elif isinstance(event, Ready):
            self.ready, self.ready_at, self.progress = event, time.monotonic(), Progress("idle")
            self._watchdog.heard(0.0)
        elif isinstance(event, Report) and not event.running and not event.waiting:
            self.progress = Progress("idle")
        elif isinstance(event, Lost):
            self.lost = event
        elif isinstance(event, LoadFailed):
            self.refusal = event.message
            self._over.set()

    async def _watch(self, process: WorkerProcess) -> None:
        while True:
            before = time.monotonic()
            await asyncio.sleep(self._watchdog.tick_s)
            # A step that has begun is owed its end, even if its clients have all left.
            busy = self._busy() or bool(self.progress.active)
            elapsed = time.monotonic() - before
            verdict = self._watchdog.tick(
                elapsed, busy=busy, loading=self.ready is None, stopped=process.stopped
            )
            if verdict and not self._over.is_set():
                self._hung, self._stopped = True, process.stopped
                self._lost(verdict)
            elif not process.alive:  # a child of its own may be holding the socket open
                self._lost("exited")
