"""`ts.ReplayBuffer`."""

from __future__ import annotations

import collections
import contextlib
import numbers
from collections.abc import AsyncGenerator, Generator, Iterable
from typing import Any, TypeVar

import numpy as np

from tensorsession import _items
from tensorsession._client import Client
from tensorsession._handle import reference_to
from tensorsession._protocol import messages as m
from tensorsession._protocol.arguments import INT32_MAX, byte_count, duration, integer, text
from tensorsession._protocol.arrays import as_array
from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.methods import MAX_MESSAGE_BYTES
from tensorsession._protocol.nests import flatten
from tensorsession._replay_writer import AsyncReplayWriter, ReplayWriter, number
from tensorsession._results import MapClearResult, ReplayStats, Sample, from_fields, replay_stats
from tensorsession._shared import Shared, stated_in
from tensorsession._transport import background
from tensorsession._transport.call import Call
from tensorsession._transport.drivers import Execution, Op, awaitable, blocking
from tensorsession.errors import InvalidArgument, OutOfRange


class ReplayBufferBase(Shared):
    _ref: m.ReplayRef

    def _call(self, request: m.OnReplay, timeout: float | None = None) -> Op[Any]:
        client = self._client
        if not client.is_open:  # it was unpickled
            yield from client.open(or_start_one=True)
        if client.router is None:
            return (yield Call(client.endpoint, request, client.session_id, timeout))
        return (yield from client.router.replay.call(request, timeout))

    def _pickled(self, *, with_token: bool) -> tuple[Any, ...]:
        is_async = isinstance(self, AsyncReplayBuffer)
        return _unpickle, (is_async, *self._address(with_token=with_token), stated_in(self._ref), self._python_types)

    def _prefetched(
        self, prefetch: int, *arguments: Any, **options: Any
    ) -> Generator[background.Future[Sample], None, None]:
        """The next sample each time, with that many more on their way."""
        ahead, prefetch = collections.deque[background.Future[Sample]](), integer(prefetch, "prefetch", 0, 1024)
        try:
            while True:
                while len(ahead) <= prefetch:
                    ahead.append(Execution().start(sample(self, *arguments, **options)))
                yield ahead[0]
                ahead.popleft()
        finally:
            for future in ahead:
                future.cancel()

    def __repr__(self) -> str:
        stated = [f", {key}={value!r}" for key, value in stated_in(self._ref).items() if key != "name"]
        return f"<ts.ReplayBuffer {self._ref.name!r}{''.join(stated)} on {self._client.target}>"


def _unpickle(
    is_async: bool, target: str, settings: dict[str, Any], ref: dict[str, Any], python_types: bool
) -> ReplayBufferBase:
    """Pickles name this function and its arguments, so neither may change."""
    kind = AsyncReplayBuffer if is_async else ReplayBuffer
    return kind(Shared._client_at(target, settings), m.ReplayRef(**ref), python_types)


def _word(value: object, name: str) -> str:
    return text(value, name).strip().lower()


def _count(value: object, name: str) -> int:
    return integer(int(value) if isinstance(value, float) and value.is_integer() else value, name, 0)


_READERS: dict[str, Any] = {
    **dict.fromkeys(("capacity", "max_times_sampled", "min_size", "seed"), _count),
    **dict.fromkeys(("sampler", "evict", "compression"), _word),
    **dict.fromkeys(("priority_exponent", "samples_per_insert", "tolerance"), number),
    **dict.fromkeys(("durable", "spill", "partitioned"), lambda value, _: bool(value)),
    "memory_limit": byte_count,
}

B = TypeVar("B", bound=ReplayBufferBase)


def open_buffer(kind: type[B], client: Client, given: dict[str, Any]) -> Op[B]:
    """`given` has the arguments of `Session.replay_buffer`."""
    stated = {key: read(given[key], key) for key, read in _READERS.items() if given[key] is not None}
    ref = m.ReplayRef(text(given["name"], "name"), text(given["container"], "container"), **stated)
    buffer = kind(client, ref, bool(given["python_types"]))
    yield from buffer._call(m.GetReplayStats(buffer._ref))
    return buffer


def _doubles(values: object, count: int, name: str) -> bytes:
    """One number stands for all. A column, as a loss often is, will do."""
    array = np.asarray(values) if isinstance(values, list | tuple | numbers.Real) else as_array(values)
    if array.dtype.kind not in "fiubV" or array.dtype.hasobject:
        raise InvalidArgument(f"{name} must be real numbers, not {array.dtype}")
    if array.ndim and (array.size != count or len(array) != count):
        raise InvalidArgument(f"{name} has shape {array.shape}, but there are {count} items; give one for each")
    return (array if array.ndim else np.full(count, array)).astype(np.float64, copy=False).tobytes()


def add(
    self: ReplayBufferBase, item: object, priority: float | None = None, *, timeout: float | None = None
) -> Op[int]:
    """Adds an item, waiting while the rate limit holds inserters back, and returns its key.

    The first item fixes the fields, dtypes and shapes of all. With no `priority`, it gets the highest so far.
    """
    layout, tensors = flatten(item, reference_to)
    if any(type(tensor) is m.Reference for tensor in tensors):
        raise InvalidArgument("add takes no ts.Handle; give add_batch one whose first axis is that of the items")
    stack = m.MapItemStack(b"", layout.encoded, m.Fields([tensor[np.newaxis] for tensor in tensors]))
    request = m.ReplayAdd(self._ref, stack, b"" if priority is None else _doubles(priority, 1, "priority"))
    return int(m.int64s((yield from self._call(request, duration(timeout))).keys)[0])


