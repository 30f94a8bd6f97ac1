"""The disk tier: one file an entry, in a folder for each set of weights, all under one cap.

Workers of several models share the cap. A file's modification time is when it was last used.
"""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Container, Iterable
from functools import partial
from pathlib import Path

from paceline.config.footprint import BACKLOG_BYTES
from paceline.engines.cache import entry as entries
from paceline.engines.cache.entry import FORMAT_VERSION, Entry
from paceline.engines.loop.prompt import Keys

_SUFFIX = ".prefix"
_SLOW_S = 2.0  # of waiting for the disk, before that is worth a warning
_STALLED_S = 10.0  # without finishing one file; well within the watchdog's time
_ABANDONED_S = 600  # a partial file this old has lost its writer


class DiskCache:
    def __init__(self, root: Path, identity: str, capacity: int, warn: Callable[[str], None]) -> None:
        self._root, self._capacity, self._warn = root, capacity, warn
        self._folder = root / f"v{FORMAT_VERSION}-{identity}"
        self._jobs: queue.Queue[Callable[[], None]] = queue.Queue()
        self._waiting: dict[str, tuple[Entry, int]] = {}  # to be written, with their sizes
        self._progress = threading.Condition()  # guards that, and tells of each file written
        self._stalled = False
        self.written = 0  # files, or attempts at one
        self._room = 0  # bytes that may be written before the folders are measured again
        self._failing = False
        self.names: set[str] = set()  # written or about to be; another worker may have removed some
        self._seen: dict[str, Keys] = {}  # the keys of those read or written
        try:
            self._make_folder()
            self.names = {file.stem for file in self._folder.glob(f"*{_SUFFIX}")}
        except OSError as error:
            self._fail(error)
        threading.Thread(target=self._work, name="disk-cache", daemon=True).start()

    def _make_folder(self) -> None:
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self._folder.chmod(0o700)  # this also fails on a folder that is someone else's

    def _fail(self, error: OSError) -> None:
        if not self._failing:
            self._warn(
                f"the disk cache in {self._root} cannot be written, so prefixes stay in memory only: {error}"
            )
        self._failing = True

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}{_SUFFIX}"

    def read(self, name: str) -> Entry | None:
        if name not in self.names:
            return None
        if waiting := self._waiting.get(name):
            return waiting[0]
        entry = None
        with contextlib.suppress(OSError):
            entry = entries.decode(f"{self._folder.name}/{name}", self._path(name).read_bytes())
        if entry is None:
            self._forget(name)  # so it is written anew
        else:
            self._seen[name] = entry.keys
        return entry

    def has(self, name: str) -> bool:
        """Whether it is written or about to be. A file may be deleted at any time."""
        if name in self.names and name not in self._waiting and not os.path.exists(self._path(name)):
            self._forget(name)
        return name in self.names

    def keys_of(self, name: str) -> Keys | None:
        """Of a block that is known to be sound. This reads nothing."""
        return self._seen.get(name) if self.has(name) else None

    def _forget(self, name: str) -> None:
        self.names.discard(name)
        self._seen.pop(name, None)

    def write(self, name: str, entry: Entry) -> None:
        """Returns at once. `catch_up` bounds the memory that waiting entries take."""
        size = entry.nbytes
        if size < self._capacity and not self._stalled:
            pieces = entries.pieces(f"{self._folder.name}/{name}", entry)
            with self._progress:
                self._waiting[name] = waiting = (entry, size)
            self.names.add(name)
            self._seen[name] = entry.keys
            self._jobs.put(partial(self._write, name, pieces, waiting))

    def catch_up(self, held: Container[str]) -> None:
        """Waits while too much is in memory only for the sake of being written: all that is not `held`."""
        warned = time.monotonic()
        with self._progress:
            while not self._stalled and self._backlog(held) > BACKLOG_BYTES:
                if not self._progress.wait(_STALLED_S):
                    self._stalled = True
                    self._warn(
                        f"the disk cache in {self._root} has stalled, so prefixes stay in memory only. "
                        "Check that disk"
                    )
                elif time.monotonic() - warned > _SLOW_S:  # the watchdog hears this too
                    self._warn(
                        f"answers are waiting for the disk cache in {self._root}, which is slow. Move it to "
                        "a faster disk, or turn it off"
                    )
                    warned = time.monotonic()

    def _backlog(self, held: Container[str]) -> int:
        return sum(size for name, (_, size) in self._waiting.items() if name not in held)

    def touch(self, names: Iterable[str]) -> None:
        """The last named are the last to go."""
        self._jobs.put(partial(self._touch, list(names)))

    def wait(self) -> None:
        self._jobs.join()

    def _work(self) -> None:
        while True:
            self._jobs.get()()
            self._jobs.task_done()

    def _touch(self, names: list[str]) -> None:
        for stamp, name in enumerate(names, time.time_ns()):
            with contextlib.suppress(OSError):
                os.utime(self._path(name), ns=(stamp, stamp))

    def _write(self, name: str, pieces: list[bytes | memoryview], waiting: tuple[Entry, int]) -> None:
        partial_file = self._folder / f"{name}.{os.getpid()}.partial"
        size = sum(len(piece) for piece in pieces) + 4
        try:
            self._make_folder()
            if size > self._room:
                self._make_room(size)
            with open(partial_file, "wb", opener=partial(os.open, mode=0o600)) as stream:
                stream.writelines(entries.checksummed(pieces))
            partial_file.replace(self._path(name))
            self._room -= size
            self._failing = False
        except OSError as error:
            self._forget(name)
            self._fail(error)
            with contextlib.suppress(OSError):
                partial_file.unlink()
        with self._progress:
            if self._waiting.get(name) is waiting:  # or a longer block of that name is waiting
                del self._waiting[name]
            self.written, self._stalled = self.written + 1, False
            self._progress.notify_all()

    def _make_room(self, needed: int) -> None:
        """Frees a little more than is needed, so that the folders are not measured for every file."""
        files = []
        for path in self._root.glob("v*-*/*"):
            with contextlib.suppress(OSError):
                status = path.stat()
                if path.suffix == _SUFFIX:
                    files.append((status.st_mtime_ns, status.st_size, path))
                elif path.suffix == ".partial" and time.time() - status.st_mtime > _ABANDONED_S:
                    path.unlink()
        self._room = max(needed, self._capacity // 32)
        excess = sum(size for _, size, _ in files) + self._room - self._capacity
        for _, size, path in sorted(files):
            if excess <= 0:
                break
            path.unlink(missing_ok=True)
            excess -= size
            if path.parent == self._folder and path.stem not in self._waiting:
                self._forget(path.stem)
