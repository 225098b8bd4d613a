from pathlib import Path

import pytest

from plimsoll.cli.main import main
from plimsoll.kaggle import session
from plimsoll.kaggle.heartbeat import last_beat
from support.kaggle_jobs import FOLDER, REPO, session_here
from support.tasks import saved_scores, write_task

pytest.importorskip("lm_eval")

RENDER = ("kaggle", "render", "eval", "--kernel", "owner/my-benchmarks", "--cpu")


def test_a_session_gets_the_tasks_files_and_leaves_results_that_count_here(cli, hub, trained, texts, monkeypatch):
    def execute(command, folder, deadline):
        """In this process, to save importing torch. The Kaggle tests start real ones."""
        with monkeypatch.context() as patch:
            patch.chdir(folder)
            return main(command[2:])

    monkeypatch.setattr(session, "_execute", execute)
    write_task("included", folder="more")
    task = write_task("depth", extra="process_docs: !function cleaning.first_four\n")
    Path("tasks/cleaning.py").write_text("def first_four(rows):\n    return rows.select(range(4))\n")
    words = (trained / "final", "--tasks", task, "included", "--include-path", "more", "--data", texts, "--no-pack")
    cli(*RENDER, *words, "--hub-repo", REPO)
    assert "--hub-repo" not in " ".join(FOLDER.job().rehearsal[0])
    assert session_here().run() == 0
    assert "brier_score" in last_beat(REPO, FOLDER.job().name).log
    assert cli("eval", *words, "--hub-repo", REPO).out.count("is done already") == 3
    assert saved_scores() == saved_scores("work/evals")


def test_what_a_session_could_not_use_is_refused(cli, hub, trained):
    assert "--hub-repo" in cli(*RENDER, trained / "final", status=2).err
    assert "whole run" in cli(*RENDER, trained, "--hub-repo", REPO, status=2).err
    task = write_task("depth", folder=Path("tasks").absolute())
    assert "relative path" in cli(*RENDER, "owner/model", "--tasks", task, "--hub-repo", REPO, status=2).err
    assert not hub.requests
