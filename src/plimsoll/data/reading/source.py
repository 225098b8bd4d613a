"""The one reader behind training and corpus building: a source's files, its examples, and its fingerprint."""

import ast
import glob
import hashlib
import json
import math
import re
import sysconfig
from collections.abc import Callable, Collection, Generator, Hashable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

from plimsoll.config.given_rows import names_rows
from plimsoll.config.settings import UTF8, Settings
from plimsoll.data.reading import folders, selection_v1
from plimsoll.data.reading.data_files import KNOWN_FORMATS, DataFile, LocalFile, format_of, given_rows, suffix_of
from plimsoll.data.reading.reader import Reader
from plimsoll.data.reading.rows import (
    BrokenRows,
    EveryField,
    Example,
    FieldNames,
    IgnoringMedia,
    MindingSplits,
    PromptFormat,
    RowError,
    RowLocation,
    ends_a_row,
    feedback_for,
)
from plimsoll.data.reading.selection import ChosenFiles, FileChoice, names_a_held_out_split, names_no_split
from plimsoll.data.reading.splits import ALL, CARD, TRAIN
from plimsoll.errors import InputError
from plimsoll.storage.files import write_atomically

_FILES_ASKED = 64
_REPO_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_COMMIT = re.compile("[0-9a-f]{40}")
_GIVE_DATA = f"Give {KNOWN_FORMATS} files, or a data set on the Hub as OWNER/NAME."

_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_SHORTEST = 60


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
    patience: float = 600
    """The seconds for which a request to the Hub is retried."""
    encoding: str | None = UTF8
    """`None` only for a run that was stored before there was --encoding."""
    is_trained_on: bool = True
    """If so, a folder or a glob does not take in test and validation files."""
    split_version: int = 4
    out: Path | None = None
    cache: Path | None = None
    """The command's own folders, in which nothing is data."""
    max_rows: int | str | None = None
    """How many of its first rows are read: a number, or a percentage such as `20%`."""

    @classmethod
    def of(cls, name: str, settings: Settings) -> Self:
        choice = FieldNames if settings.split_version > 1 else IgnoringMedia
        fields = choice(settings.text_field, settings.prompt_field, settings.response_field, feedback_for(settings))
        where = (name, settings.data_config, settings.data_split, settings.data_revision)
        manner = cls(*where, fields, settings.skip_broken_rows, encoding=settings.encoding)
        manner = replace(manner, max_rows=settings.max_rows)
        return replace(manner, patience=settings.hub_patience, split_version=settings.split_version)

    @property
    def may_have_splits(self) -> bool:
        return is_hub_name(self.name) or Path(self.name).expanduser().is_dir()


