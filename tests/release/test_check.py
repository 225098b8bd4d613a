"""Every way out is compared with what the engine computed, and a wrong export is never left behind."""

import shutil
from contextlib import chdir, contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from plimsoll import CheckpointError
from plimsoll.checkpoint.saved import SavedModel
from plimsoll.checkpoint.trial import TEXT, TextTrial
from plimsoll.training.recording import TrialRecorder
from support.faults import fault, out_of_memory
from support.models import save_model
from support.runs import assert_identical, pointed, ragged_file, read_json, tensors, train

EOS = 256
EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@contextmanager
def exporting_wrongly(change):
    """`change(weights)` is done to the file, as by a fault in writing it."""
    real = SavedModel.export

    def export(self, to, *arguments):
        real(self, to, *arguments)
        if (file := to / "model.safetensors").exists():
            weights = {name: each.clone() for name, each in load_file(file).items()}
            change(weights)
            save_file(weights, file, metadata={"format": "pt"})

    with mock.patch.object(SavedModel, "export", export):
        yield


@pytest.fixture(scope="module")
def tuned(_private_cache, tmp_path_factory, texts):
    """A full fine-tune in bf16, where rounding hides the most, of a base that is stored so."""
    with chdir(folder := tmp_path_factory.mktemp("tuned")):
        train("run", model=save_model("base", dtype=torch.bfloat16), data=texts, precision="bf16", lr=2e-2)
    return folder


def test_the_trial_is_transformers_log_probabilities_of_a_fixed_text(trained):
    trial = read_json(trained / "final/trial.json")
    tokens = [position["token"] for position in trial["positions"]]
    assert set(AutoTokenizer.from_pretrained(trained / "final")(TEXT).input_ids) | {EOS} >= set(tokens) > {EOS}
    expected = AutoModelForCausalLM.from_pretrained(trained / "final")(torch.tensor([tokens])).logits[0].log_softmax(-1)
    for row, position in zip(expected, trial["positions"], strict=True):
        assert position["logits"] == pytest.approx(row[position["candidates"]].tolist(), abs=1e-4)


def test_a_trial_leaves_no_trace_and_an_oom_in_it_does_not_cost_the_checkpoint(capsys):
    run = {"model": save_model("model", "gpt2", resid_pdrop=0.1), "data": ragged_file(), "max_steps": 3}
    with mock.patch.object(TrialRecorder, "record", return_value=None):
        train("without", **run)
    train("with", save_every_steps=1, **run)
    assert_identical("with", "without")

    def is_in_the_trial(moment, _):
        return (moment.phase, moment.positions) == ("validation", 64)

    with fault("in the trial", is_in_the_trial, out_of_memory):
        train("short", data=ragged_file(), max_steps=1)
    assert "no trial to check an export against: it ran out of memory" in capsys.readouterr().err
    assert Path("short/final/model.safetensors").exists()


@pytest.mark.parametrize(
    ("flags", "dtype"),
    [([], torch.bfloat16), (["--dtype", "fp16"], torch.float16), (["--dtype", "fp32"], torch.float32)],
)
def test_an_export_has_the_bases_dtype_unless_another_is_asked_for(cli, tuned, flags, dtype):
    assert "Checked in plain transformers" in cli("export", tuned / "run", "--out", "model", *flags).out
    final = tensors(tuned / "run/final")
    assert {each.dtype for each in final.values()} == {torch.float32}
    info = torch.finfo(dtype)
    gap = {"rtol": info.eps, "atol": info.tiny * info.eps} if dtype != torch.float32 else {"rtol": 0, "atol": 0}
    torch.testing.assert_close({name: each.float() for name, each in tensors("model").items()}, final, **gap)
    assert AutoModelForCausalLM.from_pretrained("model").dtype == dtype


@pytest.mark.parametrize("adapter", [{}, {"lora_rank": 4}])
def test_16_bits_keep_a_change_that_is_smaller_than_their_gaps(cli, tuned, texts, adapter):
    train("run", model=tuned / "base", data=texts, lr=2e-4, max_steps=2, **adapter)
    for out, dtype in {"exact": "fp32", "narrow": "auto", "again": "auto"}.items():
        cli("export", "run", "--out", out, "--merge", "--dtype", dtype, "--no-check")
    base, exact, narrow, again = (
        torch.cat([each.flatten() for _, each in sorted(tensors(folder).items())])
        for folder in (tuned / "base", "exact", "narrow", "again")
    )

    def kept(weights):
        return float((weights.float() - base) @ (exact - base) / (exact - base).square().sum())

    assert kept(exact.bfloat16()) < 0.5 and kept(narrow) == pytest.approx(1, abs=0.15)
    assert narrow.dtype == torch.bfloat16 and torch.equal(narrow, again)
    assert torch.equal(narrow[exact == base], base[exact == base])


