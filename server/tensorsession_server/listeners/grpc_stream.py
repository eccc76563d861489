"""The `Stream` RPC."""

from __future__ import annotations

import asyncio
from typing import Any

import grpc

from tensorsession._protocol.payloads import Outbox
from tensorsession._protocol.stream import StreamCodec
from tensorsession.errors import Unavailable
from tensorsession_server.dispatch.dispatcher import Dispatcher
from tensorsession_server.listeners.connection import MAX_UNREAD_BYTES, Connection
from tensorsession_server.listeners.status import Context
from tensorsession_server.sessions.tenant import Tenant

_SMALL_REPLY_BYTES = 16 * 1024


class StreamConnection(Connection[bytes]):
    expands = True

    def __init__(self, dispatcher: Dispatcher, tenant: Tenant, registry: set[Any], context: Context) -> None:
        self._stream_codec = StreamCodec(tenant.epoch)
        super().__init__(dispatcher, tenant, self._stream_codec, registry)
        self.outbox = Outbox()
        self._context = context
        self._wake, self._drained = asyncio.Event(), asyncio.Event()
        self._writing = asyncio.Lock()  # gRPC allows one write at a time
        self._in_read = False

    async def serve(self) -> None:
        reader = asyncio.create_task(self._read())
        reader.add_done_callback(lambda _: self._wake.set())
        try:
            while not self.ended:
                if self.outbox:
                    await self._write_one()
                    continue
                self._drained.set()
                if reader.done():
                    reader.result()
                    if self.idle:  # the client has sent all that it will, and has every reply
                        return
                self._wake.clear()
                await self._wake.wait()
            raise Unavailable("the server is stopping, or this client has opened a newer stream")
        except grpc.aio.InternalError:  # the client went during a read or a write
            return
        finally:
            self.end()
            if not reader.cancel() and not reader.cancelled():
                reader.exception()

    def send(self, message: bytes, more: bool) -> None:
        if not self.ended:
            self.outbox.add_message(message)
            self.count_unread()
            if not self._in_read:
                self._wake.set()

    def hang_up(self) -> None:
        self._wake.set()

    async def _read(self) -> None:
        outbox = self.outbox
        while isinstance(message := await self._context.read(), bytes):
            self._in_read = True
            self._stream_codec.feed(message, self)
            self._in_read = False
            del message  # or an idle stream would keep it
            if len(outbox.messages) == 1 and outbox.message_bytes < _SMALL_REPLY_BYTES and not self._writing.locked():
                await self._write_one()  # here, which spares a small call a turn of the loop
            if outbox:
                self._wake.set()
            while outbox.message_bytes > MAX_UNREAD_BYTES:
                self._drained.clear()
                await self._drained.wait()

    async def _write_one(self) -> None:
        async with self._writing:
            if (piece := self.outbox.pop()) is not None:
                await self._context.write(piece)
                self.count_unread()
