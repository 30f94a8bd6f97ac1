"""What a drafter keeps of the target's hidden states: one projected row for each token.

That is all a parked drafter holds. Its keys and values can be derived from it at any time.
"""

from bisect import bisect_right
from collections.abc import Callable

import mlx.core as mx

from paceline.engines.models.base import join, rows_of

# Projecting is put off, so that it delays no first token and reads its weights once for many rows.
_DEFERRED_BYTES = 2**26
_PIECES = 64  # small arrays are merged at this count: Metal has a limited number of buffers


class Features:
    def __init__(self, project: Callable[[mx.array], mx.array]) -> None:
        """`project` takes the taps side by side, [T, taps * H], to [T, H]."""
        self.project = project
        self.length = 0
        self._deferred: list[list[mx.array]] = []
        self._deferred_bytes = 0
        self._chunks: list[mx.array] = []
        self._ends: list[int] = [0]  # chunk i holds the rows from _ends[i] to _ends[i + 1]
        self._loose = 0  # how many of the last chunks have not been merged

    def add(self, taps: list[mx.array]) -> None:
        self.length += taps[0].shape[0]
        self._deferred.append(taps)
        self._deferred_bytes += taps[0].nbytes * len(taps)
        if len(self._deferred) >= _PIECES or self._deferred_bytes >= _DEFERRED_BYTES:
            self._settle()
            mx.async_eval(self._chunks[-1])

    def extend(self, rows: mx.array) -> None:
        """Appends rows that are already projected."""
        self._settle()
        self.length += rows.shape[0]
        self._chunks.append(rows)
        self._ends.append(self.length)
        self._loose = 0

    def _settle(self) -> None:
        if not self._deferred:
            return
        taps = [join(pieces) for pieces in zip(*self._deferred, strict=True)]
        self._chunks.append(self.project(taps[0] if len(taps) == 1 else mx.concatenate(taps, axis=1)))
        self._ends.append(self.length)
        self._deferred, self._deferred_bytes = [], 0
        self._loose += 1
        if self._loose == _PIECES:
            self._chunks[-_PIECES:] = [join(self._chunks[-_PIECES:])]
            del self._ends[-_PIECES:-1]
            self._loose = 0

    def rows(self, start: int, end: int) -> mx.array:
        self._settle()
        index, pieces = bisect_right(self._ends, start) - 1, []
        while start < end:
            size = min(end, self._ends[index + 1]) - start
            pieces.append(rows_of(self._chunks[index], start - self._ends[index], size))
            start, index = start + size, index + 1
        return join(pieces)

    def copy(self, start: int, end: int) -> mx.array:
        """Unlike `rows`, it keeps no larger array alive."""
        return mx.contiguous(self.rows(start, end))

    def rewind(self, length: int) -> None:
        self._settle()
        whole = bisect_right(self._ends, length) - 1
        part = self._chunks[whole][: length - self._ends[whole]] if length > self._ends[whole] else None
        del self._chunks[whole:], self._ends[whole + 1 :]
        self.length, self._loose = self._ends[-1], 0
        if part is not None:
            self.extend(part)
