"""A consumer group: it gets each item of its map once, shared among its members."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import repeat

import numpy as np

from tensorsession._protocol.dtypes import Array
from tensorsession_server.resources.staging_map import notes
from tensorsession_server.resources.staging_map.contents import MapContents
from tensorsession_server.resources.staging_map.items import Item
from tensorsession_server.resources.staging_map.store import Part, keys_of


class ConsumerGroup:
    """A take has its items by their keys, since other groups may give them new fields, and so new places, meanwhile."""

    def __init__(self, contents: MapContents, name: str, index: int) -> None:
        self.name = name
        self.index = index
        # What has taken each key. It has the key's item only if that is noted as out: else the item is a later one.
        self.takers: dict[int, object] = {}
        self._contents = contents

    def lend(self, part: Part) -> None:
        self._note(part, notes.read(part, self.index) | notes.OUT)

    def sign(self, parts: Sequence[Part]) -> None:
        """Makes this list the taker of its items."""
        self.takers.update(zip(keys_of(parts), repeat(parts)))

    def held_by(self, taker: object, keys: Array) -> list[Part]:
        """Less those that have been dropped or replaced."""
        listed = keys.tolist()
        if not all(each is taker for each in map(self.takers.get, listed)):
            keys = np.array([key for key in listed if self.takers.get(key) is taker], np.int64)
        found = [part for _, part in self._contents.locate(keys)]
        return [own for part in found for own in notes.only(part, notes.read(part, self.index) & notes.OUT != 0)]

    def forget(self, taker: object, keys: Array) -> None:
        for key in keys.tolist():
            if self.takers.get(key) is taker:
                del self.takers[key]

    def give_back(self, parts: Sequence[Part]) -> None:
        for part in parts:
            self._note(part, notes.read(part, self.index) & notes.LASTING)

    def leaving(self, parts: Sequence[Part]) -> list[Part]:
        """Those of a take that every other group has committed. An incomplete item stays for its last part."""
        others = len(self._contents.consumer_groups) - 1
        complete = [part for part in parts if not isinstance(part, Item) or part.complete]
        return [each for part in complete for each in notes.only(part, notes.count_flagged(part, notes.DONE) == others)]

    def commit(self, parts: Sequence[Part]) -> list[Part]:
        """Returns those that are to leave the map."""
        leaving, on_change = self.leaving(parts), self._contents.store.on_change
        for part in parts:
            if on_change is not None:
                on_change(part if isinstance(part, Item) else part.block)
            notes.write(part, self.index, len(self._contents.consumer_groups), np.full(part.count, notes.DONE))
        return leaving

    def _note(self, part: Part, new: Array) -> None:
        notes.write(part, self.index, len(self._contents.consumer_groups), new)
        if self._contents.store.on_rows is not None:
            self._contents.store.on_rows(part)
