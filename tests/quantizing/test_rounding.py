"""Rounding, on each backend, against plain NumPy and MLX's own dequantising."""

import itertools

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.config.packing import fragile
from paceline.engines.backends.choice import choose_backend
from paceline.engines.backends.stock.rounding import pack
from paceline.engines.offline.quantizing.allocation import BITS, Option, allocate
from paceline.engines.offline.quantizing.compensation import Rounder, factorise


@pytest.fixture(params=[True, False], ids=["kernels", "stock"])
def backend(request):
    return choose_backend(kernels=request.param, threads=None, warn=print)


def values(parts, group, bits):
    codes, scales, biases = parts
    return np.array(mx.dequantize(codes, scales.astype(mx.float32), biases.astype(mx.float32), group, bits))


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16, mx.float32], ids=str)
def test_the_search_is_closer_than_mlxs_rounding(backend, dtype):
    weight = mx.array(np.random.default_rng(0).standard_t(8, (37, 384)) * 0.02).astype(dtype)
    exact = np.array(weight.astype(mx.float32))
    for bits, group in zip(BITS, itertools.cycle((32, 64, 128))):
        ours, theirs = backend.quantize(weight, group, bits), mx.quantize(weight, group, bits)
        assert [(x.shape, x.dtype) for x in ours] == [(x.shape, x.dtype) for x in theirs]
        errors = [np.square(values(parts, group, bits) - exact).mean() for parts in (ours, theirs)]
        assert errors[0] < (1.05 if bits == 8 else 0.95) * errors[1], (bits, errors)


@pytest.mark.parametrize("bits", [4, 8])
def test_flat_and_extreme_groups(backend, bits):
    noise = np.random.default_rng(0).standard_normal(64)
    exact = np.stack([0 * noise, 0 * noise + 1, 0 * noise - 3, noise * 1e-9, noise * 1e9, 5 + noise])
    made = values(backend.quantize(mx.array(exact.astype(np.float32)), 64, bits), 64, bits)
    assert (np.abs(made - exact).max(axis=1) <= 1.2 * np.ptp(exact, axis=1) / 2**bits + 1e-12).all()


@pytest.mark.parametrize(("bits", "group"), [(3, 32), (4, 64)])
def test_compensation_lowers_the_outputs_error_and_reports_it(backend, bits, group):
    chance = np.random.default_rng(1)
    weights = chance.standard_normal((2, 21, 128)).astype(np.float32)
    mixing = (
        chance.standard_normal((2, 128, 128)) * 0.97 ** np.arange(128)[:, None] * chance.uniform(0.3, 3, 128)
    )
    moments = mixing.swapaxes(1, 2) @ mixing + 0.01 * np.eye(128)
    nothing, ones = np.zeros(128, np.float32), np.ones(128, np.float32)
    factors = [factorise(one.astype(np.float32), ones, nothing, {32, 64}) for one in moments]
    made = Rounder(weights, factors, backend).round(bits, group, mx.bfloat16, 8)

    def losses(parts):
        errors = values(parts, group, bits) - weights
        return np.einsum("eri,eij,erj->er", errors, moments, errors)

    ranges = [mx.array(one).astype(mx.bfloat16) for one in (made.scales, made.biases)]
    ours = losses([pack(mx.array(made.codes), bits), *ranges])
    np.testing.assert_allclose(made.losses, ours, rtol=0.01)
    assert ours.sum() < 0.3 * losses(mx.quantize(mx.array(weights), group, bits)).sum()


@given(
    st.lists(st.tuples(st.integers(1, 40), st.floats(0.01, 100)), min_size=1, max_size=4),
    st.floats(0, 1),
)
def test_the_allocation_fits_and_leaves_no_step_untaken(matrices, share):
    options = {
        str(number): [Option(bits, 64, size * bits, weight / 4**bits) for bits in BITS]
        for number, (size, weight) in enumerate(matrices)
    }
    budget = sum(size for size, _ in matrices) * (2 + 6 * share)
    chosen, _ = allocate(options, budget)
    used = sum(one.size for one in chosen.values())
    assert used <= budget
    assert not any(
        0 < one.size - chosen[path].size <= budget - used for path in options for one in options[path]
    )
    # No other choice is better by more than one step's worth of bytes.
    slack = 6 * max(size for size, _ in matrices)
    rivals = (
        row for row in itertools.product(*options.values()) if sum(one.size for one in row) <= budget - slack
    )
    loss = sum(one.loss for one in chosen.values())
    assert all(loss <= sum(one.loss for one in row) * (1 + 1e-9) for row in rivals)


def test_the_head_the_values_and_the_outer_mlps_are_fragile():
    layer = {"model.layers.0.attn.v_proj": (64, 256), "model.layers.0.mlp.up_proj": (1024, 256)}
    tables = {"model.embed_tokens": (9000, 256), "model.embed_tokens_per_layer": (9000, 1024)}
    assert fragile(layer | tables) == {"model.layers.0.attn.v_proj": 6, "model.embed_tokens": 6}
    assert fragile(tables | {"lm_head": (9000, 256)}) == {"lm_head": 6}
    assert fragile({"fc": (256, 768)}) == {}
    downs = [f"model.layers.{number}.mlp.down_proj" for number in range(12)]
    assert fragile(dict.fromkeys(downs, (256, 768))) == dict.fromkeys(downs[:2] + downs[10:], 5)
