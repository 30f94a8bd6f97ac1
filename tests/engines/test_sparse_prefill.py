"""Sparse prefill: a small model picks chunks, and the target reads them at their own positions."""

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model
from msgspec.structs import replace

from paceline.engines.backends.hooks import replaced
from paceline.engines.loop import importance
from paceline.engines.messages import Prefilled, Sparse
from tests.engines.harness import Rig, prompt, request
from tests.engines.test_draft_model import tokens_read, variant
from tests.engines.test_families import uncompiled as uncompiled
from tests.support import architectures

SPARSE = Sparse(keep=0.25, threshold=600, whole=((100, 130),))


@pytest.fixture(scope="module")
def rig(steady):
    return Rig(steady.hybrid, steady.llama, draft_tokens=2, off=["lookup"])


def places(answer):
    return [place for start, end in answer.started.kept for place in range(start, end)]


def test_the_target_reads_the_chunks_at_their_own_positions(float32):
    """The library is told of each gap by moving its cache's RoPE on."""
    tokens, kept = prompt(300), ((0, 20), (64, 96), (250, 300))
    model = load_model(float32.llama)[0]
    caches, skipped = make_prompt_cache(model), 0
    for layer in model.layers:
        layer.self_attn.rope = lambda x, offset, own=layer.self_attn.rope: own(x, offset=offset + skipped)
    for start, end in kept:
        skipped = start - caches[0].offset
        logits = model(mx.array([tokens[start:end]]), cache=caches)[0, -1]
    expected = []
    for _ in range(3):
        expected.append(float((logits - mx.logsumexp(logits)).max()))
        logits = model(logits.argmax()[None, None], cache=caches)[0, -1]

    for off, error in ((["cpu-kernels"], 1e-3), ([], 0.05)):
        rig = Rig(float32.llama, off=off)
        answer = rig.run(request(tokens, 3, top_logprobs=0, sparse=replace(SPARSE, kept=kept)))
        assert [one.logprob for one in answer.rounds[0].logprobs] == pytest.approx(expected[:1], abs=error)
        assert answer.rounds[-1].logprobs[-1].logprob == pytest.approx(expected[-1], abs=error)
    closed = rig.run(request([tokens[place] for place in places(answer)], 1, top_logprobs=0))
    assert closed.rounds[0].logprobs[0].logprob != pytest.approx(expected[0], abs=0.05)


def test_a_tokens_importance_is_the_attention_that_the_answers_beginning_gives_it(float32):
    tokens, model, shares = prompt(90), load_model(float32.llama)[0], []
    plain = mx.fast.scaled_dot_product_attention

    def attend(queries, keys, values, scale, **rest):
        shares.append(mx.softmax(scale * queries[0, :, -1:] @ keys[0, :, :90].swapaxes(1, 2), axis=-1)[:, 0])
        return plain(queries, keys, values, scale=scale, **rest)

    with replaced([(mx.fast, "scaled_dot_product_attention", attend)]):
        caches, given = make_prompt_cache(model), mx.array([tokens])
        for _ in range(steps := importance.LOOKAHEAD + 1):
            given = model(given, cache=caches)[:, -1:].argmax(axis=-1)
    smooth = np.apply_along_axis(
        np.convolve, -1, np.array(shares).reshape(steps, -1, 90), np.ones(13), "same"
    )

    work = importance.importance(
        Rig(float32.qwen3, float32.llama, off=["cpu-kernels"]).engine.scorer, tokens, 10, lambda: 32
    )
    with pytest.raises(StopIteration) as done:
        while True:
            next(work)
    np.testing.assert_allclose(done.value.value, smooth.max(axis=1).mean(axis=0)[:80], rtol=0.03)


def test_sparse_state_serves_only_the_same_choice(rig, steady):
    whole = request(prompt(1500, 1), 10, top_logprobs=0, marks=(1490,), progress=True)
    one = replace(whole, sparse=SPARSE)
    first, sizes = rig.run(one), tokens_read(rig)
    assert {*range(32), *range(100, 130), *range(988, 1500)} <= {*places(first)}
    assert first.started.skipped_tokens == (27 - 7) * 32 and first.started.prompt_tokens == 1500
    assert [event.done for event in rig.events if isinstance(event, Prefilled)][-1] == 1500
    assert first.drafted("draft-model")

    again = rig.run(one)
    assert (again.logprobs, again.started.kept) == (first.logprobs, first.started.kept)
    assert again.cached > 800 and sum(sizes) < 100
    rest = Rig(steady.hybrid).run(
        replace(one, generated=first.tokens[:4], sparse=replace(SPARSE, kept=first.started.kept))
    )
    assert rest.tokens == first.tokens[4:]

    thinned = request([whole.prompt[place] for place in places(first)], 1)
    assert rig.run(thinned).cached <= first.started.kept[0][1]
    dense = rig.run(whole)
    assert dense.cached <= first.started.kept[0][1] and dense.started.kept is None
    assert dense.logprobs == Rig(steady.hybrid).run(whole).logprobs != first.logprobs
    assert rig.run(one).started.skipped_tokens == 0  # the cache now has all of it


