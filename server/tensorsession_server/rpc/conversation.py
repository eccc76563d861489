"""The calls on one stream or lane, with no I/O."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple

from google.protobuf.message import DecodeError

from tensorsession._dtypes import Array
from tensorsession._wire import express
from tensorsession._wire.methods import METHODS_BY_FIELD, Method, envelope
from tensorsession._wire.transfer import Arrival, Outbox, Piece, Receiver
from tensorsession.errors import Cancelled, Error, InvalidArgument, ResourceExhausted, Unimplemented
from tensorsession.v1 import stream_pb2 as pb
from tensorsession_server.rpc import dispatch
from tensorsession_server.rpc.call import Call
from tensorsession_server.rpc.express import ExpressCalls, Send
from tensorsession_server.rpc.status import shortened
from tensorsession_server.sessions.replies import MAX_NAME_LENGTH, Reply, Running
from tensorsession_server.sessions.takes import Peer
from tensorsession_server.sessions.tenant import Tenant

# A door stops reading from a client that has left this much of its replies unread.
MAX_UNREAD_BYTES = 16 * 1024**2
_ARRIVAL_OVERHEAD = 2048
_SERVER_INFO = METHODS_BY_FIELD["get_server_info"]


class _Arriving(NamedTuple):
    method: Method
    request: Any
    arrival: Arrival
    charged: int


class Conversation(Receiver, Generic[Piece]):
    """`pieces` cuts a reply's payloads up for the door, `wake` tells it to write, and `hang_up` to end.

    A door that can write at once gives `send_now`. One that paces gives `on_pace`, for the client's reports.
    """

    def __init__(
        self,
        tenant: Tenant,
        pieces: Callable[[int, Sequence[Array]], Iterable[Piece]],
        wake: Callable[[], None],
        hang_up: Callable[[], None],
        *,
        maps_files: bool = False,
        send_now: Send | None = None,
        on_pace: Callable[[int], None] | None = None,
    ) -> None:
        self.outbox: Outbox[Piece] = Outbox()
        self.follows_pace = False
        self.small_calls = 0  # answered at once, with no payloads either way
        self._on_pace = on_pace
        self._tenant = tenant
        self._pieces = pieces
        self._wake = wake
        self._hang_up = hang_up
        self._peer = Peer(self.end, maps_files=maps_files)
        self._express = ExpressCalls(tenant, send_now or self._send)
        self._client = ""
        self._arriving: dict[int, _Arriving] = {}
        self._running: dict[int, Running] = {}

    @property
    def idle(self) -> bool:
        return not (self._running or self.outbox)

    @property
    def transferring(self) -> bool:
        return bool(self._arriving or self.outbox.transfers)

    def on_message(self, data: bytes | memoryview) -> None:
        """Raises InvalidArgument if the message is so wrong that the stream cannot go on."""
        if self._peer.ended:
            return
        if data and data[0] == express.TAG:
            self.small_calls += 1
            if failure := self._express.answer(data):
                self._reply(failure[0], None, failure[1])
            return
        try:
            message = pb.StreamRequest.FromString(data)  # type: ignore[arg-type]
        except DecodeError:
            raise InvalidArgument("a message on the stream is not a StreamRequest") from None
        call, body = message.id, message.WhichOneof("body")
        method = METHODS_BY_FIELD.get(body or "")
        if method is not None:
            if call in self._running or call in self._arriving:
                raise InvalidArgument(f"id {call} is that of a call in progress on this stream")
            if message.payload_sizes:
                self._expect_payloads(call, method, getattr(message, body), message.payload_sizes[:], len(data))
            else:
                self._begin(call, method, getattr(message, body), ())
        elif body == "chunk":
            self.on_chunk_data(call, message.chunk)
        elif body == "cancel":
            self._cancel(call)
        elif body == "pace":
            if self._on_pace is not None:
                self._on_pace(message.pace.read_bytes)
        elif body == "hello":
            self._hello(message.hello.client)
            self.follows_pace = message.hello.follows_pace
            self._begin(call, _SERVER_INFO, _SERVER_INFO.request(), ())
        else:
            self._reply(call, None, Unimplemented("the message has no body that this server knows; upgrade the server"))

    def chunk_space(self, call: int, length: int) -> memoryview | None:
        arriving = self._arriving.get(call)
        try:
            return None if arriving is None else arriving.arrival.space(length, self.paced)
        except (Error, MemoryError) as error:
            self._refuse(call, error)
            return None

    def on_chunk(self, call: int, length: int) -> None:
        arriving = self._arriving.get(call)
        if arriving is not None:
            arriving.arrival.advance(length)
            self._begin_if_arrived(call)

    def on_file(self, call: int, descriptor: int) -> None:
        arriving = self._arriving.get(call)
        if arriving is None:
            if descriptor >= 0:
                os.close(descriptor)
        elif descriptor < 0:
            self._refuse(call, ResourceExhausted("the server is out of file descriptors; raise its `ulimit -n`"))
        else:
            try:
                arriving.arrival.add_file(descriptor, writable=False)
            except Error as error:
                self._refuse(call, error)
            else:
                self._begin_if_arrived(call)

    def end(self) -> None:
        """The connection is gone, and with it its waiters, its half-sent tensors and its takes."""
        if self._peer.ended:
            return
        if self._tenant.peers.get(self._client) is self._peer:
            del self._tenant.peers[self._client]
        for call in list(self._arriving):
            self._stop_arriving(call)
        while self._running:
            self._running.popitem()[1].leave()
        self._peer.give_back_all()
        self.outbox.clear()
        self._hang_up()

    def _hello(self, client: str) -> None:
        if self._client or not 0 < len(client) <= MAX_NAME_LENGTH:
            raise InvalidArgument(f"a stream has one hello, with a client of 1 to {MAX_NAME_LENGTH} bytes")
        older = self._tenant.peers.get(client)
        if older is not None:
            older.hang_up()
        self._client = client
        self._tenant.peers[client] = self._peer

    def _expect_payloads(self, call: int, method: Method, request: Any, sizes: list[int], message_bytes: int) -> None:
        charged = sum(sizes) + message_bytes + _ARRIVAL_OVERHEAD
        try:
            arrival = Arrival(sizes)
            if method.takes_call_id:  # the reply that this frees may be what makes room
                self._tenant.replies.acknowledge(request.call_id)
            session_id = getattr(getattr(request, "map", request), "session_id", "")
            if session_id in self._tenant.sessions:  # used now, so that it is not evicted to make this room
                session = Call(self._tenant).use_session(session_id)
                if hasattr(request, "session_id"):  # a shared map's items are not the session's
                    session.account.require(charged)
            self._tenant.account.charge(charged)
        except Error as error:
            self._reply(call, method, error)
        else:
            self._arriving[call] = _Arriving(method, request, arrival, charged)

    def _stop_arriving(self, call: int) -> _Arriving:
        arriving = self._arriving.pop(call)
        self._tenant.account.refund(arriving.charged)
        return arriving

    def _refuse(self, call: int, error: Error | MemoryError) -> None:
        self._stop_arriving(call)
        self._reply(call, None, error if isinstance(error, Error) else ResourceExhausted(str(error), "MEMORY_LIMIT"))

    def _begin_if_arrived(self, call: int) -> None:
        if self._arriving[call].arrival.complete:
            method, request, arrival, _ = self._stop_arriving(call)
            self._begin(call, method, request, arrival.payloads)

    def _begin(self, call: int, method: Method, request: Any, payloads: Sequence[Array]) -> None:
        started = dispatch.begin(method, request, Call(self._tenant, self._peer, payloads))
        if not isinstance(started, Running):
            self.small_calls += not (payloads or (isinstance(started, Reply) and started.payloads))
            self._reply(call, method, started)
            return
        self._running[call] = started

        def finished(_: object) -> None:
            if self._running.get(call) is started:
                self._reply(call, method, self._running.pop(call).job.result())

        started.job.add_done_callback(finished)

    def _cancel(self, call: int) -> None:
        running = self._running.get(call)
        if call in self._arriving:
            self._refuse(call, Cancelled("the call was cancelled"))
        elif running is not None and running.listeners <= 1:
            running.job.cancel()  # its reply says whether that was in time
        elif running is not None or self.outbox.drop(call):
            if running is not None:
                self._running.pop(call).leave()
            self._reply(call, None, Cancelled("the call was cancelled"))

    def _send(self, parts: list[express.Buffer]) -> bytes:
        message = b"".join(parts)
        self.outbox.add_message(message)
        self._wake()
        return message

    def _reply(self, call: int, method: Method | None, outcome: Reply | Error) -> None:
        if isinstance(outcome, Reply):
            assert method is not None
            self.outbox.add_message(envelope(call, method, outcome.body, outcome.payloads))
            if outcome.payloads:
                self._send_payloads(call, outcome.payloads)
        else:
            error = pb.CallError(
                code=outcome.code, message=shortened(outcome.message), reason=outcome.reason, epoch=self._tenant.epoch
            )
            self.outbox.add_message(pb.StreamResponse(id=call, error=error).SerializeToString())
        self._wake()

    def _send_payloads(self, call: int, payloads: Sequence[Array]) -> None:
        account = self._tenant.account
        size = sum([payload.nbytes for payload in payloads if not account.holds(payload)])
        account.charge(size, force=True)
        self.outbox.add_transfer(call, self._pieces(call, payloads), lambda: account.refund(size))
