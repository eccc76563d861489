"""`ts.Session`, and `ts.connect`."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Callable, Iterable
from typing import Any, Literal, ParamSpec, TypeVar

import numpy as np
from google.protobuf.message import DecodeError

from tensorsession import _maps, _models, _replay, _tensor_arrays
from tensorsession._client import Attached, Client, Options
from tensorsession._embedded import EmbeddedServer
from tensorsession._handle import Handle, as_tensor, attach, handle_for
from tensorsession._maps import StagingMap
from tensorsession._models import Model
from tensorsession._protocol import messages as m
from tensorsession._protocol.arguments import byte_count, integer, text
from tensorsession._protocol.credentials import Tls
from tensorsession._protocol.dtypes import Array
from tensorsession._replay import ReplayBuffer
from tensorsession._results import MapClearResult, Stats, from_fields, map_stats
from tensorsession._run import run
from tensorsession._tensor_arrays import TensorArray
from tensorsession._transport.dialer import Transport
from tensorsession._transport.drivers import Execution, Op, blocking
from tensorsession.errors import InvalidArgument
from tensorsession.v1.graph_pb2 import GraphDef

P = ParamSpec("P")
T = TypeVar("T")


class SessionBase(Attached):
    @property
    def id(self) -> str:
        """What `ts.connect(target, session_id=...)` takes, to join this session."""
        return self._client.session_id

    @property
    def target(self) -> str:
        """The address of the server."""
        return self._client.target

    @property
    def transport(self) -> str:
        """What carries the calls now: "local", "tcp", "stream" or "unary"."""
        return self._client.endpoint.transport

    def __repr__(self) -> str:
        state = "closed" if self._client.closed else self.transport
        return f"<ts.Session ...{self.id[-8:]} on {self.target}, {state}>"


def _name(handle: object) -> str:
    if isinstance(handle, Handle):
        return handle._name
    if isinstance(handle, np.ndarray) and handle.shape == ():  # as GetSessionHandle gives it
        handle = handle.item()
    return text(
        handle.decode(errors="replace") if isinstance(handle, bytes) else handle, "a handle that is no ts.Handle"
    )


def extend(self: Attached, graph_def: Any) -> Op[None]:
    """Adds the nodes of a TensorFlow `GraphDef`, serialized or not: all of them, or none if one is invalid."""
    try:
        graph = GraphDef.FromString(
            graph_def.SerializeToString() if hasattr(graph_def, "SerializeToString") else graph_def
        )
    except (DecodeError, TypeError):
        raise InvalidArgument("this is not a serialized GraphDef; pass graph_def.SerializeToString()") from None
    yield self._client.call(m.ExtendSession(graph))


def put(self: Attached, tensor: object) -> Op[Handle]:
    """Stores a tensor on the server."""
    client, sent = self._client, as_tensor(tensor)
    source: Any = tensor if isinstance(tensor, Handle) else sent
    if client.lease.dropped:
        yield from client.freeing_first()
    return attach(client, (yield client.call(m.PutTensor(sent))).handle, source.dtype, source.shape, owned=True)


def get(self: Attached, handle: Handle | str, index: object = ...) -> Op[Array]:
    """Reads a stored tensor, or only `tensor[index]`, for an index of integers and slices such as `np.s_[:10, 3]`."""
    name, slices = _name(handle), list[m.AxisSlice]()
    parts = list(index) if isinstance(index, tuple) else [index]
    if parts and parts[-1] is Ellipsis:
        parts.pop()
    for position, part in enumerate(parts):
        if part is Ellipsis:
            described = handle if isinstance(handle, Handle) else (yield from describe(self, handle))
            slices += [m.AxisSlice()] * (len(described.shape) - len(parts) + 1)
            if any(later is Ellipsis for later in parts[position + 1 :]):
                raise InvalidArgument("an index has one ... at most")
        elif not isinstance(part, slice):
            slices.append(m.AxisSlice(index=integer(part, "each part of an index that is not a slice")))
        elif part.step == 0:
            raise InvalidArgument("the step of a slice cannot be 0")
        else:
            bounds = {"start": part.start, "stop": part.stop, "step": part.step}
            slices.append(m.AxisSlice(**{key: integer(each, key) for key, each in bounds.items() if each is not None}))
    return (yield self._client.call(m.GetTensor(name, slices))).tensor  # type: ignore[no-any-return]


def handle(self: Attached, exported: str) -> Op[Handle]:
    """The handle that `Handle.export`, or a `GetSessionHandle` op, gave a string for. Collection does not free it."""
    response = yield self._client.call(m.GetTensor(_name(exported), describe_only=True))
    return handle_for(self._client, response.tensor, owned=False)


describe = handle


def delete_session_tensor(self: Attached, handle: Handle | str) -> Op[None]:
    """Frees a stored tensor. A second call is an error."""
    yield self._client.call(m.DeleteSessionTensor(_name(handle)))
    if isinstance(handle, Handle):
        handle.export()


def map_clear(
    self: Attached, *, capacity: int = 0, memory_limit: int | str = 0, container: str = "", shared_name: str = ""
) -> Op[MapClearResult]:
    """Empties the map of this name, or with no name the session's private map, and reopens it if it was closed.

    Incomplete and taken items go too. Blocked puts go in, and blocked pops wait on. No map is made. `capacity` and
    `memory_limit` are there to match TensorFlow's op, and are not compared with the map's.
    """
    integer(capacity, "capacity", 0)
    byte_count(memory_limit, "memory_limit")
    ref = m.MapRef(text(shared_name, "shared_name"), text(container, "container"))
    return (yield from _maps.clear(_maps.StagingMapBase(self._client, ref)))


def snapshot(self: Attached) -> Op[None]:
    """Has the server save all of its state to its `--state-dir`, and returns once that is on disk."""
    yield from self._client.lease.flush()
    yield self._client.call(m.Snapshot())


def stats(self: Attached) -> Op[Stats]:
    """What the server holds now."""
    yield from self._client.lease.flush()
    reply = yield self._client.call(m.GetStats())
    return from_fields(  # type: ignore[no-any-return]
        Stats,
        reply,
        maps=tuple(map(map_stats, reply.maps)),
        missing_shards=tuple(reply.missing_shards),
        session_held_bytes=reply.session.held_bytes,
        handles=reply.session.handles,
        tensor_arrays=reply.session.tensor_arrays,
        graph_nodes=reply.session.graph_nodes,
    )


class Session(SessionBase):
    """A session on a server, from `ts.connect`. Any number of threads may use it at once."""

    run = blocking(run)
    extend = blocking(extend)
    put = blocking(put)
    get = blocking(get)
    handle = blocking(handle)
    delete_session_tensor = blocking(delete_session_tensor)
    tensor_array_close = blocking(_tensor_arrays.tensor_array_close)
    map_clear = blocking(map_clear)
    stats = blocking(stats)
    snapshot = blocking(snapshot)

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
        return Execution(self._pending).block(_tensor_arrays.create(TensorArray, self._client, dtype, size, *options))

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
        spill: bool | None = None,
        consumer_groups: Iterable[str] | None = None,
        max_attempts: int | None = None,
        dead_letter: str | None = None,
        expire_after: float | None = None,
        python_types: bool = False,
    ) -> StagingMap:
        """The map of this name, which all sessions share and which outlives them; with no name, this session's own.

        Puts wait while it has `capacity` items or `memory_limit` bytes (such as "2GiB"); 0 is no limit. A setting
        is unset until some client states it, and to state another is an error. A `durable` map has each change on
        disk before the call returns; it needs a `shared_name`, and a server with `--state-dir`. In a cluster, a
        `partitioned` map is spread by key over all shards, and its limits and its order hold on each shard alone.
        With `spill`, items move to disk when memory runs short; that needs `--spill-dir`, unless the map is durable.

        Each of the `consumer_groups` takes each item once. An item whose takes have failed `max_attempts` times moves
        to the map named `dead_letter`. An item is dropped `expire_after` seconds after its put.

        `python_types` is for this reader alone: it gets numbers, text and lists as they were put, and not as arrays.
        """
        settings = shared_name, container, capacity, memory_limit, ordered, durable, partitioned, spill, python_types
        rules = consumer_groups, max_attempts, dead_letter, expire_after
        return Execution(self._pending).block(_maps.open_map(StagingMap, self._client, *settings, *rules))

    def replay_buffer(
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
        """The replay buffer of this name, which all sessions share and which outlives them.

        A setting is unset until some client states it, and to state another is an error.

        capacity, memory_limit: past either, items leave by `evict`: "oldest" (the default), "random" or "min_priority".
        sampler: "uniform" (the default), "prioritized", "shuffle", "fifo", "lifo", "max_priority" or "min_priority".
        priority_exponent: the power of an item's priority to which its chance is proportional; 0.6 by default.
        max_times_sampled: an item leaves once it has been drawn this often.
        min_size: samplers wait until there are this many items.
        samples_per_insert, tolerance: the side that would be over `tolerance` draws ahead of this ratio waits.
        seed: with one, the same calls give the same samples.
        compression: "lz4" compresses each field of 1 KiB or more.
        durable, spill, partitioned, python_types: as for `staging_map`.
        """
        return Execution(self._pending).block(_replay.open_buffer(ReplayBuffer, self._client, locals()))

    def load_model(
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
        """Loads a model, which is shared with the tenant's other sessions that load the same one.

        `source` is the path or the bytes of an ONNX file here, which is sent. Or else `name` is that of a file in the
        server's `--model-dir`, such as "gpt2/model.onnx", or of a SavedModel's folder there. `signature` says which of
        a SavedModel's functions to call. A setting that is None is left to other loads; two that differ are an error.

        shared_name: if a session has a model of this name, this shares it at its latest version, and needs no source.

        max_batch: joins the calls of all its users along the first axis, into batches of up to this many rows.

        max_delay: the seconds for which a call may wait for its batch to fill. Unless it is stated it is 0, and a batch
        is what arrived while the last one ran.
        """
        return Execution(self._pending).block(_models.load(Model, self._client, _models.read_source(source), locals()))

    def submit(self, method: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> concurrent.futures.Future[T]:
        """Starts a call without waiting for it, as in `session.submit(rollouts.put, 7, item)`.

        Its arguments must not change until the future is done. Cancelling the future cancels the call. While the
        unfinished calls on one map hold 192 MiB of tensors, or a quarter of the server's memory limit, this waits.
        """
        operation, owner = getattr(method, "_operation", None), getattr(method, "__self__", None)
        if operation is None or owner is None:
            raise InvalidArgument(f"submit takes a method that makes one call, such as session.run; not {method!r}")
        client: Client = owner._client
        target = owner._ref if isinstance(owner, StagingMap) else None
        size = m.tensor_bytes((args, kwargs))
        return client.lifetime.submitted.submit(
            operation(owner, *args, **kwargs), target, size, client.endpoint.window_bytes
        )

    def close(self) -> None:
        """Flushes submitted puts, disconnects, and ends the session if this client made it. It may be repeated."""
        Execution(self._pending).block(self._client.lifetime.close())

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        Execution(self._pending).block(self._client.lifetime.leave())


def connect(
    target: str | None = None,
    *,
    session_id: str | None = None,
    lease: float | None = None,
    close_on_exit: bool = True,
    transport: Transport = "auto",
    timeout: float | None = 3,
    reconnect_timeout: float | Literal["auto"] | None = "auto",
    token: str | None = None,
    tls: bool | Tls | None = None,
    name: str | None = None,
) -> Session:
    """Starts a session on the server at `target`, "host:port". With none, starts a private server for it.

    session_id: joins that live session, which this client then never ends.
    lease: the session ends after this many seconds with no client. By default, as the server says.
    close_on_exit: whether the session ends with a `with` block, with this process, or when Python drops it.
    transport: "auto" is the first of "local" (shared memory), "tcp" (the direct port) and "stream" (gRPC) that
    works. "unary" is plain gRPC calls.
    timeout: how long to look for the server now.
    reconnect_timeout: how long a call keeps trying when the connection is lost. No call is applied twice. "auto" is
    15 s for a server, and 120 s for a cluster, which is enough to replace a node.
    token: one from the server's token file; "" for none. By default, TENSORSESSION_TOKEN or TENSORSESSION_TOKEN_FILE.
    tls: True, False, or a `ts.Tls`. By default, as TENSORSESSION_TLS and the variables that start so say.
    name: what `tensorsession ls` and the status page call the new session, beside its program, host and process id.
    """
    options = Options.of(
        target, session_id, lease, close_on_exit, transport, timeout, reconnect_timeout, token, tls, name
    )
    return Session(Execution().block(opened(options, EmbeddedServer() if target is None else None)))


def opened(options: Options, embedded: EmbeddedServer | None) -> Op[Client]:
    client = Client(options, embedded)
    try:
        yield from client.open()
    except Exception:
        client.lifetime.disconnect()
        raise
    return client
