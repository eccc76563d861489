"""One call, as the dispatcher and its handler see it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from tensorsession._protocol import messages as m
from tensorsession._protocol.dtypes import RESOURCE, STRING, Array, dtype_name
from tensorsession._protocol.methods import Method
from tensorsession._protocol.payloads import PAYLOAD_BYTES
from tensorsession.errors import Error, InvalidArgument
from tensorsession_server.kernels import work
from tensorsession_server.memory.values import box, size_of
from tensorsession_server.resources.handles import HandleResource
from tensorsession_server.resources.journaled import Journaled
from tensorsession_server.resources.staging_map.map import StagingMap
from tensorsession_server.resources.staging_map.store import Part
from tensorsession_server.resources.waiting import calling_session
from tensorsession_server.sessions.replies import Reply
from tensorsession_server.sessions.session import Session
from tensorsession_server.sessions.takes import Peer
from tensorsession_server.sessions.tenant import Tenant

STRINGS_PER_PART = 32
DEFAULT_MAX_REPLY_BYTES = 4 * 1024**2  # gRPC's


class Call:
    """`request` is an error if the listener could not decode it. `respond` gets the call and its one outcome."""

    # What is the same for most calls is here, and not set for each.
    session: Session | None = None
    # The maps or buffers that it has opened, so that its reply can wait for the disk if one is durable.
    maps: Sequence[StagingMap | Journaled] = ()
    # Whether the log keeps its reply, for a retry after a restart, if one of those is durable.
    stores_reply = True
    # Whether it has had no effect if it is cancelled.
    atomic = True
    # Whether running it again would change nothing, so that its reply need not be kept.
    repeatable = False
    # Whether it came by a socket that passes memory files.
    local = False
    # What stands for its caller's token, as in `Identity`.
    credential = b""
    # The name of the take that it made, which is given back if the disk fails.
    take_id = ""
    # The items that it has popped from a durable map, which the log has already.
    popped: Sequence[Part] = ()
    # What its response holds: the bytes of small tensors, and the large tensors themselves.
    reply_bytes = 0
    reply_tensors: Sequence[Array] = ()
    # Its tensors and items, by which the time to encode it goes.
    reply_parts = 0
    # While it waits: what runs it, and the calls that are to get its outcome, which are itself and its retries.
    job: asyncio.Future[None] | None = None
    listeners: list[Call] | None = None
    joined: Call | None = None

    def __init__(
        self,
        tenant: Tenant,
        peer: Peer | None,
        method: Method,
        envelope: m.Envelope,
        request: Any,
        respond: Callable[[Call, Reply | Error], None],
        number: int = 0,
    ) -> None:
        self.tenant = tenant
        self.peer = peer  # None for a unary call
        self.method = method
        self.session_id = envelope.session_id
        self.timeout = envelope.timeout
        self.call_id = envelope.call_id
        self.request = request
        self.respond = respond
        self.number = number
        # Whether a snapshot would differ for it.
        self.changed = method.changes_state

    def cancel(self) -> None:
        """Its outcome says whether that was in time."""
        if self.job is not None:
            self.job.cancel()

    def leave(self) -> None:
        """Its caller has stopped listening. The work is cancelled once nobody does."""
        running = self.joined or self
        if running.listeners and self in running.listeners:
            running.listeners.remove(self)
            if not running.listeners:
                running.cancel()

    def use_session(self) -> Session:
        session = self.session = self.tenant.session(self.session_id)
        calling_session.set(self.session_id)
        return session

    def input(self, tensor: m.Tensor, field: str, *, in_graph: bool = False) -> Array:
        """A tensor of the request, or the one that it names. Only a graph's feed can be a resource."""
        if isinstance(tensor, m.Reference):
            try:
                return self._find(tensor, in_graph)
            except Error as error:
                raise type(error)(f"{field}: {error.message}", error.reason) from None
        if tensor.ndim > (most := self.tenant.limits.max_rank):
            message = f"{field}: rank {tensor.ndim} is over the limit of {most}; raise --max-rank"
            raise InvalidArgument(message, "RANK_LIMIT")
        return tensor

    def output(self, tensor: Array) -> m.Tensor:
        """Each tensor of the response passes here."""
        size = tensor.nbytes
        self.reply_parts += 1
        if tensor.dtype.hasobject:
            if tensor.dtype != STRING:
                return _resource_handle(tensor)
            self.reply_bytes += size + size_of(tensor)
            # Encoding copies its elements, which may be one string many times over.
            work.require((self.session or self.tenant).account, self.reply_bytes)
            self.reply_parts += tensor.size // STRINGS_PER_PART
        elif size < PAYLOAD_BYTES:
            self.reply_bytes += size
        elif isinstance(self.reply_tensors, list):
            self.reply_tensors.append(tensor)
        else:
            self.reply_tensors = [tensor]
        return tensor

    def _find(self, reference: m.Reference, in_graph: bool) -> Array:
        if reference.kind != m.HANDLE and not in_graph:
            raise InvalidArgument(f"only a feed can be a {reference.kind}", "UNSUPPORTED_DTYPE")
        if self.session is None:
            raise InvalidArgument(f"a {reference.kind} needs the session_id of its session")
        if reference.kind == m.TENSOR_ARRAY:
            return box(self.session.tensor_array(reference.name), RESOURCE)
        return self.session.handles.get(reference.name)


def _resource_handle(tensor: Array) -> m.Reference:
    thing = tensor.item()[0] if tensor.dtype == RESOURCE and tensor.size == 1 else None
    if not isinstance(thing, HandleResource):
        raise InvalidArgument(f"a {dtype_name(tensor.dtype)} cannot be fetched; fetch an op that reads it")
    return m.Reference(m.RESOURCE_HANDLE, thing.handle)
