"""The servers that a run compares: those it starts itself, and those it is given."""

import asyncio
import contextlib
import os
import secrets
import shlex
import socket
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import psutil

from paceline.client.child import Child
from paceline.client.endpoint import Endpoint
from paceline.client.errors import EvalError, RequestError
from paceline.client.launch import PACELINE, health, private_settings
from paceline.config.features import drafting_switches, switches

WARM_UP_TOKENS = 24
HEADROOM = 1.5  # a server grows beyond its size at start


@dataclass(frozen=True)
class Variant:
    """One server: at `url` if that is set, or else started for `model` with `flags`."""

    name: str
    model: str | None
    flags: tuple[str, ...] = ()
    url: str | None = None
    api_key: str | None = None
    mlx_lm: bool = False  # start mlx_lm.server instead of Paceline

    def plus(self, name: str, *flags: str) -> "Variant":
        return Variant(name, self.model, (*self.flags, *flags))

    def without(self, features: str) -> "Variant":
        """`features` is one feature, several with commas, or `drafting`."""
        flags: list[str] = []
        for name in features.split(","):
            if name not in (*switches(), "drafting"):
                raise EvalError(f"--ablate takes {', '.join(switches())} or drafting, not {name!r}")
            for switch in drafting_switches() if name == "drafting" else [name]:
                flags += ["--disable", switch]
        return self.plus(f"no {features}", *flags)

    def describe(self) -> str:
        program = "mlx_lm.server" if self.mlx_lm else "paceline serve"
        return self.url or f"{program} {shlex.join(['--model', str(self.model), *self.flags])}"


@dataclass
class Server:
    endpoint: Endpoint
    child: Child | None = None
    warm: bool = False

    async def warm_up(self) -> None:
        """A first request pays for loading and compiling. This one shares nothing with those measured."""
        if not self.warm:
            messages = [{"role": "user", "content": "Count from one to fifty in words."}]
            fields = {"max_tokens": WARM_UP_TOKENS, "temperature": 0, "cache_prompt": False}
            await self.endpoint.ask({"messages": messages, **fields})
            self.warm = True

    async def engine(self) -> str | None:
        """What a Paceline server really runs, which may be less than was asked for."""
        with contextlib.suppress(RequestError, KeyError, TypeError):
            for model in (await self.endpoint.get("/admin/api/models"))["models"]:
                if model["backend"] and self.endpoint.model in (None, *model["names"]):
                    return f"{model['backend']}, drafters: {', '.join(model['drafters']) or 'none'}"
        return None

    async def memory(self) -> int | None:
        """Bytes held by the server's processes; None for one that is not on this machine."""
        pid = self.child.process.pid if self.child else _listener(self.endpoint)
        if pid is None:
            return None
        resident = 0
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(pid)
            for process in root.children(recursive=True) + ([] if self.child else [root]):
                resident += process.memory_info().rss
        # Metal's buffers need not count as resident, but Paceline's workers report them.
        with contextlib.suppress(RequestError, KeyError, TypeError):
            return max(resident, int((await self.endpoint.get("/admin/api/stats"))["memory_bytes"]))
        return resident or None

    async def stop(self) -> None:
        await self.endpoint.close()
        if self.child:
            await self.child.stop()


class ServerGroup:
    """Keeps every server running if they fit in memory together, and otherwise one at a time."""

    def __init__(self, variants: Sequence[Variant], swap: bool | None, note: Callable[[str], None]) -> None:
        names = [variant.name for variant in variants]
        if len(set(names)) < len(names):
            raise EvalError(f"{max(names, key=names.count)!r} is named twice")
        self.variants = variants
        self.swap = bool(swap)
        self._decide = swap is None
        self._note = note
        self._running: dict[Variant, Server] = {}

    async def __aenter__(self) -> Self:
        own = [variant for variant in self.variants if not variant.url]
        try:
            if len(own) > 1 and self._decide:
                size = await (await self.server(own[0])).memory() or 0
                self.swap = size * HEADROOM * (len(own) - 1) > psutil.virtual_memory().available
                if self.swap:
                    self._note("The servers do not fit in memory together, so each is started for its turn.")
            for variant in [] if self.swap else own:
                await self.server(variant)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.gather(*(server.stop() for server in self._running.values()))

    async def server(self, variant: Variant) -> Server:
        if variant in self._running:
            return self._running[variant]
        if variant.url:
            self._running[variant] = Server(Endpoint(variant.url, variant.api_key, variant.model))
            return self._running[variant]
        for other in [other for other in self._running if self.swap and not other.url]:
            await self._running.pop(other).stop()
        self._note(f"Starting {variant.describe()}")
        server = self._running[variant] = await self._start(variant)
        await _healthy(server, variant)
        if engine := await server.engine():
            self._note(f"  running on {engine}")
        return server

    async def _start(self, variant: Variant) -> Server:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        # An empty disk cache of its own gives each variant the same start, and leaves the user's alone.
        scratch, key = tempfile.mkdtemp(prefix="paceline-bench-"), secrets.token_hex(16)
        env = os.environ | private_settings(key)
        env |= {"PACELINE_DISK_CACHE_DIR": scratch, "PACELINE_LOG_LEVEL": "warning"}
        ours = (*PACELINE, "serve", "--alone", "--keep-nothing")
        program = (sys.executable, "-m", "mlx_lm", "server") if variant.mlx_lm else ours
        flags = ("--model", str(variant.model), *variant.flags, "--host", "127.0.0.1", "--port", str(port))

        def relay(line: str) -> None:
            if "WARNING" in line or "ERROR" in line:  # a drafter that was not loaded, or a crash
                self._note(f"{variant.name}: {line}")

        child = await Child.start((*program, *flags), env, scratch, relay)
        return Server(Endpoint(f"http://127.0.0.1:{port}", key), child)


async def _healthy(server: Server, variant: Variant) -> None:
    """No time limit: a download may take hours, and the server has watchdogs of its own for loading."""
    assert server.child
    while server.child.process.returncode is None:
        status = await asyncio.to_thread(health, server.endpoint.url)
        if status == "ok":
            return
        if status == "unavailable":
            break
        await asyncio.sleep(0.1)
    await server.child.stop()
    raise EvalError(f"`{variant.describe()}` did not start:\n{server.child.last_words()}")


def _listener(endpoint: Endpoint) -> int | None:
    """Asks each process in turn, since macOS shows the whole table of sockets to root alone."""
    for process in psutil.process_iter() if endpoint.local else ():
        with contextlib.suppress(psutil.Error):
            for link in process.net_connections("tcp"):
                if link.status == psutil.CONN_LISTEN and link.laddr.port == endpoint.port:
                    return process.pid
    return None
