"""The checks of `paceline doctor`. One that fails does not stop those that can still be made."""

import logging
import multiprocessing
import os
import platform
import shutil
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import contextmanager
from importlib import metadata
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from msgspec.structs import replace

from paceline import __version__
from paceline.config.features import Feature
from paceline.config.load import load_settings
from paceline.config.settings import ConfigError, Settings
from paceline.config.values import format_bytes
from paceline.engines.offline.probe import Device, probe_device, probe_model, probe_split
from paceline.server.chat.model import text_model
from paceline.server.errors import ApiError
from paceline.server.guards.access import is_loopback
from paceline.server.listener import listen
from paceline.server.pool.entry import Entry
from paceline.server.pool.memory import machine_bytes
from paceline.server.pool.nodes import Nodes, Sighting
from paceline.server.pool.splitting import is_enough, split_spec
from paceline.server.pool.survey import Survey
from paceline.server.pool.templates import check_templates

T = TypeVar("T")
_REINSTALL = "install Paceline again, in a new environment"
_SHRINK = "take a smaller or quantised model (quantize = 4), lower max_context, or raise memory_bytes"


class Finding(NamedTuple):
    level: Literal["ok", "warning", "error"]
    topic: str
    text: str
    fix: str = ""


class MlxProcess:
    """A process for the probes. It is replaced if one kills it."""

    def __init__(self) -> None:
        self._pool = self._start()

    def _start(self) -> ProcessPoolExecutor:
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def run(self, probe: Callable[..., T], *arguments: object) -> T | str:
        """The result, or what went wrong."""
        try:
            return self._pool.submit(probe, *arguments).result()
        except BrokenExecutor:
            self._pool = self._start()
            return "MLX ended its process"
        except Exception as error:  # whatever the libraries raise is a finding
            return f"{type(error).__name__}: {error}"

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


@contextmanager
def logged() -> Iterator[list[logging.LogRecord]]:
    """The warnings that the server would log, kept off the terminal."""
    logger, handler = logging.getLogger("paceline"), BufferingHandler(2**31)
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    logger.propagate = False
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
        logger.propagate = True


def examine(flags: Mapping[str, object], config: Path | None) -> Iterator[Finding]:
    yield from _versions()
    survey = None
    with logged() as warnings:
        try:
            settings = load_settings(flags, config)
            check_templates(settings)
        except ConfigError as error:
            settings = Settings()
            yield Finding("error", "settings", str(error), "correct that; the models are checked only then")
        else:
            yield Finding("ok", "settings", f"from {settings.file}" if settings.file else "no paceline.toml")
            survey = Survey(settings)
    yield from (Finding("warning", "settings", record.getMessage()) for record in warnings)

    mlx = MlxProcess()
    try:
        device = mlx.run(probe_device, Feature.CPU_KERNELS not in settings.disable, settings.threads)
        yield from _device(device, settings)
        if survey is None:
            return
        yield from _memory(survey, device)
        yield from _storage(settings)
        yield from _network(settings)
        yield from map(_node, survey.nodes.seen)
        for mistake in survey.mistakes:
            yield Finding("error", "model", mistake, "correct or remove it, or the server will not start")
        for name, wanted in survey.missing.items():
            text = f"{name} is not checked, because the cache lacks {', '.join(wanted)}"
            yield Finding("warning", "model", text, f"paceline pull {' '.join(wanted)}")
        for entry in survey.entries.values():
            yield from _model(entry, settings, survey.budget, mlx if isinstance(device, Device) else None)
            if entry.plan.spread and entry.plan.least <= survey.budget and isinstance(device, Device):
                yield _machines(entry, settings, survey.nodes, mlx)
            if sentence := entry.pairing or survey.suggestion(entry):
                yield Finding("ok", "drafter", sentence)
    finally:
        mlx.close()


