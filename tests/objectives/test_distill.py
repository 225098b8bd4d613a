"""Distillation, against its formula on plain transformers models."""

import gc
import math
import re
import weakref
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import plimsoll
from plimsoll import InputError
from plimsoll.checkpoint.state import Scaler
from plimsoll.data.encoding.tokenizer import load_tokenizer
from plimsoll.data.sampling.batches import collate, synthetic_samples
from plimsoll.model.network import Kernel, KernelSet, Network
from plimsoll.model.ops.kl import SoftLoss
from plimsoll.model.quantization.four_bit import QLORA
from plimsoll.model.teacher import Student, Teacher
from plimsoll.objectives.distill import Distill
from support.faults import injected, on_step
from support.models import save_model, tiny_config, tiny_model
from support.overflowing import at_a_low_loss_scale, rare_file, save_with_a_rare_overflow, scaled
from support.ranks import Cases
from support.runs import assert_matches, column, id_rows, settings_for, train, write_jsonl

ROWS = id_rows([23, 9, 17, 4, 12, 20])
WIDE = {"hidden_size": 64, "intermediate_size": 64}
CPU = torch.device("cpu")


def formula(student, teacher, rows, weight=0.9, temperature=1.0):
    """The means of the loss, KL and the cross-entropy. Each row goes through each model alone."""
    kl = cross_entropy = targets = 0
    for row in rows:
        ids, labels = torch.tensor([row["input_ids"]]), torch.tensor(row["labels"][1:])
        own, taught = (each(input_ids=ids).logits[0, :-1][labels != -100].double() for each in (student, teacher))
        expected = (taught[:, : own.shape[1]].detach() / temperature).softmax(-1)
        learned = (own / temperature).log_softmax(-1)[:, : expected.shape[1]]
        kl += functional.kl_div(learned, expected, reduction="sum")
        cross_entropy += functional.cross_entropy(own, labels[labels != -100], reduction="sum")
        targets += len(own)
    return torch.stack([weight * kl + (1 - weight) * cross_entropy, kl, cross_entropy]) / targets


def first_step(teacher=None, **terms):
    """By the formula, for the saved models."""
    student = AutoModelForCausalLM.from_pretrained("student")
    means = formula(student, teacher or AutoModelForCausalLM.from_pretrained("teacher"), ROWS, **terms)
    means[0].backward()
    norm = torch.nn.utils.get_total_norm([each.grad for each in student.parameters()])
    return dict(zip(("loss", "kl", "cross_entropy", "grad_norm"), [*means.tolist(), norm.item()], strict=True))


def assert_begins_with(rows, expected, tolerance=1e-5):
    assert {name: rows[0][name] for name in expected} == pytest.approx(expected, rel=tolerance)


def distilling(**settings):
    """Each step takes all the rows."""
    models = {"objective": "distill", "model": "student", "teacher": "teacher"}
    if not Path("rows.jsonl").exists():
        write_jsonl("rows.jsonl", ROWS)
    return models | {"data": "rows.jsonl", "batch_size": len(ROWS), "max_steps": 1} | settings


def save_both(teacher="qwen2", **overrides):
    save_model("student", **WIDE)
    save_model("teacher", teacher, **overrides)


@pytest.mark.parametrize(
    ("own", "taught", "terms"),
    [
        (("llama", {}), ("gemma2", WIDE | {"vocab_size": 300}), (0.9, 1.0)),
        (("gemma3_text", {"vocab_size": 300}), ("phi", {}), (0.6, 2.5)),
        (("phi", {}), ("cohere", {}), (1.0, 0.5)),
        (("granite", {}), ("bloom", {}), (0.5, 2.0)),
        (("bloom", {"vocab_size": 300}), ("lfm2", {}), (0.5, 2.0)),
        (("cohere", {}), ("qwen3_moe", {}), (0.0, 2.0)),
    ],
    ids=lambda each: str(each[0]),
)
def test_the_loss_and_each_gradient_follow_the_formula(own, taught, terms):
    samples = synthetic_samples([19, 11, 6], 257)
    rows = [{"input_ids": each.tokens.tolist(), "labels": each.tokens.tolist()} for each in samples]
    plain, plain_teacher = (tiny_model(family, **sizes) for family, sizes in (own, taught))
    (expected := formula(plain, plain_teacher, rows, *terms))[0].backward()

    student = Student(tiny_model(own[0], **own[1]), Distill(SoftLoss(*terms)).score)
    student.learn_from(teacher := Teacher(plain_teacher, torch.float32))
    teacher.network.use(teacher.fastest_kernels(CPU, eager=True))
    student.use(KernelSet.fastest(student.model, CPU, torch.float32, accumulates=False, compiled=False))
    student.loss_chunk = 7
    batch = collate(samples, "flat" if student.family else "pad")
    loss, sums = student(batch)
    (loss / 33).backward()

    torch.testing.assert_close(sums.double() / 33, expected.detach(), rtol=1e-5, atol=0)
    gradients = ({name: each.grad for name, each in model.named_parameters()} for model in (student.model, plain))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)
    no_targets = replace(batch, target_positions=batch.target_positions[:0], target_ids=batch.target_ids[:0])
    assert student(no_targets).sums.tolist() == [0, 0, 0]


