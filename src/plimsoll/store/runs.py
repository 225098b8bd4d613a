"""From what a user calls a run to its store."""

from pathlib import Path
from typing import Any

from plimsoll.config.settings import repo_name
from plimsoll.errors import InputError
from plimsoll.store.base import Store
from plimsoll.store.local import LocalStore

# Somebody is waiting for the answer.
_PATIENCE_SECONDS = 30.0


def open_store(where: str | Path, patience: float = _PATIENCE_SECONDS) -> Store[Any]:
    """A folder if there is one of that name, or else a Hub repo."""
    folder = Path(where).expanduser()
    if folder.is_dir():
        return LocalStore(folder)
    if folder.parent != Path() and folder.parent.is_dir():
        raise InputError(
            f"There is no folder {where}.", f"For the Hub repo of that name, run this outside {Path.cwd()}."
        )
    try:
        repo_name(str(where))
    except ValueError:
        raise InputError(
            f"{where} is neither a folder nor the name of a Hub repo.", "Give a run's --out, or its OWNER/NAME."
        ) from None
    # Imported late, because it takes longer than all else that a folder needs.
    from plimsoll.store.remote import HubStore

    return HubStore(str(where), patience)
