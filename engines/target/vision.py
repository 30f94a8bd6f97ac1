"""Images, through mlx-vlm's processor and vision tower."""

import hashlib
import io
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import numpy.typing as npt
from mlx_vlm.utils import load_processor
from PIL import Image, ImageOps

from paceline.engines.backend import Backend, Module
from paceline.engines.target.base import tensors


class ImageError(Exception):
    """The request's image is at fault."""


@dataclass
class Picture:
    tokens: list[int]  # what replaces its placeholder
    digest: bytes  # of its content
    grid: npt.NDArray[np.int32] | None  # [3, len(tokens)] M-RoPE positions, counted from its start
    inputs: dict[str, mx.array]  # for the vision tower


class Vision:
    def __init__(self, model: Module, path: Path, backend: Backend) -> None:
        """`model` has lost its language layers, and embeds tokens through the backend."""
        self._model, self._path = model, path
        self.image_token: int = model.config.image_token_index
        self.weight_bytes = sum(array.nbytes for array in tensors(model.parameters()).values())
        self._running = backend.adopt(model)
        mx.eval(model.parameters())
        # Qwen finds an image by the token before it.
        self._lead: list[int] = [model.config.vision_start_token_id] if self._has_grid else []
        self._one_tile = mx.default_device() == mx.cpu

    @property
    def _has_grid(self) -> bool:
        return hasattr(self._model.language_model, "get_rope_index")

    @cached_property
    def _processor(self) -> Any:
        processor = load_processor(self._path, add_detokenizer=False, trust_remote_code=False)
        if self._one_tile and hasattr(processor.image_processor, "do_image_splitting"):
            # SmolVLM would make 17 tiles of even a small image: most of a minute on a CPU.
            processor.image_processor.do_image_splitting = False
        return processor

    def prepare(self, data: bytes) -> Picture:
        try:
            processor = self._processor
        except (OSError, ValueError, ImportError) as error:
            raise ImageError(f"This model's image processor cannot be loaded: {error}") from error
        try:
            image = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
            text = processor.tokenizer.convert_ids_to_tokens(self.image_token)
            made = processor(text=[text], images=[image], add_special_tokens=False)
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise ImageError(f"The image cannot be used: {error}") from error
        tokens: list[int] = np.array(made["input_ids"])[0].tolist()
        names = ("pixel_values", "pixel_attention_mask", "image_grid_thw")
        inputs = {name: mx.array(np.array(made[name])) for name in names if name in made}
        grid = None
        if self._has_grid:
            ids = mx.array([self._lead + tokens])
            positions, _ = self._model.language_model.get_rope_index(ids, inputs["image_grid_thw"])
            grid = np.array(positions[:, 0, 1:] - 1, np.int32)
        return Picture(tokens, hashlib.blake2b(data).digest(), grid, inputs)

    def embed(self, picture: Picture) -> mx.array:
        """[len(tokens), H]. This runs the vision tower."""
        ids = mx.array([self._lead + picture.tokens])
        with self._running():
            rows: mx.array = self._model.get_input_embeddings(ids, **picture.inputs).inputs_embeds
        rows = rows[0, len(self._lead) :]
        mx.eval(rows)
        return rows
