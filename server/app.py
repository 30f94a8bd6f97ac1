"""The ASGI application."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial

from fastapi import FastAPI
from fastapi.responses import JSONResponse

from paceline import __version__
from paceline.config.settings import Settings
from paceline.server import api
from paceline.server.admin import configuring, library, models, watch
from paceline.server.admin.tasks import Tasks
from paceline.server.guards import Guards
from paceline.server.pool import Pool
from paceline.server.pool.catalog import Catalog

_THREADS = 256  # made on demand


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    pool: Pool = app.state.pool
    # The default is a few more than the cores, which requests that wait for the sandbox would use up.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
    app.state.preload = asyncio.create_task(pool.preload())
    tending = [asyncio.create_task(job) for job in (pool.tend(), pool.tend_nodes(), pool.refresh())]
    try:
        yield
    finally:
        app.state.preload.cancel()
        for task in tending:
            task.cancel()
        await app.state.tasks.close()
        await pool.close()


def create_app(settings: Settings, pool: Pool | None = None) -> FastAPI:
    # FastAPI's two documentation pages are off because they load scripts from other sites.
    app = FastAPI(title="Paceline", version=__version__, lifespan=_lifespan, openapi_url=None)

    @app.api_route("/openapi.json", methods=["GET", "HEAD"], include_in_schema=False)
    def describe() -> JSONResponse:
        """In a thread: FastAPI's own route would build it on the event loop."""
        return JSONResponse(app.openapi())

    app.state.settings = settings
    app.state.pool = pool or Pool(settings)
    app.state.tasks = Tasks(settings, partial(app.state.pool.change_catalog, Catalog.rescanned))
    api.install(app)
    for part in (configuring, library, models):  # a model's name may hold a slash, so longer paths come first
        app.include_router(part.router)
    watch.install(app)
    app.add_middleware(Guards, settings=settings, respond=api.error_response)
    return app
