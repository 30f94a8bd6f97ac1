"""Keeps one model's worker running, and its requests going, whatever happens to the process."""

import asyncio
import contextlib
import logging
import math
import time
from collections import deque
from collections.abc import Callable
from typing import Literal

import msgspec

from paceline.config.learning import NEW_KINDS
from paceline.config.settings import Settings
from paceline.engines.messages import (
    EngineSpec,
    Event,
    Finished,
    Learning,
    Notice,
    Progress,
    Ready,
    Report,
    RequestEvent,
    Review,
    Tokens,
)
from paceline.server.errors import ApiError
from paceline.server.pool.bar import LoadingBar
from paceline.server.pool.blame import Blame
from paceline.server.pool.crew import Crew, Missing
from paceline.server.pool.entry import Entry
from paceline.server.pool.memory import Plan
from paceline.server.pool.nodes import Nodes, describe
from paceline.server.pool.pending import NO_RETRY, PendingRequests
from paceline.server.pool.process import Spare
from paceline.server.pool.reports import CrashReports
from paceline.server.pool.watchdog import Watchdog
from paceline.server.pool.worker import Worker

log = logging.getLogger(__name__)

State = Literal["unloaded", "loading", "ready", "restarting", "backoff", "unloading", "failed"]
_KEPT_NOTICES = 20


