"""Finding, restoring and keeping the longest computed prefix of a sequence.

Attention entries are held in blocks that never change, so prefixes that agree share them. A block is named
by a digest of everything up to and including its first token; where two prefixes part inside a block,
the second simply begins a block of its own there. That makes a radix tree out of a flat table, which
is the same in memory and on disk.

Each owner of state has such a tree: the target's full-attention layers, its sliding layers, and each drafter.
A sliding layer needs only the blocks of its last window, so its tree may have gaps.

Opaque state, such as a recurrence's, cannot be cut to a length. A model that has some resumes only at a
snapshot, or at the very end of a recent request.
"""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from paceline.config.footprint import WINDOW_STEP
from paceline.engines.cache.disk import DiskCache
from paceline.engines.cache.entry import Entry
from paceline.engines.cache.memory import MemoryCache, Spare
from paceline.engines.drafters.base import Drafter
from paceline.engines.loop.prompt import Keys
from paceline.engines.loop.state import TARGET, WINDOW, SequenceState
from paceline.engines.models.state import Piece, window_start
from paceline.engines.models.target import Target

_BLOCK = WINDOW_STEP  # tokens
_WORTH_WRITING = 128  # tokens since the last snapshot on disk; fewer are quicker to compute than to store


def _common(one: Keys, other: Keys) -> int:
    size = min(len(one), len(other))
    differing = np.flatnonzero(one[:size] != other[:size])
    return int(differing[0]) if differing.size else size


class _Digests:
    """Of ever longer prefixes."""

    def __init__(self, keys: Keys, owner: str) -> None:
        self._keys, self._done, self._hash = keys, 0, hashlib.blake2b(f"{owner}\0".encode(), digest_size=16)

    def of(self, length: int) -> str:
        self._hash.update(self._keys[self._done : length].tobytes())
        self._done = length
        return self._hash.hexdigest()


def _snapshot_names(keys: Keys, lengths: Iterable[int]) -> dict[int, str]:
    digests = _Digests(keys, TARGET)
    return {length: f"{length}-{digests.of(length)}" for length in sorted(lengths)}


class _Link(NamedTuple):
    name: str
    entry: Entry
    start: int
    end: int  # of the part that matches
    held: bool = True  # if not, memory has no room for it: `entry` has its keys alone, and the disk the rest


class _Gone(Exception):
    """A file was deleted in the middle of a restore."""


def _end(links: Sequence[_Link], start: int = 0) -> int:
    return links[-1].end if links else start


def _piece(link: _Link, entry: Entry, start: int, end: int) -> Piece:
    first, last = max(start - link.start, 0), min(end, link.end) - link.start
    return entry.arrays if last - first == len(entry.keys) else [array[first:last] for array in entry.arrays]


def _deepest_first(links: Iterable[_Link]) -> dict[str, Entry]:
    return {link.name: link.entry for link in sorted(links, key=lambda link: -link.start) if link.held}


