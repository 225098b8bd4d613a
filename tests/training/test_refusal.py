"""What a refusal offers has to work as it is typed."""

import re
from types import SimpleNamespace

import pytest

from plimsoll.cli.flags import build_parser
from plimsoll.config.parsing import load_settings
from plimsoll.config.resolve import with_defaults
from plimsoll.config.units import format_size
from plimsoll.memory.machine import Machine
from plimsoll.preflight.dry_run import outline, workload_of
from plimsoll.training.order import CostOrder
from plimsoll.training.probe.estimate import Estimate
from plimsoll.training.probe.refusal import least_execution, model_refusal, refusal, smaller_budget
from plimsoll.training.probe.search import Attempt, Search
from plimsoll.training.probe.shapes import BatchShape, Sweep

# 16 bytes for each of its 7M parameters are 107 MiB.
RUN = "--layers 1 --hidden 512 --ffn 4096 --tokenizer bytes --seq-len 256 --precision fp32 --dry-run"


def order_of(flags):
    given = load_settings(None, vars(build_parser().parse_args(f"{RUN} {flags}".split())))
    settings, blueprint, _ = outline(with_defaults(given, 1))
    machine = Machine("any", "cpu", "fp32", settings.memory_limit, 1, 1)
    return CostOrder.of(settings, blueprint, machine, workload_of(settings, 1))


def test_the_room_that_is_offered_for_a_model_holds_its_activations_too():
    flags = "--memory-limit 160MiB --headroom 0.4 --micro-batch 4 --accum 8"
    fix = model_refusal(order_of(flags)).fix
    also = re.search(r"also give (.*)\.", fix)[1]
    for offer in (re.search(rf"{name} [\w.]*\w", fix)[0] for name in ("--headroom", "--memory-limit")):
        order = order_of(f"{flags} {offer} {also}")
        assert Search(order).by(Estimate(order)).sweep.wanted is None
        assert order.settings.batch_size == 32


@pytest.mark.parametrize(
    ("tokens", "offer"),
    [
        (600, "--micro-batch 2 --batch-size 32"),
        (100, "--micro-tokens 100 --batch-size 32 in place of --micro-batch and --accum"),
    ],
)
def test_a_smaller_micro_batch_keeps_the_step(tokens, offer):
    assert smaller_budget(order_of("--memory-limit 1GB --micro-batch 4 --accum 8").settings, tokens) == [offer]


def test_a_forecast_from_short_trials_gives_way_to_the_estimate():
    order = order_of("--memory-limit 128MiB --headroom 0.16")
    search, execution = Search(order), least_execution(order)
    need = Estimate(order).need(execution, BatchShape(1, 256))
    forecast = need.model_copy(update={"activations": 2**30})
    search.last_failure = Attempt(execution, Sweep(None, need, forecast))
    error = refusal(search, SimpleNamespace(longest_origin="a row"))
    assert f"{format_size(need.total)}  needed" in error.cause and "--optim adafactor" in error.fix
