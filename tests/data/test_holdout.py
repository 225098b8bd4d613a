"""What is validated on is not trained on. Each side is read back as text, and compared with the files."""

import json
import shutil
import tracemalloc
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import plimsoll
from plimsoll import InputError
from plimsoll.config.parsing import parse_settings
from plimsoll.config.resolve import with_defaults
from plimsoll.data.encoding.tokenizer import load_tokenizer
from plimsoll.data.reading import reader
from plimsoll.data.sampling import documents, pools
from plimsoll.data.sampling.holdout import hold_out
from plimsoll.data.shards import corpus
from plimsoll.engine.ranks import Ranks
from plimsoll.training.dataset import DataOpener
from plimsoll.training.sources import find_data
from support.mixes import EOS, mix, prose, samples_of, text_file
from support.runs import TINY, assert_identical, column, metrics, read_json, train, write_jsonl

TOKENIZER = load_tokenizer("bytes")
GROWING = {"auto_grow": True, "grow_plan": "48,96", "grow_every_steps": 2}
both_ways = pytest.mark.parametrize("streaming", [False, True])


class Sides(NamedTuple):
    """Samples, with `$` for EOS."""

    trained: list[str]
    held: list[str]
    said: str


def fruit(path, numbers):
    return str(write_jsonl(path, [{"prompt": f"Fruit {n}?", "completion": f" plum {n}"} for n in numbers]))


def as_text(sample):
    return "".join("$" if token == EOS else chr(token) for token in sample.tokens.tolist())


def numbers(texts):
    return sorted(int(text.split()[-1].rstrip("$")) for text in texts)


def load(split_version=3, **given):
    settings = with_defaults(parse_settings(TINY | {"seq_len": 96, "batch_size": 4, "max_steps": 1} | given), 1)
    settings, ranks = settings.model_copy(update={"split_version": split_version}), Ranks(torch.device("cpu"))
    return DataOpener(settings, TOKENIZER, 257, ranks).load(*find_data(settings, ranks))


def sides(**given):
    """One epoch, and the validation set."""
    data, trained = load(**given), []
    with closing(data.steps) as steps:
        cursor = steps.start(96)
        while not cursor.epoch:
            step = steps.after(cursor)
            trained += [as_text(step.corpus.read(entry)) for entry in step.entries]
            cursor = step.after
    return Sides(trained, [as_text(sample) for sample in samples_of(data.validation)], data.held_out)


def letters(samples):
    """Each document of these tests is made of one letter."""
    return Counter("".join(samples).replace("$", "").replace(" ", ""))


@pytest.fixture
def small_pools(monkeypatch):
    monkeypatch.setattr(pools, "POOL_TOKENS", 400)
    monkeypatch.setattr(pools, "BATCH_CHARACTERS", 60)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(reader, "_PIECE_CHARACTERS", 100)


def test_rows_in_both_files_are_left_out_of_training_and_counted(capsys):
    run = {"data": fruit("fruit.jsonl", range(1, 49)), "val_data": fruit("v.jsonl", range(45, 53))}
    [row] = train("run", **run, max_steps=None, epochs=1, batch_size=900)
    assert row["samples"] == 44
    assert "8 more for validation; 4 copies of validation rows left out of training" in capsys.readouterr().out


@pytest.mark.parametrize("way", [{}, {"streaming": True}, {"batch_size": None, "batch_tokens": 100}])
def test_every_copy_of_a_validation_row_is_left_out(way):
    data, validation = fruit("fruit.jsonl", [*range(1, 49), 46, 46, 2]), fruit("v.jsonl", range(45, 53))
    trained, held, said = sides(data=data, val_data=validation, **way)
    assert (numbers(trained), numbers(held)) == (sorted([*range(1, 45), 2]), [*range(45, 53)])
    assert "6 copies" in said


@both_ways
def test_the_training_rows_themselves_are_all_trained_on_and_a_superset_is_refused(streaming):
    data = fruit("fruit.jsonl", range(9))
    for validation in (data, fruit("reversed.jsonl", reversed(range(9)))):
        trained, held, said = sides(data=data, val_data=validation, streaming=streaming)
        assert numbers(trained) == numbers(held) == [*range(9)]
        assert "nothing is held out" in said
    with pytest.raises(InputError, match=r"Every row of fruit\.jsonl is in the validation data"):
        sides(data=data, val_data=fruit("more.jsonl", range(10)), streaming=streaming)


