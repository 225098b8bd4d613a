"""Any folder to a repo and back."""

import os
from pathlib import Path

import pytest

from plimsoll.cli.main import main
from plimsoll.hub import upload
from plimsoll.hub.workspace import Workspace
from plimsoll.storage.contents import entry_of
from support.hub import TOKEN, corrupt, drop, land_then, refuse
from support.mixes import refusal, tree
from support.processes import ROOT

REPO = "owner/work"
FILES = {"notes é.txt": b"first", "empty": b"", "a/b/weights.bin": bytes(range(256)) * 500, "a/log": b"log"}


def write(folder, files):
    for name, content in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(content)


def command(verb, folder, *flags):
    return ["sync", verb, folder, "--repo", REPO, *flags]


def push(folder="here", *flags):
    assert main(command("push", folder, *flags)) == 0


def pulled(folder="there", *flags):
    assert main(command("pull", folder, *flags)) == 0
    return tree(folder)


@pytest.fixture
def repo(hub):
    write("here", FILES)
    push()
    hub.requests.clear()
    return hub.repo(REPO, "dataset")


def test_a_folder_comes_back_without_its_hidden_and_special_files(hub, capsys):
    write("here", FILES | {".env": b"secret", ".git/config": b"", "a/.cache/x": b""})
    os.mkfifo("here/pipe")
    Path("here/loop").symlink_to(".")
    push()
    assert ".env, .git, a/.cache, loop, pipe" in capsys.readouterr().out
    assert hub.repo(REPO, "dataset").private
    assert pulled() == FILES
    assert not Path("there/.env").exists()
    assert main(["verify", "there"]) == main(["verify", REPO, "--with-token"]) == 0
    write("there", {"a/log": b"lag"})
    assert "a/log does not match" in refusal(capsys, 4, "verify", "there")


def test_only_changes_travel_and_only_synced_files_are_deleted(hub, repo):
    pulled()
    repo.write("theirs.txt", b"kept")
    write("here", {"notes é.txt": b"again"})
    Path("here/a/log").unlink()
    hub.requests.clear()
    push()
    assert {"theirs.txt", "a/log"} & repo.tree().keys() == {"theirs.txt"}
    assert pulled() == FILES | {"notes é.txt": b"again"}
    assert not any("weights" in request.path or request.route == "put" for request in hub.requests)


def test_the_repo_holds_the_old_copy_or_the_new_wherever_a_push_stops(hub, repo, monkeypatch):
    monkeypatch.setattr(upload, "_COMMIT_FILES", 1)
    changes = {"a/b/weights.bin": b"new" * 50_000, "more/1": b"1", "more/2": b"2" * 200_000}
    write("here", changes)
    for attempt in range(1, 9):
        hub.fail(lambda request: request.route == "commit" and hub.count("commit") > 1, refuse(403), times=None)
        hub.requests.clear()
        status = main(command("push", "here"))
        hub.heal()
        assert pulled(f"copy-{attempt}") == (FILES if status else FILES | changes)
        if not status:
            break
    assert attempt == 3


@pytest.mark.parametrize(
    ("route", "fault"),
    [("put", corrupt), ("put", drop), ("commit", land_then(drop)), ("commit", refuse(503)), ("resolve", corrupt)],
)
def test_a_fault_on_the_way_does_not_reach_the_copy(hub, repo, route, fault):
    changes = {"a/b/weights.bin": b"new" * 50_000}
    write("here", changes)
    Path("here/empty").unlink()
    hub.fail(route, fault)
    push()
    assert pulled() == tree("here")


def test_a_hub_that_does_not_keep_the_bytes_never_gets_the_table(hub, capsys):
    write("here", FILES)
    hub.fail("put", corrupt, times=None)
    assert "weights.bin does not match" in refusal(capsys, 4, *command("push", "here"))
    hub.heal()
    hub.repo(REPO, "dataset").write(".gitignore", b"*.new")
    write("here", {"ignored.new": b"x"})
    assert "ignored.new is missing" in refusal(capsys, 4, *command("push", "here"))
    assert Workspace.FILE not in hub.repo(REPO, "dataset").tree()


@pytest.mark.parametrize("change", [Path.unlink, lambda path: path.write_bytes(b"longer")])
def test_a_file_that_changes_during_a_push_is_named(hub, repo, change, capsys):
    def edit(request, serve):
        change(Path("here/growing"))
        return serve()

    write("here", {"growing": b"short"})
    hub.fail("tree", edit)
    assert "growing has changed during the upload" in refusal(capsys, 2, *command("push", "here"))
    assert pulled() == FILES


