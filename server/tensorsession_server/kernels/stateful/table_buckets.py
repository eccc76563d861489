"""What sets a dense hash table apart: keys that may be vectors, two reserved keys, and an export of all its buckets.

Its entries are kept as any other table's. The buckets are laid out only for an export, since TensorFlow imports them
as they are, and so finds a key only where its own probing would have put it.
"""

from __future__ import annotations

import numpy as np

from tensorsession._protocol.dtypes import STRING, Array
from tensorsession._protocol.strings import join_strings, split_strings
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arrays import full, zeros
from tensorsession_server.kernels.strings.hashing import hashes_of, murmur
from tensorsession_server.kernels.strings.texts import strings_of
from tensorsession_server.resources.table import Buckets, Layer, TableSpec


def is_reserved(spec: TableSpec, rows: Array) -> Array:
    """For each key, which is a row here, whether it marks a bucket as empty or deleted."""
    reserved: Array = np.logical_or.reduce([(rows == mark.reshape(-1)).all(1) for mark in spec.reserved_keys])
    return reserved


def stored_keys(spec: TableSpec, keys: Array) -> Array:
    """A vector, in which a key of several elements is one string."""
    if spec.buckets is None:
        return keys.reshape(-1)
    rows = keys.reshape(-1, spec.buckets.empty_key.size)
    if is_reserved(spec, rows).any():
        raise InvalidArgument("the empty_key and the deleted_key of a dense table cannot be used as keys")
    if rows.shape[1] == 1:
        return rows[:, 0]
    return strings_of(map(join_strings, rows.tolist()) if rows.dtype == STRING else (row.tobytes() for row in rows))


def _rows(buckets: Buckets, stored: Array) -> Array:
    width, dtype = buckets.empty_key.size, buckets.empty_key.dtype
    if width == 1:
        return stored[:, None]
    if dtype == STRING:
        return strings_of((text for key in stored for text in split_strings(memoryview(key), width)), (-1, width))
    return np.frombuffer(b"".join(stored), dtype).reshape(-1, width)


def _hashes(rows: Array) -> Array:
    words = hashes_of(murmur, rows) if rows.dtype == STRING else rows.astype(np.uint64)
    if words.shape[1] == 1:
        return words[:, 0]
    state = np.zeros(len(words), np.uint64)
    for column in words.T:
        state ^= column + np.uint64(0x9E3779B97F4A7800) + (state << 10) + (state >> 4)
    return state


def _slots(hashes: Array, count: int) -> Array:
    """Probe n of a key is n(n+1)/2 buckets on from its first. Keys with one first bucket try several probes at once."""
    homes = (hashes % np.uint64(count)).astype(np.int64)
    slots, is_taken, probes_made = np.empty(len(homes), np.int64), np.zeros(count, bool), np.zeros(count, np.int64)
    pending = np.argsort(homes, kind="stable")
    while pending.size:
        home = homes[pending]
        probes = probes_made[home] + np.arange(len(home)) - np.searchsorted(home, home)
        np.add.at(probes_made, home, 1)
        tried, first = np.unique((home + probes * (probes + 1) // 2) % count, return_index=True)
        winners = first[~is_taken[tried]]
        slots[pending[winners]] = tried[~is_taken[tried]]
        is_taken[tried] = True
        pending = np.delete(pending, winners)
    return slots


def laid_out(buckets: Buckets, layer: Layer) -> tuple[Array, Array]:
    """The key and the value of every bucket, as two matrices."""
    count = buckets.initial_count
    while len(layer.keys) > count * buckets.max_load:
        count *= 2
    keys = full((count, buckets.empty_key.size), buckets.empty_key)
    values = layer.values if layer.values.ndim == 2 else layer.values[:, None]
    all_values = zeros((count, values.shape[1]), values.dtype)
    rows = _rows(buckets, layer.keys)
    slots = _slots(_hashes(rows), count)
    keys[slots], all_values[slots] = rows, values
    return keys, all_values
