"""The ranks of a split model, with queues for the network: whatever one worker does, they do to the bit."""

import gc

import mlx.core as mx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.engines.backends.stock import StockBackend
from paceline.engines.messages import Sampling, Sparse
from paceline.engines.models.base import LoadError
from paceline.engines.models.loading import load_target
from paceline.engines.split.ownership import Ownership
from paceline.engines.split.sharing import Room, choose_layers
from tests.engines.harness import Rig, around_image, coach, picture, prompt, request
from tests.support import architectures, heads, vision
from tests.support.rounding import steady_dtype
from tests.support.split import split_rig
from tests.support.sweep import served_logits, split_error

SAMPLED = {"top_logprobs": 1, "sampling": Sampling(seed=1, temperature=0.7)}
THREE = (1, 1, 1)


@pytest.fixture(scope="module")
def sliding(tmp_path_factory):
    folder = tmp_path_factory.mktemp("split") / "sliding"
    return architectures.write("gemma3_text", folder, steady_dtype(), sliding_window=300)


def together(rig, asked):
    answers = [rig.submit(one) for one in asked]
    rig.finish()
    return answers


def assert_same(answers, expected):
    assert [(one.tokens, one.logprobs) for one in answers] == [(one.tokens, one.logprobs) for one in expected]


# Shared keys and inputs for each layer; picked keys; a list that layers add to; a forward for each sequence;
# layers that evaluate; keys that are read between layers.
@pytest.mark.parametrize("name", ["gemma4_text", "hy_v4", "kimi_k3", "llama4", "dbrx", "afm7"])
def test_a_family_that_passes_more_than_rows_gives_one_machines_logits(tmp_path, name):
    mx.disable_compile()  # on a CPU it would run a C++ compiler for every activation function
    try:
        folder = architectures.write(name, tmp_path / name)
        assert split_error(folder, served_logits(load_target(folder, StockBackend()))) < 2e-3
    finally:
        mx.enable_compile()


def test_no_cut_parts_layers_that_share_keys_and_a_node_needs_no_embeddings(tmp_path):
    kinds = ["sliding_attention", "full_attention"] * 4
    changes = {"num_hidden_layers": 8, "num_kv_shared_layers": 2, "layer_types": kinds}
    ownership = Ownership(architectures.write("gemma4_text", tmp_path, **changes))
    assert ownership.flow.cuts == [1, 2, 3, 4]  # the last two read the keys of layers 4 and 5
    names = ownership.names(range(2))
    assert {name.split(".layers.")[1][0] for name in names if ".layers." in name} == {"0", "1"}
    assert not [name for name in names if "embed" in name]


def test_a_model_that_runs_its_layers_twice_is_refused(tmp_path):
    with pytest.raises(LoadError, match=r"cannot be split over machines: .* once, in order"):
        Ownership(architectures.write("nanbeige", tmp_path))


@pytest.mark.parametrize("free", [(1, 1), THREE])
@pytest.mark.parametrize("kind", ["llama", "sliding", "hybrid"])
def test_drafted_and_batched_answers_are_one_workers(steady, sliding, kind, free):
    model = sliding if kind == "sliding" else getattr(steady, kind)
    asked = [
        request(prompt(700, 1), 20, **SAMPLED),
        request(prompt(30, 2), 20, top_logprobs=1),
        request(prompt(20, 3), 12, grammar='start: "one two three four" /[a-z]+/', **SAMPLED),
    ]
    expected = [*map(Rig(model, draft_tokens=0).run, asked)]
    rig = split_rig(model, steady.dflash(model), free=free, draft_tokens=3, off=["lookup"])
    assert len(rig.network.followers) == len(free) - 1 and rig.ready.fallbacks == ()
    drafter = coach(rig)
    for one, answer in zip(asked, expected, strict=True):
        drafter.teach(one, answer)
    cold, warm = together(rig, asked), together(rig, asked)
    assert_same(cold, expected)
    assert_same(warm, expected)
    assert 0 < cold[0].accepted("dflash") < cold[0].drafted("dflash") and warm[0].cached == 699


def test_quantised_weights_and_keys_and_a_sparse_prompt(steady):
    settings = {"quantize": 8, "kv_bits": 8, "draft_tokens": 0}
    sparse = Sparse(keep=0.5, threshold=0, kept=((0, 20), (50, 80)))
    asked = [request(prompt(80), 6, top_logprobs=1, sparse=one) for one in (None, sparse)]
    assert_same(
        together(split_rig(steady.llama, **settings), asked), [*map(Rig(steady.llama, **settings).run, asked)]
    )


def test_a_drafter_sees_the_hidden_states_of_every_machine(steady):
    def drafts(make, drafter, **more):
        rig = make(steady.hybrid, drafter, draft_tokens=3, **more)
        own = coach(rig)
        own.answers[prompt(20)[0]] = (20, [])
        rig.run(request(prompt(20), 8))
        return own.own

    for drafter in (steady.dflash(steady.hybrid), steady.mtp(steady.hybrid)):
        assert drafts(split_rig, drafter, free=THREE) == drafts(Rig, drafter) != {}