def _versions() -> Iterator[Finding]:
    # An interrupted install leaves a distribution without a name.
    found = {(one.name or "").lower().replace("_", "-"): one.version for one in metadata.distributions()}
    listed = ", ".join(f"{name} {found.get(name, 'missing')}" for name in ("mlx", "mlx-lm", "mlx-vlm"))
    system = f"Python {platform.python_version()}, {platform.system()} on {platform.machine()}"
    yield Finding("ok", "versions", f"paceline {__version__}, {listed}\n{system}")
    if "mlx-cpu" in found and (cuda := [name for name in found if name.startswith("mlx-cuda")]):
        text = f"mlx-cpu and {cuda[0]} are both installed, and one has overwritten the other's library"
        fix = f"pip uninstall mlx-cpu {cuda[0]}, then pip install one of them at version {found['mlx-cpu']}"
        yield Finding("error", "versions", text, fix)


def _device(device: Device | str, settings: Settings) -> Iterator[Finding]:
    if isinstance(device, str):
        fix = "install NVIDIA's driver; in Docker, add --gpus all" if "libcuda" in device else _REINSTALL
        yield Finding("error", "device", f"MLX does not run: {device}", fix)
        return
    yield Finding("ok", "device", device.name)
    if not device.gpu and shutil.which("nvidia-smi"):
        text = "there is an NVIDIA driver, but MLX runs on the CPU"
        yield Finding("warning", "device", text, "see NVIDIA GPUs in docs/deployment.md")
    yield from (Finding("warning", "kernels", warning) for warning in device.warnings)
    if not device.gpu and Feature.CPU_KERNELS in settings.disable:
        yield Finding("warning", "kernels", "stock MLX is very slow on a CPU", "do not disable cpu-kernels")
    elif not device.warnings:
        yield Finding("ok", "kernels", device.backend)


def _memory(survey: Survey, device: Device | str) -> Iterator[Finding]:
    budget, machine = format_bytes(survey.budget), machine_bytes()
    on_gpu = device.memory_bytes if isinstance(device, Device) else None
    limit, owner = (on_gpu, "the GPU can use") if on_gpu else (machine, "there is here")
    if survey.budget > limit:
        text = f"the budget of {budget} is more than the {format_bytes(limit)} that {owner}"
        yield Finding("warning", "memory", text, f'set memory_bytes = "{int(0.9 * limit) // 2**20}MiB"')
    else:
        yield Finding("ok", "memory", f"a budget of {budget}, of the {format_bytes(limit)} that {owner}")
    first = [entry for entry in survey.entries.values() if entry.options.preload or entry.options.pinned]
    if len(first) > 1 and (least := sum(entry.plan.least for entry in first)) > survey.budget:
        text = (
            f"{', '.join(entry.id for entry in first)} load at start, and need {format_bytes(least)} together"
        )
        yield Finding("error", "memory", text, "preload or pin fewer, or raise memory_bytes")


def _storage(settings: Settings) -> Iterator[Finding]:
    from huggingface_hub.constants import HF_HUB_CACHE

    folders = {"PACELINE_HOME": settings.home, "HF_HOME": Path(HF_HUB_CACHE).absolute()}
    if settings.disk_cache_dir:
        folders["disk_cache_dir"] = settings.disk_cache_dir
    for key, folder in folders.items():
        nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            fix = f"make {nearest} a folder that this user may write to, or set {key}"
            yield Finding("warning", "storage", f"{folder} cannot be written", fix)
        elif (free := shutil.disk_usage(nearest).free) < 2**30:
            text = f"{folder} has only {format_bytes(free)} free"
            yield Finding("warning", "storage", text, f"make room, or set {key}")
        else:
            yield Finding("ok", "storage", f"{folder} has {format_bytes(free)} free")


