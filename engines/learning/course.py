"""What is to be trained: a drafter that is loaded, if one can be, and otherwise a new one."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from paceline.config.drafters import kind_named
from paceline.config.learning import LESSON_TOKENS, NEW_KINDS, NEW_LAYERS, lesson_bytes
from paceline.config.values import format_bytes
from paceline.engines.drafters.base import Drafter
from paceline.engines.drafters.loading import describe
from paceline.engines.messages import Course, EngineSpec
from paceline.engines.models.base import Ends
from paceline.engines.models.identity import weights_identity
from paceline.engines.offline.training.estimate import shape_of
from paceline.engines.offline.training.job import Job, TrainingError
from paceline.engines.offline.training.setup import make_student

_MARGIN = 1.1  # the plan is an estimate from the checkpoints' headers
_CONTEXT = 1024  # tokens that are kept before an answer, for a drafter that attends to all


def job_for(spec: EngineSpec, kind: str, start: Path | None, seed: int = 0) -> Job:
    layers = NEW_LAYERS if start is None else None
    return Job(spec=spec, kind=kind, start=start, layers=layers, most_tokens=LESSON_TOKENS, seed=seed)


def _candidates(spec: EngineSpec, drafters: list[Drafter]) -> Iterator[tuple[str, Drafter | None]]:
    fixed = spec.draft_tokens is not None  # only the first drafter then runs
    yield from ((one.kind, one) for one in drafters[: 1 if fixed else None] if kind_named(one.kind).training)
    taken = {*spec.disabled, *(drafter.kind for drafter in drafters)}
    yield from ((kind, None) for kind in NEW_KINDS if kind not in taken and not (fixed and drafters))


def choose_course(
    spec: EngineSpec, folder: Path, ends: Ends | None, drafters: list[Drafter], warn: Callable[[str], None]
) -> tuple[Course, Drafter | None] | None:
    """With the drafter that it starts from. `warn` is told of each that is passed over."""
    assert spec.learning is not None
    model, paths = describe(Path(spec.path)), {one.name: one.path for one in spec.drafters}
    reason = "no kind that it can train is free to run" if ends else "the model gives no hidden states"
    if spec.learning.suspended:
        reason, ends = "a drafter is quarantined, which means that it was turned off after crashes", None
    for kind, drafter in _candidates(spec, drafters) if ends else ():
        start = Path(paths.get(drafter.name, spec.path)) if drafter else None
        own = folder / f"{kind}-{weights_identity(start) if start else 'new'}"
        try:
            student = make_student(job_for(spec, kind, start), model, ends)
            need = lesson_bytes(shape_of(student), model)
            if not (trains := need <= _MARGIN * spec.learning.memory_bytes):
                lack = f"training takes {format_bytes(need)}, and memory_bytes has no room for that"
                if not any(own.glob("drafter-*")):
                    raise TrainingError(lack)
                warn(f"the learnt drafter is trained no further: {lack}")
        except TrainingError as error:
            reason = str(error)
            if drafter:
                warn(f"learn does not train {drafter.name}: {error}")
            continue
        if not any(own.glob("drafter-*")) and (
            others := sorted(folder.glob("*/drafter-*"), key=os.path.getmtime)
        ):
            now = drafter.name if drafter else "nothing"
            warn(f"learn starts afresh from {now}, since {others[-1]} was trained from another start")
        context = min(student.sight.window or _CONTEXT, _CONTEXT)
        named = str(start) if start else None
        taps = tuple(student.taps)
        return Course(
            folder=str(own), kind=kind, start=named, taps=taps, context=context, trains=trains
        ), drafter
    warn(
        "learn trains no drafter, and only feeds lookup, which drafts by copying from earlier answers: "
        f"{reason}"
    )
    return None
