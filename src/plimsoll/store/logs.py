"""A run's two logs.

`metrics.jsonl` is kept in immutable segments too, from which any resume can rebuild it. `events.jsonl` says when the
run was launched, saved, pushed, pruned and rolled back, and has what is no step's metric: the validation before step 1,
and the replies to --sample-prompt. It is for reports, and tells a launch what earlier ones have spent of the Hub's
commits, and which checkpoints they gave up. A run resumes without it.
"""

import hashlib
import json
import logging
import re
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from plimsoll.storage.files import MAX_RECORD_BYTES, DamageError, FileEntry, aside, move_into_place, write_atomically
from plimsoll.storage.ownership import set_aside
from plimsoll.store.layout import EVENTS, METRICS, SEGMENTS

log = logging.getLogger(__name__)

_OF_A_STEP = re.compile(rb'\{"step": \d+, .*"batch_sha": .*\}\n|\{"step[^}\n]*|\s*')

EventName = Literal[
    "start", "checkpoint", "commits", "push", "give_up", "prune", "rollback", "diverge", "validation", "sample"
]


class MetricsLog:
    """The segments of metrics.jsonl. It only reads the lines that each step has appended."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._path = root / METRICS
        self._segments: dict[str, FileEntry] = {}

    def rewind(self, step: int, segments: Mapping[str, FileEntry], origin: Path) -> None:
        """Make the log end at `step`, from the `segments` that a checkpoint of the run in `origin` names."""
        target = self._path.resolve()
        with aside(target.parent) as partial:
            try:
                _join(partial, {origin / name: entry for name, entry in segments.items()})
                self._segments = dict(segments) if origin.samefile(self._root) else {}
            except DamageError as error:
                lines = _salvage(origin / METRICS, partial, step)
                self._segments = {}
                log.warning("The metrics segment %s; %s keeps %d of %d steps.", error, METRICS, lines, step)
            if (added := users_lines(target)) and added - users_lines(partial):
                set_aside(target.parent, [target.name])
            move_into_place(partial, target)

    def seal(self) -> dict[str, FileEntry]:
        """Put all lines so far into segments, and name them.

        A new segment swallows earlier ones that are under twice its size, so a manifest names O(log steps) of them.
        """
        segments = dict(self._segments)
        start, end = sum(entry.size for entry in segments.values()), self._path.stat().st_size
        while segments and next(reversed(segments.values())).size < 2 * (end - start):
            start -= segments.popitem()[1].size
        if start < end:
            with self._path.open("rb") as file:
                file.seek(start)
                content = file.read()
            sha256 = hashlib.sha256(content).hexdigest()
            name = f"{SEGMENTS}/{start:012d}-{sha256[:16]}.jsonl"
            write_atomically(self._root / name, content)
            segments[name] = FileEntry(size=len(content), sha256=sha256)
        self._segments = segments
        return dict(segments)


def users_lines(metrics: Path) -> set[bytes]:
    """Those that no step has written, not even in part before a kill."""
    with suppress(FileNotFoundError), metrics.open("rb") as lines:
        return {line for line in lines if not _OF_A_STEP.fullmatch(line)}
    return set()


def _join(destination: Path, segments: Mapping[Path, FileEntry]) -> None:
    with destination.open("wb") as joined:
        for path, entry in segments.items():
            entry.check(path)
            with path.open("rb") as segment:
                shutil.copyfileobj(segment, joined)


def _salvage(source: Path, destination: Path, last_step: int) -> int:
    """Copy the whole lines up to `last_step`. Lost history is a pity, but no reason to refuse good weights."""
    kept = 0
    with destination.open("wb") as salvaged, suppress(FileNotFoundError), source.open("rb") as lines:
        for line in lines:
            with suppress(ValueError, KeyError, TypeError):
                if line.endswith(b"\n") and json.loads(line)["step"] <= last_step:
                    salvaged.write(line)
                    kept += 1
    return kept


def record_event(root: Path, event: EventName, step: int, **facts: object) -> None:
    with suppress(OSError), (root / EVENTS).open("a") as file:
        line = {"format": 1, "event": event, "step": step, "time": round(time.time(), 3), **facts}
        file.write(json.dumps(line) + "\n")


def has_room_for_samples(root: Path) -> bool:
    """The file is read and uploaded whole, within a limit. Most of that is left to the events that a resume reads."""
    with suppress(OSError):
        return (root / EVENTS).stat().st_size < MAX_RECORD_BYTES // 4
    return True


def read_events(root: Path, event: EventName) -> Iterator[dict[str, Any]]:
    with suppress(OSError), (root / EVENTS).open("rb") as lines:
        yield from events_in(lines, event)


def events_in(lines: Iterable[bytes], event: EventName) -> Iterator[dict[str, Any]]:
    for line in lines:
        with suppress(ValueError, LookupError, TypeError):
            if (facts := json.loads(line))["event"] == event:
                yield facts


def merged_events(*logs: bytes) -> bytes:
    """Each line once, in the order of time."""
    lines = dict.fromkeys(line for each in logs for line in each.splitlines() if is_event(line))
    return b"".join(line + b"\n" for line in sorted(lines, key=lambda line: json.loads(line).get("time", 0)))


def last_launch(root: Path) -> dict[str, Any]:
    """What its `start` line says of it."""
    *_, line = {}, *read_events(root, "start")
    return {name: value for name, value in line.items() if name not in ("format", "event", "step", "time")}


def has_events(root: Path) -> bool:
    """Whether a run has been launched in this folder, even if it died before its first checkpoint."""
    with suppress(OSError), (root / EVENTS).open("rb") as file:
        return is_event(file.readline(1 << 20))
    return False


def is_event(line: bytes) -> bool:
    with suppress(ValueError, TypeError):
        return {"format", "event", "step"} <= set(json.loads(line))
    return False
