"""Downloads and quantising that the server does for a client. Each runs the command in a new process."""

import asyncio
import os
import re
import secrets
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Literal

from pydantic import BaseModel, Field

from paceline.client.child import Child
from paceline.client.launch import PACELINE
from paceline.config.settings import Settings
from paceline.server.errors import ApiError

Kind = Literal["pull", "quantize"]
_KEPT = 50  # that have ended
_AT_ONCE: dict[Kind, int] = {"pull": 4, "quantize": 1}
_BYTES, _SHARE = re.compile(r"Downloaded (\d+) of (\d+) bytes"), re.compile(r"(.+?): (\d+)%(, .*)?")


class Task(BaseModel):
    id: str = Field(default_factory=lambda: secrets.token_hex(6))
    kind: Kind
    model: str  # the name of what it makes
    state: Literal["running", "done", "failed", "cancelled"] = "running"
    stage: str = "starting"
    completed: int = 0  # this and the next are bytes of a download, or else percent of the stage
    total: int = 0
    error: str | None = None

    def hear(self, line: str) -> None:
        if found := _BYTES.fullmatch(line):
            self.stage, self.completed, self.total = "downloading", int(found[1]), int(found[2])
        elif self.kind == "quantize" and (found := _SHARE.fullmatch(line)):
            self.stage, self.completed, self.total = found[1], int(found[2]), 100


class Tasks:
    def __init__(self, settings: Settings, made: Callable[[], Awaitable[None]]) -> None:
        """A task is done only when `made` has put its model on the list."""
        self._env = {"PACELINE_HOME": str(settings.home), "PYTHONUNBUFFERED": "1"}
        self._made = made
        self.all: dict[str, Task] = {}
        self._running: dict[str, asyncio.Task[None]] = {}

    def start(self, kind: Kind, model: str, arguments: Sequence[str]) -> Task:
        """Or gives the one that is making that model already."""
        running = [task for task in self.all.values() if task.state == "running" and task.kind == kind]
        if same := next((task for task in running if task.model == model), None):
            return same
        if len(running) >= _AT_ONCE[kind]:
            message = (
                f"Wait until the work on {', '.join(task.model for task in running)} has ended, or cancel it"
            )
            raise ApiError(429, message, code="too_many_tasks", headers={"Retry-After": "10"})
        ended = [key for key, task in self.all.items() if task.state != "running"]
        for key in [*ended[:-_KEPT], *(key for key in ended if self.all[key].model == model)]:
            self.all.pop(key, None)
        task = Task(kind=kind, model=model)
        self.all[task.id], self._running[task.id] = task, asyncio.create_task(self._run(task, arguments))
        self._running[task.id].add_done_callback(lambda _: self._running.pop(task.id))
        return task

    async def _run(self, task: Task, arguments: Sequence[str]) -> None:
        child = None
        try:
            child = await Child.start(
                [*PACELINE, task.kind, *arguments], os.environ | self._env, on_line=task.hear
            )
            if await child.wait():
                said = child.last_words()
                task.state, task.error = (
                    "failed",
                    said.partition("Error: ")[2] or said or "Its process ended without saying why. Try again",
                )
            else:
                await self._made()
                task.state, task.stage, task.completed = "done", "done", task.total
        except OSError as error:
            task.state, task.error = "failed", f"It could not be started: {error.strerror}"
        finally:
            if child:
                await child.stop()

    async def remove(self, key: str) -> Task:
        """Cancels one that runs; the same request resumes it. One that has ended is taken off the list."""
        if (task := self.all.get(key)) is None:
            raise ApiError(404, f"There is no task {key[:100]!r}", code="not_found")
        if task.state != "running":
            return self.all.pop(key)
        task.state = "cancelled"
        (running := self._running[key]).cancel()
        with suppress(asyncio.CancelledError):
            await running
        return task

    async def close(self) -> None:
        await asyncio.gather(*(self.remove(key) for key, task in self.all.items() if task.state == "running"))
