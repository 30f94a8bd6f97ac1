"""The worker's part in learning: it keeps its answers, and puts each new drafter into service."""

import fcntl
import os
import queue
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import mlx.core as mx
import numpy as np

from paceline.config.learning import LOCK, UNWRITTEN_BYTES
from paceline.engines.backends.hooks import replaced
from paceline.engines.drafters.base import Drafter
from paceline.engines.drafters.learnt import LearntDrafter
from paceline.engines.drafters.loading import build_drafter, open_drafter
from paceline.engines.drafters.lookup import LEAD, Answers
from paceline.engines.learning.answers import Answer, Shelf, describe
from paceline.engines.learning.course import choose_course
from paceline.engines.learning.record import Record, drafter_folder, is_due, is_enough, read_record
from paceline.engines.messages import Course, EngineSpec, Learning
from paceline.engines.models.base import LoadError, Say
from paceline.engines.models.identity import weights_identity
from paceline.engines.models.target import Target

if TYPE_CHECKING:
    from paceline.engines.loop.model import LoadedModel
    from paceline.engines.loop.sequence import Sequence

_MOST_TOKENS = 2048  # of one answer: its last


class _Interrupted(Exception):
    pass


class Keeper:
    def __init__(
        self, spec: EngineSpec, target: Target, drafters: list[Drafter], warn: Say, notify: Say
    ) -> None:
        """It puts the learnt drafter among `drafters`, in the place of the one that it starts from."""
        assert spec.learning is not None
        self._spec, self._target, self._notify = spec, target, notify
        self.report: Callable[[Learning], None] = lambda _: None  # from any thread
        self._folder = Path(spec.learning.folder) / weights_identity(Path(spec.path), spec.quantize)
        self._course: Course | None = None
        self._drafter: LearntDrafter | None = None
        self._record = Record()
        self._serving: int | None = None
        self._refused: set[int] = set()  # drafters that could not be loaded
        self._unwritten: queue.Queue[tuple[Answer | None, dict[str, bytes]]] = queue.Queue()
        self._queued = self._written = 0  # bytes; each is changed by one thread
        self._most_bytes = spec.learning.kept_bytes
        self._shelf = self._open_shelf(warn)
        self._exists = os.path.exists(self._folder / LOCK)
        if chosen := choose_course(spec, self._folder, target.ends, drafters, warn):
            self._begin(*chosen, drafters, warn)
        self._reviewed = self._record.count
        threading.Thread(target=self._write, name="answers", daemon=True).start()

    def _open_shelf(self, warn: Say) -> Shelf | None:
        try:
            for folder in reversed([self._folder, *self._folder.parents[:2]]):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = (self._folder / LOCK).open("w")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return self._read_shelf()
        except BlockingIOError:
            warn(f"it learns nothing new, since another server is learning in {self._folder}")
        except OSError as error:
            warn(f"it learns nothing new, since {self._folder} cannot be written: {error}")
        return None

    def _read_shelf(self) -> Shelf:
        shelf = Shelf(
            self._folder, self._most_bytes, self._target.ends.hidden_size if self._target.ends else 0
        )
        if shelf.damaged:
            self._notify(f"{shelf.damaged} of the answers in {self._folder} were damaged, and are dropped")
        return shelf

    def _begin(self, course: Course, start: Drafter | None, drafters: list[Drafter], warn: Say) -> None:
        assert self._target.ends is not None
        try:
            self._record = read_record(course)
        except ValueError as error:
            warn(f"learn trains no drafter: {error}. `paceline forget` starts afresh")
            return
        if self._record.rebuilt:
            self._notify(f"the list of lessons in {course.folder} was damaged, and begins anew")
        self._course = course
        first = self._newer(warn) or start
        self._drafter = LearntDrafter(course.kind, course.taps, self._target.ends.hidden_size, first)
        place = drafters.index(start) if start else len(drafters)
        drafters[place : place + 1] = [self._drafter]

    def _newer(self, warn: Say) -> Drafter | None:
        """The drafter that should be in service, unless it is. If that is damaged, the one before."""
        assert self._course is not None
        spec, target = self._spec, self._target
        for number in self._record.drafters:
            if number == self._serving:
                break
            if number in self._refused:
                continue
            folder = drafter_folder(self._course, number)
            try:
                bits = spec.quantize if self._course.start == spec.path else None
                source = replace(open_drafter(folder), bits=bits)
                drafter = build_drafter(str(folder), source, spec, target.ends, target.backend, warn)
            except (LoadError, KeyError, TypeError, ValueError) as error:
                self._refused.add(number)
                warn(f"the learnt drafter {folder} cannot be loaded, so the one before it serves: {error}")
            else:
                self._serving = number
                return drafter
        return None

    def recall(self, answers: Answers) -> None:
        kept = self._shelf.answers if self._shelf else []
        sound = (one for one in kept if 0 <= one.tokens.min() <= one.tokens.max() < self._target.vocab_size)
        answers.add(one.with_lead for one in sound for _ in range(one.times))

    def review(self, engine: "LoadedModel", wanted: Callable[[], bool]) -> bool:
        """After a lesson, while no request runs. False if it gave way because the worker was `wanted`."""
        if self._course is None or self._drafter is None:
            return True
        backend = self._target.backend
        settle = backend.settle

        def unless_wanted(*blocks: object) -> int:  # a drafter calls it for each of its layers
            if wanted():
                raise _Interrupted
            return settle(*blocks)

        try:
            self._record = read_record(self._course)
            with replaced([(backend, "settle", unless_wanted)]):
                drafter = self._newer(self._notify)
        except _Interrupted:
            return False
        except ValueError as error:
            self._notify(str(error))
            return True
        if drafter is not None:
            spares = engine.cache.memory.spares if engine.cache else []
            self._drafter.replace(drafter, [spare.state.sessions[drafter.kind] for spare in spares])
            engine.policy.adopt(drafter.kind, drafter.depth)
        if self._record.count == self._reviewed and self._shelf:
            # The lesson failed, perhaps for lack of files, so the folder is read again.
            self._unwritten.put((None, {}))
        else:
            self.report(self.status())
        self._reviewed = self._record.count
        return True

    def keep(self, sequence: "Sequence") -> None:
        """An answer that has ended, while it has its state. Another thread writes it."""
        request, state, course = sequence.request, sequence.state, self._course
        private = not request.reuse or request.images or sequence.prompt.skipped
        whole = state is not None and state.length >= len(sequence.tokens) - 1
        # An adapter's answers would teach the drafter another model.
        if self._shelf is None or private or request.adapter or not whole or len(sequence.answer) < 2:
            return
        taps, context = (course.taps, course.context) if course and course.trains else ((), LEAD)
        size = len(sequence.prompt.tokens)
        answer = describe(sequence.tokens, size, request.sampling, taps, context, _MOST_TOKENS)
        if self._queued - self._written > UNWRITTEN_BYTES // 2:
            self._notify("some answers are not kept for learning, since the disk is too slow for them")
            return
        blocks = {}
        for name, start, end in answer.spans():
            if state and course and not self._shelf.has_block(name):
                rows = state.sessions[course.kind].features.copy(start, end)
                blocks[name] = np.array(rows.view(mx.uint16)).tobytes()
        self._queued += sum(map(len, blocks.values()))
        self._unwritten.put((answer, blocks))

    def _write(self) -> None:
        while self._shelf is not None:
            answer, blocks = self._unwritten.get()
            try:
                if answer is None:
                    self._shelf = self._read_shelf()
                else:
                    self._shelf.add(answer, blocks, self._record.studied)
                self._check_room(self._shelf)
                self.report(self.status())
            except OSError as error:
                if (self._folder / LOCK).exists():
                    self._notify(f"answers are not kept for learning: {error.strerror} in {self._folder}")
            finally:
                self._written += sum(map(len, blocks.values()))
                self._unwritten.task_done()

    def _check_room(self, shelf: Shelf) -> None:
        if shelf.full and self._course and self._course.trains and not is_enough(shelf.answers, self._course):
            self._notify("learn_bytes holds too few answers of this length for a lesson; raise it")

    def wait(self) -> None:
        self._unwritten.join()

    def status(self) -> Learning:
        answers, course, record = (
            self._shelf.answers.copy() if self._shelf else [],
            self._course,
            self._record,
        )
        serving = course and self._serving and drafter_folder(course, self._serving)
        return Learning(
            folder=str(self._folder) if self._exists else None,
            keeps=self._shelf is not None,
            course=course,
            answers=len(answers),
            tokens=sum(answer.size + 1 for answer in answers),
            nbytes=self._shelf.nbytes if self._shelf else 0,
            due=course is not None and is_due(answers, course, record),
            drafter=str(serving) if serving else None,
            count=record.count,
            lessons=record.lessons,
        )
