import json
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from plimsoll import DoesNotFitError
from plimsoll.memory.meter import Meter
from plimsoll.training import job
from plimsoll.training.probe import fitting
from plimsoll.training.probe.shapes import BatchShape, lengths_up_to
from plimsoll.training.probe.trials import Trial, Trials, predict
from support.faults import gradients_times, memory_ceiling, watching
from support.kernels import as_on_a_gpu, choosing_as_for_a_gpu
from support.models import save_model
from support.processes import PLIMSOLL, run
from support.runs import (
    assert_identical,
    assert_matches,
    column,
    flags,
    id_rows,
    metrics,
    ragged_file,
    read_json,
    settings_for,
    train,
    write_jsonl,
)

MIB = 2**20
PARAMETERS = 1_738_240
ROW = 64
WIDE = {"hidden": 256, "ffn": 832, "headroom": 0.0, "batch_size": 16, "max_steps": 3}


class ModelledMeter(Meter):
    """A machine on which the weights and gradients are resident, and a row of activations takes 3 MiB."""

    def __init__(self, limit, quadratic=False):
        super().__init__()
        self.limit, self.quadratic, self.highest, self._peak, self._loaded = limit, quadratic, 0, 0, False

    def on(self, moment):
        per_token = 3 * MIB // ROW * (min(moment.positions, ROW) / ROW if self.quadratic else 1)
        self._peak = max(self._peak, self.used() + int(per_token * moment.positions) // (1 + 3 * moment.checkpointing))
        self.highest = max(self.highest, self._peak)

    def used(self):
        return 8 * PARAMETERS * self._loaded

    def peak(self):
        return self._peak

    def reset_peak(self):
        self._loaded = True
        self._peak = self.used()

    def _empty_cache(self):
        pass

    def settle(self, estimate):
        pass

    def host_has_room(self, n_bytes):
        return False


@pytest.fixture
def on_machine(monkeypatch):
    data = write_jsonl("rows.jsonl", id_rows([ROW] * 48))

    def train_with(rows_that_fit, out="run", quadratic=False, **settings):
        meter = ModelledMeter(16 * PARAMETERS + 1000 + int(rows_that_fit * 3 * MIB), quadratic)
        monkeypatch.setattr(job, "open_meter", lambda *_: meter)
        try:
            with watching(meter.on):
                train(out, data=data, **WIDE | settings)
        finally:
            assert meter.highest <= meter.limit
        return read_json(f"{out}/probe.json")

    return train_with


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_optimizers_state_is_counted_even_if_the_first_step_is_skipped(on_machine, precision):
    """Adam's state takes as much as four more rows would."""
    with gradients_times(float("inf"), {1}) if precision == "fp32" else nullcontext():
        result = on_machine(4, precision=precision, probe_only=precision == "fp16")
    assert result["micro_tokens"] == 4 * ROW
    assert result["parts"]["optimizer_state"] == pytest.approx(8 * PARAMETERS, abs=100)
    assert result["estimate_bytes"] <= result["limit_bytes"]
    assert result["trials"] <= 6


def test_headroom_is_kept_free(on_machine):
    assert on_machine(8, headroom=0.1, probe_only=True)["micro_tokens"] == 4 * ROW
    assert metrics("run") == []


def test_a_resume_keeps_its_budget_while_it_fits_unless_it_has_much_more_memory(on_machine):
    run = {"max_steps": 9, "stop_after_steps": 1}
    assert [on_machine(rows, **run)["micro_tokens"] // ROW for rows in (7, 9, 16, 2)] == [4, 4, 16, 2]


@pytest.mark.parametrize("quadratic", [False, True])
def test_checkpointing_is_turned_on_only_for_a_sample_that_needs_it(on_machine, quadratic):
    assert not on_machine(1, "roomy", quadratic, probe_only=True)["grad_ckpt"]
    assert on_machine(0.6, "tight", quadratic, probe_only=True)["grad_ckpt"]
    with pytest.raises(DoesNotFitError, match=r"(?s)does not fit in memory\..*Use --seq-len 32, or --grad-ckpt"):
        on_machine(0.95, "forbidden", quadratic, grad_ckpt=False)


def test_an_explicit_budget_is_refused_with_a_table_and_flags_that_work(on_machine):
    with pytest.raises(DoesNotFitError) as refusal:
        on_machine(5, micro_tokens=8 * ROW)
    for expected in ("13.3 MiB  optimizer state", "24.0 MiB  activations", "Use --micro-tokens 256", "--grad-ckpt"):
        assert expected in str(refusal.value)
    assert metrics("run") == []
    assert on_machine(4, micro_tokens=256, probe_only=True)["micro_tokens"] == 256


def test_a_model_that_is_too_large_is_refused_before_it_loads(on_machine, monkeypatch):
    monkeypatch.setattr(fitting, "build", None)
    with pytest.raises(DoesNotFitError, match=r"(?s)before any activations.*--optim adafactor"):
        on_machine(-1)


def test_one_long_row_late_in_the_order():
    data = write_jsonl("rows.jsonl", id_rows([16] * 150 + [120] + [16] * 50))
    run = {"data": data, "seq_len": 512, "batch_size": 32, "max_steps": None, "epochs": 1}
    with memory_ceiling(128):
        rows = train("run", **run)
    assert (sum(column(rows, "samples")), sum(column(rows, "oom_retries"))) == (201, 0)
    assert_matches(rows, train("reference", **run))
    with memory_ceiling(100), pytest.raises(DoesNotFitError, match=r"of 120 tokens \(rows.jsonl, line 151\)"):
        train("refused", **run)
    assert metrics("refused") == []


def test_the_probe_leaves_no_trace(monkeypatch):
    model = save_model("model", "gpt2", resid_pdrop=0.1)
    run = {"model": model, "data": ragged_file(), "micro_tokens": 80, "precision": "fp16"}
    generator_states, real = [], Trials.sweep

    def watched(*args):
        generator_states.append(torch.get_rng_state())
        sweep = real(*args)
        assert torch.equal(torch.get_rng_state(), generator_states[-1])
        return sweep

    monkeypatch.setattr(Trials, "sweep", watched)
    train("probed", stop_after_steps=3, **run)
    train("probed", **run)
    monkeypatch.setattr(Trials, "_forward_and_backward", lambda *_: True)
    train("unprobed", **run)
    assert len(generator_states) == 3
    assert_identical("probed", "unprobed")


def test_under_a_gpus_attention_the_largest_trial_has_short_samples_beside_the_long_ones():
    data, trials = write_jsonl("rows.jsonl", id_rows([60] + [6] * 23)), []
    with as_on_a_gpu(7), choosing_as_for_a_gpu(), watching(lambda m: trials.append((m.positions, m.samples))):
        train("run", data=data, batch_size=24, micro_tokens=180, probe_only=True)
    assert max(trials) == (180 + 9, 3 + 9)


def test_the_forecast_follows_quadratic_growth_in_length_and_linear_growth_in_samples():
    def memory(shape):
        return 50 * MIB + shape.tokens * (10_000 + 100 * shape.length)

    trials = [Trial(shape, memory(shape)) for shape in (BatchShape(1, 128), BatchShape(1, 256), BatchShape(1, 512))]
    assert predict(trials, BatchShape(1, 1024)) == pytest.approx(memory(BatchShape(1, 1024)), rel=1e-6)
    trials.append(Trial(BatchShape(2, 512), memory(BatchShape(2, 512))))
    assert predict(trials, BatchShape(8, 512)) == pytest.approx(memory(BatchShape(8, 512)), rel=1e-6)


def test_the_forecast_sees_that_memory_grows_more_slowly_past_a_tile():
    def memory(shape):
        return shape.tokens * 1000 + min(shape.tokens, 1024) * 100_000

    *shorter, longest = lengths_up_to(2048, knees=[1024])
    assert predict([Trial(shape, memory(shape)) for shape in shorter], longest) == memory(longest)


# Samples the resident memory of a command from outside, since the trainer resets the kernel's own high-water mark.
WATCH = """
import subprocess, sys, time
child, peak = subprocess.Popen(sys.argv[1:]), 0
while child.poll() is None:
    fields = dict(line.split(":", 1) for line in open(f"/proc/{child.pid}/status"))
    peak = max(peak, int(fields.get("VmHWM", "0 kB").split()[0]) * 1024)
    time.sleep(0.002)
print(peak)
sys.exit(child.returncode)
"""


@pytest.mark.slow
def test_under_a_real_limit_the_peak_stays_below_it_and_the_estimate_is_within_3_percent():
    Path("text.txt").write_text(json.dumps(id_rows([2000] * 4)))
    geometry = {"layers": 6, "hidden": 256, "ffn": 1024, "seq_len": 512, "batch_size": 4, "max_steps": 3}
    settings = settings_for("run", data="text.txt", memory_limit="900MiB", save_every_steps=1, **geometry)
    finished = run([sys.executable, "-c", WATCH, *PLIMSOLL, "train", *flags(settings)])
    assert finished.status == 0, finished.output
    result, peak = read_json("run/probe.json"), int(finished.output.split()[-1])
    assert result["micro_tokens"] < 4 * 512, "the limit should bind"
    assert peak < result["limit_bytes"] == 900 * MIB
    assert result["estimate_bytes"] == pytest.approx(max(column(metrics("run"), "peak_bytes")), rel=0.03)
