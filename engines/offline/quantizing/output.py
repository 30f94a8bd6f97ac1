"""The output folder: what is done so far while the run lasts, and then the checkpoint."""

import fcntl
import json
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mlx.core as mx
import msgspec

from paceline.config.drafters import MTP_PREFIXES
from paceline.config.files import visible
from paceline.engines.backends.protocol import Module
from paceline.engines.models.base import tensors
from paceline.engines.models.readers import Tensors
from paceline.engines.models.settings import read_config, text_of
from paceline.engines.models.source import Source, open_vision_model
from paceline.engines.models.tensors import Stored
from paceline.engines.offline.quantizing.job import Job, QuantizingError
from paceline.engines.offline.quantizing.walk import give_back

_VERSION = 1
_SHARD_BYTES, _LEAST_SHARDS = 2**31, 4  # one is in memory at a time
_WEIGHTS = re.compile(r"\.(safetensors|bin|pt|pth|gguf|onnx|h5|msgpack|npz)(\.index\.json)?$")
_HEAD_FILE = "mtp.safetensors"  # mlx-lm reads only model*, and some classes refuse a head's tensors
_LAYER = re.compile(r"^(?!.*(?:vis|audio))(?:.*\.)?layers\.(\d+)\.")  # a tower may have more of them
PARTS = ("weight", "scales", "biases")


def _towers(source: Source) -> Tensors:
    """Under mlx-vlm's names."""
    if source.whole is None and not source.config.get("vision_config"):
        return {}
    whole = open_vision_model(source)
    inside = next(path for path, module in whole.named_modules() if module is whole.language_model)
    return {name: x for name, x in tensors(whole.parameters()).items() if not name.startswith(f"{inside}.")}


def _mtp_head(source: Source) -> Tensors:
    """Under its own names. fp8 takes MLX's form, since the config will no longer describe another."""
    text, head = text_of(source.config), Tensors()
    depth = text.get("num_hidden_layers") if text.get("num_nextn_predict_layers") else None
    stored, _ = next(Stored(source.path, source.config).layouts(source.config))
    for name, array in stored.items():
        layer = _LAYER.search(name)
        beyond = layer and depth and int(layer[1]) >= depth
        if beyond or name.startswith((*MTP_PREFIXES, "model.mtp")):
            head[name] = array
    start = prefix(source)
    own = {start + name for name in tensors(source.language.parameters())}
    return {name: x for name, x in head.items() if name not in own}


def beside_the_model(source: Source) -> Tensors:
    """What is kept as it is."""
    return _towers(source) | _mtp_head(source)


def _other_files(model: Path, sidecar: object) -> Iterator[Path]:
    """All but the config and the weights. An MTP head's own file may lie in a folder."""
    for file in visible(model):
        if file.is_file() and file.name != "config.json" and not _WEIGHTS.search(file.name):
            yield Path(file.name)
    yield from (file.relative_to(model) for file in visible(model, "additional_chat_templates/*.jinja"))
    inside = isinstance(sidecar, str) and not (Path(sidecar).is_absolute() or ".." in Path(sidecar).parts)
    if inside and (model / str(sidecar)).is_file():
        yield Path(str(sidecar))


def prefix(source: Source) -> str:
    """Of the language model's tensors in the checkpoint."""
    modules = source.whole.named_modules() if source.whole else ()
    return next((f"{path}." for path, module in modules if module is source.language), "")


def _form(layer: Module) -> dict[str, Any]:
    return {"group_size": layer.group_size, "bits": layer.bits, "mode": layer.mode}


