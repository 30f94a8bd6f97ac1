"""What each layer needs from outside itself, and so where a model can be cut. No names are assumed.

A few forwards of the library's are watched, with each layer's results replaced by new arrays. The lazy graph
then shows which of those, and which weights, each layer's results are made from. Nothing is evaluated.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from paceline.engines.backends.hooks import intercept, uncompiled
from paceline.engines.models.anatomy import PROBE_TOKENS, layers_of, leaves
from paceline.engines.models.base import LoadError, tensors
from paceline.engines.models.opaque import arrays_in, clone
from paceline.engines.models.source import LIBRARY_ERRORS, Source, cannot_run
from paceline.engines.split.graph import Graph
from paceline.engines.split.values import (
    Argument,
    Form,
    Place,
    arrays_at,
    by_key,
    contents,
    form_of,
    refill,
    swap,
)

ENTRY = -1  # as a value's maker: rank 0, before any layer
_LONG = 3  # tokens

Owner = int | str  # of weights: a layer by its number, or anything else by its path


@dataclass(eq=False)
class Value:
    """A layer's result, or an argument that comes from the weights before the layers, such as embeddings."""

    maker: int
    form: Form
    readers: set[int] = field(default_factory=set)  # layers. What follows the last counts as one more


@dataclass
class LayerFlow:
    caches: list[int] = field(default_factory=list)  # counted as `Anatomy` does
    changes: dict[int | str, Any] = field(
        default_factory=dict
    )  # arguments that it adds to, and their outlines
    result: Any = None  # for one token: what it returns, and then the arrays in each of those arguments
    results: dict[Place, int] = field(default_factory=dict)  # this and the next are indices of values
    entries: dict[Place, int] = field(default_factory=dict)  # among its arguments
    weights: set[str] = field(default_factory=set)  # outside the layers, which it needs all the same
    token_bytes: int = 0  # of state, for each token of its window
    window: int | None = None
    fixed_bytes: int = 0


@dataclass
class Flow:
    layers: list[LayerFlow]
    values: list[Value]
    cuts: list[int]  # the layers with which a machine may begin, the first aside
    owners: dict[str, set[Owner]]  # by a parameter's name
    outside: list[str]  # the paths of all that is in no layer
    light: set[str]  # those of them that hold no matrix, and so are on every machine

    def crossing(self, cut: int, last_cut: int) -> list[int]:
        """The values that go to the machine which begins at `cut`. Rank 0 makes its own entries again."""
        return [
            index
            for index, value in enumerate(self.values)
            if value.maker < cut
            if any(cut <= one and (value.maker != ENTRY or one < last_cut) for one in value.readers)
        ]

    def held(self, layers: range) -> set[Owner]:
        if layers.stop == len(self.layers):
            return {*layers, *self.outside}
        return {*layers, *self.light, *(path for one in layers for path in self.layers[one].weights)}


class _Call(NamedTuple):
    arguments: dict[Place, mx.array]
    caches: list[Any]
    made: list[mx.array]
    result: Any  # as the forward was given it: with new arrays, and marks
    marks: dict[Place, mx.array]
    changes: dict[int | str, Any]


def _refuse(why: str) -> LoadError:
    return LoadError(
        f"it cannot be split over machines: {why}. Serve it on one machine, quantised if need be"
    )


