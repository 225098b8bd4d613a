import subprocess
from pathlib import Path

from plimsoll.cli.main import main

OFFERS = {
    "ex": ["export"],
    "train --lora-r": ["--lora-rank"],
    "train --schedule c": ["constant", "cosine"],
    "train --config q": ["qlora", "quay.toml"],
    "train --data qu": ["quay.toml"],
    "export --gguf-type q8": ["q8_0"],
    "mix pre": ["pretrain-1b"],
    "plan --seq": ["--seq-len"],
    "checkpoints prune --k": ["--keep"],
    "kaggle render --kern": ["--kernel"],
}


def test_bash_completes_commands_flags_choices_recipes_and_files(capsys):
    assert main(["completion", "bash"]) == 0
    Path("script").write_text(capsys.readouterr().out)
    Path("quay.toml").touch()
    tab = 'tab() { COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _shtab_plimsoll; echo "${COMPREPLY[@]}"; }'
    lines = ["source ./script", tab, *(f"tab plimsoll {typed}" for typed in OFFERS)]
    out = subprocess.run(["bash", "-c", "\n".join(lines)], capture_output=True, text=True, check=True).stdout
    assert {typed: sorted(line.split()) for typed, line in zip(OFFERS, out.splitlines(), strict=True)} == OFFERS
