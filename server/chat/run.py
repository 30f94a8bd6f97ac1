"""One request's choices, run on a leased worker and read into events."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace
from typing import ParamSpec, TypeVar

import msgspec

from paceline.engines.messages import Finished, Logprob, Prefilled, Started, Tokens
from paceline.server.chat.events import Begun, Event, PromptProgress, Scored, TokenScore
from paceline.server.chat.plan import Plan
from paceline.server.chat.reader import Reader
from paceline.server.chat.record import Record
from paceline.server.chat.request import ChatRequest
from paceline.server.formats.description import JSON
from paceline.server.pool import Lease, Resumed

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity; this is OpenAI's stand-in


class Run:
    def __init__(
        self, request: ChatRequest, plan: Plan, lease: Lease, record: Record, emit: Callable[[Event], None]
    ) -> None:
        self._request, self._plan, self._lease = request, plan, lease
        self._record, self._emit = record, emit
        self._prefilled = [asyncio.Event() for _ in plan.prompts]

    async def all_choices(self, images: list[bytes]) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                for index in range(len(self._plan.work)):
                    group.create_task(self._choice(index, images))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _choice(self, index: int, images: list[bytes]) -> None:
        record = self._record
        which, rank = divmod(index, self._request.n)
        if rank and self._request.reuse:
            await self._prefilled[which].wait()  # then the prompt comes from the prefix cache
        reader = Reader(self._plan.rules, self._plan.prompts[which])
        work = msgspec.structs.replace(self._plan.work[index], images=images)
        started: Started | None = None
        began, cut, resumes = 0.0, self._request.prompt_only, 0
        scores = [TokenScore(self._plan.model.vocabulary.data(work.prompt[0]), None)]  # of the prompt
        async with aclosing(self._lease.generate(work)) as events:
            async for event in events:
                match event:
                    case Started() if started is None:
                        started, began = event, time.monotonic()
                        self._started(event, counts=rank == 0)
                        self._progress(index, event, event.cached_tokens, began)
                    case Prefilled():
                        assert started is not None
                        self._progress(index, started, event.done, began)
                        if event.logprobs:
                            scored = work.prompt[len(scores) : len(scores) + len(event.logprobs)]
                            scores += map(self._score, scored, event.logprobs)
                    case Tokens():
                        self._prefilled[which].set()
                        if work.score_prompt and scores:
                            self._emit(Scored(scores, index, prompt=True))
                            scores = []
                        if self._request.prompt_only:  # the worker's one token is not wanted
                            record.first_token_at = record.first_token_at or time.monotonic()
                            continue
                        await self._round(event, reader, index)
                        if reader.satisfied:
                            break
                    case Resumed():
                        resumes += 1
                        record.resumes = max(record.resumes, resumes)
                    case Finished():
                        cut = cut or event.reason == "length"
        self._prefilled[which].set()
        ended = await self._read(reader.finish, cut=cut)
        self._pieces(reader, index)
        record.reasoning_tokens += reader.reasoning_tokens
        record.engine = self._lease.ready.engine
        if ended.looped:
            record.looped = True
            log.info("The loop guard ended an answer of %s that was repeating itself", record.name)
        if index == 0:
            record.outcome = ended.reason
        self._emit(replace(ended, choice=index))

    async def _read(self, step: Callable[P, T], *arguments: P.args, **named: P.kwargs) -> T:
        """Giving a bare value its type walks the client's schema, and may wait for the sandbox."""
        calls = self._plan.rules.calls
        if calls and calls.exact and calls.format.arguments != JSON:
            return await asyncio.to_thread(step, *arguments, **named)
        return step(*arguments, **named)

    def _started(self, event: Started, *, counts: bool) -> None:
        record = self._record
        if counts:
            record.prompt_tokens += event.prompt_tokens
            record.cached_tokens += event.cached_tokens
            record.skipped_tokens += event.skipped_tokens
        if record.started_at is None:
            record.started_at = time.monotonic() - event.choosing_s
            self._emit(Begun(event.prompt_tokens, event.cached_tokens))

    def _progress(self, index: int, started: Started, done: int, began: float) -> None:
        if self._request.progress and index == 0:
            elapsed_ms = round((time.monotonic() - began) * 1000)
            self._emit(PromptProgress(started.prompt_tokens, started.cached_tokens, done, elapsed_ms))

    async def _round(self, event: Tokens, reader: Reader, index: int) -> None:
        split = event.accepted if self._request.mark_drafts else 0
        used = 0
        for end, drafted in ((split, True), (len(event.tokens), False)):
            # Token by token, so that a stop inside a draft counts as it would without one.
            while used < min(end, len(event.tokens)) and not reader.satisfied:
                await self._read(reader.feed, event.tokens[used])
                if event.logprobs:  # a piece for each token, so that a score can go with its own text
                    self._scored(event.tokens[used], event.logprobs[used], index)
                    self._pieces(reader, index, drafted=drafted)
                used += 1
            self._pieces(reader, index, drafted=drafted)

        record = self._record
        record.last_token_at = time.monotonic()
        if record.first_token_at is None:
            record.first_token_at, record.first_round_tokens = record.last_token_at, used
        record.completion_tokens += used
        record.rounds += 1
        if event.drafter is not None and event.drafted:
            drafting = record.drafters[event.drafter]
            drafting.rounds += 1
            drafting.drafted += event.drafted
            drafting.accepted += min(event.accepted, used)

    def _pieces(self, reader: Reader, index: int, *, drafted: bool = False) -> None:
        for piece in reader.take():
            piece.choice, piece.drafted = index, drafted
            self._emit(piece)

    def _scored(self, token: int, entry: Logprob, index: int) -> None:
        # Who scores a prompt asks for one token more and drops the last score, even if it is the end token's.
        if self._request.score_prompt or token not in self._plan.work[index].stop_tokens:
            self._emit(Scored([self._score(token, entry)], index))

    def _score(self, token: int, entry: Logprob) -> TokenScore:
        def score(token: int, logprob: float, top: tuple[TokenScore, ...] = ()) -> TokenScore:
            return TokenScore(self._plan.model.vocabulary.data(token), max(_LOWEST_LOGPROB, logprob), top)

        return score(token, entry.logprob, tuple(score(*other) for other in entry.top))
