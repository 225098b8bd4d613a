import pytest
import torch
from transformers import get_cosine_schedule_with_warmup, get_linear_schedule_with_warmup

from plimsoll.config.parsing import parse_settings
from plimsoll.plan.schedule import Schedule


def rates(steps, **settings):
    schedule = Schedule.of(parse_settings({"lr": 1.0} | settings), steps)
    return [schedule.rate(step) for step in range(1, steps + 1)]


def test_wsd_warms_holds_and_decays_towards_the_floor():
    expected = [0.5, 1, 1, 1, 1, 1, 1, 0.8, 0.6, 0.4]
    assert rates(10, schedule="wsd", warmup_frac=0.2, decay_frac=0.4, min_lr=0.2) == pytest.approx(expected)


def test_constant_only_warms_up():
    assert rates(8, schedule="constant", warmup_frac=0.5) == [0.25, 0.5, 0.75, 1, 1, 1, 1, 1]


@pytest.mark.parametrize(
    ("shape", "theirs"), [("cosine", get_cosine_schedule_with_warmup), ("linear", get_linear_schedule_with_warmup)]
)
def test_decay_equals_that_of_transformers(shape, theirs):
    factor = theirs(torch.optim.SGD([torch.zeros(1)], lr=1.0), 5, 50).lr_lambdas[0]
    assert rates(50, schedule=shape, warmup_frac=0.1)[5:] == pytest.approx([factor(step) for step in range(5, 50)])


@pytest.mark.parametrize("shape", ["wsd", "cosine", "linear", "constant"])
@pytest.mark.parametrize("steps", [1, 2, 3, 100])
def test_no_step_has_a_rate_of_zero(shape, steps):
    assert min(rates(steps, schedule=shape, warmup_frac=0.5, decay_frac=0.5)) > 0
