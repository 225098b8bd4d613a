import pytest

from support.curves import RUNS, TOLERANCE, assert_follows_its_curve, curve_settings, write_inputs
from support.runs import train


@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize("kind", RUNS)
def test_a_run_follows_its_stored_curve(kind, precision):
    write_inputs()
    assert_follows_its_curve(train("run", **curve_settings(kind, precision)), kind, precision)
