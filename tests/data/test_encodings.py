"""Text that is not UTF-8 is refused with its place, and --encoding then reads it right, in every command."""

import gzip
import io
import json
import shutil
import sys
from pathlib import Path

import pytest

import plimsoll
from plimsoll import InputError
from plimsoll.cli.main import main
from plimsoll.config.text import BLOCK_BYTES, decode
from plimsoll.data.reading import reader
from plimsoll.data.reading.rows import BrokenRows
from plimsoll.data.reading.source import Listing, Source
from plimsoll.data.sampling import pools
from support.processes import ROOT
from support.runs import assert_matches, column, flags, metrics, pointed, read_json, settings_for, train

CZECH = "Příliš žluťoučký kůň úpěl ďábelské ódy"
TURKISH = "Pijamalı hasta yağız şoföre çabucak güvendi"  # noqa: RUF001
GERMAN = "Für Müller ist es „groß“ und kostet 5 €"
SAVED = [(CZECH, "cp1250"), (TURKISH, "cp1254"), (GERMAN, "cp1252"), (CZECH, "utf-16"), (TURKISH, "utf-16-be")]
FORMS = {"a.txt": "{}", "a.csv": "id;text\r\n1;{}\r\n", "a.jsonl": '{{"text": "{}"}}\n'}
REFUSAL = r"line \d+, byte \d+: this is not UTF-8 text.*\nFix: .*--encoding NAME"


def save(name, text, encoding):
    Path(name).write_bytes(text.encode(encoding))
    return name


def lines(text, count=12):
    return "".join(json.dumps({"text": f"{number} {text}"}, ensure_ascii=False) + "\n" for number in range(count))


def texts(name, broken=None, **source):
    return [example.text for _, example in Listing.of(Source(name, **source)).examples(broken)]


def refused_then_read(words, name, encoding, capsys, status=0):
    """What the command prints once it has been told the encoding."""
    assert main(words) == 2
    refusal = capsys.readouterr().err
    assert f"{name}, line " in refusal
    assert "--encoding NAME" in refusal
    assert main([*words, "--encoding", encoding]) == status
    return capsys.readouterr().out


@pytest.mark.parametrize(("text", "encoding"), [*SAVED, ("Only ASCII, and so valid UTF-8", "utf-16-le")])
@pytest.mark.parametrize("name", FORMS)
def test_a_file_is_refused_until_its_encoding_is_named(name, text, encoding):
    save(name, FORMS[name].format(text), encoding)
    with pytest.raises(InputError, match=f"{name}, {REFUSAL}"):
        texts(name)
    assert texts(name, encoding=encoding) == [text]
    Path(f"{name}.gz").write_bytes(gzip.compress(Path(name).read_bytes()))
    assert texts(f"{name}.gz", encoding=encoding) == [text]


@pytest.mark.parametrize("padding", range(BLOCK_BYTES - 4, BLOCK_BYTES + 1))
def test_the_place_is_exact_wherever_a_block_ends(padding):
    good = "a\n" + "a" * padding + "€\n\nb"
    Path("a.txt").write_bytes(good.encode() + b"\xe8!")
    with pytest.raises(InputError, match=f"line 4, byte {len(good.encode()) + 1}:"):
        texts("a.txt")
    assert "".join(texts(save("a.txt", good, "utf-16"), encoding="utf-16")) == good


@pytest.mark.parametrize(
    ("content", "encoding", "place"),
    [
        (b"a\n\xe2\x82", "utf-8", "line 2, byte 3"),
        (b"a\nb\x81", "cp1252", "line 2, byte 4"),
        (b"\xfe\xff\0a\0\n\xdc\0\0b", "utf-16", "line 2, byte 7"),
        (b"plain text", "utf-16", "line 1, byte 1"),
        ("text".encode("utf-16-le"), "cp1252", "line 1, byte 2"),
    ],
)
def test_a_wrong_encoding_is_refused_too(content, encoding, place):
    Path("a.txt").write_bytes(content)
    with pytest.raises(InputError, match=f"a.txt, {place}: this is not {encoding.upper()} text"):
        texts("a.txt", encoding=encoding)


def test_a_part_of_a_stream_counts_bytes_from_the_start_of_its_file(monkeypatch):
    monkeypatch.setattr(reader, "PART_BYTES", 16)
    listing = Listing.of(Source(save("a.txt", "plain line\n" * 3 + "kůň\n", "cp1250"), by_line=True))
    opened = listing.open(listing.files[0])
    with pytest.raises(InputError, match="byte 35:"):
        list(opened.part(2))
    opened.close()


