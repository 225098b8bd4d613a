"""Folders, globs and data sets on the Hub."""

import json
import random
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import zstandard

from plimsoll import CheckpointError, InputError
from plimsoll.data.reading.rows import FieldNames
from plimsoll.data.reading.source import Listing, Source, pinned
from support.hub import refuse

CARD = """---
configs:
- config_name: everything
  default: true
  data_files: data/*/*
- config_name: sample
  data_files:
  - {split: train, path: [sample/a-*.jsonl, "sample/b-[01].jsonl"]}
  - {split: validation, path: sample/**/held.jsonl}
- config_name: by-folder
  data_dir: other
---
# A card
"""
LAYOUTS = {
    "folders": ["train/chunk1/example_train_0.jsonl", "train/chunk2/x.jsonl", "validation/x.jsonl", "test/x.jsonl"],
    "names": ["my-train.jsonl", "train_2.jsonl", "dev.jsonl", "test.jsonl"],
    "shards": [f"data/{split}-0000{n}-of-00002.jsonl" for split in ("train", "test_sft") for n in (0, 1)],
    "no splits": ["a.jsonl", "deep/er/b.jsonl", ".hidden/c.jsonl"],
    "card": [
        *("data/2023/a.jsonl", "data/2024/b.jsonl", "other/train.jsonl", "other/test.jsonl"),
        *("sample/a-1.jsonl", "sample/b-1.jsonl", "sample/b-2.jsonl", "sample/x/y/held.jsonl"),
    ],
}


def fingerprint(source):
    return Listing.of(source).fingerprint()


def lay_out(paths, folder="set"):
    """Each file has one row, which is its own path."""
    for path in paths:
        Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, path).write_text(json.dumps({"text": path}) + "\n" if ".json" in path else path)


def texts(name, **options):
    return [example.text for _, example in Listing.of(Source(name, **options)).examples()]


@pytest.mark.parametrize(
    ("layout", "config"),
    [*((layout, None) for layout in LAYOUTS), ("card", "sample"), ("card", "by-folder")],
)
def test_a_config_and_a_split_have_the_files_that_datasets_gives_them(layout, config, hub):
    lay_out(LAYOUTS[layout])
    Path("set/README.md").write_text(CARD if layout == "card" else "# A card")
    repo = hub.create("owner/set", "dataset")
    for path in [*LAYOUTS[layout], "README.md"]:
        repo.write(path, Path("set", path).read_bytes())
    reference = datasets.load_dataset_builder("set", config, cache_dir="cache").config.data_files
    assert "train" in reference
    for split, files in [*reference.items(), (None, reference["train"])]:
        expected = sorted(str(Path(file).relative_to(Path("set").resolve())) for file in files)
        for name in ("set", "owner/set"):
            assert texts(name, config=config, split=split and str(split)) == expected


def test_a_folder_that_datasets_saved():
    splits = {name: datasets.Dataset.from_dict({"text": [name], "n": [1]}) for name in ("train", "validation")}
    datasets.DatasetDict(splits).save_to_disk("saved")
    assert (texts("saved"), texts("saved", split="dev"), texts("saved/train")) == (["train"], ["validation"], ["train"])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (Source("set/*.csv"), "matches no data file"),
        (Source("set/absent"), "is not a file or a folder"),
        (Source("absent/data.jsonl"), "is not a file or a folder"),
        (Source("set", config="tiny"), "Its configs are: everything, sample, by-folder.*\n.*--data-config"),
        (Source("set", config="sample", split="test"), "Its splits are: train, validation.*\n.*--data-split"),
        (Source("set/other/test.jsonl", split="test"), "has no config or split"),
        (Source("set", revision="main"), "has no revisions"),
        (Source("owner/absent"), "not a path here, nor a data set on the Hub"),
        (Source("owner/empty"), "has no data files"),
        (Source("owner/empty", revision="v9"), "has no revision v9"),
    ],
)
def test_a_source_that_is_not_there(source, message, hub):
    lay_out(LAYOUTS["card"])
    Path("set/README.md").write_text(CARD)
    hub.create("owner/empty", "dataset")
    with pytest.raises(InputError, match=message):
        fingerprint(source)


def test_the_fingerprint_covers_content_and_fields_and_not_the_place(hub):
    lay_out(["a.jsonl"])
    lay_out(["a.jsonl"], "moved")
    repo = hub.create("owner/set", "dataset")
    repo.write("a.jsonl", Path("set/a.jsonl").read_bytes(), large=True)
    first, before = fingerprint(Source("set")), pinned(Source("owner/set"))
    assert first == fingerprint(Source("moved/a.jsonl")) == fingerprint(Source("owner/set"))
    assert hub.count("resolve") == 0
    repo.write("a.jsonl", b'{"text": "other"}', large=True)
    assert fingerprint(before) == first != fingerprint(Source("owner/set"))
    assert first != fingerprint(Source("set", fields=FieldNames(text="text")))


def noise(rows, size=2000):
    generator = random.Random(0)
    return [generator.randbytes(size // 2).hex() for _ in range(rows)]


def test_a_large_file_survives_a_failing_request_and_a_flipped_byte_is_caught(hub):
    rows, repo = noise(1500), hub.create("owner/set", "dataset")
    lines = "".join(json.dumps({"text": text}) + "\n" for text in rows).encode()
    repo.write("train/a.jsonl.zst", zstandard.compress(lines), large=True)
    repo.write("test/a.jsonl", lines, large=True)
    hub.fail(lambda request: request.route == "resolve" and hub.count("resolve") == 2, refuse(503))
    assert texts("owner/set") == rows
    repo.flip_a_byte("test/a.jsonl")
    with pytest.raises(CheckpointError, match="does not match its SHA-256"):
        texts("owner/set", split="test", skip_broken=True)


def test_a_row_group_is_fetched_without_the_rest_of_its_file_and_an_outage_is_no_damage(hub):
    rows = noise(6000)
    pq.write_table(pa.table({"text": rows, "html": rows[::-1]}), "a.parquet", row_group_size=300)
    hub.create("owner/set", "dataset").write("a.parquet", Path("a.parquet").read_bytes(), large=True)
    listing = Listing.of(Source("owner/set", patience=0))
    opened = listing.open(listing.files[0])
    assert [example.text for _, example in opened.part(7)] == rows[2100:2400]
    spans = [request.headers["Range"][6:].split("-") for request in hub.requests if request.route == "resolve"]
    assert sum(int(last) - int(first) for first, last in spans) < listing.files[0].size / 10
    hub.fail("resolve", refuse(503), times=None)
    with pytest.raises(CheckpointError, match="HTTP 503"):
        list(opened.part(15))


@pytest.mark.parametrize("write", [pq.write_table, pa.feather.write_feather], ids=["parquet", "feather"])
def test_a_columnar_file_that_is_read_whole_is_fetched_once_and_hashed(write, hub, monkeypatch, request):
    monkeypatch.setattr("plimsoll.data.reading.hub._COPY_BLOCK_BYTES", 100_000)
    rows, name = noise(200), f"a.{request.node.callspec.id}"
    write(pa.table({"text": rows, "html": noise(200, 6000)}), name)
    repo = hub.create("owner/set", "dataset")
    repo.write(name, Path(name).read_bytes(), large=True)
    assert texts("owner/set") == rows
    assert hub.count("resolve") == -(-Path(name).stat().st_size // 100_000)
    repo.flip_a_byte(name)
    with pytest.raises(CheckpointError, match="does not match its SHA-256"):
        texts("owner/set")
