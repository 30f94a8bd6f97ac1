"""The real governor on simulated machines. No test here reads a real clock."""

from itertools import pairwise
from statistics import mean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.engines.governor import GRAMMAR, LOOKUP, Draft, Governor, RequestStats
from paceline.engines.governor.adaptive import PROBE_SHARE
from paceline.engines.governor.costs import Curve
from paceline.engines.messages import Sampling
from tests.engines.harness import Rig, request
from tests.engines.simulation import CASES, Machine, Run, through

THINKING_ON, THINKING_OFF = CASES["M4 Pro, thinking on"], CASES["M4 Pro, thinking off, worst"]
FLAT = Machine(through({1: 1, 8: 1.2, 16: 2}), lambda depth: 0.2)


@pytest.mark.parametrize("case", CASES)
def test_comes_close_to_the_best_fixed_width_on_published_mac_costs(case):
    machine, rate = CASES[case]
    floor = 0.97 if "thinking off" in case else 0.93
    for seed in range(2):
        assert Run(machine, seed).answer(4000, rate) >= floor * machine.best_fixed_speed(rate)


def test_parks_a_losing_drafter_and_keeps_its_probes_in_budget():
    """Field case 1."""
    machine, rate = THINKING_OFF
    run = Run(machine)
    run.answer(3000, rate)
    assert machine.fixed_speed(rate, 15) == pytest.approx(0.26, abs=0.01)
    assert "parked" in run.governor.reason
    assert 0 < run.probing <= 1.1 * PROBE_SHARE * run.steps


def test_a_block_is_only_a_maximum():
    """Field case 2: a block of 16 is 25% slower than one of 5."""
    machine, rate = CASES["M5 Max, blocks of 4 and 16"]
    assert machine.fixed_speed(rate, 15) < 0.8 * machine.fixed_speed(rate, 4)
    run = Run(machine)
    assert run.answer(2000, rate) > 1.2 * machine.fixed_speed(rate, 15)
    assert 3 <= mean(run.widths[-200:]) <= 8


def test_remembers_each_kind_of_request():
    machine, good = THINKING_ON
    run = Run(machine)
    for _ in range(3):
        thinking, prose = run.answer(800, good, "thinking"), run.answer(200, 0.3, "prose")
    assert thinking > 1.3
    assert prose > 0.96


def test_changes_its_mind_within_one_kind_both_ways():
    run = Run(FLAT)
    assert run.answer(2000, 0.9) > 3
    run.answer(100, 0.01)
    assert run.answer(400, 0.01) > 0.96
    run.answer(800, 0.9)
    assert run.answer(400, 0.9) > 3


def test_confidence_beats_every_fixed_width():
    machine, rate = CASES["MoE, 85% right"]
    assert Run(machine, telling=True).answer(4000, rate) > 1.05 * machine.best_fixed_speed(rate)


def test_drafting_shrinks_under_load():
    run, widths = Run(FLAT), {}
    for batch in (1, 8):
        assert run.answer(600, 0.7, batch=batch) > 0.93 * FLAT.best_fixed_speed(0.7, batch)
        widths[batch] = mean(run.widths[-50:])
    assert widths[8] < widths[1] / 3


def test_a_drafter_goes_on_drafting_prose_after_lookup_has_copied():
    run = Run(Machine(through({1: 1, 64: 7.3})))
    alone = run.answer(2000, 0.7)
    for _ in range(3):
        assert run.answer(1000, 0.7, copying=True) > 6
        prose = run.answer(150, 0.7, copying=False)
    assert prose > 0.85 * alone > 1.2


def test_never_drafts_past_its_cap():
    run = Run(FLAT, most=3)
    run.answer(500, 0.95)
    assert max(run.widths) == 3


def test_each_row_of_a_batch_gets_its_own_width():
    ticks = iter(range(10**6))
    governor = Governor({}, 63, lambda: next(ticks))
    rows = [RequestStats(), RequestStats(), RequestStats()]
    for _ in range(2):
        governor.verified(rows, 0)
    rows[0].drafts = [Draft(LOOKUP, [1] * 40, [0.98] * 40)]
    rows[1].drafts = [Draft(LOOKUP, [1] * 40, [0.15] * 40), Draft(GRAMMAR, [2] * 3)]
    copying, forced, plain = governor.choose(rows)
    assert copying.width > 10
    assert (forced.draft.source, forced.width, plain.width) == (GRAMMAR, 3, 0)


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.sampled_from([0, 0.5, 1]), st.sampled_from([1, 2, 200]), st.integers(1, 60)), max_size=4
    ),
    st.sampled_from([1, 15]),
    st.sampled_from([1, 63]),
)
def test_any_history_gives_widths_within_bounds(spells, depth, most):
    run = Run(Machine(FLAT.verify, FLAT.draft, depth), most=most)
    for rate, batch, tokens in spells:
        assert run.answer(tokens, rate, batch=batch) > 0
    assert all(0 <= width <= min(depth, most) for width in run.widths)


def test_a_drafter_that_is_always_right():
    assert Run(FLAT).answer(8000, 1) > 0.93 * FLAT.best_fixed_speed(1)


@given(st.lists(st.tuples(st.integers(0, 20), st.floats(1e-4, 10)), max_size=60), st.integers(0, 30))
def test_estimated_costs_never_fall_with_size(samples, most):
    curve = Curve()
    for size, value in samples:
        curve.record(size, value)
    values = curve.values(most, 0.01)
    assert len(values) > most
    assert all(0 <= low <= high + 1e-9 for low, high in pairwise(values))


def test_deterministic_widths_do_not_depend_on_earlier_requests(tiny):
    rig = Rig(tiny.llama, deterministic=True, off=())
    looping = request([1, 7, 7, 2, 3], 20, sampling=Sampling(logit_bias={7: 100}))
    first, _, again = rig.run(looping), rig.run(request()), rig.run(looping)
    assert first.accepted("lookup")
    assert first.rounds == again.rounds
