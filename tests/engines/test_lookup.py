from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from paceline.engines.drafters.lookup import LONGEST_DRAFT, STORED_TOKENS, Answers, Lookup
from tests.engines.harness import Rig, request

TOKENS = st.sampled_from([0, 1, 0xD800, 248_319])


def longest_by_hand(tokens):
    sizes = range(1, len(tokens))
    found = [
        size for size in sizes for at in range(len(tokens) - size) if tokens[at : at + size] == tokens[-size:]
    ]
    return max(found, default=0)


@given(st.lists(st.lists(TOKENS, min_size=1, max_size=4), min_size=1, max_size=14))
def test_finds_the_longest_match_and_drafts_what_has_followed(rounds):
    tokens, lookup = list(rounds[0]), Lookup(rounds[0], None)
    for more in rounds[1:]:
        tokens += more
        lookup.extend(more)
        draft, size = lookup.propose(), longest_by_hand(tokens)
        assert (draft.match if draft else 0) == size
        if draft:
            assert (tokens[-1], draft.tokens[0]) in pairwise(tokens)
            assert all(0 < chance <= 1 for chance in draft.confidence)
        assert lookup.propose(more) == Lookup(tokens + more, None).propose()


def test_a_repetition_is_drafted_past_the_present():
    assert Lookup([9, *[1, 2] * 20], None).propose().tokens == ([1, 2] * 40)[:LONGEST_DRAFT]


def test_recalls_an_earlier_answer_up_to_its_end():
    answers = Answers()
    for answer in ([7, 8, 9], [4, 5]):
        earlier = Lookup([answer[0] + 100, 2, 3], answers)
        earlier.extend(answer)
        earlier.remember(3)
    assert Lookup([107, 2, 3], answers).propose().tokens == [7, 8, 9]
    assert Lookup([2, 3], answers).propose().tokens == [4, 5]
    assert Lookup([107, 2, 3], None).propose() is None


def test_the_store_is_bounded():
    answers = Answers()
    answers.add([np.arange(1000, dtype=np.int32)] * 300)
    assert len(answers.tokens) < STORED_TOKENS + 1000
    assert Lookup([5, 6, 7], answers).propose().tokens[:3] == [8, 9, 10]


def test_follows_the_most_frequent_continuation_and_not_the_latest():
    answers = Answers()
    answers.add(np.array([1, 2, 3, *rest], np.int32) for rest in ([4, 7], [4, 8], [4, 8], [5, 9]))
    draft = Lookup([1, 2, 3], answers).propose()
    assert draft.tokens == [4, 8]
    answers.add([np.array([1, 2, 3, 4, 8], np.int32)] * 200)
    assert Lookup([1, 2, 3], answers).propose().confidence[0] > 0.95 > draft.confidence[0]


def test_a_repeated_request_is_drafted_unless_it_opts_out(tiny):
    rig = Rig(tiny.llama, off=(), draft_tokens=7)
    private = rig.run(request(reuse=False))
    first, second, third = rig.run(request()), rig.run(request()), rig.run(request(reuse=False))
    assert private.tokens == first.tokens == second.tokens == third.tokens
    assert second.accepted("lookup") >= 20
    assert first.accepted() == third.accepted() < 10
    assert first.cached == third.cached == 0


def test_a_copy_follows_its_source_past_lookalikes():
    shared = list(range(100, 200))
    text = [token for item in range(20) for token in (*shared, item % 2, 300 + item)]
    copied = text[: 7 * 102 + 101]
    assert Lookup([*text, 999, *copied], None).propose().tokens[0] == 307
