"""From a specification to an engine that has run a real round."""

import gc
import os
import platform
import time
from collections.abc import Callable
from pathlib import Path

import mlx.core as mx

from paceline.config.features import Feature
from paceline.config.footprint import freed_bytes
from paceline.engines.backends.choice import choose_backend
from paceline.engines.backends.protocol import Backend
from paceline.engines.cache import DiskCache, PrefixCache
from paceline.engines.drafters.base import Drafter
from paceline.engines.drafters.draft_model import DraftModel
from paceline.engines.drafters.loading import load_drafters
from paceline.engines.drafters.lookup import LONGEST_DRAFT, Answers
from paceline.engines.governor import LOOKUP, FixedWidth, Governor, Policy
from paceline.engines.governor.learnt import Learnt
from paceline.engines.loop.importance import can_score
from paceline.engines.loop.model import LoadedModel, draft_model_in
from paceline.engines.messages import EngineSpec, Event, Ready
from paceline.engines.models.base import Say
from paceline.engines.models.identity import checkpoint_identity
from paceline.engines.models.loading import load_target
from paceline.engines.models.target import Target
from paceline.engines.split.leader import Leader
from paceline.engines.split.mirror import MirroredDisk
from paceline.engines.warmup.notebook import Notebook
from paceline.engines.warmup.rehearsal import reading_cost, rehearse
from paceline.engines.warmup.tuning import narrowed, tune

_ARITHMETIC = 2  # raised when the same weights and settings come to give other keys and values
_RATES = 2  # raised when what the governor remembers of acceptance comes to mean something else
_DETERMINISTIC_WIDTH = 4
_USUAL_TOKENS = 4096  # of a request, for sharing the prefix cache's memory with a draft model
_PLAN_MARGIN = 1.05  # the plan is an estimate from the checkpoint's headers
_WIRED_SLACK = (
    64 * 2**20
)  # Metal counts whole pages and a heap of its own; a weight that does not fit is left out


def _policy(spec: EngineSpec, drafters: list[Drafter], scorer: Drafter | None, warn: Say) -> Policy:
    """At a fixed width nothing could choose between drafters, so all but the first are removed."""
    if spec.draft_tokens is None and not spec.deterministic:
        depths = {drafter.kind: drafter.depth for drafter in drafters if drafter.depth}
        return Governor(depths, spec.draft_max_tokens or LONGEST_DRAFT, time.perf_counter)
    width = spec.draft_max_tokens or _DETERMINISTIC_WIDTH if spec.draft_tokens is None else spec.draft_tokens
    if spec.draft_max_tokens is not None and width > spec.draft_max_tokens:
        warn(f"draft_tokens={width} is cut to draft_max_tokens={spec.draft_max_tokens}")
        width = spec.draft_max_tokens
    if scorer and spec.sparse_prefill and len(drafters) > bool(width):
        drafters.remove(scorer)  # it is there to score
    while len(drafters) > bool(width):
        but = ", except for sparse prefill" * (drafters[-1] is scorer)
        warn(
            f"the drafter {drafters.pop().name} is not used at a fixed width of {width}{but}. Without "
            "draft_tokens and deterministic, Paceline chooses among all drafters by itself"
        )
    if not drafters:
        return FixedWidth(width, None, 0, blind=True)
    if width > drafters[0].depth > 0:
        warn(f"{drafters[0].name} drafts at most {drafters[0].depth} tokens, not {width}")
    return FixedWidth(width, drafters[0].kind, drafters[0].depth, blind=not spec.draft_min_probability)


def _scorer(spec: EngineSpec, drafters: list[Drafter], warn: Say) -> DraftModel | None:
    if Feature.SPARSE_PREFILL in spec.disabled:
        return None
    if (small := draft_model_in(drafters)) and can_score(small):
        return small
    if spec.sparse_prefill:
        lack = (
            f"{small.name} has no plain full attention, so choose another draft_model"
            if small
            else "no smaller model is loaded, so name one in draft_model"
        )
        warn(f"sparse_prefill has no effect, since nothing can score a prompt: {lack}")
    return None


def _layout(target: Target) -> list[object]:
    """What tells a split model's timings and caches from those of the same model cut otherwise."""
    return (
        [(one.report.layers, one.report.backend) for one in target.pipeline.team.members]
        if target.pipeline
        else []
    )


def _disk(spec: EngineSpec, target: Target, warn: Say, notify: Say) -> DiskCache | None:
    if not spec.disk_cache_dir or not spec.disk_cache_bytes or Feature.DISK_CACHE in spec.disabled:
        return None
    more = [checkpoint_identity(Path(spec.mmproj))] if spec.mmproj else []
    about = (spec.quantize, spec.kv_bits, target.backend.name, _ARITHMETIC, *more, *_layout(target))
    place = (Path(spec.disk_cache_dir), checkpoint_identity(Path(spec.path), *about), spec.disk_cache_bytes)
    if target.pipeline is None:
        return DiskCache(*place, notify)
    if target.pipeline.has_disks:
        return MirroredDisk(*place, notify, target.pipeline.team)
    warn("the disk cache is off, since a node has turned its own off")
    return None


