"""The statistics as JSON at /admin/api/stats, and for Prometheus at /metrics."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel

from paceline.server.admin.counters import Counters
from paceline.server.admin.stats import KEPT_STEPS, NO_MODEL, Reading, Stats, worker_bytes

router = APIRouter()
RATE_STEPS = 5
RECENT_STEPS = 60


class DrafterStats(BaseModel):
    rounds: int
    drafted: int
    accepted: int
    tokens_per_round: float  # in the rounds that it drafted, the target's own token included


class Totals(BaseModel):
    requests: int  # that have ended
    outcomes: dict[str, int]
    running: int
    waiting: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    resumes: int


class ModelStats(Totals):
    tokens_per_round: float | None
    drafters: dict[str, DrafterStats]
    memory_bytes: int


class Point(BaseModel):
    """One stretch of time. None where nothing happened that it could describe."""

    uptime_s: float  # at its end
    tokens_per_second: float
    first_token_ms: float | None
    cache_hit_rate: float | None
    running: int
    waiting: int
    memory_bytes: int


class ServerStats(Totals):
    uptime_s: float
    tokens_per_second: float  # over the last five seconds
    first_token_ms: float | None  # this and the next are over the last minute
    cache_hit_rate: float | None
    memory_bytes: int
    memory_budget: int
    models: dict[str, ModelStats]
    history: list[Point]


def _totals(counters: Sequence[Counters]) -> dict[str, object]:
    outcomes: Counter[str] = sum((c.outcomes for c in counters), Counter())
    names = [name for name in Totals.model_fields if name not in ("requests", "outcomes")]
    sums = {name: sum(getattr(c, name) for c in counters) for name in names}
    return {"requests": outcomes.total(), "outcomes": outcomes, **sums}


def _model(counters: Counters, memory_bytes: int) -> ModelStats:
    drafters = {
        name: DrafterStats(**vars(own), tokens_per_round=1 + own.accepted / own.rounds)
        for name, own in counters.drafters.items()
    }
    per_round = counters.output_tokens / counters.rounds if counters.rounds else None
    own = {"tokens_per_round": per_round, "drafters": drafters, "memory_bytes": memory_bytes}
    return ModelStats.model_validate(_totals([counters]) | own)


def _point(before: Reading, after: Reading, started: float) -> Point:
    firsts, prompts = after.first_tokens - before.first_tokens, after.prompt_tokens - before.prompt_tokens
    return Point(
        uptime_s=round(after.at - started, 1),
        tokens_per_second=round(
            (after.output_tokens - before.output_tokens) / max(after.at - before.at, 0.1), 1
        ),
        first_token_ms=round(1000 * (after.first_token_s - before.first_token_s) / firsts, 1)
        if firsts
        else None,
        cache_hit_rate=round((after.cached_tokens - before.cached_tokens) / prompts, 3) if prompts else None,
        running=after.running,
        waiting=after.waiting,
        memory_bytes=after.memory_bytes,
    )


@router.get("/admin/api/stats")
async def get_stats(
    request: Request, history: Annotated[int, Query(ge=0, le=KEPT_STEPS, description="In seconds.")] = 0
) -> ServerStats:
    """Counters since the server started, requests in flight included."""
    stats: Stats = request.app.state.stats
    models = stats.counters()
    now = stats.read(list(models.values()))
    readings = list(stats.history) or [now]
    recent = _point(readings[-RECENT_STEPS:][0], now, stats.started)
    memory = {slot.id: worker_bytes(slot) for slot in stats.pool.slots()}
    own = {
        "uptime_s": round(now.at - stats.started, 1),
        "tokens_per_second": _point(readings[-RATE_STEPS:][0], now, stats.started).tokens_per_second,
        "first_token_ms": recent.first_token_ms,
        "cache_hit_rate": recent.cache_hit_rate,
        "memory_bytes": now.memory_bytes,
        "memory_budget": stats.pool.budget,
        "models": {name: _model(c, memory.get(name, 0)) for name, c in models.items() if name != NO_MODEL},
        "history": [_point(*pair, stats.started) for pair in itertools.pairwise(readings[-history - 1 :])],
    }
    return ServerStats.model_validate(_totals(list(models.values())) | own)


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def get_metrics(request: Request) -> Response:
    """The same counters in Prometheus's text format."""
    from paceline.server.admin.metrics import MEDIA_TYPE, exposition

    return Response(exposition(request.app.state.stats), media_type=MEDIA_TYPE)
