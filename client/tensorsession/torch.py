"""For PyTorch: results as its tensors, and a staging map as a dataset."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tensorsession._arguments import duration
from tensorsession._dtypes import BFLOAT16
from tensorsession._sync import StagingMap, connect
from tensorsession._tensor import Tensor
from tensorsession.errors import InvalidArgument, OutOfRange
from tensorsession.v1.staging_map_pb2 import MapRef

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

    Each item goes to one `DataLoader` worker, which has a connection of its own. The map's session must stay open.

    with_keys: yields (key, item) pairs.
    timeout: bounds the wait for each item.
    """

    def __init__(self, staging_map: StagingMap, *, with_keys: bool = False, timeout: float | None = None) -> None:
        if not isinstance(staging_map, StagingMap):
            raise InvalidArgument(f"a dataset needs a map from ts.connect(...).staging_map(...), not {staging_map!r}")
        # A forked worker inherits this, and it reconnects by itself. Any other gets what follows.
        self._map: StagingMap | None = staging_map
        self._target = staging_map._client.target
        self._options = {**staging_map._client.options, "session_id": staging_map._client.session_id}
        self._ref = staging_map._ref.SerializeToString()
        self._with_keys = with_keys
        self._timeout = duration(timeout)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_map": None}

    def __iter__(self) -> Iterator[Any]:
        with contextlib.ExitStack() as stack:
            source = self._map
            if source is None:
                session = stack.enter_context(connect(self._target, **self._options))
                source = StagingMap(session._client, MapRef.FromString(self._ref))
            while True:
                # Not `take`: a DataLoader suspends one worker until another has filled its batch, and what the first
                # had taken would keep the room in a bounded map that the other is waiting for.
                try:
                    key, item = source.pop(timeout=self._timeout)
                except OutOfRange:
                    return
                yield (key, to_torch(item)) if self._with_keys else to_torch(item)
