"""What `paceline doctor` asks of MLX. It runs these in a process of their own, since MLX may abort.

That process is given them by name, so importing this module must not import MLX.
"""

from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import cast

from paceline.config.features import Feature
from paceline.engines.messages import EngineSpec, MachineReport


@dataclass(frozen=True)
class Device:
    name: str
    gpu: bool
    memory_bytes: int | None  # that the GPU can use
    backend: str
    warnings: list[str]


@dataclass(frozen=True)
class Pairing:
    error: str | None  # why the model cannot load
    drafters: list[str]  # that fit it
    warnings: list[str]


def probe_device(kernels: bool, threads: int | None) -> Device:
    import mlx.core as mx

    from paceline.engines.backends.choice import choose_backend

    warnings: list[str] = []
    backend = choose_backend(kernels=kernels, threads=threads, warn=warnings.append)
    mx.eval(backend.logsumexp(mx.zeros((1, 64)) + 1))  # a broken driver shows only when something runs
    gpu = mx.default_device() != mx.cpu
    info = mx.device_info()
    memory = info.get("max_recommended_working_set_size") or info.get("total_memory")
    name = str(info.get("device_name") or ("GPU" if gpu else "CPU"))
    return Device(name, gpu, int(memory) if gpu and memory else None, backend.name, warnings)


def probe_model(spec: EngineSpec) -> Pairing:
    """Loads the drafters as a worker does, beside a target of which only the tensors' headers are read."""
    import mlx.core as mx

    from paceline.engines.backends.choice import choose_backend
    from paceline.engines.drafters.loading import load_drafters
    from paceline.engines.models.base import LoadError
    from paceline.engines.models.encoder import supported_stages
    from paceline.engines.models.loading import sketch_ends
    from paceline.engines.models.settings import text_of
    from paceline.engines.models.source import open_source
    from paceline.engines.models.target import Target

    try:
        if spec.embeds:
            supported_stages(Path(spec.path))
            return Pairing(None, [], [])
        source = open_source(Path(spec.path), Path(spec.mmproj) if spec.mmproj else None)
        ends = sketch_ends(source)
    except LoadError as error:
        return Pairing(str(error), [], [])
    warnings = list(source.warnings)
    kernels = Feature.CPU_KERNELS not in spec.disabled
    backend = choose_backend(kernels=kernels, threads=spec.threads, warn=lambda _: None)
    size = ends.vocab_size if ends else text_of(source.config).get("vocab_size", 0)
    target = cast(
        Target, SimpleNamespace(ends=ends, backend=backend, vocab_size=size)
    )  # all that drafters use
    fitting = [
        f"{one.name} ({one.kind})" for one in load_drafters(spec, target, lambda _: None, warnings.append)
    ]
    mx.clear_cache()
    return Pairing(None, fitting, warnings)


def probe_split(spec: EngineSpec) -> list[MachineReport]:
    """The machines as a load would use them. No node is asked to do anything."""
    from paceline.engines.split.ownership import Ownership
    from paceline.engines.split.sharing import share_out

    return [one for one in share_out(spec, Ownership(Path(spec.path)))[1] if range(*one.layers)]
