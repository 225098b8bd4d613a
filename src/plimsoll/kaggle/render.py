"""Rendering a job: its files go to the Hub, and its script into a folder here that can be rehearsed and pushed."""

import hashlib
import json
import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import Field

from plimsoll.config.units import counted, format_size
from plimsoll.console import announce
from plimsoll.errors import InputError, PlimsollError
from plimsoll.hub.repo import PublicRepoError, Repo
from plimsoll.kaggle import bootstrap
from plimsoll.kaggle.bundle import FILES_BRANCH, code_from_git, installed_code
from plimsoll.kaggle.client import KaggleClient
from plimsoll.kaggle.job_spec import REHEARSAL_VARIABLE, Job
from plimsoll.kaggle.kinds import JobDraft
from plimsoll.storage.files import DamageError, Record, write_atomically
from plimsoll.storage.ownership import Receipt, followed, replace_files, users_among

SCRIPT = "bootstrap.py"
METADATA = "kernel-metadata.json"
JOB = "job.json"
LAST_PUSH = "last-push.json"

_PINS_LINE = "PINS: dict[str, Any] = {}\n"
_ALLOWANCE_LINE = 'SECONDS_ALLOWED = float("inf")\n'

TOKEN_DATASET = "plimsoll-hf-token"
_LONGEST_SLUG = 50


class LastPush(Record):
    format: int = Field(default=2, ge=1)
    kernel: str
    version: int | None
    earlier_session: float | None
    """`Beat.started` of the heartbeat that was there before. It is not this push's, whatever the clocks say."""
    seconds: float | None = None
    """The session's allowance, which may be what was left of the quota. Format 1 has none."""


class JobFolder:
    """The script, the kernel's metadata, `job.json`, and a note of the last push."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.script = path / SCRIPT

    def require_writable(self) -> None:
        fix = "Give --job another folder, or move them."
        if self.path.is_file():
            raise InputError(f"{self.path} is a file, and not a rendered job.", "Give --job a folder.")
        if (taken := users_among(self.path, (JOB, METADATA, SCRIPT))) and not self._has_job_without_receipt():
            cause = f"{self.path} has files that were edited, or that are not a rendered job's: {', '.join(taken)}."
            raise InputError(cause, fix)

    def _has_job_without_receipt(self) -> bool:
        """An earlier release kept none. Nothing tells whether its files were edited, so they are set aside."""
        with suppress(DamageError):
            return bool(Job.read(self.path / JOB)) and not (self.path / Receipt.FILE).exists()
        return False

    def write(self, job: Job, pins: Mapping[str, object]) -> None:
        lines = "".join(f"    {name!r}: {value!r},\n" for name, value in pins.items())
        script = Path(bootstrap.__file__).read_text().replace(_PINS_LINE, f"PINS: dict[str, Any] = {{\n{lines}}}\n")
        metadata = json.dumps(kernel_metadata(job), indent=2).encode() + b"\n"
        replace_files(self.path, {METADATA: metadata, SCRIPT: script.encode(), JOB: job.to_bytes()})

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
        write_atomically(followed(self.path / LAST_PUSH), push.to_bytes())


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


def render(
    draft: JobDraft, folder: JobFolder, session_seconds: float, kernel: str | None, dataset: str | None, git: str | None
) -> None:
    """`kernel` is `OWNER/SLUG`, and `dataset` the slug of the token's data set in the same account."""
    folder.require_writable()
    kernel = kernel or f"{KaggleClient().user}/{_slug(draft.name)}"
    code = code_from_git(git, draft.extras) if git else installed_code(draft.extras)
    archive = draft.bundle.add(code.archive)
    job = Job(
        id="",
        kernel=kernel,
        repo=draft.repo,
        public=draft.public,
        uses_gpus=draft.uses_gpus,
        session_seconds=session_seconds,
        session_steps=draft.session_steps,
        token_dataset=dataset and f"{kernel.partition('/')[0]}/{dataset}",
        code=f"{code.origin}, SHA-256 {archive.sha256}",
        inputs=draft.bundle.inputs,
        task=draft.task,
        rehearsal=draft.rehearsal,
    )
    job = job.model_copy(update={"id": hashlib.sha256(job.to_bytes()).hexdigest()[:16]})
    pinned = draft.bundle.add(job.to_bytes())
    repo = _open_repo(draft)
    progress = job.progress(None)
    announce("Job", f"{job.repo}: {progress}")
    announce("Code", job.code)
    announce("Files", f"the code and {counted(len(job.inputs), 'input')}, {format_size(draft.bundle.size)} in all")
    draft.bundle.upload(repo)
    pins = {"repo": job.repo, "branch": FILES_BRANCH, "job": pinned.sha256, "code": archive.sha256}
    folder.write(job, pins | {"token_dataset": job.token_dataset, "requirements": code.requirements})
    announce("Rendered", f"{folder.path}, for the kernel {kernel}")
    verbs = " and then ".join(f"`plimsoll kaggle {verb} --job {folder.path}`" for verb in ("rehearse", "run"))
    announce("Next", "nothing, unless you give the run a greater length" if progress.is_complete else verbs)


def _open_repo(draft: JobDraft) -> Repo:
    if draft.public and draft.bundle.has_users_files:
        raise InputError(
            f"The job's local files would be uploaded to {draft.repo}, and with --public anyone could download them.",
            "Drop --public, and publish the result when it is done. Or give the job only names on the Hub.",
        )
    repo = Repo(draft.repo, branch=FILES_BRANCH, public=draft.public)
    try:
        repo.ensure_writable()
    except PublicRepoError as error:
        is_needed = draft.bundle.has_users_files or draft.publishes_to
        raise InputError(error.cause, "Make it private, or name another." if is_needed else error.fix) from None
    if draft.publishes_to is not None:
        # Now, and not after the hours of the session.
        draft.publishes_to.ensure_writable()
    return repo


def _slug(name: str) -> str:
    """Kaggle makes a kernel's address from its title, and a title that is its own slug leaves nothing to guess."""
    slug = "-".join(re.findall("[a-z0-9]+", f"plimsoll {name}".lower()))
    if len(slug) <= _LONGEST_SLUG:
        return slug
    return f"{slug[: _LONGEST_SLUG - 7].rstrip('-')}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def rehearse(folder: JobFolder, python: str) -> None:
    """Run the script on this machine's CPU, so that no quota is spent on a typo."""
    job = folder.job()
    environment = os.environ | {REHEARSAL_VARIABLE: "1", "CUDA_VISIBLE_DEVICES": ""}
    if status := subprocess.run([python, "-P", folder.script], env=environment, check=False).returncode:
        raise PlimsollError(
            f"The rehearsal failed with exit status {status}. Its error is above.", "Correct that, and render again."
        )
    announce("Rehearsed", f"the script, the token, the code and the inputs work; `main` of {job.repo} is untouched")
