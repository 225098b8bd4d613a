"""What Linux says about the memory that is left on this machine."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def available_bytes() -> int:
    """What all processes here may still take together, before the kernel kills one."""
    return min(_table(Path("/proc/meminfo"))["MemAvailable"] * 1024, *_cgroup_room(), 2**62)


def _cgroup_room() -> Iterator[int]:
    """The room under each limit from this process's cgroup up to the root, in either version of the hierarchy."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, limit, usage, prefix = _CGROUP_ROOT, "memory.max", "memory.current", ""
        elif "memory" in controllers.split(","):
            mount, limit, usage, prefix = (
                _CGROUP_ROOT / "memory",
                "memory.limit_in_bytes",
                "memory.usage_in_bytes",
                "total_",
            )
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (mount / part for part in (own, *own.parents)):
            # A container sees only some levels, and an unlimited one says "max".
            with suppress(OSError, ValueError):
                stat = _table(folder / "memory.stat")
                reclaimable = stat.get(f"{prefix}inactive_file", 0) + stat.get(f"{prefix}active_file", 0)
                yield int((folder / limit).read_text()) - int((folder / usage).read_text()) + reclaimable


def _table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in path.read_text().splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}
