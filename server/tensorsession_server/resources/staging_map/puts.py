"""Which puts a staging map refuses, and which it has room for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorsession._protocol.text import format_bytes
from tensorsession.errors import AlreadyExists, Error, FailedPrecondition, InvalidArgument, ResourceExhausted
from tensorsession_server.resources.staging_map.contents import MapContents
from tensorsession_server.resources.staging_map.items import Item


class Put(NamedTuple):
    """Whole items, or one part of one."""

    items: Sequence[Item]
    nbytes: int
    in_parts: bool
    # A graph op's put of a key that is there succeeds and is dropped. Any other is refused, unless it replaces.
    keep_first: bool
    replace: bool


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
    check_count(contents, len(put.items))
    if not contents.memory_limit:
        return
    key = put.items[0].key
    size = put.nbytes + (contents.incomplete[key].nbytes if put.in_parts and key in contents.incomplete else 0)
    if size > contents.memory_limit:
        what = "the batch" if len(put.items) > 1 else "the item" if key is None else f"item {key}"
        raise ResourceExhausted(
            f"{what} ({format_bytes(size)}) can never fit in {contents.label}, whose memory_limit is "
            f"{format_bytes(contents.memory_limit)}; stage less at a time, or use a map with a higher limit",
            "MAP_LIMIT",
        )


def check(contents: MapContents, put: Put) -> None:
    if contents.closed:
        raise closed_to_puts(contents)
    if put.in_parts and put.items[0].key in contents.incomplete:
        contents.incomplete[put.items[0].key].placed(put.items[0])
    check_size(contents, put)
    if not put.keep_first:
        check_keys(contents, put)


def check_keys(contents: MapContents, put: Put) -> None:
    seen = set()
    for item in put.items:
        key = item.key
        if key is None:
            continue
        if key in seen:
            raise AlreadyExists(f"key {key} is twice in the batch; give each item a key of its own", "KEY_EXISTS")
        there = key in contents.ready or key in contents.claimed or (key in contents.incomplete and not put.in_parts)
        if there and not put.replace:
            raise AlreadyExists(
                f"key {key} is in {contents.label} already; pop it first, replace it, or use another key", "KEY_EXISTS"
            )
        seen.add(key)


def has_room(contents: MapContents, put: Put) -> bool:
    """A replace counts for what it adds, so one that adds nothing fits a map that is full, or over a later limit."""
    count, size = 0 if put.in_parts else len(put.items), put.nbytes
    if put.replace:
        for item in put.items:
            old, parts = contents.complete_item(item.key), contents.incomplete.get(item.key)
            count -= old is not None
            size -= sum([each.nbytes for each in (old, parts) if each])
    if contents.memory_limit and contents.nbytes + size > contents.memory_limit and (size > 0 or not put.replace):
        return False
    return (
        not contents.capacity or not count or len(contents.ready) + len(contents.claimed) + count <= contents.capacity
    )
