"""How a resize splits and joins the partitions of a map. No item is taken meanwhile, and no call is served."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from tensorsession._protocol.dtypes import Array
from tensorsession_server.resources.registry import Document, Source
from tensorsession_server.resources.staging_map.blocks import GONE, READY, Span
from tensorsession_server.resources.staging_map.images import BlockImage, ItemImage, MapImage, put_in
from tensorsession_server.resources.staging_map.map import StagingMap
from tensorsession_server.resources.staging_map.versions import CLOCK

# Says which of some keys are meant.
Choice: TypeAlias = Callable[[Array], Array]

_COUNTS = [name for name in MapImage._fields if name.startswith("total_")]


class Tally(StagingMap, kind="tally", noun="map"):
    """An empty map with the counts of partitions whose shards are leaving, until it is decided that they do."""


def add_counts(staging: StagingMap, other: StagingMap | MapImage) -> None:
    if staging.journal is not None:
        staging.journal.before_change()
    for name in _COUNTS:
        setattr(staging, name, getattr(staging, name) + getattr(other, name))


def share_of(document: Document, chosen: Choice) -> Document:
    """The captured map, with only those items."""
    singles = [entry for entry in document["entries"] if not isinstance(entry, BlockImage)]
    kept = chosen(np.array([entry[0] for entry in singles], np.int64))
    entries = [entry for entry, is_kept in zip(singles, kept.tolist(), strict=True) if is_kept]
    for block in document["entries"]:
        if isinstance(block, BlockImage):
            rows = chosen(block.keys)
            if block.states:
                rows &= np.frombuffer(block.states, np.uint8) != GONE
            if rows.any():
                entries.append(
                    dataclasses.replace(block, states=np.where(rows, READY, GONE).astype(np.uint8).tobytes())
                )
    return document | {"entries": entries}


def emptied(document: Document) -> Document:
    """The stored map, with its settings alone."""
    row = [0 if name in _COUNTS else value for name, value in zip(MapImage._fields, document["map"], strict=True)]
    return document | {"map": row, "entries": []}


def join(staging: StagingMap, document: Document, source: Source) -> None:
    """Adds the stored items ahead of the map's own, in their order. They stay counted where they were put."""
    image = MapImage.read(document["map"])
    staging.state_settings(image.capacity, image.memory_limit, image.ordered, None, image.spill)
    if staging.journal is not None:
        staging.journal.before_change()
    staging.closed |= image.closed
    staging.next_key = max(staging.next_key, image.next_key)  # so that no key is chosen twice
    staging.last_version = max(staging.last_version, image.last_version)
    CLOCK.pass_by(image.last_version)
    # Each rank is below the count of puts, or else a key, which an ordered map uses anyway.
    shift = 0 if staging.ordered else staging.store.first_rank() - image.total_put
    entry: Any
    for stored in document["entries"]:
        if type(stored) is dict:
            chunk, notes = source.chunk(stored["chunk"]), stored.get("notes")
            block = BlockImage.read(chunk, stored["labels"], stored["gaps"], source.tensor, notes)
            entry = dataclasses.replace(block, ranks=block.ranks + shift).entry()
        else:
            entry = ItemImage.read(stored, source.tensor).entry()
            entry.rank += shift
        put_in(staging, entry)
        if staging.journal is not None:
            staging.journal.on_change(entry)


def drop(staging: StagingMap, chosen: Choice) -> None:
    """Removes those items, and counts none as popped."""
    store = staging.store
    keys = np.array([*store.singles, *staging.incomplete], np.int64)
    for block in list(store.blocks):
        if len(rows := np.flatnonzero(chosen(block.keys) & (block.marks == READY))):
            staging.drop(Span(block, rows, len(rows)))
    for key in keys[chosen(keys)].tolist():
        staging.drop_key(key)
