"""The rendered script, as a process on a machine that has nothing of ours."""

import os
import runpy
import signal
import socket
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest

from plimsoll.kaggle import bootstrap
from plimsoll.kaggle.bundle import FILES_BRANCH
from plimsoll.kaggle.heartbeat import last_beat
from support.hub import TOKEN
from support.kaggle_jobs import FOLDER, REPO, render_script
from support.processes import ROOT, free_port, run

WHERE = "import os, plimsoll; print('WHERE', os.getcwd(), plimsoll.__file__, os.environ['HF_HOME'])"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """This process as a Kaggle session, with no token anywhere."""
    monkeypatch.setattr(bootstrap, "KAGGLE", tmp_path)
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")
    monkeypatch.delenv("HF_TOKEN", raising=False)
    return tmp_path


def test_the_copy_in_kernels_is_the_template():
    assert (ROOT / "kernels" / "bootstrap.py").read_text() == Path(bootstrap.__file__).read_text()
    assert "names no job" in run([sys.executable, ROOT / "kernels" / "bootstrap.py"]).output


def test_a_session_runs_the_pinned_code_in_scratch_and_leaves_nothing(cli, kaggle):
    cli("token")
    render_script(cli, WHERE)
    cli("push")
    finished = kaggle.run_session("disk", mount="{slug}")
    assert finished.status == 0, finished.output
    places = next(line.split()[1:] for line in finished.output.splitlines() if line.startswith("WHERE"))
    assert all(Path(place).is_relative_to(Path("disk").absolute()) and "working" not in place for place in places)
    assert "It is not kept" in finished.output
    assert TOKEN not in finished.output
    assert [path.suffix for path in Path("disk/kaggle/working").iterdir()] == [".log"]
    assert not list(Path("disk").glob("*/plimsoll-*"))
    assert "finished" in cli("status")


def test_code_with_another_hash_is_not_run_and_status_shows_why(cli, kaggle, hub):
    cli("token")
    render_script(cli, WHERE)
    cli("push")
    code = runpy.run_path(str(FOLDER.script))["PINS"]["code"]
    hub.repo(REPO).write(f"files/{code}", b"other code", branch=FILES_BRANCH)
    assert kaggle.run_session("disk").status == 1
    status = cli("status")
    assert "failed" in status
    assert "does not match its SHA-256, so it is not run" in status


@pytest.mark.parametrize(("number", "exit_status"), [(signal.SIGKILL, None), (signal.SIGINT, 143)])
def test_a_stopped_cell_leaves_no_process_and_no_busy_port(cli, kaggle, number, exit_status):
    port = free_port()
    cli("token")
    render_script(
        cli, f"import socket, time\ns = socket.create_server(('127.0.0.1', {port}))\nprint('UP')\ntime.sleep(300)"
    )
    cli("push")
    with kaggle.session("disk") as process:
        process.wait_until(lambda: "UP\n" in process.output())
        with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
            process.popen.send_signal(number)
            assert process.finish().status != 0
            with pytest.raises(ConnectionResetError):
                connection.recv(1)
    assert last_beat(REPO, FOLDER.job().name).exit_status == exit_status
    assert ("failed" if exit_status else "dead") in cli("status")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_stop_reaches_the_command_and_waits_for_it(cli, kaggle, number):
    cli("token")
    handler = "signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.5), print('SAVED'), sys.exit()))"
    render_script(cli, f"import signal, sys, time\n{handler}\nprint('UP')\ntime.sleep(300)")
    cli("push")
    with kaggle.session("disk") as process:
        process.wait_until(lambda: "UP\n" in process.output())
        process.popen.send_signal(number)
        assert process.finish().status == 128 + number
    assert "SAVED" in last_beat(REPO, FOLDER.job().name).log


