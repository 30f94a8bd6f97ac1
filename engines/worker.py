"""The worker process: `python -m paceline.engines.worker FD`. See `messages` for the protocol.

The main thread does all MLX work. When the socket closes it saves what it has computed, and exits. A second
thread only reads commands, and ends the process if the main thread is stuck.
"""

import contextlib
import ctypes
import faulthandler
import gc
import os
import queue
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable

from paceline.engines import messages
from paceline.engines.messages import (
    Cancel,
    Command,
    Event,
    Follow,
    Learn,
    Load,
    LoadFailed,
    Lost,
    Notice,
    Progress,
    Relayed,
    Review,
    Submit,
)

_REPORT_S = 1.0
_REMEMBER_IDLE_S, _REMEMBER_BUSY_S = 5.0, 60.0  # between savings of what the governor has learnt
_GATHER_S = 0.025  # waking the front end for every fast round would take a core from the next
_STUCK_S = 10.0  # after the socket has closed, with no file written
_LAST_WORDS_S = 1.0  # for the main thread to finish its step, and save what the governor has learnt
_PR_SET_PDEATHSIG = 1


class Channel:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)
        self._lock = threading.Lock()
        self.commands: queue.SimpleQueue[Command | None] = queue.SimpleQueue()  # None is the end
        self.written: Callable[[], int] | None = None  # counts the disk cache's files, if there is one
        self.ready = False
        threading.Thread(target=self._read, name="commands", daemon=True).start()

    def _read(self) -> None:
        stream, size = self._socket.makefile("rb"), messages.FRAME_HEADER.size
        try:
            while len(header := stream.read(size)) == size:
                self.commands.put(messages.decode_command(stream.read(*messages.FRAME_HEADER.unpack(header))))
        except OSError:
            pass
        except ValueError as error:
            print(f"A command cannot be read: {error}", file=sys.stderr, flush=True)
            os._exit(1)
        self.commands.put(None)
        time.sleep(_LAST_WORDS_S if self.ready else 0)
        before = None
        while self.written and before != (before := self.written()):
            time.sleep(_STUCK_S)
        os._exit(0)

    def send(self, events: list[Event]) -> None:
        with self._lock, contextlib.suppress(OSError):  # the other thread sees the end too
            self._socket.sendall(messages.frame(events))

    def tell(self, event: Event) -> None:
        self.send([event])
        if isinstance(event, Lost):  # the main thread may be waiting for that machine
            os._exit(1)


def learn(channel: Channel, command: Learn) -> None:
    from paceline.engines.learning.lesson import take_lesson

    os.nice(19)
    gc.enable()
    if failure := take_lesson(command, lambda stage: channel.send([Progress(stage)])):
        channel.send([LoadFailed(failure)])


def follow(channel: Channel, command: Follow) -> None:
    from paceline.engines.models.base import LoadError
    from paceline.engines.split.follower import Follower
    from paceline.engines.split.ring import RingError

    follower = None
    try:
        follower = Follower(command, channel.tell)
        gc.freeze()
        gc.enable()
        channel.ready, channel.written = (
            True,
            lambda: follower.disk.written if follower and follower.disk else 0,
        )
        while isinstance(orders := channel.commands.get(), Relayed):
            follower.obey(orders.body)
    except (LoadError, RingError) as error:
        if isinstance(error, LoadError):
            channel.tell(LoadFailed(str(error)))
        while channel.commands.get() is not None:  # to end now would be to take a neighbour's blame
            pass
    if follower and follower.disk:
        follower.disk.wait()


def serve(channel: Channel) -> None:
    # Imported here, so that the channel is already watching for the parent's end.
    from paceline.engines.loop.embedding import Embedder
    from paceline.engines.loop.loading import load_engine
    from paceline.engines.loop.scheduler import Scheduler
    from paceline.engines.models.base import LoadError

    if (load := channel.commands.get()) is None:
        return
    if isinstance(load, Learn):
        learn(channel, load)
        return
    if isinstance(load, Follow):
        follow(channel, load)
        return
    assert isinstance(load, Load)

    def progress(stage: str) -> None:
        channel.send([Progress(stage)])

    scheduler: Scheduler | Embedder
    disk = remember = keeper = None
    try:
        if load.spec.embeds:
            scheduler = Embedder(load.spec, channel.send, progress)
            ready = scheduler.ready
        else:
            engine, ready = load_engine(
                load.spec, progress, lambda text: channel.tell(Notice(text)), channel.tell
            )
            scheduler = Scheduler(engine, channel.send, _GATHER_S)
            disk, remember = engine.cache.disk if engine.cache else None, engine.remember
            keeper = engine.keeper
    except LoadError as error:
        channel.send([LoadFailed(f"{load.spec.model_id} cannot be loaded: {error}")])
        return
    gc.freeze()  # or each full collection would walk the libraries' objects, and stall a round
    gc.enable()
    channel.written = (lambda: disk.written) if disk else None
    channel.ready = True
    channel.send([ready, keeper.status()] if keeper else [ready])
    if keeper:
        keeper.report = lambda status: channel.send([status])

    reported, remembered, unreviewed = 0.0, time.monotonic(), False
    while True:
        if scheduler.busy and channel.commands.empty():
            scheduler.step()
        elif keeper and unreviewed and channel.commands.empty():
            unreviewed = not keeper.review(engine, lambda: not channel.commands.empty())
            continue
        else:
            match channel.commands.get():
                case Submit(request):
                    scheduler.submit(request)
                case Cancel(name):
                    scheduler.cancel(name)
                case Review():
                    unreviewed = True
                case None:
                    break
        if not scheduler.busy or time.monotonic() - reported > _REPORT_S:
            scheduler.report()
            reported = time.monotonic()
            if remember and reported - remembered > (
                _REMEMBER_BUSY_S if scheduler.busy else _REMEMBER_IDLE_S
            ):
                remember()
                remembered = reported
    if remember and reported:
        remember()
    if keeper:
        keeper.wait()
    if disk and isinstance(scheduler, Scheduler):
        scheduler.cancel_all()
        if engine.target.pipeline:
            engine.target.pipeline.team.flush()
        disk.wait()


def main() -> None:
    gc.disable()  # importing makes many objects and no garbage
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the server's to handle: it drains first
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    if sys.platform == "linux":  # this reaches even a stopped process, which cannot see the socket close
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    serve(Channel(int(sys.argv[1])))
    os._exit(0)


if __name__ == "__main__":
    main()
