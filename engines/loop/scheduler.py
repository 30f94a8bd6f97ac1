"""The one loop. A step is one pass, which holds a round of every answer and a chunk of one prompt."""

import time
from collections import deque
from collections.abc import Callable
from concurrent import futures
from typing import Any

import mlx.core as mx

from paceline.config.features import Feature
from paceline.config.footprint import DECODING_BYTES, FILE_BYTES
from paceline.engines.drafters.lookup import Lookup
from paceline.engines.loop.arrival import Arrival, Images
from paceline.engines.loop.chunks import Chunks
from paceline.engines.loop.drafting import Drafting
from paceline.engines.loop.errors import RequestError
from paceline.engines.loop.model import LoadedModel
from paceline.engines.loop.sequence import Sequence
from paceline.engines.loop.sparse import Choosing
from paceline.engines.loop.state import SequenceState
from paceline.engines.loop.verifier import Step, Trial, read_logprobs
from paceline.engines.messages import Event, Failed, Finished, Prefilled, Progress, Report, Request

_LOOKAHEAD = 1024  # tokens of an answer that count towards its memory before they exist
_ARRANGE_EVERY = 8  # steps, in which no answer can outgrow the lookahead
_WORTH_SAVING = 64  # tokens of a new prompt that are cached at once, not when the answer ends
_PREPARING_S = 60.0  # for loading a grammar's tokenizer or an image processor
_DOZE_S = 0.02  # with nothing to do but wait for an image, between looks at the commands


