"""Which puts a staging map refuses, and which it has room for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from tensorsession._protocol.text import format_bytes
from tensorsession.errors import AlreadyExists, Error, FailedPrecondition, InvalidArgument, ResourceExhausted
from tensorsession_server.resources.staging_map.contents import CHOSEN_KEYS_END, MapContents
from tensorsession_server.resources.staging_map.store import any_among


class Put(Struct, gc=False):
    """Whole items and blocks, or one part of an item. Only single items can replace."""

    entries: Sequence[Any]
    count: int
    nbytes: int
    # Those that it states: a tuple or list, or an array if it does not replace.
    keys: Any
    in_parts: bool = False
    replace: bool = False
    # A graph op's put of a key that is there succeeds and is dropped. Any other is refused, unless it replaces.
    keep_first: bool = False

    @property
    def stored_bytes(self) -> int:
        """About what it adds to the log."""
        return self.nbytes + 24 * self.count + 512 * len(self.entries)


def closed_to_puts(contents: MapContents) -> Error:
    return FailedPrecondition(f"{contents.label} is closed, and takes no puts until it is cleared", "MAP_CLOSED")


def check_count(contents: MapContents, count: int) -> None:
    if contents.capacity and count > contents.capacity:
        raise InvalidArgument(
            f"{count} items can never be in {contents.label} at once, as its capacity is {contents.capacity}; use "
            "smaller batches, or a map with a higher capacity",
            "MAP_LIMIT",
        )


def check_size(contents: MapContents, put: Put) -> None:
    check_count(contents, put.count)
    if not contents.memory_limit:
        return
    earlier = contents.incomplete.get(put.keys[0]) if put.in_parts else None
    size = put.nbytes + (earlier.nbytes if earlier else 0)
    if size > contents.memory_limit:
        what = "the batch" if put.count > 1 else f"item {put.keys[0]}" if len(put.keys) else "the item"
        raise ResourceExhausted(
            f"{what} ({format_bytes(size)}) can never fit in {contents.label}, whose memory_limit is "
            f"{format_bytes(contents.memory_limit)}; stage less at a time, or use a map with a higher limit",
            "MAP_LIMIT",
        )


def check(contents: MapContents, put: Put) -> None:
    if contents.closed:
        raise closed_to_puts(contents)
    if put.in_parts and put.keys[0] in contents.incomplete:
        contents.incomplete[put.keys[0]].joined(put.entries[0])
    if contents.capacity or contents.memory_limit:
        check_size(contents, put)
    if len(put.keys) and not put.keep_first:
        check_keys(contents, put)


def check_keys(contents: MapContents, put: Put) -> None:
    keys = put.keys
    if len(keys) > 1 and len(twice := (keys := np.sort(keys))[1:][keys[1:] == keys[:-1]]):
        raise AlreadyExists(f"key {twice[0]} is twice in the batch; give each item a key of its own", "KEY_EXISTS")
    if put.replace or not len(keys) or (keys[0] >= contents.next_key and keys[-1] < CHOSEN_KEYS_END):
        return
    there = contents.store.any_of(keys := np.asarray(keys, np.int64))
    if there is None and contents.incomplete and not put.in_parts:
        there = any_among(keys, contents.incomplete)
    if there is not None:
        raise AlreadyExists(
            f"key {there} is in {contents.label} already; pop it first, replace it, or use another key", "KEY_EXISTS"
        )


def has_room(contents: MapContents, put: Put) -> bool:
    """A replace counts for what it adds, so one that adds nothing fits a map that is full, or over a later limit."""
    if not (contents.capacity or contents.memory_limit):
        return True
    store, count, size = contents.store, 0 if put.in_parts else put.count, put.nbytes
    for key in put.keys if put.replace else ():
        old, parts = store.find(key), contents.incomplete.get(key)
        count -= old is not None
        size -= sum([each.nbytes for each in (old, parts) if each])
    if contents.memory_limit and contents.nbytes + size > contents.memory_limit and (size > 0 or not put.replace):
        return False
    return not contents.capacity or not count or store.size + store.taken + count <= contents.capacity
