"""A rank other than 0: it loads its layers, and then does as it is told."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, cast

import mlx.core as mx
import numpy as np

from paceline.config.errors import CheckpointError
from paceline.engines.cache import DiskCache
from paceline.engines.cache.entry import Entry
from paceline.engines.loop.loading import limit_memory, open_backend
from paceline.engines.messages import Event, Follow, Notice, Progress, Relayed
from paceline.engines.models.base import Feed, LoadError, Trip
from paceline.engines.models.identity import checkpoint_identity
from paceline.engines.models.loading import load_target
from paceline.engines.models.state import ModelState, Piece
from paceline.engines.split import orders
from paceline.engines.split.link import versions
from paceline.engines.split.orders import Found, Join, Loaded, Passed, Reply
from paceline.engines.split.ownership import Ownership
from paceline.engines.split.part import Part
from paceline.engines.split.ring import Cargo, Ring, manifest, pack
from paceline.engines.warmup.tuning import tune


def _array(values: Any) -> mx.array | None:
    return None if values is None else mx.array(values, mx.int32)


def _checked(path: Path, join: Join, progress: Callable[[str], None]) -> Ownership:
    ownership, layers = Ownership(path), range(*join.layers)
    if ownership.layout() != join.layout:
        raise LoadError(
            f"{path} has another config, or tensors of other shapes or types, than the server's copy. "
            "Put the same model on both machines"
        )
    try:
        ownership.fetch(layers, progress)
    except CheckpointError as error:
        raise LoadError(str(error)) from error
    if join.samples not in (None, ownership.samples(layers)):
        raise LoadError(
            f"{path} has other weights than the server's copy. Put the same model on both machines"
        )
    return ownership


class Follower:
    def __init__(self, command: Follow, send: Callable[[Event], None]) -> None:
        """Raises LoadError."""
        self._spec = spec = command.spec
        self._send, self._server = send, command.server
        self._join = join = cast(Join, orders.to_node.decode(command.join))
        fallbacks: list[str] = []

        def progress(stage: str) -> None:
            send(Progress(stage))

        backend, ownership = open_backend(spec, fallbacks.append), _checked(Path(spec.path), join, progress)
        self._target = target = load_target(
            Path(spec.path),
            backend,
            bits=spec.quantize,
            kv_bits=spec.kv_bits,
            images=False,
            part=partial(ownership.part, range(*join.layers), join.last_cut, backend),
            progress=progress,
            warn=fallbacks.append,
        )
        tuning = tune(spec, target, progress, fallbacks.append, self._notify)
        limit_memory(spec, backend, target.weight_bytes, fallbacks.append)
        self._part, self._ring = cast(Part, target.part), Ring(command.host)
        self._states: dict[int, ModelState] = {}
        self._held: dict[int, list[mx.array]] = {}
        self.disk: DiskCache | None = None
        self._reply(
            Loaded(
                port=self._ring.port,
                version=versions(),
                backend=backend.name,
                dtype=str(self._part.dtype).removeprefix("mlx.core."),
                forms=self._part.describe(range(*join.layers)),
                state_size=target.state_size,
                packed=target.packed,
                counts_positions=target.counts_positions,
                has_disk=spec.disk_cache_dir is not None,
                conceded=tuning.check.conceded if tuning and tuning.check else (),
                fallbacks=[*fallbacks, *backend.fallbacks],
                weight_bytes=target.weight_bytes,
            )
        )

    def _notify(self, text: str) -> None:
        self._send(Notice(text))

    def _reply(self, reply: Reply) -> None:
        self._send(Relayed(orders.encode(reply)))

    def _state(self, number: int) -> ModelState:
        if number not in self._states:
            self._states[number] = self._target.new_state()
        return self._states[number]

    def _pieces(self, pieces: list[orders.Piece]) -> list[Piece]:
        return [[array[start:end] for array in self._held[handle]] for handle, start, end in pieces]

    def obey(self, body: bytes) -> None:
        """Raises RingError."""
        for order in orders.orders.decode(body):
            match order:
                case orders.Run():
                    self._run(order)
                case orders.Open():
                    self._target.least_window, self._target.rope_axes = order.window, _array(order.rope_axes)
                    addresses = [(self._server, order.addresses[0][1]), *order.addresses[1:]]
                    self._ring.open(order.rank, addresses, order.devices, self._join.silence_s)
                case orders.Forget(number):
                    self._states.pop(number, None)
                    self._held.pop(number, None)
                case orders.Cut() | orders.Copy() | orders.Extend() | orders.Restore():
                    self._change(self._state(order.state), order)
                case _:
                    self._use_disk(order)

    def _run(self, run: orders.Run) -> None:
        cargo: Cargo = self._ring.receive(manifest(run, self._part, leaving=False))
        feeds = [
            Feed(
                self._state(one.state),
                mx.array(one.tokens, mx.int32),
                one.position,
                one.wanted,
                one.tentative,
                _array(one.grid),
                cargo.get(("embeddings", number)),
                {at: cargo["addition", number, at] for at in one.additions if at in self._part.layers},
                one.mutual,
                _array(one.positions),
            )
            for number, one in enumerate(run.feeds)
        ]
        taps = frozenset(tap for tap in run.taps if tap in self._part.layers)
        trip = Trip({index: cargo["value", index] for index in self._part.arriving})
        output = self._target.compute(feeds, taps, trip)
        cargo |= {("value", index): rows for index, rows in trip.made.items()}
        cargo |= {("tap", tap): output.taps[tap] for tap in taps}
        self._ring.wait()
        packed = pack(manifest(run, self._part, leaving=True), cargo)
        self._reply(Passed())  # first, or a stalled neighbour would make this rank seem late
        self._ring.send(packed)
        mx.eval([feed.state.arrays() for feed in feeds if not feed.wanted])

    def _change(self, state: ModelState, order: orders.Order) -> None:
        match order:
            case orders.Cut(_, how, at):
                {"trim": state.trim, "rewind": state.rewind, "drop_before": state.drop_before}[how](at)
            case orders.Copy(_, kind, handle, start, end):
                read = state.read if kind == "full" else state.read_window
                self._held[handle] = state.snapshot() if kind == "snapshot" else read(start, end)
                mx.eval(self._held[handle])
            case orders.Extend(_, sliding, pieces):
                state.extend(self._pieces(pieces), sliding=sliding)
                mx.eval(state.entries(sliding=sliding))
            case orders.Restore(_, True, start, pieces):
                state.restore_window(start, self._pieces(pieces))
            case orders.Restore(_, False, length, pieces, snapshot):
                state.restore(length, self._pieces(pieces), [] if snapshot is None else self._held[snapshot])

    def _use_disk(self, order: orders.Order) -> None:
        spec = self._spec
        if isinstance(order, orders.UseDisk) and spec.disk_cache_dir:
            about = (order.identity, self._join.layers, self._target.backend.name, self._target.packed)
            identity = checkpoint_identity(Path(spec.path), *about)
            self.disk = DiskCache(Path(spec.disk_cache_dir), identity, spec.disk_cache_bytes, self._notify)
        assert self.disk is not None
        match order:
            case orders.Write(name, handle, keys):
                self.disk.write(name, Entry(np.array(keys, np.int64), self._held[handle]))
                self.disk.catch_up(())
            case orders.Read(name, handle, keys):
                if (entry := self.disk.read(name)) and entry.keys.tolist() == keys:
                    self._held[handle] = entry.arrays
                self._reply(Found(handle in self._held))
            case orders.Touch(names):
                self.disk.touch(names)
