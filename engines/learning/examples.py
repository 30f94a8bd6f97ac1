"""Kept answers, in the terms of `offline.training`: numbered rows of hidden states."""

from collections.abc import Sequence
from pathlib import Path

import mlx.core as mx
import numpy as np

from paceline.engines.learning.answers import BLOCK, Answer, block_file
from paceline.engines.messages import Sampling
from paceline.engines.offline.training.store import Example
from paceline.engines.offline.training.tree import Ints


class KeptExamples:
    """The worker may drop an answer at any time. Reading its rows then raises FileNotFoundError."""

    def __init__(self, folder: Path, width: int) -> None:
        """`width` is that of a row: the taps side by side."""
        self._folder, self._width = folder, width
        self._answers: dict[str, Answer] = {}
        self._numbers: dict[str, int] = {}
        self._names: list[str] = []

    def of(self, answers: Sequence[Answer]) -> list[Example]:
        return [self._example(answer) for answer in answers]

    def _example(self, answer: Answer) -> Example:
        self._answers[answer.key] = answer
        route: list[tuple[int, int]] = []
        for name, start, end in answer.spans():
            if name not in self._numbers:
                self._numbers[name] = len(self._names)
                self._names.append(name)
            first = self._numbers[name] * BLOCK
            last = first + end - start
            route.append((route.pop()[0] if route and route[-1][1] == first else first, last))
        unkept = [(-answer.first, 0)] if answer.first else []
        return Example(
            answer.key, (*unkept, *route), int(answer.tokens[-1]), answer.prompt_size, None, answer.first
        )

    def sampling(self, example: Example) -> Sampling:
        return self._answers[example.key].sampling

    def tokens(self, example: Example) -> Ints:
        return np.pad(self._answers[example.key].tokens, (example.first, 0))

    def read(self, rows: Ints) -> mx.array:
        found, blocks = np.empty((len(rows), self._width), np.uint16), rows // BLOCK
        for number in np.unique(blocks):
            stored = np.fromfile(block_file(self._folder, self._names[number]), np.uint16)
            found[blocks == number] = stored.reshape(-1, self._width)[rows[blocks == number] % BLOCK]
        return mx.array(found).view(mx.bfloat16)
