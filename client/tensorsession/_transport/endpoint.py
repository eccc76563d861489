"""One server, as a client has it: the connections to it, which share their takes, and their upkeep."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import time

from tensorsession._protocol.address import Address
from tensorsession._protocol.messages import CallId, RenewSession, ServerInfo
from tensorsession._protocol.methods import MAX_MESSAGE_BYTES
from tensorsession._transport import background
from tensorsession._transport.call import Call
from tensorsession._transport.connection import BlockingConnection, Connection, LoopConnection
from tensorsession._transport.dialer import Dialer
from tensorsession._transport.link import inherited

_MAX_WINDOW_BYTES = 192 * 1024**2
# More threads than this share the background connection. A gRPC link costs threads of its own.
_MAX_BLOCKING = {"local": 256, "tcp": 256, "stream": 8, "unary": 0}
_MAX_IDLE = 8
_UPKEEP_SECONDS = 0.5
# A shard's is well over the time that it takes to find its node dead, and to start it on another.
_SERVER_RECONNECT_SECONDS, _SHARD_RECONNECT_SECONDS = 15, 120


class Endpoint:
    """With no `reconnect_timeout`, that depends on whether the server is a shard."""

    def __init__(self, dialer: Dialer, reconnect_timeout: float | None, connect_timeout: float = 0) -> None:
        self.dialer = dialer
        self.closed = False
        # As of its last dial.
        self.unreachable = False
        self.transport = "unary" if dialer.transport == "unary" else "stream"
        self.info = ServerInfo("", MAX_MESSAGE_BYTES, 0)
        self._timeouts = connect_timeout, reconnect_timeout
        self._reset()

    def _reset(self) -> None:
        self.group = secrets.token_urlsafe(12)
        # The last answered sequence of each `CallId.client`, until the server is told that it may drop that reply.
        self.finished: dict[str, int] = {}
        self.idle: list[BlockingConnection] = []
        self._blocking: set[Connection] = set()
        self._on_loops: dict[asyncio.AbstractEventLoop, LoopConnection] = {}
        self._next_upkeep = 0.0
        self._acknowledging = False

    @property
    def address(self) -> Address:
        return self.dialer.address

    @property
    def patience(self) -> float:
        """How long a call waits for the server to be reached."""
        if (seconds := self._timeouts[self.dialer.reached]) is not None:
            return seconds
        return _SERVER_RECONNECT_SECONDS if self.dialer.directory is None else _SHARD_RECONNECT_SECONDS

    @property
    def window_bytes(self) -> int:
        return min(self.info.window_bytes or _MAX_WINDOW_BYTES, _MAX_WINDOW_BYTES)

    @property
    def moved_bytes(self) -> int:
        return sum(link.moved_bytes for each in self._connections() if (link := each.link) is not None)

    def borrow(self) -> BlockingConnection | None:
        """The caller puts it back in `idle`, or discards it. None if there are too many."""
        try:
            return self.idle.pop()
        except IndexError:
            if len(self._blocking) >= _MAX_BLOCKING[self.transport]:
                return None
        background.tend(self)
        self._blocking.add(connection := BlockingConnection(self))
        return connection

    def on_loop(self, loop: asyncio.AbstractEventLoop) -> LoopConnection:
        connection = self._on_loops.get(loop)
        if connection is None:
            background.tend(self)
            connection = self._on_loops[loop] = LoopConnection(self, loop)
        return connection

    def discard(self, connection: Connection) -> None:
        self._blocking.discard(connection)
        connection.close()

    def close(self) -> None:
        self.closed = True
        for connection in self._connections():
            connection.close()
        self.idle.clear()
        self._blocking.clear()
        self._on_loops.clear()

    def tick(self) -> bool:
        """On the background thread. False once there is no more need."""
        if (now := time.monotonic()) >= self._next_upkeep and not self.closed:
            self._next_upkeep = now + _UPKEEP_SECONDS
            with contextlib.suppress(IndexError):
                if len(self.idle) > _MAX_IDLE:
                    self.discard(self.idle.pop(0))
            for loop, connection in self._on_loops.copy().items():
                if loop.is_closed():
                    self._on_loops.pop(loop, None)
                    connection.close()
                elif connection.calls:
                    with contextlib.suppress(RuntimeError):
                        loop.call_soon_threadsafe(connection.check_silence)
            if self.finished and not self._acknowledging:
                self._acknowledging = True
                background.spawn(self._acknowledge)
        return not self.closed

    def after_fork(self) -> None:
        """In the child: the parent keeps the connections and their calls, and this process dials anew."""
        inherited.extend(self._connections())
        self._reset()

    def _connections(self) -> list[Connection]:
        return [*self._blocking.copy(), *self._on_loops.copy().values()]

    async def _acknowledge(self) -> None:
        finished = [self.finished.popitem() for _ in range(len(self.finished))]
        call = Call(self, RenewSession(acknowledged=[CallId(client, 0, sequence + 1) for client, sequence in finished]))
        call.persistent = False
        try:
            await self.on_loop(asyncio.get_running_loop()).perform(call)
        finally:
            self._acknowledging = False
