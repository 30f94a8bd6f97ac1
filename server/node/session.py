"""One server's use of a node: a worker that lives as long as their connection."""

import asyncio
import logging
from contextlib import suppress
from pathlib import Path

import msgspec

from paceline.config.features import Feature
from paceline.config.settings import ConfigError, Settings
from paceline.config.values import format_bytes
from paceline.engines.messages import FRAME_HEADER, EngineSpec, Follow, LoadFailed, Relayed
from paceline.engines.split import orders
from paceline.engines.split.link import MOST_BYTES, framed
from paceline.engines.split.orders import FromNode, Gone, Join, Ping, Pulse, Refused, Said, ToNode
from paceline.server.node.finding import find_model
from paceline.server.pool.process import Spare, WorkerProcess, how_it_ended

log = logging.getLogger(__name__)

_PULSE_S = 1.0
_GRACE_S = 2.0  # for its worker to finish writing to the disk cache
_PATIENCE_S = 60.0  # beyond the server's own: its worker may hold the GIL, and it has a watchdog for that


class Closed(Exception):
    """The other side has left, is silent, or talks nonsense."""


class Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.peer, self.own_host = (
            (writer.get_extra_info(end) or "?")[0] for end in ("peername", "sockname")
        )

    def send(self, message: FromNode) -> None:
        if not self._writer.is_closing():
            self._writer.write(framed(message))

    async def receive(self, patience_s: float, most: int = MOST_BYTES) -> ToNode:
        try:
            async with asyncio.timeout(patience_s):
                (size,) = FRAME_HEADER.unpack(await self._reader.readexactly(FRAME_HEADER.size))
                if size <= most:
                    return orders.to_node.decode(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, OSError, msgspec.DecodeError):
            pass
        raise Closed


class Session:
    def __init__(self, connection: Connection, join: Join, settings: Settings, spare: Spare) -> None:
        self.join, self._connection, self._settings, self._spare = join, connection, settings, spare
        self._process: WorkerProcess | None = None
        self._resident = 0
        self._ending, self._ended = asyncio.Event(), asyncio.Event()
        self._failed = False  # the worker has ended by itself, or is stopped

    def _spec(self, path: Path) -> EngineSpec:
        """All that names a place is the node's own."""
        join, settings = self.join, self._settings
        on_disk = Feature.DISK_CACHE not in settings.disable and settings.disk_cache_bytes > 0
        return EngineSpec(
            model_id=path.name,
            path=str(path),
            max_context=0,
            quantize=join.quantize,
            kv_bits=join.kv_bits,
            disabled=join.disabled | {*settings.disable},
            deterministic=join.deterministic,
            wired_memory=join.wired_memory if settings.wired_memory is None else settings.wired_memory,
            memory_bytes=join.memory_bytes,
            threads=settings.threads,
            disk_cache_dir=str(settings.disk_cache_dir or settings.home / "cache") if on_disk else None,
            disk_cache_bytes=settings.disk_cache_bytes,
            tuning_dir=str(settings.home / "tuning"),
        )

    async def end(self) -> None:
        self._ending.set()
        await self._ended.wait()

    async def run(self, earlier: "Session | None") -> None:
        """`earlier` is the same server's, whose memory this one takes over."""
        jobs = [self._work(earlier), self._listen(), self._watch(), self._ending.wait()]
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                with suppress(Closed):
                    task.result()
        finally:
            for task in tasks:
                task.cancel()
            if process := self._process:
                stopped = process.stopped
                status = await process.end(0.0 if stopped else _GRACE_S)
                if self._failed:
                    how = f"was stopped for {self.join.silence_s:g} s" if stopped else how_it_ended(status)
                    said = process.stderr[-8000:]
                    log.error("The worker %s%s", how, f": {said}" if said else "")
                    self._connection.send(Gone(how, said))
                log.info("%s has left", self._connection.peer)
            self._ended.set()

    async def _work(self, earlier: "Session | None") -> None:
        join, connection = self.join, self._connection
        if earlier is not None:
            await earlier.end()
        try:
            path = await asyncio.to_thread(find_model, join, self._settings)
            process = self._process = self._spare.take()
        except (ConfigError, OSError) as error:
            log.error("Cannot serve %s: %s", connection.peer, error)
            connection.send(Refused(str(error)))
            await self._ending.wait()  # the server leaves, once it has read that
            return
        first, end, memory = *join.layers, format_bytes(join.memory_bytes)
        log.info(
            "Loading layers %d to %d of %s for %s, with %s", first + 1, end, path, connection.peer, memory
        )
        await process.connect()
        process.send(Follow(self._spec(path), orders.encode(join), connection.own_host, connection.peer))
        loaded = False
        with suppress(msgspec.DecodeError):
            while (events := await process.receive()) is not None:
                connection.send(Said(events))
                if isinstance(last := events[-1], LoadFailed):
                    log.error("Cannot serve %s: %s", connection.peer, last.message)
                elif isinstance(last, Relayed) and not loaded:
                    loaded = True
                    log.info("The layers are ready, in process %d", process.pid)
                    if self._settings.recovery.spare_worker:
                        self._spare.fill()
        self._failed = True

    async def _listen(self) -> None:
        while True:
            message = await self._connection.receive(self.join.silence_s + _PATIENCE_S)
            if isinstance(message, Ping):
                self._connection.send(Pulse(self._resident, message.sent))
            elif isinstance(message, Relayed) and self._process:
                self._process.send(message)

    async def _watch(self) -> None:
        stopped_s, tick_s = 0.0, min(_PULSE_S, max(self.join.silence_s / 4, 0.05))
        while stopped_s < self.join.silence_s:
            await asyncio.sleep(tick_s)
            if process := self._process:
                stopped_s = stopped_s + tick_s if process.stopped else 0.0
                self._resident = process.resident_bytes
            self._connection.send(Pulse(self._resident))
        self._failed = True