def _cache(
    spec: EngineSpec, target: Target, drafters: list[Drafter], warn: Say, notify: Say
) -> PrefixCache | None:
    if Feature.PREFIX_CACHE in spec.disabled or spec.deterministic:
        return None
    disk, budget = _disk(spec, target, warn, notify), spec.prefix_cache_bytes
    if small := draft_model_in(drafters):
        own, other = (model.state_size.cached(_USUAL_TOKENS) for model in (small.model, target))
        small.cache = PrefixCache(small.model, (), share := budget * own // max(own + other, 1), None)
        budget -= share
    return PrefixCache(target, drafters, budget, disk)


def _wire(spec: EngineSpec, warn: Say) -> None:
    """Once, while little but the weights is allocated. Wired caches that churn have caused kernel panics."""
    if spec.wired_memory and not mx.metal.is_available():
        warn("wired_memory has no effect: it applies to Apple Silicon alone")
    elif spec.wired_memory and platform.mac_ver()[0].startswith("14."):
        warn("wired_memory has no effect: it needs macOS 15")
    elif spec.wired_memory is not False and mx.metal.is_available():
        gc.collect()
        mx.synchronize()
        mx.clear_cache()
        most = int(mx.device_info()["max_recommended_working_set_size"])
        mx.set_wired_limit(min(mx.get_active_memory() + _WIRED_SLACK, most))


def limit_memory(spec: EngineSpec, backend: Backend, weight_bytes: int, warn: Say) -> None:
    """Once the weights have been read."""
    mx.set_cache_limit(freed_bytes(weight_bytes))
    if backend.gpu is not None and spec.memory_bytes:
        mx.set_memory_limit(spec.memory_bytes)  # beyond it, MLX lets queued work finish before it adds more
    _wire(spec, warn)


def warm_up(engine: LoadedModel, progress: Say, notify: Say) -> None:
    """Runs real rounds, and gives the governor what it knew before, or else its first costs."""
    spec, policy = engine.spec, engine.policy
    widest = spec.draft_max_tokens or LONGEST_DRAFT if spec.draft_tokens is None else spec.draft_tokens
    if not isinstance(policy, Governor):
        rehearse(engine, widest, progress, timed=False)
        return
    identities = sorted(drafter.identity for drafter in engine.drafters)
    about = (identities, spec.threads or os.cpu_count(), _RATES, *_layout(engine.target))
    notebook = Notebook(spec, engine.target, Learnt, notify, *about)
    known = notebook.read()
    first = rehearse(engine, widest, progress, timed=known is None)
    learnt = known or first
    if (small := draft_model_in(engine.drafters)) and small.kind not in learnt.catching_up:
        learnt.catching_up[small.kind] = reading_cost(small)
    policy.resume(learnt)
    engine.remember = lambda: notebook.write(policy.learnt())
    if first.timings:
        engine.remember()


def open_backend(spec: EngineSpec, warn: Say) -> Backend:
    mx.set_cache_limit(freed_bytes(0))  # until the weights are known
    return choose_backend(kernels=Feature.CPU_KERNELS not in spec.disabled, threads=spec.threads, warn=warn)


def load_engine(
    spec: EngineSpec, progress: Say, notify: Say, send: Callable[[Event], None] = lambda _: None
) -> tuple[LoadedModel, Ready]:
    """`notify` takes warnings that arise later, and `send` news of other machines, from any thread."""
    fallbacks: list[str] = []
    remarks: list[str] = []
    warn = fallbacks.append
    backend = open_backend(spec, warn)
    leader = Leader(spec, backend, progress, warn, send) if spec.split else None
    spec = leader.spec if leader else spec
    target = load_target(
        Path(spec.path),
        backend,
        mmproj=Path(spec.mmproj) if spec.mmproj else None,
        bits=spec.quantize,
        kv_bits=spec.kv_bits,
        adapters=spec.adapters,
        part=leader.part if leader else None,
        progress=progress,
        warn=warn,
        remark=remarks.append,
    )
    tuning = tune(spec, target, progress, warn, notify)
    if leader:
        tuning = leader.link(target, tuning, fallbacks)
    if not target.places_images:
        target.vision = None
        warn(
            "the model takes no images, only text, since its requests cannot share a pass, and Paceline "
            "places this architecture's images only in a shared one"
        )
    if target.vision is not None:
        target.vision.decoder.area = spec.image_area
    if (needed := target.state_size.request(spec.max_context)) > _PLAN_MARGIN * spec.request_bytes:
        warn(
            f"a request of {spec.max_context} tokens takes {needed >> 20} MiB, more than was planned; "
            f"a max_context of {target.state_size.tokens_in(spec.request_bytes)} stays within the budget"
        )
    spec = narrowed(spec, tuning)
    drafters = load_drafters(spec, target, progress, warn)
    keeper = None
    if spec.learning:
        from paceline.engines.learning.keeper import Keeper  # few need the training code

        progress("reading what it has learnt")
        keeper = Keeper(spec, target, drafters, warn, notify)
    scorer = _scorer(spec, drafters, warn)
    policy = _policy(spec, drafters, scorer, warn)
    looks_up = Feature.LOOKUP not in spec.disabled and spec.draft_tokens != 0
    cache = _cache(spec, target, drafters, warn, notify)
    engine = LoadedModel(
        spec, target, drafters, policy, Answers() if looks_up else None, cache, tuning, scorer, keeper
    )
    if keeper and engine.answers:
        keeper.recall(engine.answers)

    weight_bytes = target.weight_bytes + sum(one.weight_bytes for one in {*drafters, scorer} if one)
    limit_memory(spec, backend, weight_bytes, warn)
    progress("running a first round")
    warm_up(engine, progress, notify)
    kinds = tuple(drafter.kind for drafter in drafters if drafter.depth)
    return engine, Ready(
        engine="+".join(sorted(kinds)) or "plain",
        drafters=kinds + (LOOKUP,) * looks_up,
        backend=backend.name,
        fallbacks=(*fallbacks, *backend.fallbacks),
        vocab_size=target.vocab_size,
        image_token=target.vision.image_token if target.vision else None,
        weight_bytes=weight_bytes,
        remarks=tuple(remarks),
    )
