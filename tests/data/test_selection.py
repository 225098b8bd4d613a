"""Which files --data and --val-data stand for: each row once, and none that is held out."""

import json
import os
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
import torch

import plimsoll
from plimsoll import InputError
from plimsoll.cli.main import main
from plimsoll.config.settings import Settings
from plimsoll.data.reading.source import Listing, Source
from plimsoll.engine.ranks import Ranks
from plimsoll.training.sources import find_data
from support.mixes import mix, write_recipe
from support.runs import assert_matches, train, write_jsonl

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{64 * '0'}\nsize 12345\n"


def content(path):
    """One row, which is the file's own path."""
    return json.dumps({"text": path}) + "\n" if ".json" in path else f"text\n{path}\n" if ".csv" in path else path


def lay_out(names, folder="d"):
    """`a>b` is a link."""
    for name, _, target in (each.partition(">") for each in names.split()):
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(target) if target else path.write_text(content(name))


def publish(hub, names, name="owner/set"):
    repo = hub.create(name, "dataset")
    for path in names.split():
        repo.write(path, content(path).encode())
    return repo


def texts(listing):
    return " ".join(example.text for _, example in listing.examples())


def read(name, **options):
    return texts(Listing.of(Source(name, **options)))


def found(data, val_data=None, **settings):
    both = find_data(Settings(data=data, val_data=val_data, **settings), Ranks(torch.device("cpu")))
    return [texts(each.content) for each in both if each]


@pytest.mark.parametrize(
    ("kept", "left_out"),
    [
        ("data.jsonl", "test.jsonl"),
        ("a.jsonl b.csv", "val.csv Test.jsonl holdout_2.jsonl eval/x.jsonl test.txt testset.json"),
        ("abstract.jsonl citation.jsonl notice.csv", "CITATION NOTICE.txt"),
        ("train.jsonl", "held_out.jsonl hold-out.csv testb.json devtest.jsonl metadata.json LICENSE-DATA log"),
        ("license_plates.csv", "a.jsonl:Zone.Identifier"),
        ("a.txt ship_log.txt", "log.txt train_log.txt slurm-7.err job.o7"),
        ("train.jsonl", "validate.jsonl train_test.jsonl"),
        ("training_data.jsonl", "training_data_val.jsonl"),
        ("dev_chat_train.jsonl", "dev_chat_test.jsonl"),
        ("eval_2024/train.jsonl", "eval_2024/test.jsonl"),
        ("data/part-00000-of-00002.jsonl data/part-00001-of-00002.jsonl", ""),
        ("Train.csv", "Test.csv Valid.csv"),
        ("fruit.jsonl", "fruit_test.jsonl fruitDev.jsonl"),
        ("wiki.train.txt", "wiki.test.txt wiki.dev.txt"),
        ("training_data/train.jsonl", "training_data/test.jsonl training_data/test_hard.jsonl"),
        ("eval_sets/train.jsonl", "test/train_like.jsonl"),
        ("data/train-00000-of-00001.jsonl", "data/unsupervised-00000-of-00001.jsonl"),
        ("extra.jsonl train_1.jsonl train_2.jsonl", ""),
        ("contest.md latest.md training.md", "README.md photo.png make.py requirements.txt ~$a.xlsx .git/a.txt"),
        ("data-00000-of-00001.jsonl", "cache-0123456789abcdef.arrow state.json"),
    ],
)
def test_a_folder_a_glob_and_a_repo_leave_out_the_same_files(kept, left_out, hub):
    lay_out(f"{kept} {left_out}", "d [old]")
    shutil.copytree("d [old]", "d")
    publish(hub, f"{kept} {left_out}")
    assert read("d [old]") == read("d/**/*") == read("owner/set") == kept


