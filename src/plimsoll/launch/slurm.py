"""The launcher as one task of the job in train/slurm.sbatch, which starts one on each node."""

import os
from pathlib import Path

from plimsoll.config.settings import Settings
from plimsoll.errors import InputError
from plimsoll.training.notes import SHARED_NOTES_VARIABLE


def is_in_job() -> bool:
    return SHARED_NOTES_VARIABLE in os.environ


def require_fit_for_job(settings: Settings) -> None:
    if settings.resume == "never":
        raise InputError(
            "With --resume never, the job would start its run afresh each time that it is requeued.",
            "Drop it, and give a new --out.",
        )
    if not (folder := Path(os.environ[SHARED_NOTES_VARIABLE])).is_dir():
        raise InputError(
            f"This node does not see {folder}, which the job has made on its first.",
            "Submit the job from a folder that all nodes share.",
        )


def rendezvous() -> list[str]:
    """torchrun's flags. A static one gives a node the same ranks after a restart, and so they find their notes."""
    if not is_in_job() or os.environ["SLURM_JOB_NUM_NODES"] == "1":
        return ["--standalone", "--local-addr=127.0.0.1"]
    variables = {
        "nnodes": "SLURM_JOB_NUM_NODES",
        "node-rank": "SLURM_NODEID",
        "master-addr": "MASTER_ADDR",
        "master-port": "MASTER_PORT",
    }
    return [f"--{flag}={os.environ[name]}" for flag, name in variables.items()]
