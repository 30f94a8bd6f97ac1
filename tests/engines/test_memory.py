"""The plan must allow for what a backend makes of a checkpoint, and not only for what is stored."""

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from mlx_lm import utils as lm

from paceline.config.checkpoint import read_checkpoint
from paceline.config.footprint import _growth, footprint, freed_bytes
from paceline.config.settings import ModelOptions
from paceline.engines.backends.cpu import load_backend
from paceline.engines.backends.protocol import Heads, Rows, Span
from paceline.engines.backends.stock import StockBackend, attention
from paceline.engines.loop.embedding import Embedder
from paceline.engines.messages import EngineSpec
from paceline.engines.models.base import tensors
from paceline.engines.models.loading import load_target
from tests.support import architectures
from tests.support.checkpoints import save

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "layer_types": None}


def planned(folder, **settings):
    model, options = read_checkpoint(folder), ModelOptions(**settings)
    return footprint(model, [], options).weights + _growth(model, options.quantize, options)


def held(folder, backend, bits=None):
    model = load_target(folder, backend, bits=bits)._source.language
    packed = sum(module.matrix.nbytes for module in model.modules() if "matrix" in vars(module))
    return packed + sum(array.nbytes for array in tensors(model.parameters()).values())


@pytest.mark.parametrize(("group", "bits"), [(64, 2), (32, 3), (64, 4), (128, 4), (64, 6), (128, 8)])
def test_weights_on_the_kernels(kernels, tmp_path, group, bits):
    plain = architectures.write("llama", tmp_path / "plain", mx.bfloat16, **WIDE)
    model, config = lm.quantize_model(*lm.load_model(plain), group, bits)
    folder = save(tmp_path / "packed", config, dict(tree_flatten(model.parameters())))
    assert planned(folder) == pytest.approx(held(folder, load_backend(1)), rel=0.02)
    at_load = 4 if bits < 5 else 8
    assert planned(plain, quantize=at_load) == pytest.approx(held(plain, load_backend(1), at_load), rel=0.02)


def test_experts_that_stock_mlx_widens(kernels, tmp_path):
    folder = architectures.write("qwen3_moe", tmp_path, mx.bfloat16)
    assert planned(folder, disable=("cpu-kernels",)) == pytest.approx(held(folder, StockBackend()), rel=0.02)


@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("block", [[128, 128], None])
def test_fp8(kernels, tmp_path, block, bits):
    plain = architectures.write("qwen3", tmp_path / "plain", mx.bfloat16, **WIDE)
    stored = mx.load(str(plain / "model.safetensors"))
    for name in [name for name in stored if "mlp" in name]:
        stored |= {name: mx.to_fp8(stored[name]), f"{name}_scale_inv": mx.ones((2, 2) if block else ())}
    method = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block}
    folder = save(tmp_path / "fp8", lm.load_config(plain) | {"quantization_config": method}, stored)
    assert planned(folder, quantize=bits) == pytest.approx(held(folder, load_backend(1), bits), rel=0.02)


@pytest.mark.parametrize(
    ("name", "changes"), [("gemma2", {}), ("granitemoehybrid", {"mamba_d_head": 16, "mamba_n_heads": 8})]
)
def test_state_that_the_kernels_widen(kernels, tmp_path, name, changes):
    folder = architectures.write(name, tmp_path, mx.bfloat16, **changes)
    found = load_target(folder, load_backend(1)).state_size
    plan = footprint(read_checkpoint(folder), [], ModelOptions()).state
    assert found.fixed <= plan.fixed and found.request(4000) <= plan.request(4000)


@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize(("window", "causal"), [(None, True), (100, True), (None, False), (100, False)])
def test_stock_attention_holds_a_bounded_part_of_its_scores(monkeypatch, bits, window, causal):
    heads, size = Heads(2, 1, 32, 32, 0.2, window), 400
    queries, *entries = (mx.random.normal((1, n, size, 32), key=mx.random.key(n)) for n in (2, 1, 1))

    def attended(scores):
        monkeypatch.setattr(attention, "SCORES_AT_ONCE", scores)
        cache = attention.StockKeyValues(bits)
        cache.append(*entries)
        cache.append(*entries)
        mx.eval(queries, cache.arrays())
        mx.synchronize()
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        mx.eval(
            y := attention.attend(heads, queries, [], Rows([Span(0, size, size)]), [cache], causal=causal)
        )
        return y, mx.get_peak_memory() - before

    (whole, most), (parts, least) = attended(2**30), attended(2**14)
    assert mx.allclose(whole, parts, atol=1e-5) and least < most / 2


def test_an_encoder_keeps_only_the_freed_buffers_that_are_planned(download):
    folder = download("sentence-transformers/all-MiniLM-L6-v2")
    spec = EngineSpec(model_id="m", path=str(folder), max_context=256, embeds=True)
    ready = Embedder(spec, print, print).ready
    assert mx.set_cache_limit(0) == freed_bytes(ready.weight_bytes)
    mx.set_cache_limit(freed_bytes(0))
