import errno
import itertools
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import plimsoll
from plimsoll import CheckpointError, DoesNotFitError, InputError
from plimsoll.checkpoint import tensors as tensor_files
from plimsoll.config.settings import flag
from plimsoll.data.encoding.tokenizer import load_tokenizer
from plimsoll.data.sampling.batches import RankShare
from plimsoll.memory.meter import CpuMeter
from plimsoll.store.local import LocalStore
from plimsoll.store.logs import read_events
from plimsoll.store.runs import pull
from plimsoll.training import trainer
from support.faults import gradients_times, injected, live_tensor_bytes, out_of_memory, watching
from support.models import save_model
from support.runs import (
    assert_identical,
    assert_matches,
    assert_same_tensors,
    column,
    metrics,
    pointed,
    ragged_file,
    read_json,
    saved_steps,
    settings_for,
    train,
    write_jsonl,
)
from support.stores import REPO, hub_pointer

pytestmark = pytest.mark.usefixtures("kernels_compared_once")

RUN = {"data": "ragged.jsonl"}


@pytest.fixture(autouse=True)
def _data(_in_own_folder):
    ragged_file()


def test_three_epochs_with_dropout_stopped_within_and_between_them():
    run = RUN | {"model": save_model("model", "gpt2", resid_pdrop=0.1, attn_pdrop=0.1), "micro_tokens": 70}
    run |= {"max_steps": None, "epochs": 3, "batch_size": 12}
    rows = train("unbroken", **run)
    for steps in (2, 2, 3, None):
        torch.manual_seed(steps or 0)
        train("resumed", stop_after_steps=steps, **run)
    assert column(rows, "samples") == [12, 12, 12, 4] * 3
    assert_identical("resumed", "unbroken")
    assert_same_tensors("resumed/final", "unbroken/final")


def test_the_loss_scaler_continues():
    run = RUN | {"precision": "fp16", "max_steps": 14}
    with gradients_times(float("inf"), range(2, 10)):
        rows = train("unbroken", **run)
        train("resumed", stop_after_steps=11, **run)
        assert read_json(pointed("resumed") / "scaler.json") == {"format": 1, "scale": 256, "steps_since_change": 2}
        train("resumed", **run)
    assert (rows[1]["skipped"], rows[1]["grad_norm"], rows[-1]["loss_scale"]) == (True, None, 256)
    assert read_json("resumed/final/run_summary.json")["skipped_steps"] == 8
    assert_identical("resumed", "unbroken")


def test_a_resume_needs_only_the_folder_and_a_complete_run_is_left_alone():
    train("unbroken", **RUN)
    train("run", stop_after_steps=2, **RUN)
    assert not Path("run/final").exists()
    Path("run").rename("moved")
    Path("moved/metrics.jsonl").unlink()
    result = plimsoll.train(out="moved")
    assert (result.step, result.final, result.loss) == (6, Path("moved/final"), metrics("moved")[-1]["loss"])
    assert plimsoll.train(out="moved") == result
    assert_identical("moved", "unbroken")


def test_every_file_is_json_or_safetensors():
    train("run", **RUN)
    loaders = {".json": read_json, ".safetensors": load_file}
    loaded = {path.name: loaders[path.suffix](path) for path in pointed("run").iterdir()}
    assert loaded.keys() == loaded["manifest.json"]["files"].keys() | {"manifest.json"}
    assert loaded["cursor.json"]["tokens_consumed"] == sum(column(metrics("run"), "tokens"))
    assert loaded["versions.json"]["torch"].startswith(torch.__version__.partition("+")[0])


def test_damage_to_any_file_gives_a_warning_and_the_checkpoint_before(capsys):
    train("unbroken", **RUN)
    train("stopped", save_every_steps=2, stop_after_steps=4, **RUN)
    damages = [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:-9] + b"\1" + b[-8:]]
    # The manifest is parsed. The other files are all hashed alike, so they take the kinds of damage in turn.
    hashed = sorted(read_json(pointed("stopped") / "manifest.json")["files"])
    cases = [*zip(hashed, itertools.cycle(damages)), *itertools.product(["manifest.json"], damages)]
    for number, (name, damage) in enumerate(cases):
        shutil.copytree("stopped", out := f"{number}-{name}")
        (pointed(out) / name).write_bytes(damage((pointed(out) / name).read_bytes()))
        capsys.readouterr()
        train(out, **RUN)
        printed = capsys.readouterr()
        assert "step-00000004 is damaged" in printed.err
        assert "resuming at step 2" in printed.out
        assert_identical(out, "unbroken")


