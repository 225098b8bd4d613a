"""`events.jsonl`: when the run started, saved, pushed and rolled back. It is for reports; no resume depends on it."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

EVENTS = "events.jsonl"


def record_event(
    root: Path, event: Literal["start", "checkpoint", "push", "rollback"], step: int, **facts: object
) -> None:
    with suppress(OSError), (root / EVENTS).open("a") as file:
        line = {"format": 1, "event": event, "step": step, "time": round(time.time(), 3), **facts}
        file.write(json.dumps(line) + "\n")


def has_events(root: Path) -> bool:
    """Whether a run has started in this folder, even if it died before its first checkpoint."""
    with suppress(OSError, ValueError, LookupError, TypeError), (root / EVENTS).open("rb") as file:
        return {"format", "event", "step"} <= set(json.loads(file.readline(1 << 20)))
    return False
