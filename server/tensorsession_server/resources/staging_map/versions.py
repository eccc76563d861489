"""The versions of map items.

They are microseconds of the clock, and no count, so that they go on rising when a map is made anew and when the server
has lost its state. That unit keeps them exact in a double, for JSON.
"""

from __future__ import annotations

import time


class VersionClock:
    def __init__(self) -> None:
        self._last = 0

    def next(self) -> int:
        now = time.time_ns() // 1000
        self._last = now if now > self._last else self._last + 1
        return self._last

    def pass_by(self, version: int) -> None:
        """A stored version. The machine's clock may have been set back since it was given."""
        self._last = max(self._last, version)

    def has_reached(self, version: int) -> bool:
        return version <= self._last or version <= time.time_ns() // 1000


CLOCK = VersionClock()
