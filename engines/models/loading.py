"""From a checkpoint to a target."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, cast

import mlx.core as mx
from mlx import nn

from paceline.config import partial_copy
from paceline.config.errors import CheckpointError
from paceline.config.packing import KvBits, kv_settings
from paceline.engines.backends.protocol import Backend, Module, Running
from paceline.engines.backends.stock.block import widen_experts
from paceline.engines.messages import AdapterSpec, loading_layer
from paceline.engines.models.anatomy import dissect, holds_experts, layers_of
from paceline.engines.models.base import Ends, LoadError, Say, tensors
from paceline.engines.models.fitting import fit
from paceline.engines.models.lora.loading import AdapterLoader
from paceline.engines.models.quantize import quantize
from paceline.engines.models.source import LIBRARY_ERRORS, Source, cannot_run, open_source
from paceline.engines.models.target import Target
from paceline.engines.models.vision import open_vision

if TYPE_CHECKING:
    from paceline.engines.split.part import Part


def _ignore(_: str) -> None:
    pass


def _nbytes(module: Module) -> int:
    return sum(array.nbytes for array in tensors(module.parameters()).values())


def nothing_to_pack(kv_bits: KvBits) -> str:
    why = "this architecture keeps no plain keys and values, so it has no cache to quantise"
    return f"{kv_settings(kv_bits)} has no effect: {why}"


def quantize_source(source: Source, bits: int, backend: Backend, warn: Say) -> None:
    """Layers that are stored quantised stay as they are: gpt-oss ships with only its experts so."""
    in_gguf = bool(source.gguf and source.gguf.quantised)
    stored = in_gguf or any("scales" in module for module in source.language.modules())
    if in_gguf or not quantize(source.language, bits, backend):
        why = "the model is already quantised" if stored else "the model's widths are not multiples of 32"
        warn(f"quantize={bits} has no effect: {why}")


def read_weights(source: Source, backend: Backend, progress: Say) -> Running:
    """A layer at a time, so that no weights are held twice."""

    def adopt(module: Module) -> Running:
        if source.unread:
            source.unread.fill(module, backend)
        return backend.adopt(module)

    part, layers = source.part, layers_of(source.language)
    layers = layers[part.layers.start : part.layers.stop] if part else layers
    for number, layer in enumerate(layers, 1):
        progress(loading_layer(number, len(layers)))
        running = adopt(layer)
    progress("loading weights")
    if part:
        part.read_outside(backend)
    else:
        running = adopt(source.language)
    mx.clear_cache()  # only now: reading each layer into the last one's buffers loads three times faster
    return running


@contextmanager
def _running_it(bits: int | None = None) -> Iterator[None]:
    try:
        yield
    except LIBRARY_ERRORS as error:
        how = f" with quantize={bits}" if bits else ""  # a class may take packed weights for plain ones
        raise LoadError(cannot_run(error, how)) from error


def sketch_ends(source: Source) -> Ends | None:
    """What a drafter would be given. Nothing is evaluated, so no weights are read."""
    widen_experts(source.language)
    with _running_it():
        return dissect(source).ends()


def load_ends(path: Path, backend: Backend) -> Ends:
    """The embedding and the head, without reading any layer."""
    source = open_source(path)

    with _running_it(), backend.adopt(nn.Module())():
        widen_experts(source.language)
        source.settle_positions()
        anatomy = dissect(source)
        if anatomy.embedding is None or anatomy.head is None or anatomy.width is None:
            raise LoadError(
                "the model's architecture gives no hidden states, the inner values from which a drafter "
                "guesses"
            )
        for name, module in source.language.named_modules():
            if module is anatomy.embedding or module is anatomy.head[0]:
                if source.unread:  # that puts another module in its place
                    source.unread.fill(module, backend)
                backend.adopt(dict(source.language.named_modules())[name])
        return cast(Ends, dissect(source).ends())


def load_target(
    path: Path,
    backend: Backend,
    *,
    mmproj: Path | None = None,
    bits: int | None = None,
    kv_bits: KvBits = None,
    adapters: Sequence[AdapterSpec] = (),
    images: bool = True,  # a draft model takes none
    part: "Callable[[Source], Part] | None" = None,  # for one machine of several
    progress: Say = _ignore,
    warn: Say = _ignore,
    remark: Say = _ignore,  # for the log alone
) -> Target:
    if part is None:
        try:
            partial_copy.fill(path, None, progress)
        except CheckpointError as error:
            raise LoadError(str(error)) from error
    source = open_source(path, mmproj)
    source.part = part(source) if part else None
    for sentence in source.warnings:
        warn(sentence)
    if bits is not None:
        quantize_source(source, bits, backend, warn)
    weight_bytes = _nbytes(source.language)
    expert_share = sum(map(_nbytes, filter(holds_experts, source.language.modules()))) / weight_bytes
    weight_bytes = source.part.nbytes() if source.part else weight_bytes
    running = read_weights(source, backend, progress)
    if source.unread:
        weight_bytes = source.unread.nbytes
        remark(source.unread.cost(backend))
    if mmproj and mmproj != path:
        remark(f"its vision tower is {mmproj}")

    progress("checking the model")
    with _running_it(bits):
        with running():
            source.settle_positions()
            anatomy = dissect(source)
        loader = AdapterLoader(source, anatomy, backend)
        loader.load(adapters, progress, warn)
        target = Target(source, anatomy, backend, running, kv_bits, loader.rows)
        target.adapters = loader.adapters
        fit(target, warn)
    if target.packed and anatomy.width:
        target.fuse(progress)
    loader.check(target, warn)
    weight_bytes += sum(adapter.nbytes for adapter in target.adapters.values())
    attends = target.dense or any(slot.attends and target.packed for slot in target.slots)
    if kv_bits is not None and not attends and not source.part:
        warn(nothing_to_pack(kv_bits))

    target.weight_bytes, target.expert_share = weight_bytes, expert_share
    if not images:
        return target
    if target.ends is None:
        warn(
            "this architecture gives no hidden states, the inner values that drafters and images need, so "
            "it takes no drafter model and no images"
        )
    else:
        progress("loading the vision tower")
        target.vision = open_vision(source, backend, target.ends.embed, warn)
        target.rope_axes = target.vision.rope_axes if target.vision else None
        target.weight_bytes += target.vision.weight_bytes if target.vision else 0
    return target