class Output:
    def __init__(self, job: Job) -> None:
        """Raises unless the folder is new, empty, or holds an unfinished run."""
        self.folder, self.work = job.output, job.output / "unfinished"
        if job.output.resolve().is_relative_to(job.model.resolve()):
            raise QuantizingError(f"--output {job.output} would write into the model; name a new folder")
        if job.output.is_file() or (any(job.output.glob("[!.]*")) and not (self.work / "lock").is_file()):
            raise QuantizingError(f"{job.output} exists and is no unfinished run. Name a new folder")

    @contextmanager
    def resumed(self, settings: dict[str, str]) -> Iterator[None]:
        self.work.mkdir(parents=True, exist_ok=True)
        with (self.work / "lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise QuantizingError(f"another run is writing to {self.folder}") from None
            settings = settings | {"the release": str(_VERSION)}
            saved = self.load("settings", dict[str, str])
            if saved is None:
                self.save("settings", settings)
            elif changed := [name for name, value in settings.items() if saved[0].get(name) != value]:
                raise QuantizingError(
                    f"{self.folder} holds an unfinished run that differs in {', '.join(changed)}. "
                    f"Give the same to resume it, or remove {self.folder} to start afresh"
                )
            yield

    def save(self, name: str, facts: object, arrays: Tensors | None = None) -> None:
        newer = self.work / "next.safetensors"
        with newer.open("wb") as file:
            mx.save_safetensors(file, arrays or {}, {"facts": msgspec.json.encode(facts).decode()})
        newer.replace(self.work / f"{name}.safetensors")

    def load(self, name: str, kind: Any) -> tuple[Any, Tensors] | None:
        """None also for a file that a power cut has spoilt: that step is then done again."""
        try:
            arrays, metadata = mx.load(str(self.work / f"{name}.safetensors"), return_metadata=True)
            assert isinstance(arrays, dict) and isinstance(metadata, dict)
            return msgspec.json.decode(str(metadata["facts"]), type=kind), arrays
        except (RuntimeError, ValueError, KeyError, msgspec.DecodeError):
            return None

    def write(self, source: Source, made: Tensors, forms: Mapping[str, tuple[int, int]]) -> None:
        """`made` replaces the language model's tensors. `forms` are its matrices' bits and groups."""
        start = prefix(source)
        weights = {start + name: x for name, x in (tensors(source.language.parameters()) | made).items()}
        made.clear()
        layers = (source.whole or source.language).named_modules()
        entries = {
            path: _form(layer) for path, layer in layers if "scales" in layer and hasattr(layer, "mode")
        }
        head = _mtp_head(source)
        weights |= _towers(source)
        entries |= {
            start + path: {"group_size": g, "bits": b, "mode": "affine"} for path, (b, g) in forms.items()
        }
        usual = max(entries.values(), key=list(entries.values()).count)
        config = read_config(source.path)
        for section in (config, config.get("text_config") or {}):
            section.pop("quantization_config", None)
        for section, known in ((config, source.config), (text_of(config), text_of(source.config))):
            if "tie_word_embeddings" in known:  # as the tensors have settled it, which mlx-lm does not ask
                section["tie_word_embeddings"] = known["tie_word_embeddings"]
        config["quantization"] = config["quantization_config"] = usual | dict(sorted(entries.items()))
        source.language.clear()  # or it would keep each tensor once that has been read
        self._write_shards(weights, head)
        for file in _other_files(source.path, config.get("mtp_file")):
            (self.folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source.path / file, self.folder / file)
        # Last, since it marks a whole checkpoint.
        (self.folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")

    def _write_shards(self, weights: Tensors, head: Tensors) -> None:
        total = sum(x.nbytes for x in (*weights.values(), *head.values()))
        most, shards, size = min(_SHARD_BYTES, max(total // _LEAST_SHARDS, 2**28)), [list[str]()], 0
        for name in sorted(weights):
            if size and size + weights[name].nbytes > most:
                shards.append([])
                size = 0
            shards[-1].append(name)
            size += weights[name].nbytes
        places: dict[str, str] = {}
        for number, names in enumerate(shards, 1):
            file = (
                f"model-{number:05d}-of-{len(shards):05d}.safetensors" if shards[1:] else "model.safetensors"
            )
            mx.save_safetensors(
                str(self.folder / file), {name: weights.pop(name) for name in names}, {"format": "mlx"}
            )
            places |= dict.fromkeys(names, file)
            give_back()
        if head:
            mx.save_safetensors(str(self.folder / _HEAD_FILE), head, {"format": "mlx"})
            places |= dict.fromkeys(head, _HEAD_FILE)
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (self.folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")

    def finish(self) -> None:
        shutil.rmtree(self.work)
