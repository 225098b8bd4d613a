"""One writer at a time, also on a file system that has no `flock`, as Lustre and NFS are often mounted."""

import errno
import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, SoftFileLease

_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
# A holder renews it from a thread. One that was killed on another machine is replaced after this long.
_LEASE_SECONDS = 60.0


@contextmanager
def locked(path: Path, timeout: float = -1) -> Iterator[None]:
    """Raises `TimeoutError` if another process still holds it after `timeout` seconds."""
    if _has_flock(path):
        lock: FileLock | SoftFileLease = FileLock(path, timeout=timeout)
    else:
        # Under another name: FileLock leaves its file behind, and its own fallback takes that for a holder.
        patience = timeout if timeout < 0 else timeout + 1.5 * _LEASE_SECONDS
        lock = SoftFileLease(f"{path}.lease", lease_duration=_LEASE_SECONDS, timeout=patience)
    with lock:
        yield


def _has_flock(path: Path) -> bool:
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_UN)
        except OSError as error:
            if error.errno in _NO_FLOCK:
                return False
            raise
    return True
