"""The items, or the windows of one length, from which a replay buffer's sampler and its eviction choose."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np

from tensorsession._protocol.dtypes import Array
from tensorsession_server.resources.replay_buffer.settings import Settings
from tensorsession_server.resources.replay_buffer.table import Table
from tensorsession_server.resources.replay_buffer.trees import LeastPositive, MinTree, SumTree

# The most that one takes for each slot.
SLOT_BYTES = 11
MOST_DRAWS = 10**9
_LEAST_MASS = 1e-300
_MOST_PENDING = 256


class Draws(NamedTuple):
    slots: Array
    probabilities: Array
    least_probability: float


def masses_of(priorities: Array, exponent: float) -> Array:
    """Only a priority of 0 has none."""
    return np.where(priorities > 0, np.maximum(priorities**exponent, _LEAST_MASS), 0.0)


class Choices:
    """It makes each tree when that is first needed, and brings it up to date when it is next read.

    It is of no use once the table's slots have moved.
    """

    def __init__(self, table: Table, settings: Settings, window: int) -> None:
        self.window = window
        self._table = table
        self._settings = settings
        self._open = table.window_starts(window)
        if settings.max_times_sampled:
            self._open &= table.times < settings.max_times_sampled
        self._open_tree = SumTree(self._open)
        self._orders: dict[float, MinTree] = {}
        self._changed: list[Array] = []
        self._reweighed: list[Array] = []

    def changed(self, slots: Array) -> None:
        """They have come, gone or been drawn, or their windows have."""
        self._changed.append(slots)
        if len(self._changed) > _MOST_PENDING:
            self._refresh()

    def reweighed(self, slots: Array) -> None:
        self._reweighed.append(slots)
        if len(self._reweighed) > _MOST_PENDING:
            self._refresh()

    def begin_pass(self) -> None:
        """The table's marks of what is drawn have been cleared."""
        self.__dict__.pop("_undrawn", None)

    @property
    def count(self) -> int:
        self._refresh()
        return int(self._open_tree.total)

    @property
    def undrawn(self) -> int:
        self._refresh()
        return int(self._undrawn.total)

    @property
    def masses(self) -> tuple[float, float]:
        """Their sum, and the least that is not 0."""
        self._refresh()
        return self._masses[0].total, self._masses[1].value

    def draws_left(self, enough: int = MOST_DRAWS) -> int:
        """How many it can make before its items retire, or else at least `enough`."""
        count, most = self.count, self._settings.max_times_sampled
        if not most:
            return MOST_DRAWS * bool(count)
        if count >= enough or most == 1:
            return count
        return min(MOST_DRAWS, int(count * most - self._table.times[self._nth(np.arange(count))].sum(dtype=np.int64)))

    def draw(self, wanted: int, random: np.random.Generator) -> Draws:
        """At least one. There are fewer than `wanted` if the sampler has been through all that it has."""
        count, sampler = self.count, self._settings.sampler
        if sampler == "prioritized" and (total := self._masses[0].total):
            tree, least = self._masses
            slots = tree.find(random.random(wanted) * total)
            return Draws(slots, tree.levels[0][slots] / total, least.value / total)
        if sampler in ("uniform", "prioritized"):
            slots = self._nth(random.integers(count, size=wanted))
        elif sampler == "shuffle":
            left = self._undrawn.total
            slots = self._undrawn.find(random.choice(left, min(wanted, left), replace=False))
        else:
            slots, count = self._in_order(sampler, min(wanted, count)), 1
        return Draws(slots, np.full(len(slots), 1 / count), 1 / count)

    def to_evict(self, wanted: int, random: np.random.Generator) -> Array:
        count = self.count
        if self._settings.evict == "random":
            return self._nth(random.choice(count, wanted, replace=False))
        return self._in_order("min_priority", wanted)

    def _in_order(self, order: str, wanted: int) -> Array:
        if order in ("fifo", "lifo"):
            return self._nth(np.arange(wanted) if order == "fifo" else self._open_tree.total - 1 - np.arange(wanted))
        sign = 1.0 if order == "min_priority" else -1.0
        if sign not in self._orders:
            self._orders[sign] = MinTree(np.where(self._open, sign * self._table.priorities, np.inf))
        return self._orders[sign].least(wanted)

    def _nth(self, ranks: Array) -> Array:
        return self._open_tree.find(ranks)

    @cached_property
    def _masses(self) -> tuple[SumTree, LeastPositive]:
        leaves = masses_of(self._table.priorities, self._settings.priority_exponent)
        leaves *= self._open
        return SumTree(leaves), LeastPositive(leaves)

    @cached_property
    def _undrawn(self) -> SumTree:
        return SumTree(self._open & ~self._table.drawn)

    def _refresh(self) -> None:
        table, made = self._table, self.__dict__
        if self._changed:
            slots, self._changed = np.concatenate(self._changed), []
            is_open = table.has_steps(slots, self.window)
            if self._settings.max_times_sampled:
                is_open &= table.times[slots] < self._settings.max_times_sampled
            if "_undrawn" in made:
                self._undrawn.levels[0][slots] = is_open & ~table.drawn[slots]
                self._undrawn.update(slots)
            turned = slots[is_open != self._open[slots]]
            self._open[slots] = is_open
            if len(turned):
                self._open_tree.update(turned)
                self._reweighed.append(turned)
        if not self._reweighed:
            return
        slots, self._reweighed = np.concatenate(self._reweighed), []
        is_open, priorities = self._open[slots], table.priorities[slots]
        if "_masses" in made:
            self._masses[0].levels[0][slots] = masses_of(priorities, self._settings.priority_exponent) * is_open
            for tree in self._masses:
                tree.update(slots)
        for sign, order in self._orders.items():
            order.levels[0][slots] = np.where(is_open, sign * priorities, np.inf)
            order.update(slots)
