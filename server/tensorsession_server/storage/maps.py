"""Maps and their items in documents, the same in a snapshot and in the journal."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.layouts import layout_of
from tensorsession.v1 import staging_map_pb2 as pb
from tensorsession_server.resources.staging_map.images import ItemImage, MapImage, restore
from tensorsession_server.resources.staging_map.map import StagingMap
from tensorsession_server.resources.staging_map.names import create_map
from tensorsession_server.sessions.host import Host
from tensorsession_server.storage import fields
from tensorsession_server.storage.boxed import CLASSES
from tensorsession_server.storage.fields import count, flag, integer, maybe, text

# Format 1 had no versions, so its rows are one shorter. A journal can have rows of both formats.
_FORMAT_1_VERSION = 1
_version = fields.between(0, 2**62)
_map_image = fields.row(
    fields.seconds, maybe(count), maybe(count), maybe(flag), maybe(flag), flag, count, count, fields.length, _version
)
_layout = fields.row(fields.between(pb.ITEM_FORM_ARRAY, pb.ITEM_FORM_DICT + 1), fields.many(text), text)


class MapName(NamedTuple):
    tenant: str
    kind: str
    container: str
    name: str

    @classmethod
    def read(cls, value: Any) -> MapName:
        name = cls(*fields.row(text, text, text, text)(value))
        fields.require(issubclass(CLASSES[name.kind], StagingMap), "a map of an unknown kind")
        return name

    def create(self, host: Host) -> StagingMap:
        containers = host.tenant(self.tenant).containers
        cls: type[StagingMap] = CLASSES[self.kind]
        fields.require(containers.find(cls, self.container, self.name) is None, "a map that another has too")
        return create_map(containers, cls, self.container, self.name)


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


def fill(staging: StagingMap, image: MapImage, items: list[ItemImage]) -> None:
    ranks = [item.rank for item in items if item.complete]
    distinct = len({(item.key, item.complete) for item in items}) == len(items) and len(set(ranks)) == len(ranks)
    fields.require(distinct, "two items in one place")
    restore(staging, image, (), items, force=False)
