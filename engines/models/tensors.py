"""A checkpoint's tensors by name, not yet read, and the layouts in which a class may want them."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import mlx.core as mx
from mlx_vlm.fp8 import transform_fp8_weights

from paceline.engines.models.base import LoadError
from paceline.engines.models.readers import HEAD, Tensors, read_file
from paceline.engines.models.settings import Json, text_of

SAMPLE = 1 << 16  # bytes
FUSED = (".experts.gate_up_proj", ".experts.down_proj")
OLDER_NAMES = (
    (r"^model\.language_model\.", "language_model.model."),
    (r"^lm_head\.", "language_model.lm_head."),
    (r"^model\.", ""),
    (r"^vision_tower\.(?=embeddings|encoder|head|p[a-z]+_laye?rnorm)", "vision_tower.vision_model."),
)
EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.gate_proj\.weight")


def weight_files(folder: Path, config: Json) -> list[Path]:
    """Those of the index. Without one, all but an MTP sidecar and Mistral's second copy."""
    try:
        index = json.loads((folder / "model.safetensors.index.json").read_bytes())
        names = sorted(set(index.get("weight_map", {}).values()))
    except (OSError, ValueError):
        names = []
    files = [folder / name for name in names if (folder / name).exists()] or [
        file
        for file in sorted(folder.glob("*.safetensors"))
        if not file.name.startswith(".") and not re.search(r"consolidated[-\dof]*\.", file.name)
        if file.name != config.get("mtp_file")
    ]
    if not files:
        raise LoadError(
            f"{folder} holds no weights as .safetensors files. "
            "Download the model again, or take a version that has them"
        )
    return files


class Stored:
    def __init__(self, folder: Path, config: Json) -> None:
        self.tensors: Tensors = {}
        self._files: dict[str, Path] = {}
        indexed = (folder / "model.safetensors.index.json").exists()
        for file in weight_files(folder, config):
            for name, tensor in read_file(file).items():
                if name in self._files and not indexed:
                    raise LoadError(
                        f"{name} is in both {self._files[name].name} and {file.name}, so its folder holds "
                        "two copies of the weights. Remove the one that is not the model's"
                    )
                self.tensors[name], self._files[name] = tensor, file

    def start(self, name: str) -> bytes:
        """The first bytes of a tensor: enough to tell a copy from another matrix."""
        with self._files[name].open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            begin, end = header[name]["data_offsets"]
            file.seek(begin, 1)
            return file.read(min(SAMPLE, end - begin))

    def layouts(self, config: Json) -> Iterator[tuple[Tensors, Json]]:
        """The tensors, each time with what that layout adds to the config, likeliest first."""
        plain = _plain(self.tensors)
        forms: list[tuple[Tensors, Json]] = [(plain, {})]
        method = config.get("quantization_config") or {}
        if method.get("quant_method") == "fp8" and "quantization" not in config:
            packed, quantization = transform_fp8_weights(dict(plain), config)
            if quantization:  # stays at 8 bits, where a class would widen it to 16
                forms.insert(0, (packed, {"quantization": quantization, "quantization_config": quantization}))
        strays = {name for name, file in self._files.items() if not file.name.startswith("model")}
        if 0 < len(strays) < len(self._files):  # such as an adapter's
            forms.append(({name: value for name, value in plain.items() if name not in strays}, {}))
        for form, added in forms:
            for named in filter(None, (form, _renamed(form), _unwrapped(form))):
                yield named, added
                if any(name.endswith(FUSED) or EXPERT.fullmatch(name) for name in named):
                    yield _regrouped(named, text_of(config)), added
                if fused := [name for name in named if name.endswith(FUSED)]:
                    yield named | {name: named[name].swapaxes(1, 2) for name in fused}, added


def _plain(stored: Tensors) -> Tensors:
    """Undoes two forms that the libraries misread."""
    tensors = dict(stored)
    for name, value in stored.items():
        scale = stored.get(f"{name}_scale_inv")
        if scale is not None and scale.size == 1 and scale.ndim < 2 and value.dtype == mx.uint8:
            del tensors[f"{name}_scale_inv"]  # fp8 with one scale a matrix
            tensors[name] = (mx.from_fp8(value, mx.float32) * scale).astype(mx.bfloat16)
        elif value.ndim == 3 and f"{name}_bias" in stored:  # unquantised gpt-oss experts, [E, in, out]
            tensors[f"{name}.weight"] = tensors.pop(name).swapaxes(1, 2)
    return tensors


def _renamed(tensors: Tensors) -> Tensors:
    """With the names that transformers 4 saved, or empty if they have them."""
    renamed = {}
    for name, value in tensors.items():
        for newer, older in OLDER_NAMES:
            name = re.sub(newer, older, name)
        renamed[name] = value
    newer_names = ("model.language_model.", "vision_tower.embeddings.")
    return renamed if any(name.startswith(newer_names) for name in tensors) else {}


def _unwrapped(tensors: Tensors) -> Tensors:
    """Without a first name that all but the head share, as GPT-2's "transformer". Empty if there is none."""
    wrappers = {name.partition(".")[0] for name in tensors if not HEAD.match(name)}
    if len(wrappers) != 1:
        return {}
    return {name.removeprefix(f"{min(wrappers)}."): value for name, value in tensors.items()}


def _regrouped(stored: Tensors, text: Json) -> Tensors:
    """Fused experts, [E, 2I, H] and [E, H, I], one by one; and separate ones fused."""
    tensors, counts = dict(stored), defaultdict[str, int](int)
    for name, value in stored.items():
        if found := EXPERT.fullmatch(name):
            counts[found[1]] += 1
        elif name.endswith(FUSED[0]) and value.shape[-1] == text.get("hidden_size"):
            at = name.removesuffix(".gate_up_proj")
            parts = [*mx.split(tensors.pop(name), 2, axis=1), tensors.pop(f"{at}.down_proj")]
            for kind, part in zip(("gate", "up", "down"), parts, strict=True):
                tensors |= {f"{at}.{index}.{kind}_proj.weight": part[index] for index in range(len(part))}
    for at, count in counts.items():
        gate, up, down = (
            mx.stack([tensors.pop(f"{at}.{index}.{kind}_proj.weight") for index in range(count)])
            for kind in ("gate", "up", "down")
        )
        tensors |= {f"{at}.gate_up_proj": mx.concatenate([gate, up], axis=1), f"{at}.down_proj": down}
    return tensors