@pytest.mark.parametrize(
    ("names", "message", "train"),
    [
        ("a.md testing.md", "testing.md may be a test or validation file", "a.md"),
        ("a.md dev/notes.md", "dev/notes.md may be", "a.md"),
        ("a.csv blood-test.csv", "blood-test.csv may be", "a.csv"),
        ("mytest.csv mytrain.csv", "mytest.csv may be", "mytrain.csv"),
        ("all.jsonl test.jsonl train.jsonl", "all.jsonl belongs to no split", "train.jsonl"),
        ("test.jsonl", "nothing to train on", None),
        ("TODO.txt a.jsonl", "plain text, such as .*TODO.txt, and rows", None),
        ("book.txt index.csv", "and rows, such as .*index.csv", None),
        ("a.csv a.jsonl", "a.csv and .*a.jsonl may be the same rows", None),
    ],
)
def test_a_doubt_is_refused_and_the_split_settles_it(names, message, train, hub):
    lay_out(names)
    publish(hub, names)
    for name in ("d", "d/**", "owner/set"):
        with pytest.raises(InputError, match=message):
            read(name)
        assert read(name, split="all") == names
        assert train is None or read(name, split="train") == train


@pytest.mark.parametrize("odd", ["b.xls", "b.zip", "b.pdf", "b.jsonl.1", "part-0001"])
def test_a_file_of_no_known_kind_is_refused_by_name(odd, hub):
    lay_out(f"a.jsonl {odd}")
    publish(hub, f"a.jsonl {odd}")
    for name in ("d", "d/*", "owner/set"):
        with pytest.raises(InputError, match=f"no known kind, such as {odd}"):
            read(name)
    assert read("d/*.jsonl") == "a.jsonl"


def test_a_repo_is_read_in_all_its_formats_but_for_its_documents(hub):
    publish(hub, "a.jsonl b.jsonl c.csv DATASHEET.md")
    assert read("owner/set") == "a.jsonl b.jsonl c.csv"


def test_a_test_file_is_read_where_it_is_named_or_is_not_trained_on():
    lay_out("a.jsonl test.jsonl")
    assert read("d/test.jsonl") == read("d/test*") == read("d", split="test") == "test.jsonl"
    assert read("d/*", is_trained_on=False) == read("d", is_trained_on=False) == "a.jsonl test.jsonl"


def test_a_topic_in_a_glob_does_not_let_its_test_files_in():
    lay_out("dev_chat_train.jsonl dev_chat_test.jsonl eval_a/data.jsonl eval_a/test.jsonl")
    assert read("d/dev_chat_*") == "dev_chat_train.jsonl"
    with pytest.raises(InputError, match="may be a test or validation file"):
        read("d/eval_*/*.jsonl")


def test_what_other_commands_write_among_the_data_is_not_data():
    result = "scores/0123456789abcdef/a-jsonl-0123456789ab.json"
    lay_out(f"a.jsonl m.gguf m.Modelfile report.html job/job.json job/.plimsoll-files.json {result}")
    assert read("d") == "a.jsonl"


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("x.jsonl self>. again>. sub/up>..", "x.jsonl"),
        ("x.jsonl y.jsonl>x.jsonl a.jsonl>y.jsonl", "x.jsonl"),
        ("a/x.jsonl b/y.jsonl a/b>../b b/a>../a", "a/x.jsonl b/y.jsonl"),
        ("x.jsonl ../outside/y.jsonl up>.. z>../outside", "x.jsonl ../outside/y.jsonl"),
        ("x.jsonl test.jsonl y.jsonl>test.jsonl", "x.jsonl"),
    ],
)
def test_links_add_no_row_twice(names, expected):
    lay_out(names)
    for name in ("d", "d/**/*.jsonl"):
        assert sorted(read(name).split()) == sorted(expected.split())


def test_a_hard_link_is_the_same_file_and_a_link_to_nowhere_is_an_error():
    lay_out("x.jsonl")
    os.link("d/x.jsonl", "d/y.jsonl")
    assert read("d") == "x.jsonl"
    lay_out("z.jsonl>unmounted.jsonl")
    with pytest.raises(InputError, match=r"Cannot read d/z.jsonl"):
        read("d")


