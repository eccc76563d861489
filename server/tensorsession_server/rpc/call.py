"""One call, as its handler sees it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorsession._codec import Payloads, decode_tensor, encode_tensor, header
from tensorsession._dtypes import RESOURCE, STRING, Array, dtype_name
from tensorsession._text import format_bytes
from tensorsession._wire.methods import MAX_MESSAGE_BYTES
from tensorsession.errors import Error, InvalidArgument, ResourceExhausted
from tensorsession.v1.tensor_pb2 import TensorProto
from tensorsession_server.rpc import resource_tensors
from tensorsession_server.sessions.session import Session
from tensorsession_server.sessions.takes import Peer
from tensorsession_server.sessions.tenant import Tenant
from tensorsession_server.state.values import box, size_of
from tensorsession_server.state.waiting import calling_session

# The most that a Duration may hold, though its field has room for more.
_LONGEST_SECONDS = 315_576_000_000


class Call:
    __slots__ = (
        "_expanded_bytes",
        "_reply_bytes",
        "atomic",
        "payloads",
        "peer",
        "repeatable",
        "reply_payloads",
        "session",
        "tenant",
    )

    def __init__(self, tenant: Tenant, peer: Peer | None = None, payloads: Sequence[Array] = ()) -> None:
        self.tenant = tenant
        self.peer = peer  # None for a unary call
        self.payloads = payloads
        self.reply_payloads = None if peer is None else Payloads()
        self.session: Session | None = None
        # Whether running it again would change nothing, so that its reply need not be kept.
        self.repeatable = False
        # Whether it has had no effect if it is cancelled.
        self.atomic = True
        self._expanded_bytes = 0
        self._reply_bytes = 0

    def use_session(self, session_id: str) -> Session:
        session = self.session = self.tenant.session(session_id)
        calling_session.set(session_id)
        return session

    def decode(self, proto: TensorProto, field: str, *, in_graph: bool = False) -> Array:
        """Reads a tensor, or finds the one that it names. Only a graph's feed can be a resource."""
        try:
            elsewhere = proto.WhichOneof("elsewhere")
            if elsewhere == "handle":
                return self._session_for("a handle").handles.get(proto.handle)
            if in_graph and elsewhere == "tensor_array":
                return box(self._session_for("a TensorArray").tensor_array(proto.tensor_array), RESOURCE)
            if in_graph and proto.dtype == resource_tensors.DT_RESOURCE:
                return self._session_for("a handle").handles.get(resource_tensors.decode_handle(proto))
            tensor = decode_tensor(proto, self.payloads, admit=self._admit)
            if tensor.ndim > self.tenant.limits.max_rank:
                raise InvalidArgument(
                    f"rank {tensor.ndim} is over the limit of {self.tenant.limits.max_rank}; raise --max-rank",
                    "RANK_LIMIT",
                )
        except Error as error:
            raise type(error)(f"{field}: {error.message}", error.reason) from None
        return tensor

    def encode(self, tensor: Array, proto: TensorProto) -> None:
        if tensor.dtype.hasobject:
            if tensor.dtype != STRING:
                resource_tensors.encode(tensor, proto)
                return
            self._admit(size_of(tensor))  # its elements may be one string many times over
        if self.reply_payloads is None:
            self._reply_bytes += size_of(tensor)
            if self._reply_bytes > MAX_MESSAGE_BYTES:
                raise ResourceExhausted(
                    f"a reply of {format_bytes(self._reply_bytes)} is more than one message can hold; fetch slices, "
                    "or use the Stream call",
                    "MESSAGE_LIMIT",
                )
        encode_tensor(tensor, proto, self.reply_payloads)

    def _session_for(self, what: str) -> Session:
        if self.session is None:
            raise InvalidArgument(f"{what} needs the session_id of its session")
        return self.session

    def _admit(self, size: int) -> None:
        self._expanded_bytes += size
        (self.session or self.tenant).account.require(self._expanded_bytes)


def encode_handle(handle: str, tensor: Array, proto: TensorProto) -> None:
    proto.MergeFromString(header(tensor.dtype, tensor.shape))
    proto.handle = handle


def require_plain(tensor: Array, what: str) -> None:
    if tensor.dtype.names:
        raise InvalidArgument(f"{what} is a {dtype_name(tensor.dtype)}, which cannot be kept by handle")


def seconds(request: Any, field: str = "timeout") -> float | None:
    """A Duration field, or None if it is absent."""
    if not request.HasField(field):
        return None
    duration = getattr(request, field)
    value: float = duration.seconds + duration.nanos / 1e9
    if value < 0:
        raise InvalidArgument(f"{field} is {value:g} s, and may not be negative; leave it out for no limit")
    return min(value, _LONGEST_SECONDS)
