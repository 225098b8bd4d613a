"""Executions that a test wants, whatever would fit, and a card on which each of them is needed in turn."""

import weakref
from contextlib import contextmanager
from unittest import mock

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from plimsoll.config.settings import Settings
from plimsoll.engine.specs import spec_of
from plimsoll.memory.execution import Placement, Recomputation
from plimsoll.memory.machine import Machine
from plimsoll.memory.meter import Meter
from plimsoll.model.network import Network
from plimsoll.training import job
from plimsoll.training.order import CostOrder, Rung, Workload
from plimsoll.training.probe import fitting
from plimsoll.training.probe.fake_pass import FakeModel
from support.faults import out_of_memory


@contextmanager
def only(placement=None, recomputation=None):
    """Each is a dict of fields. Without a placement, it is the first that the flags give."""

    def rungs(order):
        chosen = order.placements[0] if placement is None else Placement(**placement)
        return [Rung(chosen, Recomputation(**recomputation or {}))]

    with mock.patch.object(CostOrder, "rungs", property(rungs)):
        yield


class ModelledCard(Meter):
    """A GPU on paper, beside a real run: it holds the engine's state, and activations by a formula of its own."""

    is_apart_from_host = True

    def __init__(self, limit):
        super().__init__()
        self.limit, self.resident, self.optimizer, self._peak = limit, 0, 0, 0
        self._is_training, self.needs = False, []
        """Of each micro-batch that fitted."""

    @staticmethod
    def activations(network, tokens):
        plan = network.recomputation
        kept = (len(network.blocks) - plan.blocks) * (70 if plan.cheap_parts else 100)
        at_work = 100 * min(plan.tile_tokens or tokens, tokens) + 50 * min(network.loss_chunk, tokens)
        return 10 * (tokens * (kept + 30 * (plan.blocks - plan.offloaded_inputs)) + at_work)

    def on_forward(self, module, arguments):
        if isinstance(module, Network) and self.resident and torch.is_grad_enabled():
            self._peak = max(
                self._peak, need := self.resident + self.activations(module, arguments[0].input_ids.numel())
            )
            # As on a CPU, the optimizer's state is not there yet during the trials.
            if need + self.optimizer * self._is_training > self.limit:
                out_of_memory()
            self.needs.append(need + self.optimizer)

    def used(self):
        return self.resident

    def peak(self):
        return self._peak

    def reset_peak(self):
        self._peak = self.resident

    def _empty_cache(self):
        pass

    def settle(self, estimate):
        self._is_training = True

    def host_has_room(self, n_bytes):
        return False

    @contextmanager
    def installed(self):
        real_build, real_trials, weights = fitting.build, fitting.Trials, weakref.WeakSet()

        @contextmanager
        def build(*arguments):
            assert not weights, "The engine before still holds memory."
            with real_build(*arguments) as engine:
                weights.update(each.untyped_storage() for each in engine.network.parameters())
                try:
                    yield engine
                finally:
                    self.resident, self._is_training = 0, False

        def trials(spec, engine, order):
            made, state = real_trials(spec, engine, order), order.state(engine.placement)
            self.resident = state.weights + state.gradients + made._resident_state
            self.optimizer = made._footprint.state - made._resident_state
            return made

        with (
            mock.patch.object(job, "open_meter", lambda *_: self),
            mock.patch.multiple(fitting, build=build, Trials=trials),
            # A tenth of their sizes, so that short samples have them all.
            mock.patch.multiple("plimsoll.training.order", _TILES=(400, 100, 25), default_chunk=lambda *_: 400),
            register_module_forward_pre_hook(self.on_forward),
        ):
            yield self


def fake_model(blueprint, precision, device="cpu", **settings):
    order = CostOrder.of(Settings(**settings), blueprint, Machine("any", device, precision, 2**40), Workload(2, 2))
    return FakeModel(order, spec_of(Placement()), accumulates=True)
