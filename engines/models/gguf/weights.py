"""A GGUF file's weights for a library's model, which is built around stand-ins and filled a layer at a time.

MLX can leave only safetensors unread until they are needed.
"""

from collections.abc import Iterable

import mlx.core as mx

from paceline.config.gguf.holding import BLOCKS, PLAIN, Dtype, describe_cost, form_of
from paceline.config.gguf.parts import Part
from paceline.engines.backends.gguf_layers import in_blocks
from paceline.engines.backends.protocol import Backend, Module
from paceline.engines.models.base import tensors
from paceline.engines.models.gguf.reading import read_part


def stand_ins(parts: Iterable[Part], dtype: Dtype) -> dict[str, mx.array]:
    """In the shapes of unquantised weights. They take no memory, since nothing evaluates them."""
    return {part.name: mx.zeros(part.shape, getattr(mx, dtype)) for part in parts}


def read_all(parts: Iterable[Part], dtype: Dtype) -> dict[str, mx.array]:
    """As an MLX checkpoint would hold them. For a drafter, which is small."""
    return {
        part.name[: part.name.rfind(".") + 1] + last: array
        for part in parts
        for last, array in read_part(part, form_of(part, False), dtype).items()
    }


class Unread:
    """The parts for which `model` still holds stand-ins."""

    def __init__(self, model: Module, parts: Iterable[Part], dtype: Dtype) -> None:
        places = tensors(model.parameters()).keys()
        self._model, self._dtype = model, dtype
        self.parts = tuple(part for part in parts if part.name in places)
        self._left = list(self.parts)
        self._paths = {id(module): path for path, module in model.named_modules()}
        self.nbytes = 0  # of those that have been read

    def cost(self, backend: Backend) -> str:
        return describe_cost(self.parts, self._dtype, _takes_blocks(backend))

    def fill(self, module: Module, backend: Backend) -> None:
        """Reads what is left of one of the model's modules, or of the model itself."""
        self.fill_at(self._paths[id(module)], backend)

    def fill_at(self, path: str, backend: Backend) -> None:
        inside = {part for part in self._left if f"{part.name}.".startswith(f"{path}." if path else "")}
        for part in self._left:
            if part in inside:
                self._read(part, backend)
        self._left = [part for part in self._left if part not in inside]

    def _read(self, part: Part, backend: Backend) -> None:
        holder, key, layer = None, None, self._model
        for word in part.name.split(".")[:-1]:
            holder, key = layer, int(word) if isinstance(layer, list) else word
            layer = layer[key]
        form = form_of(part, _takes_blocks(backend)) if hasattr(layer, "to_quantized") else PLAIN
        arrays = read_part(part, form, self._dtype)
        if form is not PLAIN:
            assert holder is not None
            if form is BLOCKS:
                layer = in_blocks(layer, part.type, arrays["weight"])
            else:
                layer = layer.to_quantized(group_size=form.group, bits=form.bits, mode=form.mode)
            holder[key] = layer
        elif "weight" in arrays and "scales" in layer:  # the `quantize` setting has made it so
            made = backend.quantize(arrays["weight"], layer.group_size, layer.bits)
            arrays = dict(zip(("weight", "scales", "biases"), made, strict=True))
        for name, array in arrays.items():
            layer[name] = array
            self.nbytes += array.nbytes


def _takes_blocks(backend: Backend) -> bool:
    return backend.name.startswith("cpu-")
