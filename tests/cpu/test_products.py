"""Matrix products against stock MLX."""

import mlx.core as mx
import pytest
from mlx import nn

from paceline.engines.backends.cpu import load_backend, matmul
from paceline.engines.backends.cpu.device import open_device
from tests.cpu.layers import error, linear, normal, same

REALS = [mx.bfloat16, mx.float16, mx.float32]


def check_linear(backend, layer, depth, tolerance):
    x = normal(137, depth)
    ours = backend.linear(layer)
    whole = ours(x)
    assert error(whole, layer(x)) < tolerance
    for size in (1, 2, 3, 4, 5, 6, 7, 8, 9, 21):
        assert same(ours(x[size : 2 * size]), whole[size : 2 * size])
    assert not backend.fallbacks


@pytest.mark.parametrize("dtype", REALS, ids=str)
def test_plain_weights_of_odd_shapes(backend, dtype):
    for depth, columns in [(7, 9), (67, 45), (128, 96), (130, 33)]:
        layer = linear(depth, columns, dtype, bias=columns % 2 == 1)
        check_linear(backend, layer, depth, 8e-3 if dtype == mx.bfloat16 else 1e-5)


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_quantised_weights(backend, bits):
    for dtype, group, columns in zip(REALS, (64, 128, 32), (45, 64, 19), strict=True):
        check_linear(
            backend, linear(3 * group, columns, dtype, bits, group, bias=group == 64), 3 * group, 0.015
        )


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_quantised_weights_are_held_exactly_and_at_their_own_size(backend, bits):
    for group in (32, 64, 128):
        table = nn.Embedding(64, 384).to_quantized(group, bits)
        rows, size = table(mx.arange(64)), sum(one.nbytes for one in table.parameters().values())
        backend.adopt(table)
        assert error(table(mx.arange(64)), rows) < 1e-6
        assert table.matrix.nbytes == size


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_the_largest_codes_do_not_saturate(backend, bits):
    layer = linear(128, 16, bits=bits, group=64)
    layer.weight = mx.full(layer.weight.shape, 0xFFFFFFFF, mx.uint32)
    x = mx.stack([mx.ones(128), -mx.ones(128), mx.zeros(128)])
    assert error(backend.linear(layer)(x), layer(x)) < 1e-5


def test_rows_may_be_scattered_or_of_another_type(backend):
    ours, x = backend.linear(linear(40, 7)), normal(40, 3, 5).astype(mx.bfloat16).astype(mx.float32).T
    expected = ours(mx.contiguous(x))
    assert expected.shape == (5, 3, 7)
    assert same(ours(x), expected)
    assert same(ours(x.astype(mx.bfloat16)), expected)
    assert same(ours(x[::-2]), expected[::-2])
    assert ours(x[:0]).tolist() == []
    with pytest.raises(ValueError, match="expected rows of 40 numbers, not 39"):
        ours(x[..., :39])


@pytest.mark.parametrize("bits", [None, 3, 4, 8])
def test_a_tied_embedding_is_packed_once(backend, bits):
    for dtype in REALS:
        table = nn.Embedding(77, 128)
        table.set_dtype(dtype)
        table = table.to_quantized(64, bits) if bits else table
        tokens, x = mx.array([0, 76, 33, 33]), normal(3, 128)
        rows, logits, size = (
            table(tokens),
            table.as_linear(x),
            sum(one.nbytes for one in table.parameters().values()),
        )
        backend.adopt(table)
        assert error(table(tokens), rows) < (0.01 if bits else 1e-9)
        assert error(table.as_linear(x), logits) < 0.015
        assert table.matrix.nbytes < 1.7 * size and not table.parameters()


def test_mxfp4(backend):
    layer = linear(96, 45, mx.bfloat16, 4, bias=True, mode="mxfp4")
    check_linear(backend, layer, 96, 0.015)
    layer.weight = mx.full(layer.weight.shape, 0x77777777, mx.uint32)  # the largest codes must not saturate
    x = mx.stack([mx.ones(96), -mx.ones(96)])
    assert error(backend.linear(layer)(x), layer(x)) < 1e-5
    table = nn.Embedding(77, 64).to_quantized(32, 4, "mxfp4")
    rows = table(mx.arange(77))
    backend.adopt(table)
    assert same(table(mx.arange(77)), rows)


def test_every_instruction_set_rounds_as_closely_as_stock(backend, stock):
    weight, cuts = normal(21, 384).astype(mx.float16), mx.array([[0, 0], [0.5, 0], [0, 0.5], [0.3, 0.3]])
    for group, bits in [(32, 3), (64, 4), (128, 6), (64, 8)]:
        ours, theirs = (
            mx.dequantize(*one.quantize(weight, group, bits), group, bits) for one in (backend, stock)
        )
        assert mx.mean(ours == theirs) > 0.9
    given = normal(2, 32, 21), 0.1 * normal(2, 32, 32), mx.square(normal(2, 32)), cuts.astype(mx.float16), 4
    for ours, theirs in zip(backend.compensate(*given), stock.compensate(*given), strict=True):
        assert mx.mean(mx.isclose(ours, theirs, rtol=1e-3)) > 0.9


def test_other_quantisations_run_on_stock_and_are_named():
    backend, layer, x = load_backend(), linear(64, 8, mx.bfloat16, 8, mode="mxfp8"), normal(2, 64)
    blocks = [backend.linear(layer), backend.linear(layer)]
    assert same(blocks[0](x), layer(x))
    assert len(backend.fallbacks) == 1 and "mxfp8 quantisation" in backend.fallbacks[0]
    assert backend.settle(blocks[0]) == layer.weight.nbytes + layer.scales.nbytes


@pytest.mark.parametrize("exact", [False, True])
def test_matmul_of_every_layout(isa, exact):
    pairs = [
        (normal(70, 301), normal(301, 75)),
        (normal(301, 70).T, normal(75, 301).T),
        (normal(2, 9, 3, 41).swapaxes(1, 2), normal(2, 3, 35, 41).swapaxes(2, 3)),
        (normal(20, 66)[::2, ::-2], normal(66, 80)[::2, ::2]),
        (normal(3, 4500), normal(4500, 40)),
        (mx.broadcast_to(normal(1, 1), (20, 20)), normal(20, 33)),
    ]
    for a, b in pairs:
        assert error(open_device(3).matmul(a, b, exact), a @ b) < (1e-5 if exact else 6e-3)
    assert same(open_device(3).matmul(normal(2, 0), normal(0, 3), exact), mx.zeros((2, 3)))


@pytest.mark.parametrize(
    "shapes", [[(9, 33), (33, 21)], [(2, 9, 33), (33, 21)], [(2, 3, 9, 5), (2, 1, 5, 7)]]
)
def test_matmul_has_stock_gradients(shapes):
    a, b = (normal(*shape) for shape in shapes)

    def gradients(product):
        return mx.grad(lambda a, b: mx.sin(product(a, b)).sum(), (0, 1))(a, b)

    for ours, expected in zip(
        gradients(lambda a, b: matmul(a, b, exact=True)), gradients(mx.matmul), strict=True
    ):
        assert error(ours, expected) < 1e-4
