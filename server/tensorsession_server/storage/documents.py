"""Documents, which are JSON with tensors in it, to and from records.

A record's text is `[tensors, document]`. `tensors` defines the tensors that no earlier record of the same writer has,
and the document names tensors by their numbers. Likewise the record's buffers are those that are new. A large buffer
has a token, by which it is shared again when it is read. In a snapshot it is a record of its own, as a chunk is.
"""

from __future__ import annotations

import functools
import hashlib
import json
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensorsession._protocol.dtypes import STRING, TO_WIRE, VARIANT, Array, DType, dtype_name
from tensorsession._protocol.layouts import LAYOUTS, Layout
from tensorsession._protocol.rows import RowType
from tensorsession._protocol.strings import content_of
from tensorsession._protocol.tensors import from_content
from tensorsession_server.memory import identity
from tensorsession_server.memory.chunks import Chunk
from tensorsession_server.memory.values import buffer_of, size_of
from tensorsession_server.resources import fields
from tensorsession_server.resources.registry import Document
from tensorsession_server.resources.staging_map.images import BlockImage, ItemImage
from tensorsession_server.storage import boxed
from tensorsession_server.storage.segment import Place, Record

# By token: about how many bytes a record has, and what makes it.
Outside: TypeAlias = dict[int, tuple[int, Callable[[], Record | Place]]]

_TOKEN_BYTES = 1024
_NO_BYTES = np.zeros(0, np.uint8)
_DTYPE_NAMES = {dtype: dtype_name(dtype) for dtype in TO_WIRE}
_view = fields.row(fields.length, fields.length, fields.maybe(fields.many(fields.integer)))
_strings_view = fields.row(fields.length, fields.length, fields.length)


def _offset(tensor: Array, buffer: Array) -> int:
    return 0 if tensor is buffer else tensor.ctypes.data - buffer.ctypes.data


def chunk_record(chunk: Chunk) -> Place | Callable[[], Record]:
    """It keeps the chunk's arrays, if they are in memory."""
    arrays = chunk.arrays
    return chunk.place if arrays is None else lambda: Record(*chunk.encode(arrays))


class DocumentWriter:
    """It keeps every tensor that it has met, so that no other can take its id.

    Given `outside`, it leaves large buffers and chunks out of its records, and notes there how to make theirs.
    """

    def __init__(self, outside: Outside | None = None) -> None:
        self._encode = json.JSONEncoder(default=self._stand_in, separators=(",", ":"), check_circular=False).encode
        self._outside = outside
        self._tensors: dict[int, tuple[int, Array]] = {}
        self._buffers: dict[int, tuple[int, Array]] = {}

    def record(self, document: Document, **about: object) -> Record:
        self._definitions: list[object] = []
        self._blobs: list[Array] = []
        self._tokens: list[int] = []
        body = self._encode(document)
        text = f"[{self._encode(self._definitions)},{body}]".encode()
        return Record({**about, "text": text, "tokens": self._tokens}, self._blobs)

    def close(self) -> None:
        self._tensors, self._buffers, self._blobs = {}, {}, []

    def _stand_in(self, thing: object) -> object:
        if isinstance(thing, Layout):
            return thing.form, thing.names, thing.structure
        if isinstance(thing, np.dtype):
            return _DTYPE_NAMES[thing]
        if isinstance(thing, np.integer):
            return int(thing)
        if isinstance(thing, BlockImage):
            gaps = thing.gaps() if thing.states else b""
            return {"chunk": thing.chunk, "labels": thing.labels(), "gaps": gaps, "notes": thing.notes}
        if isinstance(thing, Chunk):
            assert self._outside is not None
            self._outside[thing.identity()] = thing.nbytes + thing.extra_bytes, functools.partial(_made, thing)
            return thing.token
        thing = thing.encoded if isinstance(thing, RowType) else thing
        if isinstance(thing, bytes | bytearray):
            tensor = np.frombuffer(thing, np.uint8) if thing else _NO_BYTES
            if len(thing) >= _TOKEN_BYTES:  # it is another object each time
                identity.adopt(
                    tensor, identity.LEAST_TOKEN | int.from_bytes(hashlib.blake2b(thing).digest()[:8], "big") >> 1
                )
        else:
            tensor = np.asarray(thing)
        stack = [tensor]  # lists may nest in lists deeper than Python recurses
        while stack:
            top = stack.pop()
            if id(top) in self._tensors:
                continue
            if top.dtype.names and (inner := [each for each in boxed.tensors_in(top) if id(each) not in self._tensors]):
                stack += top, *inner
                continue
            self._definitions.append((_DTYPE_NAMES[top.dtype], top.shape, self._content(top)))
            self._tensors[id(top)] = len(self._tensors), top
        return self._tensors[id(tensor)][0]

    def _content(self, tensor: Array) -> object:
        if tensor.dtype.names:
            return boxed.describe(tensor)
        buffer = buffer_of(tensor)
        if tensor.dtype == STRING:
            if not (tensor.size and buffer.dtype == STRING and tensor.flags.c_contiguous and buffer.flags.c_contiguous):
                buffer = tensor
            number = self._number(buffer, buffer)
            return number, buffer.size, _offset(tensor, buffer) // STRING.itemsize
        dense = buffer if buffer.flags.c_contiguous else buffer.transpose(np.argsort(buffer.strides)[::-1])
        if not (0 < tensor.nbytes <= buffer.nbytes and dense.flags.c_contiguous):
            own = tensor.view()  # an object that no other tensor has as its buffer
            return self._number(own, own), 0, None
        strides = None if tensor.flags.c_contiguous else tensor.strides
        return self._number(buffer, dense), _offset(tensor, buffer), strides

    def _number(self, buffer: Array, dense: Array) -> int:
        if id(buffer) not in self._buffers:
            self._buffers[id(buffer)] = len(self._buffers), buffer
            size = size_of(buffer)
            self._tokens.append(token := identity.token_of(buffer) if size >= _TOKEN_BYTES else 0)
            if token and self._outside is not None:
                self._outside[token] = size, lambda: Record({"kind": "buffer"}, [content_of(dense)])
            else:
                self._blobs.append(content_of(dense))
        return self._buffers[id(buffer)][0]


