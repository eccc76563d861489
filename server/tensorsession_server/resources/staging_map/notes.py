"""What a map notes of an item for each consumer group. A map with none has one note an item, for all its takes.

A note is a count of failed attempts and two flags. An item has no notes until one of them would differ from 0.
"""

from __future__ import annotations

import numpy as np

from tensorsession._protocol.dtypes import Array
from tensorsession_server.resources.staging_map.items import Item
from tensorsession_server.resources.staging_map.store import Part

# The group has committed it; one of its members has taken it.
DONE, OUT = 0x8000, 0x4000
FAILURES = OUT - 1
# A restart gives back what was taken.
LASTING = DONE | FAILURES


def read(part: Part, group: int) -> Array:
    if isinstance(part, Item):
        return np.array([part.notes[group] if part.notes else 0], np.uint16)
    return np.zeros(part.count, np.uint16) if part.block.notes is None else part.block.notes[part.rows, group]


def write(part: Part, group: int, width: int, notes: Array) -> None:
    if isinstance(part, Item):
        old = part.notes or (0,) * width
        part.notes = (*old[:group], int(notes[0]), *old[group + 1 :])
        return
    if part.block.notes is None:
        part.block.annotate(np.zeros((part.block.count, width), np.uint16))
    assert part.block.notes is not None
    part.block.notes[part.rows, group] = notes


def count_flagged(part: Part, flag: int) -> Array:
    """For each item, how many groups have that flag."""
    if isinstance(part, Item):
        return np.array([sum([bool(note & flag) for note in part.notes])])
    notes = part.block.notes
    return np.zeros(part.count, int) if notes is None else np.count_nonzero(notes[part.rows] & flag, axis=1)


def only(part: Part, wanted: Array) -> list[Part]:
    """The items for which `wanted` is true."""
    return [*part.only(wanted)] if not isinstance(part, Item) else [part] if wanted[0] else []
