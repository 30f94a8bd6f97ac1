"""Lookup and a drafter in one draft."""

from hypothesis import given
from hypothesis import strategies as st

from paceline.engines.drafters.lookup import Lookup
from paceline.engines.governor import Draft
from paceline.engines.governor.splice import credit, splice
from tests.engines.harness import Rig, coach, request


def spliced(text, tokens, confidence, most=63):
    lookup = Lookup(text, None)
    drafted = Draft("dflash", tokens, confidence)
    return splice(
        drafted, lookup.propose(), lookup.propose, lambda draft, at: draft.confidence[at], most
    ).tokens


def test_lookup_goes_on_from_a_drafters_tokens():
    earlier = list(range(10, 40))
    assert spliced([*earlier, 1, 2], earlier[:12], [0.99] * 12)[:20] == earlier[:20]


def test_a_drafter_goes_on_where_a_match_is_in_doubt():
    shared = list(range(10, 50))
    text = [*shared, 1, 100, *shared, 2, 101, *shared, 3, 102, *shared[:-3]]
    unsure, sure = [0.2] * 3, [0.99] * 2
    assert spliced(text, [0, 0, 0, 4, 5], unsure + sure) == [*shared[-3:], 4, 5]


def test_tokens_are_credited_to_who_proposed_them():
    lookup = Lookup([*range(10, 60), *range(10, 50)], None)

    def credited(tokens, confidence):
        draft = Draft("mtp", tokens, confidence)
        return credit(
            splice(draft, lookup.propose(), lookup.propose, lambda one, at: one.confidence[at], 4), 4
        )

    assert credited([1, 2], [0.1, 0.1]) == "lookup"
    assert credited([50, 51, 52, 53], [0.9] * 4) == "mtp"
    assert credited([12], [0.999]) == "mtp+lookup"


@given(
    st.lists(st.integers(0, 3), min_size=1, max_size=40),
    st.lists(st.tuples(st.integers(0, 5), st.floats(0, 1)), min_size=1, max_size=15),
    st.integers(1, 63),
)
def test_every_token_comes_from_one_of_the_two(text, drafted, most):
    own = [token for token, _ in drafted]
    tokens = spliced(text, own, [chance for _, chance in drafted], most)
    assert 0 < len(tokens) <= most
    assert all(token in (*own[at : at + 1], *text, *tokens[:at]) for at, token in enumerate(tokens))


def test_spliced_drafts_leave_the_answer_as_it_was(steady):
    looping = [1, *range(60, 75), *range(60, 70)]
    plain = Rig(steady.hybrid).run(request(looping, 60))
    for drafter in (steady.dflash(steady.hybrid), steady.mtp(steady.hybrid), steady.llama):
        rig = Rig(steady.hybrid, drafter, off=())
        coached = coach(rig)
        coached.teach(request(looping), plain)
        answers = [rig.run(request(looping, 60)) for _ in range(3)]
        assert [answer.tokens for answer in answers] == [plain.tokens] * 3
        assert any(rates.source.endswith("+lookup") for rates in rig.engine.policy.learnt().rates)
