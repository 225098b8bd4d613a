"""Which files of a folder, a glob or a repo are read. One that may hold rows is never left out on a guess."""

import logging
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal, NamedTuple

from plimsoll.config.units import counted
from plimsoll.data.reading.data_files import KNOWN_FORMATS, DataFile, each_once, format_of, stem_of, suffix_of
from plimsoll.data.reading.splits import ALL, CARD, TRAIN, MissingSplitError, files_of_split, has_configs
from plimsoll.errors import InputError

log = logging.getLogger(__name__)

_ABOUT_THE_DATA = re.compile(
    r"(\.|~\$).*|.*(~|:zone\.identifier)|makefile|requirements\.txt|thumbs\.db|(md5|sha\d+)sums(\.txt)?"
    r"|(train(ing)?[_-])?log(\.txt)?|report\.html"
    r"|([^.]+[_-])?(readme|licen[cs]e)([_-][^.]+)?"
    r"|(readme|licen[cs]e|copying|notice|citation|changelog|contributing)(\.(md|txt|rst))?"
    r"|(config|state|probe|meta|metadata|info|stats|dataset[_-](info|infos|dict|metadata))\.json"
    r"|cache-[0-9a-f]{16}\w*\.arrow",  # What `map` of `datasets` leaves beside the rows that it has read.
    re.IGNORECASE,
)
_WITHOUT_ROWS = re.compile(
    r"\.(png|jpe?g|gif|webp|svg|bmp|tiff?|ico|wav|mp3|flac|ogg|mp4|mov|webm|safetensors|gguf|modelfile"
    r"|py|pyc|ipynb|sh|ya?ml|toml|ini|cfg|bib|cff|log|out|err|[oe]\d+|lock|bak|tmp|md5|sha\d+)"
)

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_FILLERS = frozenset({"data", "dataset", "set", "split", "part", "of"})
_TRAINING = re.compile(r"train(ing)?(set|data)?")
_HELD_OUT = re.compile(
    r"(test[sab]?|testing|val|valid|validat(e|ion)|dev|devtest|evals?|evaluat(e|ion)|holdout|heldout)(set|data)?"
)
_ENDS_HELD_OUT = re.compile(f"(.+?){_HELD_OUT.pattern}")
_NO_TOPIC = re.compile(r"(test|val|valid|validation|holdout|heldout)(set|data)?")
"""Those that a folder of notes does not use in their everyday sense, as it may `dev` or `testing`."""
_SHARD = re.compile(r"data/(?!train|part|shard|chunk|data)\w+-\d{5}-of-\d{5}.*")
"""How `datasets` names the files of a split with any other name."""

Side = Literal["train", "held out", "neither"]


class ChosenFiles(NamedTuple):
    files: list[DataFile]
    held_out: Sequence[DataFile] = ()
    """Those that were left out, unasked, for their names."""


