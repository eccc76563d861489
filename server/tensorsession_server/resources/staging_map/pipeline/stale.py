"""Drops the items that are too old, or that come from an old policy."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from tensorsession._protocol.dtypes import Array, dtype_name, kind_of
from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument
from tensorsession_server.resources.staging_map import notes
from tensorsession_server.resources.staging_map.blocks import CLAIMED, GONE, Block
from tensorsession_server.resources.staging_map.items import Item
from tensorsession_server.resources.staging_map.pipeline.selection import columns_of
from tensorsession_server.resources.staging_map.store import Part, count_of

if TYPE_CHECKING:
    from tensorsession_server.resources.staging_map.map import StagingMap

TURN_SECONDS = 0.005
_LEAST_PAUSE = 0.01
# Sweeps have at most one part in so many of the server's time.
_PAUSE_PER_SWEEP = 50
_OVERDUE_PAUSE = 1.0


class Expiry:
    """An item's version is the time of its put. One that is taken stays until its take ends."""

    def __init__(self, staging: StagingMap) -> None:
        self.overdue = False  # whether the last sweep left such an item
        self._staging = staging
        self._timer: asyncio.TimerHandle | None = None

    def watch(self) -> None:
        """The map may have got its first item."""
        staging = self._staging
        store = staging.store
        if self._timer is None and staging.expire_after and (store.size or store.taken or staging.incomplete):
            self.sweep_in(staging.expire_after)

    def sweep_in(self, seconds: float | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = None if seconds is None else asyncio.get_running_loop().call_later(seconds, self._sweep)

    def expire(self, parts: Iterable[Part]) -> int | None:
        """Returns the version of the oldest that is not yet due."""
        staging, young = self._staging, []
        due = time.time_ns() // 1000 - round(1e6 * (staging.expire_after or 0))
        for part in parts:
            if isinstance(part, Item) or not any(part.block.versions.strides):
                if part.version > due:
                    young.append(part.version)
                    continue
                old = _live(part)
            else:
                versions, live = part.block.versions[part.rows], _live(part)
                if len(later := versions[live & (versions > due)]):
                    young.append(int(later.min()))
                old = live & (versions <= due)
            claimed = np.array([part.claimed]) if isinstance(part, Item) else part.block.marks[part.rows] == CLAIMED
            taken = claimed | (notes.count_flagged(part, notes.OUT) > 0)
            self.overdue |= bool((old & taken).any())
            for expired in notes.only(part, old & ~taken):
                staging.drop(expired)
                staging.total_expired += expired.count
        return min(young, default=None)

    def _sweep(self) -> None:
        staging, started = self._staging, time.monotonic()
        self._timer, self.overdue, before = None, False, staging.total_expired
        if not staging.expire_after:
            return
        oldest = self.expire(map(_whole, staging.entries()))
        pauses = [] if oldest is None else [oldest / 1e6 + staging.expire_after - time.time()]
        if pauses := pauses + [_OVERDUE_PAUSE] * self.overdue:
            cost = 0 if staging.total_expired > before + 10_000 else time.monotonic() - started
            self.sweep_in(max(min(pauses), _LEAST_PAUSE, _PAUSE_PER_SWEEP * cost))
        if staging.total_expired != before:
            staging.settle()


async def drop_below(staging: StagingMap, field: str, value: Array) -> int:
    """It looks at the items while other calls run, and then drops them all in one step."""
    if value.ndim or kind_of(value.dtype) not in "if" or np.isnan(value):
        raise InvalidArgument(f"value must be one real number, not {dtype_name(value.dtype)} {value.shape}, nor NaN")
    below: dict[Item | Block, Array] = {}
    newest, paused = staging.last_version, True
    while paused:  # meanwhile items may have moved to other chunks
        paused, deadline = False, time.monotonic() + TURN_SECONDS
        for entry in staging.entries():
            if entry not in below and staging.has(entry) and _first_version(entry) <= newest:
                below[entry] = _rows_below(_whole(entry), field, value.item())
                if time.monotonic() > deadline:
                    await asyncio.sleep(0)
                    paused, deadline = True, time.monotonic() + TURN_SECONDS
    wholes = [(_whole(entry), rows) for entry, rows in below.items() if staging.has(entry)]
    stale = [part for whole, rows in wholes for part in notes.only(whole, rows & _live(whole))]
    for part in stale:
        staging.drop(part)
    staging.total_dropped += count_of(stale)
    staging.settle()
    return count_of(stale)


def _rows_below(whole: Part, field: str, value: float) -> Array:
    pieces = []
    for column in (columns := columns_of(whole, field)):
        if column is None:
            pieces.append(np.zeros(whole.count // len(columns), bool))
        elif column.size != len(column) or kind_of(column.dtype) not in "if":
            raise InvalidArgument(
                f"field {quote(field)} must be one real number, but some item has {dtype_name(column.dtype)} "
                f"{column.shape[1:]} there; nothing was dropped"
            )
        else:  # NumPy would round the value to a narrow float
            pieces.append(
                column.reshape(-1).astype(np.float64 if kind_of(column.dtype) == "f" else column.dtype) < value
            )
    return np.concatenate(pieces)


def _whole(entry: Item | Block) -> Part:
    return entry if isinstance(entry, Item) else entry.whole()


def _live(part: Part) -> Array:
    return np.ones(1, bool) if isinstance(part, Item) else np.not_equal(part.block.marks[part.rows], GONE)


def _first_version(entry: Item | Block) -> int:
    return entry.version if isinstance(entry, Item) else int(entry.versions.min())
