"""`ts.TensorArray`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from typing import Any, TypeVar

from tensorsession._client import Attached, Client
from tensorsession._graph.attributes import shape_attr
from tensorsession._graph.value import Value, hidden_feed
from tensorsession._handle import as_tensor
from tensorsession._protocol import messages as m
from tensorsession._protocol.arguments import INT32_MAX, int32s, integer, text
from tensorsession._protocol.dtypes import RESOURCE, TO_WIRE, Array, DType, as_dtype, dtype_name
from tensorsession._protocol.tensors import decode_partial_shape
from tensorsession._transport.drivers import Execution, Op, awaitable, blocking
from tensorsession.errors import InvalidArgument, NotFound


class TensorArrayBase(Attached):
    def __init__(self, client: Client, name: str, dtype: DType) -> None:
        super().__init__(client)
        self._name = name
        self._dtype = dtype
        self._closed = False
        self._pid = os.getpid()
        client.lease.own(self, name)
        # An array keeps its gradient arrays, since `gradient` must give the same contents each time.
        self._gradients: dict[str, Any] = {}

    @property
    def dtype(self) -> DType:
        return self._dtype

    def _as_value(self) -> Value:
        return hidden_feed(self, RESOURCE)

    def __repr__(self) -> str:
        closed = ", closed" if self._closed else ""
        return f"<ts.TensorArray of {dtype_name(self._dtype)} on {self._client.target}{closed}>"


A = TypeVar("A", bound=TensorArrayBase)


def create(
    kind: type[A],
    client: Client,
    dtype: object,
    size: int,
    dynamic_size: bool,
    clear_after_read: bool,
    element_shape: Iterable[int | None] | None,
    identical_element_shapes: bool,
) -> Op[A]:
    element = as_dtype(dtype)
    shape = decode_partial_shape(shape_attr(element_shape))
    options = bool(dynamic_size), bool(clear_after_read), shape, bool(identical_element_shapes)
    response = yield client.call(m.TensorArrayCreate(TO_WIRE[element], integer(size, "size", 0, INT32_MAX), *options))
    return kind(client, response.tensor_array, element)


def _fetch(self: TensorArrayBase, request: m.OnTensorArray) -> Op[Array]:
    return (yield self._client.call(request)).value  # type: ignore[no-any-return]


def write(self: TensorArrayBase, index: int, value: object) -> Op[None]:
    """Writes one element, which can be done once. In a gradient array, writes add up."""
    yield self._client.call(m.TensorArrayWrite(self._name, int32s([index], "index")[0], as_tensor(value, self._dtype)))


def read(self: TensorArrayBase, index: int) -> Op[Array]:
    """Reads one element, and frees it if the array was made with `clear_after_read`."""
    return _fetch(self, m.TensorArrayRead(self._name, int32s([index], "index")[0]))


def size(self: TensorArrayBase) -> Op[int]:
    """How many elements it has, written or not."""
    return int((yield self._client.call(m.TensorArraySize(self._name))).size)


def stack(self: TensorArrayBase) -> Op[Array]:
    """Reads every element, stacked along a new first axis."""
    return _fetch(self, m.TensorArrayStack(self._name))


def gather(self: TensorArrayBase, indices: Iterable[int]) -> Op[Array]:
    """Reads these elements, stacked along a new first axis."""
    return _fetch(self, m.TensorArrayGather(self._name, int32s(indices, "each index")))


def scatter(self: TensorArrayBase, indices: Iterable[int], value: object) -> Op[None]:
    """Writes each row of `value` to its index."""
    yield self._client.call(
        m.TensorArrayScatter(self._name, int32s(indices, "each index"), as_tensor(value, self._dtype))
    )


def concat(self: TensorArrayBase) -> Op[Array]:
    """Reads every element, joined along their first axis."""
    return _fetch(self, m.TensorArrayConcat(self._name))


def split(self: TensorArrayBase, value: object, lengths: Iterable[int]) -> Op[None]:
    """Writes the first `lengths[0]` rows of `value` as element 0, the next `lengths[1]` as element 1, and so on."""
    yield self._client.call(
        m.TensorArraySplit(self._name, int32s(lengths, "each length"), as_tensor(value, self._dtype))
    )


def gradient(self: A, source: str = "gradients") -> Op[A]:
    """The gradient array for `source`, which is closed on its own. From now on this array does not grow."""
    name = (yield self._client.call(m.TensorArrayGradient(self._name, text(source, "source")))).tensor_array
    if name not in self._gradients:
        self._gradients[name] = type(self)(self._client, name, self._dtype)
    return self._gradients[name]  # type: ignore[no-any-return]


def tensor_array_close(self: Attached, array: TensorArrayBase) -> Op[None]:
    """Frees a TensorArray or a gradient array, even while a run uses it. A second call is an error."""
    if not isinstance(array, TensorArrayBase):
        raise InvalidArgument(f"tensor_array_close takes a TensorArray, not a {type(array).__name__}")
    yield self._client.call(m.TensorArrayClose(array._name))
    array._closed = True
    array._client.lease.owned.pop(array._name, None)


def _release(self: TensorArrayBase) -> Op[None]:
    """Closes it, if it is not closed. A forked child that leaves the block frees nothing of its parent's."""
    if self._pid == os.getpid():
        with contextlib.suppress(InvalidArgument, NotFound):
            yield from tensor_array_close(self, self)


class TensorArray(TensorArrayBase):
    """A list of tensors on the server, from `Session.tensor_array`.

    It is freed by `Session.tensor_array_close`, at the end of a `with` block, when it is collected, or with its
    session. It can be fed, or passed to `ts.ops.raw`, as the handle that the `TensorArray*V3` ops take.
    """

    write = blocking(write)
    read = blocking(read)
    size = blocking(size)
    stack = blocking(stack)
    gather = blocking(gather)
    scatter = blocking(scatter)
    concat = blocking(concat)
    split = blocking(split)

    def gradient(self, source: str = "gradients") -> TensorArray:
        """The gradient array for `source`: as long as this one, which stops growing, and its writes add up."""
        return Execution(self._pending).block(gradient(self, source))

    def __enter__(self) -> TensorArray:
        return self

    def __exit__(self, *_: object) -> None:
        Execution(self._pending).block(_release(self))


class AsyncTensorArray(TensorArrayBase):
    """As `tensorsession.TensorArray`."""

    write = awaitable(write)
    read = awaitable(read)
    size = awaitable(size)
    stack = awaitable(stack)
    gather = awaitable(gather)
    scatter = awaitable(scatter)
    concat = awaitable(concat)
    split = awaitable(split)

    async def gradient(self, source: str = "gradients") -> AsyncTensorArray:
        """As `tensorsession.TensorArray.gradient`."""
        return await Execution(self._pending).run(gradient(self, source))

    async def __aenter__(self) -> AsyncTensorArray:
        return self

    async def __aexit__(self, *_: object) -> None:
        await Execution(self._pending).run(_release(self))
