"""The verified upload that checkpoints, folders, results and Kaggle jobs share."""

from pathlib import Path

import pytest

from plimsoll.hub import upload
from plimsoll.hub.repo import Repo
from plimsoll.hub.upload import FileChangedError, upload_verified
from plimsoll.storage.contents import entry_of

NAME = "owner/files"


@pytest.fixture
def repo(hub):
    hub.create(NAME)
    return Repo(NAME)


def outgoing(count):
    return {f"{number}.txt": (b"%d" % number, entry_of(b"%d" % number)) for number in range(count)}


@pytest.mark.parametrize(("in_batches", "commits"), [(False, 1), (True, 3)])
def test_files_go_in_one_commit_unless_batches_are_asked_for(hub, repo, monkeypatch, in_batches, commits):
    monkeypatch.setattr(upload, "_COMMIT_FILES", 2)
    monkeypatch.setattr("plimsoll.hub.repo._PATHS_PER_REQUEST", 2)
    files = outgoing(5)
    assert upload_verified(repo, "Add", files, in_batches=in_batches).keys() == files.keys()
    assert hub.count("commit") == commits


def test_a_file_that_is_present_is_sent_only_if_it_is_wrong(hub, repo):
    files = outgoing(2)
    upload_verified(repo, "Add", files)
    upload_verified(repo, "Check", files, present=files)
    assert hub.count("commit") == 1
    hub.repo(NAME).flip_a_byte("1.txt")
    upload_verified(repo, "Repair", files, present=files)
    assert (hub.count("commit"), hub.repo(NAME).read("1.txt")) == (2, b"1")


def test_a_file_that_changed_after_it_was_hashed_is_not_sent_again(hub, repo):
    Path("notes").write_bytes(b"later")
    with pytest.raises(FileChangedError, match="notes has changed"):
        upload_verified(repo, "Add", {"notes": (Path("notes"), entry_of(b"first"))})
    assert hub.count("commit") == 1