@pytest.mark.parametrize(
    ("data", "val_data", "expected"),
    [
        (["d/x.jsonl", "d/y.jsonl", "d/x.jsonl"], None, ["x.jsonl y.jsonl"]),
        (["d/y.jsonl", "./d", "d/*"], None, ["y.jsonl x.jsonl"]),
        ("d/*.jsonl", "d/y.jsonl", ["x.jsonl", "y.jsonl"]),
        ("d", "link.jsonl", ["x.jsonl", "y.jsonl"]),
        (["d", "e"], ["d/x.jsonl", "e/mine.jsonl"], ["y.jsonl train.jsonl", "x.jsonl mine.jsonl"]),
        ("e", ["./e/", "e/mine.jsonl"], ["train.jsonl", "val.jsonl mine.jsonl"]),
        ("d/x.jsonl", "./d/x.jsonl", ["x.jsonl", "x.jsonl"]),
        ("d", "d", ["x.jsonl y.jsonl"] * 2),
        ("d", "d/*", ["x.jsonl y.jsonl"] * 2),
    ],
)
def test_every_source_is_read_once_and_without_the_validation_files(data, val_data, expected):
    lay_out("x.jsonl y.jsonl ../link.jsonl>d/y.jsonl")
    lay_out("train.jsonl val.jsonl mine.jsonl", "e")
    assert found(data, val_data) == expected


def test_what_cannot_be_combined_is_refused(hub):
    lay_out("x.jsonl y.jsonl")
    mix("d", workers=1)
    with pytest.raises(InputError, match="mix is a mix, which cannot be read together"):
        found(["d", "mix"])
    with pytest.raises(InputError, match="none is left to train on"):
        found("d/x.jsonl", "d/*")
    with pytest.raises(InputError, match="names 2 data sets on the Hub"):
        found(["owner/a", "owner/b"], data_revision="main")


def fruit(path, first, last):
    return str(write_jsonl(path, [{"prompt": f"Fruit {n}?", "completion": f" plum {n}"} for n in range(first, last)]))


def test_several_sources_are_one_run_although_the_data_sets_among_them_grow(hub):
    repos = [hub.create(name, "dataset") for name in ("owner/a", "owner/b")]
    for repo, first in zip(repos, (0, 10), strict=True):
        repo.write("a.jsonl", Path(fruit("part.jsonl", first, first + 10)).read_bytes())
    data = ["owner/a", "owner/b", fruit("own.jsonl", 20, 25)]
    reference = train("joined", data=fruit("all.jsonl", 0, 25), max_steps=4)
    train("run", data=data, max_steps=4, stop_after_steps=1)
    for repo in repos:
        repo.write("b.jsonl", Path("all.jsonl").read_bytes())
    train("run", data=data, max_steps=4, stop_after_steps=1)
    assert_matches(train("run", max_steps=4), reference)


@pytest.mark.parametrize("out", ["d/o", "d"])
def test_a_run_inside_its_data_resumes(out):
    Path("d").mkdir()
    fruit("d/fruit.jsonl", 0, 20)
    train(out, data="d", max_steps=2, stop_after_steps=1, cache_dir="d/cache")
    assert plimsoll.train(out=out).step == 2
    assert [file.name for file in Listing.of(Source("d/**/*")).files] == ["d/fruit.jsonl"]


def test_a_folder_with_data_in_it_does_not_become_a_run_unnoticed():
    lay_out("x.jsonl o/y.jsonl")
    with pytest.raises(InputError, match=r"d/o/y.jsonl lies in the run's folder"):
        found("d", out="d/o")