def test_a_stream_goes_on_through_pools_that_have_only_copies(small_pools, caplog):
    caplog.set_level("INFO", "plimsoll")
    data = fruit("fruit.jsonl", [1] * 60 + [2, 3] + [1] * 60 + [4])
    assert numbers(sides(data=data, val_data=fruit("v.jsonl", [1]), streaming=True).trained) == [2, 3, 4]
    assert "120 rows" in caplog.text


@both_ways
def test_a_share_takes_all_copies_of_a_row(streaming):
    trained, held, _ = sides(data=fruit("x.jsonl", [*range(1, 49)] * 3), val_frac=0.1, streaming=streaming)
    assert numbers(trained + held) == sorted([*range(1, 49)] * 3)
    assert not set(trained) & set(held)
    assert streaming or len(held) == 15


def test_rows_without_copies_are_split_as_they_always_were():
    given = {"data": fruit("x.jsonl", range(50)), "val_frac": 0.1}
    assert sides(**given) == sides(split_version=1, **given)


@pytest.mark.parametrize("way", ["file", "stream", "mix"])
def test_rows_that_only_truncation_makes_equal_are_copies(way):
    texts = [f"{n:02} is the start, and {end} the end" for n in range(30) for end in range(4)]
    given = {"data": text_file("x.jsonl", texts), "pack": False, "seq_len": 12, "streaming": way == "stream"}
    splits = [{"val_frac": 0.2}, {"val_data": text_file("v.jsonl", ["07 is the start of another"])}]
    if way == "mix":
        mix("x.jsonl", val_frac=0.1, workers=1)
        given, splits = given | {"data": "mix"}, [*splits, {}]
    for split in splits:
        trained, held, _ = sides(**given, **split)
        assert len(set(trained)) + len(set(held)) == len(set(trained + held)) == 30


@pytest.mark.parametrize("form", ["rows", "files"])
@pytest.mark.parametrize("way", [{}, GROWING, {"streaming": True}, {"streaming": True} | GROWING, "mix"], ids=str)
def test_packed_documents_are_held_out_whole_with_their_copies(form, way, small_pieces):
    texts = [" ".join(letter * (n % 29 + 1) for n in range(45))[:699] + letter for letter in "abcdefgh"]
    texts += texts[:4]
    Path("d").mkdir()
    for number, text in enumerate(texts):
        text_file(f"d/{number}.jsonl", [text]) if form == "rows" else Path(f"d/{number}.txt").write_text(text)
    if way == "mix":
        mix("d", workers=1)
    given = {"data": "mix"} if way == "mix" else {"data": "d"} | way
    trained, held = map(letters, sides(**given, val_frac=0.25)[:2])
    assert trained and held and not trained.keys() & held.keys()
    assert trained + held == letters(texts[:8] if way == "mix" else texts)


@pytest.mark.parametrize("way", [{}, GROWING, {"streaming": True}], ids=str)
def test_packed_copies_of_validation_documents_are_left_out(way):
    texts = [letter * 150 for letter in "abcdeb"]
    given = {"data": text_file("x.jsonl", texts), "val_data": text_file("v.jsonl", ["b" * 150, "c" * 149])}
    trained, _, said = sides(**given, **way)
    assert letters(trained) == dict.fromkeys("acde", 150)
    assert "2 copies" in said


@both_ways
def test_a_mix_is_a_side_like_any_other(streaming):
    mix(fruit("a.jsonl", range(20)), workers=1)
    rows = fruit("b.jsonl", range(15, 30))
    assert numbers(sides(data=rows, val_data="mix", streaming=streaming).trained) == [*range(20, 30)]
    assert numbers(sides(data="mix", val_data=rows).trained) == [*range(15)]
    assert "nothing is held out" in sides(data="mix", val_data="mix").said


def test_a_lone_document_gives_its_end_and_so_does_its_copy(small_pieces):
    [text] = prose(1, words=200)
    Path("d").mkdir()
    for name in ("a", "b"):
        Path(f"d/{name}.txt").write_text(text)
    end = f"{text}$"[-round(0.1 * (len(text) + 1)) :]
    for data, copies in [("d/a.txt", 1), ("d", 2)]:
        trained, held, said = sides(data=data, val_frac=0.1)
        assert "".join(held) == end * copies
        assert letters(trained + held) == letters([text] * copies)
        assert f"the end of {copies} document" in said


