import errno
import io
import json
import os
from pathlib import Path

import pytest

from plimsoll import CheckpointError, InputError
from plimsoll.storage.files import DamageError
from plimsoll.store import deletion
from plimsoll.store.catalogue import Manifest, Pointer
from plimsoll.store.local import LocalStore
from plimsoll.store.logs import MetricsLog
from plimsoll.store.retention import Retention
from support.stores import commit, events, log_step

ROOT = Path("run")


def names():
    return sorted(path.name for path in (ROOT / "checkpoints").iterdir())


def pointer():
    return json.loads((ROOT / "latest.json").read_text())


@pytest.mark.parametrize(("keep", "survivors"), [(1, [9, 100]), (2, [9, 11, 100])])
def test_pruning_keeps_the_newest_and_the_best_and_touches_nothing_foreign(keep, survivors):
    commit(LocalStore(Path("other")), 700, run_id="theirs")
    store = LocalStore(ROOT)
    for step, loss in ((9, 1.0), (10, 2.0), (11, None), (100, 1.5)):
        verified = commit(store, step, val_loss=loss)
        os.utime(verified.folder, (1000 - step, 1000 - step))
    Path("other/checkpoints/step-00000700").rename("run/checkpoints/step-00000700")
    for own in ("step-00000005", "my-notes"):
        (ROOT / "checkpoints" / own).mkdir()
    store.prune(verified, Retention(keep, keep_best=True))
    assert names() == ["my-notes", *(f"step-{step:08d}" for step in sorted([5, 700, *survivors]))]
    assert LocalStore(ROOT).newest().manifest.step == 100


def test_a_redone_step_gets_a_new_folder_and_the_generation_only_rises():
    store = LocalStore(ROOT)
    for step in (2, 4, 6):
        commit(store, step)
    assert pointer()["previous"]["step"] == 4
    assert store.roll_back("ours", 3).manifest.step == 2
    assert (pointer()["step"], pointer()["generation"]) == (2, 7)
    store.prune(commit(store, 4), Retention(2))
    assert (pointer()["path"], pointer()["generation"]) == ("checkpoints/step-00000004-2", 9)
    assert names() == ["step-00000002", "step-00000004-2"]
    for step in (6, 8):
        store.prune(commit(store, step), Retention(2))
    assert names() == ["step-00000006", "step-00000008"]


def test_a_damaged_checkpoint_does_not_count_as_one_of_those_kept():
    for step in (1, 2):
        newest = commit(LocalStore(ROOT), step)
    (newest.folder / "weights.safetensors").unlink()
    store = LocalStore(ROOT)
    assert store.newest().manifest.step == 1
    store.prune(commit(store, 3), Retention(2))
    assert names() == ["step-00000001", "step-00000003"]


@pytest.mark.parametrize(("is_repaired", "survivors"), [(False, [1, 3]), (True, [2, 3])])
def test_nor_does_it_count_in_a_later_launch_unless_it_was_repaired(is_repaired, survivors):
    for step in (1, 2):
        weights = commit(LocalStore(ROOT), step).folder / "weights.safetensors"
    weights.rename("away")
    killed = LocalStore(ROOT)
    killed.newest()
    killed.begin()
    commit(killed, 3)
    if is_repaired:
        Path("away").rename(weights)
    store = LocalStore(ROOT)
    newest = store.newest()
    store.begin()
    store.prune(newest, Retention(2))
    assert names() == [f"step-{step:08d}" for step in survivors]
    assert [each["reason"] for each in events(ROOT, "prune")] == ["superseded" if is_repaired else "damaged"]


@pytest.mark.parametrize("always_hashed", [0, 1 << 20])
def test_pruning_deletes_only_what_the_manifest_names_and_is_unchanged(monkeypatch, always_hashed):
    monkeypatch.setattr(deletion, "_ALWAYS_HASHED_BYTES", always_hashed)
    store = LocalStore(ROOT)
    folder = commit(store, 1, files={"config.json": b"ours", "linked.json": b"ours"}).folder
    os.utime(folder / "manifest.json", (0, 0))
    (folder / "config.json").write_text("edit")
    (folder / "linked.json").rename("target")
    (folder / "linked.json").symlink_to(Path("target").absolute())
    (folder / "notes").mkdir()
    (folder / "notes/diary.txt").write_text("mine")
    store.prune(commit(store, 2), Retention(1))
    assert sorted(path.name for path in folder.rglob("*")) == ["diary.txt", "linked.json", "notes"]
    assert [path.read_text() for path in ROOT.glob("replaced-*/checkpoints/step-00000001/*")] == ["edit"]
    assert Path("target").read_text() == "ours"
    assert [each.manifest.step for each in LocalStore(ROOT).catalogue().checkpoints] == [2]


def test_links_stay_links_and_a_checkpoint_that_is_one_is_never_pruned():
    ROOT.mkdir()
    for name in ("checkpoints", "metrics"):
        (ROOT / name).symlink_to(f"../big-{name}")
    store, log = LocalStore(ROOT), MetricsLog(ROOT)
    with pytest.raises(InputError, match=r"is a link to \.\./big-checkpoints, which does not exist"), store.claimed():
        pass
    Path("big-checkpoints").mkdir(), Path("big-metrics").mkdir()
    mine = Path("big-metrics", f"{0:012d}-{0:016d}.jsonl")
    mine.write_text("mine")
    for step in range(1, 5):
        log_step(ROOT, step)
        newest = commit(store, step, metrics=log.seal())
        store.prune(newest, Retention(1))
        if step == 1:
            newest.folder.symlink_to(newest.folder.rename("archive").absolute())
    assert all((ROOT / name).is_symlink() for name in ("checkpoints", "metrics", "checkpoints/step-00000001"))
    assert names() == ["step-00000001", "step-00000004"]
    kept = [store.verify(each.reference).manifest for each in store.catalogue().checkpoints]
    needed = {Path(name).name for manifest in kept for name in manifest.metrics}
    assert {path.name for path in Path("big-metrics").iterdir()} == needed | {mine.name}