@dataclass(frozen=True)
class FileChoice:
    name: str
    config: str | None
    split: str | None
    is_trained_on: bool
    file_at: Callable[[str], DataFile]
    validated_on: Collection[Hashable] = ()
    """The identities of files whose purpose the user has stated."""
    on_hub: bool = False
    split_version: int = 3

    def among(self, paths: Iterable[str], card: bytes, whatever_the_split: bool = False) -> ChosenFiles:
        candidates = self._candidates(sorted(paths))
        if not any(map(format_of, candidates)):
            self._require_known_formats(candidates)
            return ChosenFiles([])
        if has_configs(card, self.name) or self.config not in (None, "default") or self.split not in (None, TRAIN, ALL):
            chosen = self._files_of_split(candidates, card)
            if not self.is_trained_on and (others := set(candidates) - set(chosen)):
                self._tell_left_out(sorted(others))
        else:
            chosen = candidates if whatever_the_split or self.split == ALL else self._training_files(candidates)
        self._require_known_formats(chosen)
        files = each_once(map(self.file_at, chosen))
        if self.split != ALL:
            self._refuse_twins(files)
            if self.split_version > 2 and not has_configs(card, self.name):
                self._refuse_prose_beside_rows(files)
        if self.split or self.on_hub or has_configs(card, self.name):
            return ChosenFiles(files)
        return ChosenFiles(files, [self.file_at(path) for path in sorted({*candidates} - {*chosen}) if format_of(path)])

    def _candidates(self, paths: list[str]) -> list[str]:
        about = {path for path in paths if _ABOUT_THE_DATA.fullmatch(path.rpartition("/")[2])}
        paths = [path for path in paths if path not in about]
        # Beside a data set's rows, Markdown is its documentation.
        has_documents = self.on_hub and any(format_of(path) not in (None, "text") for path in paths)
        others = {
            path
            for path in paths
            if _WITHOUT_ROWS.fullmatch(suffix_of(path)) or (has_documents and suffix_of(path) == ".md")
        }
        if told := others | {path for path in about if format_of(path) and not path.endswith(CARD)}:
            log.info("%s: no rows are in %s, such as %s.", self.name, counted(len(told), "file"), min(told))
        return [path for path in paths if path not in others]

    def _files_of_split(self, paths: list[str], card: bytes) -> list[str]:
        try:
            return files_of_split(self.name, paths, card, self.config, self.split or TRAIN)
        except MissingSplitError:
            if self.split_version < 3 or self.split not in ("validation", "test") or has_configs(card, self.name):
                raise
            # `datasets` knows fewer names than training leaves out, such as `Valid.csv` and `holdout.csv`.
            train, held, others = _by_side(paths)
            plain = [path for path in held if _is_plain(path, train)] if train or others else []
            if not (chosen := [path for path in plain if _is_a_test(path) == (self.split == "test")]):
                raise
            return chosen

    def _training_files(self, paths: list[str]) -> list[str]:
        train, held, others = _by_side(paths)
        if not (train or self.is_trained_on) or not (held or self.split):
            return paths
        if self.split is None and not self.is_trained_on and self.split_version > 2:
            self._tell_left_out([*train, *others])
            return held
        if self.split is None:
            self._refuse_doubts(train, held, others)
        # Under another name, a file is held out no less.
        barred = {self.file_at(path).identity for path in held}
        chosen = [path for path in train or others if self.file_at(path).identity not in barred]
        if not chosen:
            raise InputError(
                f"{self.name} has nothing to train on: its files are held out by their names, as {held[0]} is.",
                "Choose a split with --data-split, or read every file with --data-split all.",
            )
        if left_out := [*held, *(others if train else [])]:
            self._tell_left_out(left_out)
        return chosen

    def _tell_left_out(self, paths: Sequence[str]) -> None:
        log.info("%s: leaving out %s of other splits, such as %s.", self.name, counted(len(paths), "file"), paths[0])

    def _refuse_doubts(self, train: list[str], held: list[str], others: list[str]) -> None:
        counterparts = set(map(_without_split, train + others))
        unclear = (path for path in held if not (_is_plain(path, train) or _without_split(path) in counterparts))
        doubts = (
            (unclear, "may be a test or validation file, or may just be called so"),
            (others if train else [], f"belongs to no split, and may have the rows of {held[0]} in it"),
        )
        for paths, doubt in doubts:
            if path := next((each for each in paths if self.file_at(each).identity not in self.validated_on), None):
                raise InputError(
                    f"In {self.name}, {path} {doubt}.",
                    "Leave such files out with --data-split train, or read every file with --data-split all, "
                    "or name the files that you mean.",
                )

    def _require_known_formats(self, paths: Sequence[str]) -> None:
        if odd := [path for path in paths if format_of(path) is None]:
            raise InputError(
                f"{self.name} has {counted(len(odd), 'file')} of no known kind, such as {odd[0]}.",
                f"Only {KNOWN_FORMATS} files can be read. {self._narrowing}",
            )

    def _refuse_twins(self, files: Iterable[DataFile]) -> None:
        seen: dict[str, DataFile] = {}
        for file in files:
            if (twin := seen.setdefault(stem_of(file.name), file)) is not file:
                raise InputError(
                    f"{twin.name} and {file.name} may be the same rows in two formats.",
                    f"{self._narrowing} To read both, name each.",
                )

    def _refuse_prose_beside_rows(self, files: Iterable[DataFile]) -> None:
        """Either may be the data: notes lie beside rows, and so does an index beside books."""
        names = {format_of(file.name) == "text": file.name for file in files if file.identity not in self.validated_on}
        if len(names) > 1:
            both = "give --data-split all" if self.on_hub else "give --data for each kind"
            raise InputError(
                f"{self.name} has both plain text, such as {names[True]}, and rows, such as {names[False]}. "
                "One kind may only be about the other.",
                f"{self._narrowing} To read both, {both}.",
            )

    @property
    def _narrowing(self) -> str:
        if self.on_hub:
            return f"Fetch those that you mean: `hf download {self.name} --repo-type dataset --include '*.jsonl'`."
        return "Name those that you mean with a glob, such as 'FOLDER/**/*.jsonl', or move the others away."


