"""What `paceline doctor --report` measures. Each function runs in a process of its own, on made-up tokens.

That process is given them by name, so importing this module must not import MLX.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from paceline.engines.messages import EngineSpec, Event, Failed, Request, Tokens

_STREAMS, _MOST_S = 4, 10.0

Step = Callable[[], int]  # gives the number of tokens made


def _prompt(size: int, seed: int) -> list[int]:
    return [40 + (131 * seed + 7 * at * at + 13 * at) % 199 for at in range(size)]


def _speeds(
    spec: EngineSpec, gpu: bool, start: Callable[[Sequence[list[int]], int], Step]
) -> dict[str, float]:
    """Tokens a second. A CPU gets less work, since stock MLX is very slow there."""
    size, count = (min(most, spec.max_context // 2) for most in ((2048, 128) if gpu else (64, 16)))

    def run(streams: int, size: int, count: int) -> tuple[float, float]:
        began, made = time.perf_counter(), 0
        step = start([_prompt(size, seed) for seed in range(streams)], count)
        while made < streams:
            made += step()
        first, before = time.perf_counter(), made
        while made < streams * count and (made == before or time.perf_counter() - first < _MOST_S):
            made += step()
        return size / (first - began), (made - before) / max(time.perf_counter() - first, 1e-9)

    run(_STREAMS if gpu else 1, size if gpu else 2, 2)  # compiles
    found = {f"prefill of {size}": run(1, size, 1)[0], "decode": run(1, 4, count)[1]}
    found[f"decode of {_STREAMS} streams"] = run(_STREAMS, 4, count)[1]
    return {name: round(speed, 1) for name, speed in found.items()}


def measure_ours(spec: EngineSpec) -> dict[str, Any]:
    """A first load, whatever has been remembered. Speeds are without drafts, which need real text."""
    from paceline.engines.loop.loading import load_engine
    from paceline.engines.loop.scheduler import Scheduler
    from paceline.engines.warmup.check import self_check
    from paceline.engines.warmup.notebook import machine

    spec = msgspec.structs.replace(spec, tuning_dir=None, disk_cache_dir=None, draft_tokens=0, drafters=())
    spec = msgspec.structs.replace(spec, learning=None)
    began = time.perf_counter()
    engine, ready = load_engine(spec, lambda _: None, lambda _: None)
    loaded = time.perf_counter() - began

    def start(prompts: Sequence[list[int]], count: int) -> Step:
        events: list[Event] = []
        scheduler = Scheduler(engine, events.extend)
        for index, prompt in enumerate(prompts):
            scheduler.submit(Request(id=str(index), prompt=prompt, max_tokens=count, reuse=False))

        def step() -> int:
            events.clear()
            scheduler.step()
            if failure := next((event for event in events if isinstance(event, Failed)), None):
                raise RuntimeError(failure.message)
            return sum(len(event.tokens) for event in events if isinstance(event, Tokens))

        return step

    speeds, tuning = _speeds(spec, engine.target.backend.gpu is not None, start), engine.tuning
    check = tuning.check if tuning else self_check(engine.target, lambda _: None)
    return {
        "machine": machine(),
        "backend": ready.backend,
        "load_s": round(loaded, 1),
        "fallbacks": [one for one in ready.fallbacks if "fixed width of 0" not in one],
        "self_check": msgspec.to_builtins(check),
        "alternatives": {heat.name: heat.speed for heat in (tuning.heats or ())} if tuning else {},
        "speeds": speeds,
    }


def measure_library(spec: EngineSpec) -> dict[str, float]:
    """mlx-lm's own class and batch loop, on the same weights."""
    import mlx.core as mx
    from mlx_lm.generate import BatchGenerator

    from paceline.engines.backends.stock import StockBackend
    from paceline.engines.models.loading import quantize_source, read_weights
    from paceline.engines.models.source import open_source

    source, backend = open_source(Path(spec.path)), StockBackend()
    if source.whole is not None:
        raise ValueError(f"mlx-lm has no class for {source.family}")
    if spec.quantize:
        quantize_source(source, spec.quantize, backend, lambda _: None)
    read_weights(source, backend, lambda _: None)

    def step(generator: Any) -> int:
        return len(generator.next_generated())

    def start(prompts: Sequence[list[int]], count: int) -> Step:
        generator: Any = BatchGenerator(source.language, max_tokens=count)
        generator.insert(list(prompts))
        return partial(step, generator)

    return _speeds(spec, mx.default_device() == mx.gpu, start)
