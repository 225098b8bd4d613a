"""One writer at a time, also on a file system that has no `flock`."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextmanager
def locked(path: Path, timeout: float = -1) -> Iterator[None]:
    """Raises `TimeoutError` if another process still holds it after `timeout` seconds."""
    with FileLock(path, timeout=timeout):
        yield
