"""What a checkpoint is, from its config.json and tensor headers. No weights are read."""

import json
import math
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from paceline.config.settings import ConfigError

Kind = Literal["model", "dflash", "mtp"]
_MAX_HEADER_BYTES = 100 * 2**20  # the safetensors format's own limit
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_sequence_length", "max_seq_len", "seq_length")
_UNSTATED_CONTEXT = 8192
_ENCODERS = ("bert", "xlm-roberta", "modernbert")
_EMBEDDING_CONTEXT = 8192  # an encoder's masks grow with the square of the length
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")
_THINKING = re.compile(rb"enable_thinking|add_generation_prompt.{0,120}<think>", re.DOTALL)


class CheckpointError(ConfigError):
    """The folder is not a whole checkpoint."""


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    size: int  # bytes

    @property
    def values(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    kind: Kind
    config: dict[str, Any]
    tensors: tuple[Tensor, ...]
    thinks: bool  # its chat template has a switch for thinking, or opens the answer with it
    created: int
    embeds: int = 0  # for an embedding model, the most tokens of an input; 0 for any other

    @property
    def text_config(self) -> dict[str, Any]:
        nested = (self.config.get(key) for key in ("text_config", "llm_config", "language_config"))
        return self.config | next((part for part in nested if isinstance(part, dict)), {})

    def number(self, *keys: str) -> int:
        """The first of these keys of the language model's config that holds a count, or 0."""
        values = map(self.text_config.get, keys)
        return next((value for value in values if isinstance(value, int) and value > 0), 0)

    @property
    def context(self) -> int:
        return self.embeds or self.number(*_CONTEXT_KEYS) or _UNSTATED_CONTEXT

    @property
    def quantized_bits(self) -> int | None:
        quantization = self.config.get("quantization")
        bits = quantization.get("bits") if isinstance(quantization, dict) else None
        return bits if isinstance(bits, int) and bits > 0 else None

    @property
    def bits(self) -> int | None:
        """Of a weight on disk. None for a GGUF file, whose tensors are not read."""
        largest = max(self.tensors, key=lambda tensor: tensor.size, default=None)
        stored = 8 * largest.size // largest.values if largest and largest.shape and largest.values else None
        return self.quantized_bits or stored

    @property
    def size(self) -> int:
        return sum(tensor.size for tensor in self.tensors)

    @property
    def has_mtp(self) -> bool:
        """From the tensors: `mtp_num_hidden_layers` survives in conversions that dropped the head."""
        return self.kind == "model" and any("mtp" in tensor.name.split(".") for tensor in self.tensors)


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        if path.suffix.lower() == ".gguf" and path.is_file():  # only drafters are read from GGUF
            stat = path.stat()
            # Unpacked to 16 bits at load: at worst four times the size of a 4-bit file.
            packed = 1 if "f16" in path.name.lower() else 2 if "q8" in path.name.lower() else 4
            whole = Tensor("gguf", (), stat.st_size * packed)
            return Checkpoint(path, "dflash", {}, (whole,), False, int(stat.st_mtime))
        if not (path / "config.json").is_file():
            raise CheckpointError(f"{path} is not a model's folder: it has no config.json")
        config = _read_object(path / "config.json")
        if "model_file" in config:
            raise CheckpointError(f"{path} needs its own code (model_file), and Paceline never runs any")
        tensors = tuple(tensor for file in _weight_files(path) for tensor in _read_header(file))
        kind = _kind(config, tensors)
        templates = (path / name for name in _TEMPLATE_FILES)
        thinks = any(file.is_file() and _THINKING.search(file.read_bytes()) for file in templates)
        created, embeds = int((path / "config.json").stat().st_mtime), _embedding_context(path, config)
        return Checkpoint(path, kind, config, tensors, thinks and not embeds, created, embeds)
    except OSError as error:
        raise CheckpointError(f"{error.filename or path}: {error.strerror}") from None


def _read_object(file: Path) -> dict[str, Any]:
    try:
        value = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{file} does not hold a JSON object")
    return value


def _embedding_context(path: Path, config: dict[str, Any]) -> int:
    """sentence-transformers' files mark an embedding model, and may allow less than its positions do."""
    marked = (path / "modules.json").is_file() or (path / "1_Pooling").is_dir()
    if not marked and config.get("model_type") not in _ENCODERS:
        return 0
    limits = [config.get("max_position_embeddings"), _EMBEDDING_CONTEXT]
    for name, key in (("sentence_bert", "max_seq_length"), ("tokenizer", "model_max_length")):
        if (file := path / f"{name}_config.json").is_file() and (stated := _read_object(file).get(key)):
            limits.append(stated)
            break
    return min(limit for limit in limits if isinstance(limit, int) and limit > 0)


def _kind(config: dict[str, Any], tensors: tuple[Tensor, ...]) -> Kind:
    names = {tensor.name.removeprefix("mtp.") for tensor in tensors}
    described = f"{config.get('architectures')} {config.get('speculators_model_type')}".lower()
    if "dflash_config" in config or "dflash" in described or {"fc.weight", "hidden_norm.weight"} <= names:
        return "dflash"
    headless = "pre_fc_norm_hidden.weight" in names and not any("embed_tokens" in name for name in names)
    return "mtp" if headless or str(config.get("model_type")).endswith("_mtp") else "model"


def _weight_files(path: Path) -> list[Path]:
    # "._" files are the resource forks that macOS leaves on other file systems.
    files = [f for f in sorted(path.glob("*.safetensors")) if not f.name.startswith(("._", "consolidated"))]
    if not files:
        raise CheckpointError(f"{path} has no .safetensors weights")
    # The index is no guide: conversions often keep the original's, with other file names.
    for file in files:
        stem, of, total = file.stem.rpartition("-of-")
        if of and total.isdecimal():
            family = stem.rpartition("-")[0]
            present = sum(f.name.startswith(family) and f.stem.endswith(of + total) for f in files)
            if present < int(total):
                raise CheckpointError(f"{path} is incomplete: it has {present} of {int(total)} weight files")
    return files


def _read_header(file: Path) -> list[Tensor]:
    with file.open("rb") as stream:
        start = stream.read(8)
        if start == b"version ":
            raise CheckpointError(f"{file} is a Git LFS pointer, not the weights: run `git lfs pull`")
        try:
            (length,) = struct.unpack("<Q", start)
            header = json.loads(stream.read(length) if length <= _MAX_HEADER_BYTES else b"")
            header.pop("__metadata__", None)
            spans = {name: [int(at) for at in entry["data_offsets"]] for name, entry in header.items()}
            tensors = [Tensor(n, tuple(map(int, header[n]["shape"])), b - a) for n, (a, b) in spans.items()]
        except (struct.error, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise CheckpointError(f"{file} is not a safetensors file") from None
    expected, size = 8 + length + max((end for _, end in spans.values()), default=0), file.stat().st_size
    if size < expected:
        raise CheckpointError(f"{file} is cut short: it has {size} of {expected} bytes")
    return tensors
