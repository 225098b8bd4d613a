"""Whether a run's folder is the one that pushes to its Hub repo, or a copy, by the `start` lines of its launches."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from plimsoll.store.logs import read_events


@dataclass(frozen=True)
class FolderPlace:
    """A folder keeps its inode when it is renamed, and its path when it is restored or mounted again."""

    inode: int | str
    path_sha: str
    """Hashed, since a `start` line goes to the Hub."""
    starts: list[dict[str, Any]]

    @classmethod
    def of(cls, folder: Path) -> Self:
        path_sha = hashlib.sha256(bytes(folder.resolve())).hexdigest()[:16]
        # Some network file systems number no files.
        return cls(folder.stat().st_ino or path_sha, path_sha, list(read_events(folder, "start")))

    @property
    def is_copy(self) -> bool:
        earlier = {start.get("inode") for start in self.starts} - {None}
        return bool(earlier) and self.inode not in earlier

    @property
    def is_copy_elsewhere(self) -> bool:
        return self.is_copy and all(start.get("path_sha") != self.path_sha for start in self.starts)

    def has_lost_repo(self, starts_on_hub: Iterable[dict[str, Any]]) -> bool:
        """To a copy of it, since its own last launch."""
        unknown = (start for start in starts_on_hub if start not in self.starts)
        return any(start.get("is_copy") and start.get("path_sha") != self.path_sha for start in unknown)
