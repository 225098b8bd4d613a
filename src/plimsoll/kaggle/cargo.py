"""The files that a session needs from this machine. They travel through the Hub, each under its SHA-256."""

import glob
import os
import re
from pathlib import Path

from plimsoll.config.resolve import model_name
from plimsoll.data.reading.source import is_hub_name
from plimsoll.errors import CheckpointError, InputError
from plimsoll.hub.repo import Repo
from plimsoll.hub.sync import Files, damage_in_repo
from plimsoll.kaggle.branches import claim
from plimsoll.storage.contents import entry_of
from plimsoll.storage.files import DamageError, FileEntry
from plimsoll.store.layout import FINAL, POINTER

INPUTS = "inputs"
"""Where a session finds the files that the settings name."""
_FOLDER = "files"
_FILES_PER_COMMIT = 50


class Cargo:
    def __init__(self) -> None:
        self.inputs: dict[str, FileEntry] = {}
        """By their path in a session's folder."""
        self._contents: dict[FileEntry, Path | bytes] = {}

    def add(self, content: Path | bytes, at: str | None = None) -> FileEntry:
        """`at` is where a session finds it. Without one, it is for the bootstrap to fetch."""
        entry = _describe(content)
        self._contents[entry] = content
        if at is not None:
            self.inputs[at] = entry
        return entry

    def carry(self, source: str, label: str) -> str:
        """Take along a file, a folder or what a glob matches, and give its name in a session. A Hub name stays."""
        # Not resolved, because a link's own name is what tells its format.
        path = Path(os.path.normpath(Path(source).expanduser().absolute()))
        root = next(parent for parent in path.parents if parent.is_dir())
        pattern = glob.escape(path.name) if path.exists() else str(path.relative_to(root))
        files = [*_matches(root, pattern), *_matches(root, f"{pattern}/**")]
        for file in sorted(files):
            self.add(root / file, f"{INPUTS}/{label}/{file}")
        if files:
            return f"{INPUTS}/{label}/{path.relative_to(root)}"
        # `bytes` and `gpt2` have no owner.
        if not path.exists() and (is_hub_name(source) or re.fullmatch(r"[\w-]+", source)):
            return source
        raise InputError(f"There is no file at {source} to take along.", "Give a local path, or a name on the Hub.")

    def carry_model(self, source: str, label: str) -> str:
        folder = Path(source).expanduser()
        if (folder / POINTER).exists():
            raise InputError(
                f"{source} is a whole run, and all its checkpoints would be uploaded.",
                "Give its Hub repo, or an export.",
            )
        # A resume knows a model that has moved by its name, and that of a `final/` is its run's.
        return self.carry(source, f"{label}/{model_name(str(folder))}" if folder.name == FINAL else label)

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self._contents)

    @property
    def has_users_files(self) -> bool:
        return any(isinstance(content, Path) for content in self._contents.values())

    def upload(self, repo: Repo) -> None:
        """Send what the branch lacks, and read everything back."""
        if claim(repo, _FOLDER):
            repo.squash()
        if damaged := self._send(repo, {_path(entry): entry for entry in self._contents}):
            # The Hub takes no bytes for a hash that it believes it has, so the wrong ones must go first.
            if listed := repo.at_head(lambda head: repo.find(damaged, head)):
                repo.commit("Drop damaged files", delete=listed)
                repo.purge({damaged[path].sha256 for path in listed}, rewrite_history=False)
            if damaged := self._send(repo, damaged):
                raise CheckpointError(
                    f"{repo.name} does not give {next(iter(damaged))} back as it was sent.",
                    "Render again, while nothing changes the job's files.",
                )

    def _send(self, repo: Repo, files: Files) -> Files:
        """Returns those that do not verify."""
        stored = repo.at_head(lambda head: repo.files(head, _FOLDER))
        missing = [path for path in files if path not in stored]
        for start in range(0, len(missing), _FILES_PER_COMMIT):
            batch = missing[start : start + _FILES_PER_COMMIT]
            repo.commit("Add a job's files", add={path: self._contents[files[path]] for path in batch})
        return {path: files[path] for path in damage_in_repo(repo, repo.branch, files)}


def download(repo: Repo, inputs: Files, folder: Path) -> None:
    for name, entry in inputs.items():
        try:
            repo.download(_path(entry), repo.branch, folder / name, entry)
        except DamageError as error:
            raise CheckpointError(f"Cannot fetch {name} from {repo.name}: {error}.", "Render again.") from None


def _path(entry: FileEntry) -> str:
    return f"{_FOLDER}/{entry.sha256}"


def _matches(root: Path, pattern: str) -> list[Path]:
    """Unlike `Path.glob`, this leaves hidden files behind, such as `.git` and `.env`."""
    found = map(Path, glob.iglob(pattern, root_dir=root, recursive=True))  # noqa: PTH207
    return [path for path in found if (root / path).is_file()]


def _describe(content: Path | bytes) -> FileEntry:
    if isinstance(content, bytes):
        return entry_of(content)
    try:
        return FileEntry.of(content)
    except OSError as error:
        raise InputError(f"Cannot read {content}: {error.strerror}.", "Check the path and its permissions.") from None
