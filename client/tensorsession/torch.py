"""For PyTorch: results as its tensors, and a staging map or a replay buffer as a dataset."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tensorsession._maps import StagingMap
from tensorsession._protocol.arguments import INT32_MAX, duration, integer
from tensorsession._protocol.arrays import as_torch
from tensorsession._protocol.nests import field_names, is_record, new_record
from tensorsession._replay import ReplayBuffer
from tensorsession._results import Sample
from tensorsession._tensor import Tensor
from tensorsession.errors import InvalidArgument, OutOfRange

try:
    import torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError("tensorsession.torch needs PyTorch: pip install torch", name="torch") from None

__all__ = ["ReplayDataset", "StagingMapDataset", "to_torch"]


def to_torch(value: Any) -> Any:
    """A result as a `torch.Tensor` that shares its memory; or any item with each array in it so.

    PyTorch has no strings, so those become `bytes`, or lists of them. What is no array, such as a key, stays.
    """
    if isinstance(value, Mapping) and not hasattr(value, "batch_dims"):  # a TensorDict has tensors already
        converted = {name: to_torch(each) for name, each in value.items()}
        return OrderedDict(converted) if isinstance(value, OrderedDict) else converted
    if is_record(value):
        return new_record(type(value), {name: to_torch(getattr(value, name)) for name in field_names(type(value))})
    if isinstance(value, tuple | list):
        return (tuple if isinstance(value, tuple) else list)(map(to_torch, value))
    return as_torch(np.asarray(value)) if isinstance(value, np.ndarray | np.generic | Tensor) else value


class StagingMapDataset(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """Pops a map's items, as `to_torch` gives them, until it is closed and empty.

    Each item goes to one `DataLoader` worker, which has a connection of its own.

    with_keys: yields (key, item) pairs.
    timeout: bounds the wait for each item, or batch.
    batch_size: yields whole batches, as `pop_batch` stacks them, for a `DataLoader` with `batch_size=None`.
    min_count, linger, pad: as for `pop_batch`. With `pad`, a batch is (data, lengths).
    """

    def __init__(
        self,
        staging_map: StagingMap,
        *,
        with_keys: bool = False,
        timeout: float | None = None,
        batch_size: int | None = None,
        min_count: int | None = None,
        linger: float | None = None,
        pad: object = None,
    ) -> None:
        if not isinstance(staging_map, StagingMap):
            raise InvalidArgument(f"a dataset needs a map from ts.connect(...).staging_map(...), not {staging_map!r}")
        self._batching: dict[str, Any] = {"min_count": min_count, "linger": linger, "pad": pad}
        if batch_size is None and any(each is not None for each in self._batching.values()):
            raise InvalidArgument("min_count, linger and pad need a batch_size")
        self._batch_size = None if batch_size is None else integer(batch_size, "batch_size", 1, INT32_MAX)
        self._map = staging_map
        self._with_keys = with_keys
        self._timeout = duration(timeout)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_map": self._map._pickled(with_token=True)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        unpickle, arguments = state["_map"]
        self.__dict__.update({"_batch_size": None} | state, _map=unpickle(*arguments))

    def __iter__(self) -> Iterator[Any]:
        # Pops, and no takes: a DataLoader suspends one worker until another has filled its batch, and what the first
        # had taken would keep the room in a bounded map that the other is waiting for.
        with contextlib.suppress(OutOfRange):
            while True:
                key, item = self._map.pop(timeout=self._timeout) if self._batch_size is None else self._pop_batch()
                yield to_torch((key, item) if self._with_keys else item)

    def _pop_batch(self) -> tuple[Any, Any]:
        assert self._batch_size is not None
        batch = self._map.pop_batch(self._batch_size, timeout=self._timeout, **self._batching)
        return batch.keys, batch.data if self._batching["pad"] is None else (batch.data, batch.lengths)


class ReplayDataset(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """Yields a buffer's samples, with each array a `torch.Tensor`, for a `DataLoader` with `batch_size=None`.

    The arguments are those of `ReplayBuffer.batches`.
    """

    def __init__(
        self,
        replay: ReplayBuffer,
        batch_size: int,
        *,
        window: int | None = None,
        beta: float = 1.0,
        prefetch: int = 2,
        timeout: float | None = None,
    ) -> None:
        if not isinstance(replay, ReplayBuffer):
            raise InvalidArgument(f"a dataset needs a buffer from ts.connect(...).replay_buffer(...), not {replay!r}")
        self._replay, self._batch_size = replay, integer(batch_size, "batch_size", 1, INT32_MAX)
        self._options: dict[str, Any] = {"window": window, "beta": beta, "prefetch": prefetch, "timeout": timeout}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_replay": self._replay._pickled(with_token=True)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        unpickle, arguments = state["_replay"]
        self.__dict__.update(state, _replay=unpickle(*arguments))

    def __iter__(self) -> Iterator[Sample]:
        return map(to_torch, self._replay.batches(self._batch_size, **self._options))
