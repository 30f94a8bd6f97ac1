"""Asks one benchmark's questions, scores the replies, and keeps the result file current."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path

from paceline.client.accuracy.advice import RUN_AGAIN
from paceline.client.accuracy.question import Benchmark, Question, Verdict
from paceline.client.accuracy.results import Answer, Outcome, Result
from paceline.client.endpoint import Body, Endpoint, Reply
from paceline.client.errors import EvalError, RequestError
from paceline.client.files import replace_file

PRIORITY = -100
SAVE_EVERY_S = 2.0
SAVING_SHARE = 0.05  # of the time, at most: a whole benchmark with thinking makes hundreds of megabytes
RETRY_WAITS_S = (1, 2, 5, 10)
BUSY_PATIENCE_S = 1800  # for a server that answers, and says to come back later
REFUSALS = (400, 413, 422, 500)  # of this question; any other status would meet the next one too
MOST_ERRORS_IN_A_ROW = 10


class Sheet:
    """One result file in the making."""

    def __init__(
        self, benchmark: Benchmark, sample: Sequence[Question], result: Result, folder: Path
    ) -> None:
        self.benchmark = benchmark
        self.sample = sample
        self.result = result
        self.path = folder / result.filename
        self._saved = (-1, -1)  # how many answers and turns the file holds
        self._open = 0
        self._since = 0.0
        self._errors = 0

    def pending(self) -> list[Question]:
        done = {answer.id for answer in self.result.questions}
        return [question for question in self.sample if question.id not in done]

    def save(self) -> None:
        if self._saved != (held := (len(self.result.questions), len(self.result.turns))):
            self._tick(0)
            replace_file(self.path, self.result.encode())
            self._saved = held

    async def fill(
        self,
        endpoint: Endpoint,
        questions: Sequence[Question],
        parallel: int,
        advance: Callable[[Result], None],
    ) -> None:
        queue = iter(questions)

        async def work() -> None:
            for question in queue:
                self.result.questions.append(await self._answer(endpoint, question))
                advance(self.result)

        await together([work() for _ in range(parallel)])

    def _tick(self, opened: int) -> None:
        now = time.perf_counter()
        if self._open:
            self.result.time_s += now - self._since
        self._open, self._since = self._open + opened, now

    def _body(self, question: Question) -> Body:
        settings = self.result.settings
        turns = (("system", question.system), ("user", question.prompt))
        return {
            "messages": [{"role": role, "content": content} for role, content in turns if content],
            "chat_template_kwargs": {"enable_thinking": self.result.thinking},
            "priority": PRIORITY,
            **{key: settings[key] for key in ("max_tokens", "temperature", "seed")},
            **({"tools": question.tools} if question.tools else {}),
        }

    async def _answer(self, endpoint: Endpoint, question: Question) -> Answer:
        outcome: Outcome
        try:
            self._tick(+1)
            try:
                reply = await _ask(endpoint, self._body(question))
            finally:
                self._tick(-1)
        except RequestError as error:
            self._errors += 1
            if error.status not in REFUSALS or self._errors >= MOST_ERRORS_IN_A_ROW:
                raise EvalError(f"{error}\n{RUN_AGAIN}") from None
            reply, verdict, outcome = Reply(), Verdict(None, detail=str(error)), "error"
        else:
            self._errors = 0
            if reply.finish_reason == "length":  # whatever it holds is not the model's last word
                verdict, outcome = Verdict(None), "cut_off"
            else:
                verdict = await asyncio.to_thread(self.benchmark.score, question, reply)
                outcome = (
                    "correct" if verdict.correct else "unparsed" if verdict.predicted is None else "wrong"
                )
        return Answer(
            id=question.id,
            correct=verdict.correct,
            outcome=outcome,
            expected=question.expected,
            predicted=verdict.predicted,
            question=question.prompt,
            raw_response=reply.output.removeprefix(reply.reasoning),
            reasoning=reply.reasoning,
            detail=verdict.detail,
            category=question.category,
            time_s=round(reply.time_s, 4),
            first_token_s=round(reply.first_token_s, 4),
            prompt_tokens=reply.prompt_tokens,
            cached_tokens=reply.cached_tokens,
            output_tokens=reply.output_tokens,
        )


async def _ask(endpoint: Endpoint, body: Body) -> Reply:
    """Waits out a full queue or a restart: a run of many hours must not end for either."""
    waits: Iterator[float] = iter(RETRY_WAITS_S)
    deadline = time.monotonic() + BUSY_PATIENCE_S
    while True:
        try:
            return await endpoint.ask(body)
        except RequestError as error:
            wait = None
            if error.status in (429, 503) and time.monotonic() < deadline:
                wait = error.retry_after or RETRY_WAITS_S[1]
            elif error.status in (None, 502, 504):
                wait = next(waits, None)
            if wait is None:
                raise
        await asyncio.sleep(wait)


async def together(jobs: Sequence[Awaitable[None]], beside: Sequence[Awaitable[None]] = ()) -> None:
    """Until all `jobs` end or anything fails. Unlike a TaskGroup, it raises the first error as it is."""
    needed = [asyncio.ensure_future(job) for job in jobs]
    tasks = {*needed, *map(asyncio.ensure_future, beside)}
    try:
        while not all(task.done() for task in needed):
            done, tasks = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*needed, *tasks, return_exceptions=True)


async def saving(sheets: Sequence[Sheet], job: Awaitable[None]) -> None:
    """Runs `job`, and saves the sheets as it goes and however it ends."""

    async def keep() -> None:
        while True:
            start = time.monotonic()
            for sheet in sheets:
                sheet.save()
            await asyncio.sleep(max(SAVE_EVERY_S, (time.monotonic() - start) / SAVING_SHARE))

    try:
        await together([job], beside=[keep()])
    finally:
        for sheet in sheets:
            sheet.save()
