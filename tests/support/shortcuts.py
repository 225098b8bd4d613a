"""Work that each of many tiny runs would repeat, and that their tests are not about."""

import gc
from types import SimpleNamespace
from unittest import mock

from plimsoll.training.probe import kernels
from plimsoll.training.probe.comparison import Comparison

_COMPARED = set()


def collect_cycles_seldom():
    """The search for cycles is a tenth of a tiny run. A run still makes its own, and so does each test."""
    gc.set_threshold(100_000)


def _compared_once(spec, engine, own):
    settings, blueprint = spec.settings, spec.blueprint
    what = repr((blueprint.config, blueprint.lora, settings.objective, settings.precision, engine.placement, own))
    # In fp16 it also finds the parts that overflow, and it is where blocks are compiled.
    if what in _COMPARED and spec.precision != "fp16" and settings.torch_compile is not True:
        return SimpleNamespace(difference=lambda _: None)
    _COMPARED.add(what)
    return Comparison(spec, engine, own)


def comparing_kernels_once():
    """In this process, only the first run of a model under a placement compares its kernels before step 1.

    That is up to a third of a tiny run. It is not for a test that breaks a kernel.
    """
    return mock.patch.object(kernels, "Comparison", _compared_once)