def test_an_import_error_before_the_first_heartbeat_is_shown_once_with_its_traceback(cli, kaggle):
    cli("token")
    render_script(cli, WHERE)
    cli("push")
    Path("broken").mkdir()
    Path("broken/pydantic.py").write_text("raise ImportError('a library of another age')")
    assert kaggle.run_session("disk", PYTHONPATH=str(Path("broken").absolute())).status == 1
    assert last_beat(REPO, FOLDER.job().name) is None
    status = cli("status")
    assert (status.count("Traceback"), status.count("ImportError: a library of another age")) == (1, 1), status


def test_a_rehearsal_takes_another_python(cli):
    render_script(cli, "import os; print('MARK', os.environ.get('MARK'))")
    Path("other").write_text(f'#!/bin/sh\nMARK=other exec {sys.executable} "$@"\n')
    assert "not a program" in cli("rehearse", "--python", "./other", status=2)
    Path("other").chmod(0o700)
    cli("rehearse", "--python", "./other")
    assert "MARK other" in last_beat(REPO, f"{FOLDER.job().name}.rehearsal").log


def test_a_login_does_not_make_a_laptop_kaggle(machine, monkeypatch):
    (machine / "temp").mkdir()
    monkeypatch.delenv("KAGGLE_KERNEL_RUN_TYPE")
    for name in ("KAGGLE_USERNAME", "KAGGLE_KEY", "KAGGLE_API_TOKEN"):
        monkeypatch.setenv(name, "set")
    assert not bootstrap.on_kaggle()
    assert not bootstrap.scratch_disk().is_relative_to(machine)


def test_scratch_is_the_roomiest_disk_outside_the_working_folder(machine, monkeypatch):
    free = {machine / "working": 900, machine / "temp": 70, machine / "home": 50}
    for folder in free:
        folder.mkdir()
    monkeypatch.setenv("HOME", str(machine / "home"))
    monkeypatch.setattr(bootstrap.tempfile, "gettempdir", lambda: str(machine / "working"))
    monkeypatch.setattr(bootstrap.shutil, "disk_usage", lambda path: SimpleNamespace(free=free[path]))
    assert bootstrap.scratch_disk() == machine / "temp"
    (machine / "temp").rmdir()
    assert bootstrap.scratch_disk() == machine / "home"


def test_the_token_is_looked_for_in_order(machine, monkeypatch):
    with pytest.raises(SystemExit, match="plimsoll kaggle token"):
        bootstrap.find_token("owner/keys")
    for mount in ("keys", "datasets/owner/keys"):
        (machine / "input" / mount).mkdir(parents=True)
        (machine / "input" / mount / "hf_token.txt").write_text(f"{mount}\r\n", "utf-8-sig")
        assert bootstrap.find_token("owner/keys") == mount
    client = SimpleNamespace(get_secret={"HF_TOKEN": "secret"}.get)
    monkeypatch.setitem(sys.modules, "kaggle_secrets", SimpleNamespace(UserSecretsClient=lambda: client))
    assert bootstrap.find_token("owner/keys") == "secret"
    monkeypatch.setenv("HF_TOKEN", "variable")
    assert bootstrap.find_token("owner/keys") == "variable"


def wheel(name, version, requires=""):
    with zipfile.ZipFile(f"wheels/{name}-{version}-py3-none-any.whl", "w") as archive:
        about = f"{name}-{version}.dist-info"
        archive.writestr(f"{name}.py", "")
        archive.writestr(f"{about}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}")
        archive.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{about}/RECORD", "")


def test_what_is_missing_is_installed_aside_and_never_brings_another_torch(tmp_path, monkeypatch):
    Path("wheels").mkdir()
    wheel("torch", "99")
    wheel("absent", "1", "Requires-Dist: torch\n")
    wheel("absent", "2", "Requires-Dist: torch>=99\n")
    for name, value in {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "wheels", "PIP_CONFIG_FILE": os.devnull}.items():
        monkeypatch.setenv(name, value)
    python = bootstrap.install(["absent"], tmp_path / "python")
    source = "from importlib.metadata import version; print(version('absent'), version('torch'))"
    assert subprocess.check_output([python, "-c", source], text=True).split() == ["1", metadata.version("torch")]
    assert not bootstrap.is_met("absent")
