"""A prompt with its images expanded: its tokens, their positions, and their keys in the prefix cache."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import mlx.core as mx
import numpy as np
import numpy.typing as npt
from PIL import Image

from paceline.engines.loop.errors import RequestError
from paceline.engines.messages import Request
from paceline.engines.models.base import Feed
from paceline.engines.models.decoder import ImageError, ImageFile
from paceline.engines.models.lora.rows import Adapter
from paceline.engines.models.state import ModelState
from paceline.engines.models.target import Target
from paceline.engines.models.tower import Rows
from paceline.engines.models.vision import Layout, Vision

Keys = npt.NDArray[np.int64]


def keys_under(adapter: Adapter | None, keys: Keys) -> Keys:
    """Prefixes that differ in their first key share nothing, so that one holds the adapter's digest."""
    if adapter is None:
        return keys
    digest = hashlib.blake2b(adapter.digest + keys[:1].tobytes(), digest_size=8).digest()
    return np.concatenate([np.array([-1 - (int.from_bytes(digest) >> 1)], np.int64), keys[1:]])


@dataclass
class _Placed:
    start: int
    end: int
    file: ImageFile
    layout: Layout
    rows: Rows | None = None  # while a prefill is inside it


class Prompt:
    def __init__(
        self, request: Request, target: Target, images: Sequence[tuple[ImageFile, Layout]] = ()
    ) -> None:
        """`images` are the request's own, as `Arrival` has laid them out."""
        self._target = target
        self.adapter = None if request.adapter is None else target.adapters.get(request.adapter)
        if request.adapter is not None and self.adapter is None:
            raise RequestError(
                f"This model has no adapter named {request.adapter}. Check the model's name in the request."
            )
        self.tokens = request.prompt
        self.marks = list(request.marks)
        self.shift = 0  # a later token's position minus its index: an image takes fewer positions than tokens
        self.kept = request.sparse.kept if request.sparse and not images else None
        self.skipped = 0
        self._places: npt.NDArray[np.int32] | None = None  # of the kept tokens, in the whole prompt
        self._placed: list[_Placed] = []
        self._runs: list[range] = []  # of tokens that see each other both ways
        self._grid: npt.NDArray[np.int32] | None = None  # [3, len(tokens)]
        self._decoding: tuple[_Placed, Future[Image.Image]] | None = None  # only one is held as pixels
        if images:
            assert target.vision is not None
            self._expand(request, images, target.vision)
            self._position(target.vision)
        self.keys: Keys = np.array(self.tokens, np.int64)
        if self.kept and self.kept != ((0, len(self.tokens)),):
            self._thin(np.concatenate([np.arange(*span, dtype=np.int32) for span in self.kept]))
        for placed in self._placed:  # negative, so no text can have the same key
            self.keys[placed.start : placed.end] = -1 - (int.from_bytes(placed.file.digest[:8]) >> 1)
        self.keys = keys_under(self.adapter, self.keys)

    def _thin(self, places: npt.NDArray[np.int32]) -> None:
        """From the first gap on, a key also holds its place, so no prompt that is read whole can match it."""
        self._places, self.skipped = places, len(self.tokens) - len(places)
        # A forward that runs for each sequence may take a position for an index into its cache.
        self.shift = self.skipped if self._target.packed_everywhere else 0
        self.tokens, self.marks = self.keys[places].tolist(), np.searchsorted(places, self.marks).tolist()
        self.keys = self.keys[places] + (
            np.where(places > np.arange(len(places)), places, 0).astype(np.int64) << 32
        )

    def reached(self, done: int) -> int:
        """How far into the whole prompt so many of its tokens go."""
        done = min(done, len(self.tokens))
        return done if self._places is None or not done else int(self._places[done - 1]) + 1

    def _expand(self, request: Request, images: Sequence[tuple[ImageFile, Layout]], vision: Vision) -> None:
        places = [index for index, token in enumerate(request.prompt) if token == vision.image_token]
        self.tokens, done = [], 0
        space: list[int] = []  # that the last image left
        grown = []  # for the text before each image, and after the last
        for place, (file, layout) in zip(places, images, strict=True):
            text = vision.join(space, request.prompt[done:place])
            grown.append(len(self.tokens) + len(text) - place)
            self.tokens += vision.join(text, layout.before)
            self._placed.append(
                _Placed(len(self.tokens), len(self.tokens) + len(layout.tokens), file, layout)
            )
            self.tokens += layout.tokens
            space, done = layout.after, place + 1
        self.tokens += vision.join(space, request.prompt[done:])
        grown.append(len(self.tokens) - len(request.prompt))
        self.marks = [mark + grown[sum(place < mark for place in places)] for mark in request.marks]

    def _position(self, vision: Vision) -> None:
        grid = np.tile(np.arange(len(self.tokens), dtype=np.int32), (3, 1))
        for placed in self._placed:
            if placed.layout.grid is not None:
                lost = placed.end - placed.start - int(placed.layout.grid.max()) - 1
                grid[:, placed.start : placed.end] = grid[0, placed.start] + placed.layout.grid
                grid[:, placed.end :] -= lost
                self._grid, self.shift = grid, self.shift - lost
            if vision.mutual:
                filled = np.equal(placed.layout.tokens, vision.filled)
                edges = placed.start + np.flatnonzero(np.diff(filled, prepend=False, append=False))
                self._runs += map(range, edges[::2], edges[1::2])

    @property
    def last_marks(self) -> list[int]:
        """The lengths at which a later prompt is most likely to resume."""
        return sorted(self.marks)[-3:] or [len(self.tokens) - 1]

    def decoding_bytes(self, done: int) -> int:
        """The most that decoding may still take, once so many tokens are computed."""
        return max((one.file.decoding_bytes for one in self._placed if done < one.end), default=0)

    def _unseen(self, done: int) -> list[_Placed]:
        return [one for one in self._placed if one.rows is None and done < one.end]

    def awaited(self, done: int | None) -> Future[Image.Image] | None:
        """The decoding that the next chunk must wait for. Raises RequestError if one has failed.

        `done` is None before the first chunk. That waits until every file has proved sound, so that a
        damaged one is refused before the answer begins.
        """
        while self._placed:
            if self._decoding is not None:
                if not self._decoding[1].done():
                    return self._decoding[1]
                if isinstance(error := self._decoding[1].exception(), ImageError):
                    raise RequestError(str(error))
            if done is None:  # backwards, which leaves the pixels of the first in hand
                wanted = [one for one in reversed(self._placed) if not one.file.sound]
            else:
                wanted = self._unseen(done)
            if not wanted or (self._decoding is not None and self._decoding[0] is wanted[0]):
                if not wanted and done is not None:
                    self._decoding = None
                break
            self._pixels(wanted[0])
        return None

    def _pixels(self, placed: _Placed) -> Future[Image.Image]:
        if self._decoding is None or self._decoding[0] is not placed:
            assert self._target.vision is not None
            self._decoding = placed, self._target.vision.decoder.decode(placed.file)
        return self._decoding[1]

    def release(self) -> None:
        """Lets go of pixels and rows, when its request ends or loses its place."""
        if self._decoding is not None:
            self._decoding[1].cancel()
        self._decoding = None
        for placed in self._placed:
            placed.rows = None

    def before_second_image(self, start: int, end: int) -> int:
        """Where a chunk must end for the vision tower to run only once. Other answers wait for each run."""
        return min([end, *(one.start for one in self._unseen(start)[1:2])])

    def unseen_images(self, start: int, end: int) -> int:
        """How many times the vision tower must run for those tokens."""
        return sum(one.rows is None and one.start < end and start < one.end for one in self._placed)

    def _run_in(self, start: int, end: int) -> range | None:
        return next((run for run in self._runs if run.start < end and start < run.stop), None)

    def chunk_end(self, start: int, end: int) -> int:
        """Where a chunk must end instead: tokens that see each other are one feed, with nothing else."""
        if self._places is not None and self._target.counts_positions:
            gaps = np.flatnonzero(np.diff(self._places[start:end]) > 1)
            return start + int(gaps[0]) + 1 if gaps.size else end
        if (run := self._run_in(start, end)) is None:
            return end
        return run.stop if start in run else run.start

    def feed(self, state: ModelState, tokens: list[int], wanted: int, ahead: int = 0) -> Feed:
        """For the tokens that follow `state`, and so many `ahead` of it. They may pass the prompt."""
        start, end = state.length + ahead, state.length + ahead + len(tokens)
        ids, vision = mx.array(tokens, mx.int32), self._target.vision
        if self._places is not None and self.shift and start < len(self.tokens):
            after = np.arange(len(self.tokens), end, dtype=np.int32) + self.shift
            places = np.concatenate([self._places[start:end], after])
            return Feed(state, ids, int(places[0]), wanted, positions=mx.array(places))
        if vision is None or not self._placed or start >= self._placed[-1].end:
            return Feed(state, ids, start + self.shift, wanted)
        assert self.chunk_end(start, end) == end
        feed = Feed(state, ids, start, wanted, mutual=vision.mutual if self._run_in(start, end) else None)
        if self._grid is not None:
            after = np.tile(np.arange(len(self.tokens), end, dtype=np.int32) + self.shift, (3, 1))
            feed.grid = mx.array(np.concatenate([self._grid[:, start:end], after], axis=1))
        for placed in self._placed:
            if placed.start < end and start < placed.end:
                with self._target.current.adapters.only(self.adapter):  # for the text's embeddings
                    self._show(placed, feed, start, vision)
        return feed

    def _show(self, placed: _Placed, feed: Feed, start: int, vision: Vision) -> None:
        """Writes into the feed its part of an image."""
        first, last = max(placed.start, start), min(placed.end, start + feed.tokens.size)
        here, there = slice(first - start, last - start), slice(first - placed.start, last - placed.start)
        if (rows := placed.rows) is None:
            rows = vision.embed(placed.layout, self._pixels(placed).result())
            self._decoding = None
        placed.rows = rows if last < placed.end else None
        if feed.embeddings is None:
            assert self._target.ends is not None
            feed.embeddings = self._target.ends.embed(feed.tokens)
        feed.embeddings[here] = rows.embeddings[there]
        for layer, added in rows.additions.items():
            feed.additions.setdefault(layer, mx.zeros_like(feed.embeddings))[here] = added[there]
        if vision.stand_in is not None:
            ids = feed.tokens[here]
            feed.tokens[here] = mx.where(ids == vision.filled, vision.stand_in, ids)
