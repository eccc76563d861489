"""What a replay buffer knows of each item, in arrays. An item has a slot, and slots are in the order of insertion."""

from __future__ import annotations

import numpy as np

from tensorsession._protocol.dtypes import Array
from tensorsession_server.resources.replay_buffer.trees import FAN

GONE = -1
SLOT_BYTES, LINK_BYTES = 29, 8
_COLUMNS = "keys", "priorities", "times", "pages", "rows", "drawn"


class Table:
    """The slots below `end` are in use, but for those whose page is `GONE`."""

    def __init__(self) -> None:
        self.size = self.end = 0
        self._head = 0  # no item has an earlier slot
        self.keys = np.zeros(FAN, np.int64)
        self.priorities = np.zeros(FAN)
        self.times = np.zeros(FAN, np.uint32)
        self.pages = np.full(FAN, GONE, np.int32)
        self.rows = np.zeros(FAN, np.int32)
        self.drawn = np.zeros(FAN, bool)  # in this pass of a shuffle
        # Once there are steps: how many slots on the episode's next step is, and how many back its last. 0 is none.
        self.ahead: Array | None = None
        self.behind: Array | None = None

    @property
    def length(self) -> int:
        return len(self.keys)

    def length_for(self, count: int, capacity: int) -> int:
        """The slots that it needs in order to take that many more."""
        if self.end + count <= self.length:
            return self.length
        needed = self.size + count
        # Each move copies every slot, so it must leave room in proportion.
        room = needed // 2 if not capacity else max(needed // 8, min(needed // 2, capacity + capacity // 8 - needed))
        return (needed + room) // FAN * FAN + 16 * FAN

    def move(self, length: int) -> None:
        """Closes the gaps, so that slots change."""
        whole = self.size == self.end - self._head
        kept = slice(self._head, self.end) if whole else self.live()
        if self.ahead is not None and self.behind is not None:
            ahead, behind = self.ahead[kept], self.behind[kept]
            if not isinstance(kept, slice):
                own, slots = np.arange(self.size), (self.pages[: self.end] != GONE).cumsum() - 1
                ahead, behind = slots[kept + ahead] - own, own - slots[kept - behind]
            self.ahead, self.behind = _grown(ahead, length, 0, np.int32), _grown(behind, length, 0, np.int32)
        for name in _COLUMNS:
            column = getattr(self, name)
            setattr(self, name, _grown(column[kept], length, GONE * (name == "pages"), column.dtype))
        self._head, self.end = 0, self.size

    def append(self, keys: Array, priorities: Array | float) -> Array:
        """There is room. The caller gives the slots their pages."""
        start, self.end = self.end, self.end + len(keys)
        self.keys[start : self.end], self.priorities[start : self.end] = keys, priorities
        self.size += len(keys)
        return np.arange(start, self.end)

    def link(self, earlier: Array, later: Array) -> None:
        if self.ahead is None or self.behind is None:
            self.ahead, self.behind = np.zeros(self.length, np.int32), np.zeros(self.length, np.int32)
        self.ahead[earlier] = self.behind[later] = later - earlier

    def remove(self, slots: Array) -> None:
        self.pages[slots] = GONE
        self.size -= len(slots)
        if self.ahead is not None and self.behind is not None:
            earlier, later = slots - self.behind[slots], slots + self.ahead[slots]
            self.ahead[earlier] = self.behind[later] = self.ahead[slots] = self.behind[slots] = 0

    def live(self) -> Array:
        return np.flatnonzero(self.pages[: self.end] != GONE)

    def oldest(self, count: int) -> Array:
        """The caller removes them."""
        reach = count
        while len(found := np.flatnonzero(self.pages[self._head : self._head + reach] != GONE)) < count:
            reach *= 4
        slots: Array = found[:count] + self._head
        self._head = int(slots[-1]) + 1
        return slots

    def slots_of(self, keys: Array) -> tuple[Array, Array]:
        """A slot for each key, and whether it has that key."""
        if not self.end:
            return np.zeros(len(keys), np.int64), np.zeros(len(keys), bool)
        used = self.keys[: self.end]
        slots = keys - used[0] if used[-1] - used[0] == self.end - 1 else used.searchsorted(keys)
        slots = np.minimum(np.maximum(slots, 0), self.end - 1)
        return slots, used[slots] == keys

    def find(self, keys: Array) -> tuple[Array, Array]:
        """As `slots_of`, for items that have not gone."""
        slots, there = self.slots_of(keys)
        return slots, there & (self.pages[slots] != GONE)

    def windows(self, starts: Array, length: int) -> Array:
        """The slots of the steps from each start on."""
        slots = np.empty((len(starts), length), np.int64)
        slots[:, 0] = starts
        for step in range(1, length):
            assert self.ahead is not None
            slots[:, step] = starts = starts + self.ahead[starts]
        return slots

    def has_steps(self, starts: Array, length: int) -> Array:
        """Whether a window of that length begins at each."""
        whole: Array = self.pages[starts] != GONE
        if length > 1 and self.ahead is None:
            return np.zeros(len(starts), bool)
        for _ in range(length - 1):
            assert self.ahead is not None
            whole &= (step := self.ahead[starts]) > 0
            starts = starts + step
            if not whole.any():
                break
        return whole

    def window_starts(self, length: int) -> Array:
        """`has_steps` for every slot, in as many passes as the length has bits."""
        whole: Array = self.pages != GONE
        if length == 1 or self.ahead is None:
            return whole & (length == 1)
        ends = np.arange(self.length, dtype=np.int32)
        jump, can_jump, left = ends + self.ahead, self.ahead > 0, length - 1
        while left:
            if left & 1:
                whole &= can_jump[ends]
                ends = jump[ends]
            if left := left >> 1:
                can_jump, jump = can_jump & can_jump[jump], jump[jump]
        return whole

    def reaching(self, slots: Array, length: int) -> Array:
        """The slots at which a window of that length could begin and take in one of these."""
        found = [slots]
        for _ in range(length - 1 if self.behind is not None else 0):
            assert self.behind is not None
            slots = (slots - (step := self.behind[slots]))[step > 0]
            if len(found) == 1:  # within a run of new steps, each is found already
                slots = slots[~np.isin(slots, found[0])]
            if not len(slots):
                break
            found.append(slots)
        return np.concatenate(found)


def _grown(values: Array, length: int, filler: int, dtype: np.dtype[np.generic] | type) -> Array:
    grown = np.full(length, filler, dtype) if filler else np.zeros(length, dtype)
    grown[: len(values)] = values
    return grown
