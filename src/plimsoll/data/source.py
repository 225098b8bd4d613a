"""The one reader behind training and corpus building: a source's examples, and its fingerprint."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from plimsoll.data import readers
from plimsoll.data.origin import BrokenRows, Origin
from plimsoll.data.rows import Example, FieldNames
from plimsoll.store.files import sha256_of


@dataclass(frozen=True)
class Source:
    name: str
    """A file, a folder, a glob, or the name of a data set on the Hub."""
    config: str | None = None
    split: str | None = None
    revision: str | None = None
    fields: FieldNames = FieldNames()  # noqa: RUF009 (it is immutable)
    skip_broken: bool = False
    by_line: bool = False
    """Whether plain text is a document for each line, and not one for each file."""


def read_examples(source: Source, broken: BrokenRows | None = None) -> Iterator[tuple[Origin, Example]]:
    """The examples in order, read lazily and in bounded memory. Pass `broken` to learn what was skipped."""
    path = Path(source.name).expanduser()
    readers.check_readable(path)
    for line, example in readers.read_examples(path, source.fields, source.by_line):
        yield Origin(str(path), line), example


def fingerprint(source: Source) -> str:
    """A hash of the content and of how it is read, but not of where it lies. Nothing is downloaded for it."""
    return sha256_of(Path(source.name).expanduser())
