"""A library model's parts, found by watching one step of its own forward. No names are assumed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten

from paceline.engines.backends.hooks import intercept
from paceline.engines.backends.protocol import Module
from paceline.engines.models.base import Ends
from paceline.engines.models.opaque import arrays_in
from paceline.engines.models.source import Source

ROWS_AN_EXPERT = 4  # that Metal's kernel for sorted rows wants
PROBE_TOKENS = [40, 117, 73, 201]  # ordinary ones in any vocabulary


class _Call(NamedTuple):
    module: Module
    method: str
    arguments: list[Any]
    result: Any


@dataclass
class MixerParts:
    """A module that is handed caches: it is where tokens meet."""

    module: Module
    caches: list[int]
    calls: int
    inputs: list[Module] = field(default_factory=list)  # its linear layers that read its own input
    output: Module | None = None  # the one that gives its result


@dataclass
class LayerParts:
    module: Module
    parts: list[Module]  # its children, in the order of their calls
    caches: list[int]
    calls: int


@dataclass
class Anatomy:
    vocab_size: int
    caches: list[Any]  # after that step, without their nesting. Everything else counts them in this order
    used: list[int]
    layers: list[LayerParts]
    mixers: list[MixerParts]
    linears: list[Module]  # but the head, in the order of their first calls
    embedding: Module | None
    head: tuple[Module, str] | None  # and the method that gives logits
    width: int | None  # of the rows that every layer gives and the head takes
    sorted_rows: int  # from this many in a pass, Metal reads each expert once. 0 without experts

    def ends(self) -> Ends | None:
        """None where the hidden states cannot be tapped."""
        if self.embedding is None or self.head is None or self.width is None:
            return None
        embed, head = self.embedding.__call__, getattr(*self.head)
        dtype = embed(mx.array([0])).dtype
        sizes = (self.width, self.vocab_size, len(self.layers))
        return Ends(embed, lambda x: head(x.astype(dtype)).astype(mx.float32), *sizes)


def members(cache: Any) -> list[Any] | None:
    """Of a list of caches, which the libraries use for a layer that has several."""
    inner = getattr(cache, "caches", cache)
    return list(inner) if isinstance(inner, list | tuple) else None


def leaves(cache: Any) -> Iterator[Any]:
    if (inner := members(cache)) is None:
        yield cache
    else:
        for member in inner:
            yield from leaves(member)


def layers_of(model: Module) -> list[Module]:
    return [layer for layer in getattr(model, "layers", ()) if isinstance(layer, nn.Module)]


def first_array(value: Any) -> mx.array | None:
    values = value if isinstance(value, list | tuple) else [value]
    return next((one for one in values if isinstance(one, mx.array)), None)


def children(module: Module) -> list[Module]:
    named: dict[str, Module] = dict(tree_flatten(module.children(), is_leaf=nn.Module.is_module))
    return list(named.values())


def _is_linear(module: Module) -> bool:
    return type(module).__name__ in ("Linear", "QuantizedLinear", "PackedLinear")


def _watch(source: Source, caches: list[Any]) -> tuple[mx.array, list[_Call]]:
    calls: list[_Call] = []  # in the order in which they ended

    def record(module: Module, method: str, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        calls.append(_Call(module, method, [*args, *kwargs.values()], result := call(*args, **kwargs)))
        return result

    kinds = {id(module): (module, type(module)) for module in source.language.modules()}
    for module, kind in kinds.values():
        for method in ("__call__", "as_linear"):
            if any(method in vars(base) for base in kind.__mro__):
                intercept(module, partial(record, module, method), method)
    try:
        return source.forward(mx.array([PROBE_TOKENS[:1]]), caches)[0], list(calls)
    finally:
        calls.clear()  # the hooks' classes last until a full collection, and a result holds its weights
        for module, kind in kinds.values():
            module.__class__ = kind


def _mixer(
    module: Module, own: list[_Call], by_module: dict[int, list[_Call]], caches: list[int]
) -> MixerParts:
    mixer = MixerParts(module, caches, len(own))
    for child in filter(_is_linear, children(module)):
        if len(own) == len(calls := by_module.get(id(child), [])) == 1:
            if calls[0].arguments[0] is first_array(own[0].arguments):
                mixer.inputs.append(child)
            elif calls[0].result is own[0].result:
                mixer.output = child
    return mixer


def _looks_up(call: _Call) -> bool:
    given = first_array(call.arguments)
    if given is None or len(call.arguments) > 1 or not isinstance(call.result, mx.array):
        return False
    return (
        given.size == 1 and mx.issubdtype(given.dtype, mx.integer) and call.result.shape[:-1] == given.shape
    )


def _gives_logits(call: _Call, vocab_size: int) -> bool:
    """A module that holds weights and no other module, and widens one row to the vocabulary."""
    x, y = first_array(call.arguments), call.result
    if x is None or not isinstance(y, mx.array) or children(call.module) or len(call.arguments) > 1:
        return False
    is_matrix = call.method == "as_linear" or _is_linear(call.module) or x.size != y.size
    return is_matrix and y.shape[-2:] == (1, vocab_size) and x.size == x.shape[-1] > 1


def _takes(head: _Call | None, widths: set[int | None]) -> bool:
    return head is not None and head.arguments[0].shape[-1] in widths


def holds_experts(module: Module) -> bool:
    return type(module).__name__.endswith("SwitchLinear")


def _sorted_rows(calls: list[_Call]) -> int:
    routed = (call for call in calls if holds_experts(call.module))
    return max(
        (ROWS_AN_EXPERT * len(call.module.weight) // call.arguments[1].size for call in routed), default=0
    )


def dissect(source: Source) -> Anatomy:
    """Nothing is evaluated."""
    nested = source.new_caches()
    logits, calls = _watch(source, nested)
    if not mx.issubdtype(logits.dtype, mx.floating):
        raise TypeError("its logits are whole numbers")
    caches = list(leaves(nested))
    used = {id(cache): index for index, cache in enumerate(caches) if arrays_in(cache)}
    used = {key: index for key, index in used.items() if source.part is None or index in source.part.caches}
    by_module: dict[int, list[_Call]] = {}
    for call in calls:
        by_module.setdefault(id(call.module), []).append(call)

    def handed(module: Module) -> list[int]:
        given = (leaf for call in by_module.get(id(module), ()) for leaf in leaves(call.arguments))
        return sorted({used[id(leaf)] for leaf in given if id(leaf) in used})

    layers, mixers, widths = [], [], set()
    for number, layer in enumerate(layers_of(source.language)):
        inside, own = children(layer), by_module.get(id(layer), [])
        inner = {id(child) for child in inside}
        parts = [call.module for call in calls if id(call.module) in inner]
        layers.append(LayerParts(layer, parts, handed(layer), len(own)))
        mixing = [child for child in inside if handed(child)]
        if {index for child in mixing for index in handed(child)} != set(handed(layer)):
            mixing = [layer]
        mixers += [_mixer(one, by_module[id(one)], by_module, handed(one)) for one in mixing]
        rows = first_array(own[-1].result) if own else None
        if source.part is None or number in source.part.layers:
            widths.add(rows.shape[-1] if rows is not None else None)

    tables = (call for call in calls if call.method == "__call__" and _looks_up(call))
    head = next((call for call in reversed(calls) if _gives_logits(call, logits.shape[-1])), None)
    headless = source.part is not None and not source.part.leads
    head = None if headless else head
    linears = {id(call.module): call.module for call in calls if _is_linear(call.module)}
    return Anatomy(
        vocab_size=logits.shape[-1],
        caches=caches,
        used=list(used.values()),
        layers=layers,
        mixers=mixers,
        linears=[module for module in linears.values() if not head or module is not head.module],
        embedding=next((call.module for call in tables), None),
        head=head and (head.module, head.method),
        width=widths.pop() if len(widths) == 1 and (headless or _takes(head, widths)) else None,
        sorted_rows=_sorted_rows(calls),
    )
