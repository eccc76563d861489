"""A replay buffer as documents. A snapshot has a whole one, and the log has a whole one and then what changed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import numpy as np

from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.layouts import layout_of
from tensorsession_server.memory.chunks import Chunk, ColumnChunk
from tensorsession_server.resources import fields
from tensorsession_server.resources.registry import Document
from tensorsession_server.resources.replay_buffer.contents import Contents, Counts
from tensorsession_server.resources.replay_buffer.pages import Page
from tensorsession_server.resources.replay_buffer.schema import Schema

# `after` is the key of the episode's step before, or the item's own. `drawn_in` is the shuffle's pass, plus 1.
_COLUMNS = {"keys": np.int64, "priorities": np.float64, "times": np.uint32, "after": np.int64, "drawn_in": np.int64}


def document_of(contents: Contents, stated: dict[str, Any], keys: Array | None) -> Document:
    """Of the items with these keys, or else of all. It leaves out a column that says nothing."""
    table, schema = contents.table, contents.schema
    if keys is None:
        slots: Any = table.live()
        gone = np.zeros(0, np.int64)
    else:
        slots, there = table.find(keys)
        slots, gone = slots[there], keys[~there]
    columns = {"keys": table.keys[slots], "priorities": table.priorities[slots], "times": table.times[slots]}
    if table.behind is not None:
        columns["after"] = table.keys[slots - table.behind[slots]]
    if contents.settings.sampler == "shuffle":
        columns["drawn_in"] = table.drawn[slots] * np.int64(contents.counts.shuffle_pass + 1)
    return {
        "settings": dict(stated),
        "counts": msgspec.to_builtins(contents.counts),
        "random": contents.random.bit_generator.state,
        "schema": schema and (schema.layout, schema.specs),
        "arrays": columns | {"gone": gone},
    }


def fill(contents: Contents, documents: Sequence[Document], pages: Iterable[tuple[Chunk, Any]]) -> None:
    """It is empty, and has its settings. Each of `pages` is a chunk and its label."""
    last = documents[-1]
    contents.counts = msgspec.convert(last["counts"], Counts)
    contents.random.bit_generator.state = last["random"]
    if last["schema"] is not None:
        specs = fields.many(fields.row(fields.dtype, fields.shape))(last["schema"][1])
        contents.schema = Schema(layout_of(*last["schema"][0]), specs)
        fields.require(len(specs) == len(contents.schema.layout.names), "too few or too many fields")
    append(contents, documents, pages)


def append(contents: Contents, documents: Sequence[Document], pages: Iterable[tuple[Chunk, Any]]) -> None:
    """Only their items, whose keys are above all that it has."""
    items, table = _latest(documents), contents.table
    contents.make_room(len(items["keys"]))
    slots = table.append(items["keys"], items["priorities"])
    contents.check_priorities(items["priorities"])
    table.times[slots], table.drawn[slots] = items["times"], items["drawn_in"] > contents.counts.shuffle_pass
    earlier, there = table.slots_of(items["after"])
    if (linked := there & (earlier < slots)).any():
        table.link(earlier[linked], slots[linked])
    placed = table.size - len(slots)
    for chunk, label in pages:
        fields.require(
            isinstance(chunk, ColumnChunk) and contents.schema and contents.schema.fits(chunk), "a stray chunk"
        )
        page = Page(chunk, label)
        slots, there = table.slots_of(page.keys)
        fields.require(len(slots) == chunk.count and there.any(), "a chunk with the wrong keys")
        chunk.live_bytes = chunk.size_of(rows := np.flatnonzero(there), len(rows))
        chunk.hold(contents.account, page.overhead)
        contents.pages.add(page, slots[rows], rows)
        placed += len(rows)
    fields.require(placed == table.size == len(table.live()), "items that no chunk has")
    contents.forget_choices()


def _latest(documents: Sequence[Document]) -> dict[str, Array]:
    """Each item's last row, by key."""
    parts: dict[str, list[Array]] = {name: [] for name in _COLUMNS}
    for document in documents:
        given = document["arrays"]
        given = {"after": given["keys"], "drawn_in": np.zeros(len(given["keys"]), np.int64)} | given
        for name, dtype in _COLUMNS.items():
            fields.require(given[name].dtype == dtype and given[name].shape == (len(given["keys"]),), "a stray column")
            parts[name].append(given[name])
    items = {name: np.concatenate(own) for name, own in parts.items()}
    keys, from_end = np.unique(items["keys"][::-1], return_index=True)
    kept = from_end[~np.isin(keys, np.concatenate([document["arrays"]["gone"] for document in documents]))]
    return {name: column[::-1][kept] for name, column in items.items()}