def test_no_document_takes_most_of_the_data_with_it(monkeypatch):
    for texts in (["a" * 900, "b" * 100], ["b" * 100, "a" * 900]):
        assert letters(sides(data=text_file("x.jsonl", texts), val_frac=0.05).held) == {"b": 100}
    monkeypatch.setattr(documents, "LONGEST_DOCUMENT", 500)
    data = text_file("x.jsonl", ["a" * 999, "b" * 100, "c" * 999])
    assert letters(sides(data=data, val_frac=0.05).held) == {"a": 49, "b": 100, "c": 49}


def test_a_share_of_one_repeated_row_is_refused():
    with pytest.raises(InputError, match="leaves nothing to train on"):
        load(data=fruit("x.jsonl", [1] * 20), val_frac=0.1)


def test_memory_does_not_grow_with_the_corpus(monkeypatch):
    monkeypatch.setattr(documents, "_SLAB", 128)
    monkeypatch.setattr(corpus, "_INDEX_SLAB", 128)
    peaks = []
    for rows in (500, 500, 8500):
        whole = load(data=write_jsonl("x.jsonl", [{"input_ids": divmod(n, 200)} for n in range(rows)])).steps.corpus
        tracemalloc.start()
        _, held = hold_out(whole, documents.choose(whole, 5 / rows, None).spans, 5 / rows)
        assert len(documents.copies_in(whole, held, None)) == 5
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 8000


@both_ways
def test_a_resume_takes_new_validation_data_only_if_the_run_could_have_begun_with_it(streaming, small_pools):
    run = {"data": fruit("fruit.jsonl", range(40)), "streaming": streaming, "max_steps": 8}
    train("unbroken", val_data=fruit("old.jsonl", [3, 50]), **run)
    train("run", val_data="old.jsonl", stop_after_steps=4, **run)
    # Another row that is trained on; one more; and none, which would let the old one in.
    for rows in ([4, 50], [3, 4, 50], [50]):
        with pytest.raises(InputError, match="with this --val-data they would be other rows"):
            train("run", val_data=fruit("new.jsonl", rows), **run)
    rows = train("run", val_data=fruit("new.jsonl", [3, 60, 61]), **run)
    assert column(rows, "batch_sha") == column(metrics("unbroken"), "batch_sha")


def test_a_stream_that_leaves_copies_out_resumes_as_the_same_run(small_pools):
    run = {"data": fruit("fruit.jsonl", range(60)), "val_data": fruit("v.jsonl", range(0, 60, 5)), "streaming": True}
    run |= {"pack": True, "seq_len": 32, "max_steps": 7}
    train("unbroken", **run)
    for length in (2, 3, None):
        train("run", stop_after_steps=length, **run)
    assert_identical("run", "unbroken")


STORED = Path(__file__).parents[1] / "fixtures" / "split-1"


@pytest.mark.parametrize("case", read_json(STORED / "cases.json"), ids=lambda case: json.dumps(case["given"]))
def test_a_run_of_split_version_1_has_the_samples_that_it_had(case):
    """The hashes are those that Plimsoll computed before there was a `split_version`."""
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    data = load(split_version=1, cross_document=True, **case["given"])
    with closing(data.steps) as steps:
        cursor = steps.start(96)
        assert [cursor.dataset_files_sha, data.validation.fingerprint] == case["fingerprints"]
        step = steps.after(cursor.model_copy(update={"samples_consumed": case["position"]}))
        assert corpus.batch_sha(step.corpus.read(entry).digest() for entry in step.entries) == case["batch_sha"]


def test_a_stored_run_keeps_its_split_and_takes_no_validation_rows_that_it_has_trained_on():
    shutil.copytree(STORED.parent / "format-1", ".", dirs_exist_ok=True)
    Path("v.jsonl").write_text(Path("rows.jsonl").read_text().splitlines()[0])
    with pytest.raises(InputError, match="with this --val-data they would be other rows"):
        plimsoll.train(out="run", val_data="v.jsonl")