def test_with_no_good_checkpoint_the_run_does_not_start_again():
    train("run", save_every_steps=2, stop_after_steps=4, **RUN)
    for path in Path("run/checkpoints").glob("*/model-000.safetensors"):
        path.unlink()
    with pytest.raises(CheckpointError, match="no checkpoint of it is intact"):
        train("run", **RUN)
    assert len(metrics("run")) == 4


def test_lost_metric_segments_do_not_cost_the_weights(capsys):
    train("unbroken", **RUN)
    train("run", stop_after_steps=2, **RUN)
    shutil.rmtree("run/metrics")
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 3}\n{"step": 4, "lo')
    train("run", **RUN)
    assert "keeps 2 of 2 steps" in capsys.readouterr().err
    assert_identical("run", "unbroken")


@pytest.mark.parametrize(
    ("change", "shown", "check"),
    [
        ({"save_every_steps": 1}, "--save-every-steps: unset -> 1", lambda rows: saved_steps("run") == [5, 6]),
        ({"micro_batch": 1}, "--micro-batch: 4 -> 1", lambda rows: sum(column(rows, "micro_batches")) > 11),
        ({"lr": 5e-4}, "--lr: 0.001 -> 0.0005", lambda rows: column(rows, "lr")[1:3] == [1e-3, 5e-4]),
        ({"max_steps": 9}, "--max-steps: 6 -> 9", lambda rows: len(rows) == 9),
        ({"max_steps": None, "epochs": 2}, "--epochs: unset -> 2", lambda rows: len(rows) == 10),
        ({"data": "copy.jsonl"}, "--data: ragged.jsonl -> copy.jsonl", lambda rows: len(rows) == 6),
    ],
)
def test_changes_that_are_shown_and_applied(change, shown, check, capsys):
    run = RUN | {"batch_size": None, "micro_batch": 4, "accum": 2}
    train("run", stop_after_steps=2, **run)
    Path("copy.jsonl").write_text("\n\n" + Path("ragged.jsonl").read_text())
    rows = train("run", **run | change)
    assert shown in capsys.readouterr().out
    assert set(column(rows, "samples")) == {8}
    assert check(rows)


def test_the_banner_has_the_real_size_of_a_step_that_is_a_whole_epoch(capsys):
    (row,) = train("run", batch_size=1000, max_steps=1, **RUN)
    assert row["samples"] < 1000 and f"1 step of {row['samples']} samples" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": "other.jsonl"}, r"The data differs .*ragged.jsonl \(\w+\) -> other.jsonl"),
        ({"data": "chats.jsonl"}, r"The data differs .*ragged.jsonl \(\w+\) -> chats.jsonl"),
        ({"tokenizer": "grown"}, r"The tokenizer differs .*bytes \(\w+\) -> grown"),
        ({"data_seed": 5}, "--data-seed: 0 -> 5"),
        ({"batch_size": 4}, "--batch-size: 8 -> 4"),
        ({"seq_len": 50}, "--seq-len: 64 -> 50"),
        ({"layers": 3}, "--layers: 2 -> 3"),
        ({"optim": "sgd"}, "--optim: adamw -> sgd"),
        ({"max_steps": 1}, "past its new length"),
    ],
)
def test_changes_that_are_refused(change, message):
    ragged_file("other.jsonl", seed=1)
    chat = [{"role": "user", "content": "How deep?"}, {"role": "assistant", "content": "3 feet."}]
    write_jsonl("chats.jsonl", [{"messages": chat}])
    tokenizer = load_tokenizer("bytes")
    tokenizer.add_tokens(["new"])
    tokenizer.save_pretrained("grown")
    rows = train("run", stop_after_steps=2, **RUN)
    with pytest.raises(InputError, match=message):
        train("run", **RUN | change)
    assert (metrics("run"), saved_steps("run")) == (rows, [2])


