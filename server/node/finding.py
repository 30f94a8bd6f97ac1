"""From a server's names for a model to this node's own files. A name is only looked up, never opened."""

from pathlib import Path

from paceline.config.locations import is_pinned
from paceline.config.settings import ConfigError, Settings
from paceline.engines.split.orders import Join
from paceline.server.pool import hub, hub_parts
from paceline.server.pool.discovery import discover_all
from paceline.server.pool.origin import origin_of


def find_model(join: Join, settings: Settings) -> Path:
    """Blocks, and may download all but the weights. Raises ConfigError."""
    found = discover_all(settings.model_dir)
    # Without samples of the weights, only the Hub's commit tells that a copy is the same.
    if join.samples and (own := next((found[name] for name in join.names if name in found), None)):
        return origin_of(own).path
    if join.hub_id and is_pinned(join.hub_id):
        return hub.cached(join.hub_id) or hub_parts.outline(join.hub_id, settings.home, tower=False)
    has = (
        f"its model folders have {', '.join(found) or 'no model'}"
        if settings.model_dir
        else "it has no folders"
    )
    raise ConfigError(
        f"there is no model named {join.names[0][:200]!r}: {has}."
        " Copy the model into a folder there, and start the node with --model-dir FOLDER"
    )
