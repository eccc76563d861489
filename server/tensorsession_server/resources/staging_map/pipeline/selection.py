"""Which fields a take wants, and whether an item has them."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.layouts import DICTS, Layout, Nest, Node, layout_of_nest, paths, rebuilt
from tensorsession_server.memory.chunks import ColumnChunk
from tensorsession_server.resources.staging_map.blocks import Block, Span
from tensorsession_server.resources.staging_map.items import item_of
from tensorsession_server.resources.staging_map.store import Part


class Selection(NamedTuple):
    fields: tuple[str, ...] = ()
    group_by: str = ""
    group_size: int = 0


EVERYTHING = Selection()


class Projection(NamedTuple):
    layout: Layout
    positions: list[int]  # in the whole item


@functools.lru_cache(maxsize=256)
def projection(layout: Layout, fields: tuple[str, ...]) -> Projection | None:
    """None if the layout lacks any of them. What is left of a record or a sequence is a dict."""
    lacking = set(fields)
    parents = {field[:place] for field in fields for place, letter in enumerate(field) if letter == "/"}

    def pruned(node: Node, prefix: str, wanted: bool) -> Node:
        kept: dict[str | int, Nest] = {}
        for key, value in zip(node.keys or range(len(node.values)), node.values, strict=True):
            path = f"{prefix}{key}"
            inner = pruned(value, f"{path}/", path in fields) if path in parents and isinstance(value, Node) else None
            if path in fields:
                lacking.discard(path)
                kept[key] = value
            elif inner is not None and inner.values:
                kept[key] = inner
        if wanted or (len(kept) == len(node.values) and tuple(kept.values()) == node.values):
            return node
        if node.type not in (*DICTS, "tensordict"):
            node = Node("dict")
        return replace(node, values=tuple(kept.values()), keys=tuple(kept))

    nest = pruned(layout.nest, "", False) if isinstance(layout.nest, Node) else None
    if lacking or not (positions := list(paths(nest))):
        return None
    places = [0] * len(layout.names)
    for place, position in enumerate(positions):
        places[position] = place
    hints = tuple([layout.hints[position] for position in positions])
    return Projection(layout_of_nest(rebuilt(nest, places), hints), positions)


@functools.lru_cache(maxsize=256)
def position_of(layout: Layout, field: str) -> int | None:
    """Of the tensor that has this path."""
    return next((position for position, path in paths(layout.nest).items() if path == field), None)


@functools.lru_cache(maxsize=256)
def needed_by(layout: Layout, selection: Selection) -> frozenset[int] | None:
    """The positions that an item must have. None if no item of this layout will do."""
    needed: list[int | None] = [position_of(layout, selection.group_by)] if selection.group_by else []
    if selection.fields:
        found = projection(layout, selection.fields)
        needed += found.positions if found else [None]
    return None if None in needed else frozenset(needed)  # type: ignore[arg-type]


def projected(parts: Sequence[Part], fields: tuple[str, ...]) -> list[Part]:
    """Copies that no map holds, with those fields alone."""
    return [each for part in parts for each in _projected(part, fields)]


def _projected(part: Part, fields: tuple[str, ...]) -> Iterator[Part]:
    if isinstance(part, Span) and isinstance(chunk := part.block.chunk, ColumnChunk):
        found = projection(chunk.layout, fields)
        assert found is not None
        yield Block(ColumnChunk(found.layout, chunk.read(part.rows, found.positions)), part.keys).whole()
        return
    for item in part.items() if isinstance(part, Span) else (part,):
        found, tensors = projection(item.layout, fields), item.tensors()
        assert found is not None
        yield item_of(item.key, found.layout, [tensors[position] for position in found.positions])


def readable(span: Span) -> Span:
    """The same rows, in memory even if they have spilled."""
    if span.block.chunk.arrays is not None:
        return span
    twin = span.block.twin()
    twin.chunk = span.block.chunk.in_memory()
    return Span(twin, span.rows, span.count)


def columns_of(part: Part, field: str) -> list[Array | None]:
    """The field's values, as one column or as one for each item. None stands for items that lack it."""
    if isinstance(part, Span) and isinstance(chunk := part.block.chunk, ColumnChunk):
        position = position_of(chunk.layout, field)
        return [None if position is None else chunk.in_memory().read(part.rows, [position])[0]]
    items = readable(part).items() if isinstance(part, Span) else (part,)
    tensors = (item.tensors().get(position_of(item.layout, field)) for item in items)  # type: ignore[arg-type]
    return [None if tensor is None else tensor[np.newaxis] for tensor in tensors]
