"""The preference objectives: against their formulas, and the same run however they are executed."""

import gc
import math
import os
import shutil
import signal
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from plimsoll import InputError
from plimsoll.checkpoint.log_probs import read_log_probs
from plimsoll.config.settings import PREFERENCES
from plimsoll.data.encoding.tokenizer import load_tokenizer
from plimsoll.model.network import Network
from support.compiler import without_code_generation
from support.faults import fault, injected, memory_ceiling, out_of_memory
from support.models import save_model, tiny_model
from support.preferences import figures, preference_rows, preference_run, train_plainly
from support.ranks import Cases
from support.runs import assert_identical, assert_matches, column, pointed, saved_steps, train, write_jsonl

LN_2 = pytest.approx(math.log(2), abs=1e-5)
# A step multiplies the rounding of the one before, since the rate is high.
CLOSE = 2e-4


def assert_follows(rows, expected, tolerance=CLOSE):
    for name in expected[0].keys() - {"z"}:
        assert column(rows, name) == pytest.approx(column(expected, name), rel=tolerance, abs=tolerance / 10), name


def longest_side(objective):
    rows = preference_rows(objective)
    return max(len(row["prompt"] + row.get(side, "")) + 1 for row in rows for side in row.keys() - {"prompt", "label"})


def in_the_reference_pass(action, after=0):
    """Its forwards are the first that have no dropout."""
    seen = []

    def is_due(moment, fired):
        seen.extend([moment] * (moment.phase == "validation"))
        return len(seen) > after and not fired

    return fault("in the reference's pass", is_due, action)


@pytest.mark.parametrize("objective", PREFERENCES)
def test_it_follows_its_formula_under_any_cut_and_after_an_oom_and_a_resume(objective):
    save_model("base")
    expected = train_plainly(objective, model := tiny_model())
    assert_follows(train("whole", **preference_run(objective)), expected)
    trained = AutoModelForCausalLM.from_pretrained("whole/final").state_dict()
    torch.testing.assert_close(trained, model.state_dict(), rtol=0, atol=2e-5)
    # From step 2 on, only one side of a pair fits at a time.
    with memory_ceiling(longest_side(objective), from_step=2):
        train("cut", **preference_run(objective, stop_after_steps=2))
    shutil.rmtree("base")
    rows = train("cut", **preference_run(objective, micro_tokens=1, batching="pad"))
    assert_follows(rows, expected)
    assert rows[1]["oom_retries"] and rows[2]["micro_batches"] == (6 if objective == "kto" else 12)


def test_ktos_baseline_is_that_of_the_whole_step():
    """Another reference finds the wrong replies less likely, so the baseline is not clamped to 0."""
    save_model("base")
    reference = tiny_model()
    reference.lm_head.weight.data *= 2
    reference.save_pretrained("other")
    load_tokenizer("bytes").save_pretrained("other")
    expected = train_plainly("kto", tiny_model(), reference)
    assert min(column(expected, "z")) > 1
    assert_follows(train("run", **preference_run("kto", ref_model="other", micro_tokens=30)), expected)


@pytest.mark.parametrize("family", ["gemma4_text", "gpt_oss", "lfm2", "mamba"])
def test_other_kinds_of_model_follow_the_formula(family):
    """Windows, a cap and shared keys behind a shared prompt; experts; a convolution; a model's own forward."""
    save_model("base", family)
    settings = {"balance_weight": 0} if family == "gpt_oss" else {}
    rows = train("run", **preference_run("dpo", max_steps=2, **settings))
    assert_follows(rows, train_plainly("dpo", tiny_model(family), steps=2), 1e-3)


def test_a_pairs_prompt_is_computed_once_and_compiled_blocks_agree(capsys):
    save_model("base")
    lengths = []

    def note(layer, inputs):
        if isinstance(layer, torch.nn.Embedding):
            lengths.append(inputs[0].numel())

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        rows = train("run", **preference_run("dpo"))
    assert rows[0]["tokens"] - sum(len(row["prompt"]) + 1 for row in preference_rows("dpo")) in lengths
    with without_code_generation():
        assert_matches(train("compiled", **preference_run("dpo", torch_compile=True)), rows, CLOSE)
    assert "compiled (blocks" in capsys.readouterr().out


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 0.02), ("bf16", 0.1)])
def test_half_precision_begins_at_ln_2_and_follows(precision, tolerance):
    save_model("base", attention_dropout=0.3)
    rows = train("run", **preference_run("dpo", precision=precision, beta=0.003, max_steps=1))
    (exact,) = train("exact", **preference_run("dpo", beta=0.003, max_steps=1))
    assert rows[0]["loss"] == exact["loss"] == LN_2
    assert rows[0]["grad_norm"] == pytest.approx(exact["grad_norm"], rel=tolerance)


