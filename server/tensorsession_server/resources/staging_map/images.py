"""A staging map as storage sees it: copies that later changes leave alone, and a journal that hears of those."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from tensorsession._protocol.dtypes import Array
from tensorsession_server.resources.staging_map.contents import MapContents
from tensorsession_server.resources.staging_map.items import Item, Layout
from tensorsession_server.resources.staging_map.versions import CLOCK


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
    last_version: int


class ItemImage(NamedTuple):
    """An item that is taken counts as one that is there."""

    key: int
    rank: int
    complete: bool
    layout: Layout
    fields: dict[int, Array]  # an item replaces its dict, and never changes it
    version: int


def image_of(contents: MapContents) -> MapImage:
    return MapImage(*[getattr(contents, name) for name in MapImage._fields])


def images_at(contents: MapContents, key: int) -> list[ItemImage]:
    """Of the item with this key, and of the parts that a graph has put under it since."""
    item, part = contents.complete_item(key), contents.incomplete.get(key)
    return [
        ItemImage(key, each.rank, each is item, each.layout, each.fields, each.version) for each in (item, part) if each
    ]


def restore(contents: MapContents, image: MapImage, stale_keys: Iterable[int], images: Iterable[ItemImage]) -> None:
    """Goes back to an earlier state, without telling the journal. Waiters stay as they are until the map settles."""
    for name, value in image._asdict().items():
        setattr(contents, name, value)
    CLOCK.pass_by(image.last_version)
    for key in stale_keys:
        contents.drop_key(key)
    for key, rank, complete, layout, fields, version in images:
        item = Item(key, layout, fields)
        contents.account.hold_all(fields.values())
        contents.nbytes += item.nbytes
        item.rank, item.version = rank, version
        if complete:
            contents.offer(item)
        else:
            contents.incomplete[key] = item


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
