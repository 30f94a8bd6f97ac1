"""Finding out what each drafter is, and whether it fits the target. One that does not is left out, aloud."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Protocol, cast

from paceline.config.checkpoint import Checkpoint, CheckpointError, read_checkpoint, weight_files
from paceline.config.drafters import KINDS, DrafterKind, kind_named, listed, settings_of
from paceline.engines.backends.protocol import Backend, Module
from paceline.engines.drafters.base import Drafter
from paceline.engines.drafters.draft_model import load_draft_model
from paceline.engines.drafters.shortlist import read_shortlist
from paceline.engines.drafters.source import DrafterSource, read_weights
from paceline.engines.messages import DrafterSpec, EngineSpec
from paceline.engines.models.base import Ends, LoadError, detail, reported
from paceline.engines.models.gguf.weights import read_all
from paceline.engines.models.identity import checkpoint_identity
from paceline.engines.models.quantize import quantize
from paceline.engines.models.target import Target


class Builder(Protocol):
    """The module that a `DrafterKind` names. Each function raises LoadError for what does not fit."""

    def open_module(self, source: DrafterSource, ends: Ends) -> Module:
        """With its weights, which may be quantised before `build` gets it."""

    def build(
        self,
        name: str,
        identity: str,
        module: Module,
        source: DrafterSource,
        spec: EngineSpec,
        ends: Ends,
        backend: Backend,
    ) -> Drafter: ...

    def open_inside(self, target: Checkpoint) -> DrafterSource:
        """Only a kind that may lie inside a target needs this."""


def builder(kind: DrafterKind) -> Builder:
    return cast(Builder, import_module(kind.module))


def describe(path: Path) -> Checkpoint:
    if not path.exists():
        raise LoadError(f"{path} does not exist")
    try:
        return read_checkpoint(path, "none")
    except CheckpointError as error:
        raise LoadError(str(error)) from error


def open_drafter(path: Path) -> DrafterSource:
    checkpoint = describe(path)
    if not checkpoint.drafter:
        return DrafterSource(checkpoint.path, checkpoint.config, {}, whole=checkpoint)
    if gguf := checkpoint.gguf:
        return DrafterSource(checkpoint.path, checkpoint.config, read_all(gguf.parts, gguf.dtype))
    return DrafterSource(path, checkpoint.config, read_weights(weight_files(path)))


def known_kind(source: DrafterSource) -> DrafterKind:
    if kind := source.kind:
        return kind
    described = (source.config.get("architectures") or [source.config.get("model_type")])[0]
    raise LoadError(f"it is a {described}, neither {listed([kind.one for kind in KINDS], 'nor')}")


def build_drafter(
    name: str,
    source: DrafterSource,
    spec: EngineSpec,
    ends: Ends | None,
    backend: Backend,
    warn: Callable[[str], None],
) -> Drafter:
    if ends is None:
        raise LoadError(
            "the model's architecture gives no hidden states, the inner values from which such a drafter "
            "guesses. A smaller model of the same family can draft instead"
        )
    maker = builder(known_kind(source))
    module = maker.open_module(source, ends)
    source.weights.clear()  # so that a backend which repacks them frees them
    bits = spec.draft_quantize or source.bits
    if bits and not quantize(module, bits, backend) and spec.draft_quantize:
        warn(f"draft_quantize={bits} has no effect on {name}: none of its layers can be quantised")
    if shortlist := read_shortlist(source.path, ends):
        ends = shortlist.narrow(ends, backend)
    return maker.build(name, checkpoint_identity(source.path, bits), module, source, spec, ends, backend)


def _named(drafter: DrafterSpec) -> DrafterSource:
    source = open_drafter(Path(drafter.path))
    if drafter.kind not in (None, kind := known_kind(source).name):
        raise LoadError(f"draft_kind is {drafter.kind}, but it is of the kind {kind}. Leave draft_kind out")
    return source


def load_drafters(
    spec: EngineSpec, target: Target, progress: Callable[[str], None], warn: Callable[[str], None]
) -> list[Drafter]:
    loaded: dict[str, Drafter] = {}

    def inside(kind: DrafterKind) -> DrafterSource | None:
        if kind.name in (*loaded, *spec.disabled):
            return None
        model = describe(Path(spec.path))
        if kind not in model.drafters_inside:
            return None
        return replace(builder(kind).open_inside(model), bits=spec.quantize)

    openers: list[tuple[str, Callable[[], DrafterSource | None]]] = [
        *((one.name, partial(_named, one)) for one in spec.drafters),
        *((f"{spec.model_id}'s own {kind.words}", partial(inside, kind)) for kind in KINDS if kind.inside),
    ]
    for name, opener in openers:
        progress(f"loading {name}")
        try:
            if (source := opener()) is None or (kind := known_kind(source).name) in spec.disabled:
                continue
            if kind in loaded:
                raise LoadError(f"{loaded[kind].name} is of the same kind, and one of each can be loaded")
            if source.whole is None:
                loaded[kind] = build_drafter(name, source, spec, target.ends, target.backend, warn)
            else:
                size, backend = target.vocab_size, target.backend
                loaded[kind] = load_draft_model(name, source.whole, spec, size, backend, progress, warn)
        except LoadError as error:
            warn(f"{spec.model_id} runs without the drafter {name}: {error}")
        except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
            why = reported("its config is malformed. Download it again", detail(error))
            warn(f"{spec.model_id} runs without the drafter {name}: {why}")

    unset, obeyed = EngineSpec(model_id="", path="", max_context=0), settings_of([*map(kind_named, loaded)])
    for setting in settings_of(KINDS):
        if setting not in obeyed and getattr(spec, setting) != getattr(unset, setting):
            warn(f"{setting} has no effect: no drafter that it applies to is loaded")
    return list(loaded.values())
