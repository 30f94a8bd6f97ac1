"""The result file of one model, benchmark and mode."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from paceline.client.accuracy.advice import START_AFRESH
from paceline.client.accuracy.question import Question
from paceline.client.errors import EvalError
from paceline.client.intervals import wilson

FORMAT_VERSION = 1
Outcome = Literal["correct", "wrong", "cut_off", "unparsed", "error"]


class Answer(Struct, kw_only=True):
    id: str
    correct: bool
    outcome: Outcome
    expected: str
    predicted: str | None
    question: str
    raw_response: str
    reasoning: str = ""
    detail: str = ""
    category: str
    time_s: float = 0.0
    first_token_s: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0


class Turn(Struct, kw_only=True):
    """In an ablation, one server's go at a few questions."""

    ids: list[str]
    output_tokens: int
    time_s: float
    memory_bytes: int | None


class Summary(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    model_id: str
    benchmark: str
    thinking: bool  # as asked for
    thinking_used: bool = False  # as seen in the replies
    ablated: str | None = None
    accuracy: float = 0.0
    interval: tuple[float, float] = (0.0, 1.0)
    correct: int = 0
    total: int = 0  # answered so far
    planned: int = 0
    wrong: int = 0
    cut_off: int = 0
    unparsed: int = 0
    errors: int = 0
    time_s: float = 0.0  # while at least one request was open
    prompt_tokens: int = 0
    output_tokens: int = 0
    category_scores: dict[str, float] = {}
    settings: dict[str, Any] = {}  # all that shapes an answer: a run resumes only if they are the same


class Result(Summary, kw_only=True):
    questions: list[Answer] = []
    turns: list[Turn] = []

    @property
    def filename(self) -> str:
        parts = [self.model_id.replace("/", "--"), self.benchmark, "think" if self.thinking else "no-think"]
        parts += [f"without-{self.ablated}"] if self.ablated else []
        return re.sub(r"[^\w.-]", "-", "_".join(parts)).lstrip(".") + ".json"

    def encode(self) -> bytes:
        """Brings the totals up to date first."""
        answers = self.questions
        count = Counter(answer.outcome for answer in answers)
        self.total, self.correct, self.wrong = len(answers), count["correct"], count["wrong"]
        self.cut_off, self.unparsed, self.errors = count["cut_off"], count["unparsed"], count["error"]
        self.accuracy = self.correct / max(1, self.total)
        self.interval = wilson(self.correct, self.total)
        self.thinking_used = any(answer.reasoning.strip() for answer in answers)
        self.prompt_tokens = sum(answer.prompt_tokens for answer in answers)
        self.output_tokens = sum(answer.output_tokens for answer in answers)
        asked = Counter(answer.category for answer in answers)
        right = Counter(answer.category for answer in answers if answer.correct)
        self.category_scores = {category: right[category] / asked[category] for category in sorted(asked)}
        return msgspec.json.format(msgspec.json.encode(self), indent=1)

    def resume(self, folder: Path, sample: Sequence[Question]) -> None:
        """Takes over what an earlier run saved. A file from other work is never overwritten."""
        path = folder / self.filename
        if not path.exists():
            return
        try:
            content = path.read_bytes()
            if (found := msgspec.json.decode(content, type=_Versioned).format_version) != FORMAT_VERSION:
                raise ValueError(f"its format version is {found}, not {FORMAT_VERSION}")
            saved = msgspec.json.decode(content, type=Result)
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise EvalError(f"cannot resume from {path}: {error}. {START_AFRESH}") from None
        kept = [answer for answer in saved.questions if answer.outcome != "error"]  # those are asked again
        if not kept:
            return
        for key, value in self.settings.items():
            if saved.settings.get(key) != value:
                raise EvalError(
                    f"{path} was made with {key} {saved.settings.get(key)}, not {value}. {START_AFRESH}"
                )
        asked = {(question.id, question.prompt, question.expected) for question in sample}
        if strays := sum((answer.id, answer.question, answer.expected) not in asked for answer in kept):
            cause = "a larger --limit or other data"
            raise EvalError(
                f"{path} holds {strays} answers outside this sample, from {cause}. {START_AFRESH}"
            )
        self.questions, self.turns, self.time_s = kept, saved.turns, saved.time_s


def read_summary(path: Path) -> Summary:
    """Reads only the top of the file, which `Result.encode` puts before the answers."""
    with path.open("rb") as file:
        lines = list(itertools.takewhile(lambda line: not line.startswith(b' "questions":'), file))
    head = b"".join(lines)
    return msgspec.json.decode(head + b'"questions": []}' if head.endswith(b",\n") else head, type=Summary)


class _Versioned(Struct):
    format_version: int