@dataclass(frozen=True)
class Listing:
    """A source with its files found, of which there is at least one."""

    source: Source
    files: list[DataFile]
    held_out: Sequence[DataFile] = ()
    """Local files that were left out, unasked, for their names."""
    joins: Sequence[tuple[str, frozenset[Hashable]]] = ()
    """If it is several sources: the name of each, and the identities of the files that no earlier one has."""

    @classmethod
    def of(cls, source: Source, validated_on: Collection[Hashable] = ()) -> Self:
        """`validated_on` has the identities of files that need no other sign of being held out."""
        if source.revision is not None and not is_hub_name(source.name):
            raise InputError(f"{source.name} is not on the Hub, so it has no revisions.", "Drop --data-revision.")
        files, held_out = (_hub_files if is_hub_name(source.name) else _local_files)(source, validated_on)
        if not files:
            problem = "has no data files" if source.may_have_splits else "matches no data file"
            raise InputError(f"{source.name} {problem}.", _GIVE_DATA)
        return cls(source, files, held_out)

    @cached_property
    def by_source(self) -> list["Listing"]:
        """Among several, one may have no file."""
        return [
            Listing(replace(self.source, name=name), [file for file in self.files if file.identity in own])
            for name, own in self.joins
        ] or [self]

    def packed(self, is_packed: bool) -> Self:
        """Plain text that is not packed has to be cut into rows somewhere, and its lines are the place."""
        return replace(self, source=replace(self.source, by_line=not is_packed))

    def open(self, file: DataFile) -> Reader:
        source, marked = self.source, self.marked_rows(file)
        fields = source.fields if marked == "read" else MindingSplits(**asdict(source.fields))
        encoding = UTF8 if names_rows(file.name) else source.encoding
        manner = (source.by_line, encoding, source.skip_broken, source.split_version)
        return Reader(file, fields, *manner, drops_held_out=marked == "dropped")

    def marked_rows(self, file: DataFile) -> Literal["read", "dropped", "refused"]:
        """What becomes of rows whose `split` says that they are held out. A split in the file's name comes first."""
        source = self.source
        is_for_training = source.is_trained_on and not isinstance(source.fields, EveryField)
        if not (is_for_training and source.split_version > 2 and names_no_split(file.name)):
            return "read"
        return "refused" if source.split is None else "dropped" if source.split == TRAIN else "read"

    def examples(self, broken: BrokenRows | None = None) -> Generator[tuple[RowLocation, Example], None, None]:
        """Of each source in turn. Nothing is asked of a reader once its source has given --max-rows."""
        broken = broken or BrokenRows(self.source.skip_broken)
        for listing in self.by_source:
            left = listing._most_rows
            with closing(listing._all_examples(broken)) as examples:
                while left and (row := next(examples, None)):
                    yield row
                    left -= ends_a_row(row[1])

    @cached_property
    def _most_rows(self) -> float:
        """A percentage takes a pass to count them, and is rounded as `datasets` rounds it."""
        if not isinstance(limit := self.source.max_rows, str):
            return limit or math.inf
        rows = sum(ends_a_row(example) for _, example in self._all_examples(BrokenRows(skip=True)))
        return max(1, round(float(limit.removesuffix("%")) * rows / 100))

    def _all_examples(self, broken: BrokenRows) -> Generator[tuple[RowLocation, Example], None, None]:
        for file in self.files:
            with closing(self.open(file)) as reader:
                for origin, example in reader.examples():
                    if isinstance(example, RowError):
                        broken.add(origin, example)
                    else:
                        yield origin, example

    @cached_property
    def first(self) -> Example:
        broken = BrokenRows(self.source.skip_broken)
        with closing(self._all_examples(broken)) as examples:
            for _, example in examples:
                return example
        problem = f"has only broken rows. The first is {broken.first}" if broken.count else "has no rows"
        raise InputError(f"{self.source.name} {problem}.", "Check that it is the right data.")

    @cached_property
    def firsts(self) -> list[Example]:
        """Of each source, and of the first local files, so that their order does not decide what a run is."""
        local = [file for file in self.files[1:] if isinstance(file, LocalFile)][:_FILES_ASKED]
        rows = []
        for part in (self, *self.by_source[1:], *(Listing(self.source, [file]) for file in local)):
            # An empty one does no harm, and a broken one is reported when it is read.
            with suppress(InputError):
                rows.append(part.first)
        return rows

    @property
    def has_chats(self) -> bool:
        return any(PromptFormat.of(row).kind == "chat" for row in self.firsts)

    def fingerprint(self, streamed: bool = False) -> str:
        """A stream's covers only the size and the two ends of a local file.

        Nor does it cover the encoding, which may be named once a late row has stopped the run. The pool's hash does.
        """
        is_start = isinstance(self.source.max_rows, int)
        content = [(format_of(file.name), file.digest(quickly=streamed or is_start)) for file in self.files]
        manner: list[object] = [self.source.fields.names, self.source.by_line]
        # The default adds nothing, so that the hashes in stored mixes and results hold.
        manner += [] if streamed or self.source.encoding == UTF8 else [self.source.encoding]
        manner += [self.source.max_rows] if self.source.max_rows else []
        manner += [each._sha_of_rows() for each in self.by_source if is_start and not is_hub_name(each.source.name)]
        return hashlib.sha256(json.dumps([content, manner]).encode()).hexdigest()

    def _sha_of_rows(self) -> str:
        """Hashing the files would read all that --max-rows is there to spare."""
        digest, broken = hashlib.sha256(), BrokenRows(self.source.skip_broken)
        for origin, example in self.examples(broken):
            digest.update(ascii((origin.line, example, broken.count)).encode())
        return digest.hexdigest()


def pinned(source: Source) -> Source:
    """With a commit for its revision, if it is on the Hub, so that it cannot change while it is read."""
    if not is_hub_name(source.name) or _COMMIT.fullmatch(source.revision or ""):
        return source
    from plimsoll.data.reading.hub import commit_of

    return replace(source, revision=commit_of(source.name, source.revision, source.patience))


