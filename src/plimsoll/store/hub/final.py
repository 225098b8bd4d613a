"""Pushing a finished run's `final/`, so that the model outlives a machine whose disk does not."""

import json
from contextlib import suppress
from pathlib import Path

from plimsoll.store.files import files_under
from plimsoll.store.hub.store import HubStore
from plimsoll.store.hub.transfer import put_verified
from plimsoll.store.layout import FINAL, SUMMARY
from plimsoll.store.records import FileEntry


def push_final(hub: HubStore, final: Path) -> None:
    """A run that was made longer replaces its own earlier export, and frees that one's storage."""
    files = {f"{FINAL}/{path.relative_to(final).as_posix()}": (path, FileEntry.of(path)) for path in files_under(final)}
    was_ours = _run_id(hub.read(f"{FINAL}/{SUMMARY}")) == _run_id((final / SUMMARY).read_bytes())
    before = hub.repo.at_head(lambda head: hub.repo.files(head, FINAL)) if was_ours else {}
    put_verified(hub.repo, "Upload the final model", files, hub.method)
    weights = {path: file.sha256 for path, file in before.items() if file.sha256 and path.endswith(".safetensors")}
    hub.destroy(weights.keys() - files.keys(), weights.values(), "Remove the earlier final model")


def _run_id(summary: bytes | None) -> object:
    with suppress(ValueError, LookupError, TypeError):
        return json.loads(summary or b"")["run_id"]
    return None
