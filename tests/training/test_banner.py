"""The banner says what this run does, for a model of any shape."""

import pytest

from plimsoll.cli.main import main
from support.models import save_model
from support.published import save_published
from support.runs import ragged_file, train


@pytest.mark.parametrize(
    ("family", "said"), [("gemma3", "those are its text tower's"), ("llava", "only its text tower trains")]
)
def test_the_towers_that_do_not_train_are_named(capsys, family, said):
    assert main(["train", "--model", str(save_published("base", family)), "--dry-run"]) == 0
    out = capsys.readouterr().out
    assert f"{said}; the rest is exported as it is: vision_tower, multi_modal_projector" in out


@pytest.mark.usefixtures("ask")
def test_one_rank_shards_nothing_and_a_cpu_frees_nothing_by_offloading(capsys):
    assert main(["plan", "--preset", "tiny", "--engine", "fsdp", "--offload"]) == 0
    out = capsys.readouterr().out
    assert "sharded" not in out and "in host memory: it frees nothing on a CPU" in out
    assert main(["train", "--offload", "--dry-run"]) == 0
    assert "; and 3.5 MiB in host memory" in capsys.readouterr().out


def test_the_family_line_has_what_the_run_uses_and_why_it_lacks_the_rest(capsys):
    settings = {"lora_rank": 2, "load_in_4bit": True, "batching": "pad", "max_steps": 1}
    train("run", model=save_model("base", "qwen3_moe"), data=ragged_file(), **settings)
    (line,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Family")]
    assert "the fused loss" in line and "flat batches" not in line
    assert line.endswith("without compiled blocks: its experts are in 4 bits")