@pytest.mark.parametrize(
    ("steps", "settings", "change"),
    [
        (6, {}, {"lr": 7e-5}),
        (6, {}, {"weight_decay": 0.5}),
        (6, {"val_frac": 0.2}, {"keep_best": True}),
        (6, {}, {"val_data": "other.jsonl"}),
        (3, {"warmup_frac": 0.2}, {"warmup_frac": 0.4}),
        (3, {"schedule": "cosine"}, {"decay_frac": 0.5}),
        (3, {"schedule": "constant"}, {"min_lr": 1e-4}),
        (3, {"optim": "sgd"}, {"eps": 1e-3}),
        (3, {"batch_size": None, "micro_batch": 4, "accum": 2}, {"accum": 4}),
        (3, {}, {"hub_keep": 4}),
    ],
)
def test_a_change_that_can_have_no_effect_is_refused(steps, settings, change):
    ragged_file("other.jsonl", seed=1)
    rows = train("run", stop_after_steps=steps, **RUN | settings)
    with pytest.raises(InputError, match=rf"can have no effect .*\n  {flag(*change)}: "):
        train("run", **RUN | settings | change)
    assert metrics("run") == rows


def test_a_complete_run_takes_a_new_rate_with_a_new_length_and_may_keep_less():
    train("run", save_every_steps=2, **RUN)
    train("run", keep=1, data=shutil.copy("ragged.jsonl", "copy.jsonl"))
    assert saved_steps("run") == [6]
    assert train("run", lr=7e-5, max_steps=12, **RUN)[6]["lr"] == 7e-5


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "mixtral", "lowrank_alibi"])
def test_a_fine_tune_resumes_from_its_checkpoint_alone(family):
    chats = [
        {"messages": [{"role": "user", "content": "q" * n}, {"role": "assistant", "content": "a"}]} for n in (1, 5)
    ]
    run = {"model": save_model("m", family), "data": write_jsonl("chats.jsonl", chats), "max_steps": 3}
    Path("m/generation_config.json").write_text('{"eos_token_id": 256, "repetition_penalty": 1.5}')
    train("unbroken", **run)
    train("run", stop_after_steps=1, **run)
    Path("m/config.json").write_text(json.dumps(read_json("m/config.json") | {"rms_norm_eps": 0.5}))
    Path("m/chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}<|endoftext|>{% endfor %}")
    train("run", stop_after_steps=1, **run)
    shutil.rmtree("m")
    train("run", **run)
    assert_identical("run", "unbroken")
    for name in ("config.json", "generation_config.json", "chat_template.jinja", "tokenizer.json"):
        assert Path("run/final", name).read_text() == Path("unbroken/final", name).read_text()


