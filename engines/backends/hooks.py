"""The ways in which we reach into the libraries' models."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import mlx.core as mx

from paceline.engines.backends.protocol import Module


def intercept(module: Module, hook: Callable[..., Any], method: str = "__call__") -> None:
    """From now on, calling the module calls `hook(call, *arguments)`, where `call` is what it did before.

    It keeps its attributes and its class's name, which the code around it may read.
    """
    kind = type(module)
    call = MethodType(getattr(kind, method), module)
    members = {method: lambda _, *args, **kwargs: hook(call, *args, **kwargs), "__module__": kind.__module__}
    module.__class__ = type(kind.__name__, (kind,), members | {"_hooked": True})


def unhooked(module: Module) -> Callable[..., Any]:
    """The module's call as its library wrote it."""
    kind: Any = next(base for base in type(module).__mro__ if "_hooked" not in vars(base))
    return MethodType(kind.__call__, module)


@contextmanager
def replaced(replacements: Iterable[tuple[object, str, object]]) -> Iterator[None]:
    """Each is an owner, a name and a value. This is safe because one thread owns a worker's MLX work."""
    originals = []
    for owner, name, value in replacements:
        originals.append((owner, name, getattr(owner, name)))
        setattr(owner, name, value)
    try:
        yield
    finally:
        for owner, name, value in reversed(originals):
            setattr(owner, name, value)


_traces: list[None] = []


@mx.compile
def _traced(x: mx.array) -> mx.array:
    _traces.append(None)
    return x


@contextmanager
def uncompiled() -> Iterator[None]:
    """MLX has no getter for whether it compiles. A compiled function's body runs only the first time."""
    _traced(x := mx.array(0))
    _traces.clear()
    _traced(x)
    compiling = not _traces
    mx.disable_compile()
    try:
        yield
    finally:
        if compiling:
            mx.enable_compile()
