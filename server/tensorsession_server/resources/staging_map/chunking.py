"""Makes chunks of single items."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import groupby
from operator import attrgetter

import numpy as np

from tensorsession._protocol.dtypes import Array
from tensorsession_server.memory.chunks import Chunk, ColumnChunk, MixedChunk
from tensorsession_server.resources.staging_map.blocks import Block
from tensorsession_server.resources.staging_map.items import Item

LEAST_RUN, MOST_CHUNKED_BYTES = 32, 16 * 1024
_MOST_ROWS = 4096


def is_small(item: Item, is_own: Callable[[Array], bool]) -> bool:
    """Whether it may be copied into a chunk. `is_own` says that nothing else names a tensor."""
    tensors = () if item.fields is None else item.fields.values()
    if item.nbytes > MOST_CHUNKED_BYTES or not item.whole:
        return False
    return all(each.size <= MOST_CHUNKED_BYTES and is_own(each) for each in tensors)


def chunk_of(items: Sequence[Item], *, alike: bool) -> Chunk:
    """Items are `alike` if they have one layout, and are packed rows of one type."""
    if alike:
        assert items[0].row_type is not None
        return ColumnChunk(items[0].layout, items[0].row_type.columns(list(map(attrgetter("row"), items))))
    sizes = np.fromiter(map(attrgetter("nbytes"), items), np.int64, len(items))
    return MixedChunk.of([item.as_row() for item in items], sizes)


def chunked(entries: list[Item | Block], is_own: Callable[[Array], bool]) -> list[Item | Block]:
    """Those of a put, in the same order, with each long run of small items as blocks."""

    def kind(entry: Item | Block) -> bool | None:
        return entry.key is None if isinstance(entry, Item) and is_small(entry, is_own) else None

    result: list[Item | Block] = []
    for unkeyed, group in groupby(entries, kind):
        run: list[Item] = list(group)  # type: ignore[arg-type]
        if unkeyed is None or len(run) < LEAST_RUN:
            result += run
            continue
        for start in range(0, len(run), _MOST_ROWS):
            items = run[start : start + _MOST_ROWS]
            alike = items[0].row_type is not None and len({(each.layout, each.row_type) for each in items}) == 1
            keys = None if unkeyed else np.array([item.key for item in items], np.int64)
            result.append(Block(chunk_of(items, alike=alike), keys))
    return result