def test_a_new_model_stays_in_fp32_and_a_rounding_is_remembered(cli, trained):
    cli("export", trained, "--out", "auto")
    assert {each.dtype for each in tensors("auto").values()} == {torch.float32}
    cli("export", trained, "--out", "narrow", "--dtype", "bf16")
    assert "Checked" in cli("export", "narrow", "--out", "wide", "--dtype", "fp32").out


def test_a_published_model_has_the_bases_dtype_and_a_wrong_one_is_not_sent(cli, hub, tuned, quick_room):
    with exporting_wrongly(lambda weights: weights[HEAD][EOS].zero_()):
        cli("publish", tuned / "run", "--repo", "owner/model", status=4)
    assert list(hub.repo("owner/model").tree()) == [".gitattributes"]
    assert "passes" in cli("publish", tuned / "run/final", "--repo", "owner/model").out
    assert b'"dtype": "bfloat16"' in hub.repo("owner/model").read("config.json")


@pytest.mark.parametrize(("name", "said"), [(HEAD, f"of token {EOS}"), (EMBEDDINGS, "after special tokens")])
def test_one_token_row_that_is_lost_is_found(cli, tuned, name, said):
    with exporting_wrongly(lambda weights: weights[name][EOS].zero_()):
        assert said in cli("export", tuned / "run", "--out", "model", status=4).err
        assert not list(Path().iterdir())
        cli("export", tuned / "run", "--out", "model", "--no-check")


def test_a_merge_that_loses_the_adapter_of_a_tied_head_is_found(cli, texts):
    pytest.importorskip("peft")
    base = save_model("base", tie_word_embeddings=True)
    train("run", model=base, data=texts, lora_rank=4, lora_targets="lm_head", lr=3e-2, precision="bf16")

    def tie(weights):
        weights.update({EMBEDDINGS: weights.get(HEAD, weights[EMBEDDINGS]).clone()})

    with exporting_wrongly(tie):
        assert "not be the model that was trained" in cli("export", "run", "--merge", "--out", "model", status=4).err


def test_a_merge_into_the_unquantized_base_is_found(cli, texts):
    pytest.importorskip("bitsandbytes")
    base = save_model("base", dtype=torch.bfloat16, hidden_size=64, intermediate_size=128)
    train("run", model=base, data=texts, lora_rank=2, load_in_4bit=True, precision="bf16", max_steps=1)
    cli("export", "run", "--merge", "--out", "right")
    settings = read_json(pointed("run") / "settings.json")["settings"]
    with mock.patch.object(SavedModel, "settings", settings | {"load_in_4bit": False}):
        cli("export", "run", "--merge", "--out", "wrong", status=4)


def test_adapted_experts_in_16_bits_are_held_to_their_rounding(cli, texts):
    pytest.importorskip("peft")
    base = save_model("base", "mixtral", dtype=torch.bfloat16)
    train("run", model=base, data=texts, lora_rank=2, lr=5e-2, max_steps=3)
    file = Path("run/final/adapter_model.safetensors")
    save_file({name: each * (1.5 if "experts" in name else 1) for name, each in load_file(file).items()}, file)
    cli("export", "run/final", "--out", "model", status=4)


def test_a_final_that_fails_its_check_is_not_written_and_the_run_is_kept():
    run = {"data": ragged_file(), "max_steps": 1}
    with exporting_wrongly(lambda weights: weights.pop(EMBEDDINGS)), pytest.raises(CheckpointError, match="off by"):
        train("run", **run)
    assert pointed("run").exists() and not Path("run/final").exists()
    assert len(train("run", **run)) == 1
    assert Path("run/final/trial.json").exists()


def test_a_model_that_was_changed_on_purpose_has_a_way_out(cli, trained):
    config = Path(shutil.copytree(trained / "final", "edited"), "config.json")
    config.write_text(config.read_text().replace('"rope_theta": 10000.0', '"rope_theta": 9000.0'))
    assert "delete its trial.json" in cli("export", "edited", "--out", "model", status=4).err
    Path("edited/trial.json").unlink()
    cli("export", "edited", "--out", "model")


def test_a_checkpoint_from_before_trials_exports_and_says_so(cli):
    run = shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1/run", "run")
    assert "not checked" in cli("export", run, "--out", "model").out
    assert "as Plimsoll loads it" in cli("publish", run, "--repo", "owner/model", "--dry-run").out


def test_under_a_router_some_positions_may_jump_but_not_all(trained):
    trial = TextTrial.in_folder(pointed(trained))
    recorded = np.array([position.logits for position in trial.positions])
    jumped, routed, no_noise = recorded.copy(), trial.model_copy(update={"has_router": True}), np.zeros_like(recorded)
    jumped[::5] += 1
    assert routed.deviation(jumped, no_noise).is_rounding
    assert not trial.deviation(jumped, no_noise).is_rounding
    assert not routed.deviation(recorded + 0.01, no_noise).is_rounding
