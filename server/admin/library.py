"""Routes that download, quantise and remove models: the admin API's, and two of Ollama's."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict, Field

from paceline.config import locations
from paceline.config.settings import ConfigError
from paceline.server.admin.models import MODEL, ThePool
from paceline.server.admin.tasks import Task, Tasks
from paceline.server.api.ollama.common import NDJSON, NamedBody
from paceline.server.api.relay import Json
from paceline.server.api.transport import JsonRoute, json_response, while_connected
from paceline.server.errors import ApiError
from paceline.server.guards.access import Access
from paceline.server.pool import Pool
from paceline.server.pool.catalog import Catalog
from paceline.server.pool.downloaded import own_models
from paceline.server.pool.fit import Fit, fit_of
from paceline.server.pool.library import other_rows, served_rows
from paceline.server.pool.removal import NoSuchModel, plan_removal, why_kept

router = APIRouter(route_class=JsonRoute)
_PROGRESS_S = 0.2


class Named(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    model: str = Field(min_length=1, max_length=500)


class Quantizing(Named):
    bits: float = Field(4.9, gt=0, le=16)
    minutes: float | None = Field(None, gt=0)


class PullBody(NamedBody):
    stream: bool = True


@contextmanager
def _refusing(status: int, code: str) -> Iterator[None]:
    try:
        yield
    except NoSuchModel as error:
        raise ApiError(404, str(error), code="model_not_found", param="model") from None
    except ConfigError as error:
        raise ApiError(status, str(error), code=code, param="model") from None


def _tasks(http: Request) -> Tasks:
    tasks: Tasks = http.app.state.tasks
    return tasks


def _hub_id(name: str) -> str:
    if locations.as_hub_id(location := locations.from_address(name.strip())) is None:
        message = f"{name[:200]!r} is not the name of a model on Hugging Face, which is OWNER/NAME[:TAG]"
        raise ApiError(400, message, code="model_not_found", param="model")
    return location


def _pull(http: Request, name: str) -> Task:
    return _tasks(http).start("pull", location := _hub_id(name), ["--in-lines", location])


@router.get("/admin/api/library")
def get_library(pool: ThePool) -> Json:
    """What `paceline models --json` lists, and what can be done with each."""
    catalog = pool.catalog
    rows = list(served_rows(catalog, pool.budget))

    def described(row: Json) -> Json:
        entry, path = catalog.entries.get(row["name"]), Path(row["path"])
        kept = (
            "the server was started with it"
            if row["name"] == catalog.default
            else why_kept(path, catalog.settings)
        )
        plain = entry and not (
            entry.checkpoint.gguf or entry.checkpoint.quantized_bits or entry.checkpoint.embeds
        )
        return row | {"served": bool(entry), "not_removable": kept, "quantizable": bool(plain)}

    return {"models": [described(asdict(row)) for row in (*rows, *other_rows(catalog.settings, rows))]}


@router.post("/admin/api/fit")
def check_fit(pool: ThePool, body: Named) -> Fit:
    """Whether a model on the Hub would fit. It downloads the tokenizer and the headers, and keeps nothing."""
    with _refusing(400, "download_failed"):
        return fit_of(_hub_id(body.model), pool.catalog, pool.budget)


@router.post("/admin/api/pull")
async def start_pull(http: Request, body: Named) -> Task:
    """Downloads or updates a model, which is then served."""
    return _pull(http, body.model)


@router.post("/admin/api/quantize")
async def start_quantizing(http: Request, pool: ThePool, body: Quantizing) -> Task:
    """Runs `paceline quantize` into `home/models`, from where the result is served."""
    served = pool.resolve(body.model)
    name = f"{Path(served.model_id.partition('@')[0]).name}-{body.bits:g}bit".lstrip(".")
    output = own_models(pool.catalog.settings.home) / name
    flags = {"model": served.path, "output": output, "bits": body.bits, "minutes": body.minutes}
    return _tasks(http).start("quantize", name, [f"--{key}={value}" for key, value in flags.items() if value])


@router.get("/admin/api/tasks")
async def list_tasks(http: Request) -> dict[str, list[Task]]:
    """Those since the server started, oldest first."""
    return {"tasks": list(_tasks(http).all.values())}


@router.delete("/admin/api/tasks/{task}")
async def remove_task(http: Request, task: str) -> Task:
    """Cancels one that runs, or takes one that has ended off the list."""
    return await _tasks(http).remove(task)


async def _remove(pool: Pool, name: str) -> Json:
    served, catalog = None, pool.catalog
    with suppress(ApiError):
        served = pool.resolve(name)
    if served and served.name != served.model_id:
        message = f"{served.name} is only another name of {served.model_id}, and has no files of its own"
        raise ApiError(409, message, code="not_removable", param="model")
    if served and served.name == catalog.default:
        message = f"{served.name} is not removed: the server was started with it, and would download it again"
        raise ApiError(409, message, code="not_removable", param="model")
    with _refusing(409, "not_removable"):
        place = catalog.place_of(served.name) if served else None
        removal = await asyncio.to_thread(
            plan_removal, served.name if served else name, catalog.settings, place
        )
        if served:
            await pool.unload(served.name)
        await asyncio.to_thread(removal.run)
    await pool.change_catalog(Catalog.rescanned)
    return {"removed": removal.name, "freed_bytes": removal.nbytes, "notes": removal.notes}


@router.delete(MODEL)
async def remove_model(pool: ThePool, model: str) -> Json:
    """Deletes a downloaded model's files, once its running requests have finished."""
    return await _remove(pool, model)


