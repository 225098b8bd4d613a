"""A folder's table of contents, with which every byte of the folder can be verified, the table's own included."""

import hashlib
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import ClassVar, Self

from plimsoll.config.units import counted, format_size
from plimsoll.storage.files import DamageError, FileEntry, Record, RelativePath, Sha256

ProgressCallback = Callable[[str, int, int | None], None]
"""Is told what is being done, how much of it is done, and how much there is, if that is known."""

Files = Mapping[str, FileEntry]

BLANK_SEAL = "0" * 64
_SEAL = re.compile(rb'(seal"?: "?)([0-9a-f]{64})')


def sealed(content: bytes) -> bytes:
    """With its own SHA-256 in place of the zeros of its last `seal: `, in whatever comment or field that is."""
    *_, seal = (match for match in _SEAL.finditer(content) if match[2] == BLANK_SEAL.encode())
    return _with_seal(content, seal, hashlib.sha256(content).hexdigest())


def is_sealed(content: bytes) -> bool:
    """Whether it is just as `sealed` gave it."""
    # A user's text may look like any number of seals, and ours is at one end.
    seals = list(_SEAL.finditer(content))
    blanked = {seal[2].decode(): _with_seal(content, seal, BLANK_SEAL) for seal in (*seals[:1], *seals[-1:])}
    return any(hashlib.sha256(blank).hexdigest() == seal for seal, blank in blanked.items())


def _with_seal(content: bytes, place: re.Match[bytes], seal: str) -> bytes:
    return content[: place.start(2)] + seal.encode() + content[place.end(2) :]


def silently(activity: str, done: int, total: int | None) -> None:
    """The `ProgressCallback` that shows nothing."""


class Contents(Record):
    FILE: ClassVar[str]
    """Its name, at the top of the folder."""

    seal: Sha256 = BLANK_SEAL
    """The SHA-256 of this file with zeros here."""
    files: dict[RelativePath, FileEntry]

    def to_bytes(self) -> bytes:
        return sealed(Record.to_bytes(self.model_copy(update={"seal": BLANK_SEAL})))

    @classmethod
    def parse(cls, content: bytes, name: str) -> Self:
        contents = super().parse(content, name)
        if not is_sealed(content):
            raise DamageError(f"{name} does not match its own SHA-256")
        return contents


def entry_of(content: bytes) -> FileEntry:
    return FileEntry(size=len(content), sha256=hashlib.sha256(content).hexdigest())


def total_size(files: Files) -> int:
    return sum(entry.size for entry in files.values())


def described(files: Files) -> str:
    return f"{counted(len(files), 'file')} ({format_size(total_size(files))})"


def damage_in(folder: Path, files: Files, progress: ProgressCallback = silently) -> dict[str, str]:
    """What is wrong with each of `files` that is not intact."""

    def check(name: str, entry: FileEntry) -> None:
        try:
            entry.check(folder / name)
        except DamageError as error:
            # The error begins with the file's name, without the folders that it lies in.
            raise DamageError(name.removesuffix(Path(name).name) + str(error)) from None

    return damage_by(check, files, "Hashing", progress)


def damage_by(
    check: Callable[[str, FileEntry], None], files: Files, activity: str, progress: ProgressCallback
) -> dict[str, str]:
    """Put every file through `check`, and give the message of each `DamageError`."""
    damage, done, total = {}, 0, total_size(files)
    for name, entry in files.items():
        try:
            check(name, entry)
        except DamageError as error:
            damage[name] = str(error)
        done += entry.size
        progress(activity, done, total)
    return damage
