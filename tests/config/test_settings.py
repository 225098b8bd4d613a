import json
from pathlib import Path

import pytest

from plimsoll import InputError
from plimsoll.config.parsing import load_settings, parse_settings
from plimsoll.config.presets import OUNCE_100M, Geometry
from plimsoll.config.resolve import derive_geometry, run_folder, with_defaults


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("tokens", "1e9", 10**9),
        ("tokens", "5.5T", 5_500_000_000_000),
        ("tokens", "1,000,000", 10**6),
        ("tokens", 2e9, 2 * 10**9),
        ("memory_limit", "2GiB", 2**31),
        ("memory_limit", "1500 MB", 15 * 10**8),
        ("max_time", "11.5h", 41400),
        ("max_time", "1h30m", 5400),
        ("micro_tokens", "auto", None),
        ("betas", "0.8,0.9", (0.8, 0.9)),
        ("optim", "adamw_torch", "adamw"),
    ],
)
def test_values_as_people_write_them(name, text, value):
    assert getattr(parse_settings({name: text}), name) == value


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"max_stepz": 3}, "Did you mean --max-steps"),
        ({"max_steps": "1.5"}, "whole number"),
        ({"max_steps": True}, "whole number"),
        ({"max_steps": 0}, "greater than 0"),
        ({"layers": 700_000_000}, "less than or equal to 512"),
        ({"ffn": "600000000000"}, "less than or equal to 1048576"),
        ({"hidden": 100_000}, "beyond Plimsoll's limits"),
        ({"layers": 1, "hidden": 500_000, "heads": 500}, "beyond Plimsoll's limits"),
        ({"tokens": "1e999999999"}, "a whole number such as"),
        ({"max_steps": "1e99"}, "less than 1e"),
        ({"split_version": 1}, "no setting called"),
        ({"lr": "nan"}, "finite"),
        ({"memory_limit": "lots"}, "such as 2GiB"),
        ({"engine": "zero4"}, "'zero3'"),
        ({"model": "a", "layers": 2}, "contradict"),
        ({"accum": 4}, "without --micro-batch"),
        ({"preset": "ounce100m"}, "Give --data"),
        ({"layers": 3}, "Give --data"),
        ({"lr": 1e-4, "min_lr": 1e-3}, "above --lr"),
        ({"warmup_frac": 0.5, "decay_frac": 0.8}, "exceed the whole run"),
        ({"data": "x", "streaming": True, "epochs": 1}, "contradict"),
        ({"data": "x", "streaming": True, "model": "m"}, "Give --tokens or --max-steps"),
        ({"data": "x", "hidden": 100, "heads": 3}, "Use --heads 1 or 2 or 5"),
    ],
)
def test_bad_settings_name_the_cause_and_the_fix(values, message):
    with pytest.raises(InputError, match=message):
        with_defaults(parse_settings(values), world_size=1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.toml", 'lr = 6e-4\r\nmax-steps = 10\r\nbetas = [0.8, 0.9]\r\npack = false\r\ntext_field = "no"\r\n'),
        ("a.yaml", "lr: 6e-4\nMax Steps: 010\nbetas: [0.8, 0.9]\npack: no\ntext_field: no\ntokens: ~\n"),
        ("a.yml", "```yaml\nlr:\xa06e-4\nmax_steps: 10\nbetas: 0.8, 0.9\npack: false\ntext_field: 'no'\n```\n"),
        ("b.json", '// mine\n{"lr": 6e-4, "max_steps": 10, "betas": [0.8, 0.9], "pack": false, "text_field": "no",\n}'),
        ("a.json", json.dumps({"lr": 6e-4, "max_steps": 10, "betas": [0.8, 0.9], "pack": False, "text_field": "no"})),
    ],
)
def test_config_files_agree_and_flags_override_them(name, text, encoding):
    Path(name).write_bytes(text.encode(encoding))
    expected = {"lr": 6e-4, "max_steps": 10, "betas": [0.8, 0.9], "pack": False, "text_field": "no"}
    assert load_settings(name, {}).given() == expected
    assert load_settings(name, {"max-steps": "3"}).max_steps == 3


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "lr: 1\nlr: 2", "given twice"),
        ("a.yaml", "optimizer:\n  lr: 1", "`optimizer` is nested, and settings are flat"),
        ("a.toml", "[lr]\npeak = 1", "`lr` is nested"),
        ("a.yaml", "lr: &loop [*loop]", "cannot be parsed"),
        ("a.json", "[1]", "expected names"),
        ("a.toml", "lr = ", "cannot be parsed"),
        ("a.ini", "", "Cannot tell the format"),
    ],
)
def test_bad_config_files(name, text, message):
    Path(name).write_text(text)
    with pytest.raises(InputError, match=message):
        load_settings(name, {})


