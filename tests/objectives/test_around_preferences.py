"""A run on preferences, with all that surrounds its loss: the Hub, exports, rollbacks, references, plans and Kaggle."""

import math
import os
import shutil
import signal
from pathlib import Path

import pytest
import yaml
from transformers import AutoModelForCausalLM

import plimsoll
from plimsoll import InputError
from plimsoll.checkpoint.log_probs import REFERENCE, read_log_probs
from plimsoll.cli.main import main
from plimsoll.config.parsing import load_settings
from plimsoll.config.resolve import run_folder
from plimsoll.release import publishing
from support.faults import fault, on_step
from support.kaggle_jobs import FOLDER
from support.models import save_model, tiny_model
from support.preferences import figures, preference_rows, preference_run
from support.runs import assert_identical, column, flags, pointed, read_json, train, write_jsonl
from support.stores import REPO, hub_pointer

LN_2 = pytest.approx(math.log(2), abs=1e-5)


def stopped_in_the_references_pass():
    """Its forwards are the first that have no dropout."""
    return fault(
        "in the reference's pass",
        lambda moment, fired: moment.phase == "validation" and not fired,
        lambda: os.kill(os.getpid(), signal.SIGTERM),
    )


def test_sessions_on_empty_disks_need_neither_the_base_nor_the_references_pass_again(hub):
    save_model("base")
    settings = preference_run("dpo", batch_size=2)
    train("unbroken", **settings)
    for session, stored in (("first", 4), ("second", 8)):
        with stopped_in_the_references_pass():
            assert train(session, hub_repo=REPO, **settings) == []
        Path("pushed").write_bytes(hub.repo(REPO).read(f"{hub_pointer(hub)['path']}/{REFERENCE}"))
        assert (hub_pointer(hub)["step"], len(read_log_probs(Path("pushed")))) == (0, stored)
        shutil.rmtree(session), shutil.rmtree("base", ignore_errors=True)
    plimsoll.train(out="third", hub_repo=REPO, stop_after_steps=1)
    plimsoll.train(out="fourth", hub_repo=REPO)
    assert_identical("fourth", "unbroken")
    assert f"final/{REFERENCE}" not in hub.repo(REPO).tree()


def test_qlora_begins_at_ln_2():
    pytest.importorskip("bitsandbytes")
    save_model("base", hidden_size=64, intermediate_size=64, head_dim=16)
    rows = train("run", **preference_run("dpo", lora_rank=2, load_in_4bit=True, lr=0.5, max_steps=2))
    assert rows[0]["loss"] == LN_2 != rows[1]["loss"]


def test_a_rollback_takes_other_pairs_and_has_their_reference(capsys):
    save_model("base")
    write_jsonl("dpo.jsonl", preference_rows("dpo", 40))
    wrecked = []

    def wreck(step, engine):
        if step.number == 2 and not wrecked:
            wrecked.append(engine.network.model.model.norm.weight.data.mul_(math.nan))

    settings = {"batch_size": 4, "max_steps": 5, "on_divergence": "rollback", "divergence_patience": 2, "lr": 1e-3}
    with on_step("updated", wreck):
        rows = train("run", **preference_run("dpo", **settings))
    assert "leaving out 12 pairs" in "".join(capsys.readouterr())
    assert (column(rows, "step"), any(column(rows, "skipped")), rows[0]["loss"]) == ([1, 2, 3, 4, 5], False, LN_2)
    assert read_json(pointed("run") / "cursor.json")["samples_consumed"] == 32


def test_ipos_swings_below_where_it_began_are_no_divergence():
    """Its loss begins at 25, and is a square, so one pair's may be near 0 and the next one's 20."""
    save_model("base")
    settings = preference_run("ipo", beta=0.1, lr=0.2, micro_batch=1, batch_size=1, max_steps=21, divergence_patience=1)

    def forget(step, engine):
        if step.number == 20:
            engine.network.model.load_state_dict(tiny_model().state_dict())

    with on_step("updated", forget):
        *earlier, last = rows = train("run", **settings)
    assert max(column(earlier[-8:], "loss")) < 10 and last["loss"] == pytest.approx(25, abs=0.01)
    assert set(column(rows, "micro_batches")) == {1}, "--micro-batch counts pairs"