def test_gemmas_assistant_finds_the_keys_that_it_reads(tmp_path):
    target, folder = heads.write_assistant(tmp_path)
    rig = split_rig(target, folder, draft_tokens=3)
    answer = rig.run(one := request(prompt(30), 8))
    assert rig.ready.fallbacks == () and answer.drafted() and answer.tokens == Rig(target).run(one).tokens


@pytest.mark.parametrize(
    "kind", ["qwen3_vl", "gemma3"]
)  # rows added to layers and M-RoPE; rows that see ahead
def test_images(tmp_path, kind):
    model = vision.write(tmp_path, kind)
    whole, rig = Rig(model), split_rig(model, free=THREE)
    token = whole.ready.image_token
    tokens = around_image([1, 2], [3]) if kind == "qwen3_vl" else [1, 2, token, 3]
    asked = [request(tokens, 6, images=[picture(colour)], top_logprobs=1) for colour in ("red", "blue")]
    expected = [*map(whole.run, asked)]
    assert expected[0].logprobs != expected[1].logprobs and rig.network.followers
    assert_same(together(rig, asked), expected)


def test_every_machine_has_a_chunk_of_a_long_prompt_and_a_cancel_keeps_them(steady):
    rig = split_rig(steady.hybrid, free=THREE, off=["lookup"], caution=3)
    one = request(prompt(900), 4, marks=(500,), top_logprobs=1)
    rig.submit(one)
    rig.scheduler.step()
    state, team = rig.scheduler.state(one.id).target, rig.engine.target.pipeline.team
    rig.network.pump()
    ahead = rig.network.followers[0]._states[state.number].length
    assert state.length < 100 and ahead == 3 * state.length
    rig.until(lambda: state.length > 550)
    rig.scheduler.cancel(one.id)
    assert all(member.passed == team.launched for member in team.members)
    again = request([*prompt(500), *prompt(50, 1)], 4, top_logprobs=1)
    answer = rig.run(again)
    assert answer.cached == 500
    assert_same([answer], [Rig(steady.hybrid).run(again)])


@pytest.mark.parametrize("kind", ["sliding", "hybrid"])
def test_each_machine_keeps_its_part_on_its_own_disk_and_one_that_lost_it_is_a_miss(
    steady, sliding, tmp_path, kind
):
    model, one = sliding if kind == "sliding" else steady.hybrid, request(prompt(900), 4, top_logprobs=1)
    expected = Rig(model).run(one)

    def cached():
        rig = split_rig(model, off=["lookup"], disk_cache_dir=str(tmp_path / "cache"))
        assert_same([answer := rig.run(one)], [expected])
        rig.network.pump()
        for disk in (rig.engine.cache.disk, rig.network.followers[0].disk):
            disk.wait()
        return answer.cached

    assert [cached(), cached()] == [0, 899]
    for file in tmp_path.glob("cache-node1/*/*"):
        file.write_bytes(file.read_bytes()[:-1])
    assert [cached(), cached()] == [0, 899]


@settings(max_examples=6)
@given(
    st.lists(st.lists(st.sampled_from([(3, 1), (330, 2), (560, 3)]), min_size=1, max_size=2), max_size=4),
    st.sampled_from([1, 400_000, 10**8]),
)
def test_nodes_hold_no_more_than_the_cache_does_whatever_the_history(sliding, histories, budget):
    rig, cold = split_rig(sliding, off=["lookup"], prefix_cache_bytes=budget), Rig(sliding)
    for parts in histories:
        one = request([token for part in parts for token in prompt(*part)], 3, top_logprobs=1)
        assert_same([rig.run(one)], [cold.run(one)])
    gc.collect()
    rig.engine.target.pipeline.team.flush()
    rig.network.pump()
    node, memory = rig.network.followers[0], rig.engine.cache.memory
    assert (len(node._held), len(node._states)) == (len(memory.entries), len(memory.spares))
    assert sum(array.nbytes for held in node._held.values() for array in held) <= memory.nbytes <= budget


def test_layers_go_by_free_memory():
    sizes = [10] * 12
    shared = choose_layers([Room(300, 0), Room(100, 0), Room(200, 0)], range(1, 12), sizes, sizes)
    assert [len(one) for one in shared] == [6, 2, 4]
    assert choose_layers([Room(5, 0), Room(200, 50)], range(1, 12), sizes, sizes) == [range(0), range(12)]
    assert choose_layers([Room(70, 0), Room(70, 0)], [4], sizes, sizes) is None


@given(
    st.lists(st.integers(1, 9), min_size=2, max_size=6),
    st.sets(st.integers(1, 5)),
    st.lists(st.integers(1, 30), min_size=2, max_size=2),
)
def test_a_share_is_found_whenever_there_is_one(sizes, cuts, free):
    cuts = sorted(cut for cut in cuts if cut < len(sizes))
    shared = choose_layers([Room(size, 0) for size in free], cuts, sizes, sizes)
    fitting = [cut for cut in (0, *cuts) if sum(sizes[:cut]) <= free[0] and sum(sizes[cut:]) <= free[1]]
    assert (shared is None) == (not fitting)
    if shared:
        assert shared[0].stop == shared[1].start and shared[1].start in (
            [one for one in fitting if one] or [0]
        )
