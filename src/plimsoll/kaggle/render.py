"""From a draft of a job to its files on the Hub, and a folder that can be pushed."""

import hashlib
import logging
import re
from dataclasses import dataclass

from plimsoll.config.units import counted, format_size
from plimsoll.console import announce
from plimsoll.errors import InputError
from plimsoll.hub.repo import Repo, without_progress_bars
from plimsoll.kaggle.branches import FILES_BRANCH
from plimsoll.kaggle.client import Kaggle
from plimsoll.kaggle.code import code_from_git, installed_code
from plimsoll.kaggle.folder import JobFolder
from plimsoll.kaggle.job import Job
from plimsoll.kaggle.kinds import Draft

log = logging.getLogger(__name__)

TOKEN_DATASET = "plimsoll-hf-token"
_LONGEST_SLUG = 50
_PATIENCE_SECONDS = 600.0


@dataclass(frozen=True)
class Options:
    session_seconds: float
    kernel: str | None
    """`OWNER/SLUG`. Default: the account that is logged in, and a slug made of the draft's name."""
    token_dataset: str | None
    """A slug, in the kernel's account."""
    code: str | None


def render(draft: Draft, options: Options, folder: JobFolder) -> Job:
    folder.require_writable()
    kernel = options.kernel or f"{Kaggle().user}/{_slug(draft.name)}"
    code = code_from_git(options.code, draft.extras) if options.code else installed_code(draft.extras)
    archive = draft.cargo.add(code.archive)
    job = Job(
        id="",
        kernel=kernel,
        repo=draft.repo,
        uses_gpus=draft.uses_gpus,
        session_seconds=options.session_seconds,
        session_steps=draft.session_steps,
        token_dataset=options.token_dataset and f"{kernel.partition('/')[0]}/{options.token_dataset}",
        code=f"{code.origin}, SHA-256 {archive.sha256}",
        inputs=draft.cargo.inputs,
        task=draft.task,
        rehearsal=draft.rehearsal,
    )
    job = job.model_copy(update={"id": hashlib.sha256(job.to_bytes()).hexdigest()[:16]})
    pinned = draft.cargo.add(job.to_bytes())
    repo = _open_repo(draft)
    progress = job.progress(None, _PATIENCE_SECONDS)
    announce("Job", f"{job.repo}: {progress}")
    announce("Code", job.code)
    announce("Files", f"the code and {counted(len(job.inputs), 'input')}, {format_size(draft.cargo.size)} in all")
    with without_progress_bars():
        draft.cargo.upload(repo)
    pins = {"repo": job.repo, "branch": FILES_BRANCH, "job": pinned.sha256, "code": archive.sha256}
    folder.write(job, pins | {"token_dataset": job.token_dataset, "requirements": code.requirements})
    announce("Rendered", f"{folder.path}, for the kernel {kernel}")
    verbs = " and then ".join(f"`plimsoll kaggle {verb} --job {folder.path}`" for verb in ("rehearse", "run"))
    announce("Next", "nothing, unless you give the run a greater length" if progress.is_complete else verbs)
    return job


def _open_repo(draft: Draft) -> Repo:
    repo = Repo(draft.repo, branch=FILES_BRANCH, patience=_PATIENCE_SECONDS)
    if not repo.ensure_writable():
        if draft.cargo.has_users_files:
            raise InputError(
                f"{repo.name} is public, and the job's local files would be uploaded to it.",
                "Make the repo private, or name another.",
            )
        log.warning("%s is public, and so will be the job's code, settings and log.", repo.name)
    return repo


def _slug(name: str) -> str:
    """Kaggle makes a kernel's address from its title, and a title that is its own slug leaves nothing to guess."""
    slug = "-".join(re.findall("[a-z0-9]+", f"plimsoll {name}".lower()))
    if len(slug) <= _LONGEST_SLUG:
        return slug
    return f"{slug[: _LONGEST_SLUG - 7].rstrip('-')}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"
