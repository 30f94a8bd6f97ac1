"""/health, and the admin routes for models and crash reports."""

from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, Request, Response

from paceline.server.errors import ApiError
from paceline.server.pool import Pool
from paceline.server.pool.status import Health, ModelStatus, PoolStatus, health, model_status, pool_status

router = APIRouter()
MODEL = "/admin/api/models/{model:path}"  # a Hub id holds a slash


async def _pool(request: Request) -> Pool:
    pool: Pool = request.app.state.pool
    return pool


ThePool = Annotated[Pool, Depends(_pool)]


@router.head("/health", include_in_schema=False)
@router.get("/health", responses={503: {"model": Health}})
async def get_health(pool: ThePool, response: Response) -> Health:
    """503 until the models named at start can answer, then 200 for as long as the server can serve."""
    state = health(pool)
    response.status_code = 200 if state.status == "ok" else 503
    return state


@router.get("/admin/api/models")
async def list_models(pool: ThePool) -> PoolStatus:
    return pool_status(pool)


@router.post(MODEL + "/load")
async def load_model(pool: ThePool, model: str) -> ModelStatus:
    """Answers when the model is ready."""
    await pool.load(model)
    return model_status(pool, pool.slot(model))


@router.post(MODEL + "/unload")
async def unload_model(pool: ThePool, model: str) -> ModelStatus:
    """Answers when its running requests have finished and its memory is free."""
    await pool.unload(model)
    return model_status(pool, pool.slot(model))


@router.post(MODEL + "/pin")
async def pin_model(pool: ThePool, model: str) -> ModelStatus:
    """Loads the model, and keeps it from eviction and idle unloading."""
    await pool.pin(model, True)
    return model_status(pool, pool.slot(model))


@router.post(MODEL + "/unpin")
async def unpin_model(pool: ThePool, model: str) -> ModelStatus:
    await pool.pin(model, False)
    return model_status(pool, pool.slot(model))


@router.post(MODEL + "/lift-quarantine")
async def lift_quarantine(pool: ThePool, model: str) -> ModelStatus:
    """Restarts the worker with its drafters. Requests in flight go on in the new one."""
    slot = pool.slot(model)
    slot.supervisor.lift_quarantine()
    if slot.supervisor.state == "restarting":
        await pool.load(model)
    return model_status(pool, slot)


@router.get(MODEL)
async def get_model(pool: ThePool, model: str) -> ModelStatus:
    return model_status(pool, pool.slot(model))


@router.get("/admin/api/crashes")
def list_crashes(pool: ThePool) -> dict[str, list[dict[str, Any]]]:
    """The crash reports on disk, newest first."""
    return {"crashes": msgspec.to_builtins(pool.reports.recent())}


@router.get("/admin/api/crashes/{report}")
def get_crash(pool: ThePool, report: str) -> dict[str, Any]:
    for candidate in pool.reports.recent():
        if candidate.id == report:
            return msgspec.structs.asdict(candidate)
    raise ApiError(404, f"There is no crash report {report[:100]!r}", code="not_found")
