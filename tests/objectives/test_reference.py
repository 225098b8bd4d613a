"""The reference and the replies' log-probabilities, where they meet the rest of a run."""

import math

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from plimsoll import InputError
from plimsoll.data.encoding.tokenizer import load_tokenizer
from plimsoll.memory.execution import Execution
from plimsoll.model.families import LogitTransform
from plimsoll.model.ops.layers import Accumulator, FusedHead
from plimsoll.model.ops.log_probs import log_probs
from plimsoll.training.oom import OtherPlacementError
from support.faults import on_step
from support.models import VOCABULARY, save_model, tiny_model
from support.preferences import preference_rows, preference_run, train_plainly
from support.runs import column, pointed, read_json, train, write_jsonl


def test_a_dropout_that_a_layer_reads_from_the_config_is_off_too_and_the_export_keeps_its_rate():
    shape = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = AutoConfig.for_model("falcon", eos_token_id=256, hidden_dropout=0.3, **shape)
    AutoModelForCausalLM.from_config(config).save_pretrained("base")
    load_tokenizer("bytes").save_pretrained("base")
    (row,) = train("run", **preference_run("dpo", max_steps=1))
    assert row["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert read_json("run/final/config.json")["hidden_dropout"] == 0.3


def test_a_reference_with_too_few_positions_is_refused_by_its_name():
    save_model("base"), save_model("other", "gpt2", n_positions=8)
    with pytest.raises(InputError, match="--ref-model: The reference has 8 positions, and a sample has 22"):
        train("run", **preference_run("dpo", ref_model="other"))


def test_a_launch_that_starts_over_before_its_first_checkpoint_keeps_the_references_pass(capsys):
    save_model("base"), save_model("other", "qwen3")
    engines = []

    def start_over_once(_, engine):
        engines.append(id(engine))
        if len(engines) == 1:
            execution = read_json("run/probe.json")
            raise OtherPlacementError(Execution(**{name: execution[name] for name in Execution.model_fields}))

    with on_step("before", start_over_once):
        rows = train("run", **preference_run("dpo", ref_model="other", max_steps=1))
    assert (len(engines), capsys.readouterr().out.count("the log-probabilities of 6 pairs")) == (2, 1)
    expected = train_plainly("dpo", tiny_model(), tiny_model("qwen3"), steps=1)
    assert column(rows, "loss") == pytest.approx(column(expected, "loss"), rel=1e-4)


def test_a_run_that_continues_another_finds_its_reference_again_and_none_takes_its_references_folder():
    save_model("base")
    train("first", **preference_run("simpo", max_steps=1, lora_rank=2, lr=0.5))
    with pytest.raises(InputError, match="--ref-model first is part of"):
        train("first", **preference_run("dpo", ref_model="first", resume="never"))
    held = write_jsonl("held.jsonl", preference_rows("dpo", 3, seed=1))
    settings = preference_run("dpo", max_steps=2, continue_from=str(pointed("first")))
    expected = train("unbroken", **settings, val_data=held)
    train("run", **settings, stop_after_steps=1)
    assert train("run", **settings, val_data=held)[-1]["val_loss"] == pytest.approx(expected[-1]["val_loss"], rel=1e-4)


def test_the_odds_of_a_nearly_certain_token_give_the_head_its_gradient_in_fp16():
    """Their slope is 1 / (1 - p), which no loss scale changes."""
    layer, hidden, targets = nn.Linear(2, 2, bias=False), torch.tensor([[64.0, 0.0], [0.0, 1.0]]), torch.tensor([0, 1])
    layer.weight.data = torch.tensor([[0.125, 0.5], [0.0, 0.0]])

    def log_odds(each):
        return (each - (-each.expm1()).log()).sum()

    plain = (hidden.double() @ layer.weight.double().T).log_softmax(1)[[0, 1], targets]
    (expected,) = torch.autograd.grad(log_odds(plain), layer.weight)
    head = FusedHead(layer, LogitTransform())
    head.accumulator = Accumulator(layer.weight.detach().half(), torch.zeros(2, 2), fp32_output=False)
    with torch.autocast("cpu", torch.float16):
        log_odds(head(hidden, targets, 2, 1.0, log_probs)).backward()
    torch.testing.assert_close(head.accumulator.total, expected, rtol=5e-3, atol=0)
