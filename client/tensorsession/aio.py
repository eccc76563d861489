"""The client for asyncio: the calls of `tensorsession`, awaited. Cancelling a task cancels its call."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Generator, Iterable
from typing import Any, ParamSpec

from tensorsession import _sync
from tensorsession._operations import model, run, session, staging_map, tensor_array
from tensorsession._operations.drivers import await_operation, awaitable, submit
from tensorsession._operations.prefetch import Prefetcher

__all__ = ["Model", "Session", "StagingMap", "TensorArray", "connect"]

_P = ParamSpec("_P")


class TensorArray(tensor_array.TensorArrayBase):
    """As `tensorsession.TensorArray`."""

    write = awaitable(tensor_array.write)
    read = awaitable(tensor_array.read)
    size = awaitable(tensor_array.size)
    stack = awaitable(tensor_array.stack)
    gather = awaitable(tensor_array.gather)
    scatter = awaitable(tensor_array.scatter)
    concat = awaitable(tensor_array.concat)
    split = awaitable(tensor_array.split)

    async def gradient(self, source: str = "gradients") -> TensorArray:
        """As `tensorsession.TensorArray.gradient`."""
        return await await_operation(self._connection, tensor_array.gradient(self, source))

    async def __aenter__(self) -> TensorArray:
        return self

    async def __aexit__(self, *_: object) -> None:
        await await_operation(self._connection, tensor_array.release(self))


class StagingMap(staging_map.StagingMapBase):
    """As `tensorsession.StagingMap`."""

    put = awaitable(staging_map.put)
    put_many = awaitable(staging_map.put_many)
    peek = awaitable(staging_map.peek)
    peek_newer = awaitable(staging_map.peek_newer)
    pop = awaitable(staging_map.pop)
    pop_many = awaitable(staging_map.pop_many)
    size = awaitable(staging_map.size)
    incomplete_size = awaitable(staging_map.incomplete_size)
    stats = awaitable(staging_map.stats)
    clear = awaitable(staging_map.clear)
    close = awaitable(staging_map.close)
    delete = awaitable(staging_map.delete)

    @contextlib.asynccontextmanager
    async def take(
        self, count: int = 1, *, timeout: float | None = None, give_back_after: float | None = None
    ) -> AsyncIterator[list[tuple[int, Any]]]:
        """As `tensorsession.StagingMap.take`, for `async with`."""
        taking = submit(self._connection, staging_map.take(self, count, timeout, give_back_after))
        try:
            taken = await asyncio.wrap_future(taking)
            yield taken.items
        except BaseException:
            if not taking.cancel() and taking.exception() is None:  # it can succeed just as this task is cancelled
                await self._finish(staging_map.give_back(self, taking.result().name))
            raise
        await self._finish(staging_map.commit(self, taken.name))

    async def items(self, *, prefetch: int = 16, timeout: float | None = None) -> AsyncGenerator[tuple[int, Any], None]:
        """As `tensorsession.StagingMap.items`. In `contextlib.aclosing`, a `break` gives the rest back at once."""
        prefetcher = Prefetcher(self, prefetch, timeout)
        try:
            while await await_operation(self._connection, prefetcher.advance()):
                for pair in prefetcher.hand_out():
                    yield pair
        finally:
            await self._finish(prefetcher.finish())

    def __aiter__(self) -> AsyncIterator[tuple[int, Any]]:
        return self.items()

    async def _finish(self, operation: Any) -> None:
        """Ends a take, even if this task is cancelled meanwhile."""
        await asyncio.shield(asyncio.wrap_future(submit(self._connection, operation)))


class Model(model.ModelBase):
    """As `tensorsession.Model`. Calling it only builds values, so that is not awaited."""

    close = awaitable(model.close)

    async def __aenter__(self) -> Model:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Session(session.SessionBase):
    """As `tensorsession.Session`."""

    run = awaitable(run.run)
    extend = awaitable(session.extend)
    put = awaitable(session.put)
    get = awaitable(session.get)
    handle = awaitable(session.handle)
    delete_session_tensor = awaitable(session.delete_session_tensor)
    tensor_array_close = awaitable(tensor_array.tensor_array_close)
    map_clear = awaitable(session.map_clear)
    stats = awaitable(session.stats)
    snapshot = awaitable(session.snapshot)

    async def tensor_array(
        self,
        dtype: object,
        size: int = 0,
        *,
        dynamic_size: bool = False,
        clear_after_read: bool = True,
        element_shape: Iterable[int | None] | None = None,
        identical_element_shapes: bool = False,
    ) -> TensorArray:
        """As `tensorsession.Session.tensor_array`."""
        options = dynamic_size, clear_after_read, element_shape, identical_element_shapes
        operation = tensor_array.create(TensorArray, self._client, dtype, size, *options)
        return await await_operation(self._connection, operation)

    async def staging_map(
        self,
        *,
        shared_name: str = "",
        container: str = "",
        capacity: int | None = None,
        memory_limit: int | str | None = None,
        ordered: bool | None = None,
        durable: bool | None = None,
        partitioned: bool | None = None,
    ) -> StagingMap:
        """As `tensorsession.Session.staging_map`."""
        settings = shared_name, container, capacity, memory_limit, ordered, durable, partitioned
        return await await_operation(self._connection, staging_map.open_map(StagingMap, self._client, *settings))

    async def load_model(
        self, source: model.Source | None = None, *, name: str | None = None, timeout: float | None = None
    ) -> Model:
        """As `tensorsession.Session.load_model`."""
        content = await asyncio.to_thread(model.read_source, source)
        return await await_operation(self._connection, model.load(Model, self._client, content, name, timeout))

    async def close(self) -> None:
        """As `tensorsession.Session.close`."""
        await asyncio.to_thread(self._client.close)

    async def __aenter__(self) -> Session:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self._client.close, end_session=self._client.close_on_exit)


class _Connecting(Coroutine[Any, Any, Session]):
    """A coroutine that also works in `async with`."""

    def __init__(self, coroutine: Coroutine[Any, Any, Session]) -> None:
        self._coroutine = coroutine

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, None, Session]:
        return self._coroutine.__await__()

    async def __aenter__(self) -> Session:
        self._session = await self._coroutine
        return self._session

    async def __aexit__(self, *_: object) -> None:
        await self._session.__aexit__()


def _awaited(blocking_connect: Callable[_P, _sync.Session]) -> Callable[_P, _Connecting]:
    def connect(*args: _P.args, **kwargs: _P.kwargs) -> _Connecting:
        """Takes the arguments of `tensorsession.connect`. Await it, or use it in `async with`."""

        async def connecting() -> Session:
            return Session((await asyncio.to_thread(blocking_connect, *args, **kwargs))._client)

        return _Connecting(connecting())

    connect.__wrapped__ = blocking_connect  # type: ignore[attr-defined]  # so that help() shows the arguments
    return connect


connect = _awaited(_sync.connect)
