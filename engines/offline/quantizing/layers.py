"""The long pass: the text goes through each layer in turn, whose matrices are saved in a few forms."""

from collections.abc import Callable, Iterator, Sequence

import mlx.core as mx
import msgspec
import numpy as np

from paceline.engines.backends.protocol import Module
from paceline.engines.models.readers import Tensors
from paceline.engines.offline.quantizing.allocation import Option
from paceline.engines.offline.quantizing.balance import Link, find_links
from paceline.engines.offline.quantizing.effort import Effort
from paceline.engines.offline.quantizing.forms import LayerWork
from paceline.engines.offline.quantizing.job import Job
from paceline.engines.offline.quantizing.matrices import Matrices, Matrix, Use, result_of
from paceline.engines.offline.quantizing.moments import Gatherer
from paceline.engines.offline.quantizing.output import PARTS, Output
from paceline.engines.offline.quantizing.sensitivity import Sensitivity
from paceline.engines.offline.quantizing.walk import Call, Walk, finish, give_back

_TRIAL_TOKENS = 6
_OUTSIDE = "embedding and head"

Options = dict[str, list[Option]]


class Probed(msgspec.Struct):
    """What the probe has found, but for its arrays."""

    effort: Effort
    tokens: int
    uses: dict[str, float]
    wanted: Options  # with guessed losses


def stored_name(path: str, option: Option, part: str) -> str:
    return f"{path}.{part}@{option.bits}x{option.group}"


class LayerRun:
    """Every layer sees the original's activations, so its forms hold whatever the others end as."""

    def __init__(
        self,
        walk: Walk,
        matrices: Matrices,
        job: Job,
        output: Output,
        probed: Probed,
        arrays: Tensors,
        advance: Callable[[float, str], None],
    ) -> None:
        self._walk, self._matrices, self._output, self._probed = walk, matrices, output, probed
        self._sequences, self._advance = job.calibration[: probed.effort.sequences], advance
        self._found = {one.path: Sensitivity.of(one) for one in matrices.all()}
        for path, uses in probed.uses.items():
            self._found[path].uses = uses
        for key, array in arrays.items():
            path, _, name = key.rpartition(".")
            setattr(self._found[path], name, np.array(array))
        self._paths = {id(module): path for path, module in walk.source.language.named_modules()}
        self._names = {id(layer): f"layer {number}" for number, layer in enumerate(walk.layers, 1)}
        self._every = [*self._names.values(), _OUTSIDE]
        self._missing = {name for name in self._every if output.load(name, Options) is None}
        self._taken: set[str] = set()  # a matrix that layers share goes with the first

    def _listen(self, modules: Sequence[Module]) -> tuple[list[Matrix], list[Use]]:
        matrices, uses = self._matrices.among(modules), list[Use]()

        def hook(use: Use) -> mx.array:
            if not use.looks_up and use.matrix.least:
                uses.append(use)
            return result_of(use, self._walk.backend)

        for one in matrices:
            one.hook = hook
        return matrices, uses

    def _report(self, name: str) -> None:
        self._advance(self._every.index(name) / len(self._every), name)

    def _finish(self, name: str, matrices: list[Matrix], gatherer: Gatherer, links: list[Link]) -> None:
        own = [one for one in matrices if one.least and one.path not in self._taken]
        self._taken.update(one.path for one in own)
        for one in matrices:
            one.forget()
        if name not in self._missing:
            return
        work = LayerWork(own, self._found, self._probed.wanted, gatherer.by_path, self._walk.backend)
        for link in links:
            work.rescale(link)
        options, made = Options(), {f"{self._paths[id(module)]}.{key}": x for module, key, x in work.rescaled}
        for matrix, option, parts in work.forms(self._probed.effort.tries, self._probed.tokens):
            options.setdefault(matrix.path, []).append(option)
            made |= {stored_name(matrix.path, option, part): x for part, x in zip(PARTS, parts, strict=True)}
            self._report(name)
        self._output.save(name, options, made)

    def _visit(self, layer: Module, calls: Iterator[Call]) -> None:
        name, walk, gatherer, links = self._names[id(layer)], self._walk, Gatherer(), list[Link]()
        self._listen(layer.modules())
        finish(trial := next(calls))
        if name in self._missing and walk.owns(layer):
            links = find_links(layer, trial, self._matrices.among(layer.modules()), walk.backend)
        matrices, uses = self._listen(layer.modules())
        for call in calls:
            self._report(name)
            finish(call)
            if name in self._missing:
                gatherer.add(uses)
            uses.clear()
        if layer is walk.layers[0]:  # the embedding table has been read, and is large
            walk.reopen(walk.outside)
        self._finish(name, matrices, gatherer, links)

    def run(self) -> list[str]:
        """Returns the names of all that is saved."""
        if self._missing:
            (matrices, uses), gatherer = self._listen(self._walk.outside), Gatherer()
            for _ in self._walk.run([self._sequences[0][:_TRIAL_TOKENS], *self._sequences], self._visit):
                gatherer.add(uses)
                uses.clear()
            give_back()
            self._finish(_OUTSIDE, matrices, gatherer, [])
        return self._every