def test_of_two_pushes_at_once_the_later_gives_way(hub, repo, capsys):
    theirs = Workspace(files={}).to_bytes()

    def push_meanwhile(request, serve):
        repo.write(Workspace.FILE, theirs)
        return serve()

    write("here", {"new": b"new"})
    hub.fail("commit", push_meanwhile)
    assert "meanwhile" in refusal(capsys, 4, *command("push", "here"))
    assert repo.read(Workspace.FILE) == theirs


def test_a_version_that_the_other_side_has_not_seen_is_lost_only_by_force(repo, capsys):
    pulled()
    write("there", {"a/log": b"theirs", "notes é.txt": b"their notes"})
    write("here", {"a/log": b"ours"})
    push()
    assert "has not seen: a/log." in refusal(capsys, 2, *command("push", "there"))
    assert "a/log." in refusal(capsys, 2, *command("pull", "there"))
    Path("there/a/log").rename("there/a/their-log")
    assert pulled() == FILES | {"a/log": b"ours", "a/their-log": b"theirs", "notes é.txt": b"their notes"}
    assert pulled("there", "--force")["notes é.txt"] == b"first"
    write("unrelated", {"only": b"file"})
    assert "has not seen" in refusal(capsys, 2, *command("push", "unrelated"))
    push("unrelated", "--force")
    assert pulled("fresh") == {"only": b"file"}


def test_what_was_edited_on_the_hub_is_lost_only_by_force(repo, capsys):
    repo.write("a/log", b"gol")
    repo.write("README.md", b"theirs")
    write("here", {"README.md": b"ours"})
    assert "README.md, a/log." in refusal(capsys, 2, *command("push", "here"))
    push("here", "--force")
    assert pulled() == tree("here")


def test_damage_in_the_repo_replaces_no_file_here(repo, capsys):
    write("there", {"a/b/weights.bin": b"old"})
    repo.flip_a_byte("a/b/weights.bin")
    assert "weights.bin does not match" in refusal(capsys, 4, *command("pull", "there", "--force"))
    assert Path("there/a/b/weights.bin").read_bytes() == b"old"
    assert not list(Path("there").glob(".*"))


@pytest.mark.parametrize("name", ["../outside", ".git/config"])
def test_a_table_cannot_name_a_file_outside_the_visible_folder(repo, name, capsys):
    repo.write(Workspace.FILE, Workspace.model_construct(files={name: entry_of(b"")}).to_bytes())
    assert "malformed" in refusal(capsys, 4, *command("pull", "there"))
    assert not Path("there").exists()


def test_mistakes_are_answered_before_anything_is_made(hub, capsys):
    Path("bare").mkdir()
    assert "no files" in refusal(capsys, 2, *command("push", "bare"))
    assert "No such file" in refusal(capsys, 2, *command("push", "nowhere"))
    assert "OWNER/NAME" in refusal(capsys, 2, "sync", "push", "bare", "--repo", "work")
    assert not hub.requests
    hub.create(REPO, "dataset", private=False)
    write("here", FILES)
    assert "is public" in refusal(capsys, 2, *command("push", "here"))
    assert "No folder has been synced" in refusal(capsys, 2, *command("pull", "there"))
    push("here", "--no-private")


def test_a_table_of_format_1_is_read():
    assert main(["verify", str(ROOT / "tests/fixtures/sync-format-1")]) == 0


def test_no_credential_is_synced(hub, capsys):
    write("here", FILES | {"token": b"x", "a/kaggle.json": b"{}", "prod.env": b"A=1", ".env": b"A=1"})
    Path("here/innocent").symlink_to(".env")
    push()
    assert pulled() == FILES
    write("here", {"login.sh": f"export HF_TOKEN={TOKEN}".encode()})
    assert "login.sh holds your Hugging Face token" in refusal(capsys, 2, *command("push", "here"))
    assert "login.sh" not in hub.repo(REPO, "dataset").tree()


def test_a_pull_writes_through_a_link(repo):
    pulled()
    Path("there/a/log").rename("elsewhere")
    Path("there/a/log").symlink_to("../../elsewhere")
    write("here", {"a/log": b"longer"})
    push()
    pulled()
    assert (Path("there/a/log").is_symlink(), Path("elsewhere").read_bytes()) == (True, b"longer")
