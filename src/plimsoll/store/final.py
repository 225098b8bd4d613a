"""A run's `final/` on the Hub."""

from pathlib import Path

from plimsoll.hub.credentials import require_no_secret
from plimsoll.hub.ownership import copy_aside, holds, receipt_in, users_in_repo
from plimsoll.hub.upload import upload_verified
from plimsoll.storage.contents import entry_of
from plimsoll.storage.files import FileEntry
from plimsoll.storage.ownership import Receipt
from plimsoll.store.exports import model_files, without_paths
from plimsoll.store.layout import FINAL, SUMMARY
from plimsoll.store.outputs import run_id_in
from plimsoll.store.remote import HubStore

# Left beside a new model, these would be loaded in its place.
_ENTRANCES = ("model.safetensors", "model.safetensors.index.json", "adapter_config.json")


def push_final(hub: HubStore, final: Path) -> None:
    """A run that was made longer replaces its own earlier export, and frees that one's storage."""
    repo, files = hub.repo, _outgoing(final)
    listed = repo.at_head(lambda head: repo.files(head, FINAL))
    was_ours = run_id_in(hub.read(f"{FINAL}/{SUMMARY}")) == run_id_in((final / SUMMARY).read_bytes())
    written = receipt_in(repo, listed, f"{FINAL}/") if was_ours else {}
    obsolete = (listed.keys() & {*written, *(f"{FINAL}/{name}" for name in _ENTRANCES)}) - files.keys()
    going = obsolete | {name for name in listed.keys() & files.keys() if not holds(listed[name], *files[name])}
    copy_aside(repo, listed, users_in_repo(repo, listed, going, written))
    upload_verified(repo, "Upload the final model", files, verify_by=hub.method)
    # What was copied aside still has a name, so its storage stays.
    hashes = [listed[name].sha256 or listed[name].blob_id for name in going]
    hub.destroy(obsolete, hashes, "Remove the earlier final model")


def _outgoing(final: Path) -> dict[str, tuple[Path | bytes, FileEntry]]:
    files: dict[str, tuple[Path | bytes, FileEntry]] = {}
    for name in model_files(final):
        source = without_paths(final / name) or final / name
        require_no_secret(source, final / name)
        files[name] = source, entry_of(source) if isinstance(source, bytes) else FileEntry.of(source)
    receipt = Receipt(files={name: entry for name, (_, entry) in files.items()}).to_bytes()
    files[Receipt.FILE] = receipt, entry_of(receipt)
    return {f"{FINAL}/{name}": file for name, file in files.items()}
