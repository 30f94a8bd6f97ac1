"""Attention and its cache. A page holds 256 tokens, so these cross pages."""

from dataclasses import replace

import mlx.core as mx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.config.packing import kv_widths
from paceline.engines.backends.cpu import load_backend
from paceline.engines.backends.protocol import Heads, Rope, Rows, Span
from tests.cpu.layers import attend, attention_parts, error, normal, same

KINDS = {
    "grouped": {},
    "one head": {"heads": 1, "kv_heads": 1, "head_dim": 18, "pairs": 9},
    "gated": {"heads": 2, "kv_heads": 1, "head_dim": 96, "pairs": 12, "gated": True, "head_norms": True},
    "yarn": {"heads": 2, "pairs": 16, "rope": {"interleaved": True, "scale": 1.2}},
    "window": {"heads": 2, "window": 37},
    "sinks": {"sinks": True, "window": 37},
    "blocks": {"heads": 2, "causal": False},
    "blocks in a window": {"heads": 2, "causal": False, "window": 9},
}


@pytest.mark.parametrize("kind", KINDS)
def test_matches_stock(backend, stock, kind):
    parts, x, sizes = attention_parts(**KINDS[kind]), normal(300, 52), [1, 130, 120, 8, 1, 40]
    assert error(attend(backend.attention(parts), x, sizes), attend(stock.attention(parts), x, sizes)) < 0.04


@pytest.mark.parametrize("bits", [8, 4, (4, 5), (5, 6), (6, 16), (16, 8)], ids=str)
def test_a_quantised_cache_is_as_close_as_stock_and_as_small(backend, stock, bits):
    plain, x = attention_parts(heads=4, head_dim=96), normal(280, 52)
    parts = replace(plain, kv_bits=bits)
    exact = attend(backend.attention(plain), x, [280])
    ours = backend.attention(parts)
    theirs = attend(stock.attention(parts), x, [280])
    assert error(attend(ours, x, [280]), exact) < 1.5 * error(theirs, exact)
    assert ours.token_bytes == 2 * 96 * sum(min(each + 1, 16) for each in kv_widths(bits)) // 8 + 2 * 4


@pytest.mark.parametrize("size", [1e-4, 1, 1e4])
def test_large_channels_and_any_size_of_value_keep_their_precision(backend, size):
    heads, rows = Heads(2, 1, 64, 64, 0.125), Rows([Span(0, 300, 0)])
    q, k, v = normal(300, 2, 1, 64), normal(300, 1, 1, 64), normal(300, 1, 1, 64) * size
    k[..., 5] += 200  # as a bias gives Qwen2's keys
    v[0] *= 100
    expected = mx.fast.scaled_dot_product_attention(
        *(x.swapaxes(0, 2) for x in (q, k, v)), scale=0.125, mask="causal"
    )
    assert (
        error(
            backend.attend(heads, q, [k, v], rows, [backend.new_cache(heads, None)]), expected.swapaxes(0, 2)
        )
        < 0.01
    )


def test_grids_match_stock(backend, stock):
    x, grid = normal(30, 2, 1, 48), mx.random.randint(0, 50, (3, 21))
    rows = Rows([Span(0, 9, 25), Span(9, 21, 8, grid)], mx.arange(20) % 3)
    for interleaved in (False, True):
        rope = Rope(1000.0 ** (-mx.arange(20) / 20), interleaved)
        assert error(backend.rotate(x, rope, rows), stock.rotate(x, rope, rows)) < 1e-5


@pytest.mark.parametrize("mutual", [None, "all"])
@pytest.mark.parametrize(("count", "key_dim", "value_dim"), [(4, 40, 24), (128, 576, 512)])
def test_attention_alone(backend, stock, mutual, count, key_dim, value_dim):
    heads, rows = (
        Heads(count, 1, key_dim, value_dim, key_dim**-0.5),
        Rows([Span(0, 2, 0), Span(2, 5, 0, None, mutual)]),
    )
    q, k, v = normal(7, count, 1, key_dim), normal(7, 1, 1, key_dim), normal(7, 1, 1, value_dim)
    own = (x[2:].swapaxes(0, 2) for x in (q, k, v))
    expected = mx.fast.scaled_dot_product_attention(
        *own, scale=heads.scale, mask=None if mutual else "causal"
    )
    for one in (backend, stock):
        caches = [one.new_cache(heads, None) for _ in rows.spans]
        y = one.attend(heads, q, [k, v], rows, caches)
        assert error(y[2:], expected.swapaxes(0, 2)) < 0.03
        assert same(one.attend(heads, q, [], rows, caches), y)  # as a layer that shares them does


