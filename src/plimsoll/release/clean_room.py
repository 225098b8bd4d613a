"""Proof that a published model works for other people: a new process, with an empty cache, repeats its trial."""

import json
import logging
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import huggingface_hub

from plimsoll.checkpoint.checking import MismatchError, judge
from plimsoll.checkpoint.trial import Deviation
from plimsoll.errors import CheckpointError, InputError
from plimsoll.hub.folders import read_contents
from plimsoll.hub.repo import Repo
from plimsoll.release.identity import Release
from plimsoll.storage.contents import described
from plimsoll.storage.files import DamageError

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 60.0
_WAYS_TO_OLD_FILES = (
    "HF_HUB_CACHE",
    "HUGGINGFACE_HUB_CACHE",
    "HF_XET_CACHE",
    "HF_MODULES_CACHE",
    "HF_HUB_OFFLINE",
    "TRANSFORMERS_OFFLINE",
)
_REPUBLISH = "Publish the model again: that sends only what is wrong."


def verify_published(name: str, trust_remote_code: bool = False, manifest_sha256: str | None = None) -> None:
    """With `manifest_sha256`, the model also has to come from that checkpoint."""
    repo = Repo(name, patience=_PATIENCE_SECONDS)
    revision = repo.head()
    try:
        release = read_contents(repo, Release, revision)
    except DamageError as error:
        raise CheckpointError(f"In {name}, {error}.", _REPUBLISH) from None
    if release is None:
        raise InputError(f"{name} has no {Release.FILE}, so no model was published there.", "Publish one first.")
    if manifest_sha256 not in (None, release.manifest_sha256):
        raise CheckpointError(f"{name} holds another model than this one.", "Publish this one, or check the names.")
    if missing := sorted(release.files.keys() - repo.find(release.files.keys(), revision).keys()):
        raise CheckpointError(f"{name} lacks {', '.join(missing)}.", _REPUBLISH)
    log.info(
        "Checking the published copy: a new process downloads %s from %s, and loads it.", described(release.files), name
    )
    request = {"repo": name, "revision": revision, "trust_remote_code": trust_remote_code}
    deviation = _judge(name, release, _load_in_new_process(request | {"release": release.model_dump()}))
    log.info("%s at %s passes: every hash matches, and its %s.", name, revision[:12], deviation)


def _load_in_new_process(request: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="plimsoll-clean-room-") as room:
        environment = {name: value for name, value in os.environ.items() if name not in _WAYS_TO_OLD_FILES}
        environment |= {"HF_HOME": room, "CUDA_VISIBLE_DEVICES": ""}
        environment |= {"HF_TOKEN": token} if (token := huggingface_hub.get_token()) else {}
        question, answer = Path(room, "request.json"), Path(room, "answer.json")
        question.write_text(json.dumps(request))
        # -P keeps the script's neighbours, which are Plimsoll's, off its import path.
        command = [
            sys.executable,
            "-P",
            str(Path(__file__).with_name("clean_room_script.py")),
            str(question),
            str(answer),
        ]
        ended = subprocess.run(command, cwd=room, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
        if not answer.exists():
            last_line = "".join(ended.stderr.decode(errors="replace").splitlines()[-1:])
            return {"error": f"its process ended with status {ended.returncode}. {last_line}"}
        return dict(json.loads(answer.read_bytes()))


def _judge(name: str, release: Release, findings: dict[str, Any]) -> Deviation:
    if "problem" in findings:
        raise CheckpointError(f"In {name}, {findings['problem']}.", _REPUBLISH)
    if "trust_remote_code" in findings.get("error", ""):
        raise InputError(f"{name} comes with its own Python code.", "Read that code, then give --trust-remote-code.")
    if "error" in findings:
        raise CheckpointError(
            f"A new process with plain transformers cannot load {name}: {findings['error'].splitlines()[0]}",
            "If the network, the disk or the memory was the cause, try again with --verify-only.",
        )
    try:
        return judge(release.trial, findings)
    except MismatchError as error:
        raise CheckpointError(
            f"{name} is not the model that was trained: {error}.",
            f"Look in the repo for files that {Release.FILE} does not list, and compare the versions of transformers.",
        ) from None
