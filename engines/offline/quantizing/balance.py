"""Finds where a layer's inputs can be rescaled for free (as in AWQ).

If a norm's weight or a matrix's row is divided by some number, and the columns that read it are multiplied by
that, the layer computes the same. A column of large inputs then gets finer steps than the rest of its group.
No names are assumed: each pair is found, and proved, by trying it.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from paceline.engines.backends.protocol import Backend, Module
from paceline.engines.models.base import tensors
from paceline.engines.offline.quantizing.matrices import Matrix, Use, result_of
from paceline.engines.offline.quantizing.walk import Call


class Link(NamedTuple):
    source: Module  # a norm or a matrix
    offset: float  # that a norm adds to its weight
    readers: list[Matrix]


def _close(a: mx.array, b: mx.array, axis: int | None = None) -> bool:
    if a.shape != b.shape:
        return False
    a, b = a.astype(mx.float32), b.astype(mx.float32)
    return bool(mx.all(mx.sum(mx.square(a - b), axis) <= 1e-4 * mx.sum(mx.square(b), axis)))


def _close_by_token(a: mx.array, b: mx.array) -> bool:
    """One token's activations can be so large that a sum over all shows no change in the others."""
    return _close(a, b, -1 if a.ndim else None)


class _Trials:
    def __init__(self, call: Call, matrices: Sequence[Matrix], backend: Backend) -> None:
        self._call, self._matrices, self._backend = call, matrices, backend
        self._usual: list[tuple[Use, mx.array]] = []
        self._result = self._run(lambda use: self._note(use, result_of(use, backend)))

    def unused(self) -> list[Matrix]:
        """They may still read a source: on a long prompt, on an image, or as an expert for other tokens."""
        used = {id(use.matrix) for use, _ in self._usual}
        return [one for one in self._matrices if id(one) not in used]

    def _note(self, use: Use, result: mx.array) -> mx.array:
        self._usual.append((use, result))
        return result

    def _run(self, hook: Callable[[Use], mx.array]) -> list[mx.array]:
        for matrix in self._matrices:
            matrix.hook = hook
        return list(tensors([self._call.run()]).values())

    def readers(self, gains: mx.array, source: Matrix | None) -> list[Matrix]:
        """Those whose inputs change by just these gains, if nothing else changes. A norm has them already."""
        usual, changed, same, sound = iter(self._usual), [], [], True

        def hook(use: Use) -> mx.array:
            nonlocal sound
            before, result = next(usual, (use, use.x))
            if use.experts is not None and before.experts is not None:  # a router need not be a matrix
                sound &= bool(mx.array_equal(use.experts, before.experts))
            if _close(use.x, before.x):
                same.append(use.matrix)
            elif use.x.shape[-1] == gains.size and _close(use.x / gains, before.x):
                changed.append(use.matrix)
                sound &= _close_by_token(use.x / gains, before.x)
            else:
                sound = False
            return result * gains.astype(result.dtype) if use.matrix is source else result

        results = self._run(hook)
        sound &= all(map(_close_by_token, results, self._result))
        sound &= not {*map(id, changed)} & {*map(id, same)}
        return list({id(one): one for one in changed}.values()) if sound else []


def find_links(layer: Module, call: Call, matrices: Sequence[Matrix], backend: Backend) -> list[Link]:
    """`call` has a few tokens. A matrix is a reader in at most one link."""
    trials, links = _Trials(call, matrices, backend), []
    widths = {one.shape[-1] for one in matrices} - {one.shape[-1] for one in trials.unused()}
    by_module = {id(one.module): one for one in matrices}

    def gains(size: int) -> mx.array:  # powers of two, which no type rounds
        return mx.array(2.0 ** np.random.default_rng(0).integers(0, 3, size), mx.float32)

    for module in layer.modules():
        matrix, weight = by_module.get(id(module)), module.get("weight")
        if matrix and matrix.least and matrix.shape[-2] in widths:
            readers = trials.readers(gains(matrix.shape[-2]), matrix)
            if all(one.shape[:-2] == matrix.shape[:-2] for one in readers):
                links.append(Link(module, 0, readers))
        elif not matrix and isinstance(weight, mx.array) and weight.ndim == 1 and weight.size in widths:
            kept, by = dict(module), gains(weight.size)
            for offset in (0, 1):
                module["weight"] = (weight.astype(mx.float32) + offset) * by - offset
                if "bias" in kept:
                    module["bias"] = kept["bias"] * by
                if readers := trials.readers(by, None):
                    links.append(Link(module, offset, readers))
                    break
            dict.update(module, kept)
    usable: list[Link] = []
    for link in links:
        taken = {one.path for other in usable for one in other.readers}
        if link.readers and all(one.least and one.path not in taken for one in link.readers):
            usable.append(link)
    return usable
