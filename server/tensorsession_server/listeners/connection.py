"""The calls on one stream or framed socket, with no I/O."""

from __future__ import annotations

import asyncio
from abc import abstractmethod
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any, Generic, NamedTuple

from tensorsession._protocol import messages as m
from tensorsession._protocol.codec import Admit, Codec, Encoded, Receiver
from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.methods import HELLO, METHOD_OF, Method
from tensorsession._protocol.payloads import Outbox, Payload, Piece
from tensorsession.errors import Error, InvalidArgument, ResourceExhausted
from tensorsession_server import jobs
from tensorsession_server.dispatch.call import Call
from tensorsession_server.dispatch.decoding import account_for, admission, decoded
from tensorsession_server.dispatch.dispatcher import Dispatcher, cancelled
from tensorsession_server.kernels import work
from tensorsession_server.sessions.replies import MANY_PARTS, MAX_NAME_LENGTH, Reply
from tensorsession_server.sessions.takes import Peer
from tensorsession_server.sessions.tenant import Tenant

# A listener stops reading from a client that has left this much of its replies unread.
MAX_UNREAD_BYTES = 16 * 1024**2
_ARRIVAL_OVERHEAD = 2048
# A smaller frame with no payloads cannot hold enough to be worth counting as it is decoded.
_SMALL_MESSAGE_BYTES = 64 * 1024
_BEGUN_PER_TURN = 256


class _Request(NamedTuple):
    """One that has arrived whole, and is yet to be decoded."""

    number: int
    method: Method
    envelope: m.Envelope
    body: Any
    payloads: Sequence[Array]


class Connection(Receiver, Generic[Piece]):
    """Its methods raise InvalidArgument if a message is so wrong that the connection cannot go on."""

    writable = False
    local = False
    credential = b""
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
        # One that is being decoded off the loop, and those behind it, since calls start in order.
        self._backlog: deque[_Request] = deque()
        self._undecoded: dict[int, _Request] = {}  # those of the backlog that have not been cancelled
        self._encoding = 0  # replies that are being encoded off the loop
        self._droppable: set[int] = set()  # the replies on their way that the caller does not need to undo its call
        self._small_bytes = min(_SMALL_MESSAGE_BYTES, tenant.limits.max_strings)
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
    def tenant_name(self) -> str:
        return self._tenant.name

    @property
    def idle(self) -> bool:
        return not (self._running or self.outbox or self._backlog or self._encoding)

    def on_message(self, number: int, method: Method, envelope: m.Envelope, body: Any, size: int) -> None:
        if self.ended:
            return
        if number in self._running or number in self._arriving or number in self._undecoded:
            raise InvalidArgument(f"id {number} is that of a call in progress on this stream")
        if self._charges:
            self._refund(number)
        if not envelope.payload_sizes:
            self._arrived(number, method, envelope, body, size, ())
            return
        try:
            size += sum(envelope.payload_sizes) + _ARRIVAL_OVERHEAD
            self.expect(number, envelope.payload_sizes, partial(self._arrived, number, method, envelope, body, size))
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
        self._undecoded.pop(number, None)
        self._refund(number)
        self.send(self._codec.error(number, error), False)

    def on_cancel(self, number: int) -> None:
        call = self._running.get(number)
        if call is not None and (call.joined or call).job and (call.joined or call).listeners == [call]:
            (call.joined or call).cancel()
        elif call is not None:
            self._running.pop(number).leave()
            self.on_error(number, cancelled())
        elif (
            number in self._arriving
            or number in self._undecoded
            or (number in self._droppable and self.outbox.drop(number))
        ):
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
        self._undecoded.clear()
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

    def _arrived(
        self, number: int, method: Method, envelope: m.Envelope, body: Any, size: int, payloads: Sequence[Array]
    ) -> None:
        if not self._backlog:
            admit = admission(self._tenant) if self.expands or size > self._small_bytes or payloads else None
            try:
                request = _decoded(self._codec, method, body, payloads, admit)
            except work.TooLargeForLoop:
                pass
            else:
                if payloads:
                    self._refund(number)
                self._begin(number, method, envelope, request)
                return
        if payloads or self.reserve(number, size + _ARRIVAL_OVERHEAD):
            self._backlog.append(waiting := _Request(number, method, envelope, body, payloads))
            self._undecoded[number] = waiting
            if len(self._backlog) == 1:
                jobs.start(self._work_off_backlog())

    async def _work_off_backlog(self) -> None:
        begun = 0
        while self._backlog:
            try:
                await self._begin_in_turn(self._backlog[0])
            except InvalidArgument:
                self.end()
            if (begun := begun + 1) % _BEGUN_PER_TURN == 0:
                await asyncio.sleep(0)
            self._backlog.popleft()

    async def _begin_in_turn(self, waiting: _Request) -> None:
        number, method, envelope, body, payloads = waiting
        if self._undecoded.get(number) is not waiting:
            return
        decode = partial(_decoded, self._codec.twin(), method, body, payloads)
        request = await decoded(self._tenant, envelope.session_id, decode)
        if self._undecoded.get(number) is waiting:
            del self._undecoded[number]
            self._refund(number)
            self._begin(number, method, envelope, request)

    def _begin(self, number: int, method: Method, envelope: m.Envelope, request: Any) -> None:
        if method is HELLO and not isinstance(request, Error):
            self._hello(request)
            method, request = METHOD_OF[m.GetServerInfo], m.GetServerInfo(request.direct)
        call = Call(self._tenant, self._peer, method, envelope, request, self._respond, number)
        call.local, call.credential = self.local, self.credential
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
        if outcome.parts > MANY_PARTS:
            jobs.start(self._respond_off_loop(call, outcome))
            return
        try:
            encoded = self._codec.response(number, call.method, outcome.response)
        except (Error, MemoryError) as error:
            self.on_error(number, _unsendable(error))
        else:
            self._send_reply(call, encoded)

    async def _respond_off_loop(self, call: Call, reply: Reply) -> None:
        account, codec = self._tenant.account, self._codec.twin()
        account.charge(reply.small_bytes, force=True)
        account.pin(reply.tensors)
        self._encoding += 1
        try:
            encoded = await work.off_loop(account, lambda: codec.response(call.number, call.method, reply.response))
        except (Error, MemoryError) as error:
            self.on_error(call.number, _unsendable(error))
        else:
            if not self.ended:
                self._send_reply(call, encoded)
        finally:
            self._encoding -= 1
            account.unpin(reply.tensors)
            account.refund(reply.small_bytes)

    def _send_reply(self, call: Call, encoded: Encoded) -> None:
        message, payloads = encoded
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


def _decoded(codec: Codec[Any], method: Method, body: Any, payloads: Sequence[Array], admit: Admit | None) -> Any:
    """The request, or else the error that is to be its outcome."""
    try:
        return codec.decode(method.request, body, payloads, admit)
    except Error as error:
        return error
    except MemoryError:
        return ResourceExhausted("the server's machine is out of memory; lower --max-memory", "MEMORY_LIMIT")


def _unsendable(error: BaseException) -> Error:
    return ResourceExhausted(f"the reply cannot be sent: {error}", "MESSAGE_LIMIT")
