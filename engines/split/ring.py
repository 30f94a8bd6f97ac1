"""Rows from one rank to the next, over `mx.distributed`. This is all that touches it."""

import json
import os
import signal
import socket
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import mlx.core as mx

from paceline.engines.models.base import LoadError, join
from paceline.engines.split.orders import Run
from paceline.engines.split.part import Part

Key = tuple[str | int, ...]
Cargo = dict[Key, mx.array]


class Item(NamedTuple):
    key: Key
    rows: int
    width: int
    dtype: mx.Dtype


class RingError(Exception):
    """A neighbour is gone."""


def manifest(run: Run, part: Part, *, leaving: bool) -> list[Item]:
    """What a pass takes to this machine, or from it. Both ends work it out, so the rows need no header."""
    cut = part.layers.start if not leaving else 0 if part.leads else part.layers.stop
    total, dtype = sum(len(feed.tokens) for feed in run.feeds), part.dtype
    forms = {index: part.forms[index] for index in (part.leaving if leaving else part.arriving)}
    items = [Item(("value", index), total, form.size, form.dtype) for index, form in forms.items()]
    items += [Item(("tap", tap), total, part.width, dtype) for tap in run.taps if 0 <= tap < cut]
    for number, feed in enumerate(run.feeds if cut < part.last_cut else ()):
        size, added = len(feed.tokens), (one for one in feed.additions if cut <= one < part.last_cut)
        items += [Item(("embeddings", number), size, feed.embedded, dtype)] * bool(feed.embedded)
        items += [Item(("addition", number, layer), size, part.width, dtype) for layer in added]
    return items


def _by_dtype(items: Sequence[Item]) -> list[list[Item]]:
    return [
        [one for one in items if one.dtype == dtype]
        for dtype in {str(x.dtype): x.dtype for x in items}.values()
    ]


def pack(items: Sequence[Item], cargo: Mapping[Key, mx.array]) -> list[mx.array]:
    """One message for each type. This is where a rank's layers are run."""
    flats = [join([cargo[x.key].astype(x.dtype).reshape(-1) for x in some]) for some in _by_dtype(items)]
    mx.eval(flats)
    return flats


@contextmanager
def _heeding() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not str(error).startswith(("[ring]", "[jaccl]")):
            raise
        raise RingError(str(error)) from error


class Ring:
    def __init__(self, host: str) -> None:
        """Reserves a port on that address of this machine's. Nothing listens there until `open`."""
        self._host, self._reserved = host, socket.socket(socket.AF_INET)
        self._reserved.bind((host, 0))
        self.port: int = self._reserved.getsockname()[1]
        self._next = self._previous = 0
        self._arriving: list[mx.array] = []

    def open(
        self,
        rank: int,
        addresses: Sequence[tuple[str, int]],
        devices: list[list[str | None]] | None,
        limit_s: float,
    ) -> None:
        """MLX listens until the rank before has connected. It holds the GIL, so only a signal can end it."""
        backend = "ring" if devices is None else "jaccl"
        if not mx.distributed.is_available(backend):
            raise LoadError(
                f"this build of MLX has no {backend} backend to connect machines with"
                + ", and MLX_IBV_DEVICES asks for it" * bool(devices)
            )
        places = [f"{self._host if at == rank else host}:{port}" for at, (host, port) in enumerate(addresses)]
        if devices is not None and not rank:  # each node dials it over a cable of its own
            places[0] = f"0.0.0.0:{self.port}"
        self._next, self._previous = (rank + 1) % len(places), (rank - 1) % len(places)
        with tempfile.NamedTemporaryFile("w", suffix=".json") as file, _heeding():
            json.dump([[place] for place in places] if devices is None else devices, file)
            file.flush()
            os.environ["MLX_RANK"], os.environ["MLX_JACCL_COORDINATOR"] = str(rank), places[0]
            os.environ["MLX_HOSTFILE" if devices is None else "MLX_IBV_DEVICES"] = file.name
            self._reserved.close()
            signal.setitimer(signal.ITIMER_REAL, limit_s)
            try:
                self._group = mx.distributed.init(strict=True, backend=backend)
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)

    def put(self, flat: mx.array) -> None:
        mx.eval(mx.distributed.send(flat, self._next, group=self._group, stream=mx.cpu))

    def take(self, size: int, dtype: mx.Dtype) -> mx.array:
        return mx.distributed.recv((size,), dtype, self._previous, group=self._group, stream=mx.cpu)

    def send(self, flats: Sequence[mx.array]) -> None:
        with _heeding():
            for flat in flats:
                self.put(flat)

    def receive(self, items: Sequence[Item]) -> Cargo:
        """Lazy, so that the pass is built while the machines before work. `wait` comes before it is run."""
        cargo: Cargo = {}
        for some in _by_dtype(items):
            flat, start = self.take(sum(one.rows * one.width for one in some), some[0].dtype), 0
            self._arriving.append(flat)
            for one in some:
                cargo[one.key] = flat[start : (start := start + one.rows * one.width)].reshape(one.rows, -1)
        if len(self._arriving) > 1:  # a layer that evaluates something could take them out of order
            self.wait()
        return cargo

    def wait(self) -> None:
        """Metal ends a process whose GPU waits five seconds for the network, so the GPU never does."""
        arriving, self._arriving = self._arriving, []
        with _heeding():
            for flat in arriving:
                mx.eval(flat)
