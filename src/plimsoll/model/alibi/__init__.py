"""The low-rank ALiBi decoder. Importing this makes it known to transformers' auto classes."""

import json
import shutil
from pathlib import Path

from transformers import AutoConfig, AutoModelForCausalLM

from plimsoll.model.alibi import modeling_lowrank_alibi as modeling
from plimsoll.model.alibi.modeling_lowrank_alibi import LowRankAlibiConfig, LowRankAlibiForCausalLM, alibi_bias

__all__ = ["ALIBI", "LowRankAlibiConfig", "add_code", "alibi_bias"]

ALIBI = LowRankAlibiConfig.model_type

AutoConfig.register(ALIBI, LowRankAlibiConfig)
AutoModelForCausalLM.register(LowRankAlibiConfig, LowRankAlibiForCausalLM)


def add_code(folder: Path) -> None:
    """Make an export load with `trust_remote_code`, where there is no Plimsoll."""
    source = Path(modeling.__file__)
    shutil.copy(source, folder)
    classes = {"AutoConfig": LowRankAlibiConfig, "AutoModelForCausalLM": LowRankAlibiForCausalLM}
    auto_map = {auto: f"{source.stem}.{own.__name__}" for auto, own in classes.items()}
    config = json.loads((folder / "config.json").read_text()) | {"auto_map": auto_map}
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
