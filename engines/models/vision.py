"""Images, through mlx-vlm's processor and vision tower."""

import json
import tempfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import numpy.typing as npt
from mlx_vlm.utils import load_processor
from PIL import Image

from paceline.config.errors import CheckpointError
from paceline.config.gguf.model import GgufModel
from paceline.config.model_text import text_settings, tokenizer_file
from paceline.config.vision import NoImages, image_id, placeholder
from paceline.engines.backends.protocol import Backend, RowMap
from paceline.engines.models.base import LoadError, detail, reported
from paceline.engines.models.decoder import Decoder, ImageError, ImageFile
from paceline.engines.models.source import LIBRARY_ERRORS, Source, open_vision_model
from paceline.engines.models.tower import Inputs, Rows, Tower, unheeded

_REMEMBERED = 256  # layouts
_OF_TEXT = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")  # a processor's outputs


@dataclass
class Layout:
    """An image's place in a prompt. It follows from the image's size alone."""

    tokens: list[int]  # what replaces its placeholder,
    before: list[int]  # with the white space that the processor puts around that
    after: list[int]
    grid: npt.NDArray[np.int32] | None  # [3, len(tokens)] M-RoPE positions, counted from its start


@contextmanager
def _processor_files(path: Path, gguf: GgufModel | None) -> Iterator[Path]:
    """mlx-vlm reads a processor only from a folder, so a GGUF model gets one for the moment."""
    if gguf is None or gguf.tower is None:
        yield path
        return
    files = {f"{name}_config.json": content for name, content in gguf.tower.settings.files.items()}
    files["tokenizer_config.json"] = text_settings(path, "tokenizer_config.json") | files.get(
        "tokenizer_config.json", {}
    )
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "tokenizer.json").write_bytes(tokenizer_file(path))
        for name, content in (files | {"config.json": gguf.config}).items():
            Path(scratch, name).write_text(json.dumps(content))
        yield Path(scratch)


class Vision:
    def __init__(
        self, tower: Tower, files: Callable[[], AbstractContextManager[Path]], image_token: int, filled: int
    ) -> None:
        self._tower, self._files = tower, files
        self.image_token = image_token  # what a prompt holds for each image
        self.filled = filled  # the token whose rows the tower fills; often the same
        self.weight_bytes, self.rope_axes = tower.weight_bytes, tower.rope_axes
        self.mutual, self.stand_in = tower.mutual, tower.stand_in
        self.decoder = Decoder()
        self._one_tile = mx.default_device() == mx.cpu
        self._layouts: OrderedDict[tuple[int, int], Layout] = OrderedDict()

    @cached_property
    def _processor(self) -> Any:
        try:
            with self._files() as folder:
                processor = load_processor(folder, add_detokenizer=False, trust_remote_code=False)
            # SmolVLM would make 17 tiles of even a small image: most of a minute on a CPU.
            if hasattr(processor.image_processor, "do_image_splitting") and self._one_tile:
                processor.image_processor.do_image_splitting = False
        except (CheckpointError, *LIBRARY_ERRORS) as error:
            raise ImageError(
                "This model's image processor cannot be loaded, so it can take only text. Download the "
                f"whole model again. For a bug report: {error}"
            ) from error
        return processor

    def process(self, image: Image.Image) -> tuple[list[int], Inputs]:
        """The image's tokens, and the vision tower's inputs."""
        processor = self._processor
        try:
            text = processor.tokenizer.convert_ids_to_tokens(self.image_token)
            made = processor(text=[text], images=[image], add_special_tokens=False)
        except Exception as error:  # processors raise all kinds on a shape that they cannot take
            raise ImageError(f"The image cannot be used: {error}") from error
        tokens: list[int] = np.array(made["input_ids"])[0].tolist()
        if self.filled not in tokens:
            raise ImageError("The image cannot be used: this model's processor makes no tokens of it.")
        inputs = {name: value for name, value in made.items() if name not in _OF_TEXT}
        return tokens, {name: mx.array(v) if isinstance(v, np.ndarray) else v for name, v in inputs.items()}

    def knows(self, file: ImageFile) -> bool:
        """Whether `layout` would take no time."""
        return file.size in self._layouts

    def layout(self, file: ImageFile) -> Layout:
        if file.size not in self._layouts:
            self._layouts[file.size] = self._lay_out(file.size)
        self._layouts.move_to_end(file.size)
        if len(self._layouts) > _REMEMBERED:
            self._layouts.popitem(last=False)
        return self._layouts[file.size]

    def _lay_out(self, size: tuple[int, int]) -> Layout:
        tokens, inputs = self.process(Image.new("RGB", size))
        blank = {token for token in set(tokens) if self._processor.tokenizer.decode([token]).isspace()}
        solid = [index for index, token in enumerate(tokens) if token not in blank]
        first, end = solid[0], solid[-1] + 1
        own = tokens[first:end]
        return Layout(own, tokens[:first], tokens[end:], self._tower.grid(own, inputs))

    def join(self, left: list[int], right: list[int]) -> list[int]:
        """As if they had been tokenised together: line breaks that meet are often one token."""
        tokenizer, seam = self._processor.tokenizer, left[-1:] + right[:1]

        def again(tokens: list[int]) -> list[int]:
            return list(tokenizer.encode(tokenizer.decode(tokens), add_special_tokens=False))

        # A token that does not survive alone, such as a part of a character, is left as it is.
        if len(seam) < 2 or any(again([token]) != [token] for token in seam):
            return left + right
        return left[:-1] + again(seam) + right[1:]

    def embed(self, layout: Layout, image: Image.Image) -> Rows:
        """One row for each of its tokens. This runs the vision tower."""
        return self._tower.see(layout.tokens, self.process(image)[1])


def open_vision(
    source: Source, backend: Backend, embed: RowMap, warn: Callable[[str], None]
) -> Vision | None:
    """`embed` gives the raw rows of the served model's embedding table."""
    try:
        token, filled = placeholder(source.path, source.config), image_id(source.config)
        if token is None or filled is None:
            return None
        stated = source.config["vision_config"]
        stated = (stated.get("rope_parameters") or {}) | stated  # as transformers 4 wrote it, too
        model = open_vision_model(replace(source, config=source.config | {"vision_config": stated}), backend)
        for setting in unheeded(model, stated):
            warn(
                f"{setting} in vision_config has no effect: mlx-vlm's tower does not read it, so answers "
                "about images may differ from the original model's"
            )
        files = partial(_processor_files, source.path, source.gguf)
        return Vision(Tower(model, backend, embed, live=model is source.whole), files, token, filled)
    except (NoImages, LoadError, *LIBRARY_ERRORS) as error:
        sentence = "the model takes no images, only text, since the part that reads them cannot be loaded"
        if isinstance(error, LoadError):
            warn(f"{sentence}: {error}")
        else:
            warn(reported(sentence, str(error) if isinstance(error, NoImages) else detail(error)))
        return None
