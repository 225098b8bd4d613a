"""Each rank writes its own slices: three real ranks, against one process."""

import errno
import os
import signal
import time
from collections import Counter
from contextlib import chdir, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from plimsoll import CheckpointError
from plimsoll.checkpoint import tensors as tensor_files
from plimsoll.engine.ranks import Ranks
from plimsoll.memory.meter import CpuMeter
from plimsoll.storage import files
from plimsoll.training import saving
from support.faults import injected, on_step, rank, several
from support.processes import run, torchrun
from support.ranks import Cases
from support.runs import (
    assert_identical,
    assert_matches,
    assert_same_tensors,
    metrics,
    pointed,
    ragged_file,
    saved_steps,
    tensors,
    train,
)
from support.shortcuts import comparing_kernels_once

pytest.importorskip("deepspeed")

RUN = {"layers": 1, "max_steps": 3, "save_every_steps": 1, "keep": 9, "micro_tokens": 200}
WAYS = ("background", "foreground")

cases, killed = Cases(), Cases()


def case(name, way, *faults, engine="ddp", into=cases, **settings):
    """Gives the tensor files that this rank hashed, and how many tensors it got from the lead."""

    def launch():
        data = Path("ragged.jsonl").absolute()
        with (
            # In the foreground, one rank without room decides for all.
            mock.patch.object(CpuMeter, "host_has_room", lambda *_: way == "background" or rank() != 1),
            mock.patch.object(saving, "_LEAST_PATIENCE_SECONDS", 5 if name == "crash" else 0),
            mock.patch.object(files, "sha256_of", side_effect=files.sha256_of) as hashed,
            mock.patch.object(Ranks, "from_lead", autospec=True, side_effect=Ranks.from_lead) as passed_on,
            comparing_kernels_once(),
            several(*(fault() for fault in faults)),
        ):
            train(name.partition("+")[0], data=data, engine=engine, **RUN | settings)
        paths = [call.args[0] for call in hashed.mock_calls if call.args[0].parent.name.startswith((".part", "step"))]
        names = Counter(path.name for path in paths if path.suffix == ".safetensors")
        return {"hashed": names, "passed_on": passed_on.call_count}

    into.add(launch, name)


def on_another_disk():
    """Rank 2 has a folder of the same name as the run's, which is not the run's."""
    if rank() != 2:
        return nullcontext()
    for name in ("apart-background", "apart-foreground", "apart-ddp", "full-lead"):
        Path("elsewhere", name, "checkpoints").mkdir(parents=True, exist_ok=True)
    return chdir("elsewhere")


@contextmanager
def at_a_write(of_rank, action, number=3):
    """The third file is the first of the second save."""
    written, save_file = [], tensor_files.save_file

    def write(content, path, **options):
        written.append(save_file(content, path, **options))
        if (rank(), len(written)) == (of_rank, number):
            action()

    with mock.patch.object(tensor_files, "save_file", write):
        yield


def disk_full():
    raise OSError(errno.ENOSPC, "No space left on device")


def a_disk_that_forgets():
    """What rank 1 syncs after step 1 reads back as something else."""

    def sync(path):
        if rank() == 1 and len(metrics("forgetful")) > 1:
            path.write_bytes(path.read_bytes()[::-1])

    return mock.patch.object(tensor_files, "sync", sync)


def a_nan_in_one_slice():
    def spoil(step, engine):
        if (step.number, rank()) == (2, 1):
            next(engine.slices()).values[0] = torch.nan

    return on_step("updated", spoil)


def a_crash_during_a_slow_save():
    def crash():
        raise CheckpointError("All ranks give up.", "")

    return several(at_a_write(1, partial(time.sleep, 0.5), number=1), injected("forward", 2, crash))


for way in WAYS:
    case(f"zero3-{way}", way, engine="zero3", stop_after_steps=2)
    case(f"apart-{way}", way, on_another_disk, engine="zero3", stop_after_steps=2)
    case(f"full-{way}", way, partial(at_a_write, 1, disk_full))
    case(f"nan-{way}", way, a_nan_in_one_slice, engine="zero3")
case("zero3-background+resumed", "background", engine="zero3")
case("apart-background+resumed", "background", on_another_disk, engine="zero3")
case("ddp", "background", stop_after_steps=2)
case("apart-ddp", "foreground", on_another_disk, stop_after_steps=2)
case("neighbours", "background", partial(mock.patch.object, saving, "MOST_WRITERS", 2), engine="zero1")
case("full-lead", "foreground", on_another_disk, partial(at_a_write, 0, disk_full), engine="zero3")
case("forgetful", "foreground", a_disk_that_forgets)
case("crash", "background", a_crash_during_a_slow_save)
case("killed", "background", partial(at_a_write, 1, lambda: os.kill(os.getpid(), signal.SIGKILL)), into=killed)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saves")
    train(folder / "reference", data=ragged_file(folder / "ragged.jsonl"), **RUN)
    return folder


