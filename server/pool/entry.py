"""One model as configured: its files, its options, its memory, and the spec for its worker."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from paceline.config.adapters import adapter_bytes
from paceline.config.checkpoint import Checkpoint, CheckpointError, read_checkpoint
from paceline.config.drafters import KINDS, kind_named, settings_of
from paceline.config.features import Feature
from paceline.config.files import Stamp, stamp
from paceline.config.footprint import Footprint, footprint
from paceline.config.gguf.file_names import drafter_near
from paceline.config.learning import learnt_folder
from paceline.config.settings import ConfigError, ModelSettings, Settings
from paceline.config.values import format_bytes
from paceline.engines.messages import AdapterSpec, DrafterSpec, EngineSpec, LearningSpec
from paceline.server.pool import templates
from paceline.server.pool.learning_plan import why_not_learn, with_learning
from paceline.server.pool.memory import Plan, plan
from paceline.server.pool.nodes import Nodes
from paceline.server.pool.origin import Origin
from paceline.server.pool.splitting import spread, why_not_split


@dataclass(frozen=True, eq=False)
class Entry:
    id: str
    checkpoint: Checkpoint
    options: ModelSettings  # its own section over the top level
    drafters: tuple[DrafterSpec, ...]
    drafter_kinds: frozenset[str]  # that a worker will try to load
    plan: Plan
    notes: tuple[str, ...]  # settings that cannot apply as given, each with its reason
    thinks: bool
    stamp: Stamp  # of the checkpoint, from before it was read
    companions: dict[Path, Stamp]  # the files of its drafters and its vision tower
    origin: Origin
    adapters: tuple[AdapterSpec, ...] = ()
    learns: bool = False
    known_nodes: int = 0  # that had answered when it was planned
    pairing: str = ""  # what `draft_model = "auto"` chose, and why

    def replaced(self) -> bool:
        """Whether the checkpoint on disk is no longer the one that this describes."""
        return stamp(self.checkpoint.path) != self.stamp

    def outdated(self) -> bool:
        """As `replaced`, or one of its companions is."""
        return self.replaced() or any(stamp(path) != was for path, was in self.companions.items())

    def runs_like(self, other: "Entry") -> bool:
        """Whether a worker that was loaded for one serves the other, as when only its defaults differ."""
        specs = [one.spec(Settings(), one.plan, frozenset()) for one in (self, other)]
        return specs[0] == specs[1] and all(
            getattr(self, key) == getattr(other, key) for key in ("stamp", "companions", "plan")
        )

    @property
    def max_parallel(self) -> int:
        single = self.options.deterministic or Feature.BATCHING in self.options.disable
        return 1 if single else self.options.max_parallel

    @cached_property
    def fallbacks(self) -> list[str]:
        """With those of its chat template, which is read on first use: not on the event loop."""
        own = (
            []
            if self.checkpoint.embeds
            else templates.fallbacks(self.checkpoint.path, self.options.chat_template)
        )
        return [*self.notes, *own]

    def spec(
        self, settings: Settings, memory: Plan, quarantined: frozenset[str], caution: int = 0
    ) -> EngineSpec:
        options = self.options
        on_disk = Feature.DISK_CACHE not in options.disable and settings.disk_cache_bytes > 0
        learning = LearningSpec(
            folder=str(learnt_folder(settings.home, self.id)),
            kept_bytes=options.learn_bytes,
            memory_bytes=memory.footprint.learning,
            suspended=bool(quarantined),
        )
        return EngineSpec(
            model_id=self.id,
            path=str(self.checkpoint.path),
            mmproj=str(self.checkpoint.mmproj) if self.checkpoint.mmproj else None,
            max_context=memory.context,
            max_parallel=self.max_parallel,
            embeds=bool(self.checkpoint.embeds),
            quantize=options.quantize,
            kv_bits=options.cache_bits,
            image_area=options.image_area,
            adapters=self.adapters,
            drafters=self.drafters,
            draft_tokens=None if options.draft_tokens == "auto" else options.draft_tokens,
            draft_max_tokens=options.draft_max_tokens,
            draft_min_probability=options.draft_min_probability,
            draft_quantize=options.draft_quantize,
            draft_causal=options.draft_causal,
            sparse_prefill=bool(options.sparse_prefill),
            disabled=frozenset(options.disable) | quarantined,
            deterministic=options.deterministic,
            wired_memory=options.wired_memory,
            caution=caution,
            memory_bytes=memory.total - memory.footprint.learning,
            threads=options.threads,
            request_bytes=memory.requests,
            prefix_cache_bytes=memory.prefix_cache,
            disk_cache_dir=str(settings.disk_cache_dir or settings.home / "cache") if on_disk else None,
            disk_cache_bytes=settings.disk_cache_bytes,
            tuning_dir=str(settings.home / "tuning"),
            learning=learning if self.learns else None,
        )


def make_entry(
    name: str,
    checkpoint: Checkpoint,
    files: Stamp,
    options: ModelSettings,
    drafters: dict[str, Path],
    budget: int,
    alone: bool,
    origin: Origin,
    nodes: Nodes,
) -> Entry:
    checkpoint, of_tower = _with_tower(checkpoint, options, origin)
    of_text = templates.gguf_notes(checkpoint.path, options.chat_template, origin.go_template)
    inside = {kind.name for kind in checkpoint.drafters_inside}
    of_drafter = []
    if (kind := options.draft_kind) and not drafters and kind not in inside:
        if checkpoint.gguf and (beside := drafter_near(checkpoint.path, kind)):
            options, drafters = options.model_copy(update={"draft_model": (beside,)}), {beside: Path(beside)}
        else:
            lack = f"it holds none, and no {kind}-*.gguf was found for it"
            of_drafter.append(f"the model runs without {kind_named(kind).one}: {lack}")
    readable, companions = (
        [],
        {path: stamp(path) for path in (*drafters.values(), checkpoint.mmproj, *options.adapter) if path},
    )
    for path in drafters.values():
        try:
            readable.append(read_checkpoint(path, "none"))
        except CheckpointError:
            continue  # the worker says what is wrong with it, and goes on plain
    used = [one for one in readable if one.as_drafter and one.as_drafter.name not in options.disable]
    kinds = {one.as_drafter.name for one in used if one.as_drafter} | inside
    cached = Feature.PREFIX_CACHE not in options.disable and not (options.deterministic or checkpoint.embeds)

    adapters = _adapters(checkpoint, options)
    if adapters and options.split == "always":
        raise ConfigError("a model with adapters cannot be split over machines")

    def planned(size: Footprint) -> Plan:
        size = replace(size, weights=size.weights + sum(adapters.values()))

        def within(budget: int, alone: bool) -> Plan:
            return plan(size, options, checkpoint.context, budget, alone=alone, cached=cached)

        if adapters:
            return within(budget, alone)
        return spread(within, within(budget, alone), checkpoint, options, budget, nodes)

    memory, of_learning = planned(footprint(checkpoint, used, options)), why_not_learn(checkpoint, options)
    if learns := options.learn and not of_learning:
        memory = with_learning(memory, planned, checkpoint, used, options, budget)
    return Entry(
        id=name,
        checkpoint=checkpoint,
        options=options,
        drafters=tuple(
            DrafterSpec(name=n, path=str(p), kind=options.draft_kind) for n, p in drafters.items()
        ),
        drafter_kinds=frozenset(kinds - set(options.disable)),
        plan=memory,
        notes=(
            *_notes(checkpoint, options, memory, cached),
            *origin.notes,
            *of_text,
            *of_tower,
            *of_drafter,
            *of_learning,
            *why_not_split(checkpoint, options, nodes),
        ),
        thinks=templates.thinks(checkpoint, options.chat_template),
        stamp=files,
        companions=companions,
        origin=origin,
        adapters=tuple(adapters),
        learns=learns,
        known_nodes=nodes.known,
    )


def _adapters(model: Checkpoint, options: ModelSettings) -> dict[AdapterSpec, int]:
    """With the bytes of each. Raises ConfigError."""
    if options.adapter and model.embeds:
        raise ConfigError("an adapter goes with a model that writes text, and this one makes embeddings")
    folders = (Path(os.path.abspath(folder)) for folder in options.adapter)
    return {AdapterSpec(name=one.name, path=str(one)): adapter_bytes(one, model) for one in folders}


def _with_tower(model: Checkpoint, options: ModelSettings, origin: Origin) -> tuple[Checkpoint, list[str]]:
    """And why it takes no images. A tower that does not fit is an error only if the user named it."""
    try:
        model = read_checkpoint(model.path, options.mmproj) if options.mmproj else model
        why = model.gguf.no_images if model.gguf else ""
    except CheckpointError as error:
        if options.mmproj != origin.settings.mmproj:
            raise
        why = "" if model.mmproj else str(error)
    return model, [f"the model takes no images: {why}"] * bool(why)


def _notes(checkpoint: Checkpoint, options: ModelSettings, memory: Plan, cached: bool) -> list[str]:
    given, notes = options.given(), []
    if options.max_context is None and memory.context < checkpoint.context:
        notes.append(
            f"the context is {memory.context} tokens, not the model's {checkpoint.context}, to fit in memory;"
            " max_context overrides that"
        )
    if options.max_context is not None and options.max_context > memory.context:
        notes.append(f"max_context={options.max_context} is cut to the model's own {memory.context}")
    if options.request_bytes is not None and options.request_bytes < memory.requests:
        notes.append(
            f"request_bytes is raised to {format_bytes(memory.requests)}, to hold one request of max_context"
        )
    if options.enable_thinking and not (
        checkpoint.thinks or templates.thinks(checkpoint, options.chat_template)
    ):
        notes.append("enable_thinking has no effect: the model's chat template knows no thinking")
    if "max_parallel" in given and options.max_parallel > 1:
        if options.deterministic:
            notes.append("max_parallel has no effect: deterministic runs one request at a time")
        elif Feature.BATCHING in options.disable:
            notes.append("max_parallel has no effect: batching is disabled")
    if options.prefix_cache_bytes and not cached:
        notes.append("prefix_cache_bytes has no effect: the prefix cache is off")
    if not (options.draft_model or checkpoint.drafters_inside or options.learn):
        notes += [f"{key} has no effect: there is no drafter" for key in settings_of(KINDS) if key in given]
    if options.pinned and options.idle_unload_s and "idle_unload_s" in given:
        notes.append("idle_unload_s has no effect while the model is pinned")
    return notes
