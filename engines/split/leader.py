"""Rank 0 at load: it ownership out the layers, checks that all ranks agree, and opens the ring."""

import json
import os
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, cast

import mlx.core as mx
import msgspec
from msgspec.structs import replace

from paceline.config.errors import CheckpointError
from paceline.engines.backends.protocol import Backend
from paceline.engines.messages import OPENING_RING, EngineSpec, Event, MachineReport
from paceline.engines.models.anatomy import PROBE_TOKENS
from paceline.engines.models.base import Feed, LoadError, Say
from paceline.engines.models.loading import nothing_to_pack
from paceline.engines.models.source import LIBRARY_ERRORS
from paceline.engines.models.target import Target
from paceline.engines.split.link import differing, versions
from paceline.engines.split.orders import Join, Loaded, Open
from paceline.engines.split.ownership import Ownership
from paceline.engines.split.part import Part
from paceline.engines.split.pipeline import Pipeline
from paceline.engines.split.ring import Ring, RingError
from paceline.engines.split.sharing import share_out
from paceline.engines.split.team import Team
from paceline.engines.warmup.check import Check
from paceline.engines.warmup.tuning import Tuning


def _rdma_devices(ranks: list[int]) -> list[list[str | None]] | None:
    """The rows and columns of the user's table for the machines that take part."""
    if not (file := os.environ.get("MLX_IBV_DEVICES")):
        return None
    try:
        table = msgspec.convert(json.loads(Path(file).read_bytes()), list[list[str | None]])
        return [[table[one][other] for other in ranks] for one in ranks]
    except (OSError, ValueError, IndexError, msgspec.ValidationError) as error:
        raise LoadError(
            f"MLX_IBV_DEVICES must name a JSON table with a row and a column for this machine and then each"
            f" node; {file}: {error}"
        ) from None


class Leader:
    def __init__(
        self, spec: EngineSpec, backend: Backend, progress: Say, warn: Say, send: Callable[[Event], None]
    ) -> None:
        """The nodes then load their layers, while the caller loads `part`. `spec` has the caches that fit."""
        assert spec.split is not None
        self._split = split = spec.split
        self._progress, self._warn = progress, warn
        progress("finding where to cut")
        self._ownership = ownership = Ownership(Path(spec.path))
        self.spec, (*machines, here) = share_out(spec, ownership)
        own, used = range(*here.layers), [one for one in machines if range(*one.layers)]
        numbers = {node.address: node.number for node in split.nodes}
        self._devices = _rdma_devices([0, *(numbers[one.address] for one in used)])
        self.team = Team(here, split.silence_s, send)
        for one in machines:
            if one in used:
                self.team.add(one, split.owner, self._join(one, own.start))
            else:
                warn(f"the node {one.address} is not used: no run of layers is left that its memory holds")
        self.part = partial(ownership.part, own, own.start, backend) if self.team.members else None
        if (
            spec.kv_bits is not None
            and self.part
            and not any(one.token_bytes for one in ownership.flow.layers)
        ):
            warn(nothing_to_pack(spec.kv_bits))
        try:
            ownership.fetch(own, progress)
        except CheckpointError as error:
            raise LoadError(str(error)) from error

    def _join(self, machine: MachineReport, last_cut: int) -> Join:
        spec, split, ownership = self.spec, self._split, self._ownership
        return Join(
            names=split.names,
            hub_id=split.hub_id,
            layout=ownership.layout(),
            samples=ownership.samples(range(*machine.layers)) if ownership.is_whole else None,
            layers=machine.layers,
            last_cut=last_cut,
            memory_bytes=machine.reserved_bytes,
            silence_s=split.silence_s,
            quantize=spec.quantize,
            kv_bits=spec.kv_bits,
            disabled=spec.disabled,
            deterministic=spec.deterministic,
            wired_memory=spec.wired_memory,
        )

    def _agree(self, target: Target, others: list[Loaded]) -> None:
        part = cast(Part, target.part)
        dtype = str(part.dtype).removeprefix("mlx.core.")
        for member, other in zip(self.team.members, others, strict=True):
            if other.version != versions():
                raise LoadError(f"the node {member.address} {differing(other.version)}")
            if other.dtype != dtype:
                raise LoadError(
                    f"the node {member.address} computes in {other.dtype} (on {other.backend}), and this"
                    f" machine in {dtype} (on {target.backend.name}). All must have the same kind of device"
                )
            if other.forms != part.describe(range(*member.report.layers)):
                raise LoadError(
                    f"the node {member.address} would send rows of other shapes or types than expected. "
                    "Check that both machines have the same model and the same kind of device"
                )
            member.report = replace(member.report, backend=other.backend, weight_bytes=other.weight_bytes)
        self.team.own = replace(self.team.own, backend=target.backend.name, weight_bytes=target.weight_bytes)

    def _open(self, target: Target, others: list[Loaded], window: int) -> Ring:
        links = [member.link for member in self.team.members]
        for link, after in pairwise(links):
            if after.host.startswith("127.") and not link.host.startswith("127."):
                raise LoadError(
                    f"{link.address} sends to {after.address}, so name that by an address that it can reach"
                )
        ring = Ring(links[-1].own_host)  # the last node is the one that connects to it
        addresses = [
            (links[-1].own_host, ring.port),
            *((a.host, b.port) for a, b in zip(links, others, strict=True)),
        ]
        axes: Any = None if target.rope_axes is None else target.rope_axes.tolist()
        first = Open(rank=0, addresses=addresses, devices=self._devices, window=window, rope_axes=axes)
        self._progress(OPENING_RING)
        self.team.tell_each([replace(first, rank=rank) for rank in range(1, len(addresses))])
        try:
            ring.open(0, addresses, self._devices, self._split.silence_s)
        except RingError as error:
            self.team.broken(str(error))
            raise
        return ring

    def link(self, target: Target, tuning: Tuning | None, known: list[str]) -> Tuning | None:
        """Makes the target the whole model. What any machine's self-check has conceded holds for all.

        `known` is this machine's fallbacks, most of which the others share.
        """
        if not self.team.members:
            return tuning
        try:
            target.enter([Feed(target.new_state(), mx.array(PROBE_TOKENS), len(PROBE_TOKENS), 0)])
        except LIBRARY_ERRORS as error:
            raise LoadError(
                "it cannot be split over machines: its forward reads its layers' caches. Serve it on "
                f"one machine. For a bug report: {error}"
            ) from error
        others = cast("list[Loaded]", self.team.replies(self._progress))
        self._agree(target, others)
        for member, other in zip(self.team.members, others, strict=True):
            for sentence in other.fallbacks:
                if sentence not in known and sentence not in target.backend.fallbacks:
                    self._warn(f"on {member.address}, {sentence}")
        whole = sum((other.state_size for other in others), target.state_size)
        target.pipeline = Pipeline(target, self.team, self._open(target, others, whole.window), others)
        target.state_size, target.least_window = whole, whole.window
        self.team.report()
        conceded: Any = tuple(one for other in others for one in other.conceded)
        if not conceded:
            return tuning
        check = tuning.check if tuning and tuning.check else Check(0, 0, {}, ())
        return replace(tuning or Tuning(), check=replace(check, conceded=check.conceded + conceded))
