"""A staging map as storage sees it: copies that later changes leave alone, and a journal that hears of those."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.layouts import Layout, layout_of
from tensorsession.v1 import staging_map_pb2 as pb
from tensorsession_server.resources import fields
from tensorsession_server.resources.fields import count, flag, integer, maybe, text
from tensorsession_server.resources.staging_map.contents import MapContents
from tensorsession_server.resources.staging_map.items import Item
from tensorsession_server.resources.staging_map.store import Part
from tensorsession_server.resources.staging_map.versions import CLOCK

# Format 1 had no versions, so its rows are one shorter. A journal can have rows of both formats.
_FORMAT_1_VERSION = 1
_version = fields.between(0, 2**62)
_map_image = fields.row(
    fields.seconds, maybe(count), maybe(count), maybe(flag), maybe(flag), flag, count, count, fields.length, _version
)
_layout = fields.row(fields.between(pb.ITEM_FORM_ARRAY, pb.ITEM_FORM_DICT + 1), fields.many(text), text)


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
    found, part = contents.store.find(key), contents.incomplete.get(key)
    item = found and found.item()
    return [
        ItemImage(key, each.rank, each is item, each.layout, each.tensors(), each.version)
        for each in (item, part)
        if each
    ]


def restore(
    contents: MapContents, image: MapImage, stale_keys: Iterable[int], images: Iterable[ItemImage], *, force: bool
) -> None:
    """Goes back to an earlier state, without telling the journal. Waiters stay as they are until the map settles."""
    for name, value in image._asdict().items():
        setattr(contents, name, value)
    contents.store.ordered = bool(image.ordered)
    CLOCK.pass_by(image.last_version)
    for key in stale_keys:
        contents.drop_key(key)
    for key, rank, complete, layout, tensors, version in images:
        item = Item.of(key, layout, tensors)
        item.hold(contents.account, force=force)
        item.rank, item.version = rank, version
        if complete:
            contents.store.add(item)
        else:
            contents.incomplete[key] = item
            contents.incomplete_bytes += item.nbytes


class MapJournal(Protocol):
    """What a durable map tells."""

    def before_change(self, keys: Iterable[int]) -> None:
        """The map is about to change, and so may the items with these keys."""

    def after_put(self, keys: Iterable[int]) -> None:
        """Those of these keys that the map has just chosen were not there before."""

    def before_commit(self, parts: Sequence[Part]) -> None:
        """These claimed items are about to go. It may refuse."""

    def before_serving(self) -> None:
        """Waiters may be served now."""

    def before_destroy(self) -> None: ...

    async def committed(self) -> None:
        """Waits until every change so far is on disk. If it raises, they have been undone."""


def _with_version(row: Any, names: tuple[str, ...]) -> Any:
    return row if len(row) == len(names) else [*row, _FORMAT_1_VERSION]


def read_map_image(value: Any) -> MapImage:
    return MapImage(*_map_image(_with_version(value, MapImage._fields)))


def read_item(value: Any, tensor: Callable[[Any], Array]) -> ItemImage:
    key, rank, complete, described, numbers, version = _with_version(value, ItemImage._fields)
    layout = layout_of(*_layout([*described, ""][:3]))  # before format 3 it had no structure
    tensors = {int(position): tensor(number) for position, number in dict(numbers).items()}
    fields.require(tensors and all(0 <= position < len(layout.names) for position in tensors), "a stray field")
    return ItemImage(integer(key), integer(rank), flag(complete), layout, tensors, _version(version))


def fill(contents: MapContents, image: MapImage, items: list[ItemImage]) -> None:
    ranks = [item.rank for item in items if item.complete]
    distinct = len({(item.key, item.complete) for item in items}) == len(items) and len(set(ranks)) == len(ranks)
    fields.require(distinct, "two items in one place")
    restore(contents, image, (), items, force=False)