def _as_admin(http: Request) -> None:
    """Without a key, the other routes of Ollama's answer anybody who can reach them."""
    access, client = Access(http.app.state.settings), http.client.host if http.client else ""
    if error := access.check_page("/admin", http.headers) or access.check_caller(
        "/admin", http.headers, client
    ):
        message = "Downloading and deleting models need the API key, or without one a program on this machine"
        raise ApiError(403, message, code=error.code)


async def _progress(task: Task) -> AsyncIterator[Json]:
    """In Ollama's words. Its clients draw a bar for each digest."""
    yield {"status": "pulling manifest"}
    digest = hashlib.sha256(task.model.encode()).hexdigest()
    while True:
        ended = task.state != "running"
        if task.total:
            sizes = {"total": task.total, "completed": task.completed}
            yield {"status": f"pulling {digest[:12]}", "digest": f"sha256:{digest}"} | sizes
        if ended:
            yield (
                {"status": "success"}
                if task.state == "done"
                else {"error": task.error or "The download was cancelled"}
            )
            return
        await asyncio.sleep(_PROGRESS_S)


@router.post("/api/pull", tags=["Ollama"])
async def ollama_pull(http: Request, pool: ThePool, body: PullBody) -> Response:
    """Succeeds at once for a model that is served. A download goes on if its client leaves."""
    try:
        body.served(http)
        return json_response({"status": "success"})
    except ApiError as error:
        if error.status != 404 and body.model not in pool.catalog.broken:  # as after it was removed
            raise
        if locations.as_hub_id(locations.from_address(body.model)) is None:
            if error.status != 404:
                raise
            message = f"{error.message}. To download one from Hugging Face, write hf.co/OWNER/NAME[:TAG]"
            raise ApiError(404, message, code=error.code) from None
    _as_admin(http)
    lines = _progress(_pull(http, body.model))
    if body.stream:
        return StreamingResponse(
            (msgspec.json.encode(line) + b"\n" async for line in lines), media_type=NDJSON
        )

    async def last() -> Json:
        return [line async for line in lines if "digest" not in line][-1]

    return json_response(
        outcome := await while_connected(http, last()), status=500 if "error" in outcome else 200
    )


@router.delete("/api/delete", tags=["Ollama"])
async def ollama_delete(http: Request, pool: ThePool, body: NamedBody) -> Response:
    _as_admin(http)
    if not body.model:
        raise ApiError(400, "Name the model to delete", code="model_required", param="model")
    name = body.model
    with suppress(ApiError):
        name = body.served(http).name
    await _remove(pool, name)
    return Response()
