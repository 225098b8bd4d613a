"""What a session needs from this machine: its inputs, and Plimsoll's source. Each is on the Hub under its SHA-256."""

import glob
import io
import logging
import os
import re
import subprocess
import tempfile
import tomllib
import zipfile
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from plimsoll.config.resolve import model_name
from plimsoll.data.reading.data_files import LocalFile, each_once
from plimsoll.data.reading.folders import files_matching, without_outputs
from plimsoll.data.reading.source import is_hub_name
from plimsoll.errors import CheckpointError, InputError
from plimsoll.hub.credentials import is_credential, require_no_secret
from plimsoll.hub.repo import Repo
from plimsoll.hub.upload import upload_verified
from plimsoll.storage.contents import Files, entry_of
from plimsoll.storage.files import DamageError, FileEntry, files_under
from plimsoll.store.exports import model_files
from plimsoll.store.layout import FINAL, POINTER
from plimsoll.version import __version__

log = logging.getLogger(__name__)

FILES_BRANCH = "kaggle-files"
"""`main` is left to the job, and keeps the layout of a run's folder."""
INPUTS = "inputs"
"""Where a session finds the files that the settings name."""
SCRIPTS = "script"
_FOLDER = "files"

_DISTRIBUTION = "plimsoll-trainer"
_SOURCE_SUFFIXES = (".py", ".html", ".typed")
_PROJECT = "pyproject.toml"
_GIT_FIX = "Give --code a URL that `git clone` takes, and after a # a commit, a tag or a branch."


class Bundle:
    def __init__(self) -> None:
        self.inputs: dict[str, FileEntry] = {}
        """By their path in a session's folder."""
        self._contents: dict[FileEntry, Path | bytes] = {}

    def add(self, content: Path | bytes, at: str | None = None) -> FileEntry:
        """`at` is where a session finds it. Without one, it is for the bootstrap to fetch."""
        entry = _describe(content)
        require_no_secret(content, content if isinstance(content, Path) else at or "The job")
        self._contents[entry] = content
        if at is not None:
            self.inputs[at] = entry
        return entry

    def include(self, source: str, label: str, choose: Callable[[Path], list[str]] | None = None) -> str:
        """Take along a file, a folder or what a glob matches, and give its name in a session. A Hub name stays.

        `choose` names the files to take of a folder.
        """
        path, root = _path_and_root(source)
        pattern = glob.escape(path.name) if path.exists() else str(path.relative_to(root))
        if choose and path.is_dir():
            files = [Path(path.name, name) for name in choose(path)]
        elif path.is_file():
            files = [Path(path.name)]
        else:
            found = map(str, [*_matches(root, pattern), *_matches(root, f"{pattern}/**")])
            files = _without_credentials(root, _without_outputs(root, path, found))
        for file in sorted(files):
            self.add(root / file, f"{INPUTS}/{label}/{file}")
        if files:
            return f"{INPUTS}/{label}/{path.relative_to(root)}"
        # `bytes` and `gpt2` have no owner.
        if not path.exists() and (is_hub_name(source) or re.fullmatch(r"[\w-]+", source)):
            return source
        raise InputError(f"There is no file at {source} to take along.", "Give a local path, or a name on the Hub.")

    def include_together(self, sources: Collection[str], label: str) -> dict[str, str]:
        """Laid out as they are here, so that a file which two of them name is one file in a session too."""
        roots = {each: _path_and_root(each)[1] for each in sources if not is_hub_name(each)}
        top = os.path.commonpath(list(roots.values()) or [Path()])
        labels = {each: Path(label, root.relative_to(top)).as_posix() for each, root in roots.items()}
        return {each: self.include(each, labels.get(each, label)) for each in sources}

    def include_model(self, source: str, label: str) -> str:
        folder = Path(source).expanduser()
        if (folder / POINTER).exists():
            raise InputError(
                f"{source} is a whole run, and all its checkpoints would be uploaded.",
                "Give its Hub repo, or an export.",
            )
        # A resume knows a model that has moved by its name, and that of a `final/` is its run's.
        place = f"{label}/{model_name(str(folder))}" if folder.name == FINAL else label
        return self.include(source, place, model_files)

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self._contents)

    @property
    def has_users_files(self) -> bool:
        """A script does not count: with --public, it is what the user means."""
        return any(
            isinstance(self._contents[e], Path) and not at.startswith(f"{SCRIPTS}/") for at, e in self.inputs.items()
        )

    def upload(self, repo: Repo) -> None:
        """Send what the branch lacks, and read everything back."""
        if repo.claim_branch(_FOLDER):
            repo.squash()
        files = {_path(entry): (content, entry) for entry, content in self._contents.items()}
        stored = repo.at_head(lambda head: repo.files(head, _FOLDER))
        upload_verified(repo, "Add a job's files", files, present=stored, in_batches=True)