def _network(settings: Settings) -> Iterator[Finding]:
    try:
        with listen(settings.host, settings.port) as listener:
            local = is_loopback(listener.getsockname()[0])
        yield Finding("ok", "network", f"{settings.host}:{settings.port} is free")
    except ConfigError as error:
        local = is_loopback(settings.host) or settings.host == "localhost"
        if "in use" in str(error):
            text = f"{settings.host}:{settings.port} is in use"
            yield Finding(
                "warning", "network", text, "if that is not Paceline itself, choose another port with --port"
            )
        else:
            yield Finding(
                "error", "network", str(error), "set host to one of this machine's, or another port"
            )
    if not local and settings.api_key is None:
        text = f"anyone who can reach {settings.host} can use the models, and no other machine the dashboard"
        yield Finding("warning", "network", text, "set PACELINE_API_KEY")


def _node(node: Sighting) -> Finding:
    if node.trouble:
        fix = "" if node.unfit else "start `paceline node --host ITS_ADDRESS` there, and check its firewall"
        return Finding("error" if node.unfit else "warning", "node", f"{node.address} {node.trouble}", fix)
    memory = f"{format_bytes(node.free_bytes)} free of {format_bytes(node.memory_bytes)}"
    delay = f"a round trip takes {1000 * (node.round_trip_s or 0):.2f} ms"
    return Finding("ok", "node", f"{node.address} has {memory}; {delay}")


def _machines(entry: Entry, settings: Settings, nodes: Nodes, mlx: MlxProcess) -> Finding:
    if not is_enough(entry.plan, nodes.seen):
        return Finding(
            "warning", "split", f"the nodes that answer now have too little memory free for {entry.id}"
        )
    if (split := split_spec(entry, entry.plan, nodes.seen, "", settings.recovery)) is None:
        return Finding("warning", "split", f"{entry.id} would run on this machine alone, as no node answers")
    machines = mlx.run(probe_split, replace(entry.spec(settings, entry.plan, frozenset()), split=split))
    if isinstance(machines, str):
        return Finding("error", "split", f"{entry.id}: {machines.removeprefix('LoadError: ')}", _SHRINK)
    lines = (
        f"{one.address}: layers {one.layers[0] + 1} to {one.layers[1]}, in {format_bytes(one.reserved_bytes)}"
        for one in machines
    )
    return Finding("ok", "split", "\n".join([f"{entry.id} would run on", *lines]))


def _model(entry: Entry, settings: Settings, budget: int, mlx: MlxProcess | None) -> Iterator[Finding]:
    name, plan, problems = entry.id, entry.plan, []
    if plan.least > budget:
        text = f"{name} needs {plan.describe_least()}, and the budget is {format_bytes(budget)}"
        problems.append(Finding("error", "model", text, _SHRINK))
    with logged():
        try:
            if (
                not entry.checkpoint.embeds
                and not text_model(entry.checkpoint.path, name, entry.options.chat_template).template
            ):
                text = f"{name} has no chat template"
                problems.append(
                    Finding("warning", "model", text, "for chat, take its instruction-tuned version")
                )
        except ApiError as error:
            problems.append(
                Finding("error", "model", error.message, "copy or download the whole model again")
            )

    pairing = None
    if mlx:
        pairing = mlx.run(probe_model, entry.spec(settings, plan, frozenset()))
        if reason := pairing if isinstance(pairing, str) else pairing.error:
            fix = "take a model that mlx-vlm or mlx-lm supports, or download this one again"
            problems.append(Finding("error", "model", f"{name} cannot be loaded: {reason}", fix))
    yield from problems or [
        Finding(
            "ok",
            "model",
            f"{name} needs {format_bytes(plan.whole_least)} for a context of {plan.context} tokens",
        )
    ]
    yield from (Finding("warning", "model", f"{name}: {note}") for note in entry.notes)
    if pairing is None or isinstance(pairing, str):
        return
    yield from (Finding("ok", "drafter", f"{drafter} fits {name}") for drafter in pairing.drafters)
    for warning in pairing.warnings:
        if "without the drafter" in warning:
            yield Finding(
                "error", "drafter", warning, "name one made for this model, or run `paceline train`"
            )
        else:
            yield Finding("warning", "model", f"{name}: {warning}")