def test_it_is_the_same_run_after_another_cut_an_oom_and_a_resume_but_not_with_another_teacher():
    save_both()
    settings = distilling(max_steps=3, temperature=2.0, val_data=write_jsonl("val.jsonl", id_rows([8, 15], seed=1)))
    teachers = []
    with on_step("before", lambda _, engine: teachers.append(weakref.ref(engine.network.teacher.network.model))):
        whole = train("whole", **settings)
    gc.collect()
    assert [each() for each in teachers] == [None] * 3
    assert_begins_with(whole, first_step(temperature=2.0))
    assert whole[-1]["val_perplexity"] == pytest.approx(math.exp(whole[-1]["val_cross_entropy"]))

    with injected("backward", step=2):
        train("cut", **settings, batching="pad", micro_tokens=50, stop_after_steps=2)
    cut = train("cut", **settings, micro_tokens=24)
    assert sum(column(cut, "oom_retries")) == 1
    assert_matches(cut, whole)

    scaled("teacher", {"model.norm": 1.01})
    with pytest.raises(InputError, match=r"(?s)The teacher, teacher, has other weights.*another run"):
        train("cut", **settings | {"max_steps": 4})


def test_a_teacher_that_is_the_student_keeps_the_kernels_and_a_leaking_one_loses_its_own(monkeypatch, capsys, caplog):
    save_model("student"), save_model("teacher")
    settings = distilling(distill_weight=1.0)
    assert train("same", **settings)[0]["loss"] == pytest.approx(0, abs=1e-6)
    assert "Going on without" not in caplog.text + "".join(capsys.readouterr())

    def leaking(self, batch, target_states=Network.target_states):
        if Kernel.FLAT_ATTENTION in self.kernels and not isinstance(self, Student):
            batch = replace(batch, boundaries=batch.boundaries[[0, -1]], host_boundaries=batch.host_boundaries[[0, -1]])
        return target_states(self, batch)

    save_model("teacher", "qwen3")
    monkeypatch.setattr(Network, "target_states", leaking)
    rows = train("leaking", **settings)
    assert "Going on without flat batches for the teacher" in caplog.text + "".join(capsys.readouterr())
    assert rows[0]["padding"] > 0
    assert_begins_with(rows, first_step(weight=1.0))


def test_a_teacher_that_scales_its_positions_sees_each_sample_as_if_alone():
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    save_both("llama", max_position_embeddings=10, rope_parameters=rope)
    rows = train("run", **distilling())
    assert_begins_with(rows, first_step(lambda **inputs: AutoModelForCausalLM.from_pretrained("teacher")(**inputs)))


@pytest.mark.parametrize(("precision", "temperature", "tolerance"), [("bf16", 2.0, 3e-2), ("fp16", 0.01, 3e-2)])
def test_half_precision_follows(precision, temperature, tolerance):
    save_both()
    with on_step("before", lambda _, engine: engine.load_scaler(Scaler(scale=4))):
        rows = train("run", **distilling(precision=precision, temperature=temperature))
    assert_begins_with(rows, first_step(temperature=temperature), tolerance)


