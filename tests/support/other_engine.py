"""A run whose first OOM only another engine can cure."""

from contextlib import contextmanager
from unittest import mock

from plimsoll.memory.execution import Recomputation
from plimsoll.training.order import CostOrder, Rung
from plimsoll.training.probe import fitting


@contextmanager
def second_engine(while_building=lambda: None):
    """Gives the placements that were built."""
    built, real = [], fitting.build

    def rungs(order):
        first = order.placements[0]
        return [Rung(each, Recomputation()) for each in (first, first.model_copy(update={"offload": True}))]

    def lower(order, execution, *_, trains=True):
        return order.at(order.rungs[1], execution)

    def build(spec, placement, *others):
        built.append(placement)
        if placement.offload:
            while_building()
        return real(spec, placement, *others)

    with (
        mock.patch.multiple(CostOrder, rungs=property(rungs), lower=lower),
        mock.patch.object(fitting, "build", build),
    ):
        yield built
