"""Documents, which are JSON with tensors in it, to and from records.

A record's text is `[tensors, document]`. `tensors` defines the tensors that no earlier record of the same writer has,
and the document names tensors by their numbers. Likewise the record's blobs are the buffers that are new.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorsession._protocol.dtypes import STRING, TO_WIRE, VARIANT, Array, DType, dtype_name
from tensorsession._protocol.layouts import Layout
from tensorsession._protocol.tensors import from_content, join_strings
from tensorsession_server.memory.values import buffer_of
from tensorsession_server.resources import fields
from tensorsession_server.resources.registry import Document as Document
from tensorsession_server.storage import boxed
from tensorsession_server.storage.record_file import Record, StoredRecord

_DTYPE_NAMES = {dtype: dtype_name(dtype) for dtype in TO_WIRE}
_view = fields.row(fields.length, fields.length, fields.maybe(fields.many(fields.integer)))
_strings_view = fields.row(fields.length, fields.length, fields.length)


def _offset(tensor: Array, buffer: Array) -> int:
    return 0 if tensor is buffer else tensor.ctypes.data - buffer.ctypes.data


class DocumentWriter:
    """It keeps every tensor that it has met, so that no other can take its id."""

    def __init__(self) -> None:
        self._encode = json.JSONEncoder(default=self._stand_in, separators=(",", ":"), check_circular=False).encode
        self.forget()

    def forget(self) -> None:
        """Makes the next record stand alone."""
        self._tensors: dict[int, tuple[int, Array]] = {}
        self._buffers: dict[int, tuple[int, Array]] = {}

    def record(self, document: Document) -> Record:
        self._definitions: list[object] = []
        self._blobs: list[Array] = []
        body = self._encode(document)
        return Record(f"[{self._encode(self._definitions)},{body}]".encode(), self._blobs)

    def _stand_in(self, thing: object) -> object:
        if isinstance(thing, Layout):
            return thing.form, thing.names, thing.structure
        if isinstance(thing, np.dtype):
            return _DTYPE_NAMES[thing]
        if isinstance(thing, np.integer):
            return int(thing)
        tensor = np.frombuffer(thing, np.uint8) if isinstance(thing, bytes) else np.asarray(thing)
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
            number = self._number(buffer, lambda: np.frombuffer(join_strings(buffer.ravel().tolist()), np.uint8))
            return number, buffer.size, _offset(tensor, buffer) // STRING.itemsize
        dense = buffer if buffer.flags.c_contiguous else buffer.transpose(np.argsort(buffer.strides)[::-1])
        if not (0 < tensor.nbytes <= buffer.nbytes and dense.flags.c_contiguous):
            own = tensor.view()  # an object that no other tensor has as its buffer
            return self._number(own, lambda: own), 0, None
        strides = None if tensor.flags.c_contiguous else tensor.strides
        return self._number(buffer, lambda: dense), _offset(tensor, buffer), strides

    def _number(self, buffer: Array, blob: Callable[[], Array]) -> int:
        if id(buffer) not in self._buffers:
            self._buffers[id(buffer)] = len(self._buffers), buffer
            self._blobs.append(blob())
        return self._buffers[id(buffer)][0]


def parse(record: StoredRecord) -> tuple[Any, Document]:
    """The definitions of its tensors, and its document."""
    definitions, document = json.loads(record.text)
    fields.require(type(document) is dict, "no document")
    return definitions, document


class TensorTable:
    """The tensors of one writer's records, as they are read."""

    def __init__(self) -> None:
        self._tensors: list[Array] = []
        self._buffers: list[Array] = []

    def __call__(self, number: Any) -> Array:
        return self._tensors[fields.length(number)]

    def read(self, record: StoredRecord, definitions: Any) -> TensorTable:
        self._buffers += record.read_blobs()
        for name, sizes, content in definitions:
            dtype, shape = fields.dtype(name), fields.shape(sizes)
            if dtype.names:
                self._tensors.append(self._boxed(dtype, shape, content))
            else:
                self._tensors.append((self._strings if dtype == STRING else self._numbers)(dtype, shape, content))
        return self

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
            self._buffers[number] = from_content(dtype, (count,), self._buffers[number])
        strings: Array = self._buffers[number]
        return strings[start : start + math.prod(shape)].reshape(shape)

    def _boxed(self, dtype: DType, shape: tuple[int, ...], content: Any) -> Array:
        fields.require(len(content) == math.prod(shape), "a tensor with too few or too many elements")
        tensor = np.empty(shape, dtype)
        for position, described in enumerate(content):
            thing = boxed.read_variant(described, self) if dtype == VARIANT else boxed.read_resource(described)
            tensor.reshape(-1)[position] = (thing,)
        return tensor
