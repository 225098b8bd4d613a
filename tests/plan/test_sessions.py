from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plimsoll.errors import InputError
from plimsoll.plan.sessions import RemainingWork, SessionLimits, lay_out, sweep

HOUR = 3600
REFERENCE = RemainingWork(step=0, total_steps=3814, step_seconds=21.3, cadence=127)
KAGGLE = SessionLimits(session_seconds=12 * HOUR, overhead_seconds=1200, weekly_seconds=30 * HOUR)


def steps(work, limits):
    return [session.steps for session in lay_out(work, limits)]


def test_the_reference_run():
    assert steps(REFERENCE, replace(KAGGLE, session_steps=762)) == [762] * 5 + [4]
    assert round(REFERENCE.seconds_at_risk / 60) == 45


def test_a_tail_that_fits_gets_no_session_of_its_own():
    assert steps(REFERENCE, KAGGLE) == [1905, 1909]


def test_a_run_that_stopped_between_pushes_returns_to_the_cadence():
    assert [each.stop for each in lay_out(replace(REFERENCE, step=1000), KAGGLE)] == [2921, 3814]


def test_the_quota_shortens_a_session_and_then_defers_the_rest():
    sessions = list(lay_out(REFERENCE, replace(KAGGLE, seconds_left=2 * HOUR)))
    assert [(each.week, each.steps) for each in sessions] == [(0, 254), (1, 1905), (1, 1655)]
    assert next(lay_out(REFERENCE, replace(KAGGLE, seconds_left=HOUR))).week == 1


def test_a_session_that_fits_exactly():
    assert steps(RemainingWork(0, 6, 0.1, 3), SessionLimits(session_seconds=0.3, overhead_seconds=0)) == [3, 3]


def test_a_complete_run_needs_no_session():
    assert steps(replace(REFERENCE, step=3814), KAGGLE) == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"session_steps": 700}, "--session-steps 762"),
        ({"session_seconds": HOUR}, "cannot hold 127 steps"),
        ({"weekly_seconds": HOUR}, "cannot hold 127 steps"),
        ({"session_seconds": 600}, "0:20:00 is overhead"),
    ],
)
def test_what_cannot_be_laid_out_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        steps(REFERENCE, replace(KAGGLE, **change))


@settings(deadline=None, max_examples=60, database=None)
@given(st.integers(0, 5000), st.integers(1, 20000), st.floats(0.5, 60), st.integers(1, 300), st.floats(0, 30 * HOUR))
def test_every_layout_covers_the_run_within_the_limits(start, remaining, step_seconds, cadence, left):
    sessions = list(
        lay_out(RemainingWork(start, start + remaining, step_seconds, cadence), replace(KAGGLE, seconds_left=left))
    )
    assert (sessions[0].start, sessions[-1].stop) == (start, start + remaining)
    assert all(one.stop == other.start and one.stop % cadence == 0 for one, other in pairwise(sessions))
    assert all(0 < each.steps * step_seconds + 1200 <= 12 * HOUR + 1e-3 for each in sessions)
    for week in {each.week for each in sessions}:
        assert sum(each.seconds for each in sessions if each.week == week) <= (30 * HOUR if week else left) + 1e-3


def test_the_sweep_trades_risk_for_overhead():
    limits = replace(KAGGLE, session_steps=762)
    often, usual = sweep(REFERENCE, limits, [3, 127, 1000], snapshot_seconds=5, push_seconds=120)
    assert (usual.sessions, usual.pushes, often.pushes) == (6, 31, 1272)
    assert usual.overhead == pytest.approx((6 * 1200 + 31 * 5) / (3814 * 21.3))
    assert often.overhead > usual.overhead
    assert often.upload_load > 1 > usual.upload_load