def test_a_stored_run_keeps_the_files_that_it_began_with(hub):
    lay_out("a.csv test.jsonl x.jsonl y.jsonl>x.jsonl z.xlsx z.zip")
    publish(hub, "a.jsonl b.jsonl c.csv")
    assert found("d", "d/x.jsonl", split_version=1) == ["a.csv test.jsonl x.jsonl x.jsonl", "x.jsonl"]
    assert found("d/*", split_version=1) == ["a.csv test.jsonl x.jsonl x.jsonl"]
    assert found("owner/set", split_version=1) == ["a.jsonl b.jsonl"]
    Path("labels.csv").write_text("text,See you at six.\ncall,Ring me back.\n")
    assert found("labels.csv", split_version=1) == ["call"]


@pytest.mark.parametrize("before", ["", '{"text": "a"}\n'])
def test_names_from_a_file_reach_the_terminal_escaped(before, capsys):
    Path("x\x1b[2J.jsonl").write_text(before + '{"\\u001b[31mred": 1}\n')
    assert main(["preview", "--data", "x\x1b[2J.jsonl"]) == 2
    assert main(["preview", "--data", "x\x1b[2J.jsonl", "--skip-broken-rows"]) == (0 if before else 2)
    printed = "".join(capsys.readouterr())
    assert "\x1b" not in printed
    assert "\\x1b[31mred" in printed


def test_a_file_in_a_training_folder_is_not_left_out_for_a_word_in_its_name():
    lay_out("train/math.jsonl train/unit_test_writing.jsonl")
    with pytest.raises(InputError, match="may just be called so"):
        read("d")


def test_neither_a_word_in_a_globs_folder_nor_an_evaluations_result_is_taken_for_training_data():
    lay_out("a/dev_chat/train.jsonl a/dev_chat/test.jsonl evals/0123456789abcdef/loss.json")
    assert read("d/*/dev_chat/*.jsonl") == read("d") == "a/dev_chat/train.jsonl"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("train.jsonl val.jsonl test.jsonl", "val.jsonl"),
        ("train/a.jsonl dev/a.jsonl dev/b.jsonl", "dev/a.jsonl dev/b.jsonl"),
        ("a.jsonl a_dev.jsonl", "a_dev.jsonl"),
        ("a.jsonl b.jsonl", "a.jsonl b.jsonl"),
        ("test.jsonl", "test.jsonl"),
        ("train.jsonl", "train.jsonl"),
        ("Test.csv Train.csv Valid.csv", "Valid.csv"),
        ("Test.csv Train.csv", "Test.csv"),
        ("data.jsonl holdout.jsonl", "holdout.jsonl"),
    ],
)
def test_a_folder_or_a_data_set_to_validate_on_gives_its_validation_split(hub, files, expected):
    lay_out(files)
    lay_out("own.jsonl", ".")
    publish(hub, files)
    assert found("own.jsonl", "d") == found("own.jsonl", "owner/set") == ["own.jsonl", expected]


def test_the_training_files_are_never_taken_for_a_missing_validation_split():
    lay_out("train.jsonl test.jsonl")
    with pytest.raises(InputError, match=r"splits are: train, test.\n.*--val-data the files"):
        found("d/train.jsonl", "d")
    lay_out("val.jsonl")
    assert found("d/train.jsonl", "d") == ["train.jsonl", "val.jsonl"]
    assert found("d/train.jsonl", "d", split_version=1) == ["train.jsonl", "train.jsonl"]


def test_notes_beside_rows_are_read_only_if_named_or_by_a_run_that_began_with_them():
    lay_out("a.jsonl notes.md")
    with pytest.raises(InputError, match=r"plain text, such as d/notes.md"):
        found("d")
    assert found(["d/*.jsonl", "d/*.md"]) == found("d", split_version=2) == ["a.jsonl notes.md"]
    assert found("d", "d/notes.md") == ["a.jsonl", "notes.md"]


