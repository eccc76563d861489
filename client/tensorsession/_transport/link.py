"""A link: one live way to the server, which ends when it breaks."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from tensorsession import errors
from tensorsession._dtypes import Array
from tensorsession._wire import express
from tensorsession._wire.methods import METHODS_BY_FIELD, Method
from tensorsession._wire.transfer import Arrival, Receiver
from tensorsession.v1 import stream_pb2 as pb

HELLO_CALL = 0


class Answer(NamedTuple):
    message: Any
    payloads: Sequence[Array]


Deliver: TypeAlias = Callable[[int, Answer | errors.Error], None]


class LinkBroken(Exception):
    """`refusal` is set if the server said why, and would say the same again."""

    def __init__(self, cause: str, refusal: errors.Error | None = None) -> None:
        super().__init__(cause)
        self.refusal = refusal


class Link(ABC):
    """Any thread may send. One thread at a time receives."""

    transport: str
    epoch = 0
    max_message_bytes = 0
    express = False

    @abstractmethod
    def send(self, call: int, method: Method, body: bytes, payloads: Sequence[Array], *, may_block: bool) -> None:
        """Raises LinkBroken only if the server cannot have got the call."""

    @abstractmethod
    def send_message(self, parts: list[bytes | memoryview], *, may_block: bool) -> None:
        """As `send`, for a whole StreamRequest."""

    @abstractmethod
    def stop_payloads(self, call: int) -> None:
        """Sends no more of the call's payloads."""

    @abstractmethod
    def cancel(self, call: int) -> None:
        """The call still gets its one answer."""

    @abstractmethod
    def receive(self) -> bool:
        """Waits for news, and delivers the answers that it completes. False if a second passed with none."""

    @abstractmethod
    def close(self) -> None:
        """Safe from any thread, and twice."""

    def follow(self, pace: pb.Pace) -> None:  # noqa: B027
        """Only a stream is paced."""

    def disown(self) -> None:  # noqa: B027
        """In a forked child: lets go, without disturbing the parent's use."""


# Links from before a fork. Finalizing gRPC's objects in the child could hang it, or end the parent's calls.
inherited_links: list[Link] = []


def hello(client: str) -> bytes:
    return pb.StreamRequest(id=HELLO_CALL, hello=pb.Hello(client=client, follows_pace=True)).SerializeToString()


def cancellation(call: int) -> bytes:
    return pb.StreamRequest(id=call, cancel=True).SerializeToString()


class Inbox(Receiver):
    """Puts a stream's messages and payloads together into answers."""

    def __init__(self, link: Link, deliver: Deliver) -> None:
        self._link = link
        self._deliver = deliver
        self._arriving: dict[int, tuple[Any, Arrival]] = {}

    def on_message(self, message: bytes | memoryview) -> None:
        if message[0] == express.TAG:
            self._deliver(express.REPLY.unpack_from(message)[4], Answer(message, ()))
            return
        reply = pb.StreamResponse.FromString(message)  # type: ignore[arg-type]
        call, body = reply.id, reply.WhichOneof("body")
        if body in METHODS_BY_FIELD:
            if reply.payload_sizes:
                self._arriving[call] = getattr(reply, body), Arrival(reply.payload_sizes[:])
            elif call != HELLO_CALL:
                self._deliver(call, Answer(getattr(reply, body), ()))
            else:
                self._link.max_message_bytes = reply.get_server_info.max_message_bytes
                self._link.express = reply.get_server_info.express_version == express.VERSION
                self._link.epoch = reply.get_server_info.epoch
        elif body == "chunk":
            self.on_chunk_data(call, reply.chunk)
        elif body == "pace":
            self._link.follow(reply.pace)
        elif body == "error":
            self._fail(call, errors._from_status(reply.error.code, reply.error.message, reply.error.reason))

    def chunk_space(self, call: int, length: int) -> memoryview | None:
        try:
            return self._arriving[call][1].space(length, self.paced) if call in self._arriving else None
        except MemoryError as error:
            self._fail(call, errors.ResourceExhausted(f"this process has no memory for the reply: {error}"))
            return None

    def on_chunk(self, call: int, length: int) -> None:
        self._arriving[call][1].advance(length)
        self._deliver_if_whole(call)

    def on_file(self, call: int, descriptor: int) -> None:
        if descriptor < 0:
            self._fail(call, errors.ResourceExhausted("this process is out of file descriptors; raise `ulimit -n`"))
        elif call in self._arriving:
            self._arriving[call][1].add_file(descriptor, writable=True)
            self._deliver_if_whole(call)
        else:
            os.close(descriptor)

    def _deliver_if_whole(self, call: int) -> None:
        message, arrival = self._arriving[call]
        if arrival.complete:
            del self._arriving[call]
            self._deliver(call, Answer(message, arrival.payloads))

    def _fail(self, call: int, error: errors.Error) -> None:
        self._arriving.pop(call, None)
        self._link.stop_payloads(call)
        self._deliver(call, error)
