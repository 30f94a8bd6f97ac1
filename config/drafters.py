"""The kinds of drafter with weights. A new one is an entry in `KINDS` and the module that the entry names.

Settings, help, the catalog, the memory plan and the loader all read this table. It imports no MLX, and
nothing slow: `--help` needs it.
"""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

Recognises = Callable[[dict[str, Any], Collection[str]], bool]  # given a config and its tensors' names
MTP_PREFIXES = ("mtp.", "language_model.mtp.")  # of a head inside a model: the Hub's, and MLX's
NEXTN_LAYER = re.compile(r"(.*layers\.(\d+)\.)eh_proj\.weight")  # of a head that is stored as one more layer
ASSISTANTS = ("gemma4_assistant", "gemma4_unified_assistant")


class Widths(NamedTuple):
    """Each is 0 where a checkpoint's headers do not tell."""

    hidden: int
    layers: int
    key_values: int  # for one token, in the widest attention layer


class Training(NamedTuple):
    module: str  # has `new_student`, as `engines.offline.training.student.Recipe` describes
    block_size: int  # by default
    layers: int | None = None  # of a new one by default; None if `--layers` cannot choose


@dataclass(frozen=True, kw_only=True)
class DrafterKind:
    name: str  # in settings, flags, reports and metrics
    title: str  # in sentences: "MTP", as in "an MTP head"
    noun: str
    article: str = "a"
    recognises: Recognises
    token_values: Callable[[Widths, Widths], int]  # kept for each token, given its widths and the target's
    module: str  # builds it, as `engines.drafters.loading.Builder` describes
    inside: Recognises | None = None  # whether a target holds one; its module then has `open_inside`
    settings: tuple[str, ...] = ()  # of `EngineSpec`, that not every kind obeys
    training: Training | None = None
    spec_type: str | None = None  # llama.cpp's name for it, if that is not "draft-" and ours

    @property
    def words(self) -> str:
        return f"{self.title} {self.noun}"

    @property
    def one(self) -> str:
        return f"{self.article} {self.words}"


def _cached(widths: Widths) -> int:
    return widths.layers * widths.key_values


def _block_values(own: Widths, target: Widths) -> int:
    return (_cached(own) or _cached(target)) + target.hidden


def described_as(config: dict[str, Any]) -> str:
    return f"{config.get('architectures')} {config.get('speculators_model_type')}".lower()


def _is_eagle3(config: dict[str, Any], names: Collection[str]) -> bool:
    shaped = any(
        name.endswith(("midlayer.hidden_norm.weight", "layers.0.hidden_norm.weight")) for name in names
    )
    return "eagle3" in described_as(config) or (shaped and "fc.weight" in names)


def _is_dspark(config: dict[str, Any], names: Collection[str]) -> bool:
    return "dspark" in described_as(config) or {"fc.weight", "markov_head.markov_w1.weight"} <= {*names}


def _is_dflash(config: dict[str, Any], names: Collection[str]) -> bool:
    shaped = "fc.weight" in names and "hidden_norm.weight" in names
    return ("dflash_config" in config or "dflash" in described_as(config) or shaped) and not _is_dspark(
        config, names
    )


def _is_mtp(config: dict[str, Any], names: Collection[str]) -> bool:
    head = any(name.removeprefix("mtp.") == "pre_fc_norm_hidden.weight" for name in names)
    alone = head and not any("embed_tokens" in name for name in names)
    family = str(config.get("model_type"))
    return alone or family.endswith("_mtp") or family in ASSISTANTS or "nextn" in described_as(config)


def _holds_mtp(config: dict[str, Any], names: Collection[str]) -> bool:
    """Not by `mtp_num_hidden_layers`, which survives in conversions that dropped the head."""
    held = any(name.startswith(MTP_PREFIXES) or NEXTN_LAYER.fullmatch(name) for name in names)
    return held or isinstance(config.get("mtp_file"), str)


# Any model can be one, so nothing in its checkpoint says so. It is loaded and planned as a target is.
DRAFT_MODEL = DrafterKind(
    name="draft-model",
    title="smaller",
    noun="model",
    recognises=lambda config, names: False,
    token_values=lambda own, target: 0,
    module="paceline.engines.drafters.draft_model",
    spec_type="draft-simple",
)
KINDS = [
    DRAFT_MODEL,
    DrafterKind(
        name="dflash",
        title="DFlash",
        noun="drafter",
        recognises=_is_dflash,
        token_values=_block_values,
        module="paceline.engines.drafters.dflash",
        settings=("draft_causal",),
        training=Training("paceline.engines.offline.training.dflash", block_size=8, layers=2),
    ),
    DrafterKind(
        name="mtp",
        title="MTP",
        noun="head",
        article="an",
        recognises=_is_mtp,
        token_values=lambda own, target: target.key_values + target.hidden,  # its config is the target's
        module="paceline.engines.drafters.mtp_forms",
        inside=_holds_mtp,
        training=Training("paceline.engines.offline.training.mtp", block_size=4),
    ),
    DrafterKind(
        name="eagle3",
        title="EAGLE-3",
        noun="head",
        article="an",
        recognises=_is_eagle3,
        token_values=lambda own, target: (_cached(own) or target.key_values) + (own.hidden or target.hidden),
        module="paceline.engines.drafters.eagle3",
        training=Training("paceline.engines.offline.training.eagle3", block_size=4),
    ),
    DrafterKind(
        name="dspark",
        title="DSpark",
        noun="drafter",
        recognises=_is_dspark,
        token_values=_block_values,
        module="paceline.engines.drafters.dspark",
        settings=("draft_causal",),
    ),
]


def kind_names() -> list[str]:
    return [kind.name for kind in KINDS]


def kind_named(name: str) -> DrafterKind:
    return {kind.name: kind for kind in KINDS}[name]


def kind_of(config: dict[str, Any], names: Collection[str]) -> DrafterKind | None:
    """None for what is no drafter, such as a model that can answer."""
    return next((kind for kind in KINDS if kind.recognises(config, names)), None)


def draft_model_bits(draft_quantize: int | None, quantize: int | None, stored: int | None) -> int | None:
    """Beside a target that is quantised at load it takes 8 bits: with 4 it is wrong more often."""
    return draft_quantize or (8 if quantize and (stored or 0) > 8 else None)


def settings_of(kinds: Collection[DrafterKind]) -> list[str]:
    """Those that have an effect only with one of these kinds."""
    shared = ["draft_quantize", "draft_min_probability"] if kinds else []
    return [*dict.fromkeys(shared + [setting for kind in kinds for setting in kind.settings])]


def listed(items: Iterable[str], conjunction: str) -> str:
    """As in "a, b or c"."""
    *others, last = items
    return f"{', '.join(others)} {conjunction} {last}" if others else last
