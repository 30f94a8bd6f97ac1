"""How much an error in each matrix changes the model's predictions.

For a token drawn from the model's own prediction, the squared gradient of its log-probability is the
curvature of the KL divergence. One pass forward and one back, a layer at a time, give it for every matrix.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, cast

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.utils import tree_map

from paceline.engines.backends.protocol import Module
from paceline.engines.models.anatomy import first_array
from paceline.engines.models.base import detail
from paceline.engines.models.source import LIBRARY_ERRORS
from paceline.engines.offline.quantizing.gradients import differentiable
from paceline.engines.offline.quantizing.job import Tokens
from paceline.engines.offline.quantizing.matrices import Matrices, Matrix, Use, flat, result_of
from paceline.engines.offline.quantizing.moments import Floats
from paceline.engines.offline.quantizing.walk import Call, Walk, finish, give_back, unread

_HEAVY = 10  # times the weight of a token that is heavier than nine in ten
_MOST_HEAVY = 4  # of a sequence


@dataclass
class Sensitivity:
    """Sums of squares over the tokens. A table that is also the head has them all."""

    ARRAYS: ClassVar = ("outputs", "inputs", "looked_up", "heavy")

    outputs: Floats  # [rows]: of the gradient by each output
    inputs: Floats  # [columns]: of each input
    looked_up: Floats  # [columns]: of the gradient by a row that was looked up
    # [some, columns]: inputs times the size of their gradients. A few tokens, such as one that all others
    # attend to, can outweigh the rest. Their inputs are unusual, so most of their weight is here, not above.
    heavy: Floats
    uses: float = 0.0  # the rows that were multiplied

    @classmethod
    def of(cls, matrix: Matrix) -> "Sensitivity":
        rows, columns = matrix.shape[-2:]
        outputs, inputs, looked_up = (np.zeros(size, np.float32) for size in (rows, columns, columns))
        return cls(outputs, inputs, looked_up, np.zeros((0, columns), np.float32))

    def add(self, use: Use, change: mx.array) -> None:
        """`change` is the gradient by its result."""
        changes = np.asarray(change.reshape(-1, change.shape[-1]).astype(mx.float32))
        if use.looks_up:
            self.looked_up += np.einsum("ij,ij->j", changes, changes)
            return
        rows, shares = np.asarray(flat(use, use.x)), np.ones(len(changes), np.float32)
        sizes = np.einsum("ij,ij->i", changes, changes)
        products = sizes * np.einsum("ij,ij->i", rows, rows)
        if use.experts is None and (most := _HEAVY * np.quantile(products, 0.9)) > 0:
            heavy = [i for i in np.argsort(products)[-_MOST_HEAVY:] if products[i] > most]
            shares[heavy] = most / products[heavy]
            self.heavy = np.concatenate(
                [self.heavy, rows[heavy] * np.sqrt(sizes * (1 - shares))[heavy, None]]
            )
        self.outputs += np.einsum("i,ij,ij->j", shares, changes, changes)
        self.inputs += np.einsum("i,ij,ij->j", shares, rows, rows)
        self.uses += len(rows)


def _floats(tree: Any) -> list[mx.array]:
    """The activations among a layer's arguments or results."""
    found: list[mx.array] = []
    tree_map(lambda x: found.append(x) if _is_float(x) else None, tree)
    return found


def _is_float(x: object) -> bool:
    return isinstance(x, mx.array) and x.ndim > 2 and mx.issubdtype(x.dtype, mx.floating)


def _with_floats(tree: Any, arrays: Sequence[mx.array]) -> Any:
    given = iter(arrays)
    return tree_map(lambda x: next(given) if _is_float(x) else x, tree)


@dataclass
class _Trace:
    """One sequence."""

    tokens: Tokens
    calls: dict[int, Call] = field(default_factory=dict)  # by layer, in the order of the forward
    follows: dict[int, bool] = field(default_factory=dict)  # its first argument is the last layer's result
    by_arguments: dict[int, list[mx.array | None]] = field(default_factory=dict)  # gradients
    change: mx.array | None = None  # the gradient by the residual stream, on its way down
    last: mx.array | None = None  # the latest layer's result


