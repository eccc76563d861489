"""The items of a staging map."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument
from tensorsession.v1 import staging_map_pb2 as pb
from tensorsession_server.memory.values import size_of


class Layout(NamedTuple):
    """The form of an item, and the name of each of its fields. Only a dict's are not empty."""

    form: pb.ItemForm
    names: tuple[str, ...]

    @classmethod
    def unnamed(cls, count: int) -> Layout:
        return cls(pb.ITEM_FORM_ARRAY if count == 1 else pb.ITEM_FORM_TUPLE, ("",) * count)

    def positions(self) -> list[int]:
        """Where a graph op's components 0, 1, ... are: it sees a dict's fields in sorted order."""
        return sorted(range(len(self.names)), key=self.names.__getitem__)


class Item:
    """`fields` has a tensor for each position of the layout, but for those yet to come or popped already."""

    __slots__ = ("fields", "key", "layout", "nbytes", "rank", "version")

    def __init__(self, key: int | None, layout: Layout, fields: dict[int, Array], nbytes: int | None = None) -> None:
        self.key: int = key  # type: ignore[assignment]  # None only until the map admits it
        self.layout = layout
        self.fields = fields
        self.nbytes = sum(map(size_of, fields.values())) if nbytes is None else nbytes
        self.rank = 0  # its place in the map's order
        self.version = 0  # given when it becomes complete

    @property
    def whole(self) -> bool:
        return len(self.fields) == len(self.layout.names)

    def placed(self, part: Item) -> dict[int, Array]:
        """The fields of another part of this item, by their positions here."""
        mine, theirs = self.layout.names, part.layout.names
        if len(mine) != len(theirs) or (any(mine) and any(theirs) and set(mine) != set(theirs)):
            raise InvalidArgument(
                f"the parts of item {self.key} disagree on its fields: {_listed(mine)}, then {_listed(theirs)}"
            )
        here = dict(zip(part.layout.positions(), self.layout.positions(), strict=True))
        placed = {here[position]: tensor for position, tensor in part.fields.items()}
        for position in placed.keys() & self.fields.keys():
            field = quote(mine[position]) if mine[position] else position
            raise InvalidArgument(f"field {field} of item {self.key} has been put already", "FIELD_ALREADY_PUT")
        return placed


def tensors_of(items: Iterable[Item]) -> list[Array]:
    return [tensor for item in items for tensor in item.fields.values()]


def _listed(names: Sequence[str]) -> str:
    return quote(", ".join(names)) if any(names) else f"{len(names)} with no names"
