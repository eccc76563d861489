"""The links over gRPC: the stream, and unary calls."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import grpc

from tensorsession import errors
from tensorsession._dtypes import Array
from tensorsession._transport.link import Answer, Deliver, Inbox, Link, LinkBroken, cancellation, hello
from tensorsession._wire import memory
from tensorsession._wire.methods import DRAINING, ERROR_DOMAIN, SERVICE, Method, as_chunk, envelope
from tensorsession._wire.pacing import Pacer
from tensorsession._wire.transfer import Outbox
from tensorsession.v1.stream_pb2 import Pace, StreamRequest

Metadata: TypeAlias = tuple[tuple[str, str], ...]

# What gRPC reports when a connection is lost.
_BREAKS = {grpc.StatusCode[name] for name in ("UNAVAILABLE", "CANCELLED", "UNKNOWN", "INTERNAL", "DEADLINE_EXCEEDED")}


def error_of(failure: Any) -> tuple[errors.Error, bool]:
    """A failed gRPC call's error, and whether that is the server's answer, and not a broken connection."""
    from google.rpc import error_details_pb2
    from grpc_status import rpc_status

    info = error_details_pb2.ErrorInfo()
    with contextlib.suppress(ValueError):
        status = rpc_status.from_call(failure) if failure.trailing_metadata() else None
        for detail in status.details if status else ():
            detail.Unpack(info)
    code = failure.code()
    answered = code != grpc.StatusCode.UNAVAILABLE and (info.domain == ERROR_DOMAIN or code not in _BREAKS)
    return errors._from_status(code.value[0], failure.details() or "", info.reason), answered


def broken_by(failure: Any) -> LinkBroken:
    error, answered = error_of(failure)
    return LinkBroken(error.message, error if answered else None)


class StreamLink(Link):
    transport = "stream"

    def __init__(self, channel: grpc.Channel, metadata: Metadata, client: str, deliver: Deliver) -> None:
        self._channel = channel
        self._inbox = Inbox(self, deliver)
        self._outbox: Outbox[bytes] = Outbox()
        self._pacer = Pacer(self._outbox, StreamRequest)
        self._queueing = threading.RLock()  # guards both
        self._closed = False
        self._outbox.add_message(hello(client))
        memory.keep_chunk_buffers()
        self._open(metadata)
        while not self.epoch:
            StreamLink.receive(self)

    @property
    def moved_bytes(self) -> int:
        return self._pacer.sent_bytes + self._pacer.read_bytes

    def send(self, call: int, method: Method, body: bytes, payloads: Sequence[Array], *, may_block: bool) -> None:
        self.send_message([envelope(call, method, body, payloads)], may_block=may_block)
        if payloads:
            with self._queueing:
                self._outbox.add_transfer(call, self._pacer.chunks(call, payloads))
            self._wake()

    def send_message(self, parts: list[bytes | memoryview], *, may_block: bool) -> None:
        if self._closed or not self._is_open():
            self.close()
            raise LinkBroken("the stream has ended")
        with self._queueing:
            self._outbox.add_message(b"".join(parts))
        self._wake()

    def stop_payloads(self, call: int) -> None:
        with self._queueing:
            self._outbox.drop(call)

    def cancel(self, call: int) -> None:
        with self._queueing:
            self._outbox.drop(call)
            self._outbox.add_message(cancellation(call))
        self._wake()

    def follow(self, pace: Pace) -> None:
        with self._queueing:
            self._pacer.on = self._inbox.paced = pace.on
            self._pacer.confirm(pace.read_bytes)
            self._pacer.note_read(0)
        self._wake()

    def receive(self) -> bool:
        try:
            if self._closed:
                raise StopIteration
            message = self._next_message()
            self._note_read(len(message))
            chunk = as_chunk(message)
            if chunk is None:
                self._inbox.on_message(message)
            else:
                self._inbox.on_chunk_data(*chunk)
        except BaseException as error:
            closed_here = self._closed
            self.close()  # gRPC cannot resume a read that Ctrl-C ended
            if isinstance(error, grpc.RpcError) and not closed_here:
                raise broken_by(error) from None
            if isinstance(error, grpc.RpcError | StopIteration | ValueError):  # ValueError: the channel is closed
                raise LinkBroken("the stream has ended") from None
            raise
        return True

    def close(self) -> None:
        self._closed = True
        self._end()
        self._channel.close()
        with self._queueing:
            self._outbox.clear()

    def _next_request(self) -> bytes | None:
        with self._queueing:
            return self._pacer.pop()

    def _note_read(self, size: int) -> None:
        with self._queueing:
            self._pacer.note_read(size)
        if self._pacer.on:
            self._wake()

    # The rest is the stream itself, by grpcio's public calls.

    def _open(self, metadata: Metadata) -> None:
        self._news: queue.SimpleQueue[None] = queue.SimpleQueue()
        stub: Any = self._channel.stream_stream(f"/{SERVICE}/Stream")
        self._stream = stub(self._requests(), metadata=metadata)

    def _is_open(self) -> bool:
        return not self._stream.done()

    def _wake(self) -> None:
        self._news.put(None)

    def _next_message(self) -> bytes:
        return next(self._stream)  # type: ignore[no-any-return]

    def _end(self) -> None:
        self._wake()
        self._stream.cancel()

    def _requests(self) -> Iterator[bytes]:
        """Runs on a thread of gRPC's, which asks for each message when flow control has room for it."""
        while not self._closed:
            if (message := self._next_request()) is None:
                self._news.get()
            else:
                yield message


class UnaryLink(StreamLink):
    """One gRPC call for each call. Its stream stays idle, so that the server can tell when this client has gone."""

    transport = "unary"

    def __init__(self, channel: grpc.Channel, metadata: Metadata, client: str, deliver: Deliver) -> None:
        super().__init__(channel, metadata, client, deliver)
        self.express = False
        self._metadata = metadata
        self._deliver = deliver
        self._calls: dict[int, Any] = {}
        self._finished: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        self._stream.add_done_callback(lambda stream: self._finished.put((-1, stream)))

    def send(self, call: int, method: Method, body: bytes, payloads: Sequence[Array], *, may_block: bool) -> None:
        try:
            if self._closed or self._stream.done():
                raise ValueError
            stub: Any = self._channel.unary_unary(f"/{SERVICE}/{method.name}", None, method.response.FromString)
            future = self._calls[call] = stub.future(body, metadata=self._metadata)
        except ValueError:
            raise LinkBroken("the connection has ended") from None
        future.add_done_callback(lambda _: self._finished.put((call, future)))

    def cancel(self, call: int) -> None:
        if (future := self._calls.get(call)) is not None:
            future.cancel()

    def receive(self) -> bool:
        if self._closed:
            raise LinkBroken("the connection has ended")
        call, future = self._finished.get()
        self._calls.pop(call, None)
        if call < 0 or self._closed:
            raise LinkBroken("the connection has ended")
        if future.cancelled():
            self._deliver(call, errors.Cancelled("the call was cancelled"))
        elif future.code() == grpc.StatusCode.OK:
            self._deliver(call, Answer(future.result(), ()))
        else:
            error, answered = error_of(future)
            if not answered and error.reason not in (DRAINING, "CALL_INTERRUPTED", "CONNECTION_LOST"):
                raise LinkBroken(error.message)
            self._deliver(call, error)
        return True