class Supervisor:
    def __init__(
        self,
        entry: Entry,
        settings: Settings,
        spare: Spare,
        reports: CrashReports,
        changed: Callable[[], None],
        nodes: Nodes,
    ) -> None:
        self.entry = entry
        self.state: State = "unloaded"
        self.memory: Plan | None = None  # reserved from `start` until the last worker is gone
        self.requests = PendingRequests()
        self.blame = Blame(settings.recovery)
        self.worker: Worker | None = None
        self.ready: Ready | None = None  # the latest, kept across a restart
        self.report: Report | None = None
        self.learning: Learning | None = None
        self.notices: deque[str] = deque(maxlen=_KEPT_NOTICES)
        self.error: str | None = None  # why it failed to load, or is backing off
        self.last_crash: str | None = None
        self.crew = Crew(nodes, settings.recovery)
        self.loads = self.restarts = 0
        self._settings, self._spare, self._reports, self._changed = settings, spare, reports, changed
        self._nodes, self._retry_at = nodes, 0.0
        self._lacks_nodes = False  # that is why it has failed
        self._bar = LoadingBar(entry.id)
        self._wake = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def start(self, memory: Plan) -> None:
        self.memory, self.state, self.error = memory, "loading", None
        self._lacks_nodes = False
        self.loads += 1
        self.notices.clear()
        self._task = asyncio.create_task(self._supervise(memory))

    def stop(self) -> None:
        if self.memory is not None:
            self.state = "unloading"
            self._interrupt()

    def lift_quarantine(self) -> None:
        """Requests in flight move to a worker that has the drafter, as they would after a crash."""
        quarantined = bool(self.blame.quarantine)
        self.blame.lift()
        if quarantined and self.memory is not None and self.state != "unloading":
            log.info("%s: the quarantine is lifted", self.entry.id)
            self.restart()

    def restart(self) -> None:
        self.state = "restarting"
        self._interrupt()

    def review(self) -> None:
        """After a lesson. No other is due until the worker says so."""
        if self.learning:
            self.learning = msgspec.structs.replace(self.learning, due=False)
        if self.worker and self.worker.process:
            self.worker.process.send(Review())

    def notice(self, message: str) -> None:
        if message not in self.notices:
            self.notices.append(message)
            log.warning("%s: %s", self.entry.id, message)

    def refusal(self) -> ApiError | None:
        """What a request is told, in a state in which it cannot be served."""
        if self.state == "failed" and self._lacks_nodes:
            return ApiError(503, str(self.error), code="node_lost", headers={"Retry-After": "10"})
        if self.state == "failed":
            return ApiError(500, str(self.error), code="model_load_failed", headers=NO_RETRY)
        if self.state == "backoff":
            wait = max(1, math.ceil(self._retry_at - time.monotonic()))
            message = f"{self.entry.id} keeps crashing: {self.error}. The next attempt is in {wait} s"
            return ApiError(503, message, code="crash_loop", headers={"Retry-After": str(wait)})
        return None

    def _interrupt(self) -> None:
        self._wake.set()
        if self.worker is not None:
            self.worker.retire()

    def _enter(self, state: State) -> None:
        if self.state != "unloading":
            self.state = state
        if refusal := self.refusal():
            self.requests.fail_all(refusal)
        self._changed()

    async def _supervise(self, memory: Plan) -> None:
        failure = None
        try:
            while self.state != "unloading" and failure is None:
                failure = await self._run_worker(memory)
        except Missing as error:
            failure, self._lacks_nodes = None if self.state == "unloading" else str(error), True
        except Exception as error:  # a bug here must not leave requests waiting for ever
            log.exception("%s: the supervisor failed", self.entry.id)
            failure = f"{self.entry.id} cannot be run: {error!r}"
        self.requests.detach()
        self.memory = self.worker = self.report = self.learning = None
        self.crew = Crew(self._nodes, self._settings.recovery)
        self.state, self.error = "unloaded", failure
        if failure is None:
            log.info("%s is unloaded", self.entry.id)
        else:
            log.error("%s", failure)
        self._enter("unloaded" if failure is None else "failed")

    async def _spec(self, memory: Plan) -> EngineSpec:
        """Raises Missing."""
        split = None
        if memory.spread:
            split = await self.crew.gather(self.entry, memory, lambda: self.state == "unloading")
            memory = memory if split else memory.unsplit()
        spec = self.entry.spec(self._settings, memory, frozenset(self.blame.quarantine), self.blame.caution)
        return msgspec.structs.replace(spec, split=split)

    async def _run_worker(self, memory: Plan) -> str | None:
        """One worker and the aftermath of its end. Returns the reason, if there should be no other."""
        spec = await self._spec(memory)
        if self.state == "unloading":
            return None
        watchdog = Watchdog(self._settings.recovery, memory.footprint.weights)
        worker = self.worker = Worker(spec, watchdog, self._handle, lambda: self.requests.submitted > 0)
        self._wake.clear()
        await worker.run(self._spare.take)
        self._bar.close()
        self.worker = self.report = None
        if worker.ready:
            self.crew.worked()
        elif worker.lost:
            self.crew.lost_while_loading(worker.lost.address, worker.lost.how)
        if worker.refusal is not None and spec.split and self.crew.tries_again(worker.refusal):
            log.warning("%s", worker.refusal)
            return None
        if worker.refusal is not None:
            return f"{worker.refusal} ({describe(self.crew.absent)})" if self.crew.absent else worker.refusal
        if worker.crash is None:
            self.requests.detach()
            self.requests.announce_resume()
        elif backoff_s := self._judge(worker, worker.crash):
            self._retry_at, self.error = time.monotonic() + backoff_s, f"its worker {worker.crash}"
            log.error("%s keeps crashing; the next attempt is in %g s", self.entry.id, backoff_s)
            self._enter("backoff")
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), backoff_s)
        else:
            self._enter("restarting")
        return None

    def _judge(self, worker: Worker, how: str) -> float:
        """Records a crash and acts on the blame for it. Returns the time to back off."""
        name = self.entry.id
        active = {pending.record: pending for pending in self.requests.detach(worker.progress.active)}
        # Look-up drafts run no code of their own on the device, so they are never quarantined.
        present = set(worker.ready.drafters if worker.ready else self.entry.drafter_kinds)
        if not worker.ready and self.entry.learns and not present:
            present = {NEW_KINDS[0]}  # it may have been loading one that it had learnt
        drafters = sorted(present - {"lookup"} - set(worker.spec.disabled))
        report = worker.report("+".join(drafters) or "plain", len(active))
        file = self._reports.save(report)
        self.restarts, self.last_crash = self.restarts + 1, report.id
        log.error("%s: the worker %s (%s)%s", name, how, report.stage, f"; report: {file}" if file else "")

        now = time.monotonic()
        if worker.trouble and worker.trouble.overloaded and self.blame.overloaded():
            notice = (
                f"the worker {worker.trouble.how}, so prompts are read in chunks of 1/{2**self.blame.caution}"
            )
            self.notice(f"{notice} the size; close other programs, or lower memory_bytes")
        suspects = [] if worker.trouble or worker.lost else drafters
        active = {} if worker.lost and not worker.lost.crashed else active  # no request cuts a cable
        verdict = self.blame.crashed(now, now - (worker.ready_at or now), how, suspects, active)
        if verdict.quarantined:
            log.warning("%s: %s is quarantined; going on without it", name, " and ".join(drafters))
        if verdict.guilty is not None:
            message = (
                f"This request crashed the model's worker {verdict.guilty.crashes} times, so it was given up."
                f" The last time, the worker {how} (crash report {report.id})"
            )
            log.error("%s: request %s keeps crashing the worker", name, active[verdict.guilty].request.id)
            error = ApiError(500, message, code="request_crashed_worker", headers=NO_RETRY)
            self.requests.fail(active[verdict.guilty], error)
        self.requests.announce_resume()
        return verdict.backoff_s

    def _handle(self, event: Event) -> None:
        if isinstance(event, Progress) and self.state != "ready":
            self._bar.show(event)
        if isinstance(event, Report):
            self.report = event
        elif isinstance(event, Notice):
            self.notice(event.message)
        elif isinstance(event, Learning):
            self._follow_learning(event)
        elif isinstance(event, Ready):
            self._welcome(event)
        elif isinstance(event, RequestEvent):
            if isinstance(event, Tokens | Finished):
                self.blame.worked()
            self.requests.deliver(event)

    def _follow_learning(self, now: Learning) -> None:
        before, self.learning, name = self.learning, now, self.entry.id
        if before is None and now.keeps:
            log.info("%s keeps prompts and answers in %s; `paceline forget` deletes them", name, now.folder)
        if before and now.count > before.count and now.lessons:
            last = now.lessons[-1]
            figures = (
                f"{last.candidate:.2f} tokens a round (before {last.before:.2f}, lookup {last.lookup:.2f})"
            )
            outcome = f"it is in service: {now.drafter}" if last.adopted else "it is not put into service"
            log.info("%s: a new drafter gives %s; %s", name, figures, outcome)
        ready, kind = self.ready, now.course and now.course.kind
        if ready and self.worker and kind and now.drafter and kind not in ready.drafters:
            engine = "+".join(sorted({kind, *ready.drafters} - {"lookup"}))
            ready = msgspec.structs.replace(ready, engine=engine, drafters=(kind, *ready.drafters))
            self.ready = self.worker.ready = ready

    def _welcome(self, ready: Ready) -> None:
        assert self.worker is not None and self.worker.process is not None
        process, first = self.worker.process, self.state == "loading" or self.ready is None
        log.info(
            "%s is ready: %s engine on %s, pid %d", self.entry.id, ready.engine, ready.backend, process.pid
        )
        for one in self.worker.machines:
            log.info(
                "%s: layers %d to %d are on %s", self.entry.id, one.layers[0] + 1, one.layers[1], one.address
            )
        for remark in ready.remarks if first else ():
            log.info("%s: %s", self.entry.id, remark)
        known = () if first or self.ready is None else (*self.entry.fallbacks, *self.ready.fallbacks)
        for reason in (*self.entry.fallbacks, *ready.fallbacks):
            if reason not in known:
                log.warning("%s: %s", self.entry.id, reason)
        self.ready, self.error = ready, None
        self.requests.attach(process.send, self.worker.spec.request_bytes)
        self._enter("ready")
