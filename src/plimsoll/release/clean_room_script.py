"""The clean room's process: download a published model, hash it, load it and run it, as any user of transformers would.

It is run as a script, and imports nothing of Plimsoll, so a model that only Plimsoll can load does not pass.
"""

import hashlib
import json
import runpy
import sys
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

_PLAIN_LOADING = Path(__file__).parents[1] / "checkpoint" / "plain_loading.py"


def examine(repo: str, revision: str, release: dict[str, Any], trust_remote_code: bool) -> dict[str, Any]:
    for name, entry in release["files"].items():
        with Path(hf_hub_download(repo, name, revision=revision)).open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != entry["sha256"]:
                return {"problem": f"{name} does not match its SHA-256"}
    # Only now, so that a damaged file is found at once, and none is ever run. By the repo's name, so that a stray file
    # which changes what users get is noticed too.
    return dict(runpy.run_path(str(_PLAIN_LOADING))["examine"](repo, release["trial"], trust_remote_code, revision))


def main(request: str, answer: str) -> None:
    try:
        findings = examine(**json.loads(Path(request).read_bytes()))
    except Exception as error:  # Whatever a user would run into.
        findings = {"error": f"{type(error).__name__}: {error}"}
    Path(answer).write_text(json.dumps(findings))


if __name__ == "__main__":
    main(*sys.argv[1:])
