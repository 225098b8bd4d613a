"""Plimsoll deletes or overwrites a file only if it wrote it, and the file is unchanged.

The proof lies with the file, so it survives a copy, a move and a crash: either the file holds a seal of its own bytes,
or the receipt of its folder has its hash. Any other file is the user's. If it is in the way, a command refuses
before it starts, or sets the file aside. Links stay, and what they lead to is written.
"""

import logging
import os
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import ClassVar, Self

from plimsoll.storage.contents import Contents, Files, damage_in, entry_of, is_sealed
from plimsoll.storage.files import DamageError, FileEntry, aside, move_into_place, read_small, sweep, write_atomically

log = logging.getLogger(__name__)

_REFUGE = "replaced-"


class Receipt(Contents):
    """The files that Plimsoll wrote into a folder."""

    FILE: ClassVar[str] = ".plimsoll-files.json"

    @classmethod
    def of(cls, folder: Path, names: Iterable[str]) -> Self:
        return cls(files={name: FileEntry.of(folder / name) for name in sorted(names)})

    @classmethod
    def files_in(cls, folder: Path) -> Files:
        with suppress(DamageError):
            return cls.read(folder / cls.FILE).files
        return {}


def is_users(path: Path, written: Files | None = None) -> bool:
    """Whether something is there that must be kept. `written` has what Plimsoll wrote beside it, by name."""
    if not path.is_file():
        return path.exists()
    if written and path.name in written:
        return bool(damage_in(path.parent, {path.name: written[path.name]}))
    with suppress(DamageError):
        return not is_sealed(read_small(path))
    return True


def users_among(folder: Path, names: Iterable[str]) -> list[str]:
    written = Receipt.files_in(folder)
    return [name for name in names if is_users(folder / name, written)]


def replace_file(path: Path, content: bytes, written: Files | None = None) -> None:
    """`content` should be sealed, or the next time it counts as the user's."""
    if is_users(path, written):
        set_aside(path.parent, [path.name])
    write_atomically(followed(path), content)


def replace_files(folder: Path, contents: Mapping[str, bytes]) -> None:
    """In this order, wherever a kill comes, the receipt names every file of Plimsoll's that is there."""
    set_aside(folder, users_among(folder, contents))
    for name in contents:
        followed(folder / name).unlink(missing_ok=True)
    replace_file(folder / Receipt.FILE, Receipt(files={n: entry_of(c) for n, c in contents.items()}).to_bytes())
    for name, content in contents.items():
        write_atomically(followed(folder / name), content)


@contextmanager
def replacing_folder(folder: Path, old: Collection[str], last: Collection[str]) -> Iterator[Path]:
    """Gives a folder to fill, with a receipt, which then takes the place of `folder`.

    Behind a link there may be much else, so there only the `old` files and those in the way go, and the new ones
    arrive one by one. Those named `last`, which make the folder count as whole, go first and come last.
    """
    with suppress(OSError):
        if folder.is_symlink():
            followed(folder).mkdir(exist_ok=True)
    if os.path.lexists(folder) and not folder.is_dir():
        set_aside(folder.parent, [folder.name])
    stays = _leads_elsewhere(folder)
    if stays:
        sweep(folder)
    with aside(folder if stays else folder.parent) as partial:
        yield partial
        new = _entries(partial)
        present = _entries(folder)
        if stays:
            present = sorted({*old, *new, *Receipt.files_in(folder)}.intersection(present))
        links = [name for name in present if (folder / name).is_symlink()]
        kept = {*links, *_users_entries(folder, present)}
        set_aside(folder.parent, [f"{folder.name}/{name}" for name in sorted(kept)])
        if not stays:
            return move_into_place(partial, folder)
        for name in sorted(set(present) - kept, key=lambda name: (name == Receipt.FILE, name not in last)):
            with aside(folder) as doomed:
                (folder / name).rename(doomed)
        for name in sorted(new, key=lambda name: (name != Receipt.FILE, name in last)):
            move_into_place(partial / name, folder / name)


def set_aside(root: Path, names: Collection[str]) -> None:
    """Move them to a new `replaced-*/` in `root`. What lies behind a link stays on its disk, and is linked to."""
    refuge = root / refuge_name()
    for name in names:
        source, top = root / name, PurePosixPath(name).parts[0]
        refuge.mkdir(exist_ok=True)
        if top != name and _leads_elsewhere(root / top) and not (refuge / top).exists():
            (root / top / refuge.name).mkdir()
            (refuge / top).symlink_to((root / top / refuge.name).resolve())
        (refuge / name).parent.mkdir(parents=True, exist_ok=True)
        if source.is_symlink():
            # A relative link would lead nowhere from its new place.
            (refuge / name).symlink_to(followed(source))
            source.unlink()
        else:
            source.rename(refuge / name)
    if names:
        report_set_aside(names, root, refuge)


def movable(root: Path, name: str) -> list[str]:
    """What to set aside so that the folder `name` is empty: itself, or if it is a link, what is in it."""
    if not _leads_elsewhere(root / name):
        return [name]
    return [f"{name}/{entry}" for entry in _entries(root / name) if not entry.startswith(_REFUGE)]


def refuge_name() -> str:
    return f"{_REFUGE}{uuid.uuid4().hex[:8]}"


def report_set_aside(names: Iterable[str], home: object, refuge: object) -> None:
    log.warning("Moved %s from %s to %s. Delete that when you no longer need it.", ", ".join(names), home, refuge)


def followed(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _leads_elsewhere(folder: Path) -> bool:
    return folder.is_dir() and (folder.is_symlink() or folder.is_mount())


def _entries(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.iterdir()) if folder.is_dir() else []


def _users_entries(folder: Path, names: Iterable[str]) -> Iterator[str]:
    """A subfolder is Plimsoll's if everything in it is."""
    written = Receipt.files_in(folder)
    for name in names:
        files = [path.relative_to(folder).as_posix() for path in (folder / name).rglob("*") if not path.is_dir()]
        if files and set(files) <= written.keys():
            yield from [name] * bool(damage_in(folder, {each: written[each] for each in files}))
        elif (name not in written and name != Receipt.FILE) or is_users(folder / name, written):
            yield name
