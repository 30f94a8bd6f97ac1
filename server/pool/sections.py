"""Which model a name stands for, by the settings alone."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from paceline.config import locations
from paceline.config.machine import is_apple_silicon
from paceline.config.settings import AUTO, PAIRED, UNNAMED_MODELS, ConfigError, ModelSettings, Settings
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


def mistake(settings: Settings, key: str, problem: str) -> ConfigError:
    return ConfigError(f"{settings.file}: {key}: {problem}" if settings.file else f"{key}: {problem}")


def unnamed_section(settings: Settings) -> ModelSettings:
    """For the models that have none of their own. Raises ConfigError."""
    section = settings.models.get(UNNAMED_MODELS, ModelSettings())
    single = {"path", "aliases", "adapter"} | ({"draft_model"} if section.draft_model != (AUTO,) else set())
    if own := sorted(section.given().keys() & single):
        raise mistake(settings, f'models."{UNNAMED_MODELS}"', f"{own[0]} belongs in one model's section")
    return section


def paired(settings: Settings, own: ModelSettings) -> dict[str, object]:
    """What the top level puts in place of the default model's `own` keys."""
    values = {key: value for key in PAIRED if (value := getattr(settings, key))}
    for_all = settings.draft_model == (AUTO,) and not settings.from_outside.draft_model
    if for_all and "draft_model" in own.given():
        del values["draft_model"]
    return values


class Named(NamedTuple):
    sections: dict[str, ModelSettings]  # the default model's comes first
    default: str | None = None
    typed: str | None = None  # `model`, as it was written
    unasked: str | None = None  # the drafter that comes with a default model which nobody chose


def named_models(
    settings: Settings, found: Collection[str], budget: int, can_get: Callable[[str], bool]
) -> Named:
    """Every model that the settings name. `found` are those in `model_dir`. Raises ConfigError."""
    sections = {name: section for name, section in settings.models.items() if name != UNNAMED_MODELS}
    location, unasked, drafters = settings.model, None, {}
    if not (location or sections or settings.model_dir):
        location, drafter = default_model(budget)
        wanted = settings.draft_tokens != 0 and "dflash" not in settings.disable
        if drafter and wanted and not {"draft_model", "draft_kind"} & settings.given().keys():
            unasked, drafters = drafter, {"draft_model": (drafter,)} if can_get(drafter) else {}
    if location is None:
        if stray := [key for key, value in paired(settings, ModelSettings()).items() if value != (AUTO,)]:
            raise ConfigError(f"{stray[0]} needs `model`, or a place in a model's own section")
        return Named(sections)
    known = section_labels(settings)
    name = known.get(location) or (location if location in found else locations.model_id(location))
    own = sections.pop(name, unnamed_section(settings))
    path = {} if location in known or location in found else {"path": location}
    own = own.model_copy(update={**path, **paired(settings, own), **drafters, "preload": True})
    return Named({name: own, **sections}, name, location, unasked)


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
    downloads = settings.serve_downloaded and bool(profiles) and not own  # a profile may be of such a model
    return settings.model_copy(update={"models": models, "profiles": profiles, "serve_downloaded": downloads})


def keeping_nothing(settings: Settings) -> Settings:
    """A drafter must not be trained on what measures it."""
    off = {"record_requests": False, "learn": False}
    models = {name: one.model_copy(update=off) for name, one in settings.models.items()}
    return settings.model_copy(update=off | {"models": models})
