import errno
import json
import os
from pathlib import Path

import pytest

from plimsoll import CheckpointError
from plimsoll.storage.files import DamageError
from plimsoll.store.catalogue import Manifest, Pointer
from plimsoll.store.local import LocalStore
from plimsoll.store.logs import MetricsLog
from plimsoll.store.retention import Retention
from support.stores import commit, log_step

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
    MetricsLog(ROOT).rewind(300, segments, ROOT)
    assert (ROOT / "metrics.jsonl").read_text() == whole
    assert json.loads(whole.splitlines()[-1]) == {"step": 300}
