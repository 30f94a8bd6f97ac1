"""Whether a model is split over machines, and over which. The worker then decides where to cut."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from paceline.config.checkpoint import Checkpoint
from paceline.config.footprint import state_size
from paceline.config.gguf.file_names import stem
from paceline.config.layers import layer_fractions
from paceline.config.settings import ModelOptions, Recovery
from paceline.engines.messages import NodeSpec, SplitSpec
from paceline.server.pool.hub_parts import pinned_id
from paceline.server.pool.memory import Plan, Spread
from paceline.server.pool.nodes import Nodes, Sighting

if TYPE_CHECKING:
    from paceline.server.pool.entry import Entry

_USED_ROOM = 0.85  # of what the weights leave, for a default context: layers do not divide evenly


def why_not_split(model: Checkpoint, options: ModelOptions, nodes: Nodes) -> list[str]:
    if options.split != "always" or (nodes.addresses and not model.embeds):
        return []
    why = (
        "only a model that writes text is split"
        if nodes.addresses
        else "no node is named; add one with --node"
    )
    return [f"split=always has no effect: {why}"]


def spread(
    planned: Callable[[int, bool], Plan],
    whole: Plan,
    model: Checkpoint,
    options: ModelOptions,
    budget: int,
    nodes: Nodes,
) -> Plan:
    """`whole` is the plan for this machine alone. `planned` gives one for a budget, as if alone or not."""
    fits, size = whole.least <= budget, whole.footprint
    if not nodes.addresses or model.embeds or options.split == "never" or (fits and options.split == "auto"):
        return whole
    fractions = layer_fractions(model)
    layer, ends = (round(size.weights * one) for one in (max(fractions, default=0), 1 - sum(fractions)))
    # A cut may leave half a layer's room unused on each side.
    elsewhere = sum(max(0, one - size.process - layer) for one in nodes.capacities(needed=not fits))
    if not fits:
        whole = planned(size.fixed + int(_USED_ROOM * (budget + elsewhere - size.fixed)), False)
    least = size.fixed - size.weights + ends + layer
    return replace(whole, spread=Spread(budget, elsewhere, min(least, whole.least), layer))


def is_enough(memory: Plan, seen: list[Sighting]) -> bool:
    assert memory.spread is not None
    room = sum(max(0, one.free_bytes - memory.footprint.process - memory.spread.layer) for one in seen)
    return memory.whole_least <= memory.spread.here + room


def split_spec(
    entry: "Entry", memory: Plan, seen: list[Sighting], owner: str, recovery: Recovery
) -> SplitSpec | None:
    """For the nodes that have just answered. None if none has."""
    assert memory.spread is not None
    size = memory.footprint
    present = [
        NodeSpec(address=one.address, number=number, free_bytes=one.free_bytes)
        for number, one in enumerate(seen, 1)
        if not one.trouble
    ]
    if not present:
        return None
    path, own = entry.checkpoint.path, state_size(entry.checkpoint, entry.options).request(memory.context)
    return SplitSpec(
        nodes=tuple(present),
        free_bytes=memory.spread.here - size.learning,
        owner=owner,
        names=tuple(dict.fromkeys([entry.id, stem(path.name) or path.name, path.name])),
        hub_id=pinned_id(path),
        weight_bytes=size.weights,
        fixed_bytes=size.fixed - size.learning,
        node_bytes=size.process,
        least_request_bytes=memory.least_requests,
        least_prefix_cache_bytes=memory.least_prefix_cache,
        drafters_share=max(0.0, 1 - own / max(size.state.request(memory.context), 1)),
        silence_s=recovery.node_silence_s,
    )
