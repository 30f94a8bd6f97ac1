"""Adds the statistics, the benchmark queue and the dashboard to the application."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import APIRouter, FastAPI

from paceline.server.admin import dashboard, jobs, markdown, monitor
from paceline.server.admin.rescanning import Rescanning
from paceline.server.admin.stats import Stats


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    history = asyncio.create_task(app.state.stats.keep_history())
    try:
        yield
    finally:
        history.cancel()
        await app.state.markdown.close()
        if app.state.jobs:
            await app.state.jobs.close()


def install(app: FastAPI) -> None:
    """Needs `app.state.chat`, and adds `app.state.stats`, `app.state.jobs` and `app.state.markdown`."""
    app.state.stats = Stats(app.state.chat)
    app.state.jobs = None  # until a route needs the queue
    app.state.markdown = markdown.Parser()
    router = APIRouter(lifespan=_lifespan)
    for part in (monitor, jobs, markdown, dashboard):
        router.include_router(part.router)
    app.include_router(router)
    app.add_middleware(Rescanning, pool=app.state.pool)
