"""Modules that run their library's own forward."""

from itertools import pairwise

import mlx.core as mx
import pytest
from mlx import nn
from mlx.utils import tree_map
from mlx_lm.models import gated_delta, ssm
from mlx_lm.models.activations import SwigluOAI
from mlx_lm.models.switch_layers import SwitchGLU, SwitchMLP

from tests.cpu.layers import error, normal, same


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 64, (4, 3), (4, 3))
        self.places = nn.Embedding(20, 64)
        self.encoder = nn.TransformerEncoder(1, 64, 2, 96, activation=nn.GELU())
        self.norm = nn.RMSNorm(64)
        self.out = nn.QuantizedLinear(64, 64, group_size=32)

    def __call__(self, images):
        x = self.patches(images).flatten(1, 2)
        x = self.encoder(x + self.places.weight[: x.shape[1]] + self.places(mx.array([3])), None)
        return self.places.as_linear(nn.gelu_approx(self.out(self.norm(x))))


def test_a_tower_gives_the_same_rows_and_keeps_no_second_copy(backend):
    tower, images = Tower(), normal(2, 17, 13, 3)
    expected = tower(images)
    running = backend.adopt(tower)
    with running():
        assert error(tower(images), expected) < 0.03
    assert tower.out.parameters().keys() == {"bias"}
    assert not backend.fallbacks


@pytest.mark.parametrize("mask", ["none", "causal", "boolean", "additive"])
def test_attention(backend, mask):
    q, k, v = normal(2, 6, 13, 24), normal(2, 2, 35, 24), normal(2, 2, 35, 20)
    mask = {"none": None, "causal": "causal", "boolean": normal(2, 1, 1, 35) > 0, "additive": normal(13, 35)}[
        mask
    ]
    expected = mx.fast.scaled_dot_product_attention(q, k, v, scale=0.2, mask=mask)
    with backend.adopt(nn.Module())():
        ours = mx.fast.scaled_dot_product_attention(q, k, v, scale=0.2, mask=mask)
    assert error(ours, expected) < 0.02
    assert not same(ours, expected), "it ran on stock MLX"


def test_element_wise_functions(backend):
    x, weight, bias = 4 * normal(9, 45), normal(45), normal(45)

    def run():
        norms = [mx.fast.layer_norm(x, weight, bias, 1e-5), mx.fast.layer_norm(x, None, None, 1e-5)]
        return mx.stack([nn.gelu(x), nn.gelu_approx(x), mx.fast.rms_norm(x, None, 1e-5), *norms])

    with backend.adopt(nn.Module())():
        ours = run()
    assert error(ours, run()) < 1e-5


def test_activations_rope_and_products(backend):
    x, offsets, freqs = 4 * normal(3, 2, 5, 24), mx.array([0, 900, 7]), 10 ** mx.linspace(0, 3, 12)
    conv = nn.Conv1d(24, 24, 4, groups=24)
    conv.bias = normal(24)

    def run():
        turned = [
            mx.fast.rope(x, 16, traditional=False, base=100.0, scale=0.5, offset=offsets),
            mx.fast.rope(x, 24, traditional=True, base=None, scale=1.0, offset=3, freqs=freqs),
        ]
        products = [x @ x[0, 0].T, x @ x[:1].swapaxes(-1, -2), conv(x[:, 0])]
        return [nn.silu(x), mx.sigmoid(x), mx.tanh(x), *turned, *products]

    expected = run()
    with backend.adopt(conv)():
        assert max(map(error, run(), expected)) < 2e-4


@pytest.mark.parametrize(("heads", "width", "groups"), [(4, 32, 2), (3, 7, 1)])
def test_recurrences(backend, heads, width, groups):
    x, (b, c), gates = (
        normal(1, 41, heads, width),
        0.3 * normal(2, 1, 41, groups, 20),
        normal(2, 1, 41, heads),
    )
    a_log, skip, bias = normal(3, heads)

    def mamba(rows, state):
        return ssm.ssm_update(
            x[rows], a_log, b[rows], c[rows], skip, gates[0][rows], bias, state, (0.05, 1.5)
        )

    def delta(rows, state):
        return gated_delta.gated_delta_update(
            c[rows], b[rows], x[rows], *(one[rows] for one in gates), a_log, bias, state
        )

    def run(step, cuts):
        state, outputs = None, []
        for start, end in pairwise([0, *cuts, 41]):
            y, state = step((slice(None), slice(start, end)), state)
            outputs.append(y)
        return mx.concatenate(outputs, axis=1)

    for step in (mamba, delta):
        expected = run(step, [])
        with backend.adopt(nn.Module())():
            whole = run(step, [])
            assert same(run(step, [1, 3, 4, 24]), whole)
        assert 0 < error(whole, expected) < 1e-4


@pytest.mark.parametrize("mode", [None, "affine", "mxfp4"])
@pytest.mark.parametrize("kind", [SwitchGLU, SwitchMLP])
def test_experts_of_any_activation(backend, kind, mode):
    experts = kind(
        64, 96, 5, bias=True, **({"activation": SwigluOAI(limit=0.5)} if kind is SwitchGLU else {})
    )
    experts.update(tree_map(lambda weight: 0.2 * normal(*weight.shape), experts.parameters()))
    if mode:
        nn.quantize(experts, 32, 4, mode=mode)
    x, chosen = normal(200, 1, 64), mx.random.randint(0, 5, (200, 1, 3))
    expected = experts(x[:30], chosen[:30])
    with backend.adopt(experts)():
        whole = experts(x, chosen)
        assert same(experts(x[7:9], chosen[7:9]), whole[7:9])
    assert error(whole[:30], expected) < (0.04 if mode else 1e-5)
    assert not backend.fallbacks


def test_the_context_puts_everything_back_and_other_layers_are_named(backend):
    before = mx.fast.rms_norm, nn.gelu
    with pytest.raises(KeyError), backend.adopt(nn.Sequential(nn.Conv2d(3, 4, 3)))():
        raise KeyError
    assert (mx.fast.rms_norm, nn.gelu) == before
    [sentence] = backend.fallbacks
    assert sentence.endswith("the CPU kernels do not cover Conv2d layers, which run on stock MLX")