def is_hub_name(name: str) -> bool:
    """A name with a data file's extension, or within a folder that exists, is a path even if it is mistyped."""
    return bool(_REPO_NAME.fullmatch(name)) and format_of(name) is None and not Path(name).parent.exists()


def _hub_files(source: Source, validated_on: Collection[Hashable]) -> ChosenFiles:
    # Imported here, since local files have no need of the Hub's client.
    from plimsoll.data.reading.hub import hub_files

    name, config, split = source.name, source.config, source.split
    files, card = hub_files(name, source.revision, source.patience)
    if source.split_version == 1:
        return ChosenFiles([files[path] for path in selection_v1.of_repo(name, files, card, config, split)])
    return _choice(source, files.__getitem__, validated_on).among(files, card)


def _choice(source: Source, file_at: Callable[[str], DataFile], validated_on: Collection[Hashable]) -> FileChoice:
    wanted = (source.name, source.config, source.split, source.is_trained_on)
    return FileChoice(*wanted, file_at, validated_on, is_hub_name(source.name), source.split_version)


def _local_files(source: Source, validated_on: Collection[Hashable]) -> ChosenFiles:
    name, config, split = source.name, source.config, source.split
    path = Path(name).expanduser()
    if not path.is_dir() and (config is not None or split not in (None, TRAIN, ALL)):
        raise InputError(
            f"{name} is not a folder or a data set, so it has no config or split.",
            "Drop --data-config and --data-split.",
        )
    if names_rows(name):
        return ChosenFiles([given_rows(name, source.cache)])
    if path.exists() and not path.is_dir():
        _require_known_format(path)
        return ChosenFiles([LocalFile(path)])
    if not (path.is_dir() or glob.has_magic(name)):
        raise InputError(f"{name} is not a file or a folder here.", _GIVE_DATA)
    root, pattern = folders.root_and_pattern(path)
    paths = _paths_in(root, pattern, source)
    card = b""
    if path.is_dir() and CARD in paths:
        with LocalFile(path / CARD).open() as file:
            card = file.read()
    if source.split_version == 1:
        old = selection_v1
        paths = old.of_folder(name, paths, card, config, split) if path.is_dir() else old.of_glob(paths)
        return ChosenFiles([LocalFile(root / each) for each in paths])
    # A glob that spells out `test`, or is not for training, means all that it matches.
    is_meant = not path.is_dir() and (names_a_held_out_split(pattern, paths) or not source.is_trained_on)
    return _choice(source, lambda each: LocalFile(root / each), validated_on).among(paths, card, is_meant)


def _paths_in(root: Path, pattern: tuple[str, ...], source: Source) -> list[str]:
    if source.split_version == 1:
        return folders.without_outputs(root, selection_v1.matching(root, pattern), ())
    paths = folders.files_matching(root, pattern)
    if source.out is not None:
        folders.require_no_data_in(source.out, root, paths)
    return folders.without_outputs(root, paths, [each for each in (source.out, source.cache) if each is not None])


def _require_known_format(path: Path) -> None:
    suffix = suffix_of(path.name)
    if suffix and format_of(path.name) is None:
        advice = dict.fromkeys((".xls", ".xlsb", ".ods", ".numbers"), "Save it as .xlsx or CSV.")
        advice |= dict.fromkeys((".zip", ".tar"), "Unpack it.")
        raise InputError(
            f"Cannot read {path}: {suffix} is not a known kind of data file.",
            advice.get(suffix, f"Give a file of {KNOWN_FORMATS}. Name it .txt if it is plain text."),
        )


def builtin_text(cache: Path) -> Path:
    """The demo's data, written on first use: the docstrings of the standard library, which every machine has."""
    path = cache / f"python-{sysconfig.get_python_version()}-docstrings.jsonl"
    if not path.exists():
        rows = "".join(json.dumps({"text": text}) + "\n" for text in _docstrings())
        if not rows:
            raise InputError("This Python has no source files to take the demo's text from.", "Give --data FILE.")
        write_atomically(path, rows.encode())
    return path


def _docstrings() -> Iterator[str]:
    """Parsed, not imported: some modules do things when they are imported."""
    for source in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(source.read_bytes())):
            text = ast.get_docstring(node) if isinstance(node, _DOCUMENTED) else None
            if text and len(text) >= _SHORTEST and text.isascii():
                yield " ".join(text.split())
