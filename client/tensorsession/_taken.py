"""What the block of a take gets: its items, and the calls that take effect with its commit."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tensorsession import _items
from tensorsession._protocol import messages as m
from tensorsession._protocol.arguments import duration, integer
from tensorsession._protocol.dtypes import Array
from tensorsession._results import Batch
from tensorsession._shared import Shared
from tensorsession._takes import Take
from tensorsession._transport.drivers import Op, Pending, awaitable, blocking


class _Taken:
    _take: Take

    @property
    def _pending(self) -> Pending:
        return self._take.pending

    def put(
        self,
        staging_map: Shared,
        key: int | None,
        item: object,
        *,
        timeout: float | None = None,
        fields: Iterable[str] | None = None,
        replace: bool = False,
    ) -> None:
        """Puts an item with the commit, as `StagingMap.put` would. The item is copied now.

        The commit waits for room in every map, up to the shortest `timeout` of its puts.
        """
        self._take.outputs.put(staging_map, key, item, fields, replace, timeout)

    def put_batch(
        self,
        staging_map: Shared,
        data: object,
        keys: Iterable[int] | None = None,
        *,
        timeout: float | None = None,
    ) -> None:
        """Puts an item for each row of `data` with the commit, as `StagingMap.put_batch` would."""
        self._take.outputs.put_batch(staging_map, data, keys, timeout)


def renew(self: _Taken, give_back_after: float | None = None) -> Op[None]:
    """Gives the take this many seconds from now, or its `give_back_after` again. `Aborted`: it has ended already."""
    seconds = None if give_back_after is None else duration(give_back_after, "give_back_after")
    return self._take.renew(m.LONGEST_SECONDS if seconds is None and give_back_after is not None else seconds)


class _Items(list[tuple[int, Any]], _Taken):
    def __init__(self, take: Take, response: m.Taken, python_types: bool) -> None:
        super().__init__(_items.pairs_from(response, python_types))
        self._take = take
        self.attempts: list[int] = m.int64s(response.attempts).tolist() or [1] * len(self)

    def add_fields(self, key: int, fields: object) -> None:
        """Adds a dict of fields to a taken item with the commit, for the map's other consumer groups to take."""
        self._take.outputs.add_fields(_items.item_to_send(integer(key, "key"), fields))

    def give_back(self, key: int, error: object = None) -> None:
        """Leaves an item out of the commit, as a failed attempt. `error` is an exception or a text that says why."""
        self._take.outputs.give_back([integer(key, "key")], error)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class TakenItems(_Items):
    """The list of (key, item) pairs from `StagingMap.take`. `attempts` says which delivery this is of each, from 1."""

    renew = blocking(renew)


class AsyncTakenItems(_Items):
    """As `tensorsession.TakenItems`. Only `renew` is awaited."""

    renew = awaitable(renew)


class _Batch(Batch, _Taken):
    attempts: Array

    def __init__(self, take: Take, response: m.Taken, python_types: bool) -> None:
        super().__init__(**vars(_items.batch_from(response, python_types)))
        self._take = take
        self.attempts = m.int64s(response.attempts).copy() if response.attempts else np.ones(len(self), np.int64)

    def add_fields(self, keys: Any, fields: object = None) -> None:
        """Adds a dict of columns, with a row for each of `keys`, to taken items with the commit.

        `add_fields(columns)` is short for `add_fields(batch.keys, columns)`.
        """
        keys, fields = (self.keys, keys) if fields is None else (keys, fields)
        self._take.outputs.add_fields(_items.batch_to_send(fields, keys))

    def give_back(self, keys: int | Sequence[int] | Array, error: object = None) -> None:
        """Leaves one item or several out of the commit, each as a failed attempt. `error` says why."""
        self._take.outputs.give_back(m.int64s(_items.keys_to_send(np.atleast_1d(keys))).tolist(), error)

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (Batch,), {"keys": self.keys, "data": self.data, "lengths": self.lengths}


class TakenBatch(_Batch):
    """The `Batch` from `StagingMap.take_batch`. `attempts` says which delivery this is of each item, from 1."""

    renew = blocking(renew)


class AsyncTakenBatch(_Batch):
    """As `tensorsession.TakenBatch`. Only `renew` is awaited."""

    renew = awaitable(renew)
