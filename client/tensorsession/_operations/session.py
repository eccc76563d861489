"""A session's own operations, but for `run`."""

from __future__ import annotations

from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from tensorsession._arguments import byte_count, integer, text
from tensorsession._arrays import as_array
from tensorsession._dtypes import Array
from tensorsession._handle import Handle, attach
from tensorsession._operations import staging_map
from tensorsession._operations.client import Attached
from tensorsession._operations.drivers import Op
from tensorsession._operations.tensors import read_handle, read_tensor, write_tensor
from tensorsession._results import MapClearResult, MapStats, Stats, from_fields
from tensorsession._transport.calls import Call
from tensorsession.errors import InvalidArgument
from tensorsession.v1 import session_pb2 as pb
from tensorsession.v1.staging_map_pb2 import MapRef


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
        """What carries the calls now: "local", "stream" or "unary"."""
        return self._connection.transport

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
    request = pb.ExtendSessionRequest(session_id=self._client.session_id)
    try:
        request.graph.MergeFromString(
            graph_def.SerializeToString() if hasattr(graph_def, "SerializeToString") else graph_def
        )
    except (DecodeError, TypeError):
        raise InvalidArgument("this is not a serialized GraphDef; pass graph_def.SerializeToString()") from None
    yield Call(request)


def put(self: Attached, tensor: object) -> Op[Handle]:
    """Stores a tensor on the server."""
    client, payloads = self._client, self._client.new_payloads()
    source = tensor if isinstance(tensor, Handle) else as_array(tensor)
    request = pb.PutTensorRequest(session_id=client.session_id)
    write_tensor(source, request.tensor, payloads)
    if client.keeper.urgent:
        yield from client.keeper.flush()
    answer = yield Call(request, payloads, orphaned=lambda response: client.keeper.release_later(response.handle))
    return attach(client, answer.message.handle, source.dtype, source.shape, owned=True)


def get(self: Attached, handle: Handle | str, index: object = ...) -> Op[Array]:
    """Reads a stored tensor, or only `tensor[index]`, for an index of integers and slices such as `np.s_[:10, 3]`."""
    request = pb.GetTensorRequest(session_id=self._client.session_id, handle=_name(handle))
    parts = list(index) if isinstance(index, tuple) else [index]
    if parts and parts[-1] is Ellipsis:
        parts.pop()
    for position, part in enumerate(parts):
        if part is Ellipsis:
            described = handle if isinstance(handle, Handle) else (yield from describe(self, handle))
            for _ in range(len(described.shape) - len(parts) + 1):
                request.slices.add()
            if any(later is Ellipsis for later in parts[position + 1 :]):
                raise InvalidArgument("an index has one ... at most")
        elif not isinstance(part, slice):
            request.slices.add(index=integer(part, "each part of an index that is not a slice"))
        elif part.step == 0:
            raise InvalidArgument("the step of a slice cannot be 0")
        else:
            bounds = {name: getattr(part, name) for name in ("start", "stop", "step")}
            request.slices.add(**{name: integer(bound, name) for name, bound in bounds.items() if bound is not None})
    answer = yield Call(request)
    return read_tensor(answer.message.tensor, answer)


def handle(self: Attached, exported: str) -> Op[Handle]:
    """The handle that `Handle.export`, or a `GetSessionHandle` op, gave a string for. Collection does not free it."""
    request = pb.GetTensorRequest(session_id=self._client.session_id, handle=_name(exported), describe_only=True)
    return read_handle(self._client, (yield Call(request)).message.tensor, owned=False)


describe = handle


def delete_session_tensor(self: Attached, handle: Handle | str) -> Op[None]:
    """Frees a stored tensor. A second call is an error."""
    yield Call(pb.DeleteSessionTensorRequest(session_id=self._client.session_id, handle=_name(handle)))
    if isinstance(handle, Handle):
        handle._keeper = None


def map_clear(
    self: Attached, *, capacity: int = 0, memory_limit: int | str = 0, container: str = "", shared_name: str = ""
) -> Op[MapClearResult]:
    """Empties the map of this name, or with no name the session's private map, and reopens it if it was closed.

    Incomplete and taken items go too. Blocked puts go in, and blocked pops wait on. No map is made. `capacity` and
    `memory_limit` are there to match TensorFlow's op, and are not compared with the map's.
    """
    integer(capacity, "capacity", 0)
    byte_count(memory_limit, "memory_limit")
    ref = MapRef(container=text(container, "container"), shared_name=text(shared_name, "shared_name"))
    ref.session_id = self._client.session_id
    return (yield from staging_map.clear(staging_map.StagingMapBase(self._client, ref)))


def snapshot(self: Attached) -> Op[None]:
    """Has the server save all of its state to its `--state-dir`, and returns once that is on disk."""
    yield from self._client.keeper.flush()
    yield Call(pb.SnapshotRequest(session_id=self._client.session_id))


def stats(self: Attached) -> Op[Stats]:
    """What the server holds now."""
    yield from self._client.keeper.flush()
    reply = (yield Call(pb.GetStatsRequest(session_id=self._client.session_id))).message
    return from_fields(  # type: ignore[no-any-return]
        Stats,
        reply,
        maps=tuple(from_fields(MapStats, described) for described in reply.maps),
        missing_shards=tuple(reply.missing_shards),
        session_held_bytes=reply.session.held_bytes,
        handles=reply.session.handles,
        tensor_arrays=reply.session.tensor_arrays,
        graph_nodes=reply.session.graph_nodes,
    )
