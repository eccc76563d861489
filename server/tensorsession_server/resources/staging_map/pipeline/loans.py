"""The items of one take, and the ways in which it ends."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tensorsession._protocol.dtypes import Array
from tensorsession.errors import Aborted, InvalidArgument
from tensorsession_server.resources.staging_map import notes
from tensorsession_server.resources.staging_map.items import Item
from tensorsession_server.resources.staging_map.map import StagingMap
from tensorsession_server.resources.staging_map.pipeline.dead_letters import condemn
from tensorsession_server.resources.staging_map.pipeline.groups import ConsumerGroup
from tensorsession_server.resources.staging_map.store import Part, count_of, key_array, split


class Ending(NamedTuple):
    """Which items a commit leaves out."""

    first: int | None = None  # those after so many were not worked on
    failed: Mapping[int, str] = {}  # by key, with why


def take_ended() -> Aborted:
    return Aborted(
        "the taken items went back to the map before this call, because give_back_after passed or the connection "
        "broke; another consumer may have them now",
        "TAKE_ENDED",
    )


class Loan:
    """`unit` is the size of its whole groups, or 1. Whoever ends it settles the map."""

    __slots__ = ("count", "ended", "group", "keys", "on_end", "parts", "staging", "unit")

    def __init__(self, staging: StagingMap, parts: list[Part], group: ConsumerGroup | None, unit: int) -> None:
        self.staging = staging
        self.parts = parts
        self.group = group
        self.unit = unit
        self.count = count_of(parts)
        self.keys = key_array(parts) if group else None
        self.ended = False
        self.on_end: Callable[[], None] | None = None

    def attempts(self) -> Array | None:
        """Which delivery this is of each item. None if it is the first of all."""
        if not any(part.notes if isinstance(part, Item) else part.block.notes is not None for part in self.parts):
            return None
        failures = np.concatenate([notes.read(part, self._index) for part in self.parts]) & notes.FAILURES
        return failures.astype(np.int64) + 1 if failures.any() else None

    def handed_over(self) -> None:
        """A group's take lets go of what it was handed, which the map may replace with a wider copy."""
        if self.group is not None:
            self.parts.clear()

    def check(self, ending: Ending, *, all_its_own: bool) -> None:
        if ending.first is not None and ending.first > self.count:
            raise InvalidArgument(f"count is {ending.first}, but the take has {self.count} items")
        if ending.failed or (ending.first and ending.first % self.unit):
            failed = np.isin(keys := self.all_keys(), list(ending.failed))
            if all_its_own and (stray := ending.failed.keys() - set(keys.tolist())):
                raise InvalidArgument(f"give_back has key {min(stray)}, which is not among the taken items")
            groups = failed.reshape(-1, self.unit)
            if (groups != groups[:, :1]).any() or (ending.first or 0) % self.unit:
                raise InvalidArgument(
                    f"the take has whole groups of {self.unit} items, and a part of one could never be taken again; "
                    "give back all of a group or none of it"
                )
        journal = self.staging.journal
        if journal is not None and journal.has_revoked and count_of(self.held()) < self.count:
            raise Aborted("the taken items were cleared or replaced, or went back after a failed write", "TAKE_ENDED")

    def all_keys(self) -> Array:
        return key_array(self.parts) if self.keys is None else self.keys

    def held(self, count: int | None = None) -> list[Part]:
        """Of the first so many, those that have not been cleared, dropped or replaced since."""
        if self.group is not None:
            return self.group.held_by(self.parts, self.all_keys()[:count])
        first = self.parts if count is None else split(self.parts, count)[0]
        return list(filter(None, map(self.staging.store.still_claimed, first)))

    def kept(self, ending: Ending) -> list[Part]:
        """Those that this ending commits."""
        parts = self.held(ending.first)
        return _among(parts, list(ending.failed), invert=True) if ending.failed else parts

    def leaving(self, ending: Ending) -> list[Part]:
        """Those that leave the map with this ending."""
        return self.group.leaving(self.kept(ending)) if self.group else self.kept(ending)

    def commit(self, ending: Ending, put_outputs: Callable[[], None] | None = None) -> None:
        """Outputs go in once the items have left, whose keys they may have, and before any waiter is served."""
        staging, kept = self.staging, self.kept(ending)
        if kept and staging.journal is not None:
            staging.journal.before_change()
        staging.remove([*map(staging.store.claim, self.group.commit(kept))] if self.group else kept)
        if put_outputs is not None:
            put_outputs()
        rest = self.held() if count_of(kept) < self.count else []
        self._end(rest, _among(rest, list(ending.failed)) if ending.failed else [], ending.failed.__getitem__, True)

    def give_back(self, error: str | None) -> None:
        """With no `error`, the items were not worked on."""
        rest = self.held()
        self._end(rest, [] if error is None else rest, lambda _: error or "", self.count <= self.unit)

    @property
    def _index(self) -> int:
        return self.group.index if self.group else 0

    def _end(self, rest: list[Part], failed: list[Part], error: Callable[[int], str], to_blame: bool) -> None:
        staging, self.ended = self.staging, True
        spent = [pair for part in failed for pair in self._count_failure(part)]
        if self.group is not None:
            self.group.give_back(rest)
            self.group.forget(self.parts, self.all_keys())
        else:
            staging.unclaim(rest)
        for key, attempts in spent if to_blame else ():
            condemn(staging, key, error(key), attempts, self.group.name if self.group else "")
        if staging.expire_after and staging.pipeline.expiry.overdue:
            staging.pipeline.expiry.expire([part for _, part in staging.locate(self.all_keys())])
        if self.on_end is not None:
            self.on_end()

    def _count_failure(self, part: Part) -> list[tuple[int, int]]:
        """Returns the keys that have had all their attempts, and how many those were."""
        staging, old = self.staging, notes.read(part, self._index)
        if staging.max_attempts and staging.store.on_change is not None:
            staging.store.on_change(part if isinstance(part, Item) else part.block)
        new = old + (old & notes.FAILURES < notes.FAILURES)
        notes.write(part, self._index, len(staging.consumer_groups) or 1, new)
        if not staging.max_attempts:
            return []
        spent = (failures := new & notes.FAILURES) >= staging.max_attempts
        return list(zip(key_array([part])[spent].tolist(), failures[spent].tolist(), strict=True))


def _among(parts: Sequence[Part], keys: list[int], *, invert: bool = False) -> list[Part]:
    wanted = set(keys)
    found = ((part, np.array([(key in wanted) != invert for key in key_array([part]).tolist()])) for part in parts)
    return [each for part, flags in found for each in notes.only(part, flags)]
