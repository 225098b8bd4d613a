"""Running a rendered script on this machine's CPU, so that no quota is spent on a typo."""

import os
import subprocess

from plimsoll.console import announce
from plimsoll.errors import PlimsollError
from plimsoll.kaggle.folder import JobFolder
from plimsoll.kaggle.job import REHEARSAL_VARIABLE


def rehearse(folder: JobFolder, python: str) -> None:
    job = folder.job()
    environment = os.environ | {REHEARSAL_VARIABLE: "1", "CUDA_VISIBLE_DEVICES": ""}
    if status := subprocess.run([python, "-P", folder.script], env=environment, check=False).returncode:
        raise PlimsollError(
            f"The rehearsal failed with exit status {status}. Its error is above.", "Mend that, and render again."
        )
    announce("Rehearsed", f"the script, the token, the code and the inputs work; `main` of {job.repo} is untouched")
