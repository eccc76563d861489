"""For PyTorch: results as its tensors, and a staging map as a dataset."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tensorsession._maps import StagingMap
from tensorsession._protocol.arguments import duration
from tensorsession._protocol.dtypes import BFLOAT16
from tensorsession._tensor import Tensor
from tensorsession.errors import InvalidArgument, OutOfRange

try:
    import torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError("tensorsession.torch needs PyTorch: pip install torch", name="torch") from None

__all__ = ["StagingMapDataset", "to_torch"]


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

    Each item goes to one `DataLoader` worker, which has a connection of its own.

    with_keys: yields (key, item) pairs.
    timeout: bounds the wait for each item.
    """

    def __init__(self, staging_map: StagingMap, *, with_keys: bool = False, timeout: float | None = None) -> None:
        if not isinstance(staging_map, StagingMap):
            raise InvalidArgument(f"a dataset needs a map from ts.connect(...).staging_map(...), not {staging_map!r}")
        self._map = staging_map
        self._with_keys = with_keys
        self._timeout = duration(timeout)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_map": self._map._pickled(with_token=True)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        unpickle, arguments = state["_map"]
        self.__dict__.update(state, _map=unpickle(*arguments))

    def __iter__(self) -> Iterator[Any]:
        # Pops, and no takes: a DataLoader suspends one worker until another has filled its batch, and what the first
        # had taken would keep the room in a bounded map that the other is waiting for.
        with contextlib.suppress(OutOfRange):
            while True:
                key, item = self._map.pop(timeout=self._timeout)
                yield (key, to_torch(item)) if self._with_keys else to_torch(item)
