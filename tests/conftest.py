import gc
import json
import os
import signal
from contextlib import nullcontext

import pytest
import torch

pytest.register_assert_rewrite("support")

from support import ledger  # noqa: E402

# The suite checks CPU behaviour, down to the bit. The CUDA tests start processes of their own that see the GPUs.
VISIBLE_GPUS = os.environ.get("CUDA_VISIBLE_DEVICES")
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ.pop("TOKENIZER_ID", None)
# Read when huggingface_hub is imported. Tests of Xet turn it on, and nothing should call home.
os.environ |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
# Otherwise inductor builds and loads a test program for each of the CPU's vector extensions, in every process.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"
# A shell starts a background job with SIGINT ignored, and the processes that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    from support.shortcuts import collect_cycles_seldom

    os.environ["PLIMSOLL_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ[ledger.VARIABLE] = str(tmp_path_factory.mktemp("ledger"))
    # Tiny models gain nothing from threads, and ranks in other processes need the cores.
    torch.set_num_threads(1)
    collect_cycles_seldom()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A test of recovery would pass without its fault."""
    try:
        result = yield
    finally:
        unfired = ledger.settle()
    assert not unfired, f"These faults never fired: {unfired}"
    return result


@pytest.fixture(autouse=True)
def _cheap_collections():
    """Every run ends with a search for cycles, which need not go through all that has been imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def _reports_only_where_wanted(request):
    from support.runs import without_reports

    with nullcontext() if request.node.get_closest_marker("reports") else without_reports():
        yield


@pytest.fixture
def kernels_compared_once():
    from support.shortcuts import comparing_kernels_once

    with comparing_kernels_once():
        yield


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def gpu_environment(_private_cache):
    environment = os.environ.copy()
    del environment["CUDA_VISIBLE_DEVICES"]
    return environment if VISIBLE_GPUS is None else environment | {"CUDA_VISIBLE_DEVICES": VISIBLE_GPUS}


@pytest.fixture(scope="session")
def warm_python(_private_cache):
    from support.warm import serving

    with serving() as executable:
        yield executable


@pytest.fixture
def warm_ranks(warm_python, monkeypatch):
    """torchrun starts this test's ranks with their libraries loaded."""
    monkeypatch.setenv("PYTHON_EXEC", warm_python)


@pytest.fixture
def hub(tmp_path_factory):
    """A loopback Hub, at which this process and its children are pointed."""
    from support.hub import Hub

    with Hub() as server, server.in_use(tmp_path_factory.mktemp("hf-home")):
        yield server


@pytest.fixture
def xet(hub):
    with hub.by_xet():
        yield


@pytest.fixture
def kaggle(hub, tmp_path_factory):
    """A loopback Kaggle beside the loopback Hub. The client must not be imported without it."""
    from support.kaggle import Kaggle

    with Kaggle().in_use(tmp_path_factory.mktemp("home")) as server:
        yield server


@pytest.fixture
def ask(capsys, monkeypatch):
    """The answer of `plimsoll plan` to a line of flags, without the search for the longest sample, which is slow."""
    from plimsoll.cli.main import main

    monkeypatch.setattr("plimsoll.training.probe.estimate.Estimate.longest_sample", lambda _: 0)

    def ask(flags):
        assert main(["plan", *flags.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return ask