@pytest.fixture(scope="module")
def outcomes(folder, warm_python):
    with mock.patch.dict(os.environ, PYTHON_EXEC=warm_python):
        return cases.launch(__file__, "cases", 3, folder)


@pytest.fixture(autouse=True)
def _in_the_ranks_folder(folder, outcomes, _in_own_folder, monkeypatch):
    monkeypatch.chdir(folder)


def at(out, step=2):
    return Path(f"{out}/checkpoints/step-{step:08d}")


def files_of(*ranks):
    return {f"{kind}{f'-r{n:02d}' * (n > 0)}-000.safetensors" for kind in ("model", "optimizer") for n in ranks}


@pytest.mark.parametrize(
    ("out", "writers"),
    [
        *((f"zero3-{way}", (0, 1, 2)) for way in WAYS),
        *((f"apart-{way}", (0, 1)) for way in (*WAYS, "ddp")),
        ("ddp", (0, 1, 2)),
        ("neighbours", (0, 2)),
    ],
)
def test_whoever_writes_it_a_checkpoint_holds_what_one_process_saves(out, writers):
    assert {path.name for path in at(out).glob("*.safetensors")} == files_of(*writers)
    assert_same_tensors(at(out), at("reference"), tolerance=2e-5)
    assert not list(Path(out).rglob(".partial-*"))


@pytest.mark.parametrize("out", ["zero3-background", "zero3-foreground", "ddp"])
def test_each_rank_hashes_and_reads_back_its_own_files_and_no_others(out, outcomes):
    assert [each["hashed"] for each in outcomes[out]] == [dict.fromkeys(files_of(n), 2 * 2) for n in range(3)]


def test_ddp_deals_whole_tensors_evenly():
    plain = {name: t for file in at("ddp").glob("*.safetensors") for name, t in load_file(file).items()}
    torch.testing.assert_close(plain, tensors(at("reference")), rtol=2e-5, atol=2e-5)
    shares = [sum((at("ddp") / name).stat().st_size for name in files_of(n)) for n in range(3)]
    assert max(shares) < 1.5 * min(shares)


def test_ranks_read_for_themselves_only_where_all_see_the_files(outcomes):
    assert [each["passed_on"] for each in outcomes["zero3-background+resumed"]] == [0] * 3
    assert all(each["passed_on"] for each in outcomes["apart-background+resumed"])
    assert_identical("apart-background", "zero3-background")
    assert_matches(metrics("zero3-background"), metrics("reference"))
    assert_same_tensors("zero3-background/final", "reference/final", tolerance=2e-5)
    assert not files.files_under(Path("elsewhere"))
    printed = min(Path().glob("output-*.log")).read_text()
    assert printed.count("1 other rank cannot write to its") == 5
    assert printed.count("1 other rank cannot see its checkpoint") == 1


@pytest.mark.parametrize(
    ("out", "status", "words"),
    [
        *((f"full-{way}", 4, "rank 1's part of a checkpoint") for way in WAYS),
        *((f"nan-{way}", 5, "no longer finite") for way in WAYS),
        ("full-lead", 4, "No space left"),
        ("forgetful", 4, "model-r01-000.safetensors does not match its SHA-256"),
        ("crash", 4, "All ranks give up"),
    ],
)
def test_a_fault_on_one_rank_is_raised_on_all_and_leaves_the_first_save_current(out, status, words, outcomes):
    first, *others = outcomes[out]
    assert others == [first, first]
    assert (first["status"], words in first["error"]) == (status, True), first
    assert list(Path(out, "checkpoints").iterdir()) == [pointed(out)] == [at(out, 1)]
    assert_same_tensors(at(out, 1), at("reference", 1), tolerance=2e-5)


def test_a_kill_of_one_rank_in_its_save_leaves_the_checkpoint_before(warm_ranks):
    finished = run(torchrun(2, "-m", "support.ranks", __file__, "killed"))
    assert finished.status != 0 and "SIGKILL" in finished.output
    assert (saved_steps("killed"), pointed("killed")) == ([1], at("killed", 1))
    assert_matches(train("killed", data="ragged.jsonl", **RUN), metrics("reference"))
    assert not list(Path("killed").rglob(".partial-*"))
