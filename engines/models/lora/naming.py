"""From Hugging Face's layers to the library's, which a class's `sanitize` may rename, fuse, split or scale.

In place of each changed weight it is given matrices of codes. Where those come out tells where each row and
column of the weight goes, and so where those of the two factors must.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import mlx.core as mx
import numpy as np
import numpy.typing as npt
from mlx import nn

from paceline.engines.backends.hooks import replaced
from paceline.engines.models.base import some
from paceline.engines.models.lora.changes import Change, Reals
from paceline.engines.models.readers import Tensors
from paceline.engines.models.source import LIBRARY_ERRORS, Source
from paceline.engines.models.tensors import OLDER_NAMES, weight_files

Codes = npt.NDArray[np.int64]

_ENDS = re.compile(r"(embed_tokens|lm_head)\.weight$")


def short(name: str) -> str:
    """A language model's layer has the same name with and without a wrapper for images."""
    return name.removeprefix("language_model.")


def _older(name: str) -> str:
    for newer, older in OLDER_NAMES[:2]:
        name = re.sub(newer, older, name)
    return name


_SPELLINGS: tuple[Callable[[str], str], ...] = (
    str,
    _older,
    lambda name: short(_older(name)),
    lambda name: f"language_model.{name}",
    lambda name: name.removeprefix("transformer."),
)


class _Edges(NamedTuple):
    """Of one matrix that `sanitize` gives: two columns and a row. The last axis counts along them."""

    gains: list[Reals]
    codes: list[Codes]  # each [3, length]: the change's number from 1, and its row and column


def _shape(change: Change) -> tuple[int, ...]:
    return change.shape or (np.size(change.bias), 2)  # type: ignore[arg-type]


def _probe(kind: int, number: int, shape: tuple[int, ...]) -> mx.array:
    rows, columns = (mx.arange(size, dtype=mx.float32) for size in shape)
    return mx.broadcast_to((mx.array(1.0), mx.array(float(number)), rows[:, None], columns)[kind], shape)


def _edges(outputs: list[mx.array]) -> list[_Edges]:
    """For each matrix of a stack. The outputs are let go of one by one, since a stack of experts is large."""
    lines: list[list[Reals]] = []
    covered = None
    while outputs:
        whole = np.asarray(outputs.pop(0))
        whole = whole if whole.ndim == 3 else whole[None]
        covered = (whole[:, :, 0] != 0).argmax(axis=1) if covered is None else covered
        lines.append([whole[:, :, 0].copy(), whole[:, :, -1].copy(), whole[np.arange(len(whole)), covered]])
    gains = lines[0]
    codes = [
        np.rint(np.stack([one[at] for one in lines[1:]], axis=1) / np.where(gain, gain, 1)[:, None])
        for at, gain in enumerate(gains)
    ]
    return [
        _Edges([gain[index] for gain in gains], [code[index].astype(np.int64) for code in codes])
        for index in range(len(gains[0]))
    ]


def _gathered(edges: _Edges, changes: Mapping[str, Change], placed: Counter[str]) -> Change | None:
    """The change of one matrix. None if none of ours is in it."""
    (gain, last_gain, along), (first, last, across) = edges
    parts = []
    for number in np.unique(first[0][gain != 0]):
        name, rows = list(changes)[number - 1], np.flatnonzero((first[0] == number) & (gain != 0))
        change, (row, column) = changes[name], (1, 2)
        if turned := not np.array_equal(first[1, rows], last[1, rows]):
            change, (row, column) = change.turned(), (2, 1)
        alike = np.array_equal(first[[0, row]][:, rows], last[[0, row]][:, rows])
        alike &= all(np.ptp(line) == 0 for line in (first[column, rows], along, across[0], across[row]))
        if not alike or not np.array_equal(gain, last_gain):
            raise ValueError(f"the library rearranges {name} in a way that an adapter cannot follow")
        placed[name] += len(rows) * len(along)
        if not change.is_product:
            if turned or (gain != 1).any() or not np.array_equal(first[1], np.arange(_shape(change)[0])):
                raise ValueError(f"the library rearranges {name}, so only a plain LoRA can change it")
            return change
        assert change.a is not None and change.b is not None
        b = np.zeros((len(gain), change.b.shape[1]), np.float32)
        b[rows] = change.b[first[row, rows]] * gain[rows, None]
        parts.append((change.a[:, across[column]], b))
    return Change(np.vstack([a for a, _ in parts]), np.hstack([b for _, b in parts])) if parts else None


