"""The model that answers: its library's own forward, with all sequences in one pass.

Only what mixes tokens is replaced: attention by `slots`, and any other kind by `mixers`. A forward that mixes
them outside its layers' modules runs once for each sequence instead, in `lockstep`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from itertools import groupby, takewhile
from typing import TYPE_CHECKING, Any

import mlx.core as mx

from paceline.config.footprint import StateSize
from paceline.config.packing import KvBits
from paceline.engines.backends.hooks import intercept, replaced
from paceline.engines.backends.protocol import TRIAL_SPANS, Backend, Heads, Rows, Running, Span
from paceline.engines.backends.rope import rope_of
from paceline.engines.models.anatomy import ROWS_AN_EXPERT, Anatomy, leaves
from paceline.engines.models.base import FINAL, Feed, Heard, Output, Trip, join, rows_of
from paceline.engines.models.layers import TargetLayer
from paceline.engines.models.lockstep import in_lockstep, meet, meet_at
from paceline.engines.models.lora.hooks import around_fusing
from paceline.engines.models.lora.rows import Adapter, RowAdapters, changes
from paceline.engines.models.mixers import Mixer, map_caches
from paceline.engines.models.slots import Current, DenseCache, Pass, Slot, attention, matmul_with_tickets
from paceline.engines.models.source import Source
from paceline.engines.models.stack import MOST_ROWS, Padding
from paceline.engines.models.state import LayerState, ModelState, OpaqueState

if TYPE_CHECKING:
    from paceline.engines.models.vision import Vision
    from paceline.engines.split.pipeline import Pipeline


def _wanted(now: Pass, x: mx.array) -> mx.array:
    """[rows, width] of those whose logits are wanted. With none it is the last, which is never computed."""
    x = x.reshape(-1, x.shape[-1])
    if all(feed.wanted == feed.tokens.size for feed in now.feeds):
        return x
    ends = (
        (span.start + span.size, feed.wanted) for span, feed in zip(now.rows.spans, now.feeds, strict=True)
    )
    return join([x[end - count : end] for end, count in ends if count] or [x[-1:]])


def _joined(parts: Sequence[Mapping[int, mx.array]]) -> dict[int, mx.array]:
    return {key: join([part[key] for part in parts]) for key in parts[0]}


def _may_stack(feed: Feed) -> bool:
    """A round, or the like. A new sequence has no state yet."""
    return feed.wanted == feed.tokens.size <= MOST_ROWS and feed.state.length > feed.tokens.size


class Target:
    def __init__(
        self,
        source: Source,
        anatomy: Anatomy,
        backend: Backend,
        running: Running,
        kv_bits: KvBits,
        row_adapters: RowAdapters | None = None,
    ) -> None:
        self.backend, self._source, self._running, self._used = backend, source, running, anatomy.used
        self.vocab_size = anatomy.vocab_size
        self.weight_bytes = 0
        self.expert_share = 0.0  # of the language model's weights
        self.state_size = StateSize(0)
        self.vision: Vision | None = None
        self.rope_axes: mx.array | None = None  # of its vision tower; see `Rows`
        self.part = source.part
        self.pipeline: Pipeline | None = None  # on rank 0 of a split model, once the others are ready
        self.least_window = 0  # of a split model: sliding layers begin at one token on all machines
        self.packed = True  # if not, the forward runs once for each sequence
        self.lockstep = False  # those runs share their linear layers
        self.dense: list[int] = []  # the caches whose keys we hold for them. The others are opaque
        self.stacking = False  # recurrent layers run once for all the sequences that decode
        self.adapters: Mapping[str, Adapter] = {}
        self.mixes_adapters = True  # if not, a packed pass holds the rows of only one
        self.sorted_rows = anatomy.sorted_rows
        self._linears = anatomy.linears

        self.current = current = Current(row_adapters)
        self.slots = [Slot(i, cache, current, backend, kv_bits) for i, cache in enumerate(anatomy.caches)]
        stand_ins = iter(self.slots)
        self._stand_ins = map_caches(
            source.new_caches(), lambda cache: (next(stand_ins), None)[cache is None]
        )
        self.mixers = [Mixer(parts, self.slots, current) for parts in anatomy.mixers]
        for mixer, parts in zip(self.mixers, anatomy.mixers, strict=True):
            alone = sum(bool({*parts.caches} & {*other.caches}) for other in anatomy.mixers) == 1
            kinds = [self.slots[index].kind.__name__ for index in parts.caches]
            mixer.stacks = alone and parts.calls == 1 and kinds == ["ArraysCache"]
        self._layers = [
            TargetLayer(number, parts, self.slots, current, anatomy.width or 0, kv_bits)
            for number, parts in enumerate(anatomy.layers)
            if self.part is None or number in self.part.layers
        ]
        if self.part:
            self.part.hook()  # outside the layers' own hooks, which may not call on
        ends = anatomy.ends()  # before the hooks, which a drafter must not meet
        self.ends = ends and ends._replace(last_heads=self.last_heads)
        if anatomy.embedding is not None:
            intercept(anatomy.embedding, self._embed)
        if anatomy.head is not None:
            intercept(anatomy.head[0], self._head, anatomy.head[1])

    def last_heads(self) -> dict[bool, Heads]:
        """See `Ends`."""
        last = {slot.window is not None: slot for i in self._used if (slot := self.slots[i]).attends}
        return {sliding: slot.heads for sliding, slot in last.items() if slot.heads and not slot.wrapped}

    @property
    def window(self) -> int:
        own = max((self.slots[index].window or 0 for index in self._used if self.packed), default=0)
        return max(own, self.least_window)

    @property
    def packed_everywhere(self) -> bool:
        return self.packed and (self.pipeline is None or self.pipeline.packed)

    @cached_property
    def attention_share(self) -> float:
        """Roughly what each token of context adds to the arithmetic of a row, as a share of the rest."""
        full = (slot.heads for slot in self.slots if slot.heads and slot.window is None)
        routed = min(ROWS_AN_EXPERT / self.sorted_rows, 1) if self.sorted_rows else 1
        read = self.weight_bytes * (1 - self.expert_share * (1 - routed))
        return sum(one.heads * (one.key_dim + one.value_dim) for one in full) / max(read, 1)

    @property
    def counts_positions(self) -> bool:
        """Whether it may count a feed's positions from the first, so that no feed can span a gap."""
        elsewhere = self.pipeline is not None and self.pipeline.counts_positions
        return elsewhere or (self.packed and any(one.takes_offset for one in self.mixers))

    @property
    def places_images(self) -> bool:
        """The library's forward alone gives an image's rows no mask or positions of their own."""
        if self.packed_everywhere or self.vision is None:
            return True
        return not self.vision.mutual and (self.vision.rope_axes is None or self._source.whole is not None)

    def unpack(self) -> None:
        """Gives up on packed rows."""
        self.packed, self.lockstep = False, True
        self.dense = [i for i in self._used if self.slots[i].attends and self.slots[i].window is None]
        for slot in self.slots:
            slot.wrapped = True
        for layer in self._layers:
            layer.settle(None)
        meet_at(self._linears)

    def new_state(self) -> ModelState:
        caches = list(leaves(self._source.new_caches()))
        held = self._used if self.packed else self.dense
        layers: dict[int, LayerState] = {i: self.slots[i].new_state(caches[i]) for i in held}
        if not self.packed:
            layers |= {
                i: OpaqueState(one) for i, one in enumerate(caches) if i not in held and one is not None
            }
        return (self.pipeline.new_state if self.pipeline else ModelState)(layers, self.window, self._running)

    def plain_forward(self) -> Callable[[mx.array], mx.array]:
        """The library's own, with its own caches, for one new sequence: from tokens [L] to logits [L, V]."""
        caches, length = self._source.new_caches(), 0

        def forward(tokens: mx.array) -> mx.array:
            nonlocal length
            grid = mx.broadcast_to(mx.arange(length, length + tokens.size), (3, 1, tokens.size))
            length += tokens.size
            with nullcontext() if self.backend.gpu else self._running():  # none of a GPU's alternatives
                return self._source.forward(tokens[None], caches, grid).reshape(tokens.size, -1)

        return forward

    def forward(
        self,
        feeds: Sequence[Feed],
        taps: frozenset[int] = frozenset(),
        *,
        eager: bool = False,
        heard: list[Heard] | None = None,
    ) -> Output:
        """With `eager`, the device starts on the first layers while the others are being built."""
        if self.pipeline is not None:
            return self.pipeline.forward(feeds, taps)
        return self.compute(feeds, taps, Trip(), eager=eager, heard=heard)

    def compute(
        self,
        feeds: Sequence[Feed],
        taps: frozenset[int],
        trip: Trip,
        *,
        eager: bool = False,
        heard: list[Heard] | None = None,
    ) -> Output:
        """This machine's share of `forward`."""
        if self.packed and self.mixes_adapters:
            now = self._begin(feeds, taps)
            now.eager, now.heard, now.trip = eager, heard, trip
            return self._run(now)
        groups = groupby(feeds, (lambda feed: feed.state.adapter) if self.packed else id)
        passes, start = [self._begin(list(some), taps) for _, some in groups], 0
        for now in passes:
            size = sum(feed.tokens.size for feed in now.feeds)
            if trip.given is not None:
                now.trip.given = {key: rows_of(x, start, size) for key, x in trip.given.items()}
            start += size
        outputs = self._in_lockstep(passes) if self.lockstep and len(feeds) > 1 else [*map(self._run, passes)]
        logits = [output.logits for output in outputs if output.logits is not None]
        tapped = {tap: join([output.taps[tap] for output in outputs]) for tap in taps}
        trip.made = _joined([now.trip.made for now in passes])
        return Output(join(logits) if logits else None, tapped)

    def enter(self, feeds: Sequence[Feed]) -> Mapping[int, mx.array]:
        """What the first layers of a split model are given. It reads and changes no state."""
        made = []
        for some in [feeds] if self.packed else [[feed] for feed in feeds]:
            self.current.now = now = self._lay_out(some, frozenset())
            now.trip = trip = Trip(length=some[0].position, entering=True)
            try:
                with self._seams(now.rows):
                    if self.packed:
                        self._together(now)
                    else:
                        caches, grid = self._source.new_caches(), now.rows.grid[:, None]
                        self._source.forward(some[0].tokens[None], caches, grid, trip)
            finally:
                self.current.now = None
            made.append(trip.made)
        return _joined(made)

    def _begin(self, feeds: Sequence[Feed], taps: frozenset[int] = frozenset()) -> Pass:
        for feed in feeds:
            feed.state.begin_pass(feed.tokens.size)
        return self._lay_out(feeds, taps)

    def _lay_out(self, feeds: Sequence[Feed], taps: frozenset[int]) -> Pass:
        spans, start = [], 0
        for feed in feeds:
            spans.append(Span(start, feed.tokens.size, feed.position, feed.grid, feed.mutual))
            start += feed.tokens.size
        now = Pass(feeds, Rows(spans, self.rope_axes), self.packed, taps)
        if any(feed.positions is not None for feed in feeds):
            counted = (rows_of(now.rows.positions, span.start, span.size) for span in spans)
            pairs = zip(feeds, counted, strict=True)
            now.rows.positions = join(
                [own if feed.positions is None else feed.positions for feed, own in pairs]
            )
        if self.stacking and (sizes := [feed.tokens.size for feed in takewhile(_may_stack, feeds)]):
            now.stacked, gpu = Padding(sizes), self.backend.gpu
            now.traced = len(sizes) == start and gpu is not None and gpu.traces(start)
            now.traced &= not any(feed.state.adapter for feed in feeds)
        return now

    @contextmanager
    def _seams(self, rows: Rows) -> Iterator[None]:
        def rope(x: mx.array, dims: int, *, offset: object, **rest: Any) -> mx.array:
            now = self.current.now  # a layer may be running only some of the rows
            return self.backend.rotate(x, rope_of(dims, **rest), now.rows if now else rows)

        with self._running():
            name = "scaled_dot_product_attention"
            seams: list[tuple[object, str, object]] = [
                (mx.fast, name, partial(attention, getattr(mx.fast, name))),
                (mx.array, "__matmul__", matmul_with_tickets(mx.array.__matmul__)),
            ]
            with replaced(seams + [(mx.fast, "rope", rope)] * (rows.has_grid and self.packed)):
                yield

    def _run(self, now: Pass) -> Output:
        self.current.now = now
        try:
            with self._seams(now.rows), self.current.adapters.using(now.runs):
                logits = self._together(now) if self.packed else self._alone(now)
        finally:
            self.current.now = None
        return self._output(now, logits)

    def _in_lockstep(self, passes: list[Pass]) -> list[Output]:
        def resume(index: int) -> None:
            self.current.now, adapters.runs = passes[index], runs[index]

        def sharing(counts: dict[int, int]) -> AbstractContextManager[None]:
            return adapters.using([(runs[index][0][0], count) for index, count in counts.items()])

        adapters, runs = self.current.adapters, [now.runs for now in passes]
        try:
            with self._seams(passes[0].rows), adapters.only(None):
                logits = in_lockstep([partial(self._alone, one) for one in passes], resume, sharing)
        finally:
            self.current.now = None
        return list(map(self._output, passes, logits))

    def _output(self, now: Pass, logits: mx.array) -> Output:
        if not any(feed.wanted for feed in now.feeds):
            return Output(None, now.taps)
        logits = logits.reshape(-1, self.vocab_size) if now.narrowed else _wanted(now, logits)
        return Output(logits.astype(mx.float32), now.taps)

    def _together(self, now: Pass) -> mx.array:
        tokens = join([feed.tokens for feed in now.feeds])[:, None]
        grid = None if self._source.whole is None else now.rows.grid[:, :, None]
        return self._source.forward(tokens, list(self._stand_ins), grid, now.trip)

    def _alone(self, now: Pass) -> mx.array:
        [feed], grid = now.feeds, now.rows.grid[:, None]
        length = feed.state.length - feed.tokens.size

        def own(slot: Slot | None) -> object:
            if slot is None:
                return None
            state = feed.state.layers[slot.index]
            return state.cache if isinstance(state, OpaqueState) else DenseCache(slot, state)

        def step(size: int) -> mx.array:
            caches, now.trip = map_caches(self._stand_ins, own), Trip(now.trip.given, length)
            with self.current.adapters.only(feed.state.adapter):
                return self._source.forward(feed.tokens[None, :size], caches, grid[:, :, :size], now.trip)

        if feed.tentative:
            feed.state.tentatively(list(feed.state.layers.values()), feed.tokens.size, step)
        return step(feed.tokens.size)

    def _embed(self, call: Callable[[mx.array], mx.array], tokens: mx.array) -> mx.array:
        x, now = call(tokens), self.current.now
        if now is None or all(feed.embeddings is None for feed in now.feeds):
            return x
        own = x.reshape(-1, x.shape[-1])
        parts = [
            rows_of(own, span.start, span.size)
            if feed.embeddings is None
            else feed.embeddings.astype(x.dtype)
            for feed, span in zip(now.feeds, now.rows.spans, strict=True)
        ]
        return join(parts).reshape(x.shape)

    def _head(self, call: Callable[[mx.array], mx.array], x: mx.array) -> mx.array:
        if (now := self.current.now) is None:
            return call(x)
        if x.size != now.rows.positions.size * x.shape[-1]:  # it is called row by row
            if self.packed:
                raise TypeError("its head is not given all rows at once")
            earlier = [now.taps[FINAL]] if FINAL in now.taps else []
            now.taps[FINAL] = join([*earlier, x.reshape(-1, x.shape[-1])])
            return call(x)
        now.taps[FINAL], now.narrowed = x.reshape(-1, x.shape[-1]), True
        rows = _wanted(now, x)
        if not self.packed:
            return meet(len(self._linears), call, rows[None])
        with self.current.adapters.using(
            [(one.state.adapter, one.wanted) for one in now.feeds if one.wanted]
        ):
            return call(rows[:, None])

    def fuse(self, progress: Callable[[str], None]) -> None:
        """Offers each layer to the backend, with the arguments that the library gives it in a trial pass."""

        def new_trial() -> Pass:
            tokens = mx.zeros(TRIAL_SPANS[0].size, mx.int32)
            return self._begin([Feed(self.new_state(), tokens, span.position, 0) for span in TRIAL_SPANS])

        for layer in self._layers:
            layer.new_trial = new_trial
        self._run(trial := new_trial())
        adapted = [
            module
            for layer in self._layers
            for module in layer.module.modules()
            if any(changes(module, adapter) for adapter in self.adapters.values())
        ]
        with (
            self._seams(trial.rows),
            around_fusing(self.current.adapters, adapted, exact=self.backend.gpu is None),
        ):
            for number, layer in enumerate(self._layers, 1):
                progress(f"fusing layer {number}")
                layer.settle(self.backend.fuse(layer))
