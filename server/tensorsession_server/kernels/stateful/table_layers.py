"""Finds and changes a table's entries. Keys are a vector here, and no array is written to once it is in a layer."""

from __future__ import annotations

import numpy as np

from tensorsession._protocol.dtypes import Array
from tensorsession_server.kernels import work
from tensorsession_server.resources.table import Entries, Layer

# Sorting or searching costs this many bytes' worth of plain arithmetic for each key.
KEY_EFFORT = 128


def find(entries: Entries, keys: Array, values: Array | None = None) -> Array:
    """Which of the keys are present. Their rows of `values`, if that is given, are overwritten with theirs."""
    present = np.zeros(len(keys), bool)
    unsettled = np.arange(len(keys))
    for layer in reversed(entries.layers):
        wanted = keys[unsettled]
        rows = np.minimum(np.searchsorted(layer.keys, wanted), len(layer.keys) - 1)
        matched = layer.keys[rows] == wanted
        live = matched & layer.live[rows]
        present[unsettled[live]] = True
        if values is not None:
            values[unsettled[live]] = layer.values[rows[live]]
        unsettled = unsettled[~matched]
    return present


def changed(entries: Entries, keys: Array, values: Array, *, live: bool) -> Entries:
    """`entries` with these keys set, or if they are not `live`, removed. Of equal keys the last counts."""
    if not len(keys):
        return entries
    newest = _sorted(Layer(keys, values, np.full(len(keys), live)))
    size = entries.size + live * len(newest.keys) - int(find(entries, newest.keys).sum())
    layers = [*entries.layers, newest]
    # Each layer stays under half the size of the one before, so a key is merged only a logarithmic number of times.
    while len(layers) > 1 and len(layers[-2].keys) <= 2 * len(layers[-1].keys):
        layers[-2:] = [merged(layers[-2:], keep_removed=len(layers) > 2)]
    return Entries(tuple(layers), size) if size else Entries()


def merged(layers: list[Layer], *, keep_removed: bool) -> Layer:
    count = sum(len(layer.keys) for layer in layers)
    work.reserve((count, KEY_EFFORT + 2 * layers[0].values[:1].nbytes), np.dtype(np.uint8))
    layer = _sorted(Layer(*map(np.concatenate, zip(*layers, strict=True))))
    return layer if keep_removed else Layer(*(array[layer.live] for array in layer))


def _sorted(layer: Layer) -> Layer:
    order = np.argsort(layer.keys, kind="stable")
    keys = layer.keys[order]
    last_of_each = order[np.append(keys[1:] != keys[:-1], True)]
    return Layer(*(array[last_of_each] for array in layer))
