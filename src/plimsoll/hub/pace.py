"""Staying under the Hub's limit on commits, which its users report as 128 an hour at the least.

| In any hour | Commits |
|---|---|
| Heartbeats | 30 |
| Launches, and pushes that can wait: 25 at once, and then one for every 75 seconds | 73 |
| Left for the last push, the final model, and what has to be sent again | 25 |
"""

import time

HEARTBEAT_SECONDS = 120.0
SECONDS_PER_COMMIT = 75.0
_BURST_COMMITS = 25
_HOUR = 3600.0


class Pace:
    """Spreads pushes of `commits` commits each over the hour. A bare count would let its first minutes use them up."""

    def __init__(self, commits: int) -> None:
        self._commits, self.interval = commits, commits * SECONDS_PER_COMMIT
        self._times: list[float] = []
        """Of each commit."""

    def spend(self, commits: int | None = None, at: float | None = None) -> None:
        """By default one push, now. The Hub also counts what earlier launches spent."""
        # Another machine's clock may be ahead.
        when = time.time() if at is None else min(at, time.time())
        if time.time() - when < _HOUR:
            self._times = sorted([*self._times, *[when] * (commits or self._commits)])

    def room(self) -> int:
        """The pushes that may go now."""
        now = time.time()
        self._times = [each for each in self._times if now - each < _HOUR]
        owed = (count - (now - each) / SECONDS_PER_COMMIT for count, each in enumerate(reversed(self._times), start=1))
        return max(0, int((_BURST_COMMITS - max([0.0, *owed])) / self._commits))
