"""Runs a library's own forward on many sequences, with one layer's weights in memory at a time.

Each sequence's forward is a greenlet that stops where it calls a layer. So whatever a family passes from
layer to layer, or computes between them, is as the library has it.
"""

import ctypes
import gc
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx
from greenlet import getcurrent, greenlet  # type: ignore[import-untyped]
from mlx import nn
from mlx.utils import tree_map

from paceline.engines.backends.hooks import intercept
from paceline.engines.backends.protocol import Backend, Module
from paceline.engines.backends.stock.block import widen_experts
from paceline.engines.models.anatomy import dissect, leaves
from paceline.engines.models.base import tensors
from paceline.engines.models.source import Source, open_source
from paceline.engines.offline.quantizing.job import Tokens


@dataclass
class Call:
    """One sequence's call of a layer."""

    layer: Callable[..., Any]
    arguments: tuple[list[Any], dict[str, Any]]
    result: Any = None

    def run(self, arguments: tuple[list[Any], dict[str, Any]] | None = None) -> Any:
        given, named = arguments or self.arguments
        return self.layer(*given, **named)


def unread(tree: Any) -> Any:
    """The same, with arrays that take no memory."""
    return tree_map(lambda x: mx.zeros(x.shape, x.dtype) if isinstance(x, mx.array) else x, tree)


def _is_cache(value: object) -> bool:
    return hasattr(type(value), "state") and not isinstance(value, nn.Module)


def _repeatable(call: Callable[..., Any], caches: Sequence[Any]) -> Callable[..., Any]:
    """Each time, it finds the caches as they are now."""
    states = [dict(vars(cache)) for cache in caches]

    def run(*given: Any, **named: Any) -> Any:
        for cache, state in zip(caches, states, strict=True):
            vars(cache).update(state)
        return call(*given, **named)

    return run


def give_back() -> None:
    """Between two stages. glibc keeps what lies between live blocks, a gigabyte after a probe of 3B."""
    gc.collect()
    mx.clear_cache()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def on_kernels(backend: Backend) -> bool:
    return backend.name.startswith("cpu-")


class Walk:
    """It changes the source's model, which is then good for nothing else."""

    def __init__(self, source: Source, backend: Backend) -> None:
        self.source, self.backend = source, backend
        self.running = backend.adopt(nn.Module())
        if not on_kernels(backend):
            widen_experts(source.language)
        with self.running():
            source.settle_positions()
            parts = dissect(source).layers
        # A layer that is called twice, or in another way, counts as outside the layers, as the head does.
        self.layers = [part.module for part in parts if part.calls == 1]
        # A layer may take its keys from an earlier one's cache, and compute something else without it.
        users = Counter(index for part in parts if part.calls == 1 for index in part.caches)
        self._shared = {index for index, count in users.items() if count > 1 and not source.windows}
        self._lenders = {
            id(next(part.module for part in parts if index in part.caches)) for index in self._shared
        }
        self._last = {id(module): layer for layer in self.layers for module in layer.modules()}
        self.outside = [module for module in source.language.modules() if id(module) not in self._last]
        self._at_layer: Callable[[Module, Call], Any] = self._pause
        for layer in self.layers:
            intercept(layer, partial(self._enter, layer))

    def _enter(self, layer: Module, call: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
        if id(layer) in self._lenders:
            call = _repeatable(call, [one for one in leaves([*given, *named.values()]) if _is_cache(one)])
        return self._at_layer(layer, Call(call, (list(given), named)))

    def _pause(self, layer: Module, call: Call) -> Any:
        driver = getcurrent().parent
        assert driver is not None
        driver.switch((layer, call))
        result, call.result, call.arguments = call.result, None, ([], {})
        return result

    def _caches(self) -> list[Any] | None:
        """Only those that layers share, since the others would just take memory."""
        if not self._shared:
            return None
        caches = self.source.new_caches()
        shared = {id(one) for index, one in enumerate(leaves(caches)) if index in self._shared}
        return [cache if shared & {*map(id, leaves(cache))} else None for cache in caches]

    def forward(self, tokens: Tokens) -> mx.array:
        grid = mx.broadcast_to(mx.arange(len(tokens)), (3, 1, len(tokens)))
        return self.source.forward(mx.array([tokens]), self._caches(), grid).reshape(len(tokens), -1)

    @contextmanager
    def standing_in(self, stand_in: Callable[[Module, Call], Any]) -> Iterator[None]:
        """For a `forward` in which this function takes the place of every layer."""
        before, self._at_layer = self._at_layer, stand_in
        try:
            yield
        finally:
            self._at_layer = before

    def run(
        self, sequences: Sequence[Tokens], visit: Callable[[Module, Iterator[Call]], None]
    ) -> Iterator[mx.array]:
        """`visit` gives each call its evaluated result. Then come each sequence's logits, not evaluated."""
        runs = [greenlet(partial(self.forward, tokens)) for tokens in sequences]
        with self.running():
            stops = [one.switch() for one in runs if self.layers]

            def calls(last: bool) -> Iterator[Call]:
                for number, one in enumerate(runs):
                    yield stops[number][1]
                    if not last:  # at once, so that the layer's inputs are freed as its results come
                        stops[number] = one.switch()

            for number in range(len(self.layers)):
                layer = stops[0][0]
                visit(layer, calls(last=number == len(self.layers) - 1))
                self.release(layer)
        for one in runs:
            with self.running():
                logits = one.switch()
            yield logits

    def reopen(self, modules: Sequence[Module]) -> None:
        """Gives them their stored weights again, not yet read."""
        fresh, own = dict(open_source(self.source.path).language.named_modules()), {*map(id, modules)}
        for path, module in self.source.language.named_modules():
            if id(module) in own:
                module.update({name: x for name, x in fresh[path].items() if isinstance(x, mx.array)})

    def owns(self, layer: Module) -> bool:
        """Whether no other layer shares any of its weights, or reads its cache."""
        if id(layer) in self._lenders:
            return False
        others = {id(module) for one in self.layers if one is not layer for module in one.modules()}
        return not any(id(module) in others and "weight" in module for module in layer.modules())

    def release(self, layer: Module) -> None:
        """Frees its weights, but those that a later layer shares."""
        for module in layer.modules():
            if self._last.get(id(module), layer) is layer:
                module.update(unread({name: x for name, x in module.items() if isinstance(x, mx.array)}))
                for name in ("matrix", "_project"):  # of the CPU kernels
                    vars(module).pop(name, None)
        gc.collect(1)
        mx.clear_cache()


def finish(call: Call) -> None:
    call.result = call.run()
    mx.eval(list(tensors([call.result]).values()))
