"""Plimsoll's own source as one archive, from this installation or from a git commit."""

import io
import subprocess
import tempfile
import tomllib
import zipfile
from collections.abc import Collection
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from plimsoll.errors import InputError
from plimsoll.storage.files import files_under
from plimsoll.version import __version__

_DISTRIBUTION = "plimsoll-trainer"
_PROJECT = "pyproject.toml"
_GIT_FIX = "Give --code a URL that `git clone` takes, and after a # a commit, a tag or a branch."


@dataclass(frozen=True)
class Code:
    archive: bytes
    requirements: list[str]
    origin: str


def installed_code(extras: Collection[str]) -> Code:
    package = Path(__file__).parents[1]
    # An editable installation's metadata is as old as the installation, and its code is as new as the clone.
    is_clone = package.parent.name == "src" and (package.parents[1] / _PROJECT).is_file()
    requirements = _declared(package.parents[1], extras) if is_clone else _recorded(extras)
    return Code(_archive(package), requirements, f"Plimsoll {__version__} as installed")


def code_from_git(source: str, extras: Collection[str]) -> Code:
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
        return Code(_archive(package), _declared(clone, extras), f"Plimsoll at commit {commit}")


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
            if "__pycache__" not in path.parts:
                archive.writestr(zipfile.ZipInfo(path.relative_to(package.parent).as_posix()), path.read_bytes())
    return content.getvalue()


def _git(*words: str) -> str:
    try:
        return subprocess.run(["git", *words], check=True, capture_output=True, text=True).stdout.strip()
    except FileNotFoundError:
        raise InputError("--code needs git, which is not installed.", "Install git, or drop --code.") from None
    except subprocess.CalledProcessError as error:
        raise InputError(f"Cannot get the code: {' '.join(error.stderr.split())}", _GIT_FIX) from None