@pytest.mark.parametrize("part", ["layers", "hidden", "heads", "kv_heads", "ffn"])
def test_any_one_part_of_ounce100m_gives_the_rest(part):
    assert derive_geometry(**{part: getattr(OUNCE_100M, part)}) == OUNCE_100M


def test_derived_geometry_always_divides():
    assert derive_geometry(layers=4, hidden=256) == Geometry(4, 256, 4, 1, 704)
    for hidden in range(2, 2049, 2):
        geometry = derive_geometry(hidden=hidden)
        assert hidden % (2 * geometry.heads) == geometry.heads % geometry.kv_heads == 0


def test_defaults_suit_the_job(monkeypatch):
    tune, new = (with_defaults(parse_settings({"data": "x"} | job), 2) for job in ({"model": "m"}, {"hidden": 576}))
    assert (tune.lr, tune.schedule, tune.tokenizer) == (2e-5, "cosine", "m")
    assert (new.lr, new.schedule, new.tokenizer) == (6e-4, "wsd", "HuggingFaceTB/SmolLM2-135M")
    monkeypatch.setenv("TOKENIZER_ID", "mine")
    assert with_defaults(parse_settings({"data": "x", "hidden": 576}), 1).tokenizer == "mine"
    assert with_defaults(parse_settings({"micro_batch": 4, "accum": 32}), world_size=2).batch_size == 256


def test_default_folder_is_named_after_the_model_and_the_data():
    assert run_folder(parse_settings({})) == Path("runs/tiny-demo")
    assert run_folder(parse_settings({"model": "org/Base-1B", "data": "x/chat.jsonl"})) == Path("runs/Base-1B-chat")
    assert run_folder(parse_settings({"data": "web/**/*.jsonl"})) == Path("runs/tiny-web")


@pytest.mark.parametrize(
    ("preset", "optim", "lr"), [("tiny", "adamw", 1e-3), ("tiny", "muon", 2.7e-3), ("ounce100m", "adamw", 6e-4)]
)
def test_a_new_models_rate_follows_its_width_and_its_optimizer(preset, optim, lr):
    assert with_defaults(parse_settings({"preset": preset, "optim": optim, "data": "a.txt"}), world_size=1).lr == lr


@pytest.mark.parametrize("name", ["model", "tokenizer"])
def test_a_tilde_is_the_home_folder_and_a_hub_id_stays_as_it_is(name, monkeypatch):
    monkeypatch.setenv("HOME", "/home/reader")
    given = ("~/mine", "./mine", "owner/name")
    assert [getattr(parse_settings({name: each}), name) for each in given] == ["/home/reader/mine", *given[1:]]


@pytest.mark.parametrize(("theirs", "ours"), [("gradient_accumulation_steps", "--accum"), ("output-dir", "--out")])
def test_a_name_of_the_transformers_trainer_is_answered_with_ours(theirs, ours):
    with pytest.raises(InputError, match=f"Did you mean {ours}[?]"):
        parse_settings({theirs: 2})
