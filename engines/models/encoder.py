"""Models that read a whole input at once, on mlx-vlm's own forward: embedding models and cross-encoders."""

import importlib.util
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_vlm.embedding_loader import EMBEDDING_MODEL_REMAPPING, load_embedding_model
from mlx_vlm.models.pooling import pool_by_config
from mlx_vlm.reranker_loader import load_sequence_classification_model

from paceline.config.checkpoint import read_checkpoint
from paceline.config.reranker import stages_of
from paceline.engines.backends.protocol import Backend, Module
from paceline.engines.models.base import LoadError, Say, tensors
from paceline.engines.models.mpnet import load_mpnet
from paceline.engines.models.quantize import quantize
from paceline.engines.models.source import LIBRARY_ERRORS, unreadable

Rows = Sequence[list[int]]

_STAGES = ("Transformer", "Pooling", "Dense", "Normalize")


def _read(file: Path) -> Any:
    return json.loads(file.read_bytes()) if file.is_file() else None


def _package(family: str) -> str | None:
    name = f"mlx_vlm.models.{family.replace('-', '_')}"
    return name if family.replace("-", "_").isidentifier() and importlib.util.find_spec(name) else None


def supported_stages(path: Path) -> dict[str, str]:
    """Each stage's folder. Raises LoadError for an architecture or a stage that cannot run."""
    checkpoint, allowed = read_checkpoint(path), list(_STAGES)
    family = str(checkpoint.config.get("model_type"))
    if checkpoint.reranker:
        package, allowed = _package(family), ["Transformer"]
        if not package or not hasattr(importlib.import_module(package), "SequenceClassificationModel"):
            raise LoadError(
                f"mlx-vlm has no cross-encoder of the {family} architecture, "
                "so Paceline cannot run it. Choose another reranker"
            )
        if (labels := len(checkpoint.config.get("id2label") or ())) > 1:
            raise LoadError(
                f"it is a classifier with {labels} labels, and a reranker has one. Paceline does not serve "
                "classifiers"
            )
    elif family != "mpnet" and not _package(EMBEDDING_MODEL_REMAPPING.get(family, family)):
        raise LoadError(
            f"mlx-vlm has no embedding model of the {family} architecture, "
            "so Paceline cannot run it. Choose another embedding model"
        )
    stages = stages_of(_read(path / "modules.json"))
    if unknown := [stage for stage in stages if stage not in allowed]:
        raise LoadError(f"its modules.json has a {unknown[0]} stage, which is not supported")
    return stages


def _padded(rows: Rows, filler: int) -> mx.array:
    longest = max(map(len, rows))
    return mx.array([row + [filler] * (longest - len(row)) for row in rows])


class Encoder(ABC):
    name: str  # of the engine

    def __init__(self, path: Path, backend: Backend, bits: int | None, warn: Say) -> None:
        """Raises LoadError. It has run once when this returns."""
        try:
            self._config = config = _read(path / "config.json")
            self._model = model = self._load(path, supported_stages(path), warn)
            if bits is not None and not quantize(model, bits, backend):
                warn(f"quantize={bits} has no effect: the model is quantised, or its widths do not allow it")
            self.weight_bytes = sum(array.nbytes for array in tensors(model.parameters()).values())
            self.vocab_size: int = config.get("vocab_size") or 0
            self._adopted = backend.adopt(model)
            self.width: int = self([[0]]).shape[1]
        except LIBRARY_ERRORS as error:
            raise unreadable(error) from error

    def __call__(self, inputs: Rows, dimensions: int | None = None, types: Rows = ()) -> mx.array:
        """[inputs, dimensions] float32, evaluated."""
        tokens = _padded(inputs, self._config.get("pad_token_id") or 0)
        mask = _padded([[1] * len(row) for row in inputs], 0)
        # A tokenizer may give types to a model that has no embedding for the second.
        typed = types and getattr(self._model.config, "type_vocab_size", 0) > 1
        more = {"token_type_ids": _padded(types, 0)} if typed else {}
        with self._adopted():
            result = self._result(self._model(tokens, attention_mask=mask, **more), mask, dimensions)
            mx.eval(result)
        return result

    @abstractmethod
    def _load(self, path: Path, stages: dict[str, str], warn: Say) -> Module: ...

    @abstractmethod
    def _result(self, output: Any, mask: mx.array, dimensions: int | None) -> mx.array: ...


class EmbeddingModel(Encoder):
    """Pooled as its sentence-transformers files say."""

    name = "embedding"

    def _load(self, path: Path, stages: dict[str, str], warn: Say) -> Module:
        family = self._config.get("model_type")
        self._pooling = _read(path / stages.get("Pooling", "1_Pooling") / "config.json")
        if self._pooling is None:
            warn(f"it has no pooling config, so it is pooled as is usual for {family}, and normalised")
        if prompt := (_read(path / "config_sentence_transformers.json") or {}).get("default_prompt_name"):
            warn(f"its default prompt {prompt!r} is not added: put it before each input")
        if family == "mpnet" and "Dense" in stages:
            raise LoadError("its modules.json has a Dense stage, which is not supported after MPNet")
        # The library's result is always normalised, and has been through any dense layers.
        self._raw = bool(stages and self._pooling) and not {"Dense", "Normalize"} & set(stages)
        model = load_mpnet(path, self._config) if family == "mpnet" else load_embedding_model(path, lazy=True)
        model.pooling_config = self._pooling
        return model

    def _result(self, output: Any, mask: mx.array, dimensions: int | None) -> mx.array:
        pooled = getattr(output, "text_embeds", None)
        if pooled is None or pooled.ndim != 2:
            raise LoadError(
                "its architecture does not give one vector for each input, so it cannot serve as an "
                "embedding model"
            )
        if self._raw:
            pooled = pool_by_config(output.last_hidden_state, mask, self._pooling)
        vectors: mx.array = pooled.astype(mx.float32)[:, :dimensions]
        if dimensions is not None or not self._raw:  # again, since 16 bits leave the length a little off
            vectors /= mx.maximum(mx.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors


class CrossEncoder(Encoder):
    """An input is a query and a document, and its vector is one logit."""

    name = "reranker"

    def _load(self, path: Path, stages: dict[str, str], warn: Say) -> Module:
        return load_sequence_classification_model(path, lazy=True)

    def _result(self, output: Any, mask: mx.array, dimensions: int | None) -> mx.array:
        logits: mx.array = output.logits.astype(mx.float32)
        return logits


def load_encoder(path: Path, backend: Backend, bits: int | None, warn: Say) -> Encoder:
    kind = CrossEncoder if read_checkpoint(path).reranker else EmbeddingModel
    return kind(path, backend, bits, warn)
