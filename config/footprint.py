"""How much memory a model takes: one model of it, for the plan before loading and for the engine after."""

import math
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

from paceline.config.checkpoint import Checkpoint, Tensor
from paceline.config.drafters import DRAFT_MODEL, Widths, draft_model_bits
from paceline.config.features import Feature
from paceline.config.layers import Layer, read_layers
from paceline.config.packing import PLAIN, fragile, kv_widths
from paceline.config.settings import ModelOptions

MOST_CHUNK_TOKENS = 2048  # prompt rows in a pass
WINDOW_STEP = 256  # a sliding layer holds its window and at most twice this many tokens more
FREED_BYTES = 2**29  # the most that MLX may keep for reuse; its default is nearly all the memory
ENCODER_TOKENS = 1024  # in a batch of an encoder's inputs, with padding, unless one input has more
BACKLOG_BYTES = 2**24  # of entries that are in memory only until the disk cache has written them
SCORES_AT_ONCE = 2**22  # of attention, where they are computed as a matrix
GPU_SCORES_AT_ONCE = 2**25  # the same on a GPU, where small parts are slow
DECODING_BYTES = 288 * 2**20  # for the image decoder: a PNG of 50 megapixels. More is taken from the requests
FILE_BYTES = 2**25  # of requests' image files, likewise

_LEAST_CHUNK_TOKENS = 512
_PASS_BYTES = 2**29  # of activations, unless the least chunk takes more
_LEAST_FREED_BYTES = 2**25
_SNAPSHOT_BYTES = 256  # that describe a recurrent layer's arrays
_STEP_BYTES = 4  # that the CPU kernels keep beside a head's key and value
_EXPERTS = re.compile(r"expert|switch_|moe")
_TOWER = re.compile(r"visual|vision")
_FP8 = "_scale_inv"
_SCALE_BITS = 0.5  # a 16-bit scale and bias for each group of 64 values
_INTERPRETER_BYTES = 224 * 2**20  # with the libraries
_ACTIVATIONS = 32  # live values in a pass, for each token, in units of the hidden size
_TOWER_ACTIVATIONS = 16  # the same for each patch of an image, of which no layer keeps anything
_PIXEL_BYTES = 48  # in the image processor, which makes several copies in float32
_MOST_AREA = 2**24  # processors shrink an image further than this by themselves
_TILES = 17  # that SmolVLM makes of an image, except on a CPU
_SNAPSHOTS = 4  # that a prompt takes before they go to the prefix cache
_SCORE_BYTES = 12  # in float32: as computed, masked, and as weights
_GPU_SCORE_BYTES = 6  # the same in 16 bits
_LOGIT_BYTES = 12  # in the model's type, in float32, and in the search for the best


