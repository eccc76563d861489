"""Payloads on their way out and in, with no I/O."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, TypeVar

import numpy as np

from tensorsession._dtypes import Array
from tensorsession._wire import memory
from tensorsession.errors import InvalidArgument

Piece = TypeVar("Piece")


def slabs(array: Array, size: int) -> Iterator[memoryview]:
    """The array's row-major bytes, `size` or fewer at a time. A strided array is copied one slab at a time."""
    if array.flags.c_contiguous:
        data = array.reshape(-1).view(np.uint8).data
        for start in range(0, len(data), size):
            yield data[start : start + size]
    elif (rows := size // (array.nbytes // len(array))) > 0:
        for start in range(0, len(array), rows):
            yield from slabs(np.ascontiguousarray(array[start : start + rows]), size)
    else:
        for row in array:
            yield from slabs(row, size)


def copy_to_file(array: Array) -> int:
    """The descriptor of a new sealed file, which the caller closes."""
    return memory.write_file(array.nbytes, slabs(array, memory.HUGE_PAGE_BYTES))


class Outbox(Generic[Piece]):
    """Decides what goes next: messages before payloads, so that small calls pass large ones, and payloads in turn."""

    def __init__(self) -> None:
        self.message_bytes = 0
        self.messages: deque[bytes] = deque()
        self.transfers: OrderedDict[int, tuple[Iterator[Piece], Callable[[], None] | None]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self.messages or self.transfers)

    def add_message(self, message: bytes) -> None:
        self.messages.append(message)
        self.message_bytes += len(message)

    def add_transfer(self, call: int, pieces: Iterable[Piece], ended: Callable[[], None] | None = None) -> None:
        self.drop(call)
        self.transfers[call] = iter(pieces), ended

    def pop_message(self) -> bytes:
        message = self.messages.popleft()
        self.message_bytes -= len(message)
        return message

    def next_transfer(self) -> tuple[int, Iterator[Piece]]:
        """The transfer whose turn it is. The caller draws one piece, and drops the transfer if there is none."""
        call = next(iter(self.transfers))
        self.transfers.move_to_end(call)
        return call, self.transfers[call][0]

    def pop(self) -> bytes | Piece | None:
        if self.messages:
            return self.pop_message()
        while self.transfers:
            call, pieces = self.next_transfer()
            piece = next(pieces, None)
            if piece is not None:
                return piece
            self.drop(call)
        return None

    def drop(self, call: int) -> bool:
        transfer = self.transfers.pop(call, None)
        if transfer is not None and transfer[1] is not None:
            transfer[1]()
        return transfer is not None

    def clear(self) -> None:
        self.messages.clear()
        self.message_bytes = 0
        for call in list(self.transfers):
            self.drop(call)


class Arrival:
    """The payloads of one message, as they come in."""

    def __init__(self, sizes: Sequence[int]) -> None:
        if not all(sizes):
            raise InvalidArgument("payload_sizes may not hold a 0; send an empty tensor in the message")
        self.payloads: list[Array] = []
        self._sizes = sizes
        self._filling: Array | None = None
        self._filled = 0
        self._paced = False

    @property
    def complete(self) -> bool:
        return len(self.payloads) == len(self._sizes)

    def space(self, length: int, paced: bool) -> memoryview:
        """Where the next `length` bytes go. Call `advance` when they are there."""
        size = self._sizes[len(self.payloads)]
        if self._filled + length > size:
            raise InvalidArgument(f"a chunk runs past the end of payload {len(self.payloads)}, which has {size} bytes")
        if self._filling is None:
            self._filling, self._paced = memory.allocate(size), False
        if paced != self._paced:
            self._paced = paced
            memory.use_huge_pages(self._filling, not paced)
        return self._filling.data[self._filled : self._filled + length]

    def advance(self, length: int) -> None:
        self._filled += length
        if self._filling is not None and self._filled == len(self._filling):
            self.payloads.append(self._filling)
            self._filling, self._filled = None, 0

    def add_file(self, descriptor: int, *, writable: bool) -> None:
        """A file stands for the whole of the next payload."""
        self.payloads.append(memory.map_file(descriptor, self._sizes[len(self.payloads)], writable=writable))
        self._filling, self._filled = None, 0


class Receiver(ABC):
    """Either end of a stream or lane, as what arrives sees it."""

    paced = False  # whether small calls are waiting on each chunk, which must then be quick to store

    @abstractmethod
    def on_message(self, message: bytes | memoryview) -> None: ...

    @abstractmethod
    def chunk_space(self, call: int, length: int) -> memoryview | None:
        """Where a chunk goes. None discards it."""

    @abstractmethod
    def on_chunk(self, call: int, length: int) -> None:
        """The space is filled."""

    @abstractmethod
    def on_file(self, call: int, descriptor: int) -> None:
        """Takes over the descriptor, which is -1 if this process had no room for it."""

    def on_chunk_data(self, call: int, data: bytes | memoryview) -> None:
        space = self.chunk_space(call, len(data))
        if space is not None:
            space[:] = data
            self.on_chunk(call, len(data))
