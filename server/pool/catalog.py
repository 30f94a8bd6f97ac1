"""Finding and reading the models: those that the settings name, those in folders, and downloaded ones."""

import copy
import logging
import os
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Self

from paceline.config import locations
from paceline.config.checkpoint import Checkpoint, CheckpointError, read_checkpoint
from paceline.config.drafters import kind_named
from paceline.config.files import Stamp, printable, stamp
from paceline.config.gguf.file_names import projectors_near, stem
from paceline.config.learning import learnt_folder
from paceline.config.load import nearest
from paceline.config.settings import AUTO, PAIRED, ConfigError, ModelOptions, ModelSettings, Settings
from paceline.server.pool import hub, hub_parts, templates
from paceline.server.pool.auto_drafter import with_drafter
from paceline.server.pool.discovery import discover_all, named
from paceline.server.pool.downloaded import Download, Downloads
from paceline.server.pool.entry import Entry, make_entry
from paceline.server.pool.memory import Plan
from paceline.server.pool.names import Names
from paceline.server.pool.nodes import Nodes
from paceline.server.pool.origin import Origin, origin_of
from paceline.server.pool.pairing import Finder
from paceline.server.pool.sections import mistake, named_models, section_labels, unnamed_section
from paceline.server.pool.served import Served

log = logging.getLogger(__name__)


def _describe_drafter(name: str, checkpoint: Checkpoint) -> str:
    assert checkpoint.drafter
    return (
        f"{name} is {checkpoint.drafter.one}, not a model that can answer:"
        " serve its target model, with this as the --draft-model"
    )


def _if_here(location: str) -> Path:
    if found := hub.find(location):
        return found
    raise ConfigError(f"{location} is not downloaded. Download it first, with `paceline pull {location}`")


