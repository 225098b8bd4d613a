import sys
from pathlib import Path

import pytest
from torch.distributed.run import get_args_parser

import plimsoll
from plimsoll.cli.flags import build_parser, parse_flags
from plimsoll.cli.main import main
from support.processes import run


def test_spellings():
    settings = parse_flags(["--max_steps=1e3", "--no_grad_ckpt", "--root", "my_data.txt", "--betas", "0.8,0.9"])
    assert settings.given() == {"max_steps": 1000, "grad_ckpt": False, "data": "my_data.txt", "betas": [0.8, 0.9]}


def test_a_list_may_be_given_in_several_flags():
    lists = {
        "freeze": ["*.layers.[0-3].*", "*.norm.*"],
        "add_tokens": ["<a>", "<b>"],
        "report_to": ["wandb", "trackio"],
    }
    lists |= {"lora_targets": ["q_proj", "v_proj"], "lora_also": ["embeddings", "head"]}
    assert parse_flags([f"--{name}={each}" for name, both in lists.items() for each in both]).given() == lists


def test_torchrun_passes_every_flag_through_to_the_script():
    """It takes a prefix of two of its own flags for an ambiguous one of its own. `--nproc` is for `plimsoll` alone."""
    spellings = {name for action in build_parser()._actions for name in action.option_strings} - {"--nproc"}
    for spelling in spellings | {"--" + name[2:].replace("-", "_") for name in spellings if name != "-h"}:
        assert get_args_parser().parse_args(["train.py", spelling, "1"]).training_script_args == [spelling, "1"]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["trian"], "Did you mean `plimsoll train`?"),
        (["train", "--seqlen", "8"], "Did you mean --seq-len?"),
        (["train", "data.txt"], "is not a flag"),
        (["train", "--data", "a.txt", "b.txt"], "put a glob in quotes"),
        (["train", "--config", "a.toml", "--config", "b.toml"], "--config is given twice"),
        (["train", "--data-split", "a", "--data_split", "b"], "--data-split is given twice"),
        (["train", "--lr"], "expected one argument"),
        (["train", "--config", "absent.toml"], "Cannot read absent.toml"),
        (["train", "--data", "absent.txt"], "absent.txt is not a file"),
        (["train", "--model", "./absent", "--dry-run"], "There is no folder "),
        (["train", "--learning-rate", "-1"], "--lr cannot be"),
        (["report", "~no-such-user/run"], "in no user's home"),
        (["train", "--keep-best"], "needs data to validate on"),
    ],
)
def test_a_mistake_gives_status_2_a_cause_and_a_fix(argv, message, capsys):
    assert main(argv) == 2
    printed = capsys.readouterr().err
    assert message in printed
    assert "\nFix: " in printed


def test_help_and_mistakes_in_flags_do_not_load_torch():
    program = (
        "import contextlib, sys\n"
        "from plimsoll.cli.main import main\n"
        "with contextlib.suppress(SystemExit): main(['train', '--help'])\n"
        "assert main(['train', '--lr', 'x']) == 2 and 'torch' not in sys.modules"
    )
    finished = run([sys.executable, "-c", program])
    assert (finished.status, "--micro-tokens" in finished.output) == (0, True)


def test_the_demo_shows_its_work(capsys):
    assert main(["train", "--max-steps", "30"]) == 0
    printed = capsys.readouterr().out
    for expected in ("Probe      fits", "[####################] step 30/30", "verified", "Sample     Return the"):
        assert expected in printed
    assert plimsoll.train().loss < 4
    assert Path("runs/tiny-demo/final/model.safetensors").exists()


def test_the_preset_has_its_stated_size(capsys):
    assert plimsoll.train(preset="ounce100m", dry_run=True).total_steps == -(-25 * 106_194_240 // (32 * 1024))
    assert "106,194,240 parameters" in capsys.readouterr().out
