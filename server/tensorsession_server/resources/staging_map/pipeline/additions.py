"""New fields for items that stay in their map, for other consumer groups to read."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.layouts import DICTS, Layout, Node, described_layout, merged, paths, rebuilt, without
from tensorsession._protocol.stacks import Stack
from tensorsession._protocol.text import quote
from tensorsession.errors import Error, InvalidArgument
from tensorsession.v1.staging_map_pb2 import ITEM_FORM_DICT
from tensorsession_server.memory.chunks import ColumnChunk
from tensorsession_server.memory.values import size_of
from tensorsession_server.resources.staging_map.blocks import Block, Span
from tensorsession_server.resources.staging_map.items import Item, item_of
from tensorsession_server.resources.staging_map.map import StagingMap
from tensorsession_server.resources.staging_map.pipeline.selection import readable
from tensorsession_server.resources.staging_map.store import Part
from tensorsession_server.resources.staging_map.versions import CLOCK

# Fewer rows cost less as single items.
_LEAST_CHUNK_ROWS = 8
_NONE_MISSING: frozenset[int] = frozenset()


@functools.lru_cache(maxsize=256)
def widened(layout: Layout, missing: frozenset[int], added: Layout) -> tuple[Layout, list[int]]:
    """The layout with those fields too, and their positions. They may be some that an incomplete item is `missing`."""
    old, new = _as_dict(layout, "the item"), _as_dict(added, "the new fields")
    names, hints, positions = list(layout.names), list(layout.hints), []
    places = {name: position for position, name in enumerate(names)}
    for name, hint in zip(added.names, added.hints, strict=True):
        if (position := places.get(name, len(names))) < len(names) and position not in missing:
            raise InvalidArgument(f"it has field {quote(name)} already", "FIELD_ALREADY_PUT")
        names[position : position + 1], hints[position : position + 1] = [name], [hint]
        positions.append(position)
    try:
        nest = merged(without(old, missing.intersection(positions)), rebuilt(new, positions))  # type: ignore[arg-type]
    except InvalidArgument:
        raise InvalidArgument("it has something else under the same name already", "FIELD_ALREADY_PUT") from None
    assert isinstance(nest, Node) and isinstance(layout.nest, Node)
    if layout.nest.type == "tensordict":
        nest = replace(nest, type="tensordict")
    return described_layout(ITEM_FORM_DICT, names, nest, tuple(hints)), positions


def _as_dict(layout: Layout, what: str) -> Node:
    nest = layout.nest
    if not (isinstance(nest, Node) and nest.type in (*DICTS, "tensordict") and not nest.batch_dims and paths(nest)):
        raise InvalidArgument(f"{what} must be a dict with some array in it; or put the result into another map")
    return replace(nest, type="dict") if nest.type == "tensordict" else nest


def check(staging: StagingMap, additions: Sequence[Stack]) -> int:
    """Raises unless all of them can be added. Returns about how many bytes that will copy."""
    planned: dict[int, tuple[Layout, frozenset[int]]] = {}
    size = 0
    for stack in additions:
        size += sum(map(size_of, stack.columns))
        for place, part in staging.locate(stack.keys):
            keys, shapes = stack.keys[place : place + part.count].tolist(), _shapes(part)
            size += part.nbytes * isinstance(part, Span)
            if len(additions) == 1 and len(shapes) == 1:
                keys = keys[:1]
            for key, shape in zip(keys, shapes * (len(keys) // len(shapes)), strict=True):
                layout, missing = planned.get(key, shape)
                try:
                    layout, positions = widened(layout, missing, stack.layout)
                except Error as error:
                    raise type(error)(f"cannot add fields to item {key}: {error.message}", error.reason) from None
                planned[key] = layout, missing and missing.difference(positions)
    return size


def _shapes(part: Part) -> list[tuple[Layout, frozenset[int]]]:
    """One for all of its items, or else one for each."""
    if isinstance(part, Item):
        return [(part.layout, _missing(part))]
    if isinstance(chunk := part.block.chunk, ColumnChunk):
        return [(chunk.layout, _NONE_MISSING)]
    return [(item.layout, _NONE_MISSING) for item in readable(part).items()]


def _missing(item: Item) -> frozenset[int]:
    return _NONE_MISSING if item.whole else frozenset(range(len(item.layout.names))).difference(item.tensors())


def add(staging: StagingMap, stack: Stack) -> None:
    """It has passed the check. The items keep their places and versions, and the map's limits do not apply."""
    by_block: dict[Block, list[tuple[Array, Array]]] = {}
    singles: list[int] = []
    for place, part in list(staging.locate(stack.keys)):
        if isinstance(part, Span) and isinstance(part.block.chunk, ColumnChunk):
            by_block.setdefault(part.block, []).append((part.numbers, np.arange(place, place + part.count)))
        else:
            singles += range(place, place + part.count)
    for block, runs in by_block.items():
        rows, places = map(np.concatenate, zip(*runs, strict=True))
        if len(rows) < min(_LEAST_CHUNK_ROWS, block.count):
            singles += places.tolist()
        else:
            order = np.argsort(rows)
            _widen_rows(staging, block, rows[order], stack.layout, [each[places[order]] for each in stack.columns])
    for place in singles:
        _widen_item(staging, int(stack.keys[place]), stack.layout, [each[place, ...].copy() for each in stack.columns])


def _widen_rows(staging: StagingMap, block: Block, rows: Array, added: Layout, columns: list[Array]) -> None:
    chunk = block.chunk.in_memory()
    assert isinstance(chunk, ColumnChunk) and chunk.arrays is not None
    own = chunk.arrays if len(rows) == block.count else [column[rows] for column in chunk.arrays]
    staging.store.rewrite(block, rows, ColumnChunk(widened(chunk.layout, _NONE_MISSING, added)[0], [*own, *columns]))


def _widen_item(staging: StagingMap, key: int, added: Layout, tensors: list[Array]) -> None:
    part = staging.store.find(key) or staging.incomplete[key]
    old = readable(part).item() if isinstance(part, Span) else part
    layout, positions = widened(old.layout, _missing(old), added)
    fields = dict(sorted((old.tensors() | dict(zip(positions, tensors, strict=True))).items()))
    if not old.complete:
        staging.account.hold_all(tensors, force=True)
        old.layout, old.fields, size = layout, fields, sum(map(size_of, tensors))
        old.nbytes += size
        staging.last_version = CLOCK.next()
        staging.note_growth(old, size)
        staging.announce([old])
        return
    if isinstance(part, Span) and part.block.count > 1:  # or it would keep its whole chunk
        fields = {position: tensor.copy() for position, tensor in fields.items()}
    item = item_of(key, layout, list(fields.values())) if old.whole else Item.of(key, layout, fields)
    item.rank, item.version, item.notes = old.rank, old.version, old.notes
    item.hold(staging.account, force=True)
    staging.store.drop(part)
    staging.store.add(item)