def test_batches_match_stock(backend, stock):
    parts, x = attention_parts(), normal(30, 52)

    def run(block):
        caches = [block.new_cache(), block.new_cache()]
        block.write(x, Rows([Span(0, 25, 0), Span(25, 5, 0)]), caches, normed=True)
        block.write(x[:3], Rows([Span(0, 3, 5)]), caches[1:], normed=False)
        return block(x, Rows([Span(0, 9, 25), Span(9, 21, 8)]), caches, 0.1 * x)

    assert error(run(backend.attention(parts)), run(stock.attention(parts))) < 0.04


@pytest.mark.parametrize(
    "options", [{}, {"window": 300}, *({"kv_bits": bits} for bits in (8, 4, (6, 5), (16, 6)))], ids=str
)
def test_no_split_thread_count_or_restore_changes_a_bit(backend, options):
    parts, x = attention_parts(head_dim=64, **options), normal(800, 52)
    block = backend.attention(parts)
    whole = attend(load_backend(1).attention(parts), x, [800])
    cache = block.new_cache()
    assert same(attend(block, x, [255, 1, 1, 7, 300, 1, 200, 8, 27], cache), whole)

    [first], [second] = cache.read(0, 333), cache.read(301, 800)
    restored = block.new_cache()
    restored.extend([[first[:77]], [first[77:]]])
    restored.extend([[second[32:32]], [second[32:450]]])
    assert restored.length == 751
    assert same(attend(block, x[751:], [49], restored), whole[751:])
    assert same(restored.read(301, 800)[0], second)


@pytest.mark.parametrize("bits", [None, 4, (16, 5)], ids=str)
def test_rolled_back_tokens_leave_no_trace_even_if_not_finite(backend, bits):
    block, x = backend.attention(attention_parts(head_dim=32, pairs=4, kv_bits=bits)), normal(12, 52)
    cache = block.new_cache()
    attend(block, mx.concatenate([x[:5], mx.full((20, 52), mx.nan)]), [25], cache)
    cache.length = 5
    assert same(attend(block, x[5:], [1, 1, 5], cache), attend(block, x, [12])[5:])


def test_a_read_evaluated_after_later_writes_holds_the_earlier_entries():
    block, x = load_backend().attention(attention_parts()), normal(40, 52)
    late, prompt = block.new_cache(), block.new_cache()
    attend(block, x[:20], [20], prompt)
    attend(block, x[:20], [20], late)
    [entries] = late.read(0, 20)
    late.length = 3
    mx.eval(attend(block, x[20:], [20], late))
    assert same(entries, prompt.read(0, 20)[0])


def test_foreign_entries_are_refused():
    cache = load_backend().attention(attention_parts()).new_cache()
    with pytest.raises(ValueError, match="another backend"):
        cache.extend([[normal(3, 2, 40)]])
    with pytest.raises(ValueError, match="a cache of 0"):
        cache.read(0, 1)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(1, 150), st.integers(0, 20), st.booleans()), min_size=1, max_size=8))
def test_any_mix_of_batches_rollbacks_and_queueing_equals_one_pass(steps):
    block = load_backend(3).attention(attention_parts(heads=2, kv_heads=1))
    x, junk = normal(sum(size for size, _, _ in steps), 52), normal(20, 52)
    cache, other, outputs = block.new_cache(), block.new_cache(), []
    for size, rejected, queued in steps:
        at = cache.length
        rows = Rows([Span(0, 3, other.length), Span(3, size + rejected, at)])
        y = block(mx.concatenate([junk[:3], x[at : at + size], junk[:rejected]]), rows, [other, cache], None)
        cache.length = at + size
        outputs.append(y[3 : 3 + size])
        if queued:
            mx.async_eval(y)
    mx.eval(outputs[::-1])
    assert same(mx.concatenate(outputs), attend(block, x, [len(x)]))
