"""Staying under the Hub's limit on commits, which its users report as 128 an hour at the least.

| In any hour | Commits |
|---|---|
| Heartbeats | 30 |
| Pushes that can wait: 24 at once, and then one for every 75 seconds | 72 |
| Left for the launch, the last push, the final model, and what has to be sent again | 26 |
"""

import json
import time
from contextlib import suppress

HEARTBEAT_SECONDS = 120.0
SECONDS_PER_COMMIT = 75.0
_BURST_COMMITS = 24
_HOUR = 3600.0


class Pace:
    """Spreads pushes of `commits` commits each over the hour. A bare count would let its first minutes use them up."""

    def __init__(self, commits: int) -> None:
        self._burst, self.interval = _BURST_COMMITS // commits, commits * SECONDS_PER_COMMIT
        self._times: list[float] = []

    def recall(self, events: bytes) -> None:
        """The Hub also counts the pushes of earlier launches, which the run's event log has."""
        for line in events.splitlines():
            with suppress(ValueError, LookupError, TypeError):
                if (event := json.loads(line))["event"] == "push":
                    # Another machine's clock may be ahead.
                    self._times.append(min(event["time"], time.time()))
        self._times.sort()

    def spend(self) -> None:
        self._times.append(time.time())

    def room(self) -> int:
        """The pushes that may go now."""
        now = time.time()
        self._times = [each for each in self._times if now - each < _HOUR]
        owed = (count - (now - each) / self.interval for count, each in enumerate(reversed(self._times), start=1))
        return max(0, int(self._burst - max([0.0, *owed])))
