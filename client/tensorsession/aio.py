"""For asyncio: the calls of `tensorsession`, awaited on the caller's loop. Cancelling a task cancels its call."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable, Coroutine, Generator, Iterable
from typing import Any, ParamSpec

from tensorsession import _maps, _models, _replay, _run, _session, _tensor_arrays
from tensorsession._client import Options
from tensorsession._embedded import EmbeddedServer
from tensorsession._maps import AsyncStagingMap as StagingMap
from tensorsession._models import AsyncModel as Model
from tensorsession._replay import AsyncReplayBuffer as ReplayBuffer
from tensorsession._replay_writer import AsyncReplayWriter as ReplayWriter
from tensorsession._taken import AsyncTakenBatch as TakenBatch
from tensorsession._taken import AsyncTakenItems as TakenItems
from tensorsession._tensor_arrays import AsyncTensorArray as TensorArray
from tensorsession._transport.drivers import Execution, awaitable

__all__ = [
    "Model",
    "ReplayBuffer",
    "ReplayWriter",
    "Session",
    "StagingMap",
    "TakenBatch",
    "TakenItems",
    "TensorArray",
    "connect",
]

_P = ParamSpec("_P")


class Session(_session.SessionBase):
    """As `tensorsession.Session`."""

    run = awaitable(_run.run)
    extend = awaitable(_session.extend)
    put = awaitable(_session.put)
    get = awaitable(_session.get)
    handle = awaitable(_session.handle)
    delete_session_tensor = awaitable(_session.delete_session_tensor)
    tensor_array_close = awaitable(_tensor_arrays.tensor_array_close)
    map_clear = awaitable(_session.map_clear)
    stats = awaitable(_session.stats)
    snapshot = awaitable(_session.snapshot)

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
        operation = _tensor_arrays.create(TensorArray, self._client, dtype, size, *options)
        return await Execution(self._pending).run(operation)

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
        spill: bool | None = None,
        consumer_groups: Iterable[str] | None = None,
        max_attempts: int | None = None,
        dead_letter: str | None = None,
        expire_after: float | None = None,
        python_types: bool = False,
    ) -> StagingMap:
        """As `tensorsession.Session.staging_map`."""
        settings = shared_name, container, capacity, memory_limit, ordered, durable, partitioned, spill, python_types
        rules = consumer_groups, max_attempts, dead_letter, expire_after
        return await Execution(self._pending).run(_maps.open_map(StagingMap, self._client, *settings, *rules))

    async def replay_buffer(
        self,
        name: str,
        *,
        container: str = "",
        capacity: int | None = None,
        memory_limit: int | str | None = None,
        sampler: str | None = None,
        evict: str | None = None,
        priority_exponent: float | None = None,
        max_times_sampled: int | None = None,
        min_size: int | None = None,
        samples_per_insert: float | None = None,
        tolerance: float | None = None,
        seed: int | None = None,
        compression: str | None = None,
        durable: bool | None = None,
        spill: bool | None = None,
        partitioned: bool | None = None,
        python_types: bool = False,
    ) -> ReplayBuffer:
        """As `tensorsession.Session.replay_buffer`."""
        return await Execution(self._pending).run(_replay.open_buffer(ReplayBuffer, self._client, locals()))

    async def load_model(
        self,
        source: _models.Source | None = None,
        *,
        name: str | None = None,
        signature: str = "serving_default",
        shared_name: str = "",
        max_batch: int | None = None,
        max_delay: float | None = None,
        timeout: float | None = None,
    ) -> Model:
        """As `tensorsession.Session.load_model`."""
        content = await asyncio.to_thread(_models.read_source, source)
        return await Execution(self._pending).run(_models.load(Model, self._client, content, locals()))

    async def close(self) -> None:
        """As `tensorsession.Session.close`."""
        await Execution(self._pending).run(self._client.lifetime.close())

    async def __aenter__(self) -> Session:
        return self

    async def __aexit__(self, *_: object) -> None:
        await Execution(self._pending).run(self._client.lifetime.leave())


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


def _awaited(blocking_connect: Callable[_P, _session.Session]) -> Callable[_P, _Connecting]:
    def connect(*args: _P.args, **kwargs: _P.kwargs) -> _Connecting:
        """Takes the arguments of `tensorsession.connect`. Await it, or use it in `async with`."""

        async def connecting() -> Session:
            arguments = inspect.signature(blocking_connect).bind(*args, **kwargs)
            arguments.apply_defaults()
            options = Options.of(**arguments.arguments)
            embedded = await asyncio.to_thread(EmbeddedServer) if options.target is None else None
            return Session(await Execution().run(_session.opened(options, embedded)))

        return _Connecting(connecting())

    connect.__wrapped__ = blocking_connect  # type: ignore[attr-defined]  # so that help() shows the arguments
    return connect


connect = _awaited(_session.connect)