class _Watcher:
    """A layer may give None for a short context, and for a long one something that later layers need, such as
    the keys that it has picked. So each None is replaced by a mark, to see who would use it.
    """

    def __init__(self, source: Source) -> None:
        self._source, self.layers = source, layers_of(source.language)
        self._calls: list[tuple[int, _Call]] = []
        self._marks: set[int] = set()
        self._caches: set[int] = set()
        for number, layer in enumerate(self.layers):
            intercept(layer, partial(self._record, number))

    def _record(self, number: int, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        arguments = arrays_at((args, kwargs))
        tried = self._try_marks(call, args, kwargs) if self._marks & {*map(id, arguments.values())} else []
        args = tuple(None if id(one) in self._marks else one for one in args)
        kwargs = {name: None if id(one) in self._marks else one for name, one in kwargs.items()}
        holders = {key: one for key, one in by_key(args, kwargs).items() if self._is_holder(one)}
        before = {key: contents(one) for key, one in holders.items()}
        result = call(*args, **kwargs)
        after = {key: contents(one) for key, one in holders.items()}
        changed = {key: now for key, now in after.items() if [*map(id, now[1])] != [*map(id, before[key][1])]}
        made = arrays_at(outputs := (result, [arrays for _, arrays in changed.values()]))
        marks: dict[Place, mx.array] = {}

        def anew(place: Place, leaf: Any) -> Any:
            if leaf is None:
                self._marks.add(id(mark := marks.setdefault(place, mx.zeros((), mx.int32))))
                return mark
            return mx.zeros(leaf.shape, leaf.dtype) if isinstance(leaf, mx.array) else leaf

        outputs, keys = swap(outputs, anew), {id(one): Argument(key) for key, one in holders.items()}
        for (key, (outline, _)), arrays in zip(changed.items(), outputs[1], strict=True):
            refill(holders[key], outline, arrays)
        seen = swap(outputs, lambda _, leaf: keys.get(id(leaf), leaf))
        caches, changes = (
            list(leaves([*args, *kwargs.values()])),
            {key: one[0] for key, one in changed.items()},
        )
        self._calls.append((number, _Call(arguments, caches, [*made.values(), *tried], seen, marks, changes)))
        return outputs[0]

    def _try_marks(self, call: Callable[..., Any], args: Any, kwargs: Any) -> list[mx.array]:
        """What the layer makes of them, with copies of its caches. If it fails, it has used them."""
        args, kwargs = swap(
            (args, kwargs), lambda _, one: one if isinstance(one, mx.array | dict) else clone(one)
        )
        try:
            return list(arrays_at(call(*args, **kwargs)).values())
        except LIBRARY_ERRORS:
            return [one for one in arrays_at((args, kwargs)).values() if id(one) in self._marks]

    def _is_holder(self, argument: Any) -> bool:
        plain = isinstance(argument, mx.array | dict) or not (
            type(argument) is list or hasattr(argument, "__dict__")
        )
        return not plain and not any(id(leaf) in self._caches for leaf in leaves(argument))

    def run(self, batch: int, length: int, caches: list[Any], position: int = 0) -> list[_Call]:
        """The layers' calls, and last one that stands for the forward: from tokens to logits."""
        self._calls, self._marks, self._caches = [], set(), {*map(id, leaves(caches))}
        grid = mx.broadcast_to(mx.arange(position, position + length), (3, batch, length))
        logits = self._source.forward(tokens := grid[0] + PROBE_TOKENS[0], caches, grid)
        if not self._calls or [number for number, _ in self._calls] != list(range(len(self.layers))):
            raise _refuse("its forward does not run each of its layers once, in order")
        return [*(call for _, call in self._calls), _Call({(): tokens}, [], [logits], None, {}, {})]

    def passes(self) -> tuple[list[_Call], list[_Call], list[Any]]:
        """A prompt and the token after it: so what grows with the context is told from what has rows."""
        caches = self._source.new_caches()
        return self.run(1, _LONG, caches), self.run(1, 1, caches, _LONG), list(leaves(caches))


def _owners(source: Source) -> tuple[dict[str, set[Owner]], list[str]]:
    numbers = {id(layer): number for number, layer in enumerate(layers_of(source.language))}
    modules = dict(source.language.named_modules())
    paths = {path: numbers[id(module)] for path, module in modules.items() if id(module) in numbers}
    around = {".".join(path.split(".")[:depth]) for path in paths for depth in range(path.count(".") + 1)}

    def owner(name: str) -> Owner | None:
        words = name.split(".")
        starts = (".".join(words[:depth]) for depth in range(1, len(words) + 1))
        return next((paths.get(start, start) for start in starts if start not in around), None)

    parameters = tensors(source.language.parameters())
    same: defaultdict[int, set[Owner]] = defaultdict(set)  # a module may be in several places
    for name, array in parameters.items():
        same[id(array)] |= {owner(name)} - {None}  # type: ignore[arg-type]
    outside = {one for name in (*parameters, *filter(None, modules)) if isinstance(one := owner(name), str)}
    return {name: same[id(array)] for name, array in parameters.items()}, sorted(outside)


class _Tracer:
    def __init__(self, source: Source, watcher: _Watcher) -> None:
        self._long, self._one, self._caches = watcher.passes()
        self._wide: list[_Call] = []
        with suppress(*LIBRARY_ERRORS):
            self._wide = watcher.run(2, 1, source.new_caches())

        parameters, (owners, outside) = tensors(source.language.parameters()), _owners(source)
        heavy = {one for name, array in parameters.items() if array.ndim > 1 for one in owners[name]}
        count = len(watcher.layers)
        self.flow = Flow([LayerFlow() for _ in range(count)], [], [], owners, outside, {*outside} - heavy)
        self._tied: set[int] = set()

        calls = [*enumerate(self._long), *enumerate(self._one)]
        seen = (
            one for _, call in calls for one in arrays_at([call.arguments, call.made, call.result]).values()
        )
        self._graph = graph = Graph([*parameters.values(), *seen])
        self._weights: defaultdict[str, set[Owner]] = defaultdict(set)
        for name, array in parameters.items():
            self._weights[graph.node(array)] |= owners[name]
        self._results = {
            graph.node(array): (number, place)
            for number, call in calls
            for place, array in arrays_at(call.result).items()
        }
        self._ends = {*self._weights, *self._results}

    def _form(self, pick: Callable[[list[_Call]], mx.array | None]) -> Form | None:
        return form_of(pick(self._one), pick(self._long), pick(self._wide) if self._wide else None, _LONG)

    def _add(self, maker: int, form: Form) -> int:
        self.flow.values.append(Value(maker, form))
        return len(self.flow.values) - 1

    def _find_values(self, number: int, entries: dict[str, int]) -> None:
        layer, call = self.flow.layers[number], self._one[number]
        layer.result = swap(call.result, lambda place, leaf: None if place in call.marks else leaf)
        layer.changes = call.changes
        for place in arrays_at(layer.result):
            if form := self._form(lambda calls: arrays_at(calls[number].result).get(place)):  # noqa: B023
                layer.results[place] = self._add(number, form)
        for place, array in call.arguments.items():
            sources = self._graph.sources([node := self._graph.node(array)], self._ends)
            owners = {one for source in sources for one in self._weights.get(source, {ENTRY})}
            weighty = all(isinstance(one, str) for one in owners) and owners - self.flow.light
            of_tokens = weighty and self._graph.sources(
                [node], {self._graph.node(self._one[-1].arguments[()])}
            )
            if of_tokens and (form := self._form(lambda calls: calls[number].arguments.get(place))):  # noqa: B023
                if node not in entries:
                    entries[node] = self._add(ENTRY, form)
                layer.entries[place] = entries[node]
                self.flow.values[entries[node]].readers.add(number)

    def _tie(self, one: int, other: int) -> None:
        self._tied.update(range(min(one, other) + 1, max(one, other) + 1))

    def _find_needs(self, number: int, call: _Call) -> None:
        flow, graph = self.flow, self._graph
        layer = flow.layers[number] if number < len(flow.layers) else LayerFlow()
        given = {place: graph.node(array) for place, array in call.arguments.items()}
        both = (calls[number].arguments for calls in (self._long, self._one))  # its cache leads to the first
        entries = {graph.node(arguments[place]) for arguments in both for place in layer.entries}
        used = graph.sources(map(graph.node, call.made), self._ends | entries) - entries
        # A layer that evaluates something hides what that came from, so rows are sent if it is given them.
        for source in used | graph.sources({*given.values()} - entries, self._ends):
            if source in self._results:
                maker, place = self._results[source]
                if (index := flow.layers[maker].results.get(place)) is not None:
                    flow.values[index].readers.add(number)
                elif source in used:
                    self._tie(maker, number)
            elif number not in (owners := self._weights[source]):
                if paths := [one for one in owners if isinstance(one, str)]:
                    layer.weights.add(min(paths))
                elif source in used:
                    self._tie(max(one for one in owners if isinstance(one, int)), number)

    def _find_state(self) -> None:
        used = {id(cache): index for index, cache in enumerate(self._caches) if arrays_in(cache)}
        first: dict[int, int] = {}
        for number, (layer, call) in enumerate(zip(self.flow.layers, self._one, strict=False)):
            layer.caches = sorted({used[id(leaf)] for leaf in call.caches if id(leaf) in used})
            for index in layer.caches:
                self._tie(first.setdefault(index, number), number)
                if first[index] == number and hasattr(cache := self._caches[index], "keys"):
                    layer.window = getattr(cache, "max_size", None)
                    layer.token_bytes += sum(x.nbytes // x.shape[2] for x in arrays_in(cache) if x.ndim == 4)
                elif first[index] == number:
                    layer.fixed_bytes += sum(array.nbytes for array in arrays_in(cache))
        if len(first) < len(used):
            raise _refuse("it keeps state outside its layers")

    def trace(self) -> Flow:
        entries: dict[str, int] = {}
        for number in range(len(self.flow.layers)):
            self._find_values(number, entries)
        for number, call in (*enumerate(self._long), *enumerate(self._one)):
            self._find_needs(number, call)
        self._find_state()
        # Evaluating an array hides what it came from.
        if not self.flow.layers[0].entries:
            for layer in self.flow.layers:
                layer.weights.update(self.flow.outside)
        fed = {reader for value in self.flow.values if value.maker != ENTRY for reader in value.readers}
        self._tied |= {*range(len(self.flow.layers))} - fed
        self.flow.cuts = [cut for cut in range(1, len(self.flow.layers)) if cut not in self._tied]
        if not self.flow.cuts or not all(layer.results for layer in self.flow.layers):
            raise _refuse("each of its layers needs more than rows from those before it")
        return self.flow


def trace_flow(source: Source) -> Flow:
    """The source is of no other use afterwards. Raises LoadError if the model cannot be cut."""
    try:
        source.settle_positions()
        with uncompiled():  # the calls of a compiled function would be one node in the graph
            return _Tracer(source, _Watcher(source)).trace()
    except LIBRARY_ERRORS as error:
        raise LoadError(f"it cannot be split over machines: {cannot_run(error)}") from error
