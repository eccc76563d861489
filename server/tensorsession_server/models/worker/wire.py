"""What the server and a worker say to each other: MessagePack, each message after its length."""

from __future__ import annotations

import struct
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np

LENGTH = struct.Struct("<Q")
# A tensor of this size lies in a block of shared memory. A smaller one is quicker to copy through the socket.
SHARED_BYTES = 64 * 1024


class Message(msgspec.Struct, array_like=True, gc=False, tag=True):
    pass


class Tensor(msgspec.Struct, array_like=True, gc=False):
    """With neither `data` nor `block`, it is an output that the worker keeps until it is told where to `Store` it."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes | list[bytes] | None = None
    block: int = 0
    offset: int = 0


class FileState(NamedTuple):
    """Enough of a file's status to tell that it has been replaced or written."""

    inode: int
    size: int
    modified: int

    @classmethod
    def of(cls, status: Any) -> FileState:
        return cls(status.st_ino, status.st_size, status.st_mtime_ns)


# On the control socket


class Load(Message):
    file: int  # a descriptor that the worker has inherited
    path: bytes | None  # None for a model that a client sent
    data_files: dict[str, int]  # descriptors of external data, by the name that the model has for each
    provider: str
    threads: int
    load_bytes: int
    call_bytes: int


class Loaded(Message):
    # The name, type and shape of each.
    inputs: list[Any]
    outputs: list[Any]
    nbytes: int
    data_files: dict[str, FileState]


class Stop(Message):
    channel: int
    run: int


class Unmap(Message):
    block: int


# On the socket of a thread that runs calls


class Map(Message):
    """It comes with the block's descriptor."""

    block: int
    size: int


class Run(Message):
    number: int
    inputs: dict[str, Tensor]
    outputs: list[str]
    # Where to compute those outputs whose shapes the server expects. It may be wrong.
    into: dict[str, Tensor]


class Store(Message):
    """Blocks for the outputs that are waiting, answered by `Outputs`. With none, they are dropped, with no answer."""

    blocks: dict[str, int]


class Outputs(Message):
    tensors: dict[str, Tensor]


class Failed(Message):
    kind: Literal["refused", "error"]
    text: str


_encode = msgspec.msgpack.Encoder().encode
decode_request = msgspec.msgpack.Decoder(Load | Stop | Unmap | Map | Run | Store).decode
decode_reply = msgspec.msgpack.Decoder(Loaded | Outputs | Failed).decode


def encode(message: Message) -> bytes:
    body = _encode(message)
    return LENGTH.pack(len(body)) + body


def view(owner: Any, address: int, dtype: str, shape: tuple[int, ...], *, writable: bool) -> Any:
    """An array at `address`, which keeps `owner` alive."""
    owner.__array_interface__ = {"version": 3, "shape": shape, "typestr": dtype, "data": (address, not writable)}
    return np.asarray(owner)
