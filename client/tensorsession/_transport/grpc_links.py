"""The links over gRPC: the stream, and unary calls.

Threads of their own do all that touches grpcio, which is not safe against Ctrl-C or a call from a signal handler.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import queue
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import grpc

from tensorsession._protocol import memory, protobuf
from tensorsession._protocol.address import Address
from tensorsession._protocol.channels import error_of, metadata_for, open_channel
from tensorsession._protocol.codec import Encoded
from tensorsession._protocol.credentials import Credentials
from tensorsession._protocol.frames import too_large
from tensorsession._protocol.messages import Envelope
from tensorsession._protocol.methods import DRAINING, SERVICE, Method
from tensorsession._protocol.payloads import Outbox
from tensorsession._protocol.stream import StreamCodec, serialized
from tensorsession._transport.background import start_thread
from tensorsession._transport.link import Deliver, Link, LinkBroken, Replies
from tensorsession.errors import Cancelled, Error


class Stream(Protocol):
    def exchange(self, requests: Iterator[bytes]) -> Iterator[bytes]:
        """Sends the requests as flow control has room for them, and gives what comes. It ends by LinkBroken."""

    def close(self) -> None: ...


class GrpcStream:
    """The `Stream` RPC, on a channel of its own."""

    used_in: int | None = None  # the first process, of this one and those that it was forked from, to have had one

    def __init__(self, address: Address, credentials: Credentials) -> None:
        GrpcStream.used_in = GrpcStream.used_in or os.getpid()
        self.channel = open_channel(address, credentials.tls)
        self.metadata = metadata_for(credentials.token)

    def exchange(self, requests: Iterator[bytes]) -> Iterator[bytes]:
        try:
            stub: Any = self.channel.stream_stream(f"/{SERVICE}/Stream")
            yield from stub(requests, metadata=self.metadata)
        except grpc.RpcError as failure:
            error, answered = error_of(failure)
            raise LinkBroken(error.message, error if answered else None) from None
        except ValueError:  # the channel is closed
            pass
        raise LinkBroken("the stream has ended")

    def close(self) -> None:
        self.channel.close()


class StreamLink(Link):
    transport = "stream"

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._stream_codec = StreamCodec()
        self._outgoing: queue.SimpleQueue[Callable[[Outbox[bytes]], object] | None] = queue.SimpleQueue()
        self._incoming: queue.SimpleQueue[tuple[int, Any] | LinkBroken] = queue.SimpleQueue()
        self._deliver: Deliver = lambda *_: None
        self._wake: Callable[[], object] = lambda: None
        self._broken: LinkBroken | None = None
        self._moved_bytes = 0
        super().__init__(self._stream_codec)
        memory.keep_chunk_buffers()
        start_thread(self._read)

    @property
    def moved_bytes(self) -> int:
        return self._moved_bytes

    def deliver_to(self, deliver: Deliver) -> None:
        self._deliver = deliver

    def check(self) -> None:
        if self._broken is not None:
            raise LinkBroken(str(self._broken))

    def stop_payloads(self, number: int) -> None:
        self._outgoing.put(lambda outbox: outbox.drop(number))

    def wait(self, timeout: float) -> bool:
        try:
            news = self._incoming.get(timeout=timeout)
        except queue.Empty:
            return False
        if isinstance(news, LinkBroken):
            raise news
        self._deliver(*news)
        return True

    def watch(self, loop: asyncio.AbstractEventLoop, on_break: Callable[[LinkBroken], None]) -> None:
        def drain() -> None:
            try:
                while not self._incoming.empty():
                    self.wait(0)
            except BaseException as error:
                on_break(error if isinstance(error, LinkBroken) else LinkBroken("the loop was interrupted"))
                if not isinstance(error, LinkBroken):
                    raise

        self._wake = lambda: loop.call_soon_threadsafe(drain)
        self._wake()

    def close(self) -> None:
        if self.pid == os.getpid():
            self._break(LinkBroken("the connection was closed"))
            self._outgoing.put(None)
            start_thread(self._stream.close)

    def close_now(self) -> None:
        """Returns once gRPC has let go, so that a fork finds none of its threads at work."""
        self._outgoing.put(None)
        self._stream.close()

    def disown(self) -> None:
        if not isinstance(self._stream, GrpcStream):
            self._stream.close()

    def _write(self, number: int, encoded: Encoded | tuple[bytes, None]) -> None:
        self.check()
        message, payloads = encoded

        def add(outbox: Outbox[bytes]) -> None:
            outbox.add_message(message)
            if payloads is not None and payloads.parts:
                outbox.add_transfer(number, self._codec.pieces(number, payloads.parts))

        self._outgoing.put(add)

    def _post(self, news: tuple[int, Any] | LinkBroken) -> None:
        self._incoming.put(news)
        with contextlib.suppress(RuntimeError):  # its loop has closed
            self._wake()

    def _break(self, broken: LinkBroken) -> None:
        if self._broken is None:
            self._broken = broken
            self._post(broken)

    def _requests(self) -> Iterator[bytes]:
        outbox: Outbox[bytes] = Outbox()
        while True:
            while not (outbox and self._outgoing.empty()):
                if (change := self._outgoing.get()) is None:
                    return
                change(outbox)
                del change  # or an idle stream would keep its tensors
            if (message := outbox.pop()) is not None:
                self._moved_bytes += len(message)
                yield message
                del message

    def _read(self) -> None:
        replies = Replies(self._codec, lambda number, outcome: self._post((number, outcome)))
        try:
            for message in self._stream.exchange(self._requests()):
                self._moved_bytes += len(message)
                self._stream_codec.feed(message, replies)
        except Exception as error:
            self._break(error.with_traceback(None) if isinstance(error, LinkBroken) else LinkBroken(str(error)))


class UnaryLink(StreamLink):
    """One gRPC call for each call. Its stream stays idle, so that the server can tell when this client has gone."""

    transport = "unary"

    def __init__(self, stream: GrpcStream) -> None:
        self._grpc = stream
        self._calls: dict[int, tuple[Method, Any]] = {}
        super().__init__(stream)

    def send(self, number: int, method: Method, envelope: Envelope, request: Any) -> int:
        future, size = self._start(method, envelope, request)
        self._calls[number] = method, future
        future.add_done_callback(lambda _: self._finish(number))
        return size

    def cancel(self, number: int, withdrawal: Envelope) -> None:
        """To cancel the gRPC call would lose a reply that is on its way."""
        method, future = self._calls.get(number, (None, None))
        if method is not None and withdrawal.call_id is not None:
            asking, _ = self._start(method, withdrawal, None)
            asking.add_done_callback(lambda _: asking)  # a call that is dropped is cancelled
        elif future is not None:
            future.cancel()

    def _start(self, method: Method, envelope: Envelope, request: Any) -> tuple[Any, int]:
        self.check()
        binding = protobuf.BINDINGS[method]
        proto = binding.request()
        if request is not None:
            protobuf.write(request, proto)
        protobuf.write_envelope(method, envelope, proto)
        if len(message := serialized(proto)) > self.info.max_message_bytes:
            raise too_large(len(message), self.info.max_message_bytes)
        try:
            stub: Any = self._grpc.channel.unary_unary(f"/{SERVICE}/{method.name}", None, binding.response.FromString)
            return stub.future(message, metadata=self._grpc.metadata), len(message)
        except ValueError:
            raise LinkBroken("the connection has ended") from None

    def _finish(self, number: int) -> None:
        method, future = self._calls.pop(number)
        outcome: Any
        if future.cancelled():
            outcome = Cancelled("the call was cancelled")
        elif future.code() == grpc.StatusCode.OK:
            try:
                outcome = protobuf.read(method.response, future.result(), protobuf.Source(writable=True))
            except Error as error:
                outcome = error
        else:
            outcome, answered = error_of(future)
            if not answered and outcome.reason not in (DRAINING, "CALL_INTERRUPTED", "CONNECTION_LOST"):
                self._break(LinkBroken(outcome.message))
                return
        self._post((number, outcome))
