"""The calls on one stream or framed socket, with no I/O."""

from __future__ import annotations

import asyncio
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Generic

from tensorsession._protocol import messages as m
from tensorsession._protocol.codec import Codec, Receiver
from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.methods import HELLO, METHOD_OF, Method
from tensorsession._protocol.payloads import Outbox, Payload, Piece
from tensorsession.errors import Error, InvalidArgument, ResourceExhausted
from tensorsession_server.dispatch.call import Call, account_for, admission
from tensorsession_server.dispatch.dispatcher import Dispatcher, cancelled
from tensorsession_server.sessions.replies import MAX_NAME_LENGTH, Reply
from tensorsession_server.sessions.takes import Peer
from tensorsession_server.sessions.tenant import Tenant

# A listener stops reading from a client that has left this much of its replies unread.
MAX_UNREAD_BYTES = 16 * 1024**2
_ARRIVAL_OVERHEAD = 2048


class Connection(Receiver, Generic[Piece]):
    """Its methods raise InvalidArgument if a message is so wrong that the connection cannot go on."""

    writable = False
    local = False
    expands = False  # whether a few bytes of its encoding can stand for a large tensor
    outbox: Outbox[Piece]

    def __init__(self, dispatcher: Dispatcher, tenant: Tenant, codec: Codec[Piece], registry: set[Any]) -> None:
        super().__init__()
        self.ended = False
        self._dispatcher = dispatcher
        self._tenant = tenant
        self._codec = codec
        self._registry = registry
        self._peer = Peer()
        self._client = ""
        self._running: dict[int, Call] = {}
        self._charges: dict[int, int] = {}  # for what is arriving
        self._droppable: set[int] = set()  # the replies on their way that the caller does not need to undo its call
        self._unread_bytes = 0
        self._room = tenant.containers.waiting_room
        self._waiters_before = 0  # the call that is being dispatched
        registry.add(self)

    @abstractmethod
    def send(self, message: bytes, more: bool) -> None:
        """With `more`, the outbox has payloads for it."""

    @abstractmethod
    def hang_up(self) -> None: ...

    @property
    def idle(self) -> bool:
        return not (self._running or self.outbox)

    def on_message(self, number: int, method: Method, envelope: m.Envelope, body: Any, size: int) -> None:
        if self.ended:
            return
        if number in self._running or number in self._arriving:
            raise InvalidArgument(f"id {number} is that of a call in progress on this stream")
        if self._charges:
            self._refund(number)
        if not envelope.payload_sizes:
            self._begin(number, method, envelope, body, ())
            return
        try:
            self.expect(number, envelope.payload_sizes, lambda got: self._begin(number, method, envelope, body, got))
            size += sum(envelope.payload_sizes) + _ARRIVAL_OVERHEAD
            if envelope.call_id is not None:  # the reply that this frees may be what makes room
                self._tenant.replies.acknowledge(envelope.call_id)
            account = account_for(self._tenant, envelope.session_id)
            if not issubclass(method.request, m.OnMap):  # a shared map's items are not the session's
                account.require(size)
            self._charge(number, size)
        except Error as error:
            self.on_error(number, error)

    def reserve(self, number: int, size: int) -> bool:
        try:
            self._charge(number, size)
        except Error as error:
            self.on_error(number, error)
        return number in self._charges

    def on_error(self, number: int, error: Error) -> None:
        self._arriving.pop(number, None)
        self._refund(number)
        self.send(self._codec.error(number, error), False)

    def on_cancel(self, number: int) -> None:
        call = self._running.get(number)
        if call is not None and (call.joined or call).job and (call.joined or call).listeners == [call]:
            (call.joined or call).cancel()
        elif call is not None:
            self._running.pop(number).leave()
            self.on_error(number, cancelled())
        elif number in self._arriving or (number in self._droppable and self.outbox.drop(number)):
            self.on_error(number, cancelled())

    def count_unread(self) -> None:
        """Keeps the ledger in step with the replies that could not be written yet."""
        self._tenant.account.charge(self.outbox.message_bytes - self._unread_bytes, force=True)
        self._unread_bytes = self.outbox.message_bytes

    def end(self) -> None:
        """The connection is gone, and with it its waiters, its half-sent tensors and perhaps its takes."""
        if self.ended:
            return
        self.ended, tenant = True, self._tenant
        self._registry.discard(self)
        if tenant.connections.get(self._client) == self.end:
            del tenant.connections[self._client]
        self._arriving.clear()
        for number in list(self._charges):
            self._refund(number)
        while self._running:
            self._running.popitem()[1].leave()
        self._leave_peer()
        self.outbox.clear()
        self.count_unread()
        self.hang_up()

    def _charge(self, number: int, size: int) -> None:
        self._refund(number)
        self._tenant.account.charge(size)
        self._charges[number] = size

    def _refund(self, number: int) -> None:
        self._tenant.account.refund(self._charges.pop(number, 0))

    def _begin(self, number: int, method: Method, envelope: m.Envelope, body: Any, payloads: Sequence[Array]) -> None:
        if payloads:
            self._refund(number)
        try:
            admit = admission(self._tenant, envelope.session_id) if self.expands else None
            request = self._codec.decode(method.request, body, payloads, admit)
        except Error as error:
            request = error
        except MemoryError:
            request = ResourceExhausted("the server's machine is out of memory; lower --max-memory", "MEMORY_LIMIT")
        if method is HELLO and not isinstance(request, Error):
            self._hello(request)
            method, request = METHOD_OF[m.GetServerInfo], m.GetServerInfo(request.direct)
        call = Call(self._tenant, self._peer, method, envelope, request, self._respond, number)
        call.local = self.local
        self._running[number] = call
        self._waiters_before = self._room.count
        self._dispatcher.dispatch(call)
        self._waiters_before = 0

    def _hello(self, hello: m.Hello) -> None:
        client, group, tenant = hello.client, hello.group or hello.client, self._tenant
        if self._client or not 0 < len(client) <= MAX_NAME_LENGTH or len(group) > MAX_NAME_LENGTH:
            raise InvalidArgument(f"a stream has one hello, with a client and group of 1 to {MAX_NAME_LENGTH} bytes")
        if client in tenant.connections:
            tenant.connections[client]()
        tenant.connections[client], self._client = self.end, client
        if group in tenant.peers:
            self._leave_peer()
            self._peer = tenant.peers[group]
            self._peer.connections += 1
        else:
            tenant.peers[group], self._peer.name = self._peer, group

    def _leave_peer(self) -> None:
        self._peer.connections -= 1
        if not self._peer.connections:
            self._tenant.peers.pop(self._peer.name, None)
            self._peer.give_back_all()

    def _respond(self, call: Call, outcome: Reply | Error) -> None:
        number = call.number
        if self._running.pop(number, None) is None:  # an earlier listener's reply ended this connection
            return
        if type(outcome) is not Reply:
            self.send(self._codec.error(number, outcome), False)  # type: ignore[arg-type]
            return
        try:
            message, payloads = self._codec.response(number, call.method, outcome.response)
        except (Error, MemoryError) as error:
            self.on_error(number, ResourceExhausted(f"the reply cannot be sent: {error}", "MESSAGE_LIMIT"))
            return
        if payloads.parts:
            self._add_transfer(call, payloads.parts)
            self.send(message, True)
        elif self._room.count < self._waiters_before:  # whoever it has woken has waited longer, and goes first
            asyncio.get_running_loop().call_soon(self.send, message, False)
        else:
            self.send(message, False)

    def _add_transfer(self, call: Call, payloads: Sequence[Payload]) -> None:
        account, arrays = self._tenant.account, [array for payload in payloads for array in payload]
        number = call.number

        def ended() -> None:
            account.unpin(arrays)
            self._droppable.discard(number)

        account.pin(arrays)
        self.outbox.add_transfer(number, self._codec.pieces(number, payloads), ended)
        if call.method.undo is None or call.repeatable:
            self._droppable.add(number)
