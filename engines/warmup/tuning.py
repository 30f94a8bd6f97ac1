"""A model's first load on a GPU: time the alternatives, check the results, and remember both."""

from msgspec import Struct
from msgspec.structs import replace

from paceline.config.features import Feature, drafting_switches
from paceline.config.packing import kv_settings
from paceline.engines.backends.stock.gpu import Gpu, Ways
from paceline.engines.backends.stock.race import Heat, race
from paceline.engines.messages import EngineSpec
from paceline.engines.models.base import Say
from paceline.engines.models.target import Target
from paceline.engines.warmup.check import Check, Concession, compile_batches, concede, self_check
from paceline.engines.warmup.notebook import Notebook

_MOST_ATTEMPTS = 2  # a race that ends the worker this often is left out

_CONSEQUENCES: dict[Concession, str] = {
    "alternatives": (
        "some results were wrong, so MLX's alternative kernels and compiled graphs are off, which costs "
        "only speed"
    ),
    "packing": (
        "a shared pass gives other results than the library's own code, "
        "so that runs for each request in turn, which is slower"
    ),
    "stacking": "its recurrent layers go wrong in a batch, so they run for each request in turn",
    "batching": "a batch differs from its requests alone, so batching is off and requests take turns",
    "rollback": "taking back rejected tokens goes wrong, so drafting is off, which costs only speed",
    "restoring": "a restored state goes wrong, so the prefix cache is off and each prompt is read anew",
    "trust": "single tokens differ from a whole prompt even in the library, so answers may be wrong",
}


class Tuning(Struct, frozen=True):
    attempts: int = 0  # that have begun
    ways: Ways = Ways()
    heats: tuple[Heat, ...] | None = None  # None if the race was left out
    check: Check | None = None


def _first(
    spec: EngineSpec, target: Target, gpu: Gpu, notebook: Notebook[Tuning], found: Tuning, progress: Say
) -> Tuning:
    found = Tuning(found.attempts + 1)
    # With `deterministic`, the arithmetic must not depend on a clock.
    if found.attempts <= _MOST_ATTEMPTS and not spec.deterministic:
        notebook.write(found)
        plain_keys = not any(slot.kv_bits for slot in target.slots)
        ways, heats = race(gpu, plain_keys=plain_keys, progress=progress)
        found = replace(found, ways=ways, heats=tuple(heats))
    gpu.ways, gpu.tracing = found.ways, True
    notebook.write(found := replace(found, check=self_check(target, progress)))
    return found


def tune(spec: EngineSpec, target: Target, progress: Say, warn: Say, notify: Say) -> Tuning | None:
    """None off a GPU."""
    if (gpu := target.backend.gpu) is None:
        return None
    target.stacking = any(mixer.stacks for mixer in target.mixers)
    notebook = Notebook(spec, target, Tuning, notify, spec.deterministic)
    found = notebook.read() or Tuning()
    if found.check is None:
        found = _first(spec, target, gpu, notebook, found, progress)
    else:
        gpu.ways, gpu.tracing = found.ways, True
        for concession in found.check.conceded:
            concede(target, concession)
        if not found.check.conceded:
            progress("compiling batches")
            compile_batches(target)
    assert found.check is not None
    again = f"; delete {notebook.file} to try again" if notebook.file else ""
    if found.heats is None and not spec.deterministic:
        warn(f"timing MLX's alternative kernels was cut short twice, so the usual ones run{again}")
    conceded = {*found.check.conceded}
    for concession, consequence in _CONSEQUENCES.items():
        if concession in conceded and not (concession == "stacking" and {"batching", "rollback"} & conceded):
            warn(f"the self-check found that on this GPU {consequence}{again}")
    if "packing" in conceded and spec.kv_bits is not None:
        warn(
            f"{kv_settings(spec.kv_bits)} has no effect: after the self-check the library's own code runs, "
            "whose cache is not quantised"
        )
    return found


def narrowed(spec: EngineSpec, tuning: Tuning | None) -> EngineSpec:
    """Without the features that failed."""
    conceded = tuning.check.conceded if tuning and tuning.check else ()
    off = [Feature.BATCHING] * ("batching" in conceded) + [Feature.PREFIX_CACHE] * ("restoring" in conceded)
    spec = replace(spec, disabled=spec.disabled | {*off})
    if "rollback" in conceded:
        return replace(spec, disabled=spec.disabled | {*drafting_switches()}, draft_tokens=0)
    return spec
