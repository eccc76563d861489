"""The gRPC doors: each unary call, the stream, and TensorFlow's master."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any, TypeAlias

import grpc
from google.protobuf.message import DecodeError

from tensorsession._wire.methods import METHODS_BY_FIELD, SERVICE, Method, as_chunk, chunk_messages
from tensorsession.errors import Aborted, Error, InvalidArgument, Unavailable
from tensorsession_server.rpc import dispatch
from tensorsession_server.rpc.call import Call
from tensorsession_server.rpc.conversation import MAX_UNREAD_BYTES, Conversation
from tensorsession_server.rpc.handlers import master
from tensorsession_server.rpc.status import abort
from tensorsession_server.sessions.tenant import Tenant

Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"

_SMALL_REPLY_BYTES = 16 * 1024


class GrpcDoors:
    """`admit` gives the tenant of a call's sender, or raises."""

    def __init__(self, admit: Callable[[Context], Tenant], epoch: int) -> None:
        self.conversations: set[Conversation[bytes]] = set()
        self._admit = admit
        self._epoch = epoch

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
            await _Stream(self._admit(context), context).converse(self.conversations)
        except Error as error:
            await abort(context, error, self._epoch)


class _Stream:
    def __init__(self, tenant: Tenant, context: Context) -> None:
        self._context = context
        self._conversation = Conversation(tenant, chunk_messages, self._on_reply, self._hang_up)
        self._outbox = self._conversation.outbox
        self._wake, self._drained = asyncio.Event(), asyncio.Event()
        self._writing = asyncio.Lock()  # gRPC allows one write at a time
        self._in_read = self._ended = False

    async def converse(self, registry: set[Conversation[bytes]]) -> None:
        reader = asyncio.create_task(self._read())
        reader.add_done_callback(lambda _: self._wake.set())
        registry.add(self._conversation)
        try:
            while not self._ended:
                if self._outbox:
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
        outbox = self._outbox
        while isinstance(message := await self._context.read(), bytes):
            self._in_read = True
            if (chunk := as_chunk(message)) is None:
                self._conversation.on_message(message)
            else:
                self._conversation.on_chunk_data(*chunk)
            self._in_read = False
            del message, chunk  # or an idle stream would keep them
            if len(outbox.messages) == 1 and outbox.message_bytes < _SMALL_REPLY_BYTES and not self._writing.locked():
                await self._write_one()  # here, which spares a small call a turn of the loop
            if outbox:
                self._wake.set()
            while outbox.message_bytes > MAX_UNREAD_BYTES:
                self._drained.clear()
                await self._drained.wait()

    async def _write_one(self) -> None:
        async with self._writing:
            if (piece := self._outbox.pop()) is not None:
                await self._context.write(piece)

    def _on_reply(self) -> None:
        if not self._in_read:
            self._wake.set()

    def _hang_up(self) -> None:
        self._ended = True
        self._wake.set()
