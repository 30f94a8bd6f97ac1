"""One lesson, in a process of its own: train a candidate for a few minutes, and see whether it is better.

Of the model it loads only the embedding and the head. The front end stops it while a request runs, and may
kill it at any time, so every file appears whole or not at all.
"""

import gc
import math
import random
import shutil
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import mlx.core as mx

from paceline.config.learning import LESSON_FREED_BYTES, LOCK
from paceline.engines.drafters.loading import build_drafter, describe
from paceline.engines.drafters.shortlist import Shortlist
from paceline.engines.learning.answers import Answer, read_answers
from paceline.engines.learning.course import job_for
from paceline.engines.learning.examples import KeptExamples
from paceline.engines.learning.record import (
    PATIENCE,
    drafter_folder,
    fresh,
    is_due,
    read_record,
    usable,
    write_record,
)
from paceline.engines.loop.loading import open_backend
from paceline.engines.messages import Learn, LessonResult
from paceline.engines.models.base import LoadError
from paceline.engines.models.loading import load_ends
from paceline.engines.offline.training import batches
from paceline.engines.offline.training.job import TrainingError
from paceline.engines.offline.training.learner import Learner, learning_rate, schedule
from paceline.engines.offline.training.ops import choose_ops
from paceline.engines.offline.training.output import write_drafter
from paceline.engines.offline.training.replay import Replay
from paceline.engines.offline.training.setup import make_learner, make_student, open_start
from paceline.engines.offline.training.student import Student

_FIRST_S, _LESSON_S = 90.0, 330.0  # the first is short, so that something is soon in service
_SAVE_EVERY_S = 60.0
_PASSES = 3  # in a lesson, at most
_COOLING = 0.7  # of the learning rate, for each lesson on the same answers
_TEST_ANSWERS, _TEST_TOKENS, _LEAST_TESTED = 64, 4096, 4
_BETTER = 1.01  # a candidate's tokens per round must be this many times those of the drafter in service...
_USEFUL = 1.2  # ...and at least these
_KEPT_RESULTS = 100


class _Clock:
    """Seconds of work. A lap in which the process was stopped counts as the one before it.

    On a CPU, neither does the time count in which other programs left it no core.
    """

    def __init__(self, *, on_cpu: bool) -> None:
        self.seconds, self._lap, self._stopped, self._on_cpu = 0.0, 0.0, False, on_cpu
        self._marks = time.monotonic(), time.process_time()
        signal.signal(signal.SIGCONT, lambda *_: setattr(self, "_stopped", True))

    def lap(self) -> float:
        before, self._marks = self._marks, (time.monotonic(), time.process_time())
        passed, worked = (now - then for now, then in zip(self._marks, before, strict=True))
        if not self._stopped:
            self._lap = min(passed, worked) if self._on_cpu else passed
        self.seconds, self._stopped = self.seconds + self._lap, False
        return self.seconds


def _mixed(trained: Sequence[Answer], new: Sequence[Answer], chance: random.Random) -> list[Answer]:
    """The new answers, and as many tokens of older ones, so that what was learnt before stays."""
    chosen, owed = list(new), sum(answer.size for answer in new)
    older = [answer for answer in trained if answer.number < new[0].number]
    for answer in chance.sample(older, len(older)):
        if owed > 0:
            chosen.append(answer)
            owed -= answer.size
    return chosen


def _latest(held_out: Sequence[Answer]) -> list[Answer]:
    chosen: list[Answer] = []
    for answer in reversed(held_out[-_TEST_ANSWERS:]):
        if len(chosen) < _LEAST_TESTED or sum(one.size for one in chosen) < _TEST_TOKENS:
            chosen.insert(0, answer)
    return chosen


