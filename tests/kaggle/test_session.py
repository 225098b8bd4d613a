"""What a session does once the bootstrap has handed over, and its heartbeat."""

import threading
import time
from pathlib import Path

import pytest

import plimsoll
from plimsoll.kaggle import session
from plimsoll.kaggle.heartbeat import HEARTBEAT_BRANCH, Heartbeat, last_beat
from support.hub import READ_ONLY_TOKEN, TOKEN, refuse
from support.kaggle_jobs import FOLDER, REPO, render_run, render_script, run_settings, session_here


def beat():
    return last_beat(REPO, FOLDER.job().name)


@pytest.fixture
def commands(monkeypatch):
    """What sessions would run. Real ranks are started in test_cold_resume.py."""
    seen = []
    monkeypatch.setattr(session, "_execute", lambda command, *_, **__: seen.append(command) or 0)
    return seen


def flag(command, name):
    return command[command.index(name) + 1] if name in command else None


@pytest.mark.parametrize(
    ("gpus", "status", "said"), [(2, 0, "2 GPUs, T4, T4"), (1, 0, "twice as long"), (0, 2, "none")]
)
def test_there_is_a_rank_for_each_gpu_and_too_few_are_named(cli, commands, monkeypatch, gpus, status, said):
    """torch is a stand-in here, because the count comes from a process of its own."""
    render_run(cli)
    Path("fake/torch").mkdir(parents=True)
    Path("fake/torch/cuda.py").write_text(
        f"def is_available(): return {gpus} > 0\ndef device_count(): return {gpus}\ndef get_device_name(n): return 'T4'"
    )
    Path("fake/torch/__init__.py").touch()
    monkeypatch.setenv("PYTHONPATH", "fake")
    assert session_here().run() == status == beat().exit_status
    assert said in beat().log
    assert [flag(command, "--nproc") for command in commands] == ([str(gpus)] if gpus else [])


def test_a_torch_that_cannot_be_imported_is_not_taken_for_no_gpu(cli, commands, monkeypatch):
    render_run(cli)
    Path("fake").mkdir()
    Path("fake/torch.py").write_text("raise ImportError('libcudart is gone')")
    monkeypatch.setenv("PYTHONPATH", "fake")
    assert (session_here().run(), commands) == (1, [])
    assert (beat().log.count("Traceback"), beat().log.count("ImportError: libcudart is gone")) == (1, 1)
    assert "sees none" not in beat().log


def test_a_crash_before_the_first_heartbeat_is_shown_once_without_the_token(cli, monkeypatch, capsys):
    render_run(cli, "--cpu")
    monkeypatch.setattr(session, "last_beat", lambda *_: {}[TOKEN])
    assert session_here().run() == 1
    output = "".join(capsys.readouterr())
    assert (output.count("Traceback"), TOKEN in output) == (1, False)


def test_a_session_is_planned_from_the_pointer_and_the_time_allowed(cli, commands):
    render_run(cli, "--cpu", "--session-steps", 4, max_steps=12)
    session_here("first").run()
    plimsoll.train(**run_settings(max_steps=12, stop_after_steps=3))
    session_here("second", seconds_allowed=2 * 3600).run()
    assert [flag(command, "--stop-after-steps") for command in commands] == ["4", "3"]
    deadlines = [float(flag(command, "--max-time").rstrip("s")) for command in commands]
    assert deadlines == pytest.approx([12 * 3600 - 600, 2 * 3600 - 600], abs=120)


def test_a_run_is_complete_only_with_its_final_model_and_at_its_present_length(cli, hub, commands, capsys):
    plimsoll.train(**run_settings())
    render_run(cli, "--cpu")
    commits = hub.count("commit")
    assert session_here("complete").run() == 0
    assert "nothing left to do" in capsys.readouterr().out
    assert (commands, hub.count("commit")) == ([], commits)

    render_run(cli, "--cpu", max_steps=8)
    session_here("longer").run()
    render_run(cli, "--cpu")
    hub.repo(REPO).write("final/run_summary.json", None)
    session_here("unexported").run()
    assert len(commands) == 2


def test_a_refusal_by_the_hub_is_never_a_fresh_start(cli, hub, commands, monkeypatch):
    render_run(cli, "--cpu")
    hub.fail("tree", refuse(403))
    assert session_here("unreadable").run() == 4
    monkeypatch.setenv("HF_TOKEN", READ_ONLY_TOKEN)
    assert session_here("read-only").run() == 4
    assert not commands


def test_a_failure_reaches_the_heartbeat_without_the_token_and_leaves_no_process(cli, capsys):
    render_script(
        cli,
        "import os, subprocess, sys\n"
        "left = subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(300)'])\n"
        "print('x' * 20000, os.environ['HF_TOKEN'], left.pid)\n"
        "sys.exit(3)",
    )
    assert session_here().run() == 3 == beat().exit_status
    assert TOKEN not in beat().log + capsys.readouterr().out
    assert len(beat().log) <= 8000
    state = Path(f"/proc/{beat().log.partition('(the token)')[2].split()[0]}/stat")
    assert not state.exists() or state.read_text().split()[2] == "Z"


def test_work_that_is_stopped_by_the_deadline_is_not_complete(cli):
    render_script(
        cli,
        "import os, signal, time\nsignal.signal(signal.SIGTERM, lambda *_: os._exit(0))\ntime.sleep(300)",
        *("--session-time", "2s"),
    )
    assert session_here().run() == 143
    assert "time is up" in beat().log
    assert not FOLDER.job().progress(beat(), patience=1).is_complete


def test_commands_that_have_succeeded_run_again_only_after_a_new_render(cli):
    source = f"open({str(Path('runs.txt').absolute())!r}, 'a').write('x')"
    render_script(cli, source)
    assert session_here("first").run() == session_here("second").run() == 0
    assert Path("runs.txt").read_text() == "x"
    render_script(cli, source)
    session_here("third").run()
    assert Path("runs.txt").read_text() == "xx"


def test_the_heartbeat_keeps_to_its_branch_and_outlives_refusals(hub):
    repo = hub.create(REPO)
    repo.write("checkpoints/step-00000001/model.safetensors", b"weights", large=True)
    main, calls = repo.refs["main"], threading.Semaphore(0)
    assert last_beat(REPO, "job") is None

    heartbeat = Heartbeat(REPO, "job", "id", lambda: calls.release() or f"{time.monotonic()}", interval=0.01)
    heartbeat.start()
    assert last_beat(REPO, "job").exit_status is None
    hub.fail("commit", refuse(400), times=2)
    while sum(request.status == 400 for request in hub.requests) < 2:
        assert calls.acquire(timeout=60)
    heartbeat.end(5)

    assert last_beat(REPO, "job").exit_status == 5
    assert (repo.refs["main"], hub.count("squash")) == (main, 1)
    assert sorted(repo.tree(HEARTBEAT_BRANCH)) == [".gitattributes", "sessions/job.json"]
