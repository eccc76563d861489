"""A link: one live way to the server, which ends when it breaks."""

from __future__ import annotations

import asyncio
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tensorsession._protocol.codec import Codec, Encoded, Receiver
from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.frames import too_large
from tensorsession._protocol.messages import Envelope, Hello, ServerInfo
from tensorsession._protocol.methods import HELLO, MAX_MESSAGE_BYTES, Method
from tensorsession.errors import Error

# Takes a call's number, and its response or error.
Deliver: TypeAlias = Callable[[int, Any], object]
_FRAMING_BYTES = 16


class LinkBroken(Exception):
    """`refusal` is set if the server said why, and would say the same again."""

    def __init__(self, cause: str, refusal: Error | None = None) -> None:
        super().__init__(cause)
        self.refusal = refusal


class Replies(Receiver):
    """Turns what arrives into the outcomes of calls."""

    writable = True

    def __init__(self, codec: Codec[Any], deliver: Deliver) -> None:
        super().__init__()
        self.deliver = deliver
        self._decode = codec.decode

    def on_message(self, number: int, method: Method, envelope: Envelope, body: Any, size: int) -> None:
        if not envelope.payload_sizes:
            self.deliver(number, self._decode(method.response, body, ()))
            return

        def arrived(payloads: Sequence[Array]) -> None:
            self.deliver(number, self._decode(method.response, body, payloads))

        self.expect(number, envelope.payload_sizes, arrived)

    def on_error(self, number: int, error: Error) -> None:
        self._arriving.pop(number, None)
        self.deliver(number, error)

    def on_cancel(self, number: int) -> None:
        pass


class Link(ABC):
    """One thread uses it: by `wait`, or by an event loop after `watch`. Its methods raise LinkBroken."""

    transport: str
    info = ServerInfo("", MAX_MESSAGE_BYTES, 0)

    def __init__(self, codec: Codec[Any]) -> None:
        self.pid = os.getpid()
        self._codec = codec
        _links.add(self)

    def greet(self, hello: Hello, timeout: float) -> None:
        answers: list[Any] = []
        self.deliver_to(lambda _, outcome: answers.append(outcome))
        self._write(0, self._codec.request(0, HELLO, Envelope(), hello))
        while not answers:
            if not self.wait(timeout):
                raise LinkBroken("the server did not answer in time")
        if isinstance(answers[0], Error):
            raise LinkBroken(answers[0].message)
        self.info = answers[0]

    def send(self, number: int, method: Method, envelope: Envelope, request: Any) -> int:
        """Returns the size of the call. If it raises, the server cannot have got it."""
        encoded = message, payloads = self._codec.request(number, method, envelope, request)
        if len(message) + _FRAMING_BYTES > self.info.max_message_bytes:
            raise too_large(len(message), self.info.max_message_bytes)
        self._write(number, encoded)
        return len(message) + sum(payloads.sizes)

    def cancel(self, number: int, withdrawal: Envelope) -> None:
        """The call still gets its one outcome."""
        self.stop_payloads(number)
        self._write(number, (self._codec.cancellation(number), None))

    def expect_reply(self, has_come: Callable[[], bool]) -> None:  # noqa: B027 (most links do nothing)
        """A caller on the loop is about to wait for its one call."""

    @property
    @abstractmethod
    def moved_bytes(self) -> int:
        """A count that grows while a large tensor goes either way."""

    @abstractmethod
    def deliver_to(self, deliver: Deliver) -> None: ...

    @abstractmethod
    def check(self) -> None:
        """Raises if it has broken while nobody was reading."""

    @abstractmethod
    def stop_payloads(self, number: int) -> None: ...

    @abstractmethod
    def wait(self, timeout: float) -> bool:
        """Writes what is queued, and delivers what comes. False if the time passed with nothing to do."""

    @abstractmethod
    def watch(self, loop: asyncio.AbstractEventLoop, on_break: Callable[[LinkBroken], None]) -> None:
        """Has the loop do what `wait` does, until it breaks."""

    @abstractmethod
    def close(self) -> None:
        """Safe from any thread, and twice. Its user then finds it broken."""

    @abstractmethod
    def disown(self) -> None:
        """In a forked child: lets go, without disturbing the parent's use."""

    @abstractmethod
    def _write(self, number: int, encoded: Encoded | tuple[bytes, None]) -> None: ...


_links: weakref.WeakSet[Link] = weakref.WeakSet()
# Never finalized in a forked child, where that could hang it, or end the parent's calls.
inherited: list[object] = []


def disown_all() -> None:
    for link in list(_links):
        link.disown()
        inherited.append(link)
    _links.clear()
