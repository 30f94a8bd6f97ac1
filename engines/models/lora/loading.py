"""From adapters' folders to hooks on a model's layers."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import mlx.core as mx

from paceline.config.adapters import CONFIG, AdapterFolder, read_adapter
from paceline.config.errors import CheckpointError
from paceline.engines.backends.protocol import Backend
from paceline.engines.messages import AdapterSpec
from paceline.engines.models.anatomy import PROBE_TOKENS, Anatomy
from paceline.engines.models.base import Feed, LoadError, Say, detail, reported
from paceline.engines.models.lora.changes import Change, read_changes
from paceline.engines.models.lora.deltas import Delta, kind_of
from paceline.engines.models.lora.hooks import adapt, part_experts
from paceline.engines.models.lora.naming import Naming, no_place, short
from paceline.engines.models.lora.rows import Adapter, RowAdapters, RowsUnknown
from paceline.engines.models.lora.text import unread_text
from paceline.engines.models.source import LIBRARY_ERRORS, Source, open_source

if TYPE_CHECKING:
    from paceline.engines.models.target import Target

Place = tuple[str, str]  # a module's name, and the method that is changed


def _digest(folder: AdapterFolder) -> bytes:
    with folder.file.open("rb") as stream:
        digest = hashlib.file_digest(stream, "blake2b")
    digest.update(folder.file.with_name(CONFIG).read_bytes())
    return digest.digest()


def _refusal(name: str, error: Exception) -> LoadError:
    advice = "Check that it was trained on this model. Some adapters work only once merged into it"
    if type(error) is ValueError:
        return LoadError(f"the adapter {name} cannot be used: {error}. {advice}")
    return LoadError(reported(f"the adapter {name} cannot be used. {advice}", detail(error)))


class AdapterLoader:
    def __init__(self, source: Source, anatomy: Anatomy, backend: Backend) -> None:
        self._source, self._backend = source, backend
        self._named = dict(source.language.named_modules())
        self._paths = {short(path): path for path in self._named}
        head, method = anatomy.head or (None, "")
        shared = (short(path) for path, module in self._named.items() if module is head)
        self._tied = next(shared, None) if method == "as_linear" else None  # the table that is the head
        self._deltas: dict[Place, dict[Adapter | None, Delta]] = defaultdict(dict)
        self.adapters: dict[str, Adapter] = {}
        self.rows = RowAdapters()

    @cached_property
    def _naming(self) -> Naming:
        return Naming(open_source(self._source.path, keep_stored=True), self._paths)

    def _is_table(self, name: str) -> bool:
        return name in self._paths and kind_of(self._named[self._paths[name]]) == "table"

    def _places(self, folder: AdapterFolder) -> dict[Place, Change]:
        changes, of_head = read_changes(folder), {}
        if folder.peft:
            heads = [name for name in changes if name.rpartition(".")[2] == "lm_head"]
            if self._tied and heads:
                of_head = self._naming.translate({self._paths[self._tied]: changes.pop(heads[0])})
            # Only GPT-2's blocks hold [in, out]. PEFT goes by each layer's class, whatever fan_in_fan_out
            # says, and saves the value that it had for the last one.
            conv1d = self._source.family == "gpt2"
            turned = {name for name in changes if conv1d and any(map(str.isdigit, name))}
            changes = self._naming.translate(changes, turned) if changes else {}
        elif lost := [name for name in changes if short(name) not in self._paths]:
            raise ValueError(no_place(lost))
        else:
            changes = {short(name): change for name, change in changes.items()}
            changes = {name: one.turned() if self._is_table(name) else one for name, one in changes.items()}
        if folder.tied and self._tied in changes and not of_head:
            of_head = {self._tied: changes[self._tied]}
        places = {(self._paths[name], "__call__"): change for name, change in changes.items()}
        return places | {(self._paths[name], "as_linear"): change for name, change in of_head.items()}

    def _read(self, spec: AdapterSpec) -> Adapter:
        folder = read_adapter(Path(spec.path))
        places, made = self._places(folder), {}
        for (path, _), change in places.items():
            if kind_of(module := self._named[path]) is None:
                raise ValueError(
                    f"it changes {path}, and layers of that kind ({type(module).__name__}) take no adapter"
                )
            if id(change) not in made:
                made[id(change)] = Delta(path, module, change, self._backend)
        holders = {path.rsplit(".", up)[0] for path, _ in places for up in range(path.count(".") + 1)}
        inside = frozenset(id(self._named[path]) for path in holders if path in self._named)
        adapter = Adapter(spec.name, _digest(folder), sum(one.nbytes for one in made.values()), inside)
        for place, change in places.items():
            self._deltas[place][adapter] = made[id(change)]
        return adapter

    def load(self, specs: Sequence[AdapterSpec], progress: Say, warn: Say) -> None:
        """Before the target sets its own hooks, which must come to these as to the layers themselves."""
        for spec in specs:
            progress(f"loading the adapter {spec.name}")
            try:
                self.adapters[spec.name] = self._read(spec)
            except CheckpointError as error:
                raise LoadError(str(error)) from error
            except LIBRARY_ERRORS as error:
                raise _refusal(spec.name, error) from error
            for sentence in unread_text(Path(spec.path), self._source.path):
                warn(f"the adapter {spec.name} {sentence}")
        for (path, method), deltas in self._deltas.items():
            adapt(self.rows, self._named[path], method, deltas)
        experts = (path for path, _ in self._deltas if kind_of(self._named[path]) == "experts")
        for path in {path.rpartition(".")[0] for path in experts}:
            part_experts(self.rows, self._named[path])

    def check(self, target: "Target", warn: Say) -> None:
        """A forward may read a layer's weight and never call it. Nothing is evaluated."""
        for adapter in self.adapters.values():
            try:
                try:
                    self._rehearse(target, adapter)
                except RowsUnknown:
                    target.mixes_adapters = False
                    self._rehearse(target, adapter)
            except LIBRARY_ERRORS as error:
                raise _refusal(adapter.name, error) from error
        if not target.mixes_adapters:
            warn(
                "requests for different adapters cannot share a pass on this architecture, so they take "
                "turns and are slower together"
            )

    def _rehearse(self, target: "Target", adapter: Adapter) -> None:
        wanted = [(one[adapter], method) for (_, method), one in self._deltas.items() if adapter in one]
        own, other, tokens = target.new_state(), target.new_state(), mx.array(PROBE_TOKENS)
        own.adapter = adapter
        for sizes in ((4, 3), (1, 1), (1,)):
            pairs = zip((own, other), sizes, strict=False)
            self.rows.reached = reached = set[object]()
            try:
                target.forward([Feed(state, tokens[:size], state.length, size) for state, size in pairs])
            finally:
                self.rows.reached = None
            if missed := [place[0].name for place in wanted if place not in reached]:
                raise ValueError(f"it changes {missed[0]}, which this architecture does not run as a layer")
