"""What a model has done since it was loaded."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence


class Histogram:
    """`counts` has one for the values up to each bound, and one for the rest."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    @property
    def count(self) -> int:
        return sum(self.counts)

    def add(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


class Tally:
    """Of the calls that succeeded. One that was joined with no other is a batch too."""

    def __init__(self) -> None:
        self.batch_rows = Histogram([2**power for power in range(11)])
        self.queue_seconds = Histogram((0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0))
        self.run_seconds = 0.0
