"""Small jobs for the loopback Kaggle."""

import time
from pathlib import Path

from plimsoll.kaggle.bundle import FILES_BRANCH
from plimsoll.kaggle.render import JobFolder
from plimsoll.kaggle.session import Session
from support.runs import flags, ragged_file, settings_for

REPO = "owner/run"
FOLDER = JobFolder(Path("kaggle-job"))


def run_settings(**settings):
    """Six steps, pushed every two."""
    return settings_for(None, data=ragged_file(), hub_repo=REPO, push_every_steps=2) | settings


def render_run(cli, *words, status=0, **settings):
    return cli("render", *flags(run_settings(**settings)), *words, status=status)


def render_script(cli, source, *words):
    Path("task.py").write_text(source)
    return cli("render", "script", "task.py", "--hub-repo", REPO, "--cpu", *words)


def shipped(hub, sha256):
    return hub.repo(REPO).read(f"files/{sha256}", FILES_BRANCH)


def session_here(folder="work", seconds_allowed=float("inf")):
    """The rendered job's session, as the bootstrap would start it, but in this process."""
    return Session(FOLDER.job(), Path(folder).absolute(), time.monotonic(), seconds_allowed)
