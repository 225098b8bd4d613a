"""A run deletes or overwrites only what it wrote and is unchanged, and sends only that."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

from plimsoll import InputError
from plimsoll.cli.main import main
from plimsoll.storage.ownership import Receipt
from support.runs import ragged_file, read_json, train

REPO = "owner/run"


def run(steps, out="run", **settings):
    train(out, **{"data": ragged_file(), "max_steps": steps} | settings)


def step_in(folder):
    return read_json(f"{folder}/run_summary.json")["steps"]


def set_aside(folder="run"):
    paths = (Path(parent, name) for parent, _, names in os.walk(folder, followlinks=True) for name in names)
    return {"/".join(path.parts[2:]): path.read_bytes() for path in paths if path.parts[1].startswith("replaced-")}


def test_only_what_was_added_or_edited_is_set_aside():
    run(1)
    run(2)
    assert not set_aside()
    mine = {"final/model-mine.safetensors": b"mine", "final/notes/a.txt": b"mine", "probe.json": b"mine"}
    mine["final/generation_config.json"] = Path("run/final/generation_config.json").read_bytes() + b" "
    Path("run/final/notes").mkdir()
    for name, content in mine.items():
        Path("run", name).write_bytes(content)
    Path("elsewhere").write_text("linked")
    Path("run/final/link").symlink_to("../../elsewhere")
    Path("run/.partial-thoughts").touch()
    run(3)
    assert (step_in("run/final"), set_aside()) == (3, mine | {"final/link": b"linked"})
    assert Path("run/.partial-thoughts").exists()


def test_a_probe_file_of_the_users_is_refused_and_plimsolls_own_is_not():
    Path("mine").mkdir()
    Path("mine/probe.json").write_text("mine")
    with pytest.raises(InputError, match=r"has probe\.json"):
        run(1, "mine")
    assert Path("mine/probe.json").read_text() == "mine"
    run(1, probe_only=True)
    run(1)
    assert not set_aside()


def test_a_final_with_no_receipt_is_set_aside_once():
    run(1)
    Path("run/final", Receipt.FILE).unlink()
    before = {f"final/{path.name}": path.read_bytes() for path in Path("run/final").iterdir()}
    run(2)
    run(3)
    assert set_aside() == before


def test_a_link_stays_and_the_folder_behind_it_loses_nothing():
    run(1)
    Path("run/final").rename("big")
    Path("run/final").symlink_to("../big")
    Path("big/diary.txt").write_text("mine")
    Path("big/generation_config.json").write_text("edited")
    run(2)
    assert (step_in("big"), set_aside()) == (2, {"final/generation_config.json": b"edited"})
    Path("run/checkpoints").rename("disk")
    Path("run/checkpoints").symlink_to("../disk")
    run(3, resume="never")
    assert Path("run/final").is_symlink()
    assert (step_in("big"), Path("big/diary.txt").read_text()) == (3, "mine")
    assert Path("disk/step-00000003").exists()
    assert json.loads(set_aside()["final/run_summary.json"])["steps"] == 2
    assert "checkpoints/step-00000002/manifest.json" in set_aside()


@pytest.mark.parametrize("name", ["run_summary.json", Receipt.FILE, "tokenizer.json"])
def test_an_export_behind_a_link_that_is_cut_short_is_mended(name):
    Path("run").mkdir()
    Path("run/final").symlink_to("../big")
    run(1)
    replace = Path.replace

    def die(source, destination):
        if destination == Path("run/final", name).absolute() or destination == Path("run/final", name):
            raise KeyboardInterrupt
        return replace(source, destination)

    with mock.patch.object(Path, "replace", die), pytest.raises(KeyboardInterrupt):
        run(2)
    assert not Path("big/run_summary.json").exists()
    run(2)
    assert (step_in("big"), set_aside()) == (2, {})


def test_a_new_run_refuses_to_move_its_own_inputs():
    run(1)
    shutil.copy("ragged.jsonl", "run/final")
    Path("alias").symlink_to("run/final")
    for given in (
        {"model": "run/final", "lora_rank": 2},
        {"model": "alias"},
        {"tokenizer": "run/checkpoints/step-00000001"},
        {"warmstart_from": "run"},
        {"data": "run/final/*.jsonl"},
        {"val_data": "alias/ragged.jsonl"},
    ):
        with pytest.raises(InputError, match="a new run there would move it aside"):
            run(1, resume="never", **given)
    assert not set_aside()


def test_the_hubs_final_gets_only_the_model_and_keeps_what_its_owner_put_there(hub):
    pytest.importorskip("peft")
    run(1, "base")
    settings = {"model": Path("base/final").absolute(), "data": ragged_file().absolute(), "lora_rank": 2}
    run(1, **settings)
    own = {f"final/{path.name}" for path in Path("run/final").iterdir()}
    for name in (".env", "diary.txt"):
        Path("run/final", name).write_text("A=1")
    run(1, hub_repo=REPO, **settings)
    repo = hub.repo(REPO)
    assert {path for path in repo.tree() if path.startswith("final/")} == own
    assert not [path for path in own if str(Path.cwd()).encode() in repo.read(path)]
    repo.write("final/model-mine.safetensors", b"added", large=True)
    repo.write("final/adapter_model.safetensors", b"tuned by hand", large=True)
    repo.write("final/generation_config.json", b"edited")
    run(2, hub_repo=REPO, **settings)
    assert repo.read("final/model-mine.safetensors") == b"added"
    assert repo.read("final/adapter_model.safetensors") == Path("run/final/adapter_model.safetensors").read_bytes()
    assert {repo.read(path) for path in repo.tree() if path.startswith("replaced-")} == {b"tuned by hand", b"edited"}


def test_a_users_latest_json_is_not_taken_for_a_damaged_pointer(capsys):
    train("run", max_steps=1, data=ragged_file())
    Path("mine").mkdir()
    Path("mine/latest.json").write_text('{"release": "mine"}')
    for command in ("checkpoints pull run", "train --resume run --max-steps 2", "train --preset tiny --max-steps 1"):
        assert main([*command.split(), "--out", "mine"]) == 2
        assert "holds no run, but has latest.json" in capsys.readouterr().err
    assert Path("mine/latest.json").read_text() == '{"release": "mine"}'
