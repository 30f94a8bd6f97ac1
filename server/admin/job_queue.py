"""A server's queue of accuracy jobs.

Each job is `paceline eval --url` against the server itself, in a process of its own: its requests are
counted like any others, and neither data sets nor scoring slow the server. Progress is read from the
result files, and a job that was stopped resumes from them.
"""

import asyncio
import copy
import logging
import os
import secrets
import shutil
import signal
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from paceline.client.accuracy.advice import GIVE_DATA, RUN_AGAIN, START_AFRESH
from paceline.client.accuracy.results import Summary, read_summary
from paceline.client.child import Child
from paceline.client.errors import EvalError
from paceline.client.files import replace_file
from paceline.client.launch import PACELINE
from paceline.config.files import is_text, printable, visible
from paceline.config.settings import Settings

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
JOB_FILE = "job.json"
State = Literal["queued", "running", "done", "failed", "cancelled", "interrupted"]
ACTIVE = ("queued", "running")
# How a job's process ends when a service manager signals it together with the server.
_SIGNALLED = {status for number in (signal.SIGINT, signal.SIGTERM) for status in (-number, 128 + number)}


class Job(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    id: str
    created: str  # ISO 8601, UTC
    model_id: str
    benchmarks: list[str]
    thinking: str
    flags: list[str]  # of `paceline eval`
    state: State = "queued"
    error: str | None = None


async def _listening(url: str) -> bool:
    address = urlsplit(url)
    try:
        _, writer = await asyncio.open_connection(address.hostname, address.port)
    except OSError:
        return False
    writer.close()
    return True


def _delete(folder: Path) -> None:
    if folder.is_symlink():
        folder.unlink()
    elif folder.exists():
        shutil.rmtree(folder)


class Jobs:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._root = settings.home / "evals"
        self.data_folder = settings.home / "eval-data"
        self.all = {job.id: job for job in self._saved()}
        self._queue: list[tuple[Job, str]] = []  # with the URL at which this server was reached
        self._worker: asyncio.Task[None] | None = None
        self._child: Child | None = None
        self._current: Job | None = None  # whose process may still write, even if it is cancelled
        self._pace: tuple[float, int] | None = None  # when the running job first showed progress; how much
        self._summaries: dict[Path, tuple[int, Summary]] = {}  # by file, with the time of its last change

    def _saved(self) -> list[Job]:
        """Unfinished jobs wait to be resumed: other servers may share this folder, and must not take them."""
        jobs = []
        for path in self._root.glob(f"*/{JOB_FILE}"):
            if not is_text(path.parent.name):
                continue
            try:
                job = msgspec.json.decode(path.read_bytes(), type=Job)
                if job.format_version != FORMAT_VERSION:
                    raise ValueError(f"its format version is {job.format_version}")
            except (OSError, ValueError, msgspec.DecodeError) as error:
                log.warning("Leaving out the job in %s: %s", path, error)
                continue
            job.id, job.state = path.parent.name, "interrupted" if job.state in ACTIVE else job.state
            jobs.append(job)
        return sorted(jobs, key=lambda job: job.created)

    def data_files(self) -> dict[str, Path]:
        """All that a job may read, by name: what the operator has put in the data folder."""
        try:
            paths = visible(self.data_folder)
        except OSError:
            return {}
        return {path.name: path for path in paths if is_text(path.name)}

    def add(self, model_id: str, benchmarks: list[str], thinking: str, flags: list[str], url: str) -> Job:
        now = datetime.now(UTC)
        id = f"{now:%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
        job = Job(
            id=id,
            created=now.isoformat(),
            model_id=model_id,
            benchmarks=benchmarks,
            thinking=thinking,
            flags=flags,
        )
        try:
            (self._root / id).mkdir(parents=True)
        except OSError as error:
            raise EvalError(f"cannot make a folder in {self._root}: {error.strerror}") from None
        self.all[id] = job
        self.enqueue(job, url)
        return job

    def enqueue(self, job: Job, url: str) -> None:
        self._set(job, "queued")
        self._queue.append((job, url))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())

    async def cancel(self, job: Job, state: State = "cancelled") -> None:
        """Returns once the job's answers are saved."""
        running = job.state == "running"
        self._queue = [entry for entry in self._queue if entry[0] is not job]
        self._set(job, state)
        if running and self._child:
            await self._child.stop()

    async def remove(self, job: Job) -> None:
        folder = self._root / job.id
        if job is self._current:
            raise EvalError("The job is still saving its answers. Try again in a moment")
        del self.all[job.id]  # first, so that nobody resumes it meanwhile
        try:
            await asyncio.to_thread(_delete, folder)
        except OSError as error:
            self.all[job.id] = job
            raise EvalError(f"{printable(folder)} cannot be deleted: {error.strerror}") from None
        self._summaries = {path: one for path, one in list(self._summaries.items()) if path.parent != folder}

    async def close(self) -> None:
        await self._interrupt_all()
        if self._worker:
            await self._worker

    async def _interrupt_all(self) -> None:
        for job in sorted(self.all.values(), key=lambda job: job.state == "running"):
            if job.state in ACTIVE:
                await self.cancel(job, "interrupted")

    def _set(self, job: Job, state: State, error: str | None = None) -> None:
        job.state, job.error = state, error
        log.info("Benchmark job %s is %s%s", job.id, state, f": {error}" if error else "")
        try:
            replace_file(self._root / job.id / JOB_FILE, msgspec.json.encode(job))
        except EvalError as failure:
            log.warning("%s", failure)

    async def _work(self) -> None:
        while self._queue:
            job, url = self._queue.pop(0)
            self._pace, self._current = None, job
            self._set(job, "running")
            try:
                error = await self._run(job, url)
            except OSError as failure:
                error = f"it could not be started: {failure}"
            self._current = None
            if job.state == "running":
                self._set(job, "failed" if error else "done", error)

    async def _run(self, job: Job, url: str) -> str | None:
        settings = self._settings
        direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
        env = os.environ | {
            "PACELINE_HOME": str(settings.home),
            "PACELINE_API_KEY": settings.api_key.get_secret_value() if settings.api_key else "",
            "no_proxy": f"{urlsplit(url).hostname},{direct}",
        }
        command = [*PACELINE, "eval", f"--url={url}", f"--output={self._root / job.id}", *job.flags]
        command += ["--allow-code-execution"] if settings.allow_code_execution else []
        child = self._child = await Child.start(command, env)
        try:
            if job.state != "running":  # cancelled while it started
                await child.stop()
            status = await child.wait()
        finally:
            self._child = None
        if not status or job.state != "running":
            return None
        if status in _SIGNALLED:
            self._set(job, "interrupted")
        elif not await _listening(url):  # the server is finishing other requests before it exits
            await self._interrupt_all()
        _, found, message = child.last_words().rpartition("Error: ")
        return message if found else f"it ended with status {status}"

    def results(self, job: Job) -> dict[Path, Summary]:
        found = {}
        for path in visible(self._root / job.id, "*_*.json"):
            if not is_text(path.name):
                continue
            try:
                changed = path.stat().st_mtime_ns
                if path not in self._summaries or self._summaries[path][0] != changed:
                    self._summaries[path] = changed, read_summary(path)
            except (OSError, msgspec.DecodeError):
                continue
            found[path] = self._summaries[path][1]
        return found

    def _reworded(self, error: str) -> str:
        """The command's advice names flags, which a job does not have."""
        for advice, instead in {
            GIVE_DATA: f"To use a copy that you have, put it in {printable(self.data_folder)}, and choose it"
            " as a new job's data.",
            RUN_AGAIN: "The answers so far are saved, and the job can be resumed.",
            START_AFRESH: "Add a new job to start again.",
        }.items():
            error = error.replace(advice, instead)
        return error

    async def status(self, job: Job) -> dict[str, Any]:
        job = copy.copy(job)  # so that a state such as "done" is never newer than the results beside it
        results = await asyncio.to_thread(self.results, job)
        answered, planned = (sum(getattr(r, key) for r in results.values()) for key in ("total", "planned"))
        remaining_s = None
        if job.state == "running" and planned:
            since, before = self._pace = self._pace or (time.monotonic(), answered)
            if answered > before:
                remaining_s = round((time.monotonic() - since) / (answered - before) * (planned - answered))
        return msgspec.structs.asdict(job) | {
            "error": job.error and self._reworded(job.error),
            "answered": answered,
            "planned": planned,  # 0 until the data is loaded
            "remaining_s": remaining_s,
            "folder": printable(self._root / job.id),
            "results": [msgspec.structs.asdict(r) | {"file": path.name} for path, r in results.items()],
        }
