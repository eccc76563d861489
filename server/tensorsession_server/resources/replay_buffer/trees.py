"""Trees over an array, walked a level at a time for a whole batch.

A node is always worked out afresh from its children, so no error builds up however often leaves change.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from tensorsession._protocol.dtypes import Array

_SHIFT = 4
FAN = 1 << _SHIFT
_MOST_ROOTS = 2048
_CHILDREN = np.arange(FAN)


def _filled_up(level: Array, filler: Any) -> Array:
    return np.concatenate([level, np.full(-len(level) % FAN, filler, level.dtype)])


def _children(level: Array, positions: Array) -> Array:
    """A column for each position. NumPy is several times as quick across long rows as along short ones."""
    return np.ascontiguousarray(level.reshape(-1, FAN).take(positions, 0).T)


class _Tree:
    """The count of `leaves` is a multiple of `FAN`. After a change to some, call `update`."""

    def __init__(self, leaves: Array, reduce: Callable[[Array], Array], filler: Any) -> None:
        self._reduce = reduce
        self.levels = [leaves]
        while len(self.levels) == 1 or len(self.levels[-1]) > _MOST_ROOTS:
            self.levels.append(_filled_up(reduce(self.levels[-1].reshape(-1, FAN).T), filler))

    def update(self, positions: Array) -> None:
        for below, level in zip(self.levels, self.levels[1:], strict=False):
            positions = positions >> _SHIFT
            if len(positions) > len(level):
                positions = np.unique(positions)
            level[positions] = self._reduce(_children(below, positions))


class SumTree(_Tree):
    def __init__(self, leaves: Array) -> None:
        self._dtype = np.float64 if leaves.dtype.kind == "f" else np.int64
        super().__init__(leaves, lambda groups: groups.sum(0, self._dtype), 0)

    @property
    def total(self) -> Any:
        return self.levels[-1].sum().item()

    def find(self, targets: Array) -> Array:
        """For each, the first leaf at which the running sum passes it. That is never a leaf of 0."""
        exact, sums = self._dtype is np.int64, self.levels[-1].cumsum()
        if not exact:  # rounding may have put a target at or past the end, here and below
            targets = np.minimum(targets, np.nextafter(sums[-1], 0))
        positions = sums.searchsorted(targets, "right")
        targets = targets - np.where(positions, sums[positions - 1], 0)
        columns, sums = np.arange(len(targets)), np.zeros((FAN + 1, len(targets)), self._dtype)
        rows = list(sums)
        for level in reversed(self.levels[:-1]):
            sums[1:] = level.reshape(-1, FAN).take(positions, 0).T
            for before, row in pairwise(rows[1:]):
                row += before
            if not exact:
                targets = np.minimum(targets, np.nextafter(rows[-1], 0))
            child = (sums[1:] <= targets).sum(0, np.uint8)
            targets = targets - sums[child, columns]
            positions = (positions << _SHIFT) + child
        return np.asarray(positions)


class MinTree(_Tree):
    """A leaf that is not to count is infinite."""

    def __init__(self, leaves: Array) -> None:
        super().__init__(leaves, lambda groups: groups.min(0), np.inf)

    def least(self, count: int) -> Array:
        """The positions of that many, the least first, and of equals the earliest."""
        positions = np.arange(len(self.levels[-1]))
        for level in reversed(self.levels):
            values = level[positions]
            order = np.argsort(values, kind="stable")[:count]
            best: Array = positions[order[values[order] < np.inf]]
            positions = ((np.sort(best) << _SHIFT)[:, None] + _CHILDREN).ravel()
        return best


class LeastPositive(_Tree):
    """It shares its leaves with a `SumTree`."""

    def __init__(self, leaves: Array) -> None:
        super().__init__(leaves, _least_positive, 0)

    @property
    def value(self) -> float:
        """0 if every leaf is."""
        return float(_least_positive(self.levels[-1][:, np.newaxis])[0])


def _least_positive(groups: Array) -> Array:
    # Doubles that are not negative sort as their bits do, and taking 1 from those makes 0 the greatest.
    least: Array = (groups.view(np.uint64) - np.uint64(1)).min(0)
    return (least + np.uint64(1)).view(np.float64)
