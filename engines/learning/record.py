"""The lessons so far, and whether another is due. This module imports no MLX.

A course is one line of drafters, each trained from the one before. Its folder holds `lessons.json`, the
drafter in service and the one before it, under their numbers, and the `candidate` that is being trained.
"""

import os
from collections.abc import Sequence
from pathlib import Path

import msgspec

from paceline.engines.learning.answers import Answer
from paceline.engines.messages import Course, LessonResult

FORMAT_VERSION = 1
PATIENCE = 2  # lessons in a row that gain nothing, before it waits for more traffic
_FILE = "lessons.json"
_MOST_PASSES = 8.0  # over the same answers
_LEAST_TRAINED, _LEAST_HELD_OUT, _LEAST_TOKENS = 16, 4, 400
_FRESH_SHARE = 0.1  # of the tokens, at least, for new traffic to be worth a lesson


class Record(msgspec.Struct, kw_only=True):
    version: int = FORMAT_VERSION
    serving: int | None = None  # the number of a drafter; None is the one that the course began with
    previous: int | None = None
    studied: int = 0  # the number of the latest answer when fresh traffic was last taken up...
    repeats: int = 0  # ...the lessons since...
    passes: float = 0.0  # ...and their passes over the answers
    losses: int = 0  # in a row
    count: int = 0  # of all lessons
    lessons: list[LessonResult] = []  # the latest
    rebuilt: bool = False  # from the drafters' folders, since the file was damaged

    @property
    def drafters(self) -> list[int]:
        """Those that are kept, in the order in which they are tried."""
        return [number for number in (self.serving, self.previous) if number]


class _Versioned(msgspec.Struct):
    version: int


def read_record(course: Course) -> Record:
    """Raises ValueError for one that cannot be used."""
    file = Path(course.folder) / _FILE
    try:
        text = file.read_bytes()
        if (version := msgspec.json.decode(text, type=_Versioned).version) == FORMAT_VERSION:
            return msgspec.json.decode(text, type=Record)
    except (FileNotFoundError, NotADirectoryError):
        return Record()
    except OSError as error:
        raise ValueError(f"{file} cannot be read ({error.strerror})") from None
    except msgspec.DecodeError:
        names = (folder.name.removeprefix("drafter-") for folder in file.parent.glob("drafter-*"))
        previous, serving = [None, None, *sorted(int(name) for name in names if name.isdecimal())][-2:]
        return Record(serving=serving, previous=previous, count=serving or 0, rebuilt=True)
    raise ValueError(f"{file} is of format {version}, which a later release wrote")


def write_record(course: Course, record: Record) -> None:
    with (partial := Path(course.folder) / f"{_FILE}.partial").open("wb", buffering=0) as stream:
        stream.write(msgspec.json.encode(msgspec.structs.replace(record, rebuilt=False)))
        os.fsync(stream.fileno())
    partial.replace(partial.with_name(_FILE))


def drafter_folder(course: Course, number: int) -> Path:
    return Path(course.folder) / f"drafter-{number}"


def usable(answers: Sequence[Answer], course: Course) -> tuple[list[Answer], list[Answer]]:
    """Those to train on, and those that are held out."""
    own = [answer for answer in answers if answer.taps == course.taps]
    return [one for one in own if not one.held_out], [one for one in own if one.held_out]


def fresh(trained: Sequence[Answer], record: Record) -> list[Answer]:
    """Those that no lesson has taken up, if they are enough for one."""
    new = [answer for answer in trained if answer.number > record.studied]
    least = max(_LEAST_TOKENS, _FRESH_SHARE * sum(answer.size for answer in trained))
    return new if sum(answer.size for answer in new) >= least else []


def is_enough(answers: Sequence[Answer], course: Course) -> bool:
    trained, held_out = usable(answers, course)
    return len(trained) >= _LEAST_TRAINED and len(held_out) >= _LEAST_HELD_OUT


def is_due(answers: Sequence[Answer], course: Course, record: Record) -> bool:
    if not (course.trains and is_enough(answers, course)):
        return False
    gaining = bool(record.count) and record.losses < PATIENCE and record.passes < _MOST_PASSES
    return gaining or bool(fresh(usable(answers, course)[0], record))
