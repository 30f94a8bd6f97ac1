"""oMLX's model_settings.json. It stores every key for every model, also those of features that are off."""

import json
from pathlib import Path
from typing import Any

from paceline.config.importers.result import NO_EQUIVALENT, Imported, Table
from paceline.config.settings import ConfigError
from paceline.config.text_files import read_text

_VERSION = 1
_SAME = (
    *("max_tokens", "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty"),
    *("enable_thinking", "preserve_thinking"),
)
_PLAIN = {key: key for key in _SAME} | {
    "max_context_window": "max_context",
    "ttl_seconds": "idle_unload_s",
    "is_pinned": "pinned",
    "thinking_budget_tokens": "thinking_budget",
    "turboquant_kv_bits": "kv_bits",
    "dflash_draft_quant_weight_bits": "draft_quantize",
    "dflash_draft_quant_bits": "draft_quantize",  # its name in older releases
    "mtp_adaptive_max_depth": "draft_max_tokens",
    "mtp_fixed_depth": "draft_tokens",
    "specprefill_keep_pct": "sparse_prefill_keep",
    "specprefill_threshold": "sparse_prefill_threshold",
}
_LISTS = {
    "model_alias": "aliases",
    **{f"{kind}_draft_model": "draft_model" for kind in ("dflash", "vlm_mtp", "specprefill")},
}
_BLOCKS = ("dflash_block_size", "vlm_mtp_draft_block_size")  # a block is its anchor and the drafts
# A switch, and how the keys start that count only while it is on.
_SWITCHES = {
    "dflash_enabled": "dflash_",
    "dflash_draft_quant_enabled": "dflash_draft_quant_",
    "mtp_enabled": "mtp_",
    "vlm_mtp_enabled": "vlm_mtp_",
    "specprefill_enabled": "specprefill_",
    "thinking_budget_enabled": "thinking_budget_",
    "turboquant_kv_enabled": "turboquant_",
}
_SPECPREFILL_THRESHOLD = 8192  # its default, which is not ours
_OFF = "off in oMLX"
_WHY = {  # by how the key starts
    "dflash_max_ctx": "Paceline drafts at any length",
    "dflash_verify_mode": "the governor picks the width",
    "dflash_in_memory_cache": "one prefix cache serves all engines",
    "dflash_ssd_cache": "one prefix cache serves all engines",
    "trust_remote_code": "Paceline never runs a checkpoint's code",
}


def import_omlx(text: str, folder: Path) -> Imported:
    """`folder` is the one that holds the file, and oMLX's other files."""
    document = _parse(text)
    models = document.get("models")
    if not isinstance(models, dict):
        raise ConfigError("it has no object `models`; oMLX keeps that in model_settings.json")
    if document.get("version", _VERSION) not in (_VERSION, str(_VERSION)):
        raise ConfigError(f"its version is {document['version']!r:.40}, and this release reads {_VERSION}")
    if not models:
        raise ConfigError("it holds no settings")

    result = Imported("oMLX's model_settings.json")
    result.top.left = {key: NO_EQUIVALENT for key in document if key not in ("version", "models")}
    result.model_dirs = _model_dirs(folder, result.top)
    if (folder / "model_profiles.json").exists():
        result.top.notes.append("model_profiles.json is not read; write those as [profiles.NAME]")
    for name, settings in models.items():
        if not name or not isinstance(settings, dict):
            raise ConfigError(f"the model {name!r} needs a name and an object of settings")
        model = result.models[name] = _translate(name, settings)
        if settings.get("is_default") is True and result.default is None:
            result.default = name
        elif settings.get("is_default"):
            model.left["is_default"] = "only one model can be the default, with the value true"
    return result


def _parse(text: str) -> dict[str, Any]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table: dict[str, Any] = {}
        for key, value in pairs:
            if key in table:
                raise ConfigError(f"{key!r} stands twice in one object")
            table[key] = value
        return table

    try:
        document = json.loads(text, object_pairs_hook=unique)
        json.dumps(document, ensure_ascii=False).encode()  # half a surrogate pair could not be written
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"it is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise ConfigError("it does not hold a JSON object")
    return document