def _stacked(changes: Sequence[Change | None], shape: tuple[int, ...], name: str) -> Change:
    if not all(change is None or change.is_product for change in changes):
        raise ValueError(f"the library stacks {name}, so only a plain LoRA can change it")
    rank = max(len(change.a) for change in changes if change and change.a is not None)
    a = np.zeros((shape[0], rank, shape[2]), np.float32)
    b = np.zeros((*shape[:2], rank), np.float32)
    for index, change in enumerate(changes):
        if change and change.a is not None:
            a[index, : len(change.a)], b[index, :, : len(change.a)] = change.a, change.b
    return Change(a, b)


class Naming:
    def __init__(self, twin: Source, places: Container[str]) -> None:
        """`twin` is opened for this alone, since `sanitize` may change its model. `places` are `short`."""
        self._twin, self._places = twin, places

    def _surroundings(self) -> Iterator[Tensors]:
        """The other tensors, which `sanitize` may consult. Converted ones would make it do nothing."""
        if (stored := self._twin.stored) is not None:
            file = weight_files(self._twin.path, self._twin.config)[0]
            with file.open("rb") as stream:
                header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
            if (header.get("__metadata__") or {}).get("format") != "mlx":
                yield stored.tensors
        yield {}
        if stored is not None:  # a class may look for these to see whether they are tied
            yield {name: one for name, one in stored.tensors.items() if _ENDS.search(name)}

    def _sanitized(self, tensors: Tensors) -> Tensors:
        # It has run once already, and may have removed a module, such as a tied head.
        with replaced([(nn.Module, "pop", lambda module, name, *_: dict.pop(module, name, None))]):
            for model in (self._twin.whole, self._twin.language):
                tensors = getattr(model, "sanitize", dict)(tensors)
        # Only the codes are float32, so whatever is not holds none.
        return {
            short(name.removesuffix(".weight")): value
            for name, value in tensors.items()
            if name.endswith(".weight") and value.dtype == mx.float32 and value.ndim in (2, 3)
        }

    def _follow(
        self,
        changes: Mapping[str, Change],
        spell: Callable[[str], str],
        others: Tensors,
        turned: Container[str],
    ) -> tuple[dict[str, Change], list[str]]:
        """The changes by the library's names, and those that have found no place."""
        spelt, outputs = {spell(name) for name in changes}, []
        for kind in range(4):
            given = {
                name: mx.zeros(value.shape, mx.float16 if value.dtype == mx.float32 else value.dtype)
                for name, value in others.items()
                if name.rpartition(".")[0] not in spelt or name.endswith(".bias")
            }
            for number, (name, change) in enumerate(changes.items(), 1):
                probe = _probe(kind, number, _shape(change))
                given[f"{spell(name)}.weight"] = probe.T if name in turned else probe
            try:
                outputs.append(self._sanitized(given))
            except LIBRARY_ERRORS as error:
                raise ValueError(
                    "the library cannot translate its names without the rest of Hugging Face's checkpoint: "
                    "serve that one, with `quantize` if need be"
                ) from error
        found, placed = {}, Counter[str]()
        for place in [place for place in outputs[0] if place in self._places]:
            shape = outputs[0][place].shape
            own = [_gathered(one, changes, placed) for one in _edges([one.pop(place) for one in outputs])]
            if any(own):
                found[place] = own[0] if own[0] and len(shape) == 2 else _stacked(own, shape, place)
        return found, [name for name, change in changes.items() if placed[name] < np.prod(_shape(change))]

    def translate(self, changes: Mapping[str, Change], turned: Container[str] = ()) -> dict[str, Change]:
        """`turned` are those whose weights Hugging Face holds as [in, out]."""
        changes = {
            name: replace(one, weight=one.weight.T) if name in turned and one.weight is not None else one
            for name, one in changes.items()
        }
        fewest, refusal = list(changes), None
        for others in self._surroundings():
            for spell in _SPELLINGS:
                try:
                    found, lost = self._follow(changes, spell, others, turned)
                except ValueError as error:
                    refusal = refusal or error
                    continue
                if not lost:
                    return found
                fewest = min(fewest, lost, key=len)
        raise refusal if refusal and len(fewest) == len(changes) else ValueError(no_place(fewest))


def no_place(names: Sequence[str]) -> str:
    return f"the language model has no place for its {some(names, 1)}"