def add_batch(
    self: ReplayBufferBase, data: object, priorities: object = None, *, timeout: float | None = None
) -> Op[Array]:
    """Adds an item for each row of `data`, all or none, and returns their keys. `data` is as for `put_batch`."""
    stack, rows = _items.counted_batch(data, None)
    packed = b"" if priorities is None else _doubles(priorities, rows, "priorities")
    if stack is None:
        return np.zeros(0, np.int64)
    return m.int64s((yield from self._call(m.ReplayAdd(self._ref, stack, packed), duration(timeout))).keys).copy()


def sample(
    self: ReplayBufferBase, count: int, *, window: int | None = None, beta: float = 1.0, timeout: float | None = None
) -> Op[Sample]:
    """Waits for `min_size` and the rate limit, and draws `count` items, which stay unless they retire.

    window: each draw is this many consecutive steps of one episode, and counts as a draw of the first.
    beta: the exponent of the importance weights.
    """
    length = None if window is None else integer(window, "window", 1, INT32_MAX)
    request = m.ReplaySample(
        self._ref, integer(count, "count", 1, INT32_MAX), length, number(beta, "beta"), 0, MAX_MESSAGE_BYTES
    )
    response = yield from self._call(request, duration(timeout))
    return Sample(
        keys=m.int64s(response.stack.keys).copy(),
        data=_items.data_from(response.stack, self._python_types, 1 if window is None else 2),
        probabilities=m.doubles(response.probabilities).copy(),
        weights=m.doubles(response.weights).copy(),
        times_sampled=m.int64s(response.times_sampled).copy(),
    )


def set_priorities(self: ReplayBufferBase, keys: Iterable[int], priorities: object) -> Op[None]:
    """Gives each key its priority, all or none. Keys of items that have left are ignored."""
    packed = _items.keys_to_send(keys)
    yield from self._call(
        m.ReplaySetPriorities(self._ref, packed, _doubles(priorities, len(packed) // 8, "priorities"))
    )


def stats(self: ReplayBufferBase) -> Op[ReplayStats]:
    """Its settings, what it holds, and who waits for what."""
    return replay_stats((yield from self._call(m.GetReplayStats(self._ref))).stats)


def size(self: ReplayBufferBase) -> Op[int]:
    """How many items it has."""
    return (yield from stats(self)).size


def clear(self: ReplayBufferBase) -> Op[MapClearResult]:
    """Drops every item, starts the rate limit afresh, and reopens it. The next item may have any layout."""
    return from_fields(MapClearResult, (yield from self._call(m.ReplayClear(self._ref))))  # type: ignore[no-any-return]


def close(self: ReplayBufferBase) -> Op[None]:
    """Refuses all inserts from now on, for every client. A sample that would wait raises `OutOfRange` instead."""
    yield from self._call(m.ReplayClose(self._ref))


def delete(self: ReplayBufferBase) -> Op[None]:
    """Removes the buffer, with its items and settings. Its blocked calls get `Aborted`; a later call makes it anew."""
    yield from self._call(m.ReplayDelete(self._ref))


def _result(future: background.Future[Sample]) -> Op[Sample]:
    return (yield future)  # type: ignore[no-any-return]


class ReplayBuffer(ReplayBufferBase):
    """Items that actors add and learners sample. From `Session.replay_buffer`."""

    add = blocking(add)
    add_batch = blocking(add_batch)
    sample = blocking(sample)
    set_priorities = blocking(set_priorities)
    size = blocking(size)
    stats = blocking(stats)
    clear = blocking(clear)
    close = blocking(close)
    delete = blocking(delete)

    def writer(self, *, timeout: float | None = None) -> ReplayWriter:
        """For one actor's steps, from which windows can be sampled. `timeout` bounds each wait for the rate limit."""
        return ReplayWriter(self._client, self._ref, self._call, duration(timeout))

    def batches(
        self,
        count: int,
        *,
        window: int | None = None,
        beta: float = 1.0,
        prefetch: int = 2,
        timeout: float | None = None,
    ) -> Generator[Sample, None, None]:
        """Yields samples until the buffer is closed and has none to give, with `prefetch` more on their way.

        Those that have been drawn when the loop ends count as sampled.
        """
        futures = self._prefetched(prefetch, count, window=window, beta=beta, timeout=timeout)
        with contextlib.closing(futures), contextlib.suppress(OutOfRange):
            for future in futures:
                yield Execution(self._pending).block(_result(future))


class AsyncReplayBuffer(ReplayBufferBase):
    """As `tensorsession.ReplayBuffer`."""

    add = awaitable(add)
    add_batch = awaitable(add_batch)
    sample = awaitable(sample)
    set_priorities = awaitable(set_priorities)
    size = awaitable(size)
    stats = awaitable(stats)
    clear = awaitable(clear)
    close = awaitable(close)
    delete = awaitable(delete)

    def writer(self, *, timeout: float | None = None) -> AsyncReplayWriter:
        """As `tensorsession.ReplayBuffer.writer`, for `async with`."""
        return AsyncReplayWriter(self._client, self._ref, self._call, duration(timeout))

    async def batches(
        self,
        count: int,
        *,
        window: int | None = None,
        beta: float = 1.0,
        prefetch: int = 2,
        timeout: float | None = None,
    ) -> AsyncGenerator[Sample, None]:
        """As `tensorsession.ReplayBuffer.batches`, for `async for`."""
        futures = self._prefetched(prefetch, count, window=window, beta=beta, timeout=timeout)
        with contextlib.closing(futures), contextlib.suppress(OutOfRange):
            for future in futures:
                yield await Execution(self._pending).run(_result(future))
