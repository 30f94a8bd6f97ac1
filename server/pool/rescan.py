"""Keeps the catalog in step with the disk, without the event loop ever waiting for a disk."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from paceline.server.pool.catalog import Catalog
from paceline.server.pool.entry import Entry

log = logging.getLogger(__name__)

_EVERY_S = 1.0
_PATIENCE_S = 2.0  # then requests go on with what is known, so a stalled disk holds up only its own models


class Rescanner:
    def __init__(self, catalog: Catalog, adopted: Callable[[Catalog], None]) -> None:
        """`adopted` is called after each scan, with the catalog that was replaced."""
        self.catalog = catalog
        self._adopted = adopted
        self._thread = ThreadPoolExecutor(1, "rescan")  # of its own: it must not queue behind tokenising
        self._task: asyncio.Task[None] | None = None
        self._began = self._scanned = 0.0
        self._turn = asyncio.Lock()

    async def refresh(self, watched: Sequence[Entry]) -> None:
        """All folders are scanned at most once a second, or at once if one of `watched` has changed."""
        if self._task is None or self._task.done():
            self._task, self._began = asyncio.create_task(self._scan(watched)), time.monotonic()
        if (left := self._began + _PATIENCE_S - time.monotonic()) > 0:
            await asyncio.wait([self._task], timeout=left)

    async def _scan(self, watched: Sequence[Entry]) -> None:
        def look(old: Catalog) -> Catalog:
            due = time.monotonic() >= self._scanned + _EVERY_S or old.announced
            return old.rescanned(watched) if due or any(entry.outdated() for entry in watched) else old

        try:
            await self.change(look)
        except Exception:
            log.exception("The models' folders could not be scanned")

    async def change(self, make: Callable[[Catalog], Catalog]) -> None:
        """`make` runs in the thread, and nothing else changes the catalog meanwhile."""
        async with self._turn:
            old = self.catalog
            self.catalog = await asyncio.get_running_loop().run_in_executor(self._thread, make, old)
            if self.catalog is not old:
                self._scanned = time.monotonic()
                self._adopted(old)
