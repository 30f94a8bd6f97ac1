"""The routes of the accuracy queue. The benchmarks' code is imported only when one of them is called."""

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from fastapi import APIRouter, Depends, Request, Response
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

from paceline.config.files import printable
from paceline.config.settings import ConfigError
from paceline.server.errors import ApiError

if TYPE_CHECKING:
    from paceline.server.admin.job_queue import Job, Jobs

router = APIRouter(prefix="/admin/api/bench/accuracy/queue")


class NewJob(BaseModel):
    """The options of `paceline eval`. The second names are those that oMLX's clients send."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    model_id: str | None = Field(None, validation_alias=AliasChoices("model_id", "model"))
    benchmarks: list[str] | dict[str, NonNegativeInt] = Field(
        description="Names, or a limit for each; 0 is all."
    )
    limit: PositiveInt | None = None
    thinking: Literal["off", "on", "both"] | bool = Field(
        "off", validation_alias=AliasChoices("thinking", "enable_thinking")
    )
    parallel: int = Field(4, ge=1, le=256, validation_alias=AliasChoices("parallel", "batch_size"))
    max_tokens: PositiveInt | None = None
    temperature: float = Field(0, ge=0, le=2)
    seed: int = Field(0, ge=-(2**63), lt=2**63)
    data: str | dict[str, str] = Field(
        {}, description="A name in the server's eval-data folder, or one for each benchmark."
    )


async def _jobs(request: Request) -> "Jobs":
    from paceline.server.admin.job_queue import Jobs

    state = request.app.state
    read = state.jobs or await asyncio.to_thread(Jobs, state.settings)
    jobs: Jobs = state.jobs or read  # another request may have been quicker
    state.jobs = jobs
    return jobs


def _job(jobs: "Jobs", id: str) -> "Job":
    if (job := jobs.all.get(id)) is None:
        raise ApiError(404, f"There is no job {id[:100]!r}", code="not_found")
    return job


def _data(jobs: "Jobs", files: dict[str, Path], name: str) -> Path:
    """A name is looked up, never joined to a path."""
    if name not in files:
        raise ApiError(
            400,
            f"There is no {name[:100]!r} in {jobs.data_folder}. A job's data is the name of a file or folder"
            f" there, not a path. Available: {', '.join(files) or 'none'}",
            param="data",
        )
    return files[name]


async def _own_url(request: Request) -> str:
    """From the socket, not from a header: the API key is sent there."""
    host, port = request.scope["server"]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


OwnUrl = Annotated[str, Depends(_own_url)]


@router.get("")
async def list_jobs(request: Request) -> dict[str, Any]:
    """Every job, oldest first, and the benchmarks and data that can be queued."""
    from paceline.client.accuracy.benchmarks import BENCHMARKS

    jobs = await _jobs(request)
    return {
        "jobs": [await jobs.status(job) for job in list(jobs.all.values())],
        "benchmarks": [{"name": b.name, "runs_code": b.runs_code} for b in BENCHMARKS.values()],
        "data": list(await asyncio.to_thread(jobs.data_files)),
        "data_folder": printable(jobs.data_folder),
        "allow_code_execution": request.app.state.settings.allow_code_execution,
    }


@router.post("/add")
async def add_job(request: Request, new: NewJob, url: OwnUrl) -> dict[str, Any]:
    from paceline.client.accuracy.benchmarks import find_benchmark
    from paceline.client.accuracy.plan import read_tasks

    state, jobs = request.app.state, await _jobs(request)
    files = await asyncio.to_thread(jobs.data_files)
    served = state.pool.resolve(new.model_id)
    if served.task != "chat":
        message = f"{served.name} writes no answers, so it cannot take a benchmark. Choose a chat model"
        raise ApiError(400, message, code="model_not_supported", param="model_id")
    model = served.name
    names = (
        [f"{k}={v}" for k, v in new.benchmarks.items()]
        if isinstance(new.benchmarks, dict)
        else new.benchmarks
    )
    thinking = {True: "on", False: "off"}[new.thinking] if isinstance(new.thinking, bool) else new.thinking
    try:
        if isinstance(new.data, str) and len(names) > 1:
            raise ConfigError('With several benchmarks, say whose data it is: "data": {BENCHMARK: NAME}')
        if isinstance(new.data, str):
            data = [str(_data(jobs, files, new.data))]
        else:
            data = [f"{find_benchmark(k).name}={_data(jobs, files, v)}" for k, v in new.data.items()]
        tasks = read_tasks(names, new.limit, data, allow_code=True)
        for task in tasks:
            if task.benchmark.runs_code and not state.settings.allow_code_execution:
                message = f"{task.benchmark.name} runs code that the model writes, which this server allows"
                raise ApiError(
                    403, f"{message} only if started with --allow-code-execution", code="not_allowed"
                )
        options = new.model_dump(include={"parallel", "max_tokens", "temperature", "seed"}, exclude_none=True)
        flags = [f"--model={model}", f"--thinking={thinking}"]
        flags += [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
        flags += [f"--benchmark={task.benchmark.name}={task.limit or 0}" for task in tasks]
        flags += [f"--data={task.benchmark.name}={task.data}" for task in tasks if task.data]
        job = jobs.add(model, [task.benchmark.name for task in tasks], thinking, flags, url)
    except ConfigError as error:
        raise ApiError(400, str(error)) from None
    return await jobs.status(job)


@router.get("/{id}")
async def get_job(request: Request, id: str) -> dict[str, Any]:
    jobs = await _jobs(request)
    return await jobs.status(_job(jobs, id))


@router.delete("/{id}")
@router.post("/{id}/cancel")
async def cancel_job(request: Request, id: str) -> dict[str, Any]:
    """The answers so far are kept."""
    job = _job(jobs := await _jobs(request), id)
    if job.state not in ("queued", "running", "interrupted"):
        raise ApiError(409, f"The job cannot be cancelled: it is {job.state}", code="job_ended")
    await jobs.cancel(job)
    return await jobs.status(job)


@router.post("/{id}/resume")
async def resume_job(request: Request, id: str, url: OwnUrl) -> dict[str, Any]:
    """Queues a job again. What it has answered is not asked twice."""
    job = _job(jobs := await _jobs(request), id)
    if job.state in ("queued", "running"):
        raise ApiError(409, f"The job is already {job.state}", code="job_active")
    jobs.enqueue(job, url)
    return await jobs.status(job)


@router.post("/{id}/remove")
async def remove_job(request: Request, id: str) -> dict[str, str]:
    """Deletes a job that is neither queued nor running, with its answers."""
    job = _job(jobs := await _jobs(request), id)
    if job.state in ("queued", "running"):
        raise ApiError(409, f"The job is {job.state}. Cancel it before you remove it", code="job_active")
    try:
        await jobs.remove(job)
    except ConfigError as error:
        raise ApiError(409, str(error), code="not_removable") from None
    return {"removed": id}


@router.get("/{id}/results/{file}")
async def get_result(request: Request, id: str, file: str) -> Response:
    """One whole result file, with every answer."""
    jobs = await _jobs(request)
    for path in await asyncio.to_thread(jobs.results, _job(jobs, id)):
        if path.name == file:
            # Read in one go: a running job replaces the file every few seconds.
            return Response(await asyncio.to_thread(path.read_bytes), media_type="application/json")
    raise ApiError(404, f"The job has no result {file[:100]!r}", code="not_found")
