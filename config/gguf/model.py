"""A GGUF file as the checkpoint that it was made from: a config, and tensors under the libraries' names."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from paceline.config.drafters import listed
from paceline.config.errors import CheckpointError
from paceline.config.gguf import tables
from paceline.config.gguf.architectures import ARCHITECTURES, Architecture
from paceline.config.gguf.header import FIRST_GPT_OSS, Header, TensorInfo, read_header
from paceline.config.gguf.holding import PLAIN, READABLE, Dtype, form_of, held_bytes
from paceline.config.gguf.keys import Json, Keys
from paceline.config.gguf.parts import Part, look_up, make_parts
from paceline.config.gguf.projector import OF_TOWER, Tower, comes_with_tower, find_tower, read_tower
from paceline.config.vision import PLACEHOLDER

Mmproj = Path | Literal["none"] | None  # None is the one inside the model or beside it
HEAD = "mtp."  # begins the names of an MTP head inside a model

_INERT = re.compile(
    r"^(vision|audio|mm)\.|_token_(id|index)$|^(vocab|spatial_merge)_size$|^rope\.scaling\.(finetuned|original_context)"
)
_SETTINGS = re.compile(r"rope_(freqs|factors_long|factors_short)\.weight|d2t")
# Copies of the model's own ends, and what only quantised activations need.
_SPARE = re.compile(r"\.(embed_tokens|shared_head[._]head)\.weight$|\.input_scale$")
_OLLAMA_MTP = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
    "shared_head.norm": "shared_head_norm",
}


@dataclass(frozen=True, eq=False)
class GgufModel:
    header: Header
    config: Json
    parts: tuple[Part, ...]  # of the model that answers, or of the drafter
    head: tuple[Part, ...]  # of an MTP head inside the model, without `HEAD`
    dtype: Dtype  # of activations, scales and what is not quantised
    tower: Tower | None = None
    warnings: tuple[str, ...] = ()
    no_images: str = ""  # why a tower that was found cannot be used

    @property
    def tower_dtype(self) -> Dtype:
        return "float32" if self.dtype == "float32" else "bfloat16"

    @property
    def quantised(self) -> bool:
        return any(form_of(part, False) is not PLAIN for part in self.parts)

    def held_bytes(self, kernels: bool, drafts: bool) -> dict[str, int]:
        """In memory, by each tensor's name in the checkpoint."""
        sizes = {
            part.name: held_bytes(part, self.dtype, kernels, in_blocks=not drafts) for part in self.parts
        }
        sizes |= {
            HEAD + part.name: held_bytes(part, self.dtype, kernels, in_blocks=False) for part in self.head
        }
        seeing = self.tower.parts if self.tower else ()
        return sizes | {part.name: held_bytes(part, self.tower_dtype, kernels) for part in seeing}


def _architecture(header: Header) -> Architecture:
    name, path = header.architecture, header.path
    if name == "clip":
        raise CheckpointError(
            f"{path} is a vision tower, not a model: serve its model, with this as the --mmproj"
        )
    if (kind := header.metadata.get("general.type", "model")) != "model":
        raise CheckpointError(f"{path} is not a model: its general.type is {kind!r:.40}")
    if name not in ARCHITECTURES:
        known = listed(sorted(ARCHITECTURES.keys() - {"gptoss"}), "and")
        raise CheckpointError(f"{path} has the GGUF architecture {name!r:.40}; Paceline reads {known}")
    if folded := next((key for key in header.metadata if ".hadamard." in key), None):
        raise CheckpointError(f"{path} has {folded!r:.60}: weights that are stored rotated are not supported")
    return ARCHITECTURES[name]


def _check_task(keys: Keys) -> None:
    if keys.get("pooling_type") not in (None, 0, -1) or keys.get("attention.causal") is False:
        raise keys.error("is an embedding model or a reranker, and those are served from safetensors only")


def _dtype(parts: list[Part], overflows: bool) -> Dtype:
    """GGML's scales are float16, and MLX multiplies in one type with its scales."""
    values = Counter[str]()
    for part in parts:
        values[part.type] += part.values
    if values.keys() == {"F32"}:
        return "float32"
    del values["F32"]
    return "bfloat16" if overflows or values.most_common(1)[0][0] == "BF16" else "float16"


def _ollama_head(keys: Keys, found: dict[str, TensorInfo]) -> Iterator[Part]:
    """Ollama's earlier files keep the Hub's `mtp.*`, with each expert apart and norms that lack their 1."""
    experts = defaultdict[tuple[str, str], dict[int, TensorInfo]](dict)
    for name, info in found.items():
        if expert := re.fullmatch(r"mtp\.(layers\.\d+\.)mlp\.experts\.(\d{1,5})\.(\w+)_proj\.weight", name):
            experts[expert[1], f"ffn_{expert[3]}_exps.weight"][int(expert[2])] = info
            continue
        if inside := re.fullmatch(r"mtp\.(layers\.\d+\.)(.+)", name):
            prefix, rules = inside[1], look_up(tables.QWEN35, inside[2])
        else:
            own = _OLLAMA_MTP.get(name.removeprefix("mtp.").removesuffix(".weight"))
            prefix, rules = "", look_up(tables.MTP, f"nextn.{own}.weight")
        if not rules:
            raise _unused(keys, name)
        rules = [
            rule._replace(change=lambda values: values + 1) if "norm" in rule.to else rule for rule in rules
        ]
        yield from make_parts(keys, prefix, rules, [info])
    for (prefix, name), each in experts.items():
        sources = [each[number] for number in sorted(each)]
        yield from make_parts(keys, prefix, look_up(tables.QWEN35, name), sources, stack=True)