class Probe:
    def __init__(
        self, walk: Walk, matrices: Matrices, step: Callable[[], None], note: Callable[[list[Matrix]], None]
    ) -> None:
        """`step` is called for each layer, each way. `note` gets finished matrices, still in memory."""
        self._walk, self._matrices, self._step, self._note = walk, matrices, step, note
        self._seen: list[tuple[Use, mx.array]] = []  # each with the gradient by its result
        self._zero = mx.array(0.0)  # what a look-up is differentiated by
        self.found: dict[str, Sensitivity] = {}
        self.failures: dict[str, None] = {}  # why some layers gave no gradient

    def _tapped(self, use: Use) -> mx.array:
        matrix = use.matrix

        def back(x: mx.array, change: mx.array, _: mx.array) -> mx.array:
            self._seen.append((use, change))
            if use.looks_up:
                return change
            by_x = matrix.product(change, use.experts, transposed=True).astype(x.dtype)
            by_x = by_x.reshape((1,) * (x.ndim - by_x.ndim) + by_x.shape)
            shape = (1,) * (by_x.ndim - x.ndim) + x.shape
            spread = [axis for axis, size in enumerate(shape) if size != by_x.shape[axis]]
            return by_x.sum(spread).reshape(x.shape)

        if use.looks_up:
            rows = result_of(use, self._walk.backend)
            tap = mx.custom_function(lambda x: x * 1)
            tap.vjp(back)
            return cast(mx.array, tap(rows + self._zero.astype(rows.dtype)))
        product = mx.custom_function(lambda x: matrix.product(x, use.experts))
        product.vjp(back)
        return matrix.with_bias(cast(mx.array, product(use.x)), use.experts)

    def _gradients(
        self, function: Callable[..., list[mx.array]], inputs: list[mx.array], changes: list[mx.array]
    ) -> list[mx.array]:
        """By the inputs. Those by each matrix on the way are added up."""
        self._seen.clear()
        with differentiable(self._walk.backend):
            _, found = mx.vjp(function, inputs, changes)
        mx.eval(found)
        while self._seen:
            use, change = self._seen.pop()
            self.found.setdefault(use.matrix.path, Sensitivity.of(use.matrix)).add(use, change)
        return found

    @contextmanager
    def _hooked(self, modules: list[Module], hook: Callable[[Use], mx.array]) -> Iterator[list[Matrix]]:
        matrices = self._matrices.among(modules)
        for matrix in matrices:
            matrix.hook = hook
        yield matrices
        for matrix in matrices:
            matrix.forget()

    def _forward(self, traces: list[_Trace], layer: Module, calls: Iterator[Call]) -> None:
        with self._hooked(layer.modules(), partial(result_of, backend=self._walk.backend)):
            for trace, call in zip(traces, calls, strict=True):
                finish(call)
                given, made = _floats(call.arguments), _floats(call.result)
                small = [x.astype(mx.bfloat16) for x in given]
                mx.eval(small)
                kept = _with_floats(
                    call.arguments, [y.astype(x.dtype) for x, y in zip(given, small, strict=True)]
                )
                trace.calls[id(layer)] = Call(
                    call.layer, kept, _with_floats(call.result, unread(made[:1]) + made[1:])
                )
                trace.follows[id(layer)], trace.last = given[0] is trace.last, made[0]
        if layer is self._walk.layers[0]:
            self._walk.reopen(self._walk.outside)
        self._step()

    def _replay(self, trace: _Trace, last: mx.array) -> tuple[mx.array, dict[int, list[mx.array]]]:
        """The logits and each layer's arguments, from a forward in which no layer runs."""
        arguments = {}

        def stand_in(layer: Module, call: Call) -> Any:
            arguments[id(layer)], result = _floats(call.arguments), trace.calls[id(layer)].result
            is_last = len(arguments) == len(trace.calls)
            return _with_floats(result, [last, *_floats(result)[1:]]) if is_last else result

        with self._walk.standing_in(stand_in):
            return self._walk.forward(trace.tokens), arguments

    def _through_head(self, trace: _Trace, logits: mx.array, chance: np.random.Generator) -> None:
        shares = np.array(logits.astype(mx.float32))
        for row in shares:
            np.exp(row - row.max(), out=row)
            row /= row.sum()
            row[min(np.searchsorted(row.cumsum(), chance.random()), row.size - 1)] -= 1
        shares[0] = 0  # nothing is ever drawn from it, and it is far more fragile than the rest
        last = mx.zeros(1) if trace.last is None else trace.last

        def head(x: mx.array, zero: mx.array) -> list[mx.array]:
            self._zero = zero
            return [self._replay(trace, x)[0].astype(mx.float32)]

        trace.change = self._gradients(head, [last, mx.array(0.0)], [mx.array(shares)])[0]

    def _through_layer(self, trace: _Trace, layer: Module) -> None:
        call, change = trace.calls[id(layer)], trace.change
        given = _floats(call.arguments)

        def run(*inputs: mx.array) -> list[mx.array]:
            made = first_array(call.run(_with_floats(call.arguments, inputs)))
            assert made is not None
            return [made.astype(mx.float32)]

        try:
            assert change is not None
            found: list[mx.array | None] = [*self._gradients(run, given, [change.astype(mx.float32)])]
            trace.change = found[0]
        except LIBRARY_ERRORS as error:  # the residual stream alone then carries the gradient down
            self.failures[detail(error, 200)] = None
            found = [change if change is not None and change.shape == given[0].shape else None]
            found += [None] * (len(given) - 1)
        trace.by_arguments[id(layer)] = [None, *found[1:]] if trace.follows[id(layer)] else found
        call.arguments = ([], {})

    def _through_tables(self, trace: _Trace) -> None:
        """Whatever was computed outside the layers and given to them."""
        places = [(key, i, one) for key, own in trace.by_arguments.items() for i, one in enumerate(own)]
        known = [(key, i, one.astype(mx.float32)) for key, i, one in places if one is not None]

        def arguments(zero: mx.array) -> list[mx.array]:
            self._zero = zero
            given = self._replay(trace, unread(trace.last))[1]
            return [given[key][i].astype(mx.float32) for key, i, _ in known]

        if known:
            self._gradients(arguments, [mx.array(0.0)], [one for _, _, one in known])

    def run(self, sequences: Sequence[Tokens]) -> None:
        walk, traces, chance = self._walk, [_Trace(tokens) for tokens in sequences], np.random.default_rng(0)
        used: dict[str, Matrix] = {}

        def plain(use: Use) -> mx.array:
            if not use.looks_up:
                used[use.matrix.path] = use.matrix
            return result_of(use, walk.backend)

        def hook_outside(hook: Callable[[Use], mx.array]) -> None:
            for matrix in self._matrices.among(walk.outside):
                matrix.hook = hook

        hook_outside(plain)
        for trace, logits in zip(traces, walk.run(sequences, partial(self._forward, traces)), strict=True):
            for matrix in used.values():
                matrix.prepare()
            if trace is traces[0]:  # the head's copies are all that is needed now
                walk.reopen(walk.outside)
            hook_outside(self._tapped)
            self._through_head(trace, logits, chance)
            hook_outside(plain)
        for matrix in used.values():
            matrix.forget()

        walk.reopen(walk.source.language.modules())
        give_back()
        for key in reversed(traces[0].calls):
            layer = next(one for one in walk.layers if id(one) == key)
            for module in layer.modules():  # a recurrence then takes the path that has gradients
                module._training = not isinstance(module, nn.Dropout)
            with self._hooked(layer.modules(), self._tapped) as matrices:
                for matrix in matrices:
                    matrix.prepare()
                for trace in traces:
                    self._through_layer(trace, layer)
            self._note(matrices)
            walk.release(layer)
            self._step()
        with self._hooked(walk.outside, self._tapped) as matrices:
            for trace in traces:
                self._through_tables(trace)
        self._note(matrices)