def chunk_tokens(hidden_size: int) -> int:
    """The most prompt rows in one pass: fewer for a wide model, and for one that is small beside them."""
    rows = min(hidden_size, _PASS_BYTES // (4 * _ACTIVATIONS * max(1, hidden_size)))
    return min(max(rows // WINDOW_STEP * WINDOW_STEP, _LEAST_CHUNK_TOKENS), MOST_CHUNK_TOKENS)


def scored_tokens(hidden_size: int, vocab_size: int) -> int:
    """The most prompt rows in a pass that gives logits for each, in the memory of an ordinary chunk."""
    row = 4 * _ACTIVATIONS * hidden_size
    return max(1, chunk_tokens(hidden_size) * row // (row + _LOGIT_BYTES * vocab_size))


def freed_bytes(weight_bytes: int) -> int:
    """The limit of MLX's buffer cache. A small model has small buffers, and often a small budget."""
    return min(max(weight_bytes // 4, _LEAST_FREED_BYTES), FREED_BYTES)


@dataclass(frozen=True)
class StateSize:
    """The bytes of one sequence's state, summed over the layers of each kind."""

    token: int  # for each token, in the layers that attend to all
    window_token: int = 0  # for each token, in the sliding layers
    window: int = 0  # tokens that the widest sliding layer attends to
    fixed: int = 0  # recurrent and convolution state

    def __add__(self, other: "StateSize") -> "StateSize":
        """Of two models that read the same sequence."""
        sliding = (self.window_token + other.window_token, max(self.window, other.window))
        return StateSize(self.token + other.token, *sliding, self.fixed + other.fixed)

    def request(self, tokens: int) -> int:
        """While it runs. A drafted round also keeps the recurrent state from before it, to roll back."""
        held = tokens * self.token + min(tokens, self._window_room) * self.window_token
        return held * 9 // 8 + 2 * self.fixed  # buffers of keys and values grow by an eighth at a time

    def cached(self, tokens: int) -> int:
        """In the prefix cache, which keeps sliding layers' entries for every token while it has room."""
        return tokens * (self.token + self.window_token) + self.fixed

    def tokens_in(self, size: int) -> int:
        """The most tokens whose `request` is within `size`."""
        if size < 2 * self.fixed:
            return 0
        held = (8 * (size - 2 * self.fixed) + 7) // 9
        beyond = held - self._window_room * (self.token + self.window_token)
        if beyond < 0:
            return held // (self.token + self.window_token)
        return self._window_room + beyond // self.token if self.token else sys.maxsize

    @property
    def _window_room(self) -> int:
        return self.window + 2 * WINDOW_STEP


@dataclass(frozen=True)
class Footprint:
    weights: int
    drafters: int
    process: (
        int  # the interpreter, its libraries, freed buffers, one pass, and what a backend adds to weights
    )
    state: StateSize  # of each request, drafters included
    learning: int = 0  # see `config.learning`

    @property
    def fixed(self) -> int:
        return self.weights + self.drafters + self.process + self.learning


def footprint(model: Checkpoint, drafters: Sequence[Checkpoint], options: ModelOptions) -> Footprint:
    """`drafters` are those that were named. The model's own are counted unless they are disabled."""
    state, hidden, value = state_size(model, options), model.hidden_size, _value_bytes(model, options)
    step = _STEP_BYTES // value * _on_kernels(options)
    target = _widths(model, step)
    named = [(drafter.drafter, _widths(drafter, step)) for drafter in drafters if drafter.drafter]
    taken = {*options.disable, *(kind.name for kind, _ in named)}
    inside = [(kind, Widths(0, 0, 0)) for kind in model.drafters_inside if kind.name not in taken]
    drafted = sum(kind.token_values(own, target) for kind, own in named + inside) * value

    small = [drafter for drafter in drafters if drafter.as_drafter is DRAFT_MODEL]
    state = sum((state_size(one, options) for one in small), state)
    bits = [
        (one, draft_model_bits(options.draft_quantize, options.quantize if one in small else None, one.bits))
        for one in drafters
    ]

    weights = _weights(model, options.quantize, options)
    whole = min(model.embeds, options.max_context or model.embeds)  # an encoder's pass: a whole input, masked
    rows = max(ENCODER_TOKENS, whole) if whole else chunk_tokens(hidden)
    # A sliding layer holds a whole chunk beyond its window until the pass ends.
    one_pass = rows * (4 * _ACTIVATIONS * hidden + state.window_token) + 8 * whole**2
    if not whole and not _on_kernels(options):
        one_pass += _GPU_SCORE_BYTES * GPU_SCORES_AT_ONCE
    elif whole or options.cache_bits:
        one_pass += _SCORE_BYTES * SCORES_AT_ONCE
    if (tower := _tower_bytes(model, options)) is not None:  # it has finished before the pass begins
        one_pass = max(one_pass, tower) + _image_bytes(options)
    one_pass += _copying_bytes(state, options) if not whole else 0
    grown = _growth(model, options.quantize, options)
    grown += sum(_growth(drafter, own, options) for drafter, own in bits)
    return Footprint(
        weights=weights,
        drafters=sum(_weights(drafter, own, options) for drafter, own in bits),
        process=_INTERPRETER_BYTES + freed_bytes(weights) + one_pass + grown,
        state=replace(state, token=state.token + drafted),
    )


def _copying_bytes(state: StateSize, options: ModelOptions) -> int:
    """On their way into the prefix cache or out of it. A block from disk is briefly there twice."""
    if Feature.PREFIX_CACHE in options.disable or options.deterministic:
        return 0
    backlog = 0 if Feature.DISK_CACHE in options.disable else BACKLOG_BYTES
    return backlog + 2 * WINDOW_STEP * max(state.token, state.window_token) + _SNAPSHOTS * state.fixed


def _tower_bytes(model: Checkpoint, options: ModelOptions) -> int | None:
    """To see one image. None for a model that takes none."""
    config = model.config.get("vision_config")
    if model.embeds or not isinstance(config, dict) or not any(_TOWER.search(t.name) for t in model.tensors):
        return None

    def number(*keys: str) -> int:
        return next((value for value in map(config.get, keys) if isinstance(value, int) and value > 0), 0)

    pixels = min(options.image_area, _MOST_AREA)
    if side := number("image_size"):
        pixels = side**2 * (_TILES if "max_image_size" in config and sys.platform != "linux" else 1)
    patches = pixels // (number("patch_size") or 14) ** 2
    activations = 4 * _TOWER_ACTIVATIONS * patches * number("embed_dim", "hidden_size")
    return activations + _SCORE_BYTES * min(SCORES_AT_ONCE, 16 * patches**2)


def _image_bytes(options: ModelOptions) -> int:
    """The decoder; files, twice as they arrive; the processor; and each running prompt's next image."""
    area = min(options.image_area, _MOST_AREA)
    return DECODING_BYTES + 2 * FILE_BYTES + area * (_PIXEL_BYTES + 4 * options.max_parallel)


def state_size(model: Checkpoint, options: ModelOptions) -> StateSize:
    """An estimate of what the engine will measure, on the backend that needs most."""
    layers, whole = read_layers(model), _value_bytes(model, options)
    # Each 32 quantised values have a scale and a bias.
    each = [whole if bits == PLAIN else bits / 8 + 2 * whole / 32 for bits in kv_widths(options.cache_bits)]

    def size(layer: Layer) -> int:
        return math.ceil(layer.key_values * sum(each) / 2) + _STEP_BYTES * layer.heads * _on_kernels(options)

    return StateSize(
        token=sum(size(layer) for layer in layers if not layer.window),
        window_token=sum(size(layer) for layer in layers if layer.window),
        window=max((layer.window or 0 for layer in layers), default=0),
        fixed=sum(4 * layer.recurrent + _SNAPSHOT_BYTES for layer in layers if layer.recurrent),
    )


def _widths(checkpoint: Checkpoint, head_values: int) -> Widths:
    """With room for so many more values beside each head."""
    widths = [layer.key_values + head_values * layer.heads for layer in read_layers(checkpoint)]
    return Widths(checkpoint.hidden_size, len(widths), max(widths, default=0))


def _value_bytes(model: Checkpoint, options: ModelOptions) -> int:
    """Stock MLX caches a float32 model's keys in float32. On a CPU, unquantised experts make a model so."""
    names = [tensor.name for tensor in model.tensors]
    norms = [tensor for tensor in model.tensors if tensor.name.endswith("norm.weight")]
    quantised = options.quantize or _is_quantised(model)
    widened = Feature.CPU_KERNELS in options.disable and not quantised and any(map(_EXPERTS.search, names))
    # The CPU kernels have no attention with capped scores, and the library's then keeps float32.
    widened |= _on_kernels(options) and bool(model.text_config.get("attn_logit_softcapping"))
    if model.gguf:  # its norms are float32 in any file
        return 4 if widened or model.gguf.dtype == "float32" else 2
    return 4 if widened or (norms and all(tensor.size == 4 * tensor.values for tensor in norms)) else 2


def _on_kernels(options: ModelOptions) -> bool:
    return sys.platform == "linux" and Feature.CPU_KERNELS not in options.disable


def _is_quantised(checkpoint: Checkpoint) -> bool:
    if checkpoint.gguf:
        return checkpoint.gguf.quantised
    return any(tensor.name.endswith(".scales") for tensor in checkpoint.tensors)


def _to_quantise(checkpoint: Checkpoint, bits: int | None) -> set[Tensor]:
    if bits is None or _is_quantised(checkpoint):
        return set()
    in_blocks = {name for name, scales in _fp8_scales(checkpoint).items() if scales.shape[1:]}
    return {
        tensor
        for tensor in checkpoint.tensors
        if len(tensor.shape) > 1 and not tensor.shape[-1] % 32
        if not _TOWER.search(tensor.name) and tensor.name not in in_blocks
    }


def _fp8_scales(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """By the name of their matrix."""
    return {one.name.removesuffix(_FP8): one for one in checkpoint.tensors if one.name.endswith(_FP8)}


def _weights(checkpoint: Checkpoint, bits: int | None, options: ModelOptions) -> int:
    total, chosen, fp8 = 0.0, _to_quantise(checkpoint, bits), _fp8_scales(checkpoint)
    held = (
        checkpoint.gguf.held_bytes(_on_kernels(options), bool(checkpoint.drafter)) if checkpoint.gguf else {}
    )
    wider = fragile({tensor.name.removesuffix(".weight"): tensor.shape for tensor in chosen})
    for tensor in checkpoint.tensors:
        if bits and tensor in chosen:
            own = max(bits, wider.get(tensor.name.removesuffix(".weight"), 0))
            total += tensor.values * (own + _SCALE_BITS * (2 if tensor.shape[-1] % 64 else 1)) / 8
        elif tensor.name in fp8:  # scaled in blocks it becomes mxfp8, and scaled as a whole, bfloat16
            total += tensor.values * (1 + 1 / 32 if fp8[tensor.name].shape[1:] else 2)
        else:
            total += held.get(tensor.name, tensor.size)
    return round(total)


def _growth(checkpoint: Checkpoint, bits: int | None, options: ModelOptions) -> int:
    """Beyond `_weights`: on a CPU, stock MLX multiplies unquantised experts in float32."""
    if sys.platform != "linux" or _on_kernels(options):
        return 0
    chosen = _to_quantise(checkpoint, bits)
    experts = (one for one in checkpoint.tensors if _EXPERTS.search(one.name) and one not in chosen)
    plain = (one for one in experts if not one.name.endswith((".scales", ".biases")))
    return sum(one.size for one in plain if one.size == 2 * one.values)
