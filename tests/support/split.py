"""A split model inside one process: the real ranks and orders, with queues for the network."""

import shutil
from collections import deque
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import mlx.core as mx
from msgspec.structs import replace

from paceline.config.partial_copy import tensor_spans
from paceline.engines.messages import EngineSpec, Follow, NodeSpec, Relayed, SplitSpec
from paceline.engines.split import follower, leader, orders
from paceline.engines.split.ownership import Ownership
from paceline.engines.split.ring import Ring
from paceline.engines.split.team import Member, Team
from tests.engines.harness import Rig


def with_holes(model, layers):
    """A copy in which all that a machine with those layers would not download is NaN."""
    copy = Path(shutil.copytree(model, model.with_name(f"{model.name}-{layers.start}"), dirs_exist_ok=True))
    kept = Ownership(copy).names(layers)
    for name, (file, start, end) in tensor_spans(copy).items():
        if name not in kept:
            with file.open("r+b") as stream:
                stream.seek(start)
                stream.write(b"\xff" * (end - start))
    return copy


class Network:
    def __init__(self, spec, holes):
        self.spec, self.holes, self.followers, self.inboxes = spec, holes, [], []
        self.rows = {}  # by the rank that they go to

    def pump(self):
        for one, inbox in zip(self.followers, self.inboxes, strict=True):
            while inbox:
                one.obey(inbox.popleft())


class LocalRing(Ring):
    def __init__(self, network):
        self._network, self.port, self._arriving = network, 0, []

    def open(self, rank, addresses, devices, limit_s):
        self._rank, self._next = rank, (rank + 1) % len(addresses)
        if not rank:
            self._network.pump()

    def put(self, flat):
        self._network.rows.setdefault(self._next, deque()).append(flat)

    def take(self, size, dtype):
        if not self._rank and not self._network.rows.get(0):
            self._network.pump()
        flat = self._network.rows[self._rank].popleft()
        assert (flat.size, flat.dtype) == (size, dtype)
        return mx.array(flat)


class LocalTeam(Team):
    def __init__(self, network, *arguments):
        super().__init__(*arguments)
        self.network = network

    def add(self, report, owner, join):
        self.network.inboxes.append(inbox := deque())
        link = SimpleNamespace(
            address=report.address, host="", own_host="", send=lambda one: inbox.append(one.body)
        )
        self.members.append(member := Member(link, report))
        spec = self.network.spec
        spec = replace(spec, disk_cache_dir=spec.disk_cache_dir and f"{spec.disk_cache_dir}-{report.address}")
        if self.network.holes:
            spec = replace(spec, path=str(with_holes(Path(spec.path), range(*join.layers))))
        command = Follow(spec, orders.encode(join), "", "")

        def hear(event):
            if isinstance(event, Relayed):
                self._hear(member, event)

        self.network.followers.append(follower.Follower(command, hear))

    def replies(self, *arguments):
        self.network.pump()
        return super().replies(*arguments)


def split_spec(*free):
    """Each machine's free memory, this one's last. Only the proportions matter."""
    return SplitSpec(
        nodes=tuple(
            NodeSpec(address=f"node{at}", number=at, free_bytes=size << 40)
            for at, size in enumerate(free[:-1], 1)
        ),
        free_bytes=free[-1] << 40,
        owner="",
        names=(),
        hub_id=None,
        weight_bytes=1 << 36,
        fixed_bytes=1 << 36,
        node_bytes=0,
        least_request_bytes=1,
        least_prefix_cache_bytes=1,
        drafters_share=0,
        silence_s=10,
    )


@contextmanager
def in_one_process(model, holes=False, **settings):
    keys = ("threads", "quantize", "kv_bits", "disk_cache_dir")
    own = {key: settings[key] for key in keys if key in settings} | {
        "disabled": frozenset(settings.get("off", ()))
    }
    network = Network(EngineSpec(model_id=model.name, path=str(model), max_context=0, **own), holes)
    with (
        patch.object(leader, "Team", lambda *arguments: LocalTeam(network, *arguments)),
        patch.object(leader, "Ring", lambda _: LocalRing(network)),
        patch.object(follower, "Ring", lambda _: LocalRing(network)),
    ):
        yield network


def split_rig(model, *drafters, free=(1, 1), holes=False, **settings):
    with in_one_process(model, holes, **settings) as network:
        rig = Rig(model, *drafters, split=split_spec(*free), **settings)
    rig.network = network
    return rig
