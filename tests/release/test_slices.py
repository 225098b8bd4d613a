"""Format 2, without ranks. Its fixture is the run of format 1's, saved by two ranks under zero3."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import plimsoll
from plimsoll import DivergedError
from plimsoll.checkpoint.saved import open_model
from plimsoll.checkpoint.tensors import Slice, StoredTensors, listing, write_slices
from plimsoll.storage.files import DamageError
from plimsoll.store import layout
from plimsoll.store.catalogue import Manifest
from plimsoll.store.local import LocalStore
from plimsoll.training.saving import writers_of
from support.runs import assert_matches, assert_same_tensors, metrics, pointed, read_json, tensors
from support.stores import REPO

FIXTURES = Path(__file__).parents[1] / "fixtures"
DRAFT = Manifest(run_id="ours", step=1)
TABLE = "model.embed_tokens.weight"


@pytest.fixture
def sliced():
    shutil.copytree(FIXTURES / "format-2", ".", dirs_exist_ok=True)
    shutil.copy(FIXTURES / "format-1/rows.jsonl", ".")
    return pointed("run")


def weights_in(folder):
    return {name: tensor for name, tensor in tensors(folder).items() if ":" not in name}


def test_a_run_stored_in_format_2_resumes_and_is_mirrored(sliced, hub, cli):
    assert f"{TABLE}@0" in load_file(sliced / "model-000.safetensors")
    assert_same_tensors(sliced, pointed(FIXTURES / "format-1/run"), tolerance=1e-5)
    plimsoll.train(out="run", hub_repo=REPO, max_steps=2)
    hub.requests.clear()
    torch.testing.assert_close(dict(open_model(REPO).weights()), weights_in(sliced), rtol=0, atol=0)
    assert not [request.path for request in hub.requests if "optimizer" in request.path]
    cli("checkpoints", "verify", REPO)
    plimsoll.train(out="pulled", hub_repo=REPO, max_steps=4)
    assert_matches(metrics("pulled"), read_json(FIXTURES / "format-1/unbroken.json"), tolerance=1e-4)


def test_an_export_and_a_warm_start_join_the_slices(sliced, cli):
    cli("export", "run", "--out", "model", "--dtype", "fp32")
    plimsoll.train(out="warm", warmstart_from="run", data="rows.jsonl", seq_len=64, max_steps=1, lr=1e-12)
    for folder in ("model", "warm/final"):
        torch.testing.assert_close(tensors(folder), weights_in(sliced), rtol=0, atol=1e-9)


def moved(slicing, end=0, start=0):
    first, second = slicing["slices"]
    first[1] += end
    second[0] += start


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda slicing: moved(slicing, end=1), "overlap, leave a gap"),
        (lambda slicing: moved(slicing, start=1), "overlap, leave a gap"),
        (lambda slicing: slicing["slices"].pop(), "overlap, leave a gap"),
        (lambda slicing: slicing["slices"].clear(), "overlap, leave a gap"),
        (lambda slicing: slicing["shape"].append(2), "do not make up its shape"),
        (lambda slicing: moved(slicing, end=1, start=1), "a slice cannot be read"),
        (lambda slicing: slicing.update(slices=[[0, 1028, "model-000.safetensors"]]), "are not as manifest.json has"),
        (lambda slicing: slicing.update(slices=[[0, 1028, "other.safetensors"]]), "does not list all"),
        (lambda slicing: slicing.update(slices=[[0, 1028, "../model-000.safetensors"]]), "leaves its folder"),
    ],
)
def test_slices_that_do_not_fit_are_damage_whatever_the_hashes_say(edit, words, sliced, cli):
    manifest = read_json(sliced / "manifest.json")
    edit(manifest["slicings"][manifest["tensors"][TABLE]])
    (sliced / "manifest.json").write_bytes(content := json.dumps(manifest).encode())
    pointer = read_json("run/latest.json") | {"manifest_sha256": hashlib.sha256(content).hexdigest()}
    Path("run/latest.json").write_text(json.dumps(pointer))
    for command in (["checkpoints", "verify", "run"], ["export", sliced, "--out", "model"]):
        assert words in "".join(cli(*command, status=4))


@pytest.mark.parametrize("second", [(2, 2), (1, 3), (0, 4)], ids=["gap", "overlap", "twice"])
def test_slices_that_do_not_fit_never_get_a_checkpoints_name(second):
    def write(folder):
        spans = [(0, 4) if second == (0, 4) else (0, 2), second]
        parts = [[Slice("w", (4,), start, torch.ones(stop - start))] for start, stop in spans]
        return listing(DRAFT, [write_slices(folder, part, rank, 99, ()) for rank, part in enumerate(parts)])

    with pytest.raises(DamageError, match="slices of w overlap"):
        LocalStore(Path("run")).commit(write)
    assert list(Path("run").rglob("*")) == [Path("run/checkpoints")]


@pytest.mark.parametrize("ranks", [1, 8, 23, 64])
def test_files_stay_few_and_the_manifest_small_on_any_ranks(ranks, monkeypatch):
    monkeypatch.setattr(layout, "_SMALLEST_FILE_BYTES", 1)
    names = [f"layers.{n}.weight{key}" for keys in ([""], [":first", ":second"]) for n in range(30) for key in keys]
    whole = {"none": torch.ones(0, 3), "few": torch.randn(3)} | {name: torch.randn(23, 64) for name in names}
    writer_of = writers_of([True] * ranks)
    file_bytes = layout.full_file_bytes(sum(each.nbytes for each in whole.values()), len(set(writer_of)))

    def slices_for(writer):
        for name, tensor in whole.items():
            size = -(-tensor.numel() // ranks)
            for start in (rank * size for rank in range(ranks) if writer_of[rank] == writer):
                yield Slice(name, tuple(tensor.shape), start, tensor.flatten()[start : start + size])

    def write(folder):
        return listing(DRAFT, [write_slices(folder, slices_for(each), each, file_bytes, ()) for each in set(writer_of)])

    saved = LocalStore(Path("run")).commit(write)
    assert 32 <= len(saved.manifest.files) <= 80
    assert (saved.folder / "manifest.json").stat().st_size < 40_000
    stored = StoredTensors(saved.folder, saved.manifest)
    for joined in (tensors(saved.folder), {name: stored.read(name) for name in whole}):
        torch.testing.assert_close(joined, whole, rtol=0, atol=0)


def test_a_buffer_may_be_infinite_and_a_weight_may_not():
    def write(name, value):
        return write_slices(Path(), [Slice.whole(name, torch.tensor(value).bfloat16())], 0, 99, buffers={"bound"})

    (file,) = write("bound", -torch.inf).files
    torch.testing.assert_close(load_file(file), {"bound": torch.tensor(-torch.inf)})
    for name, value in (("weight", torch.inf), ("bound", torch.nan)):
        with pytest.raises(DivergedError, match=name):
            write(name, value)
