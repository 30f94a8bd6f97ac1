"""Admin routes for a model's settings, and for profiles. A change is checked, saved and then applied."""

from collections.abc import Callable
from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel, RootModel

from paceline.config import locations
from paceline.config.editing import SettingsFile, Table, change, spelled
from paceline.config.load import FILE_NAME
from paceline.config.settings import (
    AUTO,
    PAIRED,
    UNNAMED_MODELS,
    ConfigError,
    ModelSettings,
    Section,
    Settings,
)
from paceline.server.admin.models import MODEL, ThePool
from paceline.server.api.transport import JsonRoute
from paceline.server.errors import ApiError
from paceline.server.pool import Pool
from paceline.server.pool.catalog import Catalog
from paceline.server.pool.sections import default_model, paired
from paceline.server.pool.status import ModelStatus, model_status
from paceline.server.pool.templates import check_templates

router = APIRouter(route_class=JsonRoute)
_PROFILE = "/admin/api/profiles/{name:path}"

Json = dict[str, Any]
Values = RootModel[Json]


class ModelConfiguration(BaseModel):
    file: str
    settings: Json  # its own
    effective: Json  # every key, with the value that holds
    fixed: list[str]  # the keys that a flag or a variable sets, and so the file cannot
    status: ModelStatus


class Profiles(BaseModel):
    profiles: dict[str, Json]


def _plain(section: Section, *, given: bool) -> Json:
    return section.model_dump(mode="json", exclude_unset=given, exclude={"path"}, warnings=False)


def _fixed(settings: Settings, is_default: bool) -> list[str]:
    own = {*settings.from_outside.given()} & {*ModelSettings.model_fields} - {"disable"}
    return sorted(own if is_default else own - {*PAIRED})


def _configuration(pool: Pool, name: str) -> ModelConfiguration:
    catalog, slot = pool.catalog, pool.slot(name)
    settings, is_default = catalog.settings, slot.id == catalog.default
    fixed = _fixed(settings, is_default)
    own = settings.models.get(slot.id) or settings.models.get(UNNAMED_MODELS) or ModelSettings()
    own = own.model_copy(update=paired(settings, own) if is_default else {})
    return ModelConfiguration(
        file=str(settings.file or settings.home / FILE_NAME),
        settings={key: value for key, value in _plain(own, given=True).items() if key not in fixed},
        effective=_plain(catalog.entries[slot.id].options, given=False),
        fixed=fixed,
        status=model_status(pool, slot),
    )


async def _edit(pool: Pool, edit: Callable[[SettingsFile, Catalog], None]) -> None:
    loaded = {slot.id for slot in pool.slots() if slot.reserved}

    def changed(catalog: Catalog) -> Catalog:
        edit(file := SettingsFile(catalog.settings), catalog)
        check_templates(settings := file.checked())
        new = catalog.reconfigured(settings)
        pool.check_change(new)
        for name in loaded & new.entries.keys():
            _ = new.entries[name].fallbacks  # in this thread, so that the event loop finds them ready
        file.save()
        return new

    try:
        await pool.change_catalog(changed)
    except ConfigError as error:
        raise ApiError(400, str(error), code="invalid_settings") from None


def _own_section(file: SettingsFile, catalog: Catalog, name: str, budget: int) -> Table:
    """A new section must change nothing by itself, now or at the next start."""
    if (found := file.find("models", name)) is not None:
        return found
    settings, entry = catalog.settings, catalog.entries[name]
    if catalog.default and not settings.model:  # with a section in the file, there would be no default model
        drafters = (
            catalog.entries[catalog.default].options.draft_model if catalog.default in catalog.entries else ()
        )
        own = {"draft_model": list(drafters)} if drafters and not settings.draft_model else {}
        change(file.document, {"model": default_model(budget)[0]} | own)
    elif not catalog.default and name in catalog.downloaded and catalog.names.implied not in (None, name):
        change(file.document, {"model": catalog.names.implied})  # it will no longer be the only one
    inherited = {
        key: value.unwrap() if hasattr(value, "unwrap") else value
        for key, value in (file.find("models", UNNAMED_MODELS) or {}).items()
        if not (name in catalog.downloaded and key in ("pinned", "preload"))  # they never applied to it
    }
    findable = locations.in_ollama(name) or (locations.is_hub_id(name) and not catalog.is_in_folder(name))
    change(section := file.section("models", name), inherited)
    change(section, {"path": None if findable else str(catalog.place_of(entry.id))})
    return section