@pytest.mark.parametrize("lora", [{}, {"lora_rank": 2, "lr": 0.5}], ids=["whole", "lora"])
def test_the_reference_may_be_a_run_or_its_final(lora):
    save_model("base")
    train("earlier", **preference_run("simpo", max_steps=1, **lora))
    expected = figures(
        "dpo", tiny_model(), AutoModelForCausalLM.from_pretrained("earlier/final"), preference_rows("dpo")
    )
    assert expected["loss"].item() != LN_2
    for number, name in enumerate(["earlier", "earlier/final"]):
        (row,) = train(f"run-{number}", **preference_run("dpo", ref_model=name, max_steps=1))
        assert row["loss"] == pytest.approx(expected["loss"].item(), rel=1e-4)
    shutil.rmtree("earlier/final")
    if lora:
        assert train("last", **preference_run("dpo", ref_model="earlier", max_steps=1))[0]["loss"] == row["loss"]
    else:
        with pytest.raises(InputError, match=r"(?s)a checkpoint, of step 1.*plimsoll export earlier --out DIR"):
            train("last", **preference_run("dpo", ref_model="earlier"))


def test_what_leaves_a_run_says_how_it_was_trained_and_has_no_reference(hub, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(publishing, "verify_published", lambda *_: None)
    save_model("base"), save_model(secret := tmp_path / "private" / "sft")
    held = write_jsonl("held.jsonl", preference_rows("dpo", 5, seed=1))
    rows = train("run", **preference_run("dpo", ref_model=str(secret), val_data=held, max_steps=1))
    banner = capsys.readouterr().out
    assert f"dpo: the sigmoid loss, beta 0.3, against {secret}, no dropout" in banner and "1 step of 6 pairs" in banner

    assert main(["publish", str(pointed("run")), "--repo", "owner/model"]) == 0
    repo = hub.repo("owner/model")
    card = repo.read("README.md").decode()
    assert yaml.safe_load(card.split("---\n")[1])["tags"] == ["plimsoll", "dpo"]
    accuracy = f"Last held-out reward accuracy | {rows[-1]['val_reward_accuracy']:.1%}"
    assert all(
        f"| {row} |" in card for row in ("Objective | DPO", "Beta | 0.3", "Reference | `sft`", "Pairs | 6", accuracy)
    )
    assert not any(b"private" in repo.read(name) for name in repo.tree())
    assert REFERENCE not in [*repo.tree(), *os.listdir("run/final")]  # noqa: PTH208

    capsys.readouterr()
    assert main(["eval", "run", "--data", "held.jsonl"]) == 0
    assert "that of their chosen replies" in "".join(capsys.readouterr())
    assert train("warm", **preference_run("dpo", warmstart_from="run", max_steps=1))[0]["loss"] == LN_2
    assert "no place here" not in capsys.readouterr().out


def test_each_objective_has_a_folder_of_its_own():
    names = ("auto", "lm", "dpo", "kto")
    given = [load_settings(None, {"model": "org/base", "data": "pairs.jsonl", "objective": name}) for name in names]
    assert [run_folder(each).name for each in given] == ["base-pairs", *(f"base-{name}-pairs" for name in names[1:])]


def test_a_dry_run_counts_both_sides_and_warns_only_of_a_rate_that_is_high_for_dpo(capsys):
    command = ["train", "--model", save_model("base"), "--objective", "dpo", "--seq-len", "64", "--dry-run"]
    assert main(command) == 0
    printed = "".join(capsys.readouterr())
    assert "32 pairs x 2 x 64 = 4,096 tokens" in printed and "beta 0.1, against the model as the run began" in printed
    assert "usual for" not in printed
    assert main([*command, "--lr", "2e-5"]) == 0
    assert "lr = 2e-05 is 20 times the 1e-06 that is usual for dpo." in "".join(capsys.readouterr())


def test_a_plan_needs_room_for_one_side(ask):
    plan = f"--model {save_model('base')} --seq-len 64 --batch-size 4 --max-steps 10"
    plain, pairs = ask(f"{plan} --micro-tokens 64"), ask(f"{plan} --objective dpo --micro-tokens 64")
    assert (pairs["activations_bytes"], pairs["whole_pairs"]) == (plain["activations_bytes"], False)
    assert pairs["flops"] == pytest.approx(plain["flops"] * 2 * 4 / 3)


def test_a_kaggle_job_renders_and_plans(kaggle, hub, capsys):
    save_model("base")
    job = flags({"model": "base", "objective": "kto", "max_steps": 6, "hub_repo": REPO})
    job += ["--data", str(write_jsonl("rows.jsonl", preference_rows("kto")))]
    for objective in ("kto", "dpo"):
        words = [objective if word == "kto" else word for word in job]
        assert main(["kaggle", "render", *words]) == 0
        assert main(["kaggle", "plan", *words, "--step-seconds", "10"]) == 0
        assert f"--objective {objective}" in capsys.readouterr().out
        assert FOLDER.job().task.settings["objective"] == objective
