"""The one set of counters. All traffic feeds it, since all traffic passes through `Chat`."""

import asyncio
import contextlib
import copy
import logging
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass

import psutil

from paceline.server.admin.counters import Counters
from paceline.server.chat import Chat
from paceline.server.chat.record import Record
from paceline.server.pool.lease import Slot

log = logging.getLogger(__name__)

STEP_S = 1.0
KEPT_STEPS = 900
NO_MODEL = ""  # for requests that name none that is served: a client's words never become a label


@dataclass(frozen=True)
class Reading:
    """Totals and gauges at one moment. Rates are the differences between readings."""

    at: float  # time.monotonic()
    output_tokens: int
    prompt_tokens: int
    cached_tokens: int
    first_tokens: int
    first_token_s: float  # summed
    running: int
    waiting: int
    memory_bytes: int


class Stats:
    def __init__(self, chat: Chat) -> None:
        self.pool = chat.pool
        self.started = time.monotonic()
        self.history: deque[Reading] = deque(maxlen=KEPT_STEPS + 1)
        self._chat = chat
        self._ended: defaultdict[str, Counters] = defaultdict(Counters)
        chat.observers.append(self._observe)

    def counters(self) -> dict[str, Counters]:
        """By model, with the requests in flight as far as they have come."""
        models = {slot.id: Counters() for slot in self.pool.slots()} | self._ended
        running = self._chat.in_flight
        for name in {record.model_id or NO_MODEL for record in running}:
            models[name] = copy.deepcopy(models.get(name, Counters()))
        for record in running:
            models[record.model_id or NO_MODEL].add(record)
        return models

    def read(self, counters: Sequence[Counters]) -> Reading:
        workers = sum(worker_bytes(slot) for slot in self.pool.slots())
        workers += sum(
            _resident(pid) for slot in self.pool.slots() if (pid := self.pool.tutor.pid(slot.supervisor))
        )
        return Reading(
            at=time.monotonic(),
            output_tokens=sum(c.output_tokens for c in counters),
            prompt_tokens=sum(c.prompt_tokens for c in counters),
            cached_tokens=sum(c.cached_tokens for c in counters),
            first_tokens=sum(sum(c.first_token.counts) for c in counters),
            first_token_s=sum(c.first_token.total for c in counters),
            running=sum(c.running for c in counters),
            waiting=sum(c.waiting for c in counters),
            memory_bytes=workers + _resident(None),
        )

    async def keep_history(self) -> None:
        while True:
            self.history.append(self.read(list(self.counters().values())))
            await asyncio.sleep(STEP_S)

    def _observe(self, record: Record) -> None:
        self._ended[record.model_id or NO_MODEL].add(record)
        log.info("%s", describe(record))


def worker_bytes(slot: Slot) -> int:
    """The larger of what the system and MLX say: Metal's buffers need not count as resident."""
    worker, report = slot.supervisor.worker, slot.supervisor.report
    if worker is None or worker.process is None:
        return 0
    return max(_resident(worker.process.pid), report.memory_bytes if report else 0)


def _resident(pid: int | None) -> int:
    with contextlib.suppress(psutil.Error):
        return int(psutil.Process(pid).memory_info().rss)
    return 0


def describe(record: Record) -> str:
    """The log line of a request that has ended. A record holds no text, so neither can this."""
    fields = {
        "model": record.name or "-",
        "outcome": f"error:{record.status}" if record.outcome == "error" else record.outcome,
        "prompt": record.prompt_tokens,
        "cached": record.cached_tokens,
        "output": record.completion_tokens,
        "total_ms": round(1000 * ((record.ended_at or record.received_at) - record.received_at)),
    }
    if record.first_token_s is not None:
        fields |= {
            "first_token_ms": round(1000 * record.first_token_s),
            "tokens_per_s": f"{record.tokens_per_second:.1f}",
            "tokens_per_round": f"{record.completion_tokens / max(record.rounds, 1):.2f}",
            "engine": record.engine,
        }
    if record.skipped_tokens:
        fields["skipped"] = record.skipped_tokens
    if record.looped:
        fields["looped"] = "true"
    if record.resumes:
        fields["resumes"] = record.resumes
    return "request " + " ".join(f"{key}={value}" for key, value in fields.items())