def test_a_stray_nul_is_text_and_a_mark_is_not():
    assert decode(b"\xef\xbb\xbfone\0two\r\n", "it") == "one\0two\r\n"


def test_skipping_broken_rows_costs_only_the_rows_with_bad_bytes_and_names_the_flag():
    broken = BrokenRows(skip=True)
    assert texts(save("a.csv", f"text\nplain\n{CZECH}\n", "cp1250"), broken, skip_broken=True) == ["plain"]
    assert broken.count == 1
    assert broken.first.startswith("a.csv, line 3:")
    assert "--encoding NAME" in broken.first


@pytest.mark.parametrize("name", ["klingon", "base64", ""])
@pytest.mark.parametrize("command", ["train", "plan", "mix r.toml", "doctor c.json", "eval m", "generate m --prompt -"])
def test_an_unknown_encoding_is_refused_by_name(command, name, capsys):
    assert main([*command.split(), "--encoding", name]) == 2
    assert "expected the name of a text encoding" in capsys.readouterr().err


@pytest.mark.parametrize("streaming", [False, True])
def test_a_run_has_the_samples_of_the_utf_8_file_and_a_resume_inherits_the_encoding(streaming):
    reference = train("utf-8", data=save("a.jsonl", lines(CZECH), "utf-8"), streaming=streaming, max_steps=2)
    run = {"data": save("b.jsonl", lines(CZECH), "cp1250"), "streaming": streaming, "max_steps": 2}
    with pytest.raises(InputError, match=f"b.jsonl, {REFUSAL}"):
        train("run", **run)
    train("run", **run, encoding="Windows-1250", stop_after_steps=1)
    with pytest.raises(InputError, match="another run"):
        train("run", **run, encoding="latin-1")
    assert_matches(train("run", **run), reference)


def test_the_cache_does_not_answer_for_another_encoding():
    run = {"data": save("a.jsonl", lines(TURKISH), "cp1254"), "max_steps": 1}
    right, wrong = (train(encoding, **run, encoding=encoding) for encoding in ("cp1254", "cp1252"))
    assert column(right, "batch_sha") != column(wrong, "batch_sha")


def test_a_stream_that_a_late_row_has_stopped_goes_on_once_the_encoding_is_named(monkeypatch):
    monkeypatch.setattr(pools, "POOL_TOKENS", 20_000)
    monkeypatch.setattr(pools, "BATCH_CHARACTERS", 1000)
    Path("a.csv").write_bytes(("text\n" + ("word " * 99 + "\n") * 700 + CZECH).encode("cp1250"))
    run = {"data": "a.csv", "streaming": True, "seq_len": 128, "batch_size": 128, "max_steps": 24}
    run |= {"layers": 1, "hidden": 8, "heads": 1, "kv_heads": 1, "ffn": 8}
    with pytest.raises(InputError, match="line 702"):
        train("run", **run)
    assert metrics("run")
    assert_matches(train("run", **run, encoding="cp1250"), train("unbroken", **run, encoding="cp1250"))


@pytest.mark.parametrize(("text", "encoding"), SAVED[::3])
def test_a_config_is_read_in_utf_8_or_in_the_encoding_of_its_data(text, encoding, capsys):
    save("run.toml", f'data = "{save("kůň.jsonl", lines(text), encoding)}"\n', "utf-8")
    assert text in refused_then_read(["preview", "--config", "run.toml"], "kůň.jsonl", encoding, capsys)
    save("run.toml", 'data = "kůň.jsonl"\n', encoding)
    assert text in refused_then_read(["preview", "--config", "run.toml"], "run.toml", encoding, capsys)


@pytest.mark.parametrize("marked", ["utf-8-sig", "utf-16"])
def test_a_file_with_a_byte_order_mark_is_not_read_in_a_code_page(marked, capsys):
    assert main(["preview", "--data", str(save("a.txt", TURKISH, marked)), "--encoding", "cp1250"]) == 2
    assert "byte-order mark of UTF-8 or UTF-16.\nFix: Correct --encoding" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["cp1250", "latin-1", "gbk", "utf-16-le"])
@pytest.mark.parametrize("padding", [0, BLOCK_BYTES - 2, 3 * BLOCK_BYTES])
def test_utf_8_without_a_mark_is_not_read_in_another_encoding(encoding, padding):
    save("a.txt", "a" * padding + "\nůň\n" if encoding != "utf-16-le" else "abc\n" * (padding + 1), "utf-8")
    with pytest.raises(InputError, match=r"a.txt is UTF-8 text.*\nFix: Correct --encoding"):
        texts("a.txt", encoding=encoding)


