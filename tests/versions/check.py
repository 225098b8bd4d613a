"""The wheel on other versions of its libraries: Kaggle's, and the lowest that pyproject.toml declares.

It downloads both environments, so `make test` does not collect it, and `.ci/run` names it. The stand-ins for the Hub
and for Kaggle run here, and Plimsoll runs there. With $PLIMSOLL_ENVIRONMENTS they are built in that folder, and kept.
"""

import json
import os
import shutil
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import zstandard

from plimsoll.cli.main import main
from support.kaggle_jobs import REPO, render_run
from support.models import save_model
from support.processes import ROOT, run, started
from support.runs import (
    TINY,
    assert_matches,
    column,
    flags,
    metrics,
    ragged_file,
    settings_for,
    tensors,
    train,
    write_jsonl,
)
from support.tasks import saved_scores, write_task

# pip in a session needs this machine's own way to its index, which the loopback Kaggle takes from its processes.
PROXIES = [name for scheme in ("http", "https", "all") for name in (f"{scheme}_proxy", f"{scheme.upper()}_PROXY")]
WAY_TO_THE_INDEX = {name: os.environ.get(name, "") for name in PROXIES}
TORCHRUNS_PATIENCE_SECONDS = 30
RUN = {"data": "ragged.jsonl", "val_frac": 0.2, "val_every": 2}
LORA = {"model": "base", "lora_rank": 4, "lr": 1e-2}
TEXTS = [{"text": f"Ship {number} draws {number % 29} feet of water. " * 4} for number in range(300)]
AS_THE_BOOTSTRAP = (
    "import runpy, sys, pathlib\n"
    "runpy.run_path(sys.argv[1])['install']([f'plimsoll-trainer[lora] @ {sys.argv[2]}'], pathlib.Path(sys.argv[3]))"
)
# With `--dist loadgroup`, one process builds and uses each environment.
on_kaggle, on_floors = pytest.mark.xdist_group("kaggle"), pytest.mark.xdist_group("lowest")


def succeed(*command, **options):
    finished = run(command, **options)
    assert finished.status == 0, finished.output
    return finished.output


@pytest.fixture(scope="session")
def scratch(tmp_path_factory):
    """Nothing of this checkout may be found but through the wheel. Without bytecode, each start compiles torch."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE"):
            patch.delenv(name, raising=False)
        folder = tmp_path_factory.mktemp("versions")
        yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def wheel(scratch):
    succeed(sys.executable, "-m", "build", "--wheel", "--outdir", scratch, ROOT, cwd=scratch)
    return next(scratch.glob("*.whl"))


def built(kind, scratch):
    folder = Path(os.environ.get("PLIMSOLL_ENVIRONMENTS", scratch), kind)
    if not (folder / "built").exists():
        succeed(sys.executable, ROOT / ".ci" / "environment", kind, folder, cwd=scratch)
        (folder / "built").touch()
    return folder / "bin" / "python"


@pytest.fixture(scope="session")
def image(scratch):
    """Kaggle's versions, of which some are too old."""
    return built("kaggle", scratch)


@pytest.fixture(scope="session")
def upgraded_image(image, wheel, scratch):
    bootstrap, folder = ROOT / "kernels" / "bootstrap.py", scratch / "upgraded"
    succeed(image, "-c", AS_THE_BOOTSTRAP, bootstrap, wheel.as_uri(), folder, cwd=scratch)
    return folder / "bin" / "python"


@pytest.fixture(scope="session")
def lowest(wheel, scratch):
    python = built("lowest", scratch)
    succeed(python, "-m", "pip", "install", "--no-deps", "--force-reinstall", wheel, cwd=scratch)
    return python