def test_under_lora_the_reference_is_the_adapter_that_the_run_began_with():
    save_model("base")
    lora = {"lora_rank": 2, "lr": 0.5}
    train("first", **preference_run("dpo", **lora))
    rows = train("run", **preference_run("dpo", warmstart_from="first", **lora))
    before = AutoModelForCausalLM.from_pretrained("first/final")
    train("one", **preference_run("dpo", warmstart_from="first", max_steps=1, **lora))
    after = figures("dpo", AutoModelForCausalLM.from_pretrained("one/final"), before, preference_rows("dpo"))
    assert rows[0]["loss"] == LN_2 != rows[1]["loss"] == pytest.approx(after["loss"].item(), rel=CLOSE)


def test_a_reference_of_another_family_is_never_in_memory_beside_the_model_nor_needed_again():
    save_model("base"), save_model("other", "qwen3")
    alive = []

    def count(*_):
        alive.append({each.model.config.model_type for each in gc.get_objects() if type(each) is Network})

    with injected("forward", 1, count):
        train("run", **preference_run("dpo", ref_model="other", stop_after_steps=1))
    shutil.rmtree("other")
    rows = train("run", **preference_run("dpo", ref_model="other"))
    assert alive == [{"llama"}]
    assert_follows(rows, train_plainly("dpo", tiny_model(), tiny_model("qwen3")))


def test_a_reference_with_other_tokens_is_refused():
    save_model("base"), save_model("other")
    (tokenizer := load_tokenizer("bytes")).add_tokens(["<more>"])
    tokenizer.save_pretrained("other")
    with pytest.raises(InputError, match=r"--ref-model other has another tokenizer.*<more>"):
        train("run", **preference_run("dpo", ref_model="other"))


def test_the_references_pass_survives_an_oom_and_stops_on_a_checkpoint_of_what_it_has():
    save_model("base")
    settings = preference_run("dpo", batch_size=2)
    expected = train("plain", **settings)
    with in_the_reference_pass(out_of_memory):
        assert_matches(train("oom", **settings), expected, CLOSE)
    for stored in (4, 8):
        with in_the_reference_pass(lambda: os.kill(os.getpid(), signal.SIGTERM)):
            assert train("run", **settings) == []
        assert len(read_log_probs(pointed("run") / "reference.safetensors")) == stored
    assert set(saved_steps("run")) == {0}
    train("run", **settings)
    assert_identical("run", "plain")


def test_new_validation_pairs_are_scored_against_the_model_as_it_began():
    save_model("base")
    held = write_jsonl("held.jsonl", held_rows := preference_rows("dpo", 5, seed=1))
    train("run", **preference_run("dpo", stop_after_steps=1))
    Path("base").rename("kept")
    (nearly := tiny_model()).lm_head.weight.data *= 1.001
    nearly.save_pretrained("base")
    with pytest.raises(InputError, match=r"needs its reference.* no longer the model"):
        train("run", **preference_run("dpo", val_data=held))
    shutil.rmtree("base"), Path("kept").rename("base")
    last = train("run", **preference_run("dpo", val_data=held))[-1]
    expected = figures("dpo", AutoModelForCausalLM.from_pretrained("run/final"), tiny_model(), held_rows)
    assert {name: last[f"val_{name}"] for name in expected} == pytest.approx(
        {name: value.item() for name, value in expected.items()}, rel=CLOSE
    )
    assert "val_perplexity" not in last


def test_a_stored_reference_opens():
    stored = read_log_probs(Path(__file__).parent.parent / "fixtures/reference-1.safetensors")
    assert stored == {-3: -1.5, 2**62: -20.25}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"objective": "simpo", "ref_model": "base"}, "--ref-model means nothing .* simpo"),
        ({"simpo_gamma": 0}, "--simpo-gamma means nothing"),
        ({"lora_rank": 2, "lora_dropout": 0.1}, "without any dropout"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        train("run", **preference_run("dpo") | settings)


# That budget parts the sides of some pairs, and not of others.
ON_TWO_RANKS = {
    **{objective: (objective, {}) for objective in PREFERENCES},
    "fsdp": ("dpo", {"engine": "fsdp", "micro_tokens": 30}),
    "fsdp, another reference": ("kto", {"engine": "fsdp", "micro_tokens": 30, "ref_model": "base"}),
    "zero1": ("ipo", {"engine": "zero1", "micro_tokens": 30}),
    "zero3": ("orpo", {"engine": "zero3", "micro_tokens": 30}),
}
CASES = Cases()


def on_two_ranks(name, objective, settings):
    with nullcontext() if settings else injected("backward", 2, on_rank=1):
        return train(name, **preference_run(objective, **settings))


for name, case in ON_TWO_RANKS.items():
    CASES.add(partial(on_two_ranks, name, *case), name)


def test_two_ranks_follow_the_formulas_after_an_oom_on_one_and_under_each_engine(tmp_path, warm_ranks):
    save_model("base")
    expected = {objective: train_plainly(objective, tiny_model()) for objective in PREFERENCES}
    for objective in PREFERENCES:
        preference_run(objective)
    for name, (rows, _) in CASES.launch(__file__, "CASES", 2, tmp_path).items():
        objective, settings = ON_TWO_RANKS[name]
        assert_follows(rows, expected[objective])
        assert settings or rows[1]["oom_retries"] == 1
