"""The answers that a model gave, on disk and within a cap. This module imports no MLX.

`answers/N.json` is the N-th: its last tokens, its sampling, and the names of the blocks with its hidden
states. `blocks/NAME` holds up to 32 rows of those, in bfloat16. A block is named by a digest of every token
up to its end, so a system prompt's are there once.
"""

import hashlib
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np

from paceline.engines.drafters.lookup import LEAD, Tokens
from paceline.engines.messages import Sampling

FORMAT_VERSION = 1
BLOCK = 32  # rows
MOST_ANSWERS = 4096
_MOST_TIMES = 8  # that repeats are counted to
_HELD_OUT = 8  # one prompt in so many is never trained on
_FILE_BYTES = 4096  # that a file takes at least


class Answer(msgspec.Struct, frozen=True, kw_only=True):
    version: int = FORMAT_VERSION
    number: int = 0
    key: str  # of all its tokens, and the taps
    held_out: bool
    first: int  # the position of `tokens[0]`, and of the first block
    prompt_size: int  # the position from which it is learnt: the answer's start, unless that is very long
    packed: bytes  # its tokens, as little-endian int32
    times: int = 1  # that it has been given
    sampling: Sampling
    taps: tuple[int, ...]  # none where nothing can be trained
    blocks: list[str]  # for every token but the last, which the model never read

    @property
    def tokens(self) -> Tokens:
        return np.frombuffer(self.packed, "<i4")

    @property
    def size(self) -> int:
        """The tokens that a drafter could have guessed."""
        return self.first + len(self.packed) // 4 - self.prompt_size - 1

    @property
    def with_lead(self) -> Tokens:
        return self.tokens[max(0, self.prompt_size - self.first - LEAD) :]

    def spans(self) -> Iterator[tuple[str, int, int]]:
        """Each block, with the positions that it covers."""
        end = self.first + len(self.tokens) - 1
        for index, name in enumerate(self.blocks):
            yield name, (start := self.first + index * BLOCK), min(start + BLOCK, end)


def describe(
    tokens: Sequence[int],
    prompt_size: int,
    sampling: Sampling,
    taps: tuple[int, ...],
    context: int,
    most: int,
) -> Answer:
    """Of at most `most` tokens of the answer, with `context` before them."""
    whole, learnt = np.array(tokens, np.int32), max(prompt_size, len(tokens) - most)
    first = max(0, learnt - context) // BLOCK * BLOCK
    digest, blocks = hashlib.blake2b(repr(taps).encode() + whole[:first].tobytes(), digest_size=12), []
    for start in range(first, len(whole) - 1, BLOCK):
        digest.update(whole[start : min(start + BLOCK, len(whole) - 1)].tobytes())
        blocks.append(digest.hexdigest())
    digest.update(whole[-1:].tobytes())
    return Answer(
        key=digest.hexdigest(),
        held_out=not hashlib.blake2b(whole[:prompt_size].tobytes()).digest()[0] % _HELD_OUT,
        first=first,
        prompt_size=learnt,
        packed=whole[first:].tobytes(),
        sampling=sampling,
        taps=taps,
        blocks=blocks if taps else [],
    )


