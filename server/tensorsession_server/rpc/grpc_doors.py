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
            await self._converse(self._admit(context), context)
        except Error as error:
            await abort(context, error, self._epoch)

    async def _converse(self, tenant: Tenant, context: Context) -> None:
        wake, drained = asyncio.Event(), asyncio.Event()
        conversation = Conversation(tenant, chunk_messages, wake.set, lambda: hang_up())
        outbox = conversation.outbox
        ended = False

        def hang_up() -> None:
            nonlocal ended
            ended = True
            wake.set()

        async def read() -> None:
            while isinstance(message := await context.read(), bytes):
                chunk = as_chunk(message)
                if chunk is None:
                    conversation.on_message(message)
                else:
                    conversation.on_chunk_data(*chunk)
                del message, chunk  # or an idle stream would keep them
                while outbox.message_bytes > MAX_UNREAD_BYTES:
                    drained.clear()
                    await drained.wait()

        reader = asyncio.create_task(read())
        reader.add_done_callback(lambda _: wake.set())
        self.conversations.add(conversation)
        try:  # the one writer that gRPC allows
            while not ended:
                if (piece := outbox.pop()) is not None:
                    await context.write(piece)
                    continue
                drained.set()
                if reader.done():
                    reader.result()
                    if conversation.idle:  # the client has sent all that it will, and has every reply
                        return
                wake.clear()
                await wake.wait()
            raise Unavailable("the server is stopping, or this client has opened a newer stream")
        except grpc.aio.InternalError:  # the client went during a read or a write
            return
        finally:
            self.conversations.discard(conversation)
            conversation.end()
            if not reader.cancel() and not reader.cancelled():
                reader.exception()