class PrefixCache:
    def __init__(
        self, target: Target, drafters: Sequence[Drafter], budget: int, disk: DiskCache | None
    ) -> None:
        self._target, self._drafters, self.disk = target, drafters, disk
        self._owners = [TARGET, *(drafter.identity for drafter in drafters if drafter.taps)]
        self._size = target.state_size
        self._token_bytes = self._size.token + sum(drafter.token_bytes for drafter in drafters)
        self.memory = MemoryCache(budget, self._let_disk_catch_up)

    @property
    def nbytes(self) -> int:
        return self.memory.nbytes

    def _let_disk_catch_up(self) -> None:
        if self.disk:
            self.disk.catch_up(self.memory)

    def _walk(self, owner: str, keys: Keys, start: int = 0, *, disk: bool) -> list[_Link]:
        """Claims the blocks in memory; with `disk`, also those that it reads, while there is room."""
        links, digests = [], _Digests(keys, owner)
        while start < len(keys):
            held = True
            if entry := self.memory.get(name := digests.of(start + 1)):
                self.memory.use(name)
            elif disk and self.disk and (entry := self.disk.read(name)):
                held = self.memory.claim(name, entry.nbytes, over_spares=False)
                entry = entry if held else Entry(entry.keys, [])
            if entry is None or not (size := _common(entry.keys, keys[start:])):
                break
            links.append(_Link(name, entry, start, start := start + size, held))
        return links

    def _window_start(self, length: int) -> int:
        return window_start(length, self._size.window) if self._size.window else length

    def _last_window(self, keys: Keys) -> tuple[int, list[_Link]]:
        """The longest prefix for which the sliding layers' blocks are there, and those."""
        while True:
            start = self._window_start(len(keys))
            links = self._walk(WINDOW, keys, start, disk=True)
            if _end(links, start) == len(keys):
                return len(keys), links
            keys = keys[: _end(links, start)]

    def _snapshots(self, keys: Keys, *, disk: bool) -> Iterator[tuple[int, str]]:
        """Those of prefixes of `keys`, the longest first."""
        known = self.memory.entries.keys() | (self.disk.names.copy() if disk and self.disk else set())
        lengths = {
            int(head) for name in known if (head := name.partition("-")[0]) != name and head.isdecimal()
        }
        names = _snapshot_names(keys, (length for length in lengths if length <= len(keys)))
        return ((length, name) for length, name in reversed(names.items()) if name in known)

    def probe(self, keys: Keys) -> int:
        """About how many tokens match."""
        start, digests = 0, _Digests(keys, TARGET)
        while start < len(keys) and (entry := self.memory.get(digests.of(start + 1))):
            if not (size := _common(entry.keys, keys[start:])):
                break
            start += size
        # A block begins at each multiple of its size, so the files' names tell enough.
        while self.disk and (edge := -(-start // _BLOCK) * _BLOCK) < len(keys):
            if digests.of(edge + 1) not in self.disk.names:
                break
            start = edge + 1
        return start

    def probe_resumable(self, keys: Keys) -> int:
        """About how many tokens `restore` would give. Opaque layers make that fewer than match."""
        matching = self.probe(keys)
        if not self._size.fixed:
            return matching
        ends = [len(one.keys) for one in self.memory.spares if _common(one.keys, keys) == len(one.keys)]
        snapshot = next((length for length, _ in self._snapshots(keys, disk=True)), 0)
        return max([min(snapshot, matching), *ends])

    def restore(self, keys: Keys) -> tuple[SequenceState, int]:
        """The state of the longest prefix that leaves a token to compute; and how many tokens match."""
        while True:
            try:
                return self._restore(keys[:-1])
            except _Gone:  # the disk has forgotten it, so the next try stops short of it
                self.memory.hold({})

    def _restore(self, keys: Keys) -> tuple[SequenceState, int]:
        shared, chains = len(keys), {}
        for owner in self._owners:  # without its features, a drafter would be blind
            chains[owner] = self._walk(owner, keys[:shared], disk=True)
            shared = _end(chains[owner])
        length, window, used = self._resumable(keys[:shared])
        state, ready = self._take_spare(keys, length)
        if not ready:
            for owner, links in chains.items():
                self._fill(state, owner, links, state.length, length)
            state.target.restore(length, [], [array for entry in used.values() for array in entry.arrays])
            state.target.restore_window(self._window_start(length), [])
            self._fill(state, WINDOW, window, 0, length)
        for name, snapshot in used.items():
            if self.disk and length - self._last_written(keys[:length], self.disk) >= _WORTH_WRITING:
                self.disk.write(name, snapshot)
        self._hold(used | _deepest_first([*window, *(link for links in chains.values() for link in links)]))
        return state, shared

    def _fill(self, state: SequenceState, owner: str, links: list[_Link], start: int, end: int) -> None:
        """Blocks that memory does not hold pass through it one at a time."""
        needed = (link for link in links if max(start, link.start) < min(end, link.end))
        for held, run in itertools.groupby(needed, lambda link: link.held):
            if held:
                state.extend(owner, [_piece(link, link.entry, start, end) for link in run])
                continue
            for link in run:
                entry = self.disk.read(link.name) if self.disk else None
                if entry is None or not np.array_equal(entry.keys, link.entry.keys):
                    raise _Gone
                state.extend(owner, [_piece(link, entry, start, end)])
                mx.eval(state.target.entries(sliding=owner == WINDOW))

    def _last_written(self, keys: Keys, disk: DiskCache) -> int:
        """The length of the longest prefix that has a snapshot on disk."""
        return next((length for length, name in self._snapshots(keys, disk=True) if disk.has(name)), 0)

    def _resumable(self, keys: Keys) -> tuple[int, list[_Link], dict[str, Entry]]:
        """The longest length at which every layer can resume, with its window and its snapshot."""
        if not self._size.fixed:
            return *self._last_window(keys), {}
        for length, name in self._snapshots(keys, disk=True):
            reach, window = self._last_window(keys[:length])
            if reach == length and (
                snapshot := self.memory.get(name) or (self.disk and self.disk.read(name))
            ):
                return length, window, {name: snapshot}
        return 0, [], {}

    def _stands_alone(self, state: SequenceState, length: int) -> bool:
        """Whether it can go on from that length with nothing restored."""
        whole = length == state.length or not self._size.fixed
        return whole and state.target.start <= self._window_start(length)

    def _take_spare(self, keys: Keys, restorable: int) -> tuple[SequenceState, bool]:
        """The state that has most of the prefix, cut to that; and whether it needs nothing restored."""
        best = (0, not restorable, -1)
        for index, spare in enumerate(self.memory.spares):
            common = _common(spare.keys, keys)
            # An agent's next turn holds the whole answer, its thinking too, and so may pass every snapshot.
            ready = common >= restorable and self._stands_alone(spare.state, common)
            useful = common if ready else min(common, restorable)
            if 2 * useful > len(spare.keys):  # a short request must not hold on to a long one's buffers
                best = max(best, (useful, ready, index))
        length, ready, index = best
        if index < 0:
            return SequenceState(self._target, self._drafters), ready
        state = self.memory.spares.pop(index).state
        state.rewind(length)
        return state, ready

    def _store(
        self, owner: str, keys: Keys, state: SequenceState, start: int, fits: int, disk: DiskCache | None
    ) -> tuple[list[_Link], int]:
        """An owner's blocks from `start`, as far as `fits`; and how far they were there already.

        The disk gets those beyond, too.
        """
        links = self._walk(owner, keys, start, disk=False)
        found = start = _end(links, start)
        digests = _Digests(keys, owner)
        while start < len(keys) and (start < fits or disk):
            stop = min(len(keys), (start // _BLOCK + 1) * _BLOCK)
            name = digests.of(start + 1)
            stored = disk.keys_of(name) if disk else None
            same = 0 if stored is None else _common(stored, keys[start:stop])
            if same and stop > fits:  # or each turn would write again all that memory cannot hold
                found, start = start + same if found == start else found, start + same
                continue
            entry = Entry(keys[start:stop].copy(), state.read(owner, start, stop))
            if stop <= fits and not self.memory.claim(name, entry.nbytes, over_spares=True):
                fits = start
            mx.eval(entry.arrays)
            if disk and same < stop - start:
                disk.write(name, entry)
                disk.catch_up(self.memory)
            if stop <= fits:
                links.append(_Link(name, entry, start, stop))
            start = stop
        return links, found

    def _store_window(
        self, keys: Keys, state: SequenceState, start: int, disk: DiskCache | None
    ) -> list[_Link]:
        """The sliding layers' entries for one block of tokens."""
        return self._store(WINDOW, keys[: start + _BLOCK], state, start, start + _BLOCK, disk)[0]

    def save_passing(self, keys: Keys, state: SequenceState, marks: Sequence[int]) -> None:
        """The entries that the sliding layers are about to drop.

        Those in the window of a mark are kept as any others. The rest only fill spare memory, and go first.
        """
        for start in range(state.target.start, state.target.next_start, _BLOCK):
            if any(self._window_start(mark - 1) <= start < mark for mark in marks):
                self._hold(_deepest_first(self._store_window(keys, state, start, self.disk)))
            elif self.nbytes + _BLOCK * (self._size.window_token + keys.itemsize) <= self.memory.budget:
                self.memory.hold_loosely(_deepest_first(self._store_window(keys, state, start, None)))

    def save(
        self, keys: Keys, state: SequenceState, snapshots: Mapping[int, list[mx.array]], *, keep: bool
    ) -> None:
        """`keys` are those that the state has computed. With `keep`, the caller gives the state up."""
        end = max(snapshots, default=0) if self._size.fixed else len(keys)
        starts = range(state.target.start, end if self._size.window else 0, _BLOCK)
        links = [link for start in starts for link in self._store_window(keys[:end], state, start, self.disk)]
        room = self.memory.budget - self._size.fixed - sum(link.entry.nbytes for link in links)
        fits, found = room // (self._token_bytes + len(self._owners) * keys.itemsize), end
        for owner in self._owners:
            own, had = self._store(owner, keys[:end], state, 0, fits, self.disk)
            links, found = links + own, min(found, had)
        states, written = {}, 0
        for length, name in _snapshot_names(keys, snapshots).items():
            states[name] = entry = Entry(keys[:0].copy(), snapshots[length])
            mx.eval(entry.arrays)
            if self.disk:
                # One past the blocks that were found has not been read, and may be damaged as they were.
                written = max(written, self._last_written(keys[: min(length, found)], self.disk))
                if length - written >= _WORTH_WRITING:
                    self.disk.write(name, entry)
                    written = length
        if keep and len(keys) >= _BLOCK:
            window = (len(keys) - state.target.start) * self._size.window_token
            self.memory.add_spare(
                Spare(keys, state, len(keys) * self._token_bytes + window + self._size.fixed)
            )
        self._hold(dict(reversed(states.items())) | _deepest_first(links))

    def _hold(self, entries: dict[str, Entry]) -> None:
        if self.disk:
            for name, entry in reversed(entries.items()):
                # Its file was deleted, or it was first kept in passing.
                if len(entry.keys) and not self.disk.has(name):
                    self.disk.write(name, entry)
            self.disk.touch(entries)
        self.memory.hold(entries)
