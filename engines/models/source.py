"""A checkpoint as its library's model, with the weights not yet read."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import mlx.core as mx
from mlx_lm.models import cache as lm_cache
from mlx_vlm.models import cache as vlm_cache

from paceline.config.checkpoint import CheckpointError
from paceline.config.gguf.model import GgufModel, read_model
from paceline.engines.backends.protocol import Backend, Module
from paceline.engines.models import settings
from paceline.engines.models.audit import unused_keys, unused_tensors
from paceline.engines.models.base import LoadError, Trip, detail, reported
from paceline.engines.models.gguf.weights import Unread, stand_ins
from paceline.engines.models.mends import mend
from paceline.engines.models.readers import LM, VLM, Reader, Tensors, is_spare
from paceline.engines.models.settings import Json, Reference, text_of
from paceline.engines.models.tensors import Stored

if TYPE_CHECKING:
    from paceline.engines.split.part import Part

LIBRARY_ERRORS = (
    OSError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    RuntimeError,
    ImportError,
    AssertionError,
    ArithmeticError,
)
_ANOTHER_COPY = "Download it again, or try another version of the model"
_MISFIT = re.compile(r"parameters not in model|Missing \d+ parameters|Expected shape")  # as MLX says it

# The forms in which mlx-vlm's classes take positions, each from [3, B, L]. The last are given tokens alone.
_POSITIONS: tuple[Callable[[mx.array], mx.array] | None, ...] = (
    lambda grid: grid,
    lambda grid: grid.transpose(1, 2, 0),
    lambda grid: grid[0],
    None,
)


@dataclass
class Source:
    path: Path
    config: Json  # normalised
    language: Module  # holds the language model's weights, and no others
    whole: Module | None = None  # mlx-vlm's model around it, where mlx-lm cannot take the checkpoint
    warnings: list[str] = field(default_factory=list)  # sentences for the model's `fallbacks`
    windows: dict[int, int] = field(default_factory=dict)  # by layer, those that the class does not know of
    gguf: GgufModel | None = None
    unread: Unread | None = None  # with `gguf`: `language` has stand-ins for weights until this fills it
    stored: Stored | None = None  # only if asked for: it keeps every tensor alive as it was read
    part: "Part | None" = None  # of a split model, the layers that this machine runs
    _positions: Callable[[mx.array], mx.array] | None = _POSITIONS[0]

    @property
    def family(self) -> str:
        return str(self.config.get("model_type"))

    def new_caches(self) -> list[Any]:
        library = lm_cache if self.whole is None else vlm_cache
        caches = list(library.make_prompt_cache(self.language))
        for index, window in self.windows.items():
            caches[index] = library.RotatingKVCache(max_size=window)
        return caches

    def forward(
        self,
        tokens: mx.array,
        caches: list[Any] | None,
        grid: mx.array | None = None,
        trip: Trip | None = None,
    ) -> mx.array:
        """Logits [B, L, V] for tokens [B, L], called as the library's own generator calls it.

        `grid` is the positions, [3, B, L], for a model that takes them as an argument. A part that does not
        end with the head gives its last layer's rows for logits.
        """
        length = tokens.shape[1]
        if (
            caches
            and len(self.windows) < len(caches)
            and length > 1
            and any(caches[at].offset + length > size for at, size in self.windows.items())
        ):
            # The class makes one mask for all its layers. A single token needs none.
            grids = [None] * length if grid is None else mx.split(grid, length, axis=2)
            steps = zip(mx.split(tokens, length, axis=1), grids, strict=True)
            return mx.concatenate([self.forward(token, caches, at, trip) for token, at in steps], axis=1)
        if self.part is None:
            return self._call(tokens, grid, caches)
        return self.part.run(tokens, caches or [], trip, partial(self._call, tokens, grid))

    def _call(self, tokens: mx.array, grid: mx.array | None, caches: list[Any] | None) -> mx.array:
        if self.whole is None:
            return cast(mx.array, self.language(tokens, cache=caches))
        if self._positions is None:
            return cast(mx.array, self.language(tokens, cache=caches).logits)
        features = self.whole.get_input_embeddings(tokens, None)
        given = {name: value for name, value in features.to_dict().items() if value is not None}
        if grid is not None and hasattr(self.language, "get_rope_index"):
            given["position_ids"] = self._positions(grid)  # left alone, it would reuse another request's
        return cast(mx.array, self.language(tokens, cache=caches, **given).logits)

    def settle_positions(self) -> None:
        """Takes the first form in which a few passes can be built. Nothing is evaluated."""
        grids = mx.split(mx.broadcast_to(mx.arange(8), (3, 1, 8)), [5, 6], axis=2)
        for form in _POSITIONS if self.whole else ():
            self._positions = form
            with suppress(*LIBRARY_ERRORS):
                caches = self.new_caches()
                if all(self.forward(at[0] + 40, caches, at).shape[:2] == at.shape[1:] for at in grids):
                    return


def unreadable(error: BaseException) -> LoadError:
    sentence = f"its files are damaged, or in a form that Paceline cannot read. {_ANOTHER_COPY}"
    return LoadError(reported(sentence, detail(error)))


def cannot_run(error: BaseException, how: str = "") -> str:
    sentence = f"it fails to run{how}, so Paceline does not support this variant of its architecture"
    return reported(f"{sentence}. Try another version of the model", detail(error))


@contextmanager
def _as_load_error() -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise LoadError(str(error)) from error
    except LIBRARY_ERRORS as error:
        raise unreadable(error) from error


Layouts = Callable[[Json], Iterable[tuple[Tensors, Json]]]


class _Built(NamedTuple):
    model: Module
    reader: Reader
    config: Json
    spelling: Json  # what the class was given


def _unbuilt(family: object, complaints: dict[str, str]) -> LoadError:
    """`complaints` are by library. Two that begin alike differ only in how they spell names."""
    distinct: dict[str, str] = {}
    for name, said in complaints.items():
        distinct.setdefault(said[:40], f"{said} ({name})")
    if any(map(_MISFIT.search, complaints.values())):
        what = f"its weights are not those of the {family} model that its config describes"
    else:
        what = f"no {family} model can be built from its config"
    advice = f"so it is damaged, or a variant that Paceline does not support. {_ANOTHER_COPY}"
    return LoadError(reported(f"{what}, {advice}", *distinct.values()))


def _build(path: Path, readers: list[Reader], configs: list[Json], layouts: Layouts) -> _Built:
    """The first model that takes every tensor in its shape."""
    complaints: dict[str, str] = {}
    for reader, config in itertools.product(readers, configs):
        for tensors, added in layouts(config):
            for spelling in reader.spellings(config):
                try:
                    return _Built(reader.build(path, spelling | added, tensors), reader, config, spelling)
                except (*LIBRARY_ERRORS, SystemExit) as error:  # one exits for want of a package
                    complaints.setdefault(reader.name, detail(error, 300))
    raise _unbuilt(configs[0].get("model_type"), complaints)


def _set_windows(source: Source, reference: Reference) -> set[str]:
    """Returns the keys about kinds of layer that the caches now agree with."""
    text, caches = text_of(source.config), source.new_caches()
    wanted = settings.windows(source.config, reference, len(caches))
    sliding = {index for index, cache in enumerate(caches) if type(cache).__name__ == "RotatingKVCache"}
    if not sliding:
        source.windows = {at: size for at, size in wanted.items() if type(caches[at]).__name__ == "KVCache"}
    kinds = text.get("layer_types") or ()
    agreed = (sliding or source.windows.keys()) == wanted.keys() and bool(kinds or wanted)
    if (settings.window(source.config) and not agreed) or any("chunk" in str(kind) for kind in kinds):
        return set()
    # Any other kind of layer shows in its tensors.
    return {"sliding_window", "layer_types", "sliding_window_pattern", "full_attention_interval"}


def _mended(source: Source, built: _Built, stated: Json, reference: Reference, notes: list[str]) -> list[str]:
    """Returns the notes, with those of its own."""
    config = source.config
    done = mend(source.language, text_of(config), notes) | _set_windows(source, reference)
    scaling = text_of(config).get("rope_scaling") or {}
    if (
        "factor" in scaling
        and not text_of(built.spelling).get("rope_scaling")
        and "rope_parameters" not in done
    ):
        raise LoadError(
            f"the {source.family} architecture cannot apply {scaling['type']} RoPE scaling, with which its "
            "config lengthens the context, so its answers would be wrong. Try a version of the model "
            "without it"
        )
    return list(dict.fromkeys(notes + unused_keys(stated, config, reference, built.model, done)))


def _open_folder(path: Path, keep_stored: bool) -> Source:
    stated = settings.read_config(path)
    if "model_file" in stated:
        raise LoadError(
            "its config.json names a model_file, and Paceline never runs a checkpoint's code. Try a "
            "version of the model that needs none"
        )
    if not (readers := [reader for reader in (LM, VLM) if reader.has(stated)]):
        raise LoadError(
            f"its architecture, {stated.get('model_type')}, is not supported: "
            "neither mlx-lm nor mlx-vlm has it. Choose another model, or try a later release of Paceline"
        )
    stored, reference = Stored(path, stated), settings.consult(stated)
    # A key that is left out has the default of whatever wrote the file, if the tensors allow it.
    theirs = "transformers_version" in stated
    configs = [settings.normalise(stated, reference, stored.tensors, c) for c in (theirs, not theirs)]
    model, reader, config, _ = built = _build(path, readers, configs, stored.layouts)
    whole = model if reader is VLM else None
    source = Source(path, config, model if whole is None else whole.language_model, whole)
    source.stored = stored if keep_stored else None
    source.warnings = _mended(source, built, stated, reference, unused_tensors(stored, config, model))
    if theirs and reference.refusal:
        source.warnings.append(
            "transformers refuses config.json, so settings that the file leaves out may "
            f"get other values than its author meant. For a bug report: {reference.refusal}"
        )
    return source


def _open_gguf(path: Path, mmproj: Path | None) -> Source:
    gguf = read_model(path, mmproj or "none")
    stated, tensors = gguf.config, stand_ins(gguf.parts, gguf.dtype)
    reference = settings.consult(stated)
    config = settings.normalise(stated, reference, tensors, complete=False)
    built = _build(path, [LM], [config], lambda _: [(tensors, {})])
    unread = Unread(built.model, gguf.parts, gguf.dtype)
    for name in tensors.keys() - {part.name for part in unread.parts}:
        if not is_spare(name, text_of(config)):
            raise LoadError(
                f"it is a variant that Paceline does not support: the {config['model_type']} architecture "
                f"has no place for its {name}. Try another version of the model"
            )
    source = Source(path, config, built.model, gguf=gguf, unread=unread)
    notes = _mended(source, built, stated, reference, [])
    source.warnings = [*gguf.warnings, *(note.replace("config.json", "the GGUF file") for note in notes)]
    return source


def open_source(path: Path, mmproj: Path | None = None, *, keep_stored: bool = False) -> Source:
    """`mmproj` is the file with a GGUF model's vision tower."""
    with _as_load_error():
        return _open_gguf(path, mmproj) if path.is_file() else _open_folder(path, keep_stored)


def open_vision_model(source: Source, backend: Backend | None = None) -> Module:
    """mlx-vlm's whole model for the same checkpoint. Only a GGUF tower is read, and for `backend`."""
    if source.whole is not None:
        return source.whole
    with _as_load_error():
        if not (gguf := source.gguf) or not gguf.tower:
            return _build(
                source.path, [VLM], [source.config], Stored(source.path, source.config).layouts
            ).model
        tensors = stand_ins(gguf.parts, gguf.dtype) | stand_ins(gguf.tower.parts, gguf.tower_dtype)
        model = _build(source.path, [VLM], [source.config], lambda _: [(tensors, {})]).model
        if backend:
            Unread(model, gguf.tower.parts, gguf.tower_dtype).fill(model, backend)
        return model
