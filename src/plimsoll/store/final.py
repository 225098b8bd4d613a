"""A run's `final/` on the Hub."""

import json
from contextlib import suppress
from pathlib import Path

from plimsoll.hub.upload import upload_verified
from plimsoll.storage.files import FileEntry, files_under
from plimsoll.store.layout import FINAL, SUMMARY
from plimsoll.store.remote import HubStore


def push_final(hub: HubStore, final: Path) -> None:
    """A run that was made longer replaces its own earlier export, and frees that one's storage."""
    files = {f"{FINAL}/{path.relative_to(final).as_posix()}": (path, FileEntry.of(path)) for path in files_under(final)}
    was_ours = _run_id(hub.read(f"{FINAL}/{SUMMARY}")) == _run_id((final / SUMMARY).read_bytes())
    before = hub.repo.at_head(lambda head: hub.repo.files(head, FINAL)) if was_ours else {}
    upload_verified(hub.repo, "Upload the final model", files, verify_by=hub.method)
    weights = {path: file.sha256 for path, file in before.items() if file.sha256 and path.endswith(".safetensors")}
    hub.destroy(weights.keys() - files.keys(), weights.values(), "Remove the earlier final model")


def _run_id(summary: bytes | None) -> object:
    with suppress(ValueError, LookupError, TypeError):
        return json.loads(summary or b"")["run_id"]
    return None
