"""Checks of the paths that a run is given, before anything is read or written."""

from pathlib import Path

from plimsoll.config.resolve import folder_of_run, run_folder
from plimsoll.config.settings import REPEATABLE, Settings, flag
from plimsoll.errors import InputError

_PATHS = ("out", "resume", "cache_dir", "model", "warmstart_from", "continue_from", "tokenizer", "ref_model", "teacher")


def require_usable_paths(given: Settings) -> None:
    """Not that they exist, as some may name a repo, but that they can be looked for."""
    paths = [(name, getattr(given, name)) for name in _PATHS]
    paths += [(name, path) for name in REPEATABLE for path in getattr(given, name) or ()]
    for name, path in paths:
        try:
            Path(path or "").expanduser().exists()
        except RuntimeError:
            raise InputError(f"{flag(name)} {path} is in no user's home.", "For your own, begin it with ~/.") from None
        except OSError as error:
            raise InputError(f"Cannot look for {flag(name)} {path}: {error.strerror}.", "Check the path.") from None
    if given.continue_from is not None:
        _require_place_of_its_own(given, given.continue_from)


def _require_place_of_its_own(given: Settings, earlier: str) -> None:
    if earlier == given.hub_repo or folder_of_run(earlier) == run_folder(given).resolve():
        raise InputError(
            f"--continue-from begins a new run, and that would be kept where {earlier} is.",
            "Give it an --out and a --hub-repo of its own. To go on with the earlier run, drop --continue-from.",
        )