class Scheduler:
    def __init__(self, engine: LoadedModel, send: Callable[[list[Event]], None], gather_s: float = 0) -> None:
        """Rounds of the same sequences within `gather_s` are sent together."""
        self._engine, self._send, self._gather_s = engine, send, gather_s
        self._outbox: list[Event] = []
        self._announced: Progress | None = None
        self._quiet_until = 0.0
        self._drafting, self._chunks = Drafting(engine, self._outbox.append, self._announce), Chunks(engine)
        spec = engine.spec
        self._slots = 1 if spec.deterministic or Feature.BATCHING in spec.disabled else spec.max_parallel
        self._sequences: list[Sequence] = []  # by priority, then by arrival
        self._running: list[Sequence] = []
        self._arrivals: list[Arrival] = []  # requests whose images have not all been laid out
        self._choosing = Choosing(engine, self._outbox.append)
        self._awaited: list[futures.Future[Any]] = []  # of the image decoder, in this step
        self._until_arranging = 0
        self._unread: Step | None = None  # a plain pass that is on the device
        self._ahead: deque[Trial] = deque()  # the next chunks of one prompt, which other machines have begun

    @property
    def busy(self) -> bool:
        return bool(self._sequences or self._arrivals or self._choosing.waiting)

    def _flush(self) -> None:
        if self._outbox:
            self._send(self._outbox.copy())
            self._outbox.clear()
            self._announced = None

    def _announce(self, progress: Progress) -> None:
        if progress == self._announced and time.monotonic() < self._quiet_until:
            return
        self._outbox.append(progress)
        self._flush()
        self._announced, self._quiet_until = progress, time.monotonic() + self._gather_s

    def _fail(self, name: str, error: RequestError) -> None:
        self._outbox.append(Failed(name, error.cause, str(error)))

    def submit(self, request: Request) -> None:
        try:
            if request.images:
                self._arrivals.append(Arrival(request, self._engine.target.vision, self._engine.spec))
            elif ready := self._choosing.submit(request):
                self._admit(ready)
        except RequestError as error:
            self._fail(request.id, error)
            self._flush()

    def _receive_images(self) -> None:
        """One piece of work for the oldest arrival, so that answers have a round between any two."""
        arrival = self._arrivals[0]
        if not arrival.files.done():
            self._awaited.append(arrival.files)
            return
        self._announce(Progress("preparing", (arrival.request.id,), _PREPARING_S))
        try:
            if (images := arrival.advance()) is None:
                return
            self._admit(arrival.request, images)
        except RequestError as error:
            self._fail(arrival.request.id, error)
            self._flush()
        self._arrivals.remove(arrival)

    def _choose_chunks(self) -> None:
        self._drain()  # or the pass on the device would seem to take this long
        self._retire()
        name = self._choosing.waiting[0].request.id
        self._announce(Progress("scoring the prompt", (name,), self._engine.allowance(512)))
        if request := self._choosing.advance(beside_answers=any(one.decoding for one in self._running)):
            self._admit(request)

    def _admit(self, request: Request, images: Images = ()) -> None:
        if request.grammar:
            self._announce(Progress("preparing", (request.id,), _PREPARING_S))
        try:
            sequence = Sequence(request, self._engine, images)
        except RequestError as error:
            self._fail(request.id, error)
        else:
            self._sequences.append(sequence)
            self._sequences.sort(key=lambda one: -one.request.priority)
            self._until_arranging = 0
            if sequence.outcome is not None:  # resumed after its last token
                self._outbox.append(sequence.start_event())
                self._retire()
        self._flush()

    def state(self, name: str) -> SequenceState:
        """What has been computed for a running request. It is still there while its `Finished` is sent."""
        return next(one.state for one in self._sequences if one.id == name and one.state is not None)

    def cancel_all(self) -> None:
        """What they have computed goes to the prefix cache."""
        for sequence in self._sequences.copy():
            self.cancel(sequence.id)

    def cancel(self, name: str) -> None:
        self._choosing.cancel(name)
        self._arrivals = [one for one in self._arrivals if one.request.id != name]
        if sequence := next((one for one in self._sequences if one.id == name), None):
            self._drain()
            if sequence.outcome is None:
                self._remove(sequence)
            self._retire()
            self._flush()

    def step(self) -> None:
        self._awaited.clear()
        if self._arrivals:
            self._receive_images()
        if self._choosing.waiting:
            self._choose_chunks()
        trials = self._schedule()
        if self._awaited and not trials and not any(one.decoding for one in self._running):
            self._announce(Progress("decoding images", tuple(one.id for one in self._running)))
            futures.wait(self._awaited, _DOZE_S, futures.FIRST_COMPLETED)
        step = self._execute(trials)
        self._update(step)

    def _schedule(self) -> list[Trial]:
        """The next pass, with the chunk last. It is empty if the unread pass must be read first."""
        self._until_arranging -= 1
        if self._until_arranging < 0:
            self._arrange()
        decoding = [sequence for sequence in self._running if sequence.decoding]
        if self._ahead:
            chunk = self._next_ahead()
            if not decoding and min(self._running, key=self._urgency) is chunk.sequence:
                self._send_ahead(chunk)
            return [chunk]
        prompts = (one for one in self._running if not one.decoding and self._has_pixels(one))
        filling = min(prompts, key=self._urgency, default=None)
        if filling is not None and not self._chunks.is_due(filling, decoding):
            filling = None
        active = tuple(sequence.id for sequence in decoding)
        if filling is None or self._unread is not None:
            self._chunks.begin()
            if decoding:
                self._announce(Progress("decoding", active, self._engine.allowance(16)))
            if self._unread is not None:
                return [] if filling else self._drafting.following(self._unread.trials, decoding)
            return self._drafting.trials(decoding, shared=False) if decoding else []

        if filling.state is None:
            self._announce(Progress("reading the cache", (filling.id,), self._engine.allowance(512)))
            self._begin(filling)
            if not self._has_pixels(filling):
                return []
        size = self._chunks.size(filling, decoding)
        self._announce(Progress("prefill", (*active, filling.id), self._chunks.allowance(filling, size)))
        self._chunks.begin()
        chunk = self._chunks.trial(filling, size)
        if not decoding and (pipeline := self._engine.target.pipeline):
            pipeline.line_up([chunk.feed()])
            self._send_ahead(chunk)
        return [*(self._drafting.trials(decoding, shared=True) if decoding else ()), chunk]

    def _send_ahead(self, chunk: Trial) -> None:
        """Gives every other machine of a split model one of the chunks after this."""
        pipeline = self._engine.target.pipeline
        while pipeline and len(self._ahead) < pipeline.depth:
            ahead = sum(one.feed().tokens.size for one in (chunk, *self._ahead))
            if (following := self._chunks.following(chunk.sequence, ahead)) is None:
                break
            pipeline.line_up([following.feed()])
            self._ahead.append(following)

    def _next_ahead(self) -> Trial:
        chunk = self._ahead.popleft()
        allowance = self._chunks.allowance(chunk.sequence, chunk.feed().tokens.size)
        self._announce(Progress("prefill", (chunk.sequence.id,), allowance))
        self._chunks.begin()
        return chunk

    def _has_pixels(self, sequence: Sequence) -> bool:
        try:
            awaited = sequence.prompt.awaited(sequence.state.length if sequence.state else None)
        except RequestError as error:
            sequence.outcome = error
            return False
        if awaited is not None:
            self._awaited.append(awaited)
        return awaited is None

    def _execute(self, trials: list[Trial]) -> Step | None:
        return Step(self._engine.target, self._engine.taps, trials) if trials else None

    def _update(self, step: Step | None) -> None:
        """Reads the pass before, if it is unread, and this one unless the next may be queued behind it."""
        earlier, self._unread = self._unread, None
        if earlier is not None:
            self._read(earlier, followed=step is not None)
            if step is not None and any(trial.sequence.outcome is None for trial in step.trials):
                step.pick()
                self._unread = step
        elif (
            step is not None and not step.trials[-1].is_chunk and self._drafting.may_stay_unread(step.trials)
        ):
            self._unread = step
        elif step is not None:
            self._read(step)
        self._retire()

    def _drain(self) -> None:
        """Reads the passes that are under way, so that every state again matches its tokens."""
        while self._ahead:
            self._read(Step(self._engine.target, self._engine.taps, [self._next_ahead()]))
        if self._unread is not None:
            self._read(self._unread)
            self._unread = None

    def _read(self, step: Step, *, followed: bool = False) -> None:
        step.wait()
        chunk = step.trials[-1] if step.trials[-1].is_chunk else None
        if rounds := [trial for trial in step.trials if trial is not chunk]:
            self._drafting.verified(rounds, shared=chunk is not None)
        self._chunks.end(chunk, beside=bool(rounds))
        if chunk is not None:
            self._tell_of(chunk)
        for trial, event in step.commit(followed=followed):
            if event.tokens:
                self._outbox.append(event)
            if trial is not chunk:
                self._drafting.committed(trial, event)
        if chunk is not None:
            self._after_chunk(chunk.sequence, last=chunk.picked is not None)
        for trial in step.trials:
            self._slide(trial.sequence)

    def _tell_of(self, chunk: Trial) -> None:
        sequence, request = chunk.sequence, chunk.sequence.request
        assert sequence.state is not None
        sequence.unscored += len(chunk.scored)
        if request.progress or chunk.scored:
            done = sequence.prompt.reached(sequence.state.length)
            logprobs = read_logprobs(chunk.scores) if chunk.scored else None
            self._outbox.append(Prefilled(id=sequence.id, done=done, logprobs=logprobs))

    def _arrange(self) -> None:
        """Runs the first sequences that fit. One that loses its place keeps its state if there is room."""
        engine, free, others = self._engine, self._engine.spec.request_bytes - self._choosing.held_bytes, []
        running: list[Sequence] = []
        if engine.target.vision is not None:
            requests = [*(one.request for one in self._sequences), *(one.request for one in self._arrivals)]
            free -= max(0, sum(len(file) for one in requests for file in one.images) - FILE_BYTES)
        for sequence in self._sequences:
            need = engine.state_size.request(min(len(sequence.tokens) + _LOOKAHEAD, sequence.limit))
            done = sequence.state.length if sequence.state else 0
            need += max(0, sequence.prompt.decoding_bytes(done) - DECODING_BYTES)
            if not running or (len(running) < self._slots and need <= free):
                running.append(sequence)
                free -= need
            else:
                others.append(sequence)
        if any(sequence.state is not None and sequence in self._running for sequence in others):
            self._drain()
        for sequence in others:
            if sequence.state is None:
                sequence.prompt.release()
            if sequence.state is not None and sequence.outcome is None:
                if (held := engine.state_size.request(sequence.state.length)) <= free:
                    free -= held
                else:
                    self._release(sequence)
        self._running, self._until_arranging = running, _ARRANGE_EVERY
        self._retire()

    def _urgency(self, sequence: Sequence) -> tuple[int, int]:
        """Lowest first: by priority, then by the tokens left to compute."""
        cache, done = self._engine.cache, 0
        if sequence.state is not None:
            done = sequence.state.length
        elif cache is not None and sequence.request.reuse and len(self._running) > 1:
            done = cache.probe(sequence.reusable_keys)
        return -sequence.request.priority, len(sequence.tokens) - done

    def _begin(self, sequence: Sequence) -> None:
        engine = self._engine
        if engine.cache is not None and sequence.request.reuse:
            sequence.state, shared = engine.cache.restore(sequence.reusable_keys)
            done = sequence.state.length
            marks = {*sequence.prompt.last_marks}
            if not any(0 <= shared - other <= 8 for other in (done, *marks)):
                marks.add(shared)
            sequence.marks = [mark for mark in marks if done < mark < len(sequence.tokens)]
        else:
            sequence.state = SequenceState(engine.target, engine.drafters)
        sequence.state.target.adapter = sequence.prompt.adapter
        sequence.cached = sequence.state.length
        if not sequence.started:
            sequence.started = True
            self._outbox.append(sequence.start_event())

    def _after_chunk(self, sequence: Sequence, *, last: bool) -> None:
        engine, state = self._engine, sequence.state
        assert state is not None
        if state.length in sequence.marks and engine.target.state_size.fixed:
            sequence.snapshots[state.length] = state.target.snapshot()
        if not last:
            return
        sequence.decoding = True
        self._flush()  # nothing delays the first token
        if sequence.outcome is not None:
            return
        reuse = engine.cache is not None and sequence.request.reuse
        for session in state.sessions.values():
            session.shift = sequence.prompt.shift
            session.begin(sequence.tokens, sequence.prompt.last_marks, reuse=reuse)
        if engine.answers is not None and sequence.lookup is None:
            shares = sequence.request.reuse and not engine.spec.deterministic
            adapter = sequence.request.adapter
            answers = engine.answers if adapter is None else engine.adapted_answers[adapter]
            sequence.lookup = Lookup(sequence.tokens, answers if shares else None)
        if len(sequence.tokens) - sequence.cached > _WORTH_SAVING or sequence.snapshots:
            self._save(sequence, keep=False)

    def _slide(self, sequence: Sequence) -> None:
        cache, state = self._engine.cache, sequence.state
        if state is not None and sequence.outcome is None and state.target.next_start > state.target.start:
            if cache and sequence.request.reuse:
                cache.save_passing(sequence.keys, state, [*sequence.marks, len(sequence.prompt.tokens)])
            state.target.slide()

    def _save(self, sequence: Sequence, *, keep: bool) -> None:
        cache, state = self._engine.cache, sequence.state
        if cache and state and sequence.request.reuse and not isinstance(sequence.outcome, RequestError):
            self._flush()
            cache.save(sequence.keys[: state.length], state, sequence.snapshots, keep=keep)
        sequence.snapshots = {}

    def _release(self, sequence: Sequence) -> None:
        for session in sequence.state.sessions.values() if sequence.state else ():
            session.end()
        self._save(sequence, keep=True)
        sequence.state, sequence.decoding = None, False
        sequence.prompt.release()

    def _remove(self, sequence: Sequence) -> None:
        self._sequences.remove(sequence)
        self._running = [one for one in self._running if one is not sequence]
        self._until_arranging = 0
        if self._engine.keeper is not None and not isinstance(sequence.outcome, RequestError):
            self._engine.keeper.keep(sequence)
        self._release(sequence)
        sequence.row.allows = len  # or the two would keep each other alive
        if sequence.lookup is not None:
            sequence.lookup.remember(len(sequence.prompt.tokens))

    def _retire(self) -> None:
        for sequence in [one for one in self._sequences if one.outcome is not None]:
            outcome = sequence.outcome
            if isinstance(outcome, RequestError):
                self._fail(sequence.id, outcome)
            elif outcome is not None:
                self._outbox.append(Finished(sequence.id, outcome))
            self._flush()
            self._remove(sequence)

    def report(self) -> None:
        self._outbox.append(
            Report(
                running=len(self._running),
                waiting=len(self._sequences)
                + len(self._arrivals)
                + len(self._choosing.waiting)
                - len(self._running),
                memory_bytes=mx.get_active_memory(),
                prefix_cache_bytes=self._engine.cached_bytes,
                drafters=self._drafting.reports,
                governor=self._engine.policy.reason,
            )
        )
        self._flush()