class _Lesson:
    def __init__(self, command: Learn, progress: Callable[[str], None]) -> None:
        spec, course, self._most_s = command.spec, command.course, command.most_s or math.inf
        self._spec, self._course, self._progress = spec, course, progress
        self._folder, self._record = Path(course.folder), read_record(course)
        self._candidate = self._folder / "candidate"
        self._backend = open_backend(spec, lambda _: None)  # the worker has given the warnings
        mx.set_cache_limit(LESSON_FREED_BYTES)
        self._ends = load_ends(Path(spec.path), self._backend)
        self._kept = KeptExamples(self._folder.parent, len(course.taps) * self._ends.hidden_size)

    def _in_service(self) -> tuple[int | None, Path | None]:
        """As the worker finds it: a drafter that has been damaged or deleted does not count."""
        for number in self._record.drafters:
            if self._loads(folder := drafter_folder(self._course, number)):
                return number, folder
        return None, Path(self._course.start) if self._course.start else None

    def _loads(self, folder: Path) -> bool:
        with suppress(TrainingError):
            return bool(self._student(folder))
        return False

    def _student(self, start: Path | None) -> Student:
        job = job_for(self._spec, self._course.kind, start)
        return make_student(job, describe(Path(self._spec.path)), self._ends)

    def _save(self, student: Student, learner: Learner, shortlist: Shortlist | None) -> None:
        if not (self._folder.parent / LOCK).exists():
            raise TrainingError("all that was learnt has been forgotten meanwhile, so the lesson is dropped")
        newer = self._folder / "next"
        shutil.rmtree(newer, ignore_errors=True)
        write_drafter(newer, student, learner.weights, shortlist)
        shutil.rmtree(self._candidate, ignore_errors=True)
        newer.rename(self._candidate)

    def _train(self, answers: Sequence[Answer], start: Path | None) -> tuple[float, float]:
        """Leaves the candidate on disk. Returns its seconds, and its passes over the answers."""
        record, examples = self._record, self._kept.of(answers)
        job, student = job_for(self._spec, self._course.kind, start, record.count), self._student(start)
        ops = choose_ops(self._backend, self._spec.threads)
        learner, shortlist = make_learner(job, student, self._kept, examples, self._ends, ops)
        rate = learning_rate(student, published=self._course.start is not None and shortlist is None)
        rate *= _COOLING ** max(record.repeats - 1, 0)
        tokens, limit_s = (
            sum(answer.size for answer in answers),
            min(_LESSON_S if record.count else _FIRST_S, self._most_s),
        )
        clock, saved_s, anchors, steps = _Clock(on_cpu=self._backend.gpu is None), 0.0, 0, 0
        for pieces in batches.steps(examples, student.sight, record.count):
            if (share := max(clock.lap() / limit_s, anchors / (_PASSES * tokens))) >= 1:
                break
            self._progress(f"{share:.0%} of the lesson")
            anchors += sum(len(piece.anchors) for piece in pieces)
            with suppress(FileNotFoundError):
                batch = batches.gather(self._kept, pieces, student.sight)
                learner.step(batch, rate * schedule(share), steps := steps + 1)
            if clock.seconds > saved_s + _SAVE_EVERY_S:
                self._save(student, learner, shortlist)
                saved_s = clock.seconds
        self._save(student, learner, shortlist)
        return clock.seconds, anchors / tokens

    def _test(self, serving: Path | None) -> tuple[int, float, float, float]:
        """How many answers are tested; and the tokens per round of the candidate, its rival and lookup."""
        trained, held_out = usable(read_answers(self._folder.parent), self._course)
        if not (tested := _latest(held_out)):
            raise FileNotFoundError
        examples, tokens = self._kept.of(tested), sum(answer.size for answer in tested)
        depth = self._student(self._candidate).sight.block - 1
        replay = Replay(self._kept, self._kept.sampling, self._backend, depth)

        def go_on(done: int) -> bool:
            self._progress("testing the new drafter")
            return True

        def score(folder: Path) -> float:
            source = open_start(job_for(self._spec, self._course.kind, folder), folder)
            drafter = build_drafter("", source, self._spec, self._ends, self._backend, lambda _: None)
            return tokens / sum(replay.drafter(drafter, examples, go_on))

        lookup = tokens / sum(replay.lookup(self._kept.of(trained), examples))
        return len(tested), score(self._candidate), score(serving) if serving else 1.0, lookup

    def run(self, answers: Sequence[Answer]) -> None:
        record, (trained, _) = self._record, usable(answers, self._course)
        if new := fresh(trained, record):
            trained = _mixed(trained, new, random.Random(record.count))
            record.studied, record.repeats, record.passes, record.losses = answers[-1].number, 0, 0.0, 0
        number, serving = self._in_service()
        try:
            seconds, passes = self._train(
                trained, self._candidate if self._loads(self._candidate) else serving
            )
        except TrainingError:
            shutil.rmtree(self._candidate, ignore_errors=True)
            raise
        gc.collect()
        tested, candidate, rival, lookup = self._test(serving)
        adopted = candidate >= max(_BETTER * rival, _USEFUL)
        record.count, record.repeats = record.count + 1, record.repeats + 1
        record.passes += passes
        record.losses = 0 if adopted else record.losses + 1
        if adopted:
            shutil.rmtree(folder := drafter_folder(self._course, record.count), ignore_errors=True)
            self._candidate.rename(folder)
            record.serving, record.previous = record.count, number
        elif record.losses >= PATIENCE:
            shutil.rmtree(self._candidate)
        result = LessonResult(
            time=datetime.now(UTC).isoformat(timespec="seconds"),
            seconds=math.ceil(seconds),
            answers=len(trained),
            held_out=tested,
            candidate=round(candidate, 3),
            before=round(rival, 3),
            lookup=round(lookup, 3),
            adopted=adopted,
        )
        record.lessons = [*record.lessons, result][-_KEPT_RESULTS:]
        write_record(self._course, record)
        kept = {drafter_folder(self._course, one) for one in record.drafters}
        for folder in {*self._folder.glob("drafter-*")} - kept:
            shutil.rmtree(folder, ignore_errors=True)


def take_lesson(command: Learn, progress: Callable[[str], None]) -> str | None:
    """Returns why it failed, if it did."""
    try:
        answers = read_answers(Path(command.course.folder).parent)
        if is_due(answers, command.course, read_record(command.course)):
            _Lesson(command, progress).run(answers)
    except FileNotFoundError:
        return "answers that it needed were deleted, or dropped to stay within learn_bytes"
    except (LoadError, TrainingError, OSError) as error:
        return str(error)
    return None
