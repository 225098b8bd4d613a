"""The doctor on runs on preferences: made-up curves with the noise of real ones, in Plimsoll's names and in TRL's."""

import json
import math
import random
import statistics
from pathlib import Path

import pytest

from plimsoll.cli.main import main
from plimsoll.plan.doctor.configs import config_of_run
from plimsoll.plan.doctor.diagnosis import diagnose
from plimsoll.plan.doctor.symptoms import Symptoms, gather
from support.runs import write_jsonl

RUN = {"model": "base", "objective": "dpo", "beta": 0.1, "lr": 1e-6, "max_grad_norm": 1}
IN_TRL = {
    "lr": "learning_rate",
    "reward_accuracy": "rewards/accuracies",
    "reward_margin": "rewards/margins",
    "reward_chosen": "rewards/chosen",
    "logp_chosen": "logps/chosen",
}


def curve(margin=1.0, chosen=-0.5, validation=lambda done: 0.69 - 0.1 * done, steps=100, pairs=8, seed=0):
    """By the end, the mean margin and the chosen replies' reward are these. Replies have all lengths."""
    generator, rows = random.Random(seed), []
    for step in range(1, steps + 1):
        done = step / steps
        margins = [generator.gauss(margin * done, 0.01 + 2 * margin * done) for _ in range(pairs)]
        length = statistics.fmean(generator.expovariate(1) for _ in range(pairs))
        row = {
            "step": step,
            "loss": statistics.fmean(math.log1p(math.exp(-each)) for each in margins),
            "reward_accuracy": statistics.fmean(each > 0 for each in margins),
            "reward_margin": statistics.fmean(margins),
            "reward_chosen": (reward := chosen * done * length),
            "logp_chosen": -150 * length + 10 * reward,
            "grad_norm": generator.uniform(20, 200),
            "lr": 1e-6 * min(10 * done, 1.1 - done),
        }
        is_validated = step % (steps // 10) == 0
        rows.append(row | ({"val_loss": validation(done) + generator.gauss(0, 0.005)} if is_validated else {}))
    return rows


def diagnosed(rows, **settings):
    return diagnose(config_of_run(RUN | settings, {}), gather(map(json.dumps, rows)))


def as_trainer_state(rows):
    history = []
    for row in rows:
        history.append({IN_TRL.get(name, name): value for name, value in row.items() if name != "val_loss"})
        if "val_loss" in row:
            history.append({"eval_logps/chosen": -9e9, "eval_loss": row["val_loss"], "step": row["step"]})
    return json.dumps({"log_history": history}, indent=2, sort_keys=True)


FAILURES = {
    "LOSS_STUCK_AT_LN_2": (curve(0, -1e-3, lambda _: 0.693), 5e-6),
    "CHOSEN_LOG_PROBS_COLLAPSE": (curve(chosen=-50), 5e-7),
    "VALIDATION_LOSS_RISES": (curve(validation=lambda done: 0.55 + (done - 0.4) ** 2), None),
}


@pytest.mark.parametrize("code", FAILURES)
def test_each_failure_is_found_in_a_runs_folder_and_in_trls_log(code, capsys):
    rows, rate = FAILURES[code]
    Path("run").mkdir()
    write_jsonl("run/metrics.jsonl", rows)
    write_jsonl("run/events.jsonl", [{"event": "start", "step": 0, "settings": RUN}])
    Path("args.json").write_text(json.dumps({"output_dir": "out", "learning_rate": 1e-6, "loss_type": ["sigmoid"]}))
    Path("trainer_state.json").write_text(as_trainer_state(rows))
    for words, field in ((["run"], "lr"), (["args.json", "--log", "trainer_state.json"], "learning_rate")):
        assert main(["doctor", *words, "--json"]) == 1
        answer = json.loads(capsys.readouterr().out)
        assert (answer["diagnosis"], answer["fix"]) == ([code], {field: rate} if rate else {})


@pytest.mark.parametrize(("pairs", "steps"), [(1, 40), (2, 100), (32, 30), (4, 400)])
@pytest.mark.parametrize("beta", [0.1, None])
def test_healthy_noisy_runs_have_no_finding(pairs, steps, beta):
    for seed in range(10):
        diagnosis = diagnosed(curve(chosen=-5, pairs=pairs, steps=steps, seed=seed), beta=beta)
        assert (diagnosis.findings, diagnosis.notes) == ([], []), seed


def test_a_run_is_not_stuck_while_it_warms_up_or_learns_the_ranking():
    assert diagnosed(curve(0, steps=1000)[:90]).findings == []
    for margin, findings in ((0.008, 0), (1e-5, 1)):
        rows = [row | {"reward_accuracy": 0.7, "reward_margin": margin} for row in curve(0)]
        assert len(diagnosed(rows).findings) == findings


@pytest.mark.parametrize(
    ("zeros", "said"), [(["reward_chosen", "reward_margin"], "nothing trains"), (["reward_margin"], "the same tokens")]
)
def test_exact_zeros_are_not_blamed_on_the_rate(zeros, said):
    (finding,) = diagnosed([row | dict.fromkeys(zeros, 0.0) for row in curve(0)]).findings
    assert said in finding.advice and not finding.fix


def test_steps_that_were_done_again_do_not_count():
    assert diagnosed([*curve(chosen=-90, validation=lambda done: done), *curve()[4:]]).findings == []


@pytest.mark.parametrize(
    ("settings", "is_high"),
    [
        ({"lr": 2e-5}, True),
        ({"lr": 5e-6}, False),
        ({"lr": 2e-4, "lora_rank": 8}, True),
        ({"lr": 5e-5, "lora_rank": 8}, False),
        ({"lr": 5e-5, "objective": "orpo"}, False),
        ({"lr": 1e-2, "optim": "sgd"}, False),
    ],
)
def test_a_rate_is_judged_by_what_its_objective_takes(settings, is_high):
    assert len(diagnose(config_of_run(RUN | settings, {}), Symptoms()).notes) == is_high


def test_a_divergence_is_mended_by_dpos_rate_and_ipos_swings_are_none():
    def ending_on(loss):
        return [{"step": step, "loss": loss if step > 20 else 0.6, "grad_norm": 90} for step in range(1, 30)]

    (finding,) = diagnosed(ending_on(20), lr=2e-5).findings
    assert (finding.code, finding.fix["lr"]) == ("LR_TOO_HIGH_NO_WARMUP", 1e-6)
    swinging = diagnosed(ending_on(20), lr=2e-5, objective="ipo")
    assert (swinging.findings, swinging.notes) == ([], [])


@pytest.mark.parametrize(
    ("objective", "sides", "in_steps", "before"),
    [("dpo", 2, 1, 1 / 3), ("simpo", 2, 1, 0), ("kto", 1, 4 / 3, 2 / 3)],
)
def test_a_plan_has_both_sides_and_the_references_pass_once(ask, objective, sides, in_steps, before):
    plan = "--params 1B --gpu A100 --examples 6400 --epochs 2 --batch-size 32 --seq-len 512"
    plain, own = ask(plan), ask(f"{plan} --objective {objective}")
    assert (own["steps"], own["tokens"]) == (400, sides * plain["tokens"])
    for name in ("flops", "hours"):
        assert own[name] == pytest.approx(plain[name] * sides * (in_steps + before / 2))
    assert own.get("reference_hours", 0) == pytest.approx(plain["hours"] * sides * before / 2)