def test_a_models_own_code_comes_from_its_folder_and_its_config_from_the_checkpoint():
    run = RUN | {"model": save_model("m"), "trust_remote_code": True, "max_steps": 2}
    Path("m/own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    config = read_json("m/config.json") | {"model_type": "own"}
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    Path("m/config.json").write_text(json.dumps(config))
    train("unbroken", **run)
    train("run", stop_after_steps=1, **run)
    Path("m/config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
    train("run", **run)
    assert_identical("run", "unbroken")


def test_a_model_that_lacks_tensors_or_is_absurd_is_refused():
    config = read_json(Path(save_model("m"), "config.json"))
    for layers, message in ((3, r"lacks 9 tensors .* model\.layers\.2"), (700_000_000, "the limit is 512")):
        Path("m/config.json").write_text(json.dumps(config | {"num_hidden_layers": layers}))
        with pytest.raises(InputError, match=message):
            train("run", model="m", **RUN)


def test_the_hub_repo_stays_with_the_folder(hub):
    train("run", hub_repo=REPO, prune=True, stop_after_steps=2, **RUN)
    plimsoll.train(out="run", stop_after_steps=1)
    assert hub_pointer(hub)["step"] == 3
    assert [each["step"] for each in read_events(Path("run"), "prune")][:1] == [2]
    plimsoll.train(out="branch", resume="run", stop_after_steps=1)
    plimsoll.train(out="run", hub_repo="none", stop_after_steps=1)
    assert (plimsoll.train(out="run").step, hub_pointer(hub)["step"]) == (6, 3)
    plimsoll.train(out="run", hub_repo=REPO)
    assert plimsoll.train(out="run", max_steps=7).step == hub_pointer(hub)["step"] == 7


def test_without_flock_a_run_trains_on_old_lock_files_and_still_has_its_folder_to_itself(monkeypatch):
    train("run", stop_after_steps=2, **RUN)

    def no_flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def intrude():
        with pytest.raises(InputError, match="Another run is using run"):
            train("run", **RUN)

    monkeypatch.setattr("fcntl.flock", no_flock)
    monkeypatch.setattr("plimsoll.storage.locks._LEASE_SECONDS", 1.5)
    monkeypatch.setattr("plimsoll.store.local._LOCK_WAIT_SECONDS", 0)
    with injected("forward", 3, intrude):
        assert len(train("run", **RUN)) == 6


def test_a_changed_order_is_refused(monkeypatch):
    train("run", stop_after_steps=2, **RUN)
    monkeypatch.setattr("plimsoll.data.sampling.steps.ALGORITHM", "another")
    with pytest.raises(InputError, match="sample order differs"):
        train("run", **RUN)


def test_resuming_from_a_path():
    train("unbroken", save_every_steps=2, keep=3, **RUN)
    train("branch", resume="unbroken/checkpoints/step-00000002", **RUN)
    assert_identical("branch", "unbroken")
    train("copy", resume="unbroken", **RUN)
    assert_same_tensors("copy/final", "unbroken/final")
    train("stranger", **RUN)
    with pytest.raises(CheckpointError, match="holds another run"):
        train("stranger", resume="unbroken", **RUN)
    with pytest.raises(CheckpointError, match="no checkpoint at nowhere"):
        train("new", resume="nowhere", **RUN)


def test_a_named_checkpoint_brings_its_validation_loss_so_that_it_can_stay_the_best():
    run = RUN | {"val_frac": 0.2, "val_every": 2}
    rows = train("first", stop_after_steps=2, **run)
    train("branch", resume="first", stop_after_steps=1, **run)
    assert read_json("branch/checkpoints/step-00000002/manifest.json")["val_loss"] == rows[1]["val_loss"]


def test_resume_never_starts_afresh_and_loses_nothing():
    old = train("run", **RUN)
    assert len(train("run", resume="never", max_steps=2, seed=1, **RUN)) == 2
    (refuge,) = Path("run").glob("replaced-*")
    assert metrics(refuge) == old
    assert plimsoll.train(out=refuge).step == 6


def test_another_model_or_a_warm_start_is_never_taken_for_a_resume():
    run = RUN | {"out": None, "max_steps": 1}
    outs = {plimsoll.train(**settings_for(model=save_model(f"{name}/final"), **run)).out for name in "ab"}
    assert outs == {Path("runs/a-ragged"), Path("runs/b-ragged")}
    for change in ({"model": "b/final"}, {"model": "someone/a"}, {"warmstart_from": "b/final"}):
        with pytest.raises(InputError, match="would be another run"):
            plimsoll.train(out="runs/a-ragged", **change)
    Path("elsewhere").mkdir()
    assert plimsoll.train(out="runs/a-ragged", model=Path("a").rename("elsewhere/a") / "final").step == 1
    assert plimsoll.train(warmstart_from="b/final", **run).out == Path("runs/tiny-warm-ragged")


def test_a_users_files_in_the_folder_are_never_lost():
    Path("mine").mkdir()
    data = ragged_file("mine/events.jsonl")
    with pytest.raises(InputError, match=r"has events\.jsonl, which a run would overwrite"):
        train("mine", data=data)
    assert data.read_text() == Path("ragged.jsonl").read_text()
    train("run", max_steps=1, **RUN)
    Path("run/final/model.gguf").write_text("mine")
    train("run", max_steps=2, **RUN)
    assert [path.name for path in Path("run").glob("replaced-*/final/*")] == ["model.gguf"]


def test_checkpoints_may_lie_on_another_disk():
    for name in ("run", "disk"):
        Path(name).mkdir()
    Path("run/checkpoints").symlink_to(Path("disk").absolute())
    train("run", stop_after_steps=2, **RUN)
    assert len(train("run", **RUN)) == 6


def test_each_validation_set_keeps_its_best():
    run = RUN | {"val_every": 1, "keep": 1, "keep_best": True, "lr": 1e-2, "max_steps": 12}
    train("run", val_data="ragged.jsonl", stop_after_steps=6, **run)
    rows = train("run", val_data=ragged_file("hard.jsonl", seed=1), **run)
    bests = [min(part, key=lambda row: row["val_loss"])["step"] for part in (rows[:6], rows[6:])]
    assert saved_steps("run") == [*bests, 12]
    assert read_json("run/final/run_summary.json")["best_step"] == bests[1]


def test_the_clocks_cadence_survives_a_resume(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(trainer, "time", SimpleNamespace(monotonic=lambda: now[0]))
    run = RUN | {"save_every_sec": 30, "keep": 9, "max_steps": 10}
    with watching(lambda moment: now.__setitem__(0, now[0] + 10 * (moment.phase == "optimizer"))):
        train("run", stop_after_steps=4, **run)
        now[0] += 12345
        train("run", **run)
    assert saved_steps("run") == [3, 4, 6, 9, 10]


def test_keep_best_keeps_the_lowest_validation_loss_across_a_resume_a_pull_and_a_move():
    run = RUN | {"val_frac": 0.2, "val_every": 1, "keep": 1, "keep_best": True, "lr": 1e-2, "max_steps": 12}
    train("run", stop_after_steps=9, **run)
    pull(LocalStore(Path("run")), Path("pulled"), None)
    train("moved", resume="run", stop_after_steps=1, **run)
    for out in ("run", "pulled", "moved"):
        best = min(train(out, **run), key=lambda row: row["val_loss"])["step"]
        assert best < 9
        assert saved_steps(out) == [best, 12]
        assert read_json(f"{out}/final/run_summary.json")["best_step"] == best


def test_too_little_disk_is_reported_before_step_1(monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=700_000))
    with pytest.raises(CheckpointError, match=r"has 683.6 KiB free.*3 checkpoints of \d+"):
        train("run", **RUN)
    assert metrics("run") == []


def disk_full():
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("in_background", [True, False])
@pytest.mark.parametrize(("fault", "error"), [(disk_full, CheckpointError), (out_of_memory, DoesNotFitError)])
def test_a_fault_in_the_third_save_leaves_the_second_current(fault, error, in_background, monkeypatch):
    written, save_file = [], tensor_files.save_file

    def failing(*args, **kwargs):
        written.append(save_file(*args, **kwargs))
        if len(written) == 5:
            fault()

    monkeypatch.setattr(tensor_files, "save_file", failing)
    monkeypatch.setattr(CpuMeter, "host_has_room", lambda *_: in_background)
    with pytest.raises(error):
        train("run", save_every_steps=1, **RUN)
    assert read_json("run/latest.json")["step"] == 2
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["step-00000001", "step-00000002"]
    assert_matches(train("run", **RUN), train("unbroken", **RUN), tolerance=0)


def test_neither_saves_nor_validations_nor_a_resume_keep_tensors_alive(monkeypatch):
    monkeypatch.setattr(CpuMeter, "host_has_room", lambda *_: False)
    seen = {}
    # The next step's batches would count or not, as the thread that makes them gets on.
    monkeypatch.setattr(RankShare, "prepare", lambda *_, **__: None)
    run = RUN | {"save_every_steps": 1, "val_every": 1, "max_steps": 12, "micro_tokens": 100}
    with watching(
        lambda m: m.phase == "optimizer" and m.step in (2, 10, 12) and seen.update({m.step: live_tensor_bytes()})
    ):
        train("run", stop_after_steps=10, val_data=ragged_file("few.jsonl", rows=20, seed=1), **run)
        train("run", val_data=ragged_file("many.jsonl", rows=300, seed=1), **run)
    assert seen[2] == seen[10] == seen[12]


def test_a_second_run_in_the_same_folder_is_refused(monkeypatch):
    monkeypatch.setattr("plimsoll.store.local._LOCK_WAIT_SECONDS", 0)

    def intrude():
        with pytest.raises(InputError, match="Another run is using run"):
            train("run", **RUN)

    with injected("forward", 2, intrude) as fired:
        assert len(train("run", **RUN)) == 6
    assert fired


def test_default_lengths(capsys):
    Path("text.txt").write_text("words " * 2000)
    assert len(train("tune", model=save_model("model"), max_steps=None, **RUN)) == 5
    new = plimsoll.train(out="new", data="text.txt", layers=1, hidden=8, ffn=8, tokenizer="bytes", seq_len=512)
    wanted = 25 * read_json("new/final/run_summary.json")["parameters"]
    tokens = column(metrics(new.out), "tokens")
    assert sum(tokens[:-1]) < wanted <= sum(tokens)
    assert "repeats the data" in capsys.readouterr().err
    assert len(train("shortest", epochs=9, tokens=300, **RUN)) == 2


def test_a_step_of_nothing_but_prompts_is_skipped_and_is_no_divergence():
    data = write_jsonl("long.jsonl", [{"prompt": "p" * 100, "completion": "r"}])
    rows = train(
        "run", data=data, pack=True, cross_document=True, seq_len=8, batch_size=1, max_steps=13, divergence_patience=2
    )
    assert sorted(column(rows, "skipped")) == [False] + [True] * 12


def test_a_run_stored_in_format_1_resumes():
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format-1", ".", dirs_exist_ok=True)
    plimsoll.train(out="run")
    assert_matches(metrics("run"), json.loads(Path("unbroken.json").read_text()), tolerance=1e-4)
