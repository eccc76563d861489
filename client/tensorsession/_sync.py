"""The blocking client."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, ParamSpec, TypeVar

from tensorsession._credentials import Tls
from tensorsession._operations import express, model, run, session, staging_map, tensor_array
from tensorsession._operations.client import Client
from tensorsession._operations.drivers import blocking, drive, submit
from tensorsession._operations.keeper import in_collection
from tensorsession._operations.prefetch import Prefetcher
from tensorsession._transport.dialer import Transport
from tensorsession.errors import InvalidArgument

P = ParamSpec("P")
T = TypeVar("T")


class TensorArray(tensor_array.TensorArrayBase):
    """A list of tensors on the server, from `Session.tensor_array`.

    It is freed by `Session.tensor_array_close`, at the end of a `with` block, when it is collected, or with its
    session. It can be fed, or passed to `ts.ops.raw`, as the handle that the `TensorArray*V3` ops take.
    """

    write = blocking(tensor_array.write)
    read = blocking(tensor_array.read)
    size = blocking(tensor_array.size)
    stack = blocking(tensor_array.stack)
    gather = blocking(tensor_array.gather)
    scatter = blocking(tensor_array.scatter)
    concat = blocking(tensor_array.concat)
    split = blocking(tensor_array.split)

    def gradient(self, source: str = "gradients") -> TensorArray:
        """The gradient array for `source`: as long as this one, which stops growing, and its writes add up."""
        return drive(self._connection, tensor_array.gradient(self, source))

    def __enter__(self) -> TensorArray:
        return self

    def __exit__(self, *_: object) -> None:
        drive(self._connection, tensor_array.release(self))


class StagingMap(staging_map.StagingMapBase):
    """Items by int64 key, which producers put and consumers pop. From `Session.staging_map`."""

    put = blocking(staging_map.put, express.put)
    put_many = blocking(staging_map.put_many)
    peek = blocking(staging_map.peek)
    peek_newer = blocking(staging_map.peek_newer)
    pop = blocking(staging_map.pop, express.pop)
    pop_many = blocking(staging_map.pop_many)
    size = blocking(staging_map.size)
    incomplete_size = blocking(staging_map.incomplete_size)
    stats = blocking(staging_map.stats)
    clear = blocking(staging_map.clear)
    close = blocking(staging_map.close)
    delete = blocking(staging_map.delete)

    @contextlib.contextmanager
    def take(
        self, count: int = 1, *, timeout: float | None = None, give_back_after: float | None = None
    ) -> Iterator[list[tuple[int, Any]]]:
        """Waits for `count` items, and gives a `with` block their (key, item) pairs.

        They are removed when the block completes. They go back to their places if it raises, if this process or its
        connection dies, or if it takes over `give_back_after` seconds; in the last two cases, its end raises `Aborted`.
        """
        taken = drive(self._connection, staging_map.take(self, count, timeout, give_back_after))
        try:
            yield taken.items
        except BaseException:
            drive(self._connection, staging_map.give_back(self, taken.name))
            raise
        drive(self._connection, staging_map.commit(self, taken.name))

    def items(self, *, prefetch: int = 16, timeout: float | None = None) -> Generator[tuple[int, Any], None, None]:
        """Removes and yields (key, item) pairs as they come, until the map is closed and empty.

        It fetches up to `prefetch` at a time, and the next batch while this one is used. When the loop ends early,
        what was not yielded goes back. `timeout` bounds each wait.
        """
        prefetcher = Prefetcher(self, prefetch, timeout)
        try:
            while drive(self._connection, prefetcher.advance()):
                yield from prefetcher.hand_out()
        finally:
            if in_collection():
                self._client.keeper.defer(prefetcher.finish())
            else:
                drive(self._connection, prefetcher.finish())

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        return self.items()


class Model(model.ModelBase):
    """An ONNX model on the server, from `Session.load_model`.

    Calling it, as in `model({"past.0": handle}, input_ids=ids)`, runs nothing: it gives a dict with a graph value for
    each output. An input is an array, a handle or a graph value. The model is unloaded by `close`, at the end of a
    `with` block, with its session, or once it and those values have been collected.
    """

    close = blocking(model.close)

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Session(session.SessionBase):
    """A session on a server, from `ts.connect`. Any number of threads may use it at once."""

    run = blocking(run.run, express.run)
    extend = blocking(session.extend)
    put = blocking(session.put)
    get = blocking(session.get)
    handle = blocking(session.handle)
    delete_session_tensor = blocking(session.delete_session_tensor)
    tensor_array_close = blocking(tensor_array.tensor_array_close)
    map_clear = blocking(session.map_clear)
    stats = blocking(session.stats)
    snapshot = blocking(session.snapshot)

    def tensor_array(
        self,
        dtype: object,
        size: int = 0,
        *,
        dynamic_size: bool = False,
        clear_after_read: bool = True,
        element_shape: Iterable[int | None] | None = None,
        identical_element_shapes: bool = False,
    ) -> TensorArray:
        """Makes a TensorArray. The options and their defaults are TensorFlow's, so a read frees its element."""
        options = dynamic_size, clear_after_read, element_shape, identical_element_shapes
        return drive(self._connection, tensor_array.create(TensorArray, self._client, dtype, size, *options))

    def staging_map(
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
        """The map of this name, which all sessions share and which outlives them; with no name, this session's own.

        Puts wait while it has `capacity` items or `memory_limit` bytes (such as "2GiB"); 0 is no limit. A setting
        is unset until some client states it, and to state another is an error. A `durable` map has each change on
        disk before the call returns; it needs a `shared_name`, and a server with `--state-dir`. In a cluster, a
        `partitioned` map is spread by key over all shards, and its limits and its order hold on each shard alone.
        """
        settings = shared_name, container, capacity, memory_limit, ordered, durable, partitioned
        return drive(self._connection, staging_map.open_map(StagingMap, self._client, *settings))

    def load_model(
        self, source: model.Source | None = None, *, name: str | None = None, timeout: float | None = None
    ) -> Model:
        """Loads an ONNX model, which is shared with the tenant's other sessions that load the same one.

        `source` is the path or the bytes of a file here, which is sent. Or else `name` is that of a file in the
        server's `--model-dir`, such as "gpt2/model.onnx".
        """
        return drive(self._connection, model.load(Model, self._client, model.read_source(source), name, timeout))

    def submit(self, method: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Starts a call without waiting for it, as in `session.submit(rollouts.put, 7, item)`.

        Its arguments must not change until the future is done. Cancelling the future cancels the call.
        """
        operation, owner = getattr(method, "_operation", None), getattr(method, "__self__", None)
        if operation is None or owner is None:
            raise InvalidArgument(f"submit takes a method that makes one call, such as session.run; not {method!r}")
        return submit(owner._connection, operation(owner, *args, **kwargs))

    def close(self) -> None:
        """Disconnects, and ends the session if this client made it. Harmless when repeated."""
        self._client.close()

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close(end_session=self._client.close_on_exit)


def connect(
    target: str | None = None,
    *,
    session_id: str | None = None,
    lease: float | None = None,
    close_on_exit: bool = True,
    transport: Transport = "auto",
    timeout: float | None = 3,
    reconnect_timeout: float | None = 15,
    token: str | None = None,
    tls: bool | Tls | None = None,
) -> Session:
    """Starts a session on the server at `target`, "host:port". With none, starts a private server for it.

    session_id: joins that live session, which this client then never ends.
    lease: the session ends after this many seconds with no client. By default, as the server says.
    close_on_exit: whether the end of a `with` block, or of this process, ends the session.
    transport: "auto" is "local" (shared memory) on the server's host, and else "stream". "unary" is plain gRPC calls.
    timeout: how long to look for the server now.
    reconnect_timeout: how long a call keeps trying when the connection is lost. No call is applied twice.
    token: one from the server's token file; "" for none. By default, TENSORSESSION_TOKEN or TENSORSESSION_TOKEN_FILE.
    tls: True, False, or a `ts.Tls`. By default, as TENSORSESSION_TLS and the variables that start so say.
    """
    return Session(
        Client(
            target,
            session_id=session_id,
            lease=lease,
            close_on_exit=close_on_exit,
            transport=transport,
            timeout=timeout,
            reconnect_timeout=reconnect_timeout,
            token=token,
            tls=tls,
        )
    )
