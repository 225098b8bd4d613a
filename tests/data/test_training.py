"""Data of each kind, through the trainer and the preview."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest
import zstandard
from transformers import AutoTokenizer

import plimsoll
from plimsoll import CheckpointError, InputError
from plimsoll.cli.main import main
from plimsoll.data.encoding.encode import Encoder
from plimsoll.data.encoding.fitting import TokenizationReport
from plimsoll.data.encoding.tokenizer import load_tokenizer
from plimsoll.data.reading.rows import PromptFormat
from plimsoll.data.reading.source import Listing, Source
from plimsoll.data.sampling import pools
from plimsoll.data.sampling.pools import Stream
from plimsoll.data.sampling.steps import Cursor
from support.hub import refuse
from support.models import save_model
from support.ranks import Cases
from support.runs import (
    assert_identical,
    assert_matches,
    column,
    metrics,
    pointed,
    read_json,
    settings_for,
    train,
    write_jsonl,
)

FIXTURES = Path(__file__).parents[1] / "fixtures"
CHAT = {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]}
STREAM = {"streaming": True, "seq_len": 16, "batch_size": 6, "max_steps": 20}
SMALL_POOLS = {"POOL_TOKENS": 400, "BATCH_CHARACTERS": 60}


@pytest.fixture
def small_pools(monkeypatch):
    for name, value in SMALL_POOLS.items():
        monkeypatch.setattr(pools, name, value)


def shard(number, rows=14):
    lines = (json.dumps({"text": f"Document {row} of shard {number}" + "." * row}) + "\n" for row in range(rows))
    return zstandard.compress("".join(lines).encode())


def publish(hub, files):
    repo = hub.create("owner/web", "dataset")
    for number in range(files):
        repo.write(f"train/chunk1/example_train_{number}.jsonl.zst", shard(number), large=True)
    repo.write("validation/chunk1/example_holdout_0.jsonl.zst", shard(99), large=True)
    return repo


def test_a_model_with_no_template_is_saved_with_the_default_and_with_how_to_prompt_it():
    data = write_jsonl("chats.jsonl", [CHAT] * 8)
    train("run", data=data, max_steps=2, stop_after_steps=1)
    rows = train("run", data=data, max_steps=2)
    assert column(rows, "targets") == [8 * len("Hello$")] * 2
    for folder in (pointed("run"), Path("run/final")):
        tokenizer, prompts = AutoTokenizer.from_pretrained(folder), PromptFormat.in_folder(folder)
        own = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)
        assert Encoder(tokenizer).prompt_ids(prompts, "Hi") == own.input_ids == [*b"### User:\nHi\n\n### Assistant:\n"]


def test_a_model_learns_to_stop_at_its_templates_end_marker():
    tokenizer = load_tokenizer("bytes")
    tokenizer.add_tokens(["<|end|>"], special_tokens=True)
    tokenizer.chat_template = "{% for m in messages %}{{ m.role + ':' + m.content + '<|end|>\n' }}{% endfor %}"
    tokenizer.save_pretrained(save_model("base"))
    train("run", model="base", data=write_jsonl("chats.jsonl", [CHAT]), max_steps=1)
    assert read_json("run/final/generation_config.json")["eos_token_id"] == [256, 257]


def test_a_hub_data_set_is_fetched_once_and_validates_on_its_own_split(hub):
    publish(hub, files=2)
    first = train("run", data="owner/web", val_data="owner/web", max_steps=2)
    fetched = hub.count("resolve")
    assert first[-1]["val_targets"] > 0
    assert_matches(train("again", data="owner/web", val_data="owner/web", max_steps=2), first)
    assert hub.count("resolve") - fetched < fetched


def test_five_sessions_of_a_stream_are_one_run_although_the_data_set_grows(hub, small_pools):
    repo = publish(hub, files=4)
    settings = STREAM | {"data": "owner/web", "val_data": "owner/web"}
    train("unbroken", **settings)
    for session in range(5):
        train("run", stop_after_steps=4, **settings)
        repo.write(f"train/chunk2/example_train_{session}.jsonl.zst", shard(50 + session), large=True)
    assert_identical("run", "unbroken")
    assert read_json(pointed("run") / "cursor.json")["epoch"] == 1
    with pytest.raises(InputError, match="The data differs"):
        train("run", data_revision="main", **settings)


def test_an_outage_ends_a_stream_on_a_checkpoint_from_which_it_continues(hub, small_pools):
    publish(hub, files=12)
    settings = STREAM | {"data": "owner/web", "max_steps": 40, "hub_patience": 0.001}
    train("unbroken", **settings)
    last = [request.path for request in hub.requests if request.route == "resolve"]
    late = list(dict.fromkeys(last))[7]
    hub.fail(lambda request: request.path == late, refuse(503), times=None)
    with pytest.raises(CheckpointError, match="HTTP 503"):
        train("run", **settings)
    assert 0 < read_json("run/latest.json")["step"] == len(metrics("run")) < 40
    hub.heal()
    train("run", **settings)
    assert_identical("run", "unbroken")


def test_a_stream_stored_in_format_1_resumes():
    shutil.copytree(FIXTURES / "stream-1", ".", dirs_exist_ok=True)
    stored, expected = Path("cursor.json").read_bytes(), read_json("next.json")
    assert PromptFormat.in_folder(Path()).kind == "question"
    assert TokenizationReport.read(Path("findings.json")).rows_read == 12
    listing = Listing.of(Source("rows.jsonl")).packed(False)
    reading = pools.Pools(listing, Encoder(load_tokenizer("bytes")), pools.PoolSpec(64, False, 0), 257)
    with closing(Stream(reading, listing.fingerprint(streamed=True), lambda work: work(), 4)) as stream:
        cursor, start = Cursor.parse(stored, "cursor.json"), stream.start(64)
        assert (cursor.dataset_files_sha, cursor.shuffle_perm_sha) == (start.dataset_files_sha, start.shuffle_perm_sha)
        assert stream.after(cursor).corpus.fingerprint == expected["batch_sha"]


CASES = Cases()


@CASES.add
def continue_the_stream():
    vars(pools).update(SMALL_POOLS)
    return plimsoll.train(out="run", stop_after_steps=9).step


def test_a_stream_is_the_same_run_on_one_rank_then_two_then_one(tmp_path, small_pools, warm_ranks):
    Path("web").mkdir()
    for number in range(4):
        Path(f"web/{number}.jsonl.zst").write_bytes(shard(number))
    settings = STREAM | {"data": "web", "val_frac": 0.2}
    unbroken = train("unbroken", **settings)
    plimsoll.train(**settings_for("run", stop_after_steps=5, **settings))
    assert CASES.launch(__file__, "CASES", 2, tmp_path) == {"continue_the_stream": [14, 14]}
    assert_matches(train("run", **settings), unbroken)


def test_a_length_in_tokens_is_near_enough_for_streamed_rows():
    data = write_jsonl("rows.jsonl", [{"prompt": "p" * (n % 20), "completion": "reply"} for n in range(400)])
    rows = train("run", data=data, streaming=True, max_steps=None, tokens=1000)
    assert 850 < sum(column(rows, "tokens")) < 1250


def test_the_preview_marks_targets_and_counts_what_is_truncated(capsys):
    rows = [{"question": "Why\x1b?", "answer": "x" * length} for length in (3, 3, 20, 100)]
    write_jsonl("rows.jsonl", rows)
    assert main(["preview", "--data", "rows.jsonl", "--seq-len", "32", "--samples", "1", "--lr", "1"]) == 0
    printed = capsys.readouterr().out
    assert "--- rows.jsonl, line 1: 10 tokens, 4 targets\nWhy\\x1b?\n[[xxx<|endoftext|>]]\n\nTokens" in printed
    bars = [line.split()[:4] for line in printed.splitlines() if " to " in line]
    assert bars == [["9", "to", "16", "2"], ["17", "to", "32", "1"], ["33", "to", "64", "0"], ["65", "to", "128", "1"]]
    assert "1 of 4 rows (25.0%) are truncated at --seq-len 32" in printed
    assert main(["preview", "--data", "rows.jsonl", "--text-field", "body"]) == 2
    assert "among the fields question, answer" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"tokens": "8e11"}, r"--tokens 800,000,000,000 would repeat the data 20,000,000,000 times"),
        ({"tokens": "8e11", "streaming": True}, "20,000,000,000 times"),
        ({"tokens": "8e11", "batch_size": None, "batch_tokens": 20, "pack": False}, "20,000,000,000 times"),
        ({"tokens": "8e11", "auto_grow": True, "grow_every_steps": 10**9}, "20,000,000,000 times"),
        ({"epochs": 1e300}, r"--epochs 1e\+300 would repeat"),
        ({"epochs": 1_000_001, "tokens": "8e11"}, "the data 1,000,001 times"),
        (
            {"max_steps": "5e6", "batch_size": 3, "pack": False},
            "--max-steps 5,000,000 .* 2,500,000 times",
        ),
        ({"max_steps": "5e6", "batch_size": "1e12"}, "5,000,000 times"),
        ({"max_steps": "5e6", "streaming": True}, "5,000,000 times"),
        ({"hidden": 1024}, r"The default length, 25 tokens per parameter, would repeat the data [\d,]+ times"),
        ({"max_steps": 1, "batch_size": "1e12", "streaming": True}, "A step would have"),
        ({"max_steps": 1, "seq_len": "5e6", "streaming": True}, "A sample would have up to 5,000,000 tokens"),
        ({"max_steps": 1, "seq_len": "1e9", "halve_on_oom": True}, "A step would have up to 8,000,000,000 tokens"),
    ],
    ids=str,
)
def test_an_absurd_length_or_step_is_refused(given, message):
    data = write_jsonl("rows.jsonl", [{"text": f"Row no. {n}"} for n in range(4)])
    with pytest.raises(InputError, match=message):
        train("run", **{"data": data, "max_steps": None} | given)


def test_only_the_shortest_length_has_to_be_within_reach():
    data = write_jsonl("rows.jsonl", [{"text": f"Row no. {n}"} for n in range(4)])
    assert len(train("run", data=data, max_steps=2, tokens="8e17", epochs=1e308, batch_size="1e12")) == 2
    assert plimsoll.train(**settings_for("m", data=data, max_steps=10**6, stop_after_steps=1)).total_steps == 10**6
