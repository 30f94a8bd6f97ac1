"""The models.ini of llama-server's router."""

import contextlib
import json
import os
import re
from pathlib import Path

from paceline.config import locations
from paceline.config.chat_templates import NAMED
from paceline.config.drafters import DRAFT_MODEL, KINDS, listed
from paceline.config.features import drafting_switches
from paceline.config.importers.ini import UNNAMED, Pair, Section
from paceline.config.importers.llama_options import (
    ESCAPES,
    FEATURES,
    FILES,
    KV_BITS,
    OPTIONS,
    PLAIN,
    SWITCHES,
    TRUTH,
    WHY,
)
from paceline.config.importers.result import NO_EQUIVALENT, Imported, Table
from paceline.config.sampling import imply_window
from paceline.config.settings import PAIRED, ConfigError, ModelOptions

# Options that mean something only beside others, and have functions of their own.
_TOGETHER = {
    *("model", "hf-repo", "hf-file", "kv-unified", "cache-type-k", "cache-type-v", "chat-template-kwargs"),
    *("spec-type", "spec-draft-model", "spec-draft-hf"),
}
_PLACES = ("model", "hf-repo", "hf-file")
_SHARED = "*"

Options = dict[str, Pair]  # by the option's name


def import_llama_cpp(sections: list[Section], folder: Path = Path()) -> Imported:
    """`folder` is where the file lies."""
    result = Imported("llama.cpp's models.ini")
    sections = [
        Section(one.name, one.line, [_as_meant(pair, folder) for pair in one.pairs]) for one in sections
    ]
    latest = {section.name: section for section in sections}
    presets = {name: _options(section) for name, section in latest.items()}
    shared = presets.pop(_SHARED, {})
    if not presets[UNNAMED]:
        del presets[UNNAMED]
    if not presets and not shared:
        raise ConfigError("it holds no settings")

    result.top = _translate(shared)
    for name, own in presets.items():
        model = result.models[name] = _translate(shared | own)
        _locate(name, shared | own, model)
        model.left = {key: why for key, why in model.left.items() if result.top.left.get(key) != why}
    _alias_tags(result)
    _hoist(result)

    for section in sections:
        table = result.models.get(section.name, result.top)
        kept = _options(latest[section.name]).values()
        for pair in section.pairs:
            if pair not in kept and pair.key != "version":
                table.left[_label(pair)] = "a repeated key or section replaces it"
    if not presets:
        homeless = {"model", "hf-repo", "alias", "load-on-startup", "mmproj"}
        homeless = (homeless | {"spec-draft-model", "spec-draft-hf"}) & shared.keys()
        result.top.left |= {
            _label(shared[option]): "it needs a model's section" for option in sorted(homeless)
        }
    return result


def _as_meant(pair: Pair, folder: Path) -> Pair:
    """Its key in llama.cpp's letter case, and its value without the quotes that other INI dialects have."""
    key, value = pair.key, pair.value
    if key not in ("C", "Cb"):  # the CPU masks, which only their case tells from `c` and `cb`
        forms = (key, key.lower(), key.upper(), key.lower().replace("_", "-"))
        key = next((one for one in forms if one in (*OPTIONS, *PLAIN, *SWITCHES, "version")), key)
    quoted = re.fullmatch(r"\"[^\"]*\"|'[^']*'", value)
    if quoted and OPTIONS.get(key) not in ("system-prompt", "reverse-prompt"):  # there, quotes are text
        value = value[1:-1]
    if value and OPTIONS.get(key) in ("model", "spec-draft-model", *FILES):
        # llama.cpp looks in its working directory, which is often the one that holds the preset.
        here, beside = (os.path.abspath(base / os.path.expanduser(value)) for base in (Path(), folder))
        value = beside if os.path.exists(beside) and not os.path.exists(here) else here
    return Pair(key, value, pair.line)