def test_mix_and_audit(capsys):
    long = f"{CZECH} {CZECH[::-1]} a pak šel domů"
    save("a.jsonl", lines(CZECH) + lines(long, 1), "cp1250")
    save("b.jsonl", lines(TURKISH), "cp1254")
    sources = [{"data": "a.jsonl"}, {"data": "b.jsonl", "encoding": "cp1254"}]
    save("recipe.json", json.dumps({"tokenizer": "bytes", "val_frac": 0, "sources": sources}), "utf-8")
    build = ["mix", "recipe.json", "--out", "mix", "--workers", "1"]
    refused_then_read(build, "a.jsonl", "cp1250", capsys)
    stored = b"".join(path.read_bytes()[::2] for path in Path("mix/train").glob("*.tokens"))
    assert CZECH.encode() in stored
    assert TURKISH.encode() in stored
    assert main([*build, "--encoding", "latin-1"]) == 2
    assert "another recipe" in capsys.readouterr().err
    audit = ["audit", "mix", "--benchmark", save("dev.jsonl", lines(long, 1), "utf-16"), "--workers", "1"]
    refused_then_read(audit, "dev.jsonl", "utf-16", capsys)
    assert read_json("mix/audit.json")["benchmarks"][0]["items_found"] == 1


def test_eval_and_generate(capsys, monkeypatch):
    plimsoll.train(**settings_for("run", data=save("a.jsonl", lines(CZECH), "utf-8"), max_steps=1))
    assert main(["eval", "run", "--data", "a.jsonl", "--out", "plain"]) == 0
    refused_then_read(["eval", "run", "--data", save("a.jsonl", lines(CZECH), "cp1250")], "a.jsonl", "cp1250", capsys)
    [plain], [named] = (list(Path(folder).rglob("*.json")) for folder in ("plain", "evals"))
    assert read_json(named)["scores"] == read_json(plain)["scores"]

    prompts = []
    monkeypatch.setattr("plimsoll.release.generation.generate", lambda _, prompt, *__: prompts.append(prompt))
    for words, status in (([], 2), (["--encoding", "cp1254"], 0)):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(TURKISH.encode("cp1254"))))
        assert main(["generate", "run", "--prompt", "-", *words]) == status
    assert "Standard input, line 1, byte 8:" in capsys.readouterr().err
    assert prompts == [TURKISH]


@pytest.mark.parametrize("encoding", ["cp1250", "utf-16"])
def test_plan_and_doctor(encoding, capsys):
    save("plan.yaml", f"# {CZECH}\nparams: 7B\ngpu: H100\n", encoding)
    assert "7" in refused_then_read(["plan", "plan.yaml"], "plan.yaml", encoding, capsys)
    save("args.yaml", f"# {CZECH}\nmax_grad_norm: 0\n", encoding)
    assert "No findings" in refused_then_read(["doctor", "args.yaml"], "args.yaml", encoding, capsys)
    save("args.yaml", "max_grad_norm: 0\n", "utf-8")
    save("train.log", f"{CZECH}\nstep 1 loss=1.9 grad_norm=320\nstep 2 loss=8.4 grad_norm=2\n", encoding)
    words = ["doctor", "args.yaml", "--log", "train.log"]
    assert "NO_GRADIENT_CLIPPING" in refused_then_read(words, "train.log", encoding, capsys, status=1)


@pytest.mark.parametrize(
    ("case", "saved_as"),
    [("whole", None), ("stream", None), ("whole", "utf-16"), ("whole", "utf-16-le"), ("whole", "utf-8")],
)
def test_a_run_from_before_the_setting_resumes_with_the_same_command(case, saved_as):
    """The fixtures' files are in cp1252 and UTF-16. A run that is not streamed knows its data by the tokens alone."""
    shutil.copytree(ROOT / "tests" / "fixtures" / "before-encoding" / case, ".", dirs_exist_ok=True)
    if saved_as:
        save("rows.jsonl", Path("rows.jsonl").read_text("cp1252"), saved_as)
    command = ["train", *flags(read_json("command.json")), "--out", "run"]
    assert main([*command, "--stop-after-steps", "1"]) == 0
    assert read_json(pointed("run") / "settings.json")["settings"]["encoding"] is None
    assert main(command) == 0
    assert_matches(metrics("run"), read_json("unbroken.json"), tolerance=1e-4)
