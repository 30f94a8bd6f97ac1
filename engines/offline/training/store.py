"""The target's answers and features on disk. Both only grow, so a killed run loses its last entry at most.

Features are a file of bfloat16 rows, [rows, taps, hidden], numbered as in a `Tree`: what sequences begin
with in common is stored once. Only the tokens, 4 bytes a row, stay in memory.
"""

import fcntl
import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Protocol

import mlx.core as mx
import numpy as np

from paceline.engines.models.base import FINAL
from paceline.engines.offline.training.job import Group, TrainingError
from paceline.engines.offline.training.tree import Ints, Route, Tree, last_row, length

FORMAT = "v1"
_WRITTEN_ROWS = 1024  # at a time


@dataclass(frozen=True, slots=True)
class Example:
    key: str
    route: Route  # of every token but the last, which the target never read
    last: int
    prompt_size: int
    group: Group | None
    first: int = 0  # the tokens and rows before this position are not known

    @property
    def size(self) -> int:
        return length(self.route) + 1

    @property
    def anchors(self) -> range:
        """The positions that a round can start from: the answer's tokens, except its last."""
        return range(self.prompt_size, self.size - 1)


class Examples(Protocol):
    def tokens(self, example: Example) -> Ints: ...

    def read(self, rows: Ints) -> mx.array:
        """The wanted taps side by side: [rows, taps * hidden], bfloat16."""


def _read_log(path: Path) -> Iterator[Any]:
    """Cuts the file off at an entry that was not written whole."""
    with path.open("a+b") as stream:
        stream.seek(good := 0)
        for line in stream:
            try:
                entry = json.loads(line if line.endswith(b"\n") else b"")
            except ValueError:
                break
            yield entry
            good += len(line)
        stream.truncate(good)


def _append(path: Path, entry: object) -> None:
    with path.open("a") as stream:
        stream.write(json.dumps(entry, separators=(",", ":")) + "\n")


class Store:
    def __init__(self, folder: Path, taps: Sequence[int], hidden_size: int) -> None:
        self.folder, self.hidden_size = folder, hidden_size
        self.answers = {
            key: np.array(tokens, np.int32) for key, tokens in _read_log(folder / "answers.jsonl")
        }

        # The final state is always kept, so that an MTP head can use the features of a DFlash drafter.
        earlier = ([*map(int, one.name.split("_")[1:])] for one in sorted(folder.glob("features_*")))
        self.taps = next((one for one in earlier if {*one} >= {*taps}), [*dict.fromkeys([*taps, FINAL])])
        self._wanted = [self.taps.index(tap) for tap in taps]
        self.row_bytes = 2 * hidden_size * len(self.taps)
        self._features = folder / "_".join(["features", *map(str, self.taps)])
        self._features.mkdir(exist_ok=True)
        self._rows, self._index = self._features / "rows.bin", self._features / "index.jsonl"

        self.tree = Tree()
        for after, tokens in _read_log(self._index):
            self.tree.grow(after, np.array(tokens, np.int32))
        with self._rows.open("ab") as stream:
            if stream.tell() < self.tree.size * self.row_bytes:  # a power cut: the index got ahead
                self.tree = Tree()
                self._index.write_text("")
            stream.truncate(self.tree.size * self.row_bytes)

    def add_answer(self, key: str, tokens: list[int]) -> None:
        _append(self.folder / "answers.jsonl", [key, tokens])
        self.answers[key] = np.array(tokens, np.int32)

    def add_features(self, tokens: Ints, features: Callable[[int, int], mx.array]) -> None:
        """`features` gives the bfloat16 rows between two positions. It is asked only for those not here."""
        route = self.tree.match(tokens)
        if (known := length(route)) == len(tokens):
            return
        with self._rows.open("ab") as stream:
            for start in range(known, len(tokens), _WRITTEN_ROWS):
                made = features(start, min(start + _WRITTEN_ROWS, len(tokens)))
                stream.write(np.array(made.view(mx.uint16)).tobytes())
        _append(self._index, [last_row(route), tokens[known:].tolist()])
        self.tree.grow(last_row(route), tokens[known:])

    def example(self, key: str, prompt: Ints, group: Group | None) -> Example | None:
        """None unless its answer and all its features are here."""
        if (answer := self.answers.get(key)) is None:
            return None
        read = np.concatenate([prompt, answer[:-1]])
        route = self.tree.match(read)
        return (
            Example(key, route, int(answer[-1]), len(prompt), group) if length(route) == len(read) else None
        )

    def tokens(self, example: Example) -> Ints:
        return np.append(self.tree.tokens(example.route), np.int32(example.last))

    def read(self, rows: Ints) -> mx.array:
        found = np.empty((len(rows), len(self.taps), self.hidden_size), np.uint16)
        edges = [0, *(np.flatnonzero(np.diff(rows) != 1) + 1).tolist(), len(rows)]
        with self._rows.open("rb") as stream:
            for start, end in pairwise(edges):
                stream.seek(int(rows[start]) * self.row_bytes)
                stream.readinto(found[start:end].data)
        return mx.array(found.take(self._wanted, axis=1).reshape(len(rows), -1)).view(mx.bfloat16)

    def drop_features(self) -> None:
        shutil.rmtree(self._features)


@contextmanager
def open_store(folder: Path, taps: Sequence[int], hidden_size: int) -> Iterator[Store]:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TrainingError(f"another `paceline train` is working on this model, in {folder}") from None
        yield Store(folder, taps, hidden_size)