def test_a_teacher_that_overflows_fp16_is_widened_or_refused():
    save_model("student"), save_with_a_rare_overflow("teacher")
    settings = distilling(data=rare_file("rare.jsonl", place=3), batch_size=12)
    with at_a_low_loss_scale():
        assert_matches(train("half", **settings, precision="fp16"), train("full", **settings), 1e-2)
    scaled("teacher", {"1.mlp.up_proj": 1e6})
    with pytest.raises(InputError, match="The teacher, teacher, overflows fp16"):
        train("beyond", **settings, precision="fp16")


def test_adapters_with_token_rows_learn_from_a_teacher_in_4_bits(capsys):
    pytest.importorskip("peft"), pytest.importorskip("bitsandbytes")
    save_model("student", **WIDE, vocab_size=258), save_model("teacher", "qwen2", **WIDE, vocab_size=264)
    (tokenizer := load_tokenizer("bytes")).add_tokens(["<new>"])
    tokenizer.save_pretrained("teacher")
    in_4bit = {"quantization_config": BitsAndBytesConfig(**QLORA), "device_map": "cpu"}
    student, teacher = (
        AutoModelForCausalLM.from_pretrained(each, **in_4bit).train() for each in ("student", "teacher")
    )
    loss, kl, _ = formula(student, teacher, ROWS).tolist()
    adapters = {"lora_rank": 4, "load_in_4bit": True, "add_tokens": "<new>", "max_steps": 3, "lr": 1e-2}
    rows = train("run", **distilling(teacher_in_4bit=True, **adapters))
    assert_begins_with(rows, {"loss": loss, "kl": kl}, 1e-4)
    assert rows[-1]["kl"] < rows[0]["kl"]
    # The check before step 1 has compared the rows' gradients with autograd's.
    assert re.search(r"(?s)with the rows of <new>.*Family +Llama, SmolLM2: the fused loss", capsys.readouterr().out)


def test_what_cannot_teach_is_refused_before_any_weights_load():
    save_both("gpt2", n_positions=16)
    for name in ("student", "teacher"):
        Path(name, "model.safetensors").write_bytes(b"")
    with pytest.raises(InputError, match="The teacher has 16 positions, and a sample has 23"):
        train("short", **distilling())
    (tokenizer := load_tokenizer("bytes")).add_tokens(["<new>"])
    tokenizer.save_pretrained("teacher")
    with pytest.raises(InputError, match="--teacher teacher has another tokenizer"):
        train("tokens", **distilling())
    Path("adapter").mkdir(), Path("adapter/adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match="plimsoll export adapter --merge"):
        train("adapted", **distilling(teacher="adapter"))


def test_the_teacher_counts_in_a_plan_its_advice_and_a_dry_run(ask, capsys):
    tiny_config().save_pretrained("student")
    large = {"hidden_size": 4096, "intermediate_size": 65536, "num_hidden_layers": 12}
    tiny_config(**large).save_pretrained("teacher")
    with torch.device("meta"):
        n_params = AutoModelForCausalLM.from_config(tiny_config(**large)).num_parameters()
    flags = "--model student --seq-len 512 --batch-size 1 --max-steps 1 --gpu T4"
    alone, taught = ask(flags), ask(f"{flags} --teacher teacher")
    assert taught["teacher_bytes"] == 2 * n_params
    assert taught["activations_bytes"] > alone["activations_bytes"] + 2 * 512 * 65536
    assert (taught["fits"], taught["would_fit_with"]) == (False, ["--teacher-in-4bit"])
    assert taught["flops"] - alone["flops"] == pytest.approx(2 * n_params * 512, rel=1e-3)

    plimsoll.train(**settings_for("run", **distilling(dry_run=True, teacher_in_4bit=True)))
    assert f"teacher: {n_params:,} parameters, of which" in capsys.readouterr().out


CASES, THREE_STEPS = Cases(), {"max_steps": 3, "temperature": 2.0}


def on_two_ranks(engine):
    with injected("backward", 2, on_rank=1) if engine == "ddp" else nullcontext():
        return train(engine, **distilling(engine=engine, micro_tokens=24, **THREE_STEPS))


for each in ("ddp", "fsdp", "zero3"):
    CASES.add(partial(on_two_ranks, each), each)


def test_two_ranks_are_the_same_run_after_an_oom_on_one_and_when_sharded(tmp_path, warm_ranks):
    save_both()
    expected = train("one", **distilling(**THREE_STEPS))
    for rows, _ in CASES.launch(__file__, "CASES", 2, tmp_path).values():
        assert_matches(rows, expected)