@pytest.mark.parametrize("name", ["p.txt", "p.jsonl", "p.parquet", "p.csv.gz"])
@pytest.mark.parametrize("stub", [LFS_POINTER, "/annex/objects/SHA256E-s5--ab.txt\n"])
def test_a_pointer_to_a_file_that_was_not_fetched_is_refused(name, stub):
    Path(name).write_text(stub)
    with pytest.raises(InputError, match=r"is a pointer of Git LFS.*\n.*git lfs pull"):
        found(name, skip_broken_rows=True)
    assert name != "p.txt" or found(name, split_version=2) == found(name, split_version=1) == [stub]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_rows_that_are_marked_as_held_out_are_not_trained_on_unasked(suffix):
    table, name = pa.table({"text": list("abcd"), "Split": ["train", "Test", "dev", None]}), f"all.{suffix}"
    writers = {"csv": pyarrow.csv.write_csv, "parquet": pyarrow.parquet.write_table}
    writers.get(suffix, lambda table, path: write_jsonl(path, table.to_pylist()))(table, name)
    with pytest.raises(InputError, match=r"`split` is 'Test'.*\n.*--data-split train"):
        found(name, skip_broken_rows=True)
    lay_out("x.jsonl")
    assert found(["d", name], data_split="train") == ["x.jsonl a d"]
    shutil.copy(name, f"train.{suffix}")
    whole = [found(name, data_split="all"), found(name, split_version=2), found(f"train.{suffix}")]
    assert whole == [found("d", name)[1:]] * 3 == [["a b c d"]] * 3


def test_a_cache_with_marked_rows_does_not_serve_a_run_without_them():
    write_jsonl("all.jsonl", [{"prompt": "a", "completion": "b", "split": each} for each in ("train", "test")])
    runs = (train(split, data="all.jsonl", data_split=split, max_steps=None, epochs=1) for split in ("all", "train"))
    assert [rows[0]["samples"] for rows in runs] == [2, 1]


def test_a_test_file_that_was_cut_from_the_training_rows_stops_a_new_run_and_no_stored_one():
    Path("d").mkdir()
    fruit("d/data.jsonl", 0, 12)
    run = {"data": "d", "max_steps": None, "epochs": 2, "batch_size": 99}
    train("before", stop_after_steps=1, **run)
    fruit("d/test.jsonl", 9, 12)
    Path("d/test_2.csv").write_text("id,prompt\n1,Fruit 1?\n")
    with pytest.raises(
        InputError, match=r"data.jsonl, line 10 .* copy of d/test.jsonl, line 1,.*\n.*--val-data d/test"
    ):
        train("new", **run)
    with pytest.raises(InputError, match="which is held out"):
        train("new", data="d", streaming=True)
    assert main(["mix", write_recipe("d"), "--out", "mix"]) == 2
    assert train("new", val_data="d/test.jsonl", **run)[0]["samples"] == 9
    assert_matches(train("before", **run), train("asked", data_split="train", **run))


def test_a_report_of_any_name_is_not_data_and_another_page_is_not_passed_over():
    Path("d").mkdir()
    train("d/o", data=fruit("d/a.jsonl", 0, 8), max_steps=1)
    assert main(["report", "d/o", "--out", "d/rep.html"]) == 0
    assert [file.name for file in Listing.of(Source("d")).files] == ["d/a.jsonl"]
    lay_out("page.html")
    with pytest.raises(InputError, match=r"1 file of no known kind, such as page.html"):
        read("d")


def test_a_folder_to_validate_on_is_not_trained_on_in_part(caplog):
    lay_out("a.jsonl held/val.jsonl held/more.jsonl fr/train/a.jsonl fr/val/a.jsonl")
    assert found("d", "d/fr", data_split="train") == ["fr/train/a.jsonl", "fr/val/a.jsonl"]
    shutil.rmtree("d/fr")
    with caplog.at_level("INFO", "plimsoll"):
        assert found("d", "d/held") == ["a.jsonl", "held/val.jsonl"]
    assert "d/held: leaving out 1 file of other splits, such as more.jsonl" in caplog.text