def download_inputs(repo_name: str, inputs: Files, folder: Path) -> None:
    repo = Repo(repo_name, branch=FILES_BRANCH)
    for name, entry in inputs.items():
        try:
            repo.download(_path(entry), repo.branch, folder / name, entry)
        except DamageError as error:
            raise CheckpointError(f"Cannot fetch {name} from {repo.name}: {error}.", "Render again.") from None


def _path(entry: FileEntry) -> str:
    return f"{_FOLDER}/{entry.sha256}"


def _path_and_root(source: str) -> tuple[Path, Path]:
    # Not resolved, because a link's own name is what tells its format.
    path = Path(os.path.normpath(Path(source).expanduser().absolute()))
    return path, next(parent for parent in path.parents if parent.is_dir())


def _without_outputs(root: Path, source: Path, files: Iterable[str]) -> list[Path]:
    """A run or a cache within the data is not read, so it is not sent. A mix is sent when it is the source."""
    top = source if source.is_dir() else root
    kept = without_outputs(top, [(root / file).relative_to(top).as_posix() for file in files], ())
    return [(top / file).relative_to(root) for file in kept]


def _matches(root: Path, pattern: str) -> list[Path]:
    """Hidden files stay behind, such as `.git` and `.env`. So does a second name, which would become a copy."""
    found = each_once(LocalFile(root / each) for each in files_matching(root, Path(pattern).parts))
    return [Path(file.name).relative_to(root) for file in found]


def _without_credentials(root: Path, files: list[Path]) -> list[Path]:
    if credentials := [file for file in files if is_credential(root / file)]:
        log.info("Left out, as credentials: %s.", ", ".join(map(str, credentials)))
    return [file for file in files if file not in credentials]


def _describe(content: Path | bytes) -> FileEntry:
    if isinstance(content, bytes):
        return entry_of(content)
    try:
        return FileEntry.of(content)
    except OSError as error:
        raise InputError(f"Cannot read {content}: {error.strerror}.", "Check the path and its permissions.") from None


@dataclass(frozen=True)
class SourceArchive:
    archive: bytes
    requirements: list[str]
    origin: str


def installed_code(extras: Collection[str]) -> SourceArchive:
    package = Path(__file__).parents[1]
    # An editable installation's metadata is as old as the installation, and its code is as new as the clone.
    is_clone = package.parent.name == "src" and (package.parents[1] / _PROJECT).is_file()
    requirements = _declared(package.parents[1], extras) if is_clone else _recorded(extras)
    return SourceArchive(_archive(package), requirements, f"Plimsoll {__version__} as installed")


def code_from_git(source: str, extras: Collection[str]) -> SourceArchive:
    """`source` is `URL` or `URL#REVISION`. It is cloned here, so the repository may be private."""
    url, _, revision = source.partition("#")
    with tempfile.TemporaryDirectory() as name:
        clone = Path(name)
        _git("clone", "--quiet", "--no-checkout", "--", url, name)
        _git("-C", name, "checkout", "--quiet", revision or "HEAD", "--")
        commit = _git("-C", name, "rev-parse", "HEAD")
        package = clone / "src" / "plimsoll"
        if not (package / "kaggle" / "session.py").is_file():
            raise InputError(f"Commit {commit} is not a Plimsoll that can run a Kaggle session.", _GIT_FIX)
        # The URL may hold a password, so it is not recorded.
        return SourceArchive(_archive(package), _declared(clone, extras), f"Plimsoll at commit {commit}")


def _declared(clone: Path, extras: Collection[str]) -> list[str]:
    project = tomllib.loads((clone / _PROJECT).read_text())["project"]
    if unknown := set(extras) - project["optional-dependencies"].keys():
        raise InputError(f"The job needs the extra `{min(unknown)}`, which this code lacks.", "Use a newer Plimsoll.")
    return [*project["dependencies"], *(each for extra in extras for each in project["optional-dependencies"][extra])]


def _recorded(extras: Collection[str]) -> list[str]:
    requirements = []
    for requirement in map(Requirement, metadata.requires(_DISTRIBUTION) or ()):
        if requirement.marker is None or any(requirement.marker.evaluate({"extra": extra}) for extra in extras):
            requirement.marker = None
            requirements.append(str(requirement))
    return requirements


def _archive(package: Path) -> bytes:
    """The same source gives the same bytes: there are no times, modes or compressor in it."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for path in files_under(package):
            if path.suffix in _SOURCE_SUFFIXES:
                archive.writestr(zipfile.ZipInfo(path.relative_to(package.parent).as_posix()), path.read_bytes())
    return content.getvalue()


def _git(*words: str) -> str:
    try:
        return subprocess.run(["git", *words], check=True, capture_output=True, text=True).stdout.strip()
    except FileNotFoundError:
        raise InputError("--code needs git, which is not installed.", "Install git, or drop --code.") from None
    except subprocess.CalledProcessError as error:
        raise InputError(f"Cannot get the code: {' '.join(error.stderr.split())}", _GIT_FIX) from None
