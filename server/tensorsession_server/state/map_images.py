"""A staging map as storage sees it: copies that later changes leave alone, and a journal that hears of those."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from tensorsession._dtypes import Array
from tensorsession_server.state.map_items import Item, Layout


class MapImage(NamedTuple):
    """All of a map but its items."""

    created: float
    capacity: int | None
    memory_limit: int | None
    ordered: bool | None
    durable: bool | None
    closed: bool
    total_put: int
    total_popped: int
    next_key: int


class ItemImage(NamedTuple):
    """An item that is taken counts as one that is there."""

    key: int
    rank: int
    complete: bool
    layout: Layout
    fields: dict[int, Array]  # an item replaces its dict, and never changes it


class MapJournal(Protocol):
    """What a durable map tells."""

    def before_change(self, keys: Iterable[int | None]) -> None:
        """The map is about to change, and so may the items with these keys."""

    def after_put(self, items: Iterable[Item]) -> None:
        """Those of these items whose keys the map has just chosen were not there before."""

    def before_commit(self, items: Sequence[Item]) -> None:
        """These claimed items are about to go. It may refuse."""

    def before_serving(self) -> None:
        """Waiters may be served now."""

    def before_destroy(self) -> None: ...

    async def committed(self) -> None:
        """Waits until every change so far is on disk. If it raises, they have been undone."""