@pytest.fixture(
    scope="session", params=[pytest.param("upgraded_image", marks=on_kaggle), pytest.param("lowest", marks=on_floors)]
)
def python(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(autouse=True)
def _inputs(_in_own_folder):
    ragged_file()


def training(python, out, **settings):
    return [python, "-m", "plimsoll", "train", *flags(settings_for(out, **RUN | settings))]


def stored_step(hub):
    return json.loads(hub.repo(REPO).read("latest.json"))["step"]


def test_it_is_the_wheel_that_runs(python):
    place = succeed(python, "-c", "import plimsoll; print(plimsoll.__file__)").strip()
    assert Path(place).is_relative_to(python.parents[1])


@on_floors
def test_every_module_can_be_imported_on_the_floors(lowest):
    program = (
        "import importlib, pkgutil, plimsoll\n"
        "for module in pkgutil.walk_packages(plimsoll.__path__, 'plimsoll.'):\n"
        "    if module.name != 'plimsoll.__main__': importlib.import_module(module.name); print(module.name)"
    )
    assert "plimsoll.engine.zero" in succeed(lowest, "-c", program).split()


def test_two_ranks_stop_through_a_slow_push_and_resume_cold(python, hub):
    """The stop comes in the first push, which then takes longer than torchrun would wait."""
    uploading, settings = threading.Event(), {"schedule": "constant", "warmup_frac": 0, "max_steps": 10_000}

    def crawl(request, serve):
        uploading.set()
        time.sleep(TORCHRUNS_PATIENCE_SECONDS + 3)
        return serve()

    hub.fail("put", crawl)
    pushed = settings | {"nproc": 2, "hub_repo": REPO, "push_every_steps": 2}
    with started(training(python, "first", **pushed)) as process:
        process.wait_until(uploading.is_set)
        process.popen.terminate()
        first = process.finish()
    assert (first.status, "on SIGTERM" in first.output) == (0, True), first.output
    step = stored_step(hub)
    assert step == len(metrics("first"))

    longer = {"max_steps": step + 2}
    assert f"resuming at step {step}" in succeed(*training(python, "second", **pushed | longer))
    assert hub.repo(REPO).read("final/model.safetensors") == Path("second/final/model.safetensors").read_bytes()
    assert Path("second/report.html").exists()
    reference = train("reference", **RUN | settings | longer)
    assert_matches(metrics("second")[:4], reference[:4], tolerance=1e-4)
    assert column(metrics("second"), "batch_sha") == column(reference, "batch_sha")
    assert metrics("second")[-1]["loss"] == pytest.approx(reference[-1]["loss"], rel=1e-3)


def test_lora(python):
    save_model("base")
    assert "Failed to load" not in succeed(*training(python, "run", **LORA))
    assert_matches(metrics("run"), train("reference", **RUN | LORA), tolerance=1e-3)
    assert any("lora_B" in name and tensor.any() for name, tensor in tensors("run/final").items())


@on_kaggle
def test_todays_families_on_kaggles_image(upgraded_image):
    """In one launch: a hybrid in a wrapper, shared keys, sinks with experts, and Mamba."""
    runs = {
        f"{family}-{len(more)}": RUN | {"model": str(save_model(family, family)), "max_steps": 2} | more
        for family in ("qwen3_5", "gemma4", "gpt_oss", "falcon_h1")
        for more in ({}, {"lora_rank": 4})
    }
    # As it is published. A later transformers spells it in a way that Kaggle's does not know.
    config = Path("gemma4", "config.json")
    config.write_text(config.read_text().replace('"axial"', '"default"'))
    calls = "".join(f"plimsoll.train(**{settings_for(out, **settings)})\n" for out, settings in runs.items())
    output = succeed(upgraded_image, "-c", f"import plimsoll\n{calls}")
    assert output.count("the fused loss, flat batches") == len(runs) and "Going on without" not in output, output
    for out, settings in runs.items():
        assert_matches(metrics(out), train(f"reference-{out}", **settings), tolerance=5e-3)


def test_the_compiled_path_runs_whole(python):
    output = succeed(*training(python, "run", torch_compile=True))
    warnings = [line for line in output.lower().splitlines() if line.startswith("warning:")]
    assert not [line for line in warnings if "without" in line], output
    assert "own forward" not in output, output
    assert_matches(metrics("run"), train("reference", **RUN), tolerance=1e-3)


@pytest.fixture
def cli(kaggle, capfd):
    def call(*words, status=0):
        actual = main(["kaggle", *map(str, words)])
        output = "".join(capfd.readouterr())
        assert actual == status, output
        return output

    return call


@on_kaggle
def test_a_rendered_job_goes_from_kaggles_image_through_a_stop_to_final(image, cli, kaggle, hub, monkeypatch):
    """A LoRA job, since the image's huggingface_hub and its peft are both too old for that."""
    base = hub.create("owner/base")
    for path in save_model(Path("base")).iterdir():
        base.write(path.name, path.read_bytes(), large=path.suffix == ".safetensors")
    settings = (
        dict.fromkeys(TINY) | LORA | {"model": "owner/base", "nproc": 2, "schedule": "constant", "warmup_frac": 0}
    )
    monkeypatch.setattr("support.kaggle.sys", SimpleNamespace(executable=image))
    cli("token")
    render_run(cli, "--cpu", **settings, max_steps=10_000)
    cli("push")
    with kaggle.session("disk-1", **WAY_TO_THE_INDEX) as process:
        process.wait_until(lambda: "latest.json" in hub.repo(REPO).tree())
        process.popen.terminate()
        first = process.finish()
    assert (first.status, "on SIGTERM" in first.output) == (143, True), first.output
    assert all(words in first.output for words in ("Python 3.13", "torch 2.11", "transformers 5.16.1")), first.output
    step = stored_step(hub)
    assert f"at step {step:,}, on SIGTERM" in first.output

    render_run(cli, "--cpu", **settings, max_steps=step + 2)
    cli("push")
    second = kaggle.run_session("disk-2", **WAY_TO_THE_INDEX)
    assert (second.status, f"resuming at step {step}" in second.output) == (0, True), second.output
    assert f"complete, at step {step + 2}" in cli("status")
    assert hub.repo(REPO).read("final/adapter_model.safetensors")
    assert main(["checkpoints", "pull", REPO, "--out", "pulled"]) == 0
    reference = train("reference", data="ragged.jsonl", **settings | {"nproc": None, "max_steps": step + 2})
    assert column(metrics("pulled"), "batch_sha") == column(reference, "batch_sha")
    assert metrics("pulled")[-1]["loss"] == pytest.approx(reference[-1]["loss"], rel=1e-3)


@on_kaggle
def test_a_rehearsal_on_kaggles_image(image, cli, monkeypatch):
    render_run(cli, "--cpu")
    for name, value in WAY_TO_THE_INDEX.items():
        monkeypatch.setenv(name, value)
    output = cli("rehearse", "--python", image)
    assert all(words in output for words in ("Python 3.13", "torch 2.11", "step 2/2", "Rehearsed")), output


@on_floors
def test_the_floors_of_zero(lowest):
    succeed(*training(lowest, "run", nproc=2, engine="zero2"))
    assert_matches(metrics("run"), train("reference", **RUN), tolerance=1e-4)


@on_floors
def test_the_floors_of_the_trackers(lowest, tmp_path):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HF_HUB_OFFLINE": "1"}
    offline |= {f"WANDB_X_DISABLE_{what}": "true" for what in ("STATS", "META", "MACHINE_INFO")}
    homes = {name: str(tmp_path / "home") for name in ("TRACKIO_DIR", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR")}
    own = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB", "TRACKIO"))}
    command = training(lowest, "run", report_to="tensorboard,wandb,trackio")
    output = succeed(*command, environment=own | offline | homes)
    assert "is off" not in output, output
    for pattern in ("run/**/events.out.tfevents.*", "run/wandb/offline-run-*/*.wandb", "home/plimsoll.db"):
        assert list(Path().glob(pattern)), pattern


@on_floors
def test_the_floors_of_qlora_and_8bit(lowest):
    # Wide enough that the adapters' state is quantised.
    save_model("base", hidden_size=128, intermediate_size=256)
    settings = LORA | {"lora_rank": 32, "lr": 1e-3, "load_in_4bit": True, "optim": "adamw_8bit"}
    succeed(*training(lowest, "run", **settings))
    assert_matches(metrics("run"), train("reference", **RUN | settings), tolerance=0.02)


@on_floors
def test_the_floors_of_a_mix_and_of_what_follows_training(lowest, hub, monkeypatch):
    plimsoll = (lowest, "-m", "plimsoll")
    Path("texts.jsonl.zst").write_bytes(zstandard.compress(write_jsonl("texts.jsonl", TEXTS).read_bytes()))
    Path("recipe.yaml").write_text("tokenizer: bytes\nnear_duplicates: 0.9\nsources: [{data: texts.jsonl.zst}]\n")
    succeed(*plimsoll, "mix", "recipe.yaml", "--out", "mix", "--workers", 1)
    succeed(*training(lowest, "run", data="mix", val_frac=None, val_every=None))
    succeed(*plimsoll, "export", "run", "--out", "model.gguf")
    assert Path("model.gguf").read_bytes().startswith(b"GGUF")
    monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    succeed(*plimsoll, "eval", "run", "--tasks", write_task("depth"), "--out", "evals")
    assert 0 < saved_scores()["depth", "brier_score"] < 2


@on_floors
def test_the_floor_of_fp8(lowest):
    """In torchao's emulation, which rounds as the hardware does."""
    words = ["train", *flags(settings_for("run", **RUN, precision="fp8", kv_heads=4))]
    program = (
        "import sys, plimsoll.cli.main as cli, plimsoll.engine.precision as precision\n"
        "precision.has_fp8_hardware = lambda _: True\n"
        "sys.exit(cli.main())"
    )
    assert "14 linear layers" in succeed(lowest, "-c", program, *words)
    assert_matches(metrics("run"), train("reference", **RUN, kv_heads=4), tolerance=0.05)


@on_floors
def test_the_floor_of_the_kaggle_client(lowest, kaggle):
    verb = (lowest, "-m", "plimsoll", "kaggle")
    Path("task.py").touch()
    succeed(*verb, "token")
    succeed(*verb, "render", "script", "task.py", "--hub-repo", REPO)
    kaggle.used_seconds = 28 * 3600
    assert "for at most 2:00:00" in succeed(*verb, "push")
    kaggle.pushes[-1].status = "ERROR"
    assert "failed" in succeed(*verb, "status")
