"""The result of one task, and the folder and the repo that keep one model's results."""

import hashlib
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath

from plimsoll.errors import InputError
from plimsoll.hub.ownership import copy_aside, holds
from plimsoll.hub.repo import Repo
from plimsoll.hub.upload import upload_verified
from plimsoll.release.options import EVALS
from plimsoll.storage.files import DamageError, FileEntry, Frozen, Record, aside, read_small
from plimsoll.storage.ownership import replace_file

log = logging.getLogger(__name__)


class Conditions(Frozen):
    """All that decides a result. One that was measured under the same conditions is not measured again."""

    name: str
    model_sha: str
    content_sha: str | None
    """Of the data, or of the files that define a task. `None` for one of lm-eval's own."""
    precision: str
    seq_len: int | None
    limit: int | None
    num_fewshot: int | None = None
    chat: bool = False

    @property
    def file(self) -> str:
        digest = hashlib.sha256(self.model_dump_json(exclude_defaults=True).encode()).hexdigest()
        return f"{re.sub(r'[^A-Za-z0-9_-]+', '-', self.name).strip('-')[:80]}-{digest[:12]}.json"


class Score(Frozen):
    task: str
    metric: str
    value: float | None
    """`None` if it is not finite."""
    stderr: float | None = None
    shots: int | None = None
    examples: int | None = None

    def __str__(self) -> str:
        value = "not finite" if self.value is None else f"{self.value:,.4f}"
        return value if self.stderr is None else f"{value} ± {self.stderr:,.4f}"


class EvalResult(Record):
    conditions: Conditions
    scores: list[Score]
    seconds: float
    versions: dict[str, str]

    def rows(self) -> Iterator[tuple[str, ...]]:
        """For `HEADINGS`. A group that has figures of its own stands for its members."""
        conditions = self.conditions
        notes = [conditions.precision, *["chat template"] * conditions.chat]
        notes += [f"context {conditions.seq_len:,}"] if conditions.seq_len else []
        notes += [f"first {conditions.limit:,} only"] if conditions.limit else []
        for score in [each for each in self.scores if each.task == conditions.name] or self.scores:
            shots = [] if score.shots is None else [f"{score.shots}-shot"]
            examples = "" if score.examples is None else f"{score.examples:,}"
            yield score.task, score.metric, str(score), examples, ", ".join([*shots, *notes])


HEADINGS = ("Task", "Metric", "Value", "Examples", "Conditions")


def as_table(results: Iterable[EvalResult], escape: Callable[[str], str] = str) -> str:
    """Markdown that also reads well in a terminal."""
    every_row = dict.fromkeys(row for result in results for row in result.rows())
    rows = [[escape(cell) for cell in row] for row in [HEADINGS, *every_row]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


class ResultStore:
    """The results of one checkpoint and its exports. A repo has them under the same names, in `evals/`."""

    def __init__(self, root: Path, origin: str) -> None:
        self.folder = root / origin[:16]
        self._remote = f"{EVALS}/{self.folder.name}"

    def results(self) -> list[EvalResult]:
        return [result for path in sorted(self.folder.glob("*.json")) if (result := self._read(path))]

    def find(self, conditions: Conditions) -> EvalResult | None:
        path = self.folder / conditions.file
        return self._read(path) if path.exists() else None

    def save(self, result: EvalResult) -> None:
        with self._writing():
            replace_file(self.folder / result.conditions.file, result.to_bytes())

    def require_writable(self) -> None:
        with self._writing(), aside(self.folder) as trial:
            trial.touch()

    def pull(self, repo: Repo) -> set[str]:
        """Fetch the results that only the repo has. Gives the names of all that it has."""

        def read_all(head: str) -> dict[str, EvalResult]:
            files = repo.files(head, self._remote).items()
            results = (_intact(repo.name, path, partial(repo.read, path, head, listed)) for path, listed in files)
            return {result.conditions.file: result for result in results if result}

        found = repo.at_head(read_all)
        for result in found.values():
            if self.find(result.conditions) is None:
                self.save(result)
        return set(found)

    def push(self, repo: Repo, names: Iterable[str]) -> None:
        files = {f"{self._remote}/{name}": (self.folder / name, FileEntry.of(self.folder / name)) for name in names}
        listed = repo.at_head(lambda head: repo.find(files, head))
        copy_aside(repo, listed, [name for name in listed if not holds(listed[name], *files[name])])
        upload_verified(repo, "Add evaluation results", files)

    def _read(self, path: Path) -> EvalResult | None:
        return _intact(self.folder, path.name, partial(read_small, path))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            fix = "Check the permissions and the free space, or give another --out."
            raise InputError(f"Cannot save a result in {self.folder}: {error.strerror}.", fix) from None


def _intact(where: object, name: str, read: Callable[[], bytes | None]) -> EvalResult | None:
    try:
        return EvalResult.parse(read() or b"", PurePosixPath(name).name)
    except DamageError as error:
        log.warning("In %s, %s, so it does not count as a result.", where, error)
        return None