class Catalog:
    """The models as they were on disk at one moment. Looking a name up touches no file."""

    def __init__(
        self,
        settings: Settings,
        budget: int,
        fetch: Callable[[str], Path] = hub.fetch,
        *,
        companions: bool = False,
        downloaded: bool = False,
        nodes: Nodes | None = None,
    ) -> None:
        """Reads, and if need be downloads, every checkpoint that the settings name. Raises ConfigError.

        With `companions`, it also downloads what nobody named: towers, and the drafters that go with a model.
        With `downloaded`, it also serves what is in the Hugging Face cache.
        """
        self.settings, self._budget, self._fetch, self._companions = settings, budget, fetch, companions
        self.nodes = nodes or Nodes(settings, patient=False)
        self.entries: dict[str, Entry] = {}
        self.names = Names(settings)
        self._named: dict[str, tuple[Path, ModelSettings]] = {}  # by the settings
        self._discovered: dict[Path, str] = {}  # each keeps its name for as long as it is there
        self._drafters: dict[str, Path] = {}  # as located at the start: a scan downloads nothing
        self._checkpoints: dict[Path, tuple[Stamp, Checkpoint | str]] = {}  # or what is wrong with it

        self._places: dict[str, Path] = {}  # of each entry, as it was found
        self._downloads = Downloads(settings.home) if downloaded and settings.serve_downloaded else None
        self.downloaded: dict[str, Download] = {}  # that nothing names. They come with the first rescan

        self._finder = Finder(settings.model_dir)

        self._unnamed = unnamed_section(settings)
        for folder in settings.model_dir:
            if not folder.is_dir():
                raise mistake(self.settings, "model_dir", f"{folder} is not a folder")
        self._found = discover_all(settings.model_dir)
        self._unasked: str | None = None  # the default model's drafter
        sections = self._sections()
        # A model that is named alone may take all the memory. One that is only downloaded does not count.
        self._alone = next(iter(sections)) if len(sections) == 1 and not settings.model_dir else None
        for name, section in sections.items():
            self._add_named(name, section)
        self._add_discovered(None)
        if self.names.skipped and not self.entries:
            raise ConfigError("\n".join(self.names.skipped.values()))
        if settings.model_dir and not self.entries:
            log.warning("No model was found in %s", ", ".join(map(str, settings.model_dir)))
        for entry in self.entries.values():
            self.names.add_aliases(entry, aloud=True)
        wanted = (profile.model or self.names.implied for profile in settings.profiles.values())
        if not all(name and (name in settings.profiles or self.names.lookup(name)) for name in wanted):
            self._add_downloaded(self, ())  # they are otherwise left to the first rescan
        for name in settings.profiles:
            self.names.add_profile(name)

    def _emptied(self, settings: Settings) -> Self:
        new = copy.copy(self)
        new.settings, new.names = settings, self.names.successor(settings)
        new.entries, new.downloaded, new._discovered, new._checkpoints, new._places = {}, {}, {}, {}, {}
        new._named, new._drafters = {}, dict(self._drafters)
        new._found, new._finder = discover_all(settings.model_dir), Finder(settings.model_dir)
        return new

    def reconfigured(self, settings: Settings) -> Self:
        """With other models and profiles. It downloads nothing. Blocks, and raises ConfigError."""
        new = self._emptied(settings)
        new._fetch, new._companions, new._unnamed = _if_here, False, unnamed_section(settings)
        for name, section in new._sections().items():
            if name in self._named and self._named[name][1] == section:
                new._add_again(name, self)
            else:
                new._add_named(name, section)
        new._add_discovered(self)
        new._add_downloaded(self, ())
        for entry in new.entries.values():
            new.names.add_aliases(entry)
        for name in settings.profiles:
            # One whose model has gone stops no change.
            if name not in new.names.bases or name in self.names.served:
                new.names.add_profile(name)
        return new

    def rescanned(self, watched: Collection[Entry] = ()) -> Self:
        """The models as they are on disk now. One whose files have not changed keeps its `Entry`. Blocks.

        Of the downloaded ones, only the `watched` are looked at file by file.
        """
        new = self._emptied(self.settings)
        for name in self._named:
            new._add_again(name, self)
        new._add_discovered(self)
        new._add_downloaded(self, watched)
        for entry in new.entries.values():
            with suppress(ConfigError):
                new.names.add_aliases(entry)
        for name in self.settings.profiles:
            try:
                new.names.add_profile(name)
            except ConfigError as error:
                new.names.unservable[name] = f"{name} cannot be served: {error}"
        return new

    @property
    def default(self) -> str | None:
        return self.names.default

    @property
    def announced(self) -> bool:
        """Whether a model has been downloaded or removed since the last scan."""
        return self._downloads is not None and self._downloads.announced

    def place_of(self, model_id: str) -> Path:
        return self._places[model_id]

    def is_in_folder(self, model_id: str) -> bool:
        return self._places[model_id] in self._discovered

    def planned(self, checkpoint: Checkpoint, quantize: int | None = None) -> Plan:
        """For a model that is not here yet."""
        section = self._unnamed.model_copy(
            update={"draft_model": (), **({"quantize": quantize} if quantize else {})}
        )
        return self._entry("", checkpoint, (), section, origin_of(checkpoint.path)).plan

    @property
    def broken(self) -> list[str]:
        """The models that the settings name, and whose files have gone or been damaged since the start."""
        return [name for name in self._named if name not in self.entries]

    def listing(self) -> list[Served]:
        return self.names.listing()

    def resolve(self, name: str | None) -> Served:
        return self.names.resolve(name)

    def suggestion(self, entry: Entry) -> str | None:
        """What `--draft-model auto` would find, unless it has looked already. Blocks."""
        if entry.learns or any(note.startswith("draft_model=auto") for note in entry.notes):
            return None
        return self._finder.suggestion(entry.id, entry.checkpoint, entry.options)

    def _sections(self) -> dict[str, ModelSettings]:
        models = named_models(self.settings, self._found, self._budget, self._can_get)
        self.names.default, self._unasked = models.default, models.unasked or self._unasked
        if models.default and models.typed:
            self.names.typed[models.typed] = models.default
        return models.sections

    def _can_get(self, drafter: str) -> bool:
        """Nobody asked for the default model's drafter, so its absence stops nothing."""
        try:
            self._fetch(drafter)
        except ConfigError as error:
            log.warning("The default model runs without its drafter: %s", error)
            return False
        return True

    def _locate(self, location: str) -> Path:
        return named(self._found, location) or self._fetch(location)

    def _partial_copy(self, name: str, section: ModelSettings) -> Path | None:
        """Of a model on the Hub that will be split, so that this machine downloads only its own layers."""
        location, home = section.path or name, self.settings.home
        if not self.nodes.addresses or named(self._found, location) or not locations.is_hub_id(location):
            return None
        if hub.find(location):
            return None
        if (begun := hub_parts.find(location, home)) or not self._companions:
            return begun
        path = hub_parts.outline(location, home, tower=not section.mmproj)
        if self._entry(name, read_checkpoint(path), (), section, origin_of(path)).plan.spread:
            return path
        hub_parts.discard(location, home)
        return None

    def is_optional(self, name: str) -> bool:
        """Whether the server starts without this model, should it fail."""
        return self.settings.is_preset and name != self.default

    def _add_named(self, name: str, section: ModelSettings) -> None:
        try:
            self._add_section(name, section)
        except ConfigError as error:
            if not self.is_optional(name):
                raise
            log.warning("Not serving %s: %s", name, error)
            self.names.skipped[name] = printable(f"{name} cannot be served: {error}")

    def _fetch_companions(self, location: str, path: Path, section: ModelSettings) -> None:
        drafter = None if section.draft_model else section.draft_kind
        for hub_id in hub.companions(location, path, tower=not section.mmproj, drafter=drafter):
            try:
                self._fetch(hub_id)
            except ConfigError as error:
                log.warning("%s runs without a file of its own: %s", location, error)

    def _add_section(self, name: str, section: ModelSettings) -> None:
        known = named(self._found, name) or locations.is_hub_id(name) or locations.in_ollama(name)
        if section.path is None and not known:
            close = nearest(name, self._found, cutoff=0.8)
            hint = f"; the nearest model found is {close}" if close else "; add `path` to its section"
            raise mistake(
                self.settings,
                f"models.{name}",
                f"it has no path, and is no Hub id or model in model_dir{hint}",
            )
        try:
            if self.settings.is_preset:
                templates.check_template("chat_template", section.chat_template)
            path = self._partial_copy(name, section) or self._locate(section.path or name)
            if self._companions:
                self._fetch_companions(section.path or name, path, section)
            origin = origin_of(path)
            files, checkpoint = self._read(origin.path, None)
            if checkpoint.drafter:
                raise ConfigError(_describe_drafter(name, checkpoint))
            findable = checkpoint.gguf or self.settings.is_preset or section.draft_model
            if (
                (kind := section.draft_kind)
                and not findable
                and kind_named(kind) not in checkpoint.drafters_inside
            ):
                raise ConfigError(f"{name}: draft_kind is {kind}, but no draft_model is named")
            drafters = (one for one in section.draft_model if one != AUTO)
            self._drafters |= {one: origin_of(self._locate(one)).path for one in drafters}
            self._places[name] = path
            self._add(self._entry(name, checkpoint, files, section, origin, downloads=self._companions))
        except ConfigError as error:
            if name not in self.settings.models:
                raise
            raise mistake(self.settings, f"models.{name}", str(error)) from None
        self._named[name] = path, section
        if locations.is_hub_id(section.path or name) and path.is_file():
            self.names.typed.setdefault(stem(path.name), name)

    def _add_again(self, name: str, old: "Catalog") -> None:
        """A download may have put a Hub id's files in another commit's folder."""
        path, section = old._named[name]
        location = section.path or name
        moved = locations.as_hub_id(location) and (self.announced or not os.path.exists(path))
        if moved and path.is_relative_to(hub.cache_folder()):
            path = hub.cached(location) or path
        self._named[name] = path, section
        self._add_if_whole(name, path, section, old)

    def _add_discovered(self, old: "Catalog | None") -> None:
        seen = {os.path.realpath(path) for path, _ in self._named.values()}
        held = old._discovered if old else {}
        held = {path: held[path] for path in self._found.values() if path in held}
        taken = {*self._named, *held.values()}
        if old:  # at the start, a clash with these is a mistake in the settings
            taken |= {
                *self.settings.profiles,
                *(a for s in self.settings.models.values() for a in s.aliases),
            }
        for name, path in sorted(self._found.items(), key=lambda item: item[1] not in held):
            if (real := os.path.realpath(path)) in seen or name in self.names.skipped:
                continue
            seen.add(real)
            free = (one for one in (name, printable(f"{path.parent.name}/{name}")) if one not in taken)
            if own := held.get(path) or next(free, None):
                taken.add(own)
                self._discovered[path] = own
                self._add_if_whole(own, path, self._unnamed, old)

    def _add_downloaded(self, old: "Catalog", watched: Collection[Entry]) -> None:
        seen = {os.path.realpath(path) for path in self._places.values()}
        taken = {*self.names.served, *self.settings.profiles, *section_labels(self.settings), *self._places}
        for name, download in self._downloads.scan().items() if self._downloads else ():
            if name in taken or os.path.realpath(download.path) in seen:
                continue
            self.downloaded[name], entry = download, old.entries.get(name)
            unchanged = (
                download.mark and download == old.downloaded.get(name) and self._unnamed == old._unnamed
            )
            if unchanged and entry and entry not in watched and entry.plan.least <= self._budget:
                self._places[name] = download.path
                self._add(entry)
            elif unchanged and not entry and name in old.names.unservable:
                self.names.unservable[name] = old.names.unservable[name]
            else:
                self._add_if_whole(name, download.path, self._unnamed, old)

    def _add_if_whole(self, name: str, path: Path, section: ModelSettings, old: "Catalog | None") -> None:
        self._places[name] = path
        try:
            origin = origin_of(path)
            files, checkpoint = self._read(origin.path, old)
            entry = old.entries.get(name) if old else None
            same = entry and entry.stamp == files and entry.origin == origin
            if old and (name in old._named) != (name in self._named):  # it has lost its section
                same = False
            if old and name not in self._named and self._unnamed != old._unnamed:
                same = False
            if entry and not entry.options.mmproj and entry.checkpoint.mmproj != checkpoint.mmproj:
                same = False
            if entry and entry.plan.least > self._budget and entry.known_nodes != self.nodes.known:
                same = False
            if checkpoint.drafter:
                self.names.unservable[name] = _describe_drafter(name, checkpoint)
            elif entry and same and not (entry.companions and entry.outdated()):
                self._add(entry)
            else:
                self._add(self._entry(name, checkpoint, files, section, origin))
        except Exception as error:  # whatever one folder holds, the others are served
            if name not in self.downloaded and (not old or name not in old.names.unservable):
                log.warning("Not serving %s: %s", name, error)
            location = section.path or name
            pulled = locations.as_hub_id(location) and path.is_relative_to(hub.cache_folder())
            removed = pulled and not os.path.exists(path)
            why = f"it was removed. `paceline pull {location}` downloads it again"
            reason = printable(f"{name} cannot be served: {why if removed else error}")
            self.names.unservable |= dict.fromkeys((name, *section.aliases), reason)

    def _read(self, path: Path, old: "Catalog | None") -> tuple[Stamp, Checkpoint]:
        files, known = stamp(path), self._checkpoints.get(path) or (old and old._checkpoints.get(path))
        towers = projectors_near(path) if path.is_file() else []  # one may come after its model
        marks = files + tuple(mark for near in towers for tower in near for mark in stamp(tower))
        try:
            read = known[1] if known and known[0] == marks else read_checkpoint(path)
        except CheckpointError as error:
            if not path.is_file():
                raise
            read = str(error)  # a GGUF header takes too long to read at every scan
        self._checkpoints[path] = marks, read
        if isinstance(read, str):
            raise CheckpointError(read)
        return files, read

    def _entry(
        self,
        name: str,
        checkpoint: Checkpoint,
        files: Stamp,
        section: ModelSettings,
        origin: Origin,
        *,
        downloads: bool = False,
    ) -> Entry:
        shared = {k: v for k, v in self.settings.part(ModelOptions).given().items() if k not in PAIRED}
        options = section.over(origin.settings.model_copy(update=shared))
        options = options.model_copy(update={"disable": (*self.settings.disable, *section.disable)})
        drafters = {one: self._drafters.get(one) or Path(one) for one in options.draft_model if one != AUTO}

        def make(drafters: dict[str, Path]) -> Entry:
            own = options.model_copy(update={"draft_model": tuple(drafters)})
            return make_entry(
                name, checkpoint, files, own, drafters, self._budget, name == self._alone, origin, self.nodes
            )

        entry = make(drafters)
        unsaid = not drafters and "draft_model" not in section.given()
        auto = AUTO in options.draft_model or (unsaid and self.settings.draft_model == (AUTO,))
        if auto or (unsaid and entry.learns and self._seeks_a_start(name)):
            fetch, paired = self._fetch if downloads else None, lambda more: make(drafters | more)
            return with_drafter(entry, paired, self._finder, self._budget, fetch, to_learn=not auto)
        if self._unasked in drafters and entry.plan.least > self._budget:
            log.warning("The default model runs without its drafter: both do not fit in memory")
            plain = section.model_copy(update={"draft_model": ()})
            return self._entry(name, checkpoint, files, plain, origin)
        return entry

    def _seeks_a_start(self, name: str) -> bool:
        """A published drafter that turns up later does not displace one that was learnt from nothing."""
        begun = any(learnt_folder(self.settings.home, name).glob("*/*-new/drafter-*"))
        declined = "draft_model" in self.settings.given() and not self.settings.draft_model
        return not (begun or declined)

    def _add(self, entry: Entry) -> None:
        self.names.add(entry, self._places[entry.id], downloaded=entry.id in self.downloaded)
        self.entries[entry.id] = entry
