"""When models learn: one at a time, on mains power, and only while no model has a request.

A lesson is a process of its own. A request stops it with a signal, so it need not reach the end of a step.
"""

import asyncio
import logging
import math
import signal
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
import psutil

from paceline.config.learning import LOCK
from paceline.engines.messages import Learn, LoadFailed, Progress
from paceline.server.pool.lease import Slot
from paceline.server.pool.process import WorkerProcess
from paceline.server.pool.supervisor import Supervisor

log = logging.getLogger(__name__)

Activity = Literal["collecting", "waiting", "training", "paused", "on_battery", "retrying", "unable"]
_SILENT_S = 900.0  # of running, after which a lesson has hung
_LONGEST_RETRY_S = 3600.0
_SHORTEST_S = 15.0  # of a lesson
_POWER_EVERY_S = 2.0


def on_battery() -> bool:
    with suppress(AttributeError, OSError, NotImplementedError):
        return (battery := psutil.sensors_battery()) is not None and battery.power_plugged is False
    return False


def _time_for_training(slot: Slot, now: float) -> float | None:
    """If the model will be unloaded for being idle. The rest of that time is for the lesson's test."""
    return None if slot.pinned or not slot.idle_unload_s else (slot.used + slot.idle_unload_s - now) * 0.7


@dataclass
class _Lesson:
    model: Supervisor
    process: WorkerProcess
    stage: str = "starting"
    running: bool = True
    silent_s: float = 0.0
    ended: bool = False  # on purpose

    def end(self) -> None:
        self.ended = True
        self.process.signal(signal.SIGKILL)


@dataclass
class _Turn:
    at: float = -math.inf  # before which a model has no lesson
    failures: int = 0  # in a row


class Tutor:
    def __init__(self, idle_s: float, retry_s: float) -> None:
        self._idle_s, self._retry_s = idle_s, retry_s
        self._lesson: _Lesson | None = None
        self._task: asyncio.Task[None] | None = None
        self._turns: dict[Supervisor, _Turn] = defaultdict(_Turn)
        self._busy_at = time.monotonic()
        self._on_battery, self._power_at = False, -math.inf

    def activity(self, model: Supervisor) -> tuple[Activity, str | None]:
        """With the stage of its lesson."""
        state, lesson = model.learning, self._lesson
        if lesson and lesson.model is model:
            stopped: Activity = "on_battery" if self._on_battery else "paused"
            return "training" if lesson.running else stopped, lesson.stage
        if not (state and state.course and state.course.trains and state.keeps):
            return "unable", None
        if not state.due:
            return "collecting", None
        waiting: Activity = "retrying" if self._turns[model].failures else "waiting"
        return "on_battery" if self._on_battery else waiting, None

    def pid(self, model: Supervisor) -> int | None:
        return self._lesson.process.pid if self._lesson and self._lesson.model is model else None

    def interrupt(self) -> None:
        """A request has come."""
        self._busy_at = time.monotonic()
        self._let_run(False)

    def _let_run(self, running: bool) -> None:
        if (lesson := self._lesson) and lesson.running != running:
            lesson.running = running
            lesson.process.signal(signal.SIGCONT if running else signal.SIGSTOP)

    def follow(self, slots: Sequence[Slot]) -> bool:
        """After every change in the pool. Returns whether that is at work."""
        if (lesson := self._lesson) and (lesson.model.state == "unloading" or lesson.model.memory is None):
            lesson.end()  # its memory was part of the model's
        busy = any(slot.leases or slot.supervisor.state in ("loading", "restarting") for slot in slots)
        if busy:
            self.interrupt()
        return busy

    def tend(self, slots: Sequence[Slot], elapsed_s: float) -> None:
        models = [slot.supervisor for slot in slots if slot.supervisor.learning]
        now, lesson = time.monotonic(), self._lesson
        if not models and not lesson:
            return
        if now > self._power_at + _POWER_EVERY_S:
            self._on_battery, self._power_at = on_battery(), now
        for model in models:
            self._notice_forgetting(model)
        free = not self.follow(slots) and now >= self._busy_at + self._idle_s and not self._on_battery
        if lesson:
            self._let_run(free)
            lesson.silent_s += elapsed_s * lesson.running
            if lesson.silent_s > _SILENT_S:
                lesson.process.signal(signal.SIGKILL)
        elif free:
            due = [slot for slot in slots if self._is_due(slot, now)]
            if first := min(due, key=lambda slot: self._turns[slot.supervisor].at, default=None):
                self._begin(first.supervisor, _time_for_training(first, now))

    def _is_due(self, slot: Slot, now: float) -> bool:
        model, seconds = slot.supervisor, _time_for_training(slot, now)
        ready = model.state == "ready" and model.learning is not None and model.learning.due
        return ready and self._turns[model].at <= now and (seconds is None or seconds >= _SHORTEST_S)

    def _notice_forgetting(self, model: Supervisor) -> None:
        """The worker holds a drafter and lookup's answers in memory, so it makes way for a new one."""
        folder = model.learning and model.learning.folder
        if model.state == "ready" and folder and not Path(folder, LOCK).exists():
            log.info("%s: what it had learnt has been deleted, so it starts afresh", model.entry.id)
            if self._lesson and self._lesson.model is model:
                self._lesson.end()
            self._turns.pop(model, None)
            model.restart()

    def _begin(self, model: Supervisor, most_s: float | None) -> None:
        assert model.worker and model.learning and model.learning.course
        try:
            self._lesson = _Lesson(model, WorkerProcess())
        except OSError as error:
            self._after(model, f"it could not be started: {error.strerror}")
        else:
            command = Learn(model.worker.spec, model.learning.course, most_s)
            self._task = asyncio.create_task(self._attend(self._lesson, command))

    async def _attend(self, lesson: _Lesson, command: Learn) -> None:
        process, failure = lesson.process, None
        try:
            await process.connect()
            process.send(command)
            with suppress(msgspec.DecodeError):
                while (events := await process.receive()) is not None:
                    lesson.silent_s = 0.0
                    for event in events:
                        if isinstance(event, Progress):
                            lesson.stage = event.stage
                        elif isinstance(event, LoadFailed):
                            failure = event.message
        finally:
            process.signal(signal.SIGCONT)
            status = await process.end(2.0)
            self._lesson = None
        if status and not failure:
            last = process.stderr.strip().rpartition("\n")[2][:300] if status > 0 else ""
            failure = f"its process ended with status {status}" + f" ({last})" * bool(last)
        if not lesson.ended:
            self._after(lesson.model, failure)

    def _after(self, model: Supervisor, failure: str | None) -> None:
        turn = self._turns[model]
        turn.failures = turn.failures + 1 if failure else 0
        wait_s = min(self._retry_s * 2 ** min(turn.failures - 1, 30), _LONGEST_RETRY_S) if failure else 0
        turn.at = time.monotonic() + wait_s
        if failure:
            model.notice(f"a lesson failed, and is tried again later: {failure}")
        model.review()

    async def close(self) -> None:
        if self._lesson and self._task:
            self._lesson.end()
            await self._task
