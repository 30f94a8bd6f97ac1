"""What the admin API and /health say about the pool."""

from typing import Literal

import msgspec
from pydantic import BaseModel

from paceline.config.checkpoint import Task
from paceline.engines.messages import HERE
from paceline.server.pool.lease import Slot
from paceline.server.pool.pool import Pool
from paceline.server.pool.supervisor import State, Supervisor
from paceline.server.pool.tutor import Activity
from paceline.server.pool.worker import Worker


class MemoryStatus(BaseModel):
    """In bytes: what is reserved while the model is loaded, or else what it would ask for."""

    total: int
    weights: int
    drafters: int
    process: int
    requests: int
    prefix_cache: int
    learning: int


class LessonStatus(BaseModel):
    """The last three numbers are tokens per round, on the latest answers that no lesson trains on."""

    time: str
    seconds: int
    answers: int
    held_out: int
    adopted: bool
    candidate: float
    before: float
    lookup: float


class LearningStatus(BaseModel):
    activity: Activity
    stage: str | None  # of the lesson
    pid: int | None
    folder: str | None
    answers: int  # this and the next two are what is kept
    tokens: int
    bytes: int
    most_bytes: int
    started_from: str | None  # None for a drafter that is made from nothing
    drafter: str | None  # the checkpoint in service, once one has been learnt
    lesson_count: int
    lessons: list[LessonStatus]  # the latest


class MachineStatus(BaseModel):
    """One of a split model's. Sizes are in bytes."""

    address: str
    layers: tuple[int, int]  # the first and the last, counted from 1
    backend: str | None
    reserved: int
    weights: int | None
    resident: int | None  # of its worker
    round_trip_ms: float | None  # from this machine


class NodeStatus(BaseModel):
    address: str
    error: str | None
    memory: int
    free: int
    round_trip_ms: float | None


class ModelStatus(BaseModel):
    id: str
    state: State
    pending: Literal["unload", "reload"] | None  # once its running requests have finished
    task: Task
    thinks: bool
    stage: str | None  # what the worker is doing
    engine: str | None
    drafters: list[str]
    backend: str | None
    pid: int | None
    restarts: int
    loads: int
    fallbacks: list[str]  # what runs otherwise than asked, each with its reason
    quarantine: dict[str, str]
    notices: list[str]
    error: str | None
    last_crash: str | None
    pinned: bool
    names: list[str]
    path: str
    max_context: int
    max_parallel: int
    requests: int  # that hold or await the model
    memory: MemoryStatus
    report: dict[str, object] | None  # the worker's latest gauges
    learning: LearningStatus | None  # with `learn`, while it is loaded
    machines: list[MachineStatus]  # in the order of their layers; empty unless it is split


class PoolStatus(BaseModel):
    models: list[ModelStatus]
    memory_budget: int
    memory_reserved: int
    spare_pid: int | None
    nodes: list[NodeStatus]


class Health(BaseModel):
    status: Literal["ok", "starting", "unavailable"]
    models: dict[str, State]


def learning_status(pool: Pool, model: Supervisor) -> LearningStatus | None:
    if (state := model.learning) is None:
        return None
    activity, stage = pool.tutor.activity(model)
    return LearningStatus(
        activity=activity,
        stage=stage,
        pid=pool.tutor.pid(model),
        folder=state.folder,
        answers=state.answers,
        tokens=state.tokens,
        bytes=state.nbytes,
        most_bytes=model.entry.options.learn_bytes,
        started_from=state.course.start if state.course else None,
        drafter=state.drafter,
        lesson_count=state.count,
        lessons=msgspec.to_builtins(state.lessons),
    )


def _ms(seconds: float | None) -> float | None:
    return None if seconds is None else round(1000 * seconds, 3)


def _machines(worker: Worker | None) -> list[MachineStatus]:
    return [
        MachineStatus(
            address=one.address,
            layers=(one.layers[0] + 1, one.layers[1]),
            backend=one.backend,
            reserved=one.reserved_bytes,
            weights=one.weight_bytes,
            resident=worker.process.resident_bytes
            if one.address == HERE and worker.process
            else one.resident_bytes,
            round_trip_ms=_ms(one.round_trip_s),
        )
        for one in (worker.machines if worker else ())
        if worker
    ]


def model_status(pool: Pool, slot: Slot) -> ModelStatus:
    model = slot.supervisor
    entry, worker = model.entry, model.worker
    ready, plan = model.ready if model.memory else None, model.memory or entry.plan
    quarantined = [f"{kind} is quarantined: {reason}" for kind, reason in model.blame.quarantine.items()]
    absent = [f"the node {one.address} is not used: it {one.trouble}" for one in model.crew.absent if worker]
    waiting = (
        f"waiting for {', '.join(one.address for one in model.crew.absent)}" if model.crew.absent else None
    )
    outdated = slot.reserved and pool.catalog.entries.get(slot.id) is not entry
    gauges = model.report and msgspec.to_builtins(model.report)
    return ModelStatus(
        id=entry.id,
        state=model.state,
        pending="unload" if slot.unloading else "reload" if outdated else None,
        task=entry.checkpoint.task,
        thinks=entry.thinks,
        stage=worker.progress.stage if worker else waiting,
        engine=ready.engine if ready else None,
        drafters=list(ready.drafters if ready else ()),
        backend=ready.backend if ready else None,
        pid=worker.process.pid if worker and worker.process else None,
        restarts=model.restarts,
        loads=model.loads,
        fallbacks=[*quarantined, *absent, *((*ready.fallbacks, *entry.fallbacks) if ready else entry.notes)],
        quarantine=model.blame.quarantine,
        notices=list(model.notices),
        error=model.error,
        last_crash=model.last_crash,
        pinned=slot.pinned,
        names=[served.name for served in pool.listing() if served.model_id == entry.id],
        path=str(entry.checkpoint.path),
        max_context=plan.context,
        max_parallel=entry.max_parallel,
        requests=len(slot.leases),
        memory=MemoryStatus(
            total=plan.total,
            weights=plan.footprint.weights,
            drafters=plan.footprint.drafters,
            process=plan.footprint.process,
            requests=plan.requests,
            prefix_cache=plan.prefix_cache,
            learning=plan.footprint.learning,
        ),
        report={key: value for key, value in gauges.items() if key != "type"} if gauges else None,
        learning=learning_status(pool, model),
        machines=_machines(worker),
    )


def pool_status(pool: Pool) -> PoolStatus:
    return PoolStatus(
        models=[model_status(pool, slot) for slot in pool.slots()],
        memory_budget=pool.budget,
        memory_reserved=pool.reserved,
        spare_pid=pool.spare.pid,
        nodes=[
            NodeStatus(
                address=one.address,
                error=one.trouble and f"It {one.trouble}",
                memory=one.memory_bytes,
                free=one.free_bytes,
                round_trip_ms=_ms(one.round_trip_s),
            )
            for one in pool.nodes.seen
        ],
    )


def health(pool: Pool) -> Health:
    """A restart is not an outage, since requests wait for it. No model that could answer is one."""
    states = {slot.id: slot.supervisor.state for slot in pool.slots()}
    states = {
        name: one for name, one in states.items() if name not in pool.catalog.downloaded or one != "unloaded"
    }
    for name in pool.catalog.broken:
        states[name] = "failed"
    down = [
        state in ("backoff", "failed")
        for name, state in states.items()
        if name not in pool.catalog.downloaded
    ]
    if pool.closed or (any(down) and (all(down) or not pool.started)):
        return Health(status="unavailable", models=states)
    return Health(status="ok" if pool.started else "starting", models=states)
