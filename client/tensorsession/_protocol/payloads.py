"""Large tensors, which travel beside their message, on their way out and in. No I/O."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, TypeAlias, TypeVar

import numpy as np
from msgspec import Struct

from tensorsession._protocol import memory
from tensorsession._protocol.dtypes import Array
from tensorsession.errors import InvalidArgument

# From this size a tensor is a payload, which no encoder copies.
PAYLOAD_BYTES = 32 * 1024
_MAX_INLINE_BYTES = 32 * 1024**2

# The bytes of these arrays, one after another.
Payload: TypeAlias = Sequence[Array]
Piece = TypeVar("Piece")


class Payloads(Struct, gc=False):
    """Those of a message that is being encoded."""

    parts: list[Payload] = []
    sizes: list[int] = []
    inline_bytes: int = 0

    def stays_inline(self, size: int) -> bool:
        if size >= PAYLOAD_BYTES or (size and self.inline_bytes > _MAX_INLINE_BYTES):
            return False
        self.inline_bytes += size
        return True

    def add(self, payload: Payload) -> int:
        self.parts.append(payload)
        self.sizes.append(payload[0].nbytes if len(payload) == 1 else sum([array.nbytes for array in payload]))
        return len(self.parts) - 1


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

    def pop_piece(self) -> Piece | None:
        while self.transfers:
            call = next(iter(self.transfers))
            self.transfers.move_to_end(call)
            if (piece := next(self.transfers[call][0], None)) is not None:
                return piece
            self.drop(call)
        return None

    def pop(self) -> bytes | Piece | None:
        return self.pop_message() if self.messages else self.pop_piece()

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
    """The payloads of one message, as they come in. Each becomes an array of bytes."""

    def __init__(self, sizes: Sequence[int]) -> None:
        if not all(sizes):
            raise InvalidArgument("payload_sizes may not hold a 0; send an empty tensor in the message")
        self.payloads: list[Array] = []
        self._sizes = sizes
        self._filling: Array | None = None
        self._filled = 0

    @property
    def complete(self) -> bool:
        return len(self.payloads) == len(self._sizes)

    def space(self, length: int) -> memoryview:
        """Where the next `length` bytes go. Call `advance` when they are there."""
        size = self._sizes[len(self.payloads)]
        if self._filled + length > size:
            raise InvalidArgument(f"a chunk runs past the end of payload {len(self.payloads)}, which has {size} bytes")
        if self._filling is None:
            self._filling = memory.allocate(size)
        return self._filling.data[self._filled : self._filled + length]

    def advance(self, length: int) -> None:
        self._filled += length
        if self._filling is not None and self._filled == len(self._filling):
            self.payloads.append(self._filling)
            self._filling, self._filled = None, 0

    def add_file(self, file: memory.Descriptor, *, writable: bool) -> None:
        """A file stands for the whole of the next payload."""
        self.payloads.append(memory.map_file(file, self._sizes[len(self.payloads)], writable=writable))
        self._filling, self._filled = None, 0