def test_answers_go_on_while_a_prompt_is_scored_and_it_can_be_cancelled(rig):
    other = rig.submit(request(prompt(9, 2), 200))
    rig.until(lambda: other.tokens)
    waiting = rig.submit(one := request(prompt(1200, 3), sparse=SPARSE))
    rig.until(lambda: len(other.rounds) > 4)
    assert waiting.started is None
    for name in (one.id, other.started.id):
        rig.scheduler.cancel(name)
    assert not rig.scheduler.busy


def test_a_prompt_beyond_the_small_models_context_is_scored_in_parts(tiny, tmp_path):
    short = variant(tiny.llama, tmp_path / "short", max_position_embeddings=400)
    rig = Rig(tiny.qwen3, short, draft_tokens=0, sparse_prefill=True, max_context=1310)
    assert (rig.ready.engine, rig.ready.fallbacks) == ("plain", ())
    answer = rig.run(request(prompt(1300), 99, sparse=SPARSE))
    assert answer.started.skipped_tokens > 400 and len(answer.tokens) == 10


def test_without_a_small_model_it_is_refused_aloud(tiny):
    rig, one = Rig(tiny.llama, sparse_prefill=True), request(prompt(700), 1, sparse=SPARSE)
    assert "sparse_prefill has no effect" in rig.ready.fallbacks[0]
    assert rig.run(one).started.skipped_tokens == 0
    assert "needs a smaller model" in rig.run(replace(one, sparse=replace(SPARSE, required=True))).end.message
    off = Rig(tiny.llama, tiny.qwen3, off=["sparse-prefill"])
    assert off.run(replace(one, sparse=replace(SPARSE, required=True))).started.skipped_tokens == 0


def test_a_profile_or_a_switch_that_leaves_nothing_to_score_is_named(tiny):
    for off, required in (([], False), (["draft-model"], True)):
        rig = Rig(tiny.llama, off=off)
        assert rig.run(request(prompt(9), 1, sparse=replace(SPARSE, required=required))).tokens
        assert "prompts are read whole" in rig.notices[0]


def test_at_a_fixed_width_it_scores_and_another_drafter_drafts(tiny):
    rig = Rig(tiny.llama, tiny.qwen3, tiny.dflash(tiny.llama), draft_tokens=2, sparse_prefill=True)
    assert (rig.ready.engine, rig.ready.fallbacks) == ("dflash", ())
    answer = rig.run(request(prompt(900), 4, sparse=SPARSE))
    assert answer.started.skipped_tokens and answer.drafted("dflash")
    refused = rig.submit(request([2**30] * 900, sparse=SPARSE))
    assert "holds token" in refused.end.message


@pytest.mark.parametrize("family", ["bailing_moe_linear", "minimax_m3"])
def test_a_model_that_reads_positions_in_its_own_way_resumes_in_other_chunks(tmp_path, family):
    rig = Rig(architectures.write(family, tmp_path))
    one = request(prompt(120), 4, top_logprobs=0, sparse=replace(SPARSE, kept=((0, 9), (40, 50), (100, 120))))
    first = rig.run(one)
    rig.scheduler._chunks._most = 7
    rest = rig.run(replace(one, generated=first.tokens[:3]))
    last, again = (answer.rounds[-1].logprobs[-1].logprob for answer in (first, rest))
    assert again == pytest.approx(last, abs=0.02)


def test_what_the_disk_has_whole_is_not_thinned_after_a_restart(tiny, tmp_path):
    whole, other = request(prompt(1300, 4), 1), request(prompt(1300, 5), 1, sparse=SPARSE)
    runs = []
    for asked in (whole, replace(whole, sparse=SPARSE)):
        rig = Rig(tiny.llama, tiny.qwen3, off=["lookup"], draft_tokens=0, disk_cache_dir=str(tmp_path))
        runs.append((rig.run(asked), rig.run(other)))
        rig.engine.cache.disk.wait()
    (_, thinned), (warm, again) = runs
    assert (warm.cached, warm.started.skipped_tokens) == (1299, 0)
    assert again.started.kept == thinned.started.kept
    assert again.cached == 1299 - again.started.skipped_tokens < 1000
    assert rig.run(replace(other, sparse=None)).cached == thinned.started.kept[0][1]


def test_a_prefix_from_which_a_recurrence_cannot_resume_is_thinned(rig):
    document = prompt(1300, 6)
    rig.run(request([*document, *prompt(40, 7)], 1))
    assert rig.run(request([*document, *prompt(40, 8)], 1, sparse=SPARSE)).started.skipped_tokens