def _check_free(catalog: Catalog, name: str) -> None:
    """At a start, such a name would quietly take the place of a downloaded model, or of the default one."""
    if name in catalog.entries:
        raise ConfigError(f"The name {name} is already taken, by a model. Choose another")


def _pairs(file: SettingsFile, catalog: Catalog) -> bool:
    """Whether the file's top-level drafters go with the default model: a flag may name another."""
    return (
        catalog.settings.from_outside.model in (None, file.document.get("model"))
        or "model" not in file.document
    )


@router.get(MODEL + "/settings")
async def get_settings(pool: ThePool, model: str) -> ModelConfiguration:
    return _configuration(pool, model)


@router.patch(MODEL + "/settings")
async def change_settings(pool: ThePool, model: str, body: Values) -> ModelConfiguration:
    """Any keys of `[models.NAME]`; null removes one. It applies once the running requests have finished."""
    name, values = pool.slot(model).id, {key.replace("-", "_"): value for key, value in body.root.items()}
    is_default = name == pool.catalog.default
    if "path" in values:
        raise ApiError(
            400,
            "A model's path can be changed in the file alone. Edit paceline.toml, and restart",
            code="invalid_settings",
            param="path",
        )
    if key := next((key for key in _fixed(pool.catalog.settings, is_default) if key in values), None):
        flag = f"--{key.replace('_', '-')} or PACELINE_{key.upper()}"
        message = (
            f"{key} was given at the start, by {flag}, which beats the file. Start the server without it"
        )
        raise ApiError(409, message, code="setting_fixed", param=key)

    def edit(file: SettingsFile, catalog: Catalog) -> None:
        aliases = values.get("aliases")
        for alias in aliases if isinstance(aliases, list) else [aliases]:
            _check_free(catalog, str(alias or ""))
        section, top = _own_section(file, catalog, name, pool.budget), file.document
        for key, value in values.items():  # at the top level, these would beat the section's
            above = is_default and key in PAIRED and spelled(top, key) in top and _pairs(file, catalog)
            above &= not (key == "draft_model" and catalog.settings.draft_model == (AUTO,))  # it is for all
            change(top if above else section, {key: value})
            if above:
                change(section, {key: None})

    await _edit(pool, edit)
    return _configuration(pool, name)


@router.delete(MODEL + "/settings")
async def reset_settings(pool: ThePool, model: str) -> Json:
    """Removes the model's section. One that only its section names is then no longer served."""
    name = model if model in pool.catalog.settings.models else pool.slot(model).id
    await _edit(pool, lambda file, _: file.remove("models", name))
    return {"served": name in pool.catalog.entries}


@router.get("/admin/api/profiles")
async def list_profiles(pool: ThePool) -> Profiles:
    profiles = pool.catalog.settings.profiles
    return Profiles(profiles={name: _plain(one, given=True) for name, one in profiles.items()})


@router.put(_PROFILE)
async def put_profile(pool: ThePool, name: str, body: Values) -> Profiles:
    """Makes or replaces it, with the keys of `[profiles.NAME]`."""

    def edit(file: SettingsFile, catalog: Catalog) -> None:
        _check_free(catalog, name)
        section = file.section("profiles", name)
        values = {key.replace("-", "_"): value for key, value in body.root.items()}
        change(section, dict.fromkeys(key.replace("-", "_") for key in section) | values)

    await _edit(pool, edit)
    return await list_profiles(pool)


@router.delete(_PROFILE)
async def delete_profile(pool: ThePool, name: str) -> Profiles:
    if name not in pool.catalog.settings.profiles:
        raise ApiError(404, f"There is no profile {name[:200]!r}", code="not_found")
    await _edit(pool, lambda file, _: file.remove("profiles", name))
    return await list_profiles(pool)
