from hypothesis import given
from hypothesis import strategies as st

from paceline.engines.drafters.lookup import LONGEST_DRAFT, Answers, Lookup
from tests.engines.harness import Rig, request

TOKENS = st.sampled_from([0, 1, 0xD800, 248_319])


def longest_by_hand(tokens):
    sizes = range(1, len(tokens))
    found = [
        size for size in sizes for at in range(len(tokens) - size) if tokens[at : at + size] == tokens[-size:]
    ]
    return max(found, default=0)


@given(st.lists(st.lists(TOKENS, min_size=1, max_size=4), min_size=1, max_size=14))
def test_always_follows_a_longest_match(rounds):
    tokens, lookup = list(rounds[0]), Lookup(rounds[0], None)
    for more in rounds[1:]:
        tokens += more
        lookup.extend(more)
        draft, size = lookup.propose(), longest_by_hand(tokens)
        assert (draft.match if draft else 0) == size
        if draft:
            wanted = [*tokens[-size:], draft.tokens[0]]
            assert any(tokens[at : at + size + 1] == wanted for at in range(len(tokens)))


def test_a_repetition_is_drafted_past_the_present():
    assert Lookup([9, 1, 2, 1, 2], None).propose().tokens == ([1, 2] * 40)[:LONGEST_DRAFT]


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
    for _ in range(300):
        answers.add("x" * 1000)
    assert len(answers.text) <= 2**16


def test_a_repeated_request_is_drafted_unless_it_opts_out(tiny):
    rig = Rig(tiny.llama, off=(), draft_tokens=7)
    private = rig.run(request(reuse=False))
    first, second, third = rig.run(request()), rig.run(request()), rig.run(request(reuse=False))
    assert private.tokens == first.tokens == second.tokens == third.tokens
    assert second.accepted("lookup") >= 20
    assert first.accepted() == third.accepted() < 10
    assert first.cached == third.cached == 0
