"""Which of a checkpoint's tensors each machine of a split model needs, and whether two copies agree."""

import hashlib
import json
from collections import defaultdict
from pathlib import Path

from paceline.config import partial_copy
from paceline.config.checkpoint import read_checkpoint
from paceline.config.partial_copy import tensor_spans
from paceline.engines.backends.hooks import uncompiled
from paceline.engines.backends.protocol import Backend
from paceline.engines.backends.stock.block import widen_experts
from paceline.engines.models.base import tensors
from paceline.engines.models.readers import HEAD, is_spare
from paceline.engines.models.settings import text_of
from paceline.engines.models.source import Source, open_source
from paceline.engines.split.flow import Owner, trace_flow
from paceline.engines.split.graph import Graph
from paceline.engines.split.part import Part

_SAMPLE = 256  # bytes, from the middle of each tensor


def _made_from(source: Source) -> dict[str, set[str]]:
    """The stored tensors behind each parameter. A class may rename, join or split them as it loads."""
    if source.unread:
        stored = {part: (*part.sources, *filter(None, [part.factor])) for part in source.unread.parts}
        return {part.name: {one.name for one in own} for part, own in stored.items()}
    assert source.stored is not None
    parameters = tensors(source.language.parameters())
    graph = Graph([*parameters.values(), *source.stored.tensors.values()])
    names = {graph.node(array): name for name, array in source.stored.tensors.items()}
    return {
        n: {*map(names.__getitem__, graph.sources([graph.node(x)], names))} for n, x in parameters.items()
    }


class Ownership:
    """It reads headers only."""

    def __init__(self, path: Path) -> None:
        """Raises LoadError if the model cannot be split."""
        with uncompiled():
            source = open_source(path, keep_stored=True)
        self._path, self._spans = path, tensor_spans(path)
        made_from = _made_from(source)
        widen_experts(source.language)
        self.flow = trace_flow(source)
        self._owners: defaultdict[str, set[Owner]] = defaultdict(set)
        for name, stored in made_from.items():
            for one in stored:
                self._owners[one] |= self.flow.owners[name]
        text = text_of(source.config)
        # One that seems to lead to no parameter may have been evaluated on the way: only these are left out.
        self._spare = {
            name for name in self._spans if source.gguf or is_spare(name, text) or HEAD.search(name)
        }

    def names(self, layers: range) -> list[str]:
        held, leads = self.flow.held(layers), layers.stop == len(self.flow.layers)
        return sorted(
            name
            for name in self._spans
            if (self._owners[name] & held if self._owners[name] else leads or name not in self._spare)
        )

    def fractions(self) -> list[float]:
        """Each layer's share of all that is stored."""
        sizes = {name: span.end - span.start for name, span in self._spans.items()}
        own = [0.0] * len(self.flow.layers)
        for name, size in sizes.items():
            if layers := [one for one in self._owners[name] if isinstance(one, int)]:
                for layer in layers:
                    own[layer] += size / len(layers)
        return [size / sum(sizes.values()) for size in own]

    def fraction(self, layers: range) -> float:
        """Of all that is stored, with what those layers need from outside themselves."""
        sizes = {name: span.end - span.start for name, span in self._spans.items()}
        return sum(sizes[name] for name in self.names(layers)) / sum(sizes.values())

    def layout(self) -> str:
        checkpoint = read_checkpoint(self._path, "none")
        stated = json.dumps([checkpoint.config, sorted(checkpoint.tensors)], sort_keys=True, default=str)
        return hashlib.blake2b(stated.encode(), digest_size=16).hexdigest()

    def samples(self, layers: range) -> str:
        digest = hashlib.blake2b(digest_size=16)
        for file, start, end in map(self._spans.__getitem__, self.names(layers)):
            with file.open("rb", buffering=0) as stream:
                stream.seek(middle := (start + end) // 2)
                digest.update(stream.read(min(_SAMPLE, end - middle)))
        return digest.hexdigest()

    @property
    def is_whole(self) -> bool:
        return partial_copy.ledger_of(self._path) is None

    def fetch(self, layers: range, progress: partial_copy.Say) -> None:
        partial_copy.fill(self._path, {*self.names(layers)}, progress)

    def part(self, layers: range, last_cut: int, backend: Backend, source: Source) -> Part:
        return Part(source, self.flow, layers, last_cut, wide=backend.name.startswith("cpu-"))
