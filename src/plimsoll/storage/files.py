"""Files that a crash leaves old or new but never half written, and versioned records that are checked when read."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from plimsoll.errors import CheckpointError

_ASIDE_PREFIX = ".partial-"

MAX_RECORD_BYTES = 64 << 20


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sync(path: Path) -> None:
    """Make a file's bytes, or a folder's entries, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def files_under(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


@contextmanager
def aside(parent: Path) -> Iterator[Path]:
    """An unused path in `parent`. Whatever is still there at the end, not having been moved into place, is removed."""
    parent.mkdir(parents=True, exist_ok=True)
    path = parent / f"{_ASIDE_PREFIX}{uuid.uuid4().hex}"
    try:
        yield path
    finally:
        _remove(path)


def move_into_place(finished: Path, destination: Path) -> None:
    """Sync a file or a folder that was written aside, and give it its name."""
    for path in [*finished.rglob("*"), finished]:
        sync(path)
    if destination.is_dir():
        discard(destination)
    finished.replace(destination)
    sync(destination.parent)


def write_atomically(path: Path, content: bytes) -> None:
    with aside(path.parent) as partial:
        partial.write_bytes(content)
        move_into_place(partial, path)


def discard(folder: Path) -> None:
    """Rename first, so that a kill never leaves half a folder under a real name."""
    with aside(folder.parent) as doomed:
        folder.replace(doomed)


def sweep(parent: Path) -> None:
    """Remove what a killed process left aside. The caller must be the only writer of `parent`."""
    for path in parent.glob(_ASIDE_PREFIX + "[0-9a-f]" * 32):
        _remove(path)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


class DamageError(Exception):
    """Stored bytes are missing, or are not what they should be."""


def _inside_folder(path: str) -> str:
    parsed = PurePosixPath(path)
    if not parsed.parts or parsed.is_absolute() or ".." in parsed.parts or "\\" in path or "\0" in path:
        raise ValueError("the path leaves its folder")
    return path


RelativePath = Annotated[str, AfterValidator(_inside_folder)]
Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class Frozen(BaseModel):
    """A field's alias is the name that it is stored under."""

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)


class Record(Frozen):
    """A JSON file with a format version. A subclass raises the default of `format` when its layout changes."""

    format: int = Field(default=1, ge=1)

    def to_bytes(self) -> bytes:
        return self.model_dump_json(indent=2).encode() + b"\n"

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.parse(read_small(path), path.name)

    @classmethod
    def parse(cls, content: bytes, name: str) -> Self:
        try:
            values = json.loads(content)
            cls._refuse_newer(values, name)
            return cls.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
            field = ".".join(map(str, problem["loc"]))
            raise DamageError(f"{name} is malformed ({field}: {problem['msg']})") from None
        except (ValueError, RecursionError) as error:
            raise DamageError(f"{name} cannot be read ({error})") from None

    @classmethod
    def _refuse_newer(cls, values: object, name: str) -> None:
        """Not damage: falling back to an older checkpoint would throw good work away."""
        stored = values.get("format") if isinstance(values, dict) else None
        known = cls.model_fields["format"].default
        if isinstance(stored, int) and stored > known:
            raise CheckpointError(
                f"{name} has format {stored}, and this Plimsoll reads up to format {known}.", "Upgrade Plimsoll."
            )


def read_small(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_RECORD_BYTES:
            raise DamageError(f"{path.name} is too large to be one of Plimsoll's")
        return path.read_bytes()
    except FileNotFoundError:
        raise DamageError(f"{path.name} is missing") from None
    except OSError as error:
        raise DamageError(f"{path.name} cannot be read ({error.strerror})") from None


class FileEntry(Frozen):
    size: int = Field(ge=0)
    sha256: Sha256

    @classmethod
    def of(cls, path: Path) -> Self:
        return cls(size=path.stat().st_size, sha256=sha256_of(path))

    def check(self, path: Path) -> None:
        try:
            size = path.stat().st_size
            if size != self.size:
                raise DamageError(f"{path.name} has {size:,} bytes instead of {self.size:,}")
            if sha256_of(path) != self.sha256:
                raise DamageError(f"{path.name} does not match its SHA-256")
        except OSError as error:
            raise DamageError(f"{path.name} cannot be read ({error.strerror})") from None
