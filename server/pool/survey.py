"""What the server would serve, worked out without downloading anything or stopping at a mistake."""

from paceline.config import locations
from paceline.config.settings import ConfigError, ModelSettings, Settings
from paceline.server.pool import hub, hub_parts
from paceline.server.pool.catalog import Catalog
from paceline.server.pool.memory import default_budget
from paceline.server.pool.nodes import Nodes


class Survey(Catalog):
    """`entries` holds the models whose files are all here."""

    def __init__(self, settings: Settings) -> None:
        self.budget = default_budget() if settings.memory_bytes is None else settings.memory_bytes
        self.missing: dict[str, list[str]] = {}  # a model, and the Hub ids that it has yet to download
        self.mistakes: list[str] = []  # each would stop the server
        self.nodes = Nodes(settings, patient=False)
        self.nodes.survey()
        try:
            super().__init__(settings, self.budget, hub.fetch, downloaded=True, nodes=self.nodes)
        except ConfigError as error:
            if not self.missing and not self.mistakes:  # or it may only be a profile of such a model
                self.mistakes.append(str(error))

    @property
    def downloads(self) -> list[str]:
        return list(dict.fromkeys(hub_id for wanted in self.missing.values() for hub_id in wanted))

    def _can_get(self, drafter: str) -> bool:
        return True  # it is then listed as missing, not downloaded

    def _add_named(self, name: str, section: ModelSettings) -> None:
        wanted = [
            location
            for location in (section.path or name, *section.draft_model)
            if location not in self._found and locations.is_hub_id(location) and hub.find(location) is None
            if not (self.nodes.addresses and hub_parts.find(location, self.settings.home))
        ]
        if wanted:
            self.missing[name] = wanted
            return
        try:
            super()._add_named(name, section)
        except ConfigError as error:
            self.mistakes.append(str(error))