def _made(chunk: Chunk) -> Record | Place:
    return record() if callable(record := chunk_record(chunk)) else record


def parse(text: bytes) -> tuple[Any, Document]:
    """The definitions of its tensors, and its document."""
    definitions, document = json.loads(text)
    fields.require(type(document) is dict, "no document")
    return definitions, document


def read_item(record: Record, shared: dict[int, Array]) -> ItemImage:
    """From the journal."""
    about, blobs = record
    if "packed" in about:
        key, rank, layout, version, packing, row = about["packed"]
        return ItemImage.packed(key, rank, LAYOUTS[layout], version, packing, row)
    definitions, document = parse(about["text"])
    return ItemImage.read(document["item"], TensorTable(shared).read(definitions, blobs, about["tokens"]))


class TensorTable:
    """The tensors of one writer's records, as they are read. `shared` has the buffers read so far, by token."""

    def __init__(self, shared: dict[int, Array]) -> None:
        self._shared = shared
        self._tensors: list[Array] = []
        self._buffers: list[Array] = []
        self._tokens: list[int] = []

    def __call__(self, number: Any) -> Array:
        return self._tensors[fields.length(number)]

    def read(self, definitions: Any, blobs: Sequence[Array], tokens: Sequence[int] | None = None) -> TensorTable:
        self._tokens += (tokens := tokens or [0] * len(blobs))
        for blob, token in zip(blobs, tokens, strict=True):
            self._buffers.append(self._shared[token] if token in self._shared else self._share(blob, token))
        for name, sizes, content in definitions:
            dtype, shape = fields.dtype(name), fields.shape(sizes)
            if dtype.names:
                self._tensors.append(self._boxed(dtype, shape, content))
            else:
                self._tensors.append((self._strings if dtype == STRING else self._numbers)(dtype, shape, content))
        return self

    def _share(self, buffer: Array, token: int) -> Array:
        if token:
            self._shared[identity.adopt(buffer, token)] = buffer
        return buffer

    def _numbers(self, dtype: DType, shape: tuple[int, ...], content: Any) -> Array:
        number, offset, strides = _view(content)
        buffer = self._buffers[number]
        nbytes = math.prod(shape) * dtype.itemsize
        if not nbytes:
            return np.empty(shape, dtype)
        # NumPy's own check of the bounds can overflow.
        steps = [nbytes - dtype.itemsize]
        if strides is not None:
            steps = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
        first = offset + sum([step for step in steps if step < 0])
        end = offset + sum([step for step in steps if step > 0]) + dtype.itemsize
        inside = first >= 0 and max(end, nbytes) <= len(buffer)
        fields.require(buffer.dtype != STRING and inside, "a tensor beyond its buffer")
        return np.ndarray(shape, dtype, buffer, offset, strides)

    def _strings(self, dtype: DType, shape: tuple[int, ...], content: Any) -> Array:
        number, count, start = _strings_view(content)
        if self._buffers[number].dtype != STRING:
            self._buffers[number] = self._share(
                buffer_of(from_content(dtype, (count,), self._buffers[number])), self._tokens[number]
            )
        strings: Array = self._buffers[number]
        return strings[start : start + math.prod(shape)].reshape(shape)

    def _boxed(self, dtype: DType, shape: tuple[int, ...], content: Any) -> Array:
        fields.require(len(content) == math.prod(shape), "a tensor with too few or too many elements")
        tensor = np.empty(shape, dtype)
        for position, described in enumerate(content):
            thing = boxed.read_variant(described, self) if dtype == VARIANT else boxed.read_resource(described)
            tensor.reshape(-1)[position] = (thing,)
        return tensor
