"""One machine's layers, inside the library's whole forward.

Every other layer is a stand-in that gives what has arrived, or else zeros that nothing reads. So whatever the
forward does between its layers is still its own, and other machines' weights are never evaluated.
"""

import copy
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import mlx.core as mx
from mlx import nn

from paceline.engines.backends.hooks import intercept
from paceline.engines.backends.protocol import Backend
from paceline.engines.models.anatomy import layers_of, leaves
from paceline.engines.models.base import Trip, join, rows_of, tensors
from paceline.engines.models.mixers import map_caches
from paceline.engines.models.opaque import take_apart
from paceline.engines.models.slots import Slot
from paceline.engines.models.source import Source
from paceline.engines.split.flow import Flow
from paceline.engines.split.values import Argument, Place, arrays_at, by_key, contents, refill, swap


@dataclass
class _Forward:
    batch: int
    length: int
    given: dict[int, mx.array]  # this and the next are rows, by the value's index
    entering: bool
    made: dict[int, mx.array] = field(default_factory=dict)
    last: mx.array | None = None


_forward: ContextVar[_Forward] = ContextVar("forward")  # forwards in lockstep have one each


class _Done(BaseException):
    """The forward has made all that the next machine needs."""


def _made_up(tokens: mx.array, size: int, seed: int) -> mx.array:
    """[tokens, size], with a variance of 1: noise that depends on the token alone."""
    x = (tokens.reshape(-1, 1).astype(mx.uint32) * 40503 + mx.arange(size, dtype=mx.uint32) + seed * 7919) + 1
    for _ in range(2):
        x = (x ^ (x >> 15)) * 0x2C1B3C6D
    return ((x >> 16).astype(mx.float32) / 2**16 - 0.5) * 12**0.5


