import sys
from pathlib import Path

import pytest

from plimsoll.cli.main import main
from plimsoll.store.local import LocalStore
from plimsoll.store.remote import HubStore
from support.hub import refuse
from support.processes import run
from support.stores import REPO, WEIGHT_BYTES, commit, hub_steps


@pytest.fixture(params=["run", REPO])
def where(request, hub):
    hub.create(REPO)
    local, remote = LocalStore(Path("run")), HubStore(REPO, 1)
    for step in (1, 2, 3, 4):
        remote.push(commit(local, step, milestone=step == 1), local.root, step, {})
    return request.param


def damage(hub, step):
    path = f"checkpoints/step-{step:08d}/weights.safetensors"
    hub.repo(REPO).flip_a_byte(path)
    Path("run", path).write_bytes(hub.repo(REPO).read(path))


def steps_in(where, hub):
    return hub_steps(hub) if where == REPO else sorted(int(p.name[5:]) for p in Path(where, "checkpoints").iterdir())


def test_list_and_verify(where, hub, capsys):
    assert main(["checkpoints", "list", where]) == main(["checkpoints", "verify", where]) == 0
    printed = capsys.readouterr().out
    assert "step-00000004  (latest)" in printed
    assert "step-00000001  (milestone)" in printed
    damage(hub, 3)
    assert main(["checkpoints", "verify", where]) == 4
    assert "DAMAGED  checkpoints/step-00000003" in capsys.readouterr().out
    assert main(["checkpoints", "verify", where, "--step", "4"]) == 0
    assert main(["checkpoints", "verify", where, "--step", "9"]) == 2


def test_pull_takes_the_newest_that_is_intact(where, hub):
    damage(hub, 4)
    assert main(["checkpoints", "pull", where, "--out", "copy"]) == 0
    assert LocalStore(Path("copy")).newest().manifest.step == 3
    assert main(["checkpoints", "pull", where, "--out", "copy", "--step", "4"]) == 4
    assert main(["checkpoints", "pull", where, "--out", "copy", "--step", "2"]) == 4
    assert LocalStore(Path("copy")).newest().manifest.step == 3
    commit(LocalStore(Path("theirs")), 1, run_id="theirs")
    assert main(["checkpoints", "pull", where, "--out", "theirs"]) == 4


def test_prune_counts_only_what_verifies(where, hub):
    damage(hub, 3)
    assert main(["checkpoints", "prune", where]) == 0
    assert steps_in(where, hub) == [1, 2, 4]
    assert hub.repo(REPO).stored_bytes == (3 if where == REPO else 4) * WEIGHT_BYTES
    damage(hub, 4)
    assert main(["checkpoints", "prune", where, "--keep", "1"]) == 4
    assert steps_in(where, hub) == [1, 2, 4]


@pytest.mark.parametrize("where", [REPO], indirect=True)
def test_prune_works_over_the_quota_and_in_a_public_repo(where, hub, capsys):
    hub.routes.quota, hub.repo(REPO).private = 3 * WEIGHT_BYTES, False
    assert main(["checkpoints", "verify", where]) == 4
    assert "checkpoints prune" in capsys.readouterr().err
    assert main(["checkpoints", "prune", where]) == 0
    assert "checked by the Hub's hashes" in capsys.readouterr().out
    assert (hub_steps(hub), main(["checkpoints", "verify", where])) == ([1, 3, 4], 0)
    hub.fail("resolve", refuse(403, "Private repository storage limit reached"), times=None)
    assert main(["checkpoints", "prune", where]) == 4
    assert "prune" not in capsys.readouterr().err


def test_what_is_not_a_run(hub, capsys):
    assert [main(["checkpoints", "list", name]) for name in ("nowhere", ".", "owner/none")] == [2, 4, 4]
    assert "does not exist, or is hidden" in capsys.readouterr().err


def test_torch_is_not_imported(where):
    verbs = [["list"], ["verify"], ["prune"], ["pull", "--out", "copy"]]
    program = f"import sys; from plimsoll.cli.main import main; [main(['checkpoints', *v, {where!r}]) for v in {verbs}]"
    finished = run([sys.executable, "-c", program + "; sys.exit('torch' in sys.modules)"])
    assert (finished.status, "Step 4 is verified" in finished.output) == (0, True)