def _model_dirs(folder: Path, top: Table) -> list[Path]:
    named = []
    if (file := folder / "settings.json").exists():
        try:
            own = _parse(read_text(file)).get("model", {})
            named = [Path(one).expanduser() for one in own.get("model_dirs") or [own.get("model_dir")] if one]
            top.notes.append("of settings.json, only the model folders are read")
        except (ConfigError, AttributeError, TypeError, RuntimeError) as error:
            top.notes.append(f"the model folders cannot be read from {file}: {error}")
    top.notes += [f"the model folder {one} does not exist here" for one in named if not one.is_dir()]
    return [one.absolute() for one in named or [folder / "models"] if one.is_dir()]


def _translate(name: str, settings: dict[str, Any]) -> Table:
    table = Table()
    settings = {key: value for key, value in settings.items() if value is not None}  # null is "not set"
    on = {key: settings.get(key) is True for key in _SWITCHES}
    on["dflash_draft_quant_enabled"] |= (  # older releases have no switch
        "dflash_draft_quant_bits" in settings and "dflash_draft_quant_enabled" not in settings
    )
    idle = [start for switch, start in _SWITCHES.items() if not on[switch]]
    idle += [
        key.removesuffix("enabled").removesuffix("_")
        for key, value in settings.items()
        if key.endswith("_enabled") and value is False and key not in _SWITCHES
    ]
    for key, value in settings.items():
        if (isinstance(value, float) and value.is_integer()) or (
            key in _BLOCKS and isinstance(value, str) and value.isdecimal()
        ):  # it stores bits as 4.0
            value = int(value)
        if key in _SWITCHES and not isinstance(value, bool):
            table.left[key] = f"{value!r:.80} is neither true nor false"
        elif key == "mtp_enabled" and not value:
            table.left[key] = 'a model\'s own MTP head is used when it is faster, unless disable = ["mtp"]'
        elif key.startswith(tuple(idle)):
            table.left[key] = _OFF
        elif key in _PLAIN:
            table.carry(key, _PLAIN[key], value)
        elif key in _LISTS:
            if value != name:
                table.carry(key, _LISTS[key], [value])
        elif key in _BLOCKS and type(value) is int and value > 1:
            table.carry(key, "draft_max_tokens", value - 1)
        elif key in _BLOCKS:
            table.left[key] = f"{value!r:.80} is not a whole number above 1"
        elif key not in (*_SWITCHES, "is_default", "chat_template_kwargs"):
            why = next((reason for start, reason in _WHY.items() if key.startswith(start)), NO_EQUIVALENT)
            table.left[key] = _OFF if value is False else why
    if "chat_template_kwargs" in settings:
        table.carry_template_arguments("chat_template_kwargs", settings["chat_template_kwargs"])

    needs = {
        "dflash_enabled": "dflash_draft_model",
        "vlm_mtp_enabled": "vlm_mtp_draft_model",
        "specprefill_enabled": "specprefill_draft_model",
        "thinking_budget_enabled": "thinking_budget_tokens",
        "turboquant_kv_enabled": "turboquant_kv_bits",
        "dflash_draft_quant_enabled": "dflash_draft_quant_weight_bits",
    }
    for switch, key in needs.items():
        if settings.get(switch) is True and key not in settings:
            table.left.setdefault(switch, f"{key} is not set")
    if on["specprefill_enabled"] and "specprefill_draft_model" in settings:
        table.carry("specprefill_enabled", "sparse_prefill", True)
        table.values.setdefault("sparse_prefill_threshold", _SPECPREFILL_THRESHOLD)
    if "kv_bits" in table.values:
        table.notes.append("kv_bits is plain group quantisation, not TurboQuant")
    return table
