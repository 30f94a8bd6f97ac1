"""The names that clients may ask for. A name is only ever looked up here, never opened or fetched."""

import logging
from dataclasses import replace
from pathlib import Path

from paceline.config import locations
from paceline.config.ollama_store import LATEST
from paceline.config.settings import ConfigError, Defaults, Settings
from paceline.server.errors import ApiError
from paceline.server.pool import templates
from paceline.server.pool.downloaded import spelled_as
from paceline.server.pool.entry import Entry
from paceline.server.pool.sections import mistake
from paceline.server.pool.served import NO_THINK, Served

log = logging.getLogger(__name__)


class Names:
    """Of one catalog: its models with their adapters, aliases and profiles."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.default: str | None = None
        self.served: dict[str, Served] = {}
        self.unservable: dict[str, str] = {}  # a name, and what it is instead
        self.skipped: dict[str, str] = {}  # a preset's sections that failed at the start, and why
        self.typed: dict[str, str] = {}  # `model` as it was written, which some clients send back
        self.bases: dict[str, str] = {}  # a profile of the only model stays with it when others come
        self._entries: dict[str, Entry] = {}
        self._places: dict[str, Path] = {}
        self._downloaded: set[str] = set()

    def successor(self, settings: Settings) -> "Names":
        """With no models yet, but with what only the start could find out."""
        new, before = Names(settings), self._settings.profiles
        new.default, new.skipped, new.typed = self.default, dict(self.skipped), dict(self.typed)
        new.bases = {
            name: base for name, base in self.bases.items() if settings.profiles.get(name) == before[name]
        }
        return new

    def add(self, entry: Entry, place: Path, *, downloaded: bool) -> None:
        """`downloaded` is for a model that the settings neither name nor find. Raises ConfigError."""
        name, checkpoint, options = entry.id, entry.checkpoint, entry.options
        for location in options.draft_model:
            short = locations.model_id(location)
            message = f"{short} is a drafter, not a model that can answer: ask for its target, {name}"
            self.unservable |= dict.fromkeys((location, short), message)
        served = Served(
            name=name,
            model_id=name,
            path=checkpoint.path,
            created=checkpoint.created,
            max_context=entry.plan.context,
            defaults=options.part(Defaults),
            task=checkpoint.task,
            record_bytes=options.record_bytes if options.record_requests else None,
            chat_template=options.chat_template,
            mmproj=checkpoint.mmproj,
            thinks=entry.thinks,
            stamp=entry.stamp,
        )
        self._publish(served, f"models.{name}")
        self._entries[name], self._places[name] = entry, place
        if downloaded:
            self._downloaded.add(name)
        for adapter in entry.adapters:
            self._publish(replace(served, name=adapter.name, adapter=adapter.name), f"models.{name}.adapter")
        if served.thinks:
            self.served.setdefault(name + NO_THINK, served.without_thinking())

    def add_aliases(self, entry: Entry, *, aloud: bool = False) -> None:
        for alias in entry.options.aliases:
            try:
                self._publish(replace(self.served[entry.id], name=alias), f"models.{entry.id}.aliases")
            except ConfigError as error:
                if not self._settings.is_preset:
                    raise
                if aloud:
                    log.warning("%s", error)

    def add_profile(self, name: str) -> None:
        profile = self._settings.profiles[name]
        try:
            base = self.resolve(self.bases.get(name, profile.model))
        except ApiError as error:
            raise mistake(self._settings, f"profiles.{name}.model", error.message) from None
        self.bases.setdefault(name, base.name)
        own = replace(base, name=name, defaults=profile.part(Defaults).over(base.defaults))
        if template := profile.chat_template:
            thinks = templates.thinks(self._entries[base.model_id].checkpoint, template)
            own = replace(own, chat_template=template, thinks=thinks)
        self._publish(own, f"profiles.{name}")

    def _publish(self, served: Served, key: str) -> None:
        if other := self.served.get(served.name):
            problem = f"the name {served.name} is already taken, by the model {other.model_id}"
            raise mistake(self._settings, key, problem)
        self.served[served.name] = served

    def listing(self) -> list[Served]:
        """A client that is given no name takes the first: one that was asked for, and chats if any does."""
        return sorted(
            self.served.values(), key=lambda one: (one.model_id in self._downloaded, one.task != "chat")
        )

    @property
    def implied(self) -> str | None:
        """The model for a request that names none."""
        asked_for = [name for name in self._entries if name not in self._downloaded] or list(self._entries)
        return self.default or (asked_for[0] if len(asked_for) == 1 else None)

    def resolve(self, name: str | None) -> Served:
        """Raises ApiError."""
        name = name or self.implied
        if name is None:
            raise ApiError(400, f"Name a model. {self._choices()}", code="model_required", param="model")
        if served := self.lookup(name):
            return served
        known = self.typed.get(name, name)
        spellings = (known, known.removesuffix(NO_THINK), known + LATEST)
        if reason := next(filter(None, map((self.unservable | self.skipped).get, spellings)), None):
            raise ApiError(400, reason, code="model_not_servable", param="model")
        how = " If Hugging Face has it, `paceline pull` downloads it." if locations.as_hub_id(name) else ""
        message = f"The model {name[:200]!r} does not exist.{how} {self._choices()}"
        raise ApiError(404, message, code="model_not_found", param="model")

    def lookup(self, name: str) -> Served | None:
        for spelling in (name, self.typed.get(name), name + LATEST):
            if spelling in self.served:
                return self.served[spelling]
        plain = name.removesuffix(NO_THINK)
        base = self.served.get(plain) or self.served.get(spelled_as(plain, self._places) or "")
        if plain == name:
            return base
        return base.without_thinking() if base and base.thinks else None

    def _choices(self) -> str:
        return f"Available: {', '.join(self.served) or 'none'}"
