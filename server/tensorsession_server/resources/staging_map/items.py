"""An item that a staging map holds by itself: one that has just come, or is large, or is unlike its neighbours."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from msgspec import Struct

from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.layouts import Hint, Layout, described_layout, merged, rebuilt, without
from tensorsession._protocol.rows import RowType, pack
from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument
from tensorsession_server.memory.chunks import Row
from tensorsession_server.memory.ledger import Account
from tensorsession_server.memory.values import size_of

# What Python spends on an item, besides its tensors.
ITEM_OVERHEAD = 400
NO_ROW = bytearray()


class Item(Struct, eq=False):
    """Its tensors are packed in `row`, or else are in `fields`, by position. That lacks any yet to come, or popped."""

    count: ClassVar[int] = 1

    key: int  # None only until the map admits it
    layout: Layout
    nbytes: int
    row_type: RowType | None
    row: bytearray
    fields: dict[int, Array] | None = None  # replaced, and never changed
    overhead: int = ITEM_OVERHEAD
    rank: int = 0  # its place in the map's order
    version: int = 0  # given when it becomes complete
    claimed: bool = False
    complete: bool = True  # False while it waits for its other parts
    saved: Any = None  # for the journal
    notes: tuple[int, ...] = ()  # see notes.py

    @classmethod
    def of(cls, key: int | None, layout: Layout, fields: dict[int, Array]) -> Item:
        return cls(key, layout, sum(map(size_of, fields.values())), None, NO_ROW, fields)  # type: ignore[arg-type]

    @property
    def whole(self) -> bool:
        return self.fields is None or len(self.fields) == len(self.layout.names)

    def item(self) -> Item:
        return self

    def tensors(self) -> dict[int, Array]:
        if self.row_type is not None:
            return dict(enumerate(self.row_type.tensors(self.row)))
        assert self.fields is not None
        return self.fields

    def as_row(self) -> Row:
        return self.layout, self.row_type, self.row if self.fields is None else list(self.fields.values())

    def hold(self, account: Account, *, force: bool = False) -> None:
        if self.fields is None:
            account.add(self.nbytes, self.overhead, force=force)
        else:
            account.hold_all(self.fields.values(), self.overhead - ITEM_OVERHEAD, force=force)

    def release(self, account: Account) -> None:
        if self.fields is None:
            account.remove(self.nbytes, self.overhead)
        else:
            account.release_all(self.fields.values(), self.overhead - ITEM_OVERHEAD)

    def joined(self, part: Item) -> tuple[Layout, dict[int, Array]]:
        """What it would be with another of its parts."""
        mine, theirs = self.layout.names, part.layout.names
        if self.notes and set(theirs) < set(mine):  # a consumer group has added fields to it
            here = dict(enumerate(map(mine.index, theirs)))
        elif len(mine) != len(theirs) or (any(mine) and any(theirs) and set(mine) != set(theirs)):
            raise InvalidArgument(
                f"the parts of item {self.key} disagree on its fields: {_listed(mine)}, then {_listed(theirs)}"
            )
        else:
            here = dict(zip(part.layout.positions(), self.layout.positions(), strict=True))
        fields, placed = self.tensors(), {here[position]: tensor for position, tensor in part.tensors().items()}
        for position in placed.keys() & fields.keys():
            field = quote(mine[position]) if mine[position] else position
            raise InvalidArgument(f"field {field} of item {self.key} has been put already", "FIELD_ALREADY_PUT")
        layout = self.layout
        if (layout.structure or part.layout.structure) and any(mine):
            positions = [here[position] for position in range(len(theirs))]
            layout = _joined_layout(layout, part.layout, positions, set(placed))
        return layout, dict(sorted((fields | placed).items()))


def part_layout(whole: Layout, given: Layout, positions: Sequence[int]) -> Layout:
    """That of an item of which only `given` has come. The other fields nest as their names say."""
    if not given.structure:
        return whole
    return _joined_layout(whole, given, positions, set(positions))


def _joined_layout(first: Layout, second: Layout, positions: Sequence[int], second_has: set[int]) -> Layout:
    """The second says how the fields that it has nest. `positions` has the first's for each of the second's."""
    hints: list[Hint] = list(first.hints)
    for hint, position in zip(second.hints, positions, strict=True):
        if position in second_has:
            hints[position] = hint
    others = set(range(len(hints))) - second_has
    nest = merged(without(first.nest, second_has), without(rebuilt(second.nest, positions), others))
    return described_layout(first.form, first.names, nest, tuple(hints))


def _listed(names: Sequence[str]) -> str:
    return quote(", ".join(names)) if any(names) else f"{len(names)} with no names"


def item_of(key: int | None, layout: Layout, tensors: Sequence[Array]) -> Item:
    """Packed, if it is small."""
    if packed := pack(tensors):
        return Item(key, layout, packed[0].nbytes, *packed)  # type: ignore[arg-type]
    return Item.of(key, layout, dict(enumerate(tensors)))
