"""Executions that a test wants, whatever would fit."""

from contextlib import contextmanager
from unittest import mock

from plimsoll.memory.execution import Placement, Recomputation
from plimsoll.training.order import CostOrder, Rung


@contextmanager
def only(placement=None, recomputation=None):
    """Each is a dict of fields. Without a placement, it is the first that the flags give."""

    def rungs(order):
        chosen = order.placements[0] if placement is None else Placement(**placement)
        return [Rung(chosen, Recomputation(**recomputation or {}))]

    with mock.patch.object(CostOrder, "rungs", property(rungs)):
        yield
