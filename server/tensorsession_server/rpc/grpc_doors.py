"""The gRPC doors: each unary call, the stream, and TensorFlow's master."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeAlias

import grpc
from google.protobuf.message import DecodeError

from tensorsession._wire.methods import METHODS_BY_FIELD, SERVICE, Method, as_chunk
from tensorsession._wire.pacing import Pacer
from tensorsession.errors import Aborted, Error, InvalidArgument, Unavailable
from tensorsession.v1.stream_pb2 import StreamResponse
from tensorsession_server.rpc import dispatch
from tensorsession_server.rpc.call import Call
from tensorsession_server.rpc.conversation import MAX_UNREAD_BYTES, Conversation
from tensorsession_server.rpc.handlers import master
from tensorsession_server.rpc.status import abort
from tensorsession_server.sessions.tenant import Tenant

Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"

_SMALL_REPLY_BYTES = 16 * 1024
# A transfer is paced while this many small calls, on any stream, have come since it began and within this time.
_CROWD_CALLS, _CROWD_SECONDS = 3, 0.1


class GrpcDoors:
    """`admit` gives the tenant of a call's sender, or raises."""

    def __init__(self, admit: Callable[[Context], Tenant], epoch: int) -> None:
        self.conversations: set[Conversation[bytes]] = set()
        self._admit = admit
        self._epoch = epoch
        self._small_calls = deque([0.0] * _CROWD_CALLS, _CROWD_CALLS)  # when the latest came

    def add_to(self, server: grpc.aio.Server) -> None:
        ours = {method.name: self._unary(method) for method in METHODS_BY_FIELD.values()}
        ours["Stream"] = grpc.stream_stream_rpc_method_handler(self._stream)
        theirs = {method.name: self._unary(method) for method in master.METHODS}
        server.add_generic_rpc_handlers(
            [
                grpc.method_handlers_generic_handler(SERVICE, ours),
                grpc.method_handlers_generic_handler(master.SERVICE, theirs),
            ]
        )

    def _unary(self, method: Method) -> grpc.RpcMethodHandler[Any, Any]:
        async def answer(data: bytes, context: Context) -> bytes:
            try:
                call = Call(self._admit(context))
                outcome = await dispatch.outcome_of(dispatch.begin(method, method.request.FromString(data), call))
            except DecodeError:
                outcome = InvalidArgument(
                    f"the request is not a valid {method.request.__name__}: it is cut short, nests over 100 deep, or "
                    "has text that is not UTF-8"
                )
            except Error as error:
                outcome = error
            if isinstance(outcome, Error):
                await abort(context, outcome, self._epoch)
            if outcome.payloads:
                message = "this call ran on a stream, and its reply has payloads; retry it on a stream"
                await abort(context, Aborted(message, "REPLY_NOT_KEPT"), self._epoch)
            return outcome.body

        return grpc.unary_unary_rpc_method_handler(answer)

    async def _stream(self, _: object, context: Context) -> None:
        try:
            await _Stream(self._admit(context), context, self._small_calls).converse(self.conversations)
        except Error as error:
            await abort(context, error, self._epoch)


class _Stream:
    def __init__(self, tenant: Tenant, context: Context, small_calls: deque[float]) -> None:
        self._context = context
        self._small_calls = small_calls
        self._conversation: Conversation[bytes] = Conversation(
            tenant,
            lambda call, payloads: self._pacer.chunks(call, payloads),
            self._on_reply,
            self._hang_up,
            on_pace=lambda read_bytes: self._pacer.confirm(read_bytes),
        )
        self._outbox = self._conversation.outbox
        self._pacer = Pacer(self._outbox, StreamResponse)
        self._transferring_since = 0.0
        self._wake, self._drained = asyncio.Event(), asyncio.Event()
        self._writing = asyncio.Lock()  # gRPC allows one write at a time
        self._in_read = self._ended = False

    async def converse(self, registry: set[Conversation[bytes]]) -> None:
        reader = asyncio.create_task(self._read())
        reader.add_done_callback(lambda _: self._wake.set())
        registry.add(self._conversation)
        try:
            while not self._ended:
                self._set_pace()
                if self._pacer.ready:
                    await self._write_one()
                    continue
                self._drained.set()
                if reader.done():
                    reader.result()
                    if self._conversation.idle:  # the client has sent all that it will, and has every reply
                        return
                self._wake.clear()
                await self._wake.wait()
            raise Unavailable("the server is stopping, or this client has opened a newer stream")
        except grpc.aio.InternalError:  # the client went during a read or a write
            return
        finally:
            registry.discard(self._conversation)
            self._conversation.end()
            if not reader.cancel() and not reader.cancelled():
                reader.exception()

    async def _read(self) -> None:
        outbox, conversation = self._outbox, self._conversation
        while isinstance(message := await self._context.read(), bytes):
            self._in_read = True
            self._pacer.note_read(len(message))
            if (chunk := as_chunk(message)) is None:
                small_calls, now = conversation.small_calls, time.monotonic()
                if not conversation.transferring:
                    self._transferring_since = now
                conversation.on_message(message)
                if conversation.small_calls > small_calls:
                    self._small_calls.append(now)
            else:
                conversation.on_chunk_data(*chunk)
                self._set_pace()
            self._in_read = False
            del message, chunk  # or an idle stream would keep them
            if len(outbox.messages) == 1 and outbox.message_bytes < _SMALL_REPLY_BYTES and not self._writing.locked():
                await self._write_one()  # here, which spares a small call a turn of the loop
            if self._pacer.ready:
                self._wake.set()
            while outbox.message_bytes > MAX_UNREAD_BYTES:
                self._drained.clear()
                await self._drained.wait()
        conversation.follows_pace = False  # it can report no more

    def _set_pace(self) -> None:
        conversation, since = self._conversation, max(self._transferring_since, time.monotonic() - _CROWD_SECONDS)
        on = conversation.follows_pace and conversation.transferring and self._small_calls[0] > since
        if on != self._pacer.on:
            self._pacer.on = conversation.paced = on
            self._pacer.report()

    async def _write_one(self) -> None:
        async with self._writing:
            if (piece := self._pacer.pop()) is not None:
                await self._context.write(piece)

    def _on_reply(self) -> None:
        if not self._in_read:
            self._wake.set()

    def _hang_up(self) -> None:
        self._ended = True
        self._wake.set()
