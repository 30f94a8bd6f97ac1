"""Which model a name stands for, by the settings alone."""

from paceline.config import locations
from paceline.config.machine import is_apple_silicon
from paceline.config.settings import UNNAMED_MODELS, Settings
from paceline.server.pool.served import NO_THINK

_ROOM_FOR_4B = 8 * 2**30  # with its drafter, and a context of some 20,000 tokens


def default_model(budget: int) -> tuple[str, str | None]:
    """What is served when nothing is named, and its published drafter."""
    if not is_apple_silicon():
        return "HuggingFaceTB/SmolLM2-360M-Instruct", None
    if budget < _ROOM_FOR_4B:
        return "mlx-community/Qwen3.5-2B-4bit", None
    return "mlx-community/Qwen3.5-4B-4bit", "z-lab/Qwen3.5-4B-DFlash"


def section_labels(settings: Settings) -> dict[str | None, str]:
    """What `model` may hold to mean one of the sections, and that section's name."""
    return {label: name for name, s in settings.models.items() for label in (s.path, *s.aliases, name)}


def model_behind(settings: Settings, name: str | None) -> str | None:
    """Follows profiles and `:no-think`, by the settings alone: the model need not be downloaded yet."""
    for _ in range(len(settings.profiles) + 1):  # profiles may form a circle
        if name is not None and name not in settings.profiles and name not in section_labels(settings):
            name = name.removesuffix(NO_THINK)
        if name is None or name not in settings.profiles:
            break
        name = settings.profiles[name].model
    return name or settings.model


def only_default(settings: Settings) -> Settings:
    """For a command's own server, which must not download or load what else the user's server has."""
    models, profiles, labels = settings.models, settings.profiles, section_labels(settings)

    def section(name: str | None) -> str | None:
        return name and (labels.get(name) or locations.model_id(name))

    if own := section(settings.model):
        models = {name: one for name, one in models.items() if name in (own, UNNAMED_MODELS)}
        profiles = {
            name: one for name, one in profiles.items() if section(model_behind(settings, name)) == own
        }
    on_demand = {"preload": False, "pinned": False}
    models = {name: one.model_copy(update=on_demand) for name, one in models.items()}
    return settings.model_copy(update={"models": models, "profiles": profiles, "serve_downloaded": False})


def keeping_nothing(settings: Settings) -> Settings:
    """A drafter must not be trained on what measures it."""
    off = {"record_requests": False, "learn": False}
    models = {name: one.model_copy(update=off) for name, one in settings.models.items()}
    return settings.model_copy(update=off | {"models": models})
