"""How far a checkpoint's predictions are from a reference's. Each model runs a layer at a time."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import mlx.core as mx
import numpy as np

from paceline.config.checkpoint import read_checkpoint
from paceline.config.settings import Settings
from paceline.engines.backends.choice import choose_backend
from paceline.engines.backends.protocol import Backend, Module
from paceline.engines.models.anatomy import children
from paceline.engines.models.base import LoadError, tensors
from paceline.engines.models.loading import quantize_source, read_weights
from paceline.engines.models.source import LIBRARY_ERRORS, Source, open_source
from paceline.engines.offline.quantizing.job import Quality, QuantizingError, Tokens
from paceline.engines.offline.quantizing.moments import Floats
from paceline.engines.offline.quantizing.output import beside_the_model
from paceline.engines.offline.quantizing.walk import Call, Walk, finish, give_back

Advance = Callable[[float], None]
_ROWS = 64  # of logits at a time
_SAME_MODEL = 0.01  # how far two counts of weights may differ, as by a padded vocabulary
_FLOOR = -60.0  # for log-probabilities, so that a token which is ruled out has a finite one


def _without_layers(module: Module, layers: set[int]) -> Iterator[Module]:
    """The largest parts that hold none of them."""
    if not any(id(inner) in layers for inner in module.modules()):
        yield module
    elif id(module) not in layers:
        for child in children(module):
            yield from _without_layers(child, layers)


def log_probabilities(
    source: Source, sequences: Sequence[Tokens], backend: Backend, advance: Advance
) -> Iterator[Floats]:
    """For a few rows at a time, in order."""
    give_back()  # the last model
    if source.unread:  # a GGUF file, which is read whole
        read_weights(source, backend, lambda _: None)
    walk = Walk(source, backend)
    for part in _without_layers(source.language, {*map(id, walk.layers)}):
        backend.adopt(part)
    done = iter(range(1, len(walk.layers) + 1))

    def visit(layer: Module, calls: Iterator[Call]) -> None:
        backend.adopt(layer)
        for call in calls:
            finish(call)
        advance(next(done) / (len(walk.layers) + 1))

    for logits in walk.run(sequences, visit):
        for first in range(0, len(logits), _ROWS):
            rows = logits[first : first + _ROWS].astype(mx.float32)
            yield np.maximum(np.asarray(rows) - np.asarray(backend.logsumexp(rows))[:, None], _FLOOR)


class Reference:
    def __init__(self, sequences: Sequence[Tokens], backend: Backend, folder: Path) -> None:
        self._sequences, self._backend, self._folder = sequences, backend, folder

    def read(self, source: Source, advance: Advance) -> None:
        for number, rows in enumerate(log_probabilities(source, self._sequences, self._backend, advance)):
            np.save(self._folder / f"{number}.npy", rows)

    def by_token(self, source: Source, advance: Advance) -> Floats:
        """[KL divergence, agreement, the next token's gain in log-probability] for each, in order."""
        following = np.concatenate([[*tokens[1:], -1] for tokens in self._sequences])
        found, done = [], 0
        for number, ours in enumerate(log_probabilities(source, self._sequences, self._backend, advance)):
            theirs = np.load(self._folder / f"{number}.npy")
            width = min(ours.shape[1], theirs.shape[1])  # one may be padded further
            ours, theirs, tokens = ours[:, :width], theirs[:, :width], following[done : done + len(ours)]
            gaps = theirs - ours
            gains = np.where(tokens < 0, np.nan, -gaps[np.arange(len(ours)), tokens])
            found.append(
                [np.einsum("ij,ij->i", np.exp(theirs), gaps), ours.argmax(1) == theirs.argmax(1), gains]
            )
            done += len(ours)
        return np.concatenate(found, axis=1).astype(np.float32)

    def compare(self, name: str, source: Source, size: int, weights: int, advance: Advance) -> Quality:
        # Nothing is ever drawn after one token, and that prediction is far more fragile than the rest.
        firsts = np.cumsum([0, *map(len, self._sequences)])[:-1]
        divergences, agreed, gains = np.delete(self.by_token(source, advance), firsts, axis=1)
        if not np.isfinite(divergences).all():
            raise QuantizingError(
                f"the logits of {name}, or of its reference, are not finite, so one of the two is damaged"
            )
        return Quality(
            name=name,
            size=size,
            bits=8 * size / weights,
            kl=max(0.0, float(divergences.mean())),
            kl_error=float(divergences.std() / np.sqrt(divergences.size)),
            kl_99=max(0.0, float(np.percentile(divergences, 99))),
            agreement=float(agreed.mean()),
            perplexity_ratio=float(np.exp(-np.nanmean(gains))),
            tokens=divergences.size,
        )


@contextmanager
def open_reference(
    source: Source,
    sequences: Sequence[Tokens],
    backend: Backend,
    advance: Advance,
    within: Path | None = None,
) -> Iterator[Reference]:
    """Its log-probabilities wait on disk: with a large vocabulary they take a megabyte a token."""
    with tempfile.TemporaryDirectory(dir=within) as folder:
        reference = Reference(sequences, backend, Path(folder))
        reference.read(source, advance)
        del source
        yield reference


def compare_checkpoints(
    original: Path,
    others: Mapping[str, Path],
    sequences: Sequence[Tokens],
    settings: Settings,
    say: Callable[[str], None],
    advance: Advance,
) -> list[Quality]:
    """The others are quantised as when served, if the settings say so."""
    backend, qualities = choose_backend(kernels=True, threads=settings.threads, warn=say), list[Quality]()

    def part(number: int, share: float) -> None:
        advance((number + share) / (len(others) + 1))

    def opened(name: str, path: Path) -> tuple[Source, int, int]:
        source, size = open_source(path), read_checkpoint(path, "none").size
        kept = {} if source.gguf else beside_the_model(source)
        count = count_weights(source.language)
        if abs(count / expected - 1) > _SAME_MODEL:
            say(f"Note: {name} has another number of weights than the reference, so it may be another model.")
        if settings.quantize:
            quantize_source(source, settings.quantize, backend, lambda sentence: say(f"{name}: {sentence}"))
            if not (source.gguf and source.gguf.quantised):
                size = sum(x.nbytes for x in tensors([source.language.parameters(), kept]).values())
        return source, size, count + count_packed(kept)

    try:
        expected = count_weights(open_source(original).language)
        with open_reference(open_source(original), sequences, backend, partial(part, 0)) as reference:
            for number, (name, path) in enumerate(others.items(), 1):
                qualities.append(reference.compare(name, *opened(name, path), partial(part, number)))
    except (LoadError, *LIBRARY_ERRORS) as error:
        raise QuantizingError(f"the checkpoints cannot be compared: {str(error).strip()[:600]}") from error
    return qualities


def count_packed(arrays: Mapping[str, mx.array]) -> int:
    """Without their layers, packed weights can only be taken to have 4 bits."""
    own = (x for name, x in arrays.items() if not name.endswith((".scales", ".biases")))
    return sum(x.size * (8 if x.dtype == mx.uint32 else 1) for x in own)


def count_weights(module: Module) -> int:
    """As if none were quantised."""
    total = sum(array.size for array in tensors(module.parameters()).values())
    for layer in module.modules():
        if "scales" in layer and hasattr(layer, "bits"):
            packed = sum(
                layer[name].size for name in ("weight", "scales", "biases") if layer.get(name) is not None
            )
            total += layer.weight.size * 32 // layer.bits - packed
    return total
