"""A rendered job on this machine: the script, the kernel's metadata, `job.json`, and a note of the last push."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

from pydantic import Field

from plimsoll.errors import InputError
from plimsoll.kaggle import bootstrap
from plimsoll.kaggle.job import Job
from plimsoll.storage.files import DamageError, Record, write_atomically

SCRIPT = "bootstrap.py"
METADATA = "kernel-metadata.json"
JOB = "job.json"
LAST_PUSH = "last-push.json"

_PINS_LINE = "PINS: dict[str, Any] = {}\n"
_ALLOWANCE_LINE = 'SECONDS_ALLOWED = float("inf")\n'


class LastPush(Record):
    format: int = Field(default=2, ge=1)
    kernel: str
    version: int | None
    earlier_session: float | None
    """`Beat.started` of the heartbeat that was there before. It is not this push's, whatever the clocks say."""
    seconds: float | None = None
    """The session's allowance, which may be what was left of the quota. Format 1 has none."""


class JobFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.script = path / SCRIPT

    def require_writable(self) -> None:
        taken = [name for name in (SCRIPT, METADATA) if (self.path / name).exists()]
        if self.path.is_file() or (taken and not (self.path / JOB).exists()):
            raise InputError(f"{self.path} holds something that is not a rendered job.", "Give --job another folder.")

    def write(self, job: Job, pins: Mapping[str, object]) -> None:
        lines = "".join(f"    {name!r}: {value!r},\n" for name, value in pins.items())
        script = Path(bootstrap.__file__).read_text().replace(_PINS_LINE, f"PINS: dict[str, Any] = {{\n{lines}}}\n")
        write_atomically(self.path / JOB, job.to_bytes())
        write_atomically(self.path / METADATA, json.dumps(kernel_metadata(job), indent=2).encode() + b"\n")
        write_atomically(self.script, script.encode())

    def job(self) -> Job:
        fix = "`plimsoll kaggle render` writes a job's folder, and --job names it."
        if missing := [name for name in (JOB, SCRIPT, METADATA) if not (self.path / name).is_file()]:
            raise InputError(f"{self.path} holds no rendered job: {missing[0]} is missing.", fix)
        try:
            return Job.read(self.path / JOB)
        except DamageError as error:
            raise InputError(f"In {self.path}, {error}.", fix) from None

    def stage(self, to: Path, seconds_allowed: float) -> None:
        """What Kaggle gets. A push takes no arguments, so the allowance is written into the script."""
        shutil.copy(self.path / METADATA, to)
        allowance = f"SECONDS_ALLOWED = {seconds_allowed:.0f}\n"
        (to / SCRIPT).write_text(self.script.read_text().replace(_ALLOWANCE_LINE, allowance))

    def last_push(self, kernel: str) -> LastPush | None:
        if not (path := self.path / LAST_PUSH).exists():
            return None
        try:
            push = LastPush.read(path)
        except DamageError as error:
            raise InputError(f"In {self.path}, {error}.", "Delete that file.") from None
        return push if push.kernel == kernel else None

    def note(self, push: LastPush) -> None:
        write_atomically(self.path / LAST_PUSH, push.to_bytes())


def kernel_metadata(job: Job) -> dict[str, object]:
    return {
        "id": job.kernel,
        "title": job.name,
        "code_file": SCRIPT,
        "language": "python",
        "kernel_type": "script",
        "is_private": True,
        "enable_internet": True,
        "enable_gpu": job.uses_gpus,
        **({"machine_shape": "NvidiaTeslaT4"} if job.uses_gpus else {}),
        # So that torch does not change under a run that takes weeks.
        "docker_image_pinning_type": "original",
        "dataset_sources": [job.token_dataset] if job.token_dataset else [],
    }