def test_a_checkpoint_that_the_user_deletes_meanwhile_no_longer_counts():
    store = LocalStore(ROOT)
    for step in (1, 2):
        store.prune(newest := commit(store, step), Retention(2))
    newest.folder.rename("away")
    store.prune(commit(store, 3), Retention(2))
    assert names() == ["step-00000001", "step-00000003"]


@pytest.mark.parametrize("policy", ["kept", "milestones"])
def test_a_save_touches_as_many_files_beside_many_checkpoints_as_beside_few(monkeypatch, policy):
    def counting(real):
        return lambda *arguments, **options: calls.append(real) or real(*arguments, **options)

    ROOT.mkdir()
    store, calls, touched = LocalStore(ROOT), [], []
    for module, name in ((io, "open"), (os, "stat"), (os, "lstat"), (os, "scandir"), (os, "listdir")):
        monkeypatch.setattr(module, name, counting(getattr(module, name)))
    for step in range(1, 41):
        calls.clear()
        newest = commit(store, step, milestone=policy == "milestones" and step % 2 == 1)
        store.prune(newest, Retention(900 if policy == "kept" else 2))
        touched.append(len(calls))
    assert 0 < touched[39] == touched[5]


@pytest.mark.parametrize(
    "content", [None, "", "{", "[]", "[" * 100_000, '{"format": 1}'], ids=lambda text: f"{text!s:.15}"
)
def test_without_a_readable_pointer_the_newest_intact_checkpoint_is_used(content, caplog):
    for step in (1, 2):
        commit(LocalStore(ROOT), step)
    (ROOT / "latest.json").unlink()
    if content is not None:
        (ROOT / "latest.json").write_text(content)
    assert LocalStore(ROOT).newest().manifest.step == 2
    assert "missing or damaged" in caplog.text


def test_only_a_confirmed_absence_is_no_checkpoint():
    assert LocalStore(ROOT).newest() is None
    commit(LocalStore(ROOT), 1).folder.rename("gone")
    with pytest.raises(CheckpointError, match="no checkpoint of it is intact"):
        LocalStore(ROOT).newest()


def test_a_newer_format_is_not_mistaken_for_damage():
    commit(LocalStore(ROOT), 1)
    (ROOT / "latest.json").write_text(json.dumps(pointer() | {"format": 99}))
    with pytest.raises(CheckpointError, match="Upgrade Plimsoll"):
        LocalStore(ROOT).newest()


@pytest.mark.parametrize("path", ["../x", "/etc/passwd", "a/../../x", "", "."])
def test_a_manifest_cannot_name_a_path_outside_its_folder(path):
    Path("manifest.json").write_text(json.dumps({"run_id": "r", "step": 1, "tensors": {"w": path}}))
    with pytest.raises(DamageError, match="leaves its folder"):
        Manifest.read(Path("manifest.json"))


def test_a_pointer_is_not_followed_out_of_its_folder_even_to_a_whole_checkpoint(caplog):
    commit(LocalStore(ROOT), 1)
    commit(LocalStore(Path("elsewhere")), 2)
    outward = json.loads(Path("elsewhere/latest.json").read_text()) | {"path": "../elsewhere/checkpoints/step-00000002"}
    (ROOT / "latest.json").write_text(json.dumps(outward))
    with pytest.raises(DamageError, match="leaves its folder"):
        Pointer.read(ROOT / "latest.json")
    assert LocalStore(ROOT).newest().manifest.step == 1
    assert "missing or damaged" in caplog.text


@pytest.mark.parametrize("record", [Pointer, Manifest])
def test_a_huge_record_is_refused_unread(record):
    Path("huge.json").touch()
    os.truncate("huge.json", 1 << 40)
    with pytest.raises(DamageError, match="too large"):
        record.read(Path("huge.json"))


def test_a_failed_write_leaves_the_old_checkpoint_and_no_partial_files():
    def write(folder):
        (folder / "weights").write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    store = LocalStore(ROOT)
    commit(store, 1)
    with pytest.raises(OSError, match="No space"):
        store.commit(write)
    assert names() == ["step-00000001"]
    assert pointer()["step"] == 1


def test_metric_segments_stay_few_and_rebuild_the_log():
    ROOT.mkdir()
    log = MetricsLog(ROOT)
    for step in range(1, 301):
        log_step(ROOT, step)
        segments = log.seal()
        assert len(segments) <= 9
    whole = (ROOT / "metrics.jsonl").read_text()
    (ROOT / "metrics.jsonl").unlink()
    (ROOT / "metrics.jsonl").symlink_to("../elsewhere.jsonl")
    MetricsLog(ROOT).rewind(300, segments, ROOT)
    assert Path("elsewhere.jsonl").read_text() == whole
    assert json.loads(whole.splitlines()[-1]) == {"step": 300}
