"""What the workers of one launch leave for their restarts, for each other, and for the launcher."""

import json
import os
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from plimsoll.storage.files import write_atomically
from plimsoll.storage.locks import locked
from plimsoll.training.callers import Caller

NOTES_VARIABLE = "PLIMSOLL_LAUNCH_NOTES"
SHARED_NOTES_VARIABLE = "PLIMSOLL_SHARED_NOTES"


class Notes:
    """JSON values by name. Without a folder there can be no restart, and they live in memory."""

    def __init__(self, folder: Path | None = None, shared: Path | None = None) -> None:
        self._folder = folder
        self._in_memory: dict[str, Any] = {}
        self.shared: Notes = self if shared is None else Notes(shared)
        """Those of all nodes. They are written with `first`: on NFS, a file that is replaced fails its readers."""
        self.caller: Caller | None = None
        """Who is to hear of each step from this process."""

    def lock(self, name: str = "first") -> AbstractContextManager[None]:
        return nullcontext() if self._folder is None else locked(self._folder / f"{name}.lock")

    def get(self, name: str) -> Any:
        if self._folder is None:
            return self._in_memory.get(name)
        path = self._folder / f"{name}.json"
        # NFS remembers for up to a minute that a name was missing, but asks its server when a folder is opened.
        return json.loads(path.read_bytes()) if path in self._folder.iterdir() else None

    def put(self, name: str, value: Any) -> None:
        if self._folder is None:
            self._in_memory[name] = value
        else:
            write_atomically(self._folder / f"{name}.json", json.dumps(value, default=str).encode())

    def first(self, name: str, value: Any) -> Any:
        """The value that was offered first, by any worker of any attempt."""
        with self.lock():
            if self.get(name) is None:
                self.put(name, value)
            return self.get(name)


def has_launcher() -> bool:
    """Whether `plimsoll train` started this process, and not the user's own torchrun."""
    return NOTES_VARIABLE in os.environ


def notes_of_launcher(folder: str) -> Notes:
    shared = os.environ.get(SHARED_NOTES_VARIABLE)
    return Notes(Path(folder), None if shared is None else Path(shared))


def notes_of_this_launch() -> Notes:
    if has_launcher():
        return notes_of_launcher(os.environ[NOTES_VARIABLE])
    # torchrun makes a folder for each launch on each node, with `attempt_N/RANK/error.json` in it.
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    if len(error_file.parents) > 2 and error_file.parents[1].name.startswith("attempt_"):
        return Notes(error_file.parents[2])
    return Notes()
