"""The rule of `storage/ownership.py` in a Hub repo: what Plimsoll did not write, or what has changed, is kept."""

import logging
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from plimsoll.hub.repo import RemoteFile, Repo
from plimsoll.hub.upload import upload_verified
from plimsoll.storage.contents import BLANK_SEAL, Files, entry_of, is_sealed, sealed
from plimsoll.storage.files import DamageError, FileEntry
from plimsoll.storage.ownership import Receipt, refuge_name, report_set_aside

log = logging.getLogger(__name__)

CARD = "README.md"


def users_in_repo(repo: Repo, listed: Mapping[str, RemoteFile], names: Iterable[str], written: Files) -> list[str]:
    """Those of `names` that the repo has, and not as `written` has them."""
    present = {name: listed[name] for name in sorted(names) if name in listed}
    return [name for name, file in present.items() if name not in written or _entry(repo, name, file) != written[name]]


def holds(listed: RemoteFile | None, source: Path | bytes, entry: FileEntry) -> bool:
    """Whether the Hub's listing claims to have this content."""
    if listed is None or listed.size != entry.size:
        return False
    if listed.sha256 is not None:
        return listed.sha256 == entry.sha256
    return listed.holds(source if isinstance(source, bytes) else source.read_bytes())


def copy_aside(repo: Repo, listed: Mapping[str, RemoteFile], names: Iterable[str]) -> None:
    """To `replaced-*/` in the repo, before they are overwritten. Its history is no refuge: pruning rewrites that."""
    refuge, copies = refuge_name(), dict[str, tuple[Path, FileEntry]]()
    with tempfile.TemporaryDirectory(prefix="plimsoll-") as scratch:
        for name in names:
            # Of a file whose bytes the Hub has lost, there is nothing to keep.
            with suppress(DamageError):
                entry = _entry(repo, name, listed[name])
                repo.download(name, repo.branch, Path(scratch, name), entry)
                copies[name] = Path(scratch, name), entry
        if copies:
            files = {f"{refuge}/{name}": copy for name, copy in copies.items()}
            upload_verified(repo, "Keep files that Plimsoll did not write", files, in_batches=True)
            report_set_aside(copies, repo.name, f"{refuge}/ there")


def receipt_in(repo: Repo, listed: Mapping[str, RemoteFile], folder: str = "") -> dict[str, FileEntry]:
    """By their paths in the repo, the receipt's own included. `folder` ends in a slash."""
    name = folder + Receipt.FILE
    with suppress(DamageError):
        if name in listed and (content := repo.read(name, repo.branch, listed[name])):
            files = Receipt.parse(content, name).files
            return {folder + each: entry for each, entry in files.items()} | {name: entry_of(content)}
    return {}


def sealed_card(text: str) -> bytes:
    return sealed(f"{text}\n<!-- Plimsoll renews this card until you edit it. seal: {BLANK_SEAL} -->\n".encode())


def own_card(folder: Path) -> bytes | None:
    """One that came with a published model's files is about that repo, and is made anew."""
    card = (folder / CARD).read_bytes() if (folder / CARD).is_file() else None
    return None if card is None or is_sealed(card) else card


def card_files(repo: Repo, listed: Mapping[str, RemoteFile], card: bytes) -> dict[str, bytes]:
    """What to send for the repo to have `card`. That is nothing if somebody has written or edited the card there."""
    if CARD in listed and not listed[CARD].holds(card):
        there = repo.read(CARD, repo.branch, listed[CARD]) or b""
        if not is_sealed(there) and receipt_in(repo, listed).get(CARD) != entry_of(there):
            log.info("The card of %s is kept, as it may be written by hand. For a new one, delete it there.", repo.name)
            return {}
    # A user's card goes up as it is, with no seal.
    proof = {} if is_sealed(card) else {Receipt.FILE: Receipt(files={CARD: entry_of(card)}).to_bytes()}
    return {CARD: card} | proof


def _entry(repo: Repo, name: str, file: RemoteFile) -> FileEntry:
    if file.sha256 is not None:
        return FileEntry(size=file.size, sha256=file.sha256)
    return entry_of(repo.read(name, repo.branch, file) or b"")
