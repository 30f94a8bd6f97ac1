"""What a checkpoint is, from its config.json and tensor headers. No weights are read."""

import json
import math
import re
import struct
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from paceline.config.drafters import DRAFT_MODEL, KINDS, DrafterKind, kind_of
from paceline.config.errors import CheckpointError as CheckpointError
from paceline.config.files import is_text, visible
from paceline.config.gguf.file_names import holds_weights, is_drafter
from paceline.config.gguf.header import is_gguf
from paceline.config.gguf.templates import templates
from paceline.config.reranker import Reranker, read_reranker

if TYPE_CHECKING:
    from paceline.config.gguf.model import GgufModel, Mmproj

Task = Literal["chat", "embedding", "reranker"]

_MAX_HEADER_BYTES = 100 * 2**20  # the safetensors format's own limit
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_sequence_length", "max_seq_len", "seq_length")
_NESTED = ("text_config", "llm_config", "language_config", "transformer_layer_config")
_UNSTATED_CONTEXT = 8192
_ENCODERS = ("bert", "xlm-roberta", "modernbert", "mpnet")
_AFTER_PADDING = ("xlm-roberta", "mpnet")  # their first position is the one after the padding token's id
_EMBEDDING_CONTEXT = 8192  # an encoder's masks grow with the square of the length
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")
_THINKING = re.compile(rb"enable_thinking|add_generation_prompt.{0,120}<think>", re.DOTALL)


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
    drafter: DrafterKind | None  # None for a model that answers or embeds
    config: dict[str, Any]
    tensors: tuple[Tensor, ...]
    thinks: bool  # its chat template has a switch for thinking, or opens the answer with it
    created: int
    embeds: int = 0  # for an embedding model or a cross-encoder, the most tokens of an input; else 0
    reranker: Reranker | None = None
    gguf: "GgufModel | None" = None  # `tensors` then have their unquantised shapes, and the file's sizes

    @property
    def task(self) -> Task:
        """What it is for. A chat model may also have a `reranker`."""
        if self.reranker and not self.reranker.chats:
            return "reranker"
        return "embedding" if self.embeds else "chat"

    @property
    def may_think(self) -> bool:
        """Its template has a word for it, so that working its format out may be worth the time."""
        return any(
            re.search(rb"(?i)think|reasoning|thought", one) for one in _templates(self.path, self.gguf)
        )

    @property
    def mmproj(self) -> Path | None:
        """The file with a GGUF model's vision tower."""
        return self.gguf.tower.path if self.gguf and self.gguf.tower else None

    @property
    def kind(self) -> str:
        return self.drafter.name if self.drafter else "model"

    @property
    def as_drafter(self) -> DrafterKind | None:
        """What it is when named as a `draft_model`."""
        return self.drafter or (DRAFT_MODEL if self.task == "chat" else None)

    @property
    def text_config(self) -> dict[str, Any]:
        nested = (self.config.get(key) for key in _NESTED)
        return self.config | next((part for part in nested if isinstance(part, dict)), {})

    def number(self, *keys: str) -> int:
        """The first of these keys of the language model's config that holds a count, or 0."""
        values = map(self.text_config.get, keys)
        return next((value for value in values if isinstance(value, int) and value > 0), 0)

    @property
    def hidden_size(self) -> int:
        return self.number("hidden_size", "n_embd", "d_model", "model_dim")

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
        """Of a weight on disk."""
        if self.gguf:  # of the type that most weights have
            kinds = Counter[int]()
            for tensor in self.tensors:
                kinds[8 * tensor.size // tensor.values] += tensor.values
            return kinds.most_common(1)[0][0]
        largest = max(self.tensors, key=lambda tensor: tensor.size, default=None)
        stored = 8 * largest.size // largest.values if largest and largest.shape and largest.values else None
        return self.quantized_bits or stored

    @property
    def size(self) -> int:
        return sum(tensor.size for tensor in self.tensors)

    @property
    def drafters_inside(self) -> list[DrafterKind]:
        names = [tensor.name for tensor in self.tensors]
        return [one for one in KINDS if not self.drafter and one.inside and one.inside(self.config, names)]


def check_name(path: Path) -> None:
    """MLX and the tokenizer take a path as text."""
    if not is_text(path):
        raise CheckpointError(f"the name of {path} is not UTF-8: rename it")


def read_checkpoint(path: Path, mmproj: "Mmproj" = None) -> Checkpoint:
    check_name(path)
    try:
        if gguf := gguf_file(path):
            return _read_gguf(gguf, mmproj)
        if isinstance(mmproj, Path):
            raise CheckpointError(f"mmproj goes with a GGUF model, and {path} is not one")
        if not (path / "config.json").is_file():
            raise CheckpointError(f"{path} is not a model's folder: it has no config.json")
        config = read_object(path / "config.json")
        if "model_file" in config:
            raise CheckpointError(
                f"{path} needs Python code of its own (model_file), and Paceline never runs any"
            )
        tensors = tuple(tensor for file in weight_files(path) for tensor in read_tensors(file))
        kind = kind_of(config, [tensor.name for tensor in tensors])
        thinks = any(map(_THINKING.search, _templates(path, None)))
        created, reranker = int((path / "config.json").stat().st_mtime), _reranker(path, config)
        embeds = _encoder_context(path, config, reranker)
        if embeds and reranker and reranker.chats:  # an embedding model, whatever its name
            reranker = None
        chats = reranker.chats if reranker else not embeds
        return Checkpoint(path, kind, config, tensors, thinks and chats, created, embeds, reranker)
    except OSError as error:
        raise CheckpointError(f"{error.filename or path}: {error.strerror}") from None


def _templates(path: Path, gguf: "GgufModel | None") -> list[bytes]:
    if gguf is None:
        return [file.read_bytes() for name in _TEMPLATE_FILES if (file := path / name).is_file()]
    return [source.encode(errors="replace") for source in templates(gguf.header).sources.values()]


def _read_gguf(file: Path, mmproj: "Mmproj") -> Checkpoint:
    from paceline.config.gguf.model import HEAD, read_model  # with NumPy, which is slow to import

    model = read_model(file, mmproj)
    groups = (("", model.parts), (HEAD, model.head), ("", model.tower.parts if model.tower else ()))
    tensors = tuple(
        Tensor(start + one.name, one.shape, one.stored_bytes) for start, parts in groups for one in parts
    )
    kind, path = kind_of(model.config, [tensor.name for tensor in tensors]), model.header.path
    thinks = not kind and any(map(_THINKING.search, _templates(path, model)))
    return Checkpoint(path, kind, model.config, tensors, thinks, int(path.stat().st_mtime), gguf=model)


def gguf_file(path: Path) -> Path | None:
    """A folder that is no safetensors checkpoint stands for the one GGUF model in it."""
    if path.is_file():
        return path if is_gguf(path) else None
    whole = (path / "config.json").exists() and visible(path, "*.safetensors")
    files = [] if whole else list(filter(holds_weights, visible(path)))
    files = [file for file in files if not is_drafter(file.name)] or files
    if len(files) > 1:
        names = ", ".join(file.name for file in files)
        raise CheckpointError(f"{path} holds several GGUF files; name one of {names}")
    return files[0] if files else None


def _read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{file} is not valid JSON: {error}") from None


def read_object(file: Path) -> dict[str, Any]:
    if not isinstance(value := _read_json(file), dict):
        raise CheckpointError(f"{file} does not hold a JSON object")
    return value


def _reranker(path: Path, config: dict[str, Any]) -> Reranker | None:
    try:
        return read_reranker(path, config, lambda file: _read_json(file) if file.is_file() else None)
    except ValueError as error:
        raise CheckpointError(f"{path} cannot be used as a reranker: {error}") from None


def _encoder_context(path: Path, config: dict[str, Any], reranker: Reranker | None) -> int:
    """sentence-transformers' files mark an embedding model, and may allow less than its positions do."""
    family, positions = config.get("model_type"), config.get("max_position_embeddings")
    encodes = (path / "modules.json").is_file() or (path / "1_Pooling").is_dir() or family in _ENCODERS
    if reranker and not reranker.chats:
        encodes = not reranker.causal
    if not encodes:
        return 0
    if family in _AFTER_PADDING and isinstance(positions, int):
        positions -= 1 + (pad if isinstance(pad := config.get("pad_token_id"), int) else 1)
    limits = [positions, _EMBEDDING_CONTEXT]
    for name, key in (("sentence_bert", "max_seq_length"), ("tokenizer", "model_max_length")):
        if (file := path / f"{name}_config.json").is_file() and (stated := read_object(file).get(key)):
            limits.append(stated)
            break
    return min(limit for limit in limits if isinstance(limit, int) and limit > 0)


def weight_files(path: Path) -> list[Path]:
    files = [file for file in visible(path, "*.safetensors") if not file.name.startswith("consolidated")]
    if not files:
        raise CheckpointError(f"{path} has no .safetensors weights")
    # The index is no guide: conversions often keep the original's, with other file names.
    for file in files:
        check_name(file)
        stem, of, total = file.stem.rpartition("-of-")
        if of and total.isdecimal():
            family = stem.rpartition("-")[0]
            present = sum(f.name.startswith(family) and f.stem.endswith(of + total) for f in files)
            if present < int(total):
                raise CheckpointError(f"{path} is incomplete: it has {present} of {int(total)} weight files")
    return files


def read_tensors(file: Path) -> list[Tensor]:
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
            raise CheckpointError(f"{file} cannot be read: it is not a safetensors file") from None
    expected, size = 8 + length + max((end for _, end in spans.values()), default=0), file.stat().st_size
    if size < expected:
        raise CheckpointError(f"{file} is cut short: it has {size} of {expected} bytes")
    return tensors
