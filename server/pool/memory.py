"""The memory budget, and each model's share of it."""

import logging
import subprocess
import sys
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path, PurePosixPath

import psutil

from paceline.config.footprint import Footprint
from paceline.config.machine import is_apple_silicon
from paceline.config.settings import ModelOptions
from paceline.config.values import format_bytes

log = logging.getLogger(__name__)

_MACHINE_SHARE = 0.75  # the rest is for the system and the front end
_LEAST_METAL_SHARE = 2 / 3  # what macOS 14 and 15 allow a GPU on a Mac of up to 32 GB
_ASK_METAL = "import mlx.core as mx; print(mx.device_info()['max_recommended_working_set_size'])"
_SHARED_ROOM = 0.25  # of what its weights leave, for the caches of a model that has neighbours
_REQUEST_SHARE = 0.75  # of a model's caches; the prefix cache has the rest
_USEFUL_CONTEXT = 32_768  # a default context is cut below this only when the whole budget is too small
KEPT_CONTEXT = 8192  # to make room for a drafter or for learning, a default context is cut no further
_LEAST_CONTEXT = 2048
_SNAPSHOTS = 8  # of recurrent state inside each cached request
_LEAST_WANTED = 32 * 2**20


def machine_bytes(root: Path = Path("/")) -> int:
    """Physical memory, or the tightest limit of this process's control groups (v1 or v2)."""
    limits = [psutil.virtual_memory().total]
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, file = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        # In a container the group's own folder is mounted at the top, which is its last parent.
        for folder in (PurePosixPath(group), *PurePosixPath(group).parents):
            text = _read(root / "sys/fs/cgroup" / mount / folder.relative_to("/") / file).strip()
            limits += [int(text)] if text.isdecimal() else []
    return min(limits)


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""


@cache
def metal_bytes() -> int:
    """What Metal allows, which follows `sysctl iogpu.wired_limit_mb`. MLX stays out of this process."""
    try:
        command = [sys.executable, "-P", "-c", _ASK_METAL]
        return int(subprocess.run(command, capture_output=True, check=True, timeout=60).stdout)
    except (OSError, ValueError, subprocess.SubprocessError):
        log.warning("Metal does not say how much memory it allows, so two thirds of this Mac's is assumed")
        return int(machine_bytes() * _LEAST_METAL_SHARE)


def excess(budget: int) -> str | None:
    """A warning, for a budget that was set too high."""
    if budget > machine_bytes():
        return f"memory_bytes is more than the {format_bytes(machine_bytes())} available here"
    if is_apple_silicon() and budget > metal_bytes():
        return f"memory_bytes is more than the {format_bytes(metal_bytes())} that Metal allows; {more_room()}"
    return None


def more_room() -> str:
    if is_apple_silicon():
        return "let Metal use more with `sudo sysctl iogpu.wired_limit_mb=MEGABYTES`"
    return "raise memory_bytes"


def default_budget() -> int:
    return metal_bytes() if is_apple_silicon() else int(machine_bytes() * _MACHINE_SHARE)


@dataclass(frozen=True)
class Spread:
    """Bytes of a model that is split over machines."""

    here: int  # that are free for it
    elsewhere: int  # that its nodes can hold of it
    least_here: int  # for what only this machine can hold
    layer: int  # of the largest one's weights


@dataclass(frozen=True)
class Plan:
    """What one worker may use. Its caches can shrink to `least_*`, to spare a neighbour its eviction."""

    footprint: Footprint
    context: int
    requests: int
    prefix_cache: int
    least_requests: int
    least_prefix_cache: int
    spread: Spread | None = None  # `total` and `least` are then this machine's, and the rest that of all

    @property
    def total(self) -> int:
        whole = self.footprint.fixed + self.requests + self.prefix_cache
        return min(whole, self.spread.here) if self.spread else whole

    @property
    def whole_least(self) -> int:
        return self.footprint.fixed + self.least_requests + self.least_prefix_cache

    @property
    def least(self) -> int:
        spread = self.spread
        return max(self.whole_least - spread.elsewhere, spread.least_here) if spread else self.whole_least

    def fits_like(self, plain: "Plan", budget: int) -> bool:
        """With something that nobody asked for, which must not make a model need other machines."""
        alone = plain.whole_least <= budget
        return (self.whole_least if alone else self.least) <= budget

    def unsplit(self) -> "Plan":
        return replace(self, spread=None).within(self.total)

    def within(self, size: int) -> "Plan":
        """This plan, with its caches cut towards their least until it takes at most `size`."""
        if self.spread:  # the worker cuts them, once it knows each machine's layers
            return replace(self, spread=replace(self.spread, here=max(size, self.least)))
        if self.total <= size or self.total == self.least:
            return self
        spare, slack = max(0, size - self.least), self.total - self.least
        return replace(
            self,
            requests=self.least_requests + (self.requests - self.least_requests) * spare // slack,
            prefix_cache=self.least_prefix_cache
            + (self.prefix_cache - self.least_prefix_cache) * spare // slack,
        )

    def describe_least(self) -> str:
        parts = {
            "weights": self.footprint.weights,
            "drafters": self.footprint.drafters,
            f"requests with a context of {self.context} tokens": self.least_requests,
            "prefix cache": self.least_prefix_cache,
            "the process": self.footprint.process,
            "learning": self.footprint.learning,
        }
        listed = ", ".join(f"{name} {format_bytes(size)}" for name, size in parts.items() if size)
        whole = f"{format_bytes(self.whole_least)} ({listed})"
        return f"{whole}, at least {format_bytes(self.least)} of it on this machine" if self.spread else whole


def plan(
    size: Footprint, options: ModelOptions, own_context: int, budget: int, *, alone: bool, cached: bool
) -> Plan:
    """Sizes what the settings leave open. The result's `least` exceeds `budget` if the model cannot fit."""
    set_requests = options.request_bytes
    set_prefix = options.prefix_cache_bytes if cached else 0
    room = max(0, budget - size.fixed - (set_prefix or 0))
    request_share = _REQUEST_SHARE if set_prefix is None else 1.0
    share = int(room * (1.0 if alone else _SHARED_ROOM))

    if options.max_context is not None:
        context = options.max_context
    elif set_requests is not None:
        context = size.state.tokens_in(set_requests)
    else:
        useful = min(_USEFUL_CONTEXT, size.state.tokens_in(int(room * request_share)))
        context = max(size.state.tokens_in(int(share * request_share)), useful, _LEAST_CONTEXT)
    context = max(1, min(context, own_context))

    one = size.state.request(context)
    wanted = max(options.max_parallel * one, _LEAST_WANTED)
    requests = max(one, min(wanted, int(share * request_share)) if set_requests is None else set_requests)
    least_requests = one if set_requests is None else requests
    if set_prefix is not None:
        return Plan(size, context, requests, set_prefix, least_requests, set_prefix)
    wanted = max(8 * (size.state.cached(context) + _SNAPSHOTS * size.state.fixed), _LEAST_WANTED)
    prefix = min(wanted, max(share - requests, requests // 3), max(0, room - requests))
    return Plan(size, context, requests, prefix, least_requests, min(prefix, one))
