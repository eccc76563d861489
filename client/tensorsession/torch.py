"""For PyTorch: results as its tensors, and a staging map as a dataset."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tensorsession._arguments import duration
from tensorsession._dtypes import BFLOAT16
from tensorsession._relay import MapLocation, pops
from tensorsession._sync import StagingMap
from tensorsession._tensor import Tensor
from tensorsession.errors import InvalidArgument

try:
    import torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError("tensorsession.torch needs PyTorch: pip install torch", name="torch") from None

__all__ = ["StagingMapDataset", "to_torch"]

_IMPORTING_PROCESS = os.getpid()  # any other that has this module is a fork


def to_torch(value: Any) -> Any:
    """A result as a `torch.Tensor` that shares its memory; or a dict, tuple or list with each array in it so.

    PyTorch has no strings, so those become `bytes`, or lists of them. What is no array, such as a key, stays.
    """
    if isinstance(value, Mapping):
        return {name: to_torch(each) for name, each in value.items()}
    if isinstance(value, tuple | list):
        converted = [to_torch(each) for each in value]
        return tuple(converted) if isinstance(value, tuple) else converted
    if not isinstance(value, np.ndarray | np.generic | Tensor):
        return value
    array = np.asarray(value)
    if array.dtype.kind in "OSUT":
        return array.tolist()
    flags = array.flags
    if not (flags.writeable and flags.aligned and array.dtype.isnative) or any(step < 0 for step in array.strides):
        array = array.astype(array.dtype if array.dtype.isnative else array.dtype.newbyteorder())
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


class StagingMapDataset(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """Pops a map's items, as `to_torch` gives them, until it is closed and empty.

    Each item goes to one `DataLoader` worker, which has a connection of its own. The map's session must stay open.

    with_keys: yields (key, item) pairs.
    timeout: bounds the wait for each item.
    """

    def __init__(self, staging_map: StagingMap, *, with_keys: bool = False, timeout: float | None = None) -> None:
        if not isinstance(staging_map, StagingMap):
            raise InvalidArgument(f"a dataset needs a map from ts.connect(...).staging_map(...), not {staging_map!r}")
        self._map: StagingMap | None = staging_map
        self._location = MapLocation.of(staging_map)
        self._with_keys = with_keys
        self._timeout = duration(timeout)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_map": None}

    def __iter__(self) -> Iterator[Any]:
        # Pops, and no takes: a DataLoader suspends one worker until another has filled its batch, and what the first
        # had taken would keep the room in a bounded map that the other is waiting for.
        forked = os.getpid() != _IMPORTING_PROCESS
        needs_no_grpc = self._map and self._map._connection.transport == "local" and self._map._router is None
        if self._map is not None and (not forked or needs_no_grpc):
            pairs = pops(self._map, self._timeout)
        else:
            pairs = (self._location.relayed_pops if forked else self._location.pops)(self._timeout)
        for key, item in pairs:
            yield (key, to_torch(item)) if self._with_keys else to_torch(item)
