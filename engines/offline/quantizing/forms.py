"""One layer's matrices, from the moments of their inputs to each of the forms that they may end in."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import mlx.core as mx
import numpy as np

from paceline.engines.backends.protocol import Backend, Module
from paceline.engines.backends.stock.rounding import pack
from paceline.engines.offline.quantizing.allocation import BITS, GROUPS, Option
from paceline.engines.offline.quantizing.balance import Link
from paceline.engines.offline.quantizing.compensation import Factor, Rounder, factorise
from paceline.engines.offline.quantizing.matrices import Matrix
from paceline.engines.offline.quantizing.moments import Floats, Moments
from paceline.engines.offline.quantizing.sensitivity import Sensitivity

_AT_ONCE = 1 << 23  # weights
_SAMPLE = 256  # rows
# In theory a quarter, if a group's steps went by its mean square. They go by its largest weight.
_POWER = 0.125
_DISTRUST = 1.5  # the share of the diagonal that is added to moments from as many rows as they are wide


def _floats(x: mx.array) -> Floats:
    return np.array(x.astype(mx.float32))


def _sample(matrix: Matrix) -> Floats:
    """[experts, some rows, width]."""
    weight = matrix.weight.reshape(-1, *matrix.shape[-2:])
    return _floats(weight[:, :: math.ceil(matrix.shape[-2] / max(32, _SAMPLE // len(weight)))])


def sizes(matrix: Matrix) -> Iterator[tuple[int, int, int]]:
    """Each form that it may take: its bits, group and bytes."""
    for group in (group for group in GROUPS if not matrix.shape[-1] % group):
        for bits in (bits for bits in BITS if bits >= (matrix.least or 0)):
            yield bits, group, matrix.size * bits // 8 + matrix.size // group * 2 * matrix.dtype.size


def guess(matrix: Matrix, found: Sensitivity, tokens: int) -> list[Option]:
    """Before its moments are known. Compensation and rescaling leave about their geometric mean."""
    inputs = found.inputs / max(found.uses, 1)
    usual = found.outputs.sum() * math.exp(np.log(inputs + 1e-3 * inputs.mean() + 1e-30).mean())
    weight = (0.5 * usual * inputs.size + found.looked_up.sum()) / tokens / 2
    sample = _sample(matrix)
    ranges = {
        g: np.square(np.ptp(sample.reshape(-1, g), axis=1)).mean() for g in {g for _, g, _ in sizes(matrix)}
    }
    return [
        Option(bits, group, size, float(weight * ranges[group] / 12 / 4**bits))
        for bits, group, size in sizes(matrix)
    ]


@dataclass
class _Work:
    matrix: Matrix
    found: Sensitivity
    wanted: Sequence[Option]
    columns: Floats  # [experts, width]: what the weights are multiplied by
    rows: Floats  # [experts, rows]: what they are divided by
    parts: dict[Option, list[list[mx.array]]] = field(default_factory=dict)
    losses: dict[Option, float] = field(default_factory=dict)


class LayerWork:
    def __init__(
        self,
        matrices: Sequence[Matrix],
        found: Mapping[str, Sensitivity],
        wanted: Mapping[str, Sequence[Option]],
        moments: Mapping[str, Moments],
        backend: Backend,
    ) -> None:
        self._backend, self._works = backend, dict[str, _Work]()
        self._moments = {one.path: moments.get(one.path) or Moments(one.shape) for one in matrices}
        for one in matrices:
            experts = math.prod(one.shape[:-2])
            columns, rows = (np.ones((experts, size), np.float32) for size in one.shape[:-3:-1])
            self._works[one.path] = _Work(one, found[one.path], wanted[one.path], columns, rows)
        self.rescaled: list[tuple[Module, str, mx.array]] = []  # norms' weights, and biases

    def rescale(self, link: Link) -> None:
        """A column's scale is a small power of its inputs' mean square over its weights'."""
        source = next((work for work in self._works.values() if work.matrix.module is link.source), None)
        readers = [self._works[one.path] for one in link.readers]
        apart = source is not None and len(source.rows) > 1  # each expert has scales of its own
        inputs = weights = np.float32(1e-30)
        for work in readers:
            squares, own = (
                np.square(_sample(work.matrix)).mean(axis=1),
                self._moments[work.matrix.path].smoothed(),
            )
            if not apart:
                squares, own = squares.mean(axis=0, keepdims=True), own.sum(axis=0, keepdims=True)
            squares = squares / (squares.mean() + 1e-30) + 0.1
            say = work.found.outputs.sum() * np.square(_sample(work.matrix)).mean() + 1e-20
            inputs, weights = inputs + say * own / own.mean(), weights + say * squares
        scales = (inputs / weights) ** _POWER
        scales = np.clip(scales / np.median(scales, axis=1, keepdims=True), 0.25, 8).astype(np.float32)
        if source:
            source.rows = scales
        else:  # by just what the norm's new weight, once rounded, divides them by
            old = _floats(link.source.weight) + link.offset
            weight = mx.array(old / scales[0] - link.offset).astype(link.source.weight.dtype)
            new = _floats(weight) + link.offset
            weight = mx.where(mx.array(new == 0), link.source.weight, weight)
            scales = np.divide(old, new, out=np.ones_like(old), where=new != 0)[None]
            self.rescaled.append((link.source, "weight", weight))
        if (bias := link.source.get("bias")) is not None:
            self.rescaled.append(
                (link.source, "bias", (bias / mx.array(scales).reshape(bias.shape)).astype(bias.dtype))
            )
        for work in readers:
            work.columns = np.broadcast_to(scales, work.columns.shape)

    def _factor(self, works: list[_Work], expert: int, smoothed: Floats) -> Factor:
        """The fewer rows the moments come from, the less their correlations are trusted."""
        first, moments = works[0], self._moments[works[0].matrix.path]
        count = max(moments.counts[expert], 1)
        added = smoothed[expert] * min(0.01 + _DISTRUST * moments.width / count, 4)
        if first.found.looked_up.any():  # in units of the moments, whose weight is that of all the outputs
            added = added * bool(first.found.uses) + first.found.looked_up / self._weight(first)
            added += 0.01 * added.mean()
        groups = {option.group for work in works for option in work.wanted}
        heavy = np.concatenate([work.found.heavy / self._weight(work) ** 0.5 for work in works])
        return factorise(moments.take(expert, heavy), first.columns[expert], added.astype(np.float32), groups)

    def _weight(self, work: _Work) -> float:
        """From the moments to the curvature over the probe's tokens."""
        return float(work.found.outputs.sum() / max(self._moments[work.matrix.path].counts.sum(), 1)) or 1.0

    def _round(self, work: _Work, experts: slice, factors: list[Factor], tries: int) -> None:
        matrix, outputs = work.matrix, work.found.outputs
        height, width = matrix.shape[-2:]
        shares = (outputs + 0.1 * outputs.mean() + 1e-30) / (1.1 * outputs.sum() + 1e-30 * height)
        stored, step = matrix.weight.reshape(-1, height, width), max(32, _AT_ONCE // width // 32 * 32)
        for rows in (slice(first, first + step) for first in range(0, height, step)):
            weights = _floats(stored[experts, rows])
            if not np.isfinite(weights.sum()):
                raise FloatingPointError(
                    f"the weights of {matrix.path} are not finite, so the model is damaged. Download it again"
                )
            weights *= work.columns[experts, None]
            weights /= work.rows[experts, rows, None]
            rounder = Rounder(weights, factors, self._backend)
            for option in work.wanted:
                made = rounder.round(option.bits, option.group, matrix.dtype, tries)
                loss = (made.losses * work.rows[experts, rows] ** 2 * shares[rows]).sum(dtype=np.float64)
                work.losses[option] = work.losses.get(option, 0) + float(loss) * self._weight(work)
                ranges = (mx.array(one).astype(matrix.dtype) for one in (made.scales, made.biases))
                part = [x.flatten(0, 1) for x in (pack(mx.array(made.codes), option.bits), *ranges)]
                mx.eval(part)
                work.parts.setdefault(option, []).append(part)

    def forms(self, tries: int, tokens: int) -> Iterator[tuple[Matrix, Option, list[mx.array]]]:
        """Each option with its measured loss, and its weight, scales and biases. `tokens` are the probe's."""
        sharing: dict[int, list[_Work]] = {}
        for path, work in self._works.items():
            sharing.setdefault(id(self._moments[path]), []).append(work)
        for works in sharing.values():
            moments = self._moments[works[0].matrix.path]
            largest = moments.width * max(moments.width, *(work.matrix.shape[-2] for work in works))
            step, smoothed = max(1, _AT_ONCE // largest), moments.smoothed()
            if self._backend.gpu and largest <= _AT_ONCE:  # where a call costs more than its arithmetic
                step *= 16
            for first in range(0, moments.experts, step):
                experts = range(first, min(first + step, moments.experts))
                factors = [self._factor(works, expert, smoothed) for expert in experts]
                for work in works:
                    self._round(work, slice(first, first + step), factors, tries)
                del factors
            for work in works:
                for option in work.wanted:
                    pieces = zip(*work.parts.pop(option), strict=True)
                    arrays = [
                        mx.concatenate(list(one)).reshape(*work.matrix.shape[:-1], -1) for one in pieces
                    ]
                    yield work.matrix, option._replace(loss=work.losses[option] / tokens / 2), arrays