def _unused(keys: Keys, name: str) -> CheckpointError:
    family = keys.header.architecture
    hint = FIRST_GPT_OSS if ARCHITECTURES[family].layer is tables.GPT_OSS and "gate_up_exps" in name else ""
    return keys.error(f"has the tensor {name!r:.80}, which the {family} architecture has no use for{hint}")


def _parts(keys: Keys, row: Architecture, layers: int) -> tuple[list[Part], list[Part]]:
    """Of the model, and of its MTP head: the blocks after its own."""
    tensors = keys.header.tensors
    left = {n: info for n, info in tensors.items() if not (OF_TOWER.match(n) or _SETTINGS.fullmatch(n))}
    left = {name: info for name, info in left.items() if not _SPARE.search(name)}
    own, outer = list[Part](), "language_model." if row.tower else ""
    has_head = row.layer is tables.QWEN35
    head = list(_ollama_head(keys, {n: left.pop(n) for n in list(left) if has_head and n.startswith("mtp.")}))
    for name, info in left.items():
        into, prefix, table, short = own, outer, row.ends, name
        if inside := re.fullmatch(r"blk\.(\d{1,4})\.(.+)", name):
            index, table, short = int(inside[1]), row.layer, inside[2]
            prefix = f"{outer}{row.layers}.{index}."
            if index >= layers and not (has_head and index < keys.layers()):
                raise keys.error(f"has the tensor {name!r:.80}, though it says that it has {layers} layers")
            if index >= layers:
                into, prefix = head, f"layers.{index - layers}."
                table, prefix = (tables.MTP, "") if short.startswith("nextn.") else (table, prefix)
        if not (rules := look_up(table, short)):
            weight = tensors.get(name.removesuffix(".scale") + ".weight")
            if weight and weight.type.name == "NVFP4":
                continue
            raise _unused(keys, name)
        factor = tensors.get(name.removesuffix(".weight") + ".scale") if info.type.name == "NVFP4" else None
        if factor and look_up(table, short.removesuffix(".weight") + ".scale"):  # a parameter of its own
            factor = None
        if factor and factor.shape not in ((1,), info.shape[:-2]):
            raise keys.error(
                f"has {factor.name} in the shape {factor.shape}, which does not fit {info.shape}"
            )
        into += (replace(part, factor=factor) for part in make_parts(keys, prefix, rules, [info]))
    return own, head


def _check(keys: Keys, parts: list[Part] | tuple[Part, ...]) -> None:
    for name, count in Counter(part.name for part in parts).items():
        if count > 1:
            raise keys.error(f"has {count} tensors that are each the model's {name}")
    for info in (source for part in parts for source in part.sources):
        if info.type.name not in READABLE:
            raise CheckpointError(
                f"{info.file} stores {info.name} as {info.type.name}, which is not supported"
            )


def read_model(path: Path, mmproj: Mmproj = "none") -> GgufModel:
    """Reads headers, and a few tensors that are really settings. Raises CheckpointError."""
    row = _architecture(header := read_header(path))
    keys = Keys(header, header.architecture)
    if not header.tensors:
        raise keys.error("has no tensors")
    if header.architecture not in ("dflash", "eagle3", "gemma4-assistant"):
        _check_task(keys)
    config = text = row.config(keys)
    own, head = _parts(keys, row, text["num_hidden_layers"])
    present = {found[1] for part in own if (found := re.search(r"layers\.(\d+)\.", part.name))}
    if head and not present:  # a drafter, whose embedding and head are the target's
        config, own, head = {"model_type": "qwen3_5_mtp", "text_config": text}, head, []
    elif len(present) < text["num_hidden_layers"]:
        raise keys.error(f"has tensors for {len(present)} of its {text['num_hidden_layers']} layers")
    elif row.tower:
        shared = {key: text[key] for key in ("vocab_size", "tie_word_embeddings")}
        config = shared | {"model_type": text["model_type"].removesuffix("_text"), "text_config": text}
    _check(keys, own)
    _check(keys, head)
    unread = [f"{key} = {value!r:.40}" for key, value in list(keys.unread(_INERT).items())[:20]]
    warnings = [f"the GGUF file's {', '.join(unread)} is not applied, so its answers may be wrong"] * bool(
        unread
    )
    model = GgufModel(
        header, config, tuple(own), tuple(head), _dtype(own, row.overflows), None, tuple(warnings)
    )
    return model if mmproj == "none" else _with_tower(model, row, mmproj)


def _with_tower(model: GgufModel, row: Architecture, named: Path | None) -> GgufModel:
    """One that was named must fit. One that was found and does not is left out, aloud."""
    header, config = model.header, model.config
    try:
        if not row.tower or config["model_type"] == "qwen3_5_mtp":
            why = f"no vision tower is read from GGUF for {header.architecture}"
            return replace(model, no_images=why) if named or comes_with_tower(header) else model
        hidden = config["text_config"]["hidden_size"]
        if not (path := named or find_tower(header, row.tower, hidden)):
            return model
        tower = read_tower(path, row.tower, header, hidden, config["vocab_size"])
        _check(Keys(read_header(path), ""), tower.parts)
    except CheckpointError as error:
        if named:
            raise CheckpointError(f"mmproj: {error}") from None
        return replace(model, no_images=str(error))
    config = config | tower.settings.config | {PLACEHOLDER: tower.settings.placeholder}
    config["vision_config"] = {"model_type": config["model_type"]} | config["vision_config"]
    return replace(model, config=config, tower=tower)
