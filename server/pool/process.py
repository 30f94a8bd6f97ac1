"""One worker process and its socket."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys

import psutil

from paceline.engines.messages import FRAME_HEADER, Command, Event, decode_events, frame

log = logging.getLogger(__name__)

_KEPT_STDERR = 32 * 1024
_STACK_WAIT_S = 0.25


def signal_name(status: int) -> str | None:
    if status >= 0:
        return None
    try:
        return signal.Signals(-status).name
    except ValueError:
        return f"signal {-status}"


def how_it_ended(status: int | None) -> str:
    """Completes "the worker ...". None is as from `WorkerProcess.end`."""
    if status is None:
        return "closed its socket"
    return f"was ended by {name}" if (name := signal_name(status)) else f"exited with status {status}"


class WorkerProcess:
    """It starts importing at once, which needs no event loop; `connect` takes it into use."""

    def __init__(self) -> None:
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONFAULTHANDLER": "1"}
        environment.pop("PACELINE_API_KEY", None)
        self._socket, theirs = socket.socketpair()
        with theirs:
            try:
                self._process = subprocess.Popen(
                    # -P keeps the working directory, which may be a checkpoint's, off the import path.
                    [sys.executable, "-P", "-m", "paceline.engines.worker", str(theirs.fileno())],
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    env=environment,
                    # In a group of its own it is spared Ctrl-C. And if it is stopped when the server
                    # dies, the kernel sends the orphaned group SIGHUP and SIGCONT, which end it.
                    process_group=0,
                )
            except OSError:
                self._socket.close()
                raise
        assert self._process.stdout is not None
        self._output = self._process.stdout
        os.set_blocking(self._output.fileno(), False)
        self.pid = self._process.pid
        self._stderr = b""
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    @property
    def stopped(self) -> bool:
        try:
            return psutil.Process(self.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        except psutil.Error:
            return False

    @property
    def resident_bytes(self) -> int:
        try:
            return psutil.Process(self.pid).memory_info().rss
        except psutil.Error:
            return 0

    @property
    def stderr(self) -> str:
        return self._stderr.decode(errors="replace")

    async def connect(self) -> None:
        asyncio.get_running_loop().add_reader(self._output, self._read_output)
        self._streams = await asyncio.open_unix_connection(sock=self._socket)

    def send(self, message: Command) -> None:
        """Never waits, and never fails: a dead worker shows in `receive`."""
        if self._streams and not self._streams[1].is_closing():
            self._streams[1].write(frame(message))

    async def receive(self) -> list[Event] | None:
        """None once the worker has gone. Raises msgspec.DecodeError if it talks nonsense."""
        assert self._streams is not None
        try:
            (length,) = FRAME_HEADER.unpack(await self._streams[0].readexactly(FRAME_HEADER.size))
            return decode_events(await self._streams[0].readexactly(length))
        except (asyncio.IncompleteReadError, OSError):
            return None

    def signal(self, number: int) -> None:
        self._process.send_signal(number)

    async def dump_stack(self) -> None:
        self._process.send_signal(signal.SIGUSR1)
        self._process.send_signal(signal.SIGCONT)  # a stopped process handles no signal
        await asyncio.sleep(_STACK_WAIT_S)

    async def end(self, grace_s: float) -> int | None:
        """Closes the socket, kills it after `grace_s`, and returns its exit status once its memory is free.

        None means that it had to be killed.
        """
        loop = asyncio.get_running_loop()
        if self._streams:
            self._streams[1].transport.abort()
        else:
            self._socket.close()
        deadline = loop.time() + grace_s
        status = None
        try:
            while (status := self._process.poll()) is None and loop.time() < deadline:  # noqa: ASYNC110
                await asyncio.sleep(0.005)
        finally:
            self._process.kill()
        while self.alive:  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        while self._read_output():
            pass
        loop.remove_reader(self._output)
        self._output.close()
        return status

    def discard(self) -> None:
        """Ends one that was never connected."""
        self._process.kill()
        self._process.wait()
        self._socket.close()
        self._output.close()

    def _read_output(self) -> bool:
        with contextlib.suppress(BlockingIOError):
            if data := os.read(self._output.fileno(), 65536):
                self._stderr = (self._stderr + data)[-_KEPT_STDERR:]
                log.debug("worker %d: %s", self.pid, data.decode(errors="replace").rstrip())
                return True
            asyncio.get_running_loop().remove_reader(self._output)
        return False


class Spare:
    """A worker that has done its imports and waits, asleep, for a model. Imports are most of a restart."""

    def __init__(self) -> None:
        self._worker: WorkerProcess | None = None

    @property
    def pid(self) -> int | None:
        return self._worker.pid if self._worker and self._worker.alive else None

    def fill(self) -> None:
        if self._worker is None:
            with contextlib.suppress(OSError):  # it is only a head start; `take` reports the failure
                self._worker = WorkerProcess()

    def take(self) -> WorkerProcess:
        if self._worker and (not self._worker.alive or self._worker.stopped):
            self.discard()
        worker, self._worker = self._worker, None
        return worker or WorkerProcess()

    def discard(self) -> None:
        if self._worker:
            self._worker.discard()
            self._worker = None
