"""Whether a drafter goes with a model, as far as names and headers tell."""

import re
import tomllib
from collections.abc import Iterable
from pathlib import Path

from paceline.config.checkpoint import Checkpoint

TABLE = Path(__file__).with_name("pairs.toml")
_EXPERTS = re.compile(r"\.experts\.|switch_mlp")
# Words of a name that say how the weights are stored, or that they are a drafter's.
_FORM = re.compile(
    r"mlx|gguf|hf|ud|awq|gptq|qat|\d+bit|i?q\d\w*|b?f(p)?\d+|[mn][xv]fp\d|[kmsl]|x[sl]|\d|latest"
    r"|mtp|dflash\d?|dspark|eagle3?|speculator|assistant|draft(er)?"
)


def _words(name: str) -> list[str]:
    """The point of 3.5 is inside a word."""
    return re.findall(r"(?:[a-z0-9]|(?<=\d)\.(?=\d))+", name.lower())


def _has(name: str, words: list[str]) -> bool:
    return bool(words) and f" {' '.join(words)} " in f" {' '.join(_words(name))} "


def names_of(model: Checkpoint, name: str) -> list[str]:
    """`name` is the one that it is served under, which the user may have chosen."""
    cached = (part.rpartition("--")[2] for part in model.path.parts if part.startswith("models--"))
    stated = (
        model.gguf.header.metadata.get("general.name") if model.gguf else model.config.get("_name_or_path")
    )
    known = (name, *cached, model.path.name, stated)
    return [one.rstrip("/").rpartition("/")[2] for one in known if isinstance(one, str)]


def published(names: Iterable[str]) -> str | None:
    """The Hub id of the drafter for a model with these names."""
    table: dict[str, str] = tomllib.loads(TABLE.read_text())
    keys = [key for name in names for key in table if _has(name, _words(key))]
    return table[max(keys, key=len)] if keys else None


def is_named_for(drafter: str, names: Iterable[str]) -> bool:
    """As `Qwen3-8B-DFlash` is for `Qwen3-8B-4bit`."""

    def base(name: str) -> list[str]:
        words = _words(name.rpartition("/")[2])
        return [
            word for at, word in enumerate(words) if not _FORM.fullmatch(word) or (at == 1 and word.isdigit())
        ]

    return any(_has(" ".join(base(name)), base(drafter)) or _has(drafter, base(name)) for name in names)


def has_shape_for(drafter: Checkpoint, model: Checkpoint) -> bool:
    """Of a drafter that reads the model's hidden states."""
    sizes = (
        (drafter.number("backbone_hidden_size", "target_hidden_size", "hidden_size"), model.hidden_size),
        (drafter.number("vocab_size"), model.number("vocab_size")),
        (drafter.number("num_target_layers"), model.number("num_hidden_layers")),
    )
    return all(own in (0, wanted) for own, wanted in sizes)


def weights_read(model: Checkpoint) -> float:
    """For each token: of its experts, only those that run."""
    used = model.number("num_experts_per_tok", "top_k_experts")
    share = (
        used / (model.number("num_experts", "num_local_experts", "n_routed_experts") or used) if used else 1
    )
    size = sum(one.size * (share if _EXPERTS.search(one.name) else 1) for one in model.tensors)
    return 8 * size / (model.bits or 16)
