"""The balancing loss and the experts' load, against plain transformers and the formula."""

from unittest import mock

import pytest
import torch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from plimsoll import InputError
from plimsoll.config import resolve
from plimsoll.objectives.balancing import Balanced
from plimsoll.report.page import write_report
from support.faults import injected, several
from support.models import save_model, tiny_model
from support.reference import loss_per_target
from support.runs import (
    assert_identical,
    assert_matches,
    column,
    id_rows,
    pointed,
    ragged_file,
    read_json,
    tensors,
    train,
    write_jsonl,
)

ROWS = id_rows([9, 20, 4, 13])
LOAD = ("busiest_expert", "idle_experts")
SGD = {"optim": "sgd", "betas": "0,0", "lr": 0.05, "schedule": "constant", "max_grad_norm": 0}


def plain_steps(model, weight, steps):
    """Each row alone, with the shares of the step before. Gives each step's metrics."""
    top, shares = model.config.get_text_config().num_experts_per_tok, None
    for _ in range(steps):
        rows = [model(torch.tensor([row["input_ids"]]), output_router_logits=True).router_logits for row in ROWS]
        logits = torch.stack([torch.cat(layer) for layer in zip(*rows, strict=True)])
        experts, loss = logits.shape[-1], loss_per_target(model, ROWS)
        pull = 0 if shares is None else experts * (shares * logits.softmax(-1).mean((0, 1))).sum()
        model.zero_grad()
        (loss + weight * pull).backward()
        counts = torch.stack([layer.topk(top).indices.flatten().bincount(minlength=experts) for layer in logits])
        shares = counts.float().mean(0) / logits.shape[1]
        yield {
            "loss": loss.item(),
            "grad_norm": torch.nn.utils.clip_grad_norm_(model.parameters(), torch.inf).item(),
            "balance_loss": load_balancing_loss_func(tuple(logits), experts, top).item(),
            "busiest_expert": counts.max().item() / (logits.shape[1] * top / experts),
            "idle_experts": (counts == 0).float().mean().item(),
        }
        torch.optim.SGD(model.parameters(), SGD["lr"]).step()


@pytest.mark.parametrize(
    ("family", "overrides", "settings"),
    [
        ("qwen3_moe", {"num_experts": 32}, {"micro_tokens": 24, "grad_ckpt": True}),
        ("qwen3_vl_moe", {}, {"batching": "pad"}),
        ("olmoe", {"num_experts": 8}, {"micro_tokens": 40}),
    ],
)
def test_it_is_transformers_loss_with_the_shares_of_the_step_before(family, overrides, settings):
    model = save_model("model", family, router_aux_loss_coef=3.0, **overrides)
    rows = train("run", model=model, data=write_jsonl("rows.jsonl", ROWS), stop_after_steps=3, **SGD, **settings)
    expected, unbalanced = (list(plain_steps(tiny_model(family, **overrides), weight, 3)) for weight in (3.0, 0.0))
    assert [{name: row[name] for name in expected[0]} for row in rows] == [pytest.approx(e, rel=2e-5) for e in expected]
    assert expected[1]["grad_norm"] != pytest.approx(unbalanced[1]["grad_norm"], rel=1e-3)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("balancing")
    model, data = save_model(folder / "model", "qwen3_moe", num_experts=16), ragged_file(folder / "ragged.jsonl")
    return {"model": model, "data": data, "balance_weight": 2, "max_steps": 4, "val_frac": 0.1, "val_every": 2}


def assert_same_balance(rows, reference):
    assert_matches(rows, reference)
    assert column(rows, "balance_loss") == pytest.approx(column(reference, "balance_loss"), rel=1e-5)
    assert [column(rows, name) for name in LOAD] == [column(reference, name) for name in LOAD]


def test_neither_a_resume_nor_a_retry_counts_a_token_twice_and_the_report_shows_the_load(run):
    reference = train("unbroken", **run)
    train("resumed", stop_after_steps=2, **run)
    train("resumed", **run | {"balance_weight": None})
    assert_identical("resumed", "unbroken")
    with several(injected("backward", 2, micro_batch=2), injected("forward", 3, micro_batch=2)):
        assert_same_balance(train("retried", micro_tokens=100, **run), reference)
    page = write_report(["unbroken"]).read_text()
    assert all(title in page for title in ("Balancing loss", "busiest expert", "Experts with no token"))


def test_a_rollback_takes_the_shares_of_its_checkpoint(run):
    settings = {"on_divergence": "rollback", "divergence_patience": 2, "save_every_steps": 1, "keep": 9}
    seen = []
    real = Balanced.begin_step

    def noting(self, step, progress):
        seen.append((step.number, progress.expert_shares))
        real(self, step, progress)

    faults = several(*(injected("backward", step, lambda: float("nan")) for step in (3, 4)))
    with faults, mock.patch.object(Balanced, "begin_step", noting):
        train("run", **run | settings)
    assert [number for number, _ in seen] == [1, 2, 3, 4, 2, 3, 4]
    assert seen[4] == seen[1] != (2, seen[3][1])


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("llama", {}, "has no experts"),
        ("glm4_moe", {}, "defines no balancing loss"),
        ("mixtral", {"lora_rank": 2, "lora_targets": "q_proj"}, "routers are frozen"),
    ],
)
def test_where_it_can_have_no_effect_it_is_off_and_the_flag_is_refused(family, settings, cause):
    run = {"model": save_model("model", family, router_aux_loss_coef=1.0), "data": ragged_file(), **settings}
    with pytest.raises(InputError, match=cause):
        train("run", balance_weight=0.1, **run)
    (row,) = train("run", max_steps=1, **run)
    assert "balance_loss" not in row
    assert ("busiest_expert" in row) == (family != "llama")
    biases = {name: each for name, each in tensors("model").items() if name.endswith("correction_bias")}
    assert all(torch.equal(tensors("run/final")[name], bias) for name, bias in biases.items())


@pytest.mark.parametrize(("was_on", "weight"), [(False, 0.0), (True, 0.5)])
def test_a_run_from_before_goes_on_as_it_did(was_on, weight):
    model = save_model("model", "mixtral", output_router_logits=was_on, router_aux_loss_coef=0.5)
    run, real = {"model": model, "data": ragged_file(), "optim": "muon", "max_steps": 2}, resolve.storable

    def as_before(settings):
        return {
            name: each for name, each in real(settings).items() if name not in ("balance_weight", "grouping_version")
        }

    with (
        mock.patch("plimsoll.training.checkpointer.storable", as_before),
        mock.patch("plimsoll.engine.optimizers.roles_of", return_value=None),
    ):
        train("run", stop_after_steps=1, **run)
    before = tensors(pointed("run")).keys()
    assert ("balance_loss" in train("run", **run)[-1]) == was_on
    assert read_json(pointed("run") / "settings.json")["settings"]["balance_weight"] == weight
    assert tensors(pointed("run")).keys() == before
    assert "model.layers.0.mlp.gate.weight:momentum_buffer" in before
