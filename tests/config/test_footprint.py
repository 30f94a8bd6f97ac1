import json
import math
import sys

import mlx.core as mx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.config.checkpoint import Checkpoint, Tensor, read_checkpoint
from paceline.config.footprint import WINDOW_STEP, StateSize, footprint, state_size
from paceline.config.packing import kv_widths
from paceline.config.settings import ModelOptions
from paceline.engines.backends.cpu import load_backend
from paceline.engines.backends.stock import StockBackend
from paceline.engines.loop.loading import load_engine
from paceline.engines.messages import DrafterSpec, EngineSpec
from paceline.engines.models.loading import load_target
from tests.support import architectures

sizes = st.integers(0, 2**17)


@given(st.builds(StateSize, sizes, sizes, sizes, sizes), st.integers(0, 2**36))
def test_tokens_in_inverts_request(state, size):
    tokens = state.tokens_in(size)
    assert tokens == 0 or state.request(tokens) <= size
    assert tokens > 2**40 or state.request(tokens + 1) > size


def test_a_sliding_layer_stops_growing_in_a_request_but_not_in_the_prefix_cache():
    state = StateSize(token=0, window_token=80, window=1000)
    assert state.request(10**6) == state.request(1000 + 2 * WINDOW_STEP) == 90 * (1000 + 2 * WINDOW_STEP)
    assert state.cached(10**6) == 80 * 10**6


@pytest.mark.parametrize(("name", "bits"), [("llama", None), ("llama", 4), ("hybrid", 8), ("moe", None)])
def test_the_weights_agree_with_the_loaded_model(tiny, name, bits):
    folder = getattr(tiny, name)
    estimate = footprint(read_checkpoint(folder), [], ModelOptions(quantize=bits))
    target = load_target(folder, StockBackend(), bits=bits)
    assert estimate.weights == pytest.approx(target.weight_bytes, rel=0.03)


@pytest.fixture(params=["kernels", "stock"])
def check(request, on_kernels):
    """The estimate is never under what the engine measures, and not far over."""
    if not (stock := request.param == "stock") and not on_kernels:
        pytest.skip("there are no CPU kernels here")
    disable = ("cpu-kernels",) if stock and mx.default_device() == mx.cpu else ()

    def check(folder, kv_bits=None):
        keys, values = kv_widths(kv_bits)
        options = ModelOptions(key_bits=keys, value_bits=values, disable=disable)
        planned = state_size(read_checkpoint(folder), options)
        found = load_target(folder, StockBackend() if stock else load_backend(1), kv_bits=kv_bits).state_size
        # Stock MLX widens only the layers after the first experts, and holds a latent row once, unpadded.
        most = 1.05 if not stock else 3.3 if "kv_lora_rank" in read_checkpoint(folder).config else 2.05
        assert planned.window == found.window
        assert found.token <= planned.token <= most * found.token
        assert found.window_token <= planned.window_token <= most * found.window_token
        assert found.fixed <= planned.fixed <= most * found.fixed + 1024

    return check


@pytest.mark.parametrize("name", architectures.NAMED)
def test_the_state_agrees_with_the_loaded_model(check, tmp_path, name):
    check(architectures.write(name, tmp_path, mx.bfloat16))


@pytest.mark.parametrize(
    ("name", "changes", "kv_bits"),
    [
        ("llama", {"head_dim": 48}, None),
        ("llama", {}, 4),
        ("llama", {}, (4, 5)),
        ("gemma3_text", {}, (16, 6)),
        ("gemma3_text", {}, 8),
        ("qwen3_next", {}, 8),
        ("deepseek_v2", {}, None),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}, None),
    ],
)
def test_and_with_other_heads_windows_and_bits(check, tmp_path, name, changes, kv_bits):
    check(architectures.write(name, tmp_path, mx.bfloat16, **changes), kv_bits)


@pytest.mark.parametrize(
    ("given", "bits"),
    [
        ({"kv_bits": 8}, 8),
        ({"kv_bits": 8, "value_bits": 5}, (8, 5)),
        ({"key_bits": "4"}, (4, 16)),
        ({"key_bits": 4, "value_bits": 4}, 4),
        ({"kv_bits": 4, "key_bits": 16, "value_bits": 16}, None),
    ],
    ids=str,
)
def test_the_widths_of_keys_and_values_override_kv_bits(given, bits):
    assert ModelOptions(**given).cache_bits == bits


def test_and_in_a_quantised_hybrid(check, tiny):
    check(tiny.moe)


@pytest.mark.parametrize("kind", ["dflash", "mtp"])
def test_a_drafters_state_agrees_with_the_loaded_one(tiny, kind):
    drafter = getattr(tiny, kind)(tiny.moe)
    named = DrafterSpec(name=kind, path=str(drafter))
    spec = EngineSpec(model_id="m", path=str(tiny.moe), max_context=64, drafters=(named,))
    planned = footprint(read_checkpoint(tiny.moe), [read_checkpoint(drafter)], ModelOptions())
    assert planned.state.token == load_engine(spec, print, print)[0].state_size.token


def test_drafters_and_cache_quantisation_are_counted(tiny):
    model, drafter = read_checkpoint(tiny.llama), read_checkpoint(tiny.dflash(tiny.llama))
    plain, drafted = footprint(model, [], ModelOptions()), footprint(model, [drafter], ModelOptions())
    assert drafted.fixed - plain.fixed == sum(tensor.size for tensor in drafter.tensors)
    assert state_size(model, ModelOptions(kv_bits=4)).token <= plain.state.token / 3
    assert plain.state.token < drafted.state.token


def test_the_state_of_the_real_35b(shared):
    config = json.loads((shared / "checkpoints/Qwen_Qwen3.6-35B-A3B.config.json").read_text())
    shapes = json.loads((shared / "checkpoints/tensor_shapes.DERIVED.json").read_text())
    named = shapes["Qwen3.6-35B-A3B, MLX names, unquantised"].items()
    tensors = tuple(Tensor(name, tuple(shape), 2 * math.prod(shape)) for name, shape in named)
    # Ten layers of 2 heads of 256; thirty with 32 heads of 128 by 128, and 3 rows of 8,192 to convolve.
    found = state_size(Checkpoint(shared, None, config, tensors, True, 0), ModelOptions())
    steps = 10 * 2 * 4 if sys.platform == "linux" else 0
    assert (found.token, found.window_token) == (10 * 2 * 512 * 2 + steps, 0)
    assert found.fixed == pytest.approx(30 * 4 * (32 * 128 * 128 + 3 * 8192), rel=0.001)