def _options(section: Section) -> Options:
    """As in llama.cpp, of one spelling the last line wins, and of two spellings the later in ASCII order."""
    winners = {OPTIONS.get(pair.key, pair.key): pair for pair in sorted(section.pairs, key=lambda p: p.key)}
    winners.pop("version", None)
    return dict(sorted(winners.items(), key=lambda item: item[1].line))


def _label(pair: Pair) -> str:
    return f"{pair.key} (line {pair.line})"


def _hoist(result: Imported) -> None:
    """Keeps a value of [*] at the top only if no model unsets it, which a section of ours cannot do.

    The others go to the models that have no section.
    """
    models, shared = [model.values for model in result.models.values()], result.top.values
    general = ModelOptions.model_fields.keys() - {*PAIRED}
    hoisted = {key for key in general if all(key in m and key != "disable" for m in models)}
    result.top.values = {key: value for key, value in shared.items() if key in hoisted}
    below = general - hoisted | {"draft_kind"} | ({"mmproj"} if shared.get("mmproj") == "none" else set())
    result.unnamed = {key: value for key, value in shared.items() if key in below}
    if not models:
        return
    result.top.notes.clear()
    if own := sorted(shared.keys() - hoisted - below):
        result.top.notes.append(f"only models with a section take its {listed(own, 'and')}")
    for values in models:
        for key in [key for key, value in result.top.values.items() if values[key] == value]:
            del values[key]


def _locate(name: str, options: Options, model: Table) -> None:
    """A section that names no model is named after one in the Hub's cache, or in a folder of models."""
    file, repository, hub_file = (options[key].value if key in options else "" for key in _PLACES)
    if repository and not locations.is_hub_id(repository):
        model.problem = f"hf-repo should be OWNER/NAME[:TAG] (got {repository!r:.80})"
    elif repository and hub_file:
        model.serve(f"{repository.partition(':')[0]}/{hub_file}")
    elif repository and not os.path.exists(file):
        model.serve(repository)
    elif file:
        model.serve(file)
    elif name == UNNAMED:
        model.problem = "the keys above the first section name no model; for all models, put them under [*]"
    if "aliases" in model.values:
        model.values["aliases"] = [alias for alias in model.values["aliases"] if alias != name]


def _alias_tags(result: Imported) -> None:
    """llama.cpp serves NAME:TAG under the tag's last word, in capitals, so its clients ask for that."""
    taken = {*result.models, *(a for one in result.models.values() for a in one.values.get("aliases", ()))}
    for name, model in result.models.items():
        start, colon, tag = name.rpartition(":")
        alias = start + colon + re.sub(r".*[-.](?=\w+$)", "", tag).upper()
        if colon and alias not in taken:
            taken.add(alias)
            model.carry(name, "aliases", [alias])


def _switch(pair: Pair, table: Table) -> bool | None:
    if (truth := TRUTH.get(pair.value.lower())) is None:
        table.left[_label(pair)] = f"{pair.value!r:.80} is neither true nor false"
        return None
    return truth != pair.key.removeprefix("LLAMA_ARG_").lower().startswith("no")


def _unescaped(text: str) -> str:
    return re.sub(r"\\(.)", lambda found: ESCAPES.get(found[1], found[0]), text)