def is_held_out_split(name: str) -> bool:
    return bool(_HELD_OUT.fullmatch("".join(_words(name))))


def names_no_split(path: str) -> bool:
    return _side_of(PurePosixPath(path).name) == "neither"


def names_a_held_out_split(pattern: Sequence[str], matches: Iterable[str]) -> bool:
    """In the files' name, or in that of a folder whose files are not divided again. `dev_chat_*` may be a topic."""
    names = [PurePosixPath(path).name for path in matches]
    if any(_TRAINING.fullmatch(word) for name in names for word in _words(name)):
        return False
    is_divided = len(set(map(_side_of, names))) > 1
    return any(_HELD_OUT.fullmatch(word) for part in pattern[-1 if is_divided else 0 :] for word in _words(part))


def _by_side(paths: Sequence[str]) -> list[list[str]]:
    """Those for training, those that are held out, and the others."""
    sides: dict[Side, list[str]] = {"train": [], "held out": [], "neither": []}
    has_train_file = any(_side_of(PurePosixPath(path).name) == "train" for path in paths)
    # Folders that all of them lie in, such as `eval_2024/`, cannot tell one from another.
    shared = set.intersection(*(set(PurePosixPath(path).parent.parts) for path in paths))
    shared = {part for part in shared if has_train_file and _side_of(part) == "held out"}
    stems = {stem_of(path).lower() for path in paths}
    for path in paths:
        side = _side_of("/".join(part for part in path.split("/") if part not in shared))
        sides["held out" if _has_training_twin(path, stems) else side].append(path)
    return list(sides.values())


def _is_a_test(path: str) -> bool:
    return any(word.startswith("test") for word in _words(path))


def _has_training_twin(path: str, stems: Collection[str]) -> bool:
    """As `mytest` has in `mytrain`, and `train_val` in `train`. Their own words do not tell."""
    if not (match := _ENDS_HELD_OUT.fullmatch(stem_of(path).lower())):
        return False
    rest = match[1].rstrip("_-. ")
    return f"{match[1]}train" in stems or (rest in stems and _side_of(rest) == "train")


def _side_of(path: str) -> Side:
    """A folder or a file that is called just `test` decides. Otherwise the last name that tells does."""
    if _has_name(path, _HELD_OUT):
        return "held out"
    for words in reversed(_names(path)):
        trains, holds_out = (any(map(pattern.fullmatch, words)) for pattern in (_TRAINING, _HELD_OUT))
        if trains != holds_out:
            return "train" if trains else "held out"
    return "held out" if _SHARD.fullmatch(path) else "neither"


def _is_plain(path: str, train: Sequence[str]) -> bool:
    """Whether its name shows beyond doubt that it is held out. Those of `blood-test.csv` and `dev/notes.md` do not.

    Nor does that of `train/unit_test_writing.jsonl`, where only the folder makes the others training files.
    """
    is_prose, is_in_train = format_of(path) == "text", _has_name(path, _TRAINING)
    beside_train = any(_side_of(PurePosixPath(each).name) == "train" for each in train) if is_in_train else bool(train)
    return _has_name(path, _NO_TOPIC if is_prose else _HELD_OUT) or (beside_train and not is_prose)


def _has_name(path: str, word: re.Pattern[str]) -> bool:
    return any(len(words) == 1 and word.fullmatch(words[0]) for words in _names(path))


def _without_split(path: str) -> tuple[str, ...]:
    return tuple(word for word in _words(path) if not (_TRAINING.fullmatch(word) or _HELD_OUT.fullmatch(word)))


def _names(path: str) -> list[list[str]]:
    """The words of each folder on the way, and of the file."""
    return [_words(part) for part in PurePosixPath(stem_of(path)).parts]


def _words(name: str) -> list[str]:
    words = " ".join(_WORD.findall(name)).lower().replace("held out", "heldout").replace("hold out", "holdout")
    return [word for word in words.split() if word not in _FILLERS]
