"""What each encoding of calls provides, and what it hands its input to. No I/O."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, Protocol, TypeAlias

from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.memory import Descriptor
from tensorsession._protocol.messages import Envelope
from tensorsession._protocol.methods import Method
from tensorsession._protocol.payloads import Arrival, Payload, Payloads, Piece
from tensorsession.errors import Error, ResourceExhausted

Encoded: TypeAlias = tuple[bytes, Payloads]
# About what Python spends on a tensor or an item that it decodes.
OBJECT_BYTES = 400


class Admit(Protocol):
    def __call__(self, size: int, strings: int = 0) -> None:
        """May refuse the bytes, and the count of strings, that a decoder is about to make."""


class Codec(ABC, Generic[Piece]):
    """That of one link, and so of one thread. A call's `number` is its name on that link."""

    @abstractmethod
    def twin(self) -> Codec[Piece]:
        """One for another thread."""

    @abstractmethod
    def request(self, number: int, method: Method, envelope: Envelope, request: Any) -> Encoded:
        """With no `request`, for a withdrawal, it has the envelope alone."""

    @abstractmethod
    def response(self, number: int, method: Method, response: Any) -> Encoded: ...

    @abstractmethod
    def error(self, number: int, error: Error) -> bytes: ...

    @abstractmethod
    def cancellation(self, number: int) -> bytes: ...

    @abstractmethod
    def pieces(self, number: int, payloads: Sequence[Payload]) -> Iterator[Piece]: ...

    @abstractmethod
    def decode(self, kind: Any, body: Any, payloads: Sequence[Array], admit: Admit | None = None) -> Any:
        """The request or response of that `kind`, from the `body` that a receiver was given."""


class Receiver(ABC):
    """Either end of a link, as what arrives sees it. It puts each message together with its payloads."""

    writable: bool  # whether it may write to the tensors that it gets

    def __init__(self) -> None:
        self._arriving: dict[int, tuple[Arrival, Callable[[Sequence[Array]], None]]] = {}

    @abstractmethod
    def on_message(self, number: int, method: Method, envelope: Envelope, body: Any, size: int) -> None:
        """If the envelope announces payloads, this calls `expect`."""

    @abstractmethod
    def on_error(self, number: int, error: Error) -> None:
        """The call has failed: the other end says so, or it cannot be received."""

    @abstractmethod
    def on_cancel(self, number: int) -> None: ...

    def reserve(self, number: int, size: int) -> bool:
        """Whether to read a message that is too large to have come at once. If so, `size` counts until it is whole."""
        return True

    def expect(self, number: int, sizes: Sequence[int], arrived: Callable[[Sequence[Array]], None]) -> None:
        self._arriving[number] = Arrival(sizes), arrived

    def chunk_space(self, number: int, length: int) -> memoryview | None:
        """Where a chunk goes. None discards it."""
        try:
            return self._arriving[number][0].space(length) if number in self._arriving else None
        except MemoryError as error:
            self.on_error(number, ResourceExhausted(f"there is no memory for a tensor: {error}", "MEMORY_LIMIT"))
        except Error as error:
            self.on_error(number, error)
        return None

    def on_chunk(self, number: int, length: int) -> None:
        """The space is filled."""
        if number in self._arriving:
            self._arriving[number][0].advance(length)
            self._finish_if_whole(number)

    def on_file(self, number: int, file: Descriptor | None) -> None:
        """There is no `file` if this process had no room for its descriptor."""
        if number not in self._arriving:
            return
        try:
            if file is None:
                who = "this process" if self.writable else "the server"
                raise ResourceExhausted(f"{who} is out of file descriptors; raise its `ulimit -n`")
            self._arriving[number][0].add_file(file, writable=self.writable)
        except Error as error:
            self.on_error(number, error)
        else:
            self._finish_if_whole(number)

    def _finish_if_whole(self, number: int) -> None:
        if self._arriving[number][0].complete:
            arrival, arrived = self._arriving.pop(number)
            arrived(arrival.payloads)