def _translate(options: Options) -> Table:
    table = Table()
    for option, pair in options.items():
        label, value = _label(pair), pair.value
        if option in PLAIN:
            key, *unset = PLAIN[option]
            if value not in unset:
                table.carry(label, key, "0" if key == "top_k" and re.fullmatch(r"-\d+", value) else value)
        elif option in SWITCHES:
            if value != "auto" and (on := _switch(pair, table)) is not None:
                table.carry(label, SWITCHES[option], on)
        elif option in FEATURES:
            if _switch(pair, table) is False:
                table.carry(label, "disable", [FEATURES[option].value])
        elif option in FILES:
            if value:
                table.carry(label, FILES[option], value)
        elif option == "mmproj-auto":
            if _switch(pair, table) is False and "mmproj" not in options:
                table.carry(label, "mmproj", "none")
        elif option == "chat-template":
            if "chat-template-file" in options:
                table.left[label] = "chat-template-file replaces it"
            elif value in NAMED:
                table.carry(label, "chat_template", value)
            else:
                table.left[label] = f"chat_template takes a Jinja file, or {listed(NAMED, 'or')}"
        elif option == "reasoning-effort":
            if value != "default":
                table.carry_template_arguments(label, {"reasoning_effort": value})
        elif option == "jinja":
            if _switch(pair, table) is False:
                table.left[label] = "every template is Jinja"
        elif option == "system-prompt":
            table.carry(label, "system_prompt", _unescaped(value))
        elif option == "reverse-prompt":
            table.carry(label, "stop", [_unescaped(value)])
        elif option == "alias":
            table.carry(label, "aliases", [alias.strip() for alias in value.split(",") if alias.strip()])
        elif option == "cache-ram" and value.isdecimal() and value.strip("0"):
            table.carry(label, "prefix_cache_bytes", f"{value}MiB")
        elif option == "cache-ram":
            table.left[label] = "the prefix cache is sized from the memory budget"
        elif option not in _TOGETHER:
            table.left[label] = WHY.get(option, NO_EQUIVALENT)
    imply_window(table.values)
    _context(options, table)
    _key_values(options, table)
    _drafting(options, table)
    if arguments := options.get("chat-template-kwargs"):
        parsed = None
        with contextlib.suppress(ValueError, RecursionError):
            parsed = json.loads(arguments.value)
        table.carry_template_arguments(_label(arguments), parsed)
    return table


def _context(options: Options, table: Table) -> None:
    """llama.cpp divides ctx-size among a stated number of slots, unless they share one cache."""
    unified = "kv-unified" in options and _switch(options["kv-unified"], table)
    total, slots = table.values.get("max_context"), table.values.get("max_parallel", 1)
    if total and slots > 1 and not unified:
        each = table.values["max_context"] = max(1, total // slots)
        table.notes.append(f"max_context is {each}, because {slots} slots divided a ctx-size of {total}")


def _key_values(options: Options, table: Table) -> None:
    widths = {}
    for option, key in (("cache-type-k", "key_bits"), ("cache-type-v", "value_bits")):
        if pair := options.get(option):
            if (bits := KV_BITS.get(pair.value.lower())) is None:
                table.left[_label(pair)] = f"Paceline's cache has the widths of {listed(KV_BITS, 'and')}"
            elif bits < 16:
                widths[key] = bits
    alike = next((bits for bits in (4, 8) if list(widths.values()) == [bits, bits]), None)
    table.values |= {"kv_bits": alike} if alike else widths


def _drafting(options: Options, table: Table) -> None:
    kinds, ours = [], {kind.spec_type or f"draft-{kind.name}": kind.name for kind in KINDS}
    if pair := options.get("spec-type"):
        kinds = [kind.strip() for kind in pair.value.split(",")]
        if kinds == ["none"]:
            table.carry(_label(pair), "disable", drafting_switches())
        # Lookup drafts need no setting: they are on by default.
        known = ("none", "ngram-", *ours)
        if others := [kind for kind in kinds if not kind.startswith(known)]:
            table.left[_label(pair)] = (
                f"Paceline has {listed([*ours, 'lookup'], 'and')}, not {', '.join(others)}"
            )
    kind = next((name for word, name in ours.items() if word in kinds and name != DRAFT_MODEL.name), None)
    pair = options.get("spec-draft-model") or options.get("spec-draft-hf")
    if pair and pair.value:
        # A repository that holds a model too has its drafters under their kinds' names.
        target = options["hf-repo"].value.partition(":")[0] if "hf-repo" in options else None
        same = kind and pair.value.partition(":")[0] == target
        table.carry(_label(pair), "draft_model", [f"{target}:{kind}" if same else pair.value])
    elif kind:  # it is looked for inside the model, and then beside it
        table.carry(_label(options["spec-type"]), "draft_kind", kind)
    elif DRAFT_MODEL.spec_type in kinds:
        table.left.setdefault(_label(options["spec-type"]), "spec-draft-model is not set")