def _read(file: Path) -> Answer | None:
    with suppress(OSError, ValueError, msgspec.DecodeError):
        answer = msgspec.json.decode(file.read_bytes(), type=Answer)
        blocks = -(-(len(answer.tokens) - 1) // BLOCK) if answer.taps else 0
        sound = answer.size > 0 and len(answer.blocks) == blocks and all(map(str.isalnum, answer.blocks))
        if sound and answer.version == FORMAT_VERSION and file.stem == str(answer.number):
            return answer
    return None


def read_answers(folder: Path) -> list[Answer]:
    """The oldest first. Any process may read while the worker writes."""
    found = map(_read, (folder / "answers").glob("*.json"))
    return sorted(filter(None, found), key=lambda answer: answer.number)


def block_file(folder: Path, name: str) -> Path:
    return folder / "blocks" / name


class Shelf:
    """The worker's side of the folder. One thread at a time changes it."""

    def __init__(self, folder: Path, most_bytes: int, hidden_size: int) -> None:
        """It removes what a crash left half written."""
        self._folder, self._most_bytes, self._hidden_size = folder, most_bytes, hidden_size
        self.answers: list[Answer] = []
        self.nbytes = self.damaged = self._latest = 0
        self.full = False  # the cap has cost an answer
        self._keys: set[str] = set()
        self._users: Counter[str] = Counter()
        for name in ("answers", "blocks"):
            (folder / name).mkdir(exist_ok=True)
        sizes = {file.name: file.stat().st_size for file in (folder / "blocks").iterdir()}
        for answer in read_answers(folder):
            self._latest = answer.number
            if all(sizes.get(name) == size for name, size in self._block_sizes(answer)):
                self._enter(answer)
        sound = {self._file(answer) for answer in self.answers}
        for file in {*(folder / "answers").iterdir()} - sound:
            self.damaged += file.suffix == ".json"
            file.unlink()
        for name in sizes.keys() - self._users.keys():
            block_file(folder, name).unlink()
        self._trim()

    def has(self, answer: Answer) -> bool:
        return answer.key in self._keys

    def has_block(self, name: str) -> bool:
        return name in self._users

    def _file(self, answer: Answer) -> Path:
        return self._folder / "answers" / f"{answer.number}.json"

    def _block_sizes(self, answer: Answer) -> Iterator[tuple[str, int]]:
        row = 2 * self._hidden_size * len(answer.taps)
        return ((name, (end - start) * row) for name, start, end in answer.spans())

    @staticmethod
    def _own_bytes(answer: Answer) -> int:
        return _FILE_BYTES + 2 * len(answer.packed) + 16 * len(answer.sampling.logit_bias)

    def _enter(self, answer: Answer) -> None:
        self.answers.append(answer)
        self._keys.add(answer.key)
        self.nbytes += self._own_bytes(answer)
        for name, size in self._block_sizes(answer):
            self._users[name] += 1
            self.nbytes += size * (self._users[name] == 1)

    def add(self, answer: Answer, blocks: Mapping[str, bytes], after: int = 0) -> None:
        """`blocks` are those that were not here. Its number comes after `after`. Raises OSError."""
        if self.has(answer):
            index = next(index for index, one in enumerate(self.answers) if one.key == answer.key)
            if (times := self.answers[index].times) < _MOST_TIMES:
                self.answers[index] = msgspec.structs.replace(self.answers[index], times=times + 1)
                self._write(self.answers[index])
            return
        if not all(name in blocks or name in self._users for name in answer.blocks):
            return
        self._latest = max(self._latest, after) + 1
        answer = msgspec.structs.replace(answer, number=self._latest)
        self._enter(answer)
        try:
            self._trim()
            if self.has(answer):
                for name, rows in blocks.items():
                    if not (file := block_file(self._folder, name)).exists():
                        file.write_bytes(rows)
                self._write(answer)
        except OSError:
            if self.has(answer):
                self._drop(len(self.answers) - 1)
            raise

    def _write(self, answer: Answer) -> None:
        (partial := self._folder / "answers" / "next").write_bytes(msgspec.json.encode(answer))
        partial.replace(self._file(answer))

    def _trim(self) -> None:
        """Any of the older half may go, so that some traffic of every age stays. Repeats stay longer."""
        while self.answers and (self.nbytes > self._most_bytes or len(self.answers) > MOST_ANSWERS):
            some = random.choices(range(max(len(self.answers) // 2, 1)), k=2)
            self._drop(min(some, key=lambda index: self.answers[index].times))
            self.full = True

    def _drop(self, index: int) -> None:
        answer = self.answers.pop(index)
        self._keys.discard(answer.key)
        self.nbytes -= self._own_bytes(answer)
        unused = []
        for name, size in self._block_sizes(answer):
            self._users[name] -= 1
            if not self._users[name]:
                del self._users[name]
                self.nbytes -= size
                unused.append(block_file(self._folder, name))
        for file in (self._file(answer), *unused):
            file.unlink(missing_ok=True)
