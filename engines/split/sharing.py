"""Which layers go to which machine, and how much memory that takes on each."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, cast

from msgspec.structs import replace

from paceline.config.footprint import WINDOW_STEP
from paceline.config.values import format_bytes
from paceline.engines.messages import HERE, EngineSpec, MachineReport, SplitSpec
from paceline.engines.models.base import LoadError
from paceline.engines.split.flow import Flow
from paceline.engines.split.ownership import Ownership


class Room(NamedTuple):
    free: int  # bytes
    taken: int  # of those, whichever layers it gets


def choose_layers(
    rooms: Sequence[Room], cuts: Sequence[int], least: Sequence[float], wanted: Sequence[float]
) -> list[range] | None:
    """For each machine in order, in proportion to its free memory. None if they cannot hold the layers.

    `least` and `wanted` are each layer's bytes, with the smallest caches and with those planned. Any machine
    but the last may be left with none.
    """
    needs, wants = (list(accumulate(one, initial=0.0)) for one in (least, wanted))
    ends = [0, *cuts, len(least)]
    # The sum of load² / free is least where the loads are in proportion.
    best: dict[int, tuple[int, float, list[range]]] = {0: (0, 0.0, [])}
    for number, room in enumerate(rooms, 1):
        last, options = number == len(rooms), dict[int, list[tuple[int, float, list[range]]]]()
        for start, (idle, cost, before) in best.items():
            for end in (one for one in (ends[-1:] if last else ends[:-1]) if one >= start):
                load, layers = room.taken + wants[end] - wants[start], [*before, range(start, end)]
                if start == end:
                    options.setdefault(end, []).append((idle + 1, cost, layers))
                elif room.taken + needs[end] - needs[start] <= room.free:
                    options.setdefault(end, []).append((idle, cost + load**2 / room.free, layers))
        best = {end: min(found, key=lambda one: one[:2]) for end, found in options.items()}
    return best[len(least)][2] if best else None


def _state_shares(flow: Flow, context: int, split: SplitSpec) -> list[float]:
    """Of the caches' memory, by layer. The rest is the drafters'."""
    sizes = [
        one.fixed_bytes
        + one.token_bytes * min(context, one.window + 2 * WINDOW_STEP if one.window else context)
        for one in flow.layers
    ]
    return [(1 - split.drafters_share) * size / max(sum(sizes), 1) for size in sizes]


def share_out(spec: EngineSpec, ownership: Ownership) -> tuple[EngineSpec, list[MachineReport]]:
    """With the caches cut until they fit; and each machine, with this one last. Raises LoadError."""
    split = cast(SplitSpec, spec.split)
    names = [*(node.address for node in split.nodes), HERE]
    weights = [split.weight_bytes * one for one in ownership.fractions()]
    states = _state_shares(ownership.flow, spec.max_context, split)
    least = split.least_request_bytes + split.least_prefix_cache_bytes
    wanted = spec.request_bytes + spec.prefix_cache_bytes
    ends = round(split.fixed_bytes - sum(weights) + split.drafters_share * least)
    before_last = range(len(weights) - 1)  # a node may need something outside its layers, such as a table
    base = round(split.node_bytes + split.weight_bytes * ownership.fraction(before_last) - sum(weights[:-1]))
    rooms = [
        *(Room(node.free_bytes, max(base, split.node_bytes)) for node in split.nodes),
        Room(split.free_bytes, ends),
    ]
    sizes = ([a + total * b for a, b in zip(weights, states, strict=True)] for total in (least, wanted))
    if (layers := choose_layers(rooms, ownership.flow.cuts, *sizes)) is None:
        free = ", ".join(f"{n} {format_bytes(room.free)}" for n, room in zip(names, rooms, strict=True))
        raise LoadError(
            f"its layers cannot be shared out so that each machine holds its part (free memory: {free})."
            " Lower max_context, or add a node"
        )
    fixed = [
        room.taken + sum(weights[one.start : one.stop]) for room, one in zip(rooms[:-1], layers, strict=False)
    ]
    fixed.append(split.fixed_bytes - sum(weights[: layers[-1].start]))
    held = [sum(states[one.start : one.stop]) for one in layers]
    held[-1] += split.drafters_share
    fitting = ((room.free - a) / b for room, a, b in zip(rooms, fixed, held, strict=True) if b)
    caches = max(least, min([wanted, *fitting]))
    slack = (caches - least) / max(wanted - least, 1)
    requests = round(split.least_request_bytes + slack * (spec.request_bytes - split.least_request_bytes))
    loads = [min(round(a + b * caches), room.free) for room, a, b in zip(rooms, fixed, held, strict=True)]
    prefix = max(round(caches - requests), 0)
    return replace(spec, request_bytes=requests, prefix_cache_bytes=prefix), [
        MachineReport(address=name, layers=(own.start, own.stop), reserved_bytes=load)
        for name, own, load in zip(names, layers, loads, strict=True)
    ]