class Part:
    """Without a trip, as in the checks at load, what would arrive is made up."""

    def __init__(self, source: Source, flow: Flow, layers: range, last_cut: int, *, wide: bool) -> None:
        """Rank 0's layers begin at `last_cut`. `wide` says that the backend computes in float32."""
        self.layers, self.last_cut, self.leads = layers, last_cut, layers.start == last_cut
        self.forms = [one.form._replace(dtype=mx.float32) if wide else one.form for one in flow.values]
        self.arriving = flow.crossing(layers.start, last_cut)
        self.leaving = flow.crossing(0 if self.leads else layers.stop, last_cut)
        self._source, self._flow, self._held = source, flow, flow.held(layers)
        self._modules = layers_of(source.language)
        self._rows = next(iter(flow.layers[layers[-1]].results.values()))

        self._blank = list(leaves(source.new_caches()))
        kinds = [repr((type(cache), take_apart(cache, []))) for cache in self._blank]
        self.caches = {index for number in layers for index in flow.layers[number].caches}
        twins = {kinds[index]: index for index in sorted(self.caches, reverse=True)}
        self._twins = [twins.get(kind) for kind in kinds]
        for number, module in enumerate(self._modules):
            if number not in layers:
                intercept(module, partial(self._stand_in, number))

    @property
    def dtype(self) -> mx.Dtype:
        """Of the rows between layers."""
        return self.forms[self._rows].dtype

    @property
    def width(self) -> int:
        return self.forms[self._rows].shape[-1]

    def nbytes(self) -> int:
        parameters = tensors(self._source.language.parameters())
        owners = self._flow.owners.items()
        modules = {
            name.rpartition(".")[0] for name, own in owners if own & self._held
        }  # they may be quantised
        return sum(array.nbytes for name, array in parameters.items() if name.rpartition(".")[0] in modules)

    def _outside(self) -> Iterator[tuple[str, Any, Any]]:
        """Each path that it holds, with its holder and its key there."""
        for path in sorted(one for one in self._held if isinstance(one, str)):
            holder, key, inner = None, None, self._source.language
            for word in path.split("."):
                holder, key = inner, int(word) if isinstance(inner, list) else word
                inner = holder[key]
            yield path, holder, key

    def read_outside(self, backend: Backend) -> None:
        for path, holder, key in self._outside():
            if self._source.unread:
                self._source.unread.fill_at(path, backend)
            shell = nn.Module()  # it may be a bare array
            shell["part"] = holder[key]
            backend.adopt(shell)
            holder[key] = shell["part"]

    def describe(self, layers: range) -> str:
        """All that the machine with those layers takes and gives, for two ranks to compare."""
        crossings = (self._flow.crossing(cut, self.last_cut) for cut in (layers.start, layers.stop))
        return repr([[(index, self.forms[index]) for index in crossing] for crossing in crossings])

    def hook(self) -> None:
        for number in self.layers:
            leaves_here = any(one in self.leaving for one in self._flow.layers[number].results.values())
            ends = number in (self.layers[0], self.layers[-1])
            if ends or leaves_here or self._flow.layers[number].entries:
                intercept(self._modules[number], partial(self._own_layer, number))

    def _value(self, index: int, now: _Forward) -> mx.array:
        form = self.forms[index]
        if index in now.given:
            return form.from_rows(now.given[index], now.batch, now.length)
        return mx.zeros(form.shape_for(now.batch, now.length), form.dtype)

    def _keep(self, tree: Any, places: dict[Place, int], now: _Forward) -> None:
        if wanted := [(place, index) for place, index in places.items() if index in self.leaving]:
            arrays = arrays_at(tree)
            now.made |= {index: self.forms[index].to_rows(arrays[place]) for place, index in wanted}

    def _stand_in(self, number: int, _: object, *args: Any, **kwargs: Any) -> Any:
        layer, now = self._flow.layers[number], _forward.get()
        if number >= self.layers.stop:
            raise _Done
        if now.entering:
            self._keep((args, kwargs), layer.entries, now)

        def fill(place: Place, leaf: Any) -> Any:
            if isinstance(leaf, Argument):
                return by_key(args, kwargs)[leaf.key]
            return self._value(layer.results[place], now) if place in layer.results else leaf

        result, changed = swap(layer.result, fill)
        for (key, outline), arrays in zip(layer.changes.items(), changed, strict=True):
            refill(by_key(args, kwargs)[key], outline, arrays)
        return result

    def _own_layer(self, number: int, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        layer, now = self._flow.layers[number], _forward.get()
        if now.entering:
            raise _Done
        if self.leads:
            return call(*args, **kwargs)
        given = by_key(args, kwargs)
        if entries := layer.entries:
            some = {place[:2] for place in entries}  # the others are left as they are: a layer may add to one

            def arrived(place: Place, argument: Any) -> Any:
                if place not in some:
                    return argument
                return swap(
                    argument, lambda at, x: self._value(entries[at], now) if at in entries else x, place
                )

            args = tuple(arrived((0, at), one) for at, one in enumerate(args))
            kwargs = {name: arrived((1, name), one) for name, one in kwargs.items()}
        outputs = (call(*args, **kwargs), [contents(given[key])[1] for key in layer.changes])
        self._keep(outputs, layer.results, now)
        if number == self.layers[-1]:
            now.last = self.forms[self._rows].to_rows(arrays_at(outputs)[next(iter(layer.results))])
            raise _Done
        return outputs[0]

    def _in_step(self, caches: list[Any], trip: Trip | None) -> list[Any]:
        """A forward may take its masks and positions from any layer's cache, and a stand-in's never moves."""
        flat, entering = list(leaves(caches)), trip is not None and trip.entering
        if any(isinstance(cache, Slot) for cache in flat):
            return caches
        offsets = (getattr(flat[index], "offset", 0) for index in self.caches)
        if not (length := max(offsets, default=0) if trip is None else trip.length + trip.done):
            return caches
        numbers = count()

        def change(cache: Any) -> Any:
            index = next(numbers)
            if not entering and (twin := index if index in self.caches else self._twins[index]) is not None:
                return flat[twin]
            if "offset" in getattr(blank := copy.copy(self._blank[index]), "__dict__", ()):
                blank.offset = length
            return blank

        return list(map_caches(caches, change))

    def run(
        self, tokens: mx.array, caches: list[Any], trip: Trip | None, call: Callable[[list[Any]], mx.array]
    ) -> mx.array:
        entering, (batch, length) = trip is not None and trip.entering, tokens.shape
        if trip is None or trip.given is None:
            forms = {index: self.forms[index] for index in ([] if entering else self.arriving)}
            given = {
                index: _made_up(tokens, one.size, index).astype(one.dtype) for index, one in forms.items()
            }
        else:
            given = {index: rows_of(trip.given[index], trip.done, tokens.size) for index in self.arriving}
        token = _forward.set(now := _Forward(batch, length, given, entering))
        try:
            logits = call(self._in_step(caches, trip))
        except _Done:
            logits = mx.zeros((batch, length, 1))
        finally:
            _forward.reset(token)
        if trip is not None:
            trip.done += tokens.size
            trip.made |= {
                index: join([trip.made[index], rows] if index in trip.made else [rows])
                for index, rows in now.made.items()
            }
        if self.leads:
            return logits
        rows = mx.zeros((tokens.size, self.forms[self._rows].size)) if now.last is None else now.last
        return rows.reshape(batch, length, -1)
