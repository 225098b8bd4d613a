"""FP8 in torchao's emulation, which rounds as the hardware does."""

import pytest
import torch

from plimsoll import InputError
from plimsoll.cli.flags import parse_flags
from plimsoll.engine import precision
from support.runs import assert_matches, column, pointed, ragged_file, tensors, train

RUN = {"data": "ragged.jsonl", "kv_heads": 4, "max_steps": 4}


@pytest.fixture(autouse=True)
def _data(_in_own_folder):
    ragged_file()


def test_products_are_rounded_and_the_checkpoint_is_an_ordinary_one(monkeypatch, capsys):
    reference = train("fp32", **RUN)
    with monkeypatch.context() as patch:
        patch.setattr(precision, "has_fp8_hardware", lambda _: True)
        train("run", precision="fp8", stop_after_steps=2, **RUN)
        with pytest.raises(InputError, match="multiples of 16"):
            train("odd", precision="fp8", hidden=24, **RUN)
    assert "14 linear layers" in capsys.readouterr().out
    rows = train("run", **RUN)
    assert_matches(rows, reference, tolerance=0.05)
    assert column(rows, "grad_norm")[0] != pytest.approx(reference[0]["grad_norm"], rel=1e-5)
    assert tensors(pointed("run")).keys() == tensors(pointed("fp32")).keys()


def test_without_the_hardware_it_is_refused_unless_a_fallback_is_allowed(capsys):
    with pytest.raises(InputError, match=r"A CPU has no FP8.*\n.*--fp8-fallback"):
        train("run", fp8_only=True, **RUN)
    assert_matches(train("run", fp8_only=True, fp8_fallback=True, **RUN), train("fp32", **RUN), tolerance=0)
    assert "goes on in fp32" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("capability", "fp8", "around"), [((7, 5), False, "fp16"), ((8, 0), False, "bf16"), ((8, 9), True, "bf16")]
)
def test_the_fallback_is_the_best_that_there_is(capability, fp8, around, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "GPU")
    gpu = torch.device("cuda")
    assert (precision.use_fp8("fp8", True, gpu), precision.choose_precision("fp8", gpu)) == (fp8, around)


def test_the_spellings_of_single_file_trainers():
    line = (
        "--fp8-only --amp --block 576 --steps 9 --target_tokens 1e6 --save_dir d --save_every_sec 60 --warmstart_from w"
    )
    assert parse_flags(line.split()).given() == {
        "precision": "fp8",
        "seq_len": 576,
        "max_steps": 9,
        "tokens": 10**6,
        "out": "d",
        "save_every_sec": 60,
        "warmstart_from": "w",
    }
    assert parse_flags(["--amp"]).given() == {"precision": "auto"}
