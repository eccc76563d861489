"""The operations of a TensorArray."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any, TypeVar

from tensorsession._arguments import INT32_MAX, int32s, integer, text
from tensorsession._dtypes import RESOURCE, TO_WIRE, Array, DType, as_dtype, dtype_name
from tensorsession._graph.attributes import shape_attr
from tensorsession._graph.value import Value, hidden_feed
from tensorsession._operations.client import Attached, Client
from tensorsession._operations.drivers import Op
from tensorsession._operations.keeper import Keeper
from tensorsession._operations.tensors import read_tensor, write_tensor
from tensorsession._transport.calls import Call
from tensorsession.errors import InvalidArgument, NotFound
from tensorsession.v1 import tensor_array_pb2 as pb


class TensorArrayBase(Attached):
    def __init__(self, client: Client, name: str, dtype: DType) -> None:
        super().__init__(client)
        self._name = name
        self._dtype = dtype
        self._closed = False
        self._keeper: Keeper = client.keeper
        # An array keeps its gradient arrays, since `gradient` must give the same contents each time.
        self._gradients: dict[str, Any] = {}

    @property
    def dtype(self) -> DType:
        return self._dtype

    def _as_value(self) -> Value:
        return hidden_feed(self, RESOURCE)

    def _request(self, kind: Any, **fields: object) -> Any:
        return kind(session_id=self._client.session_id, tensor_array=self._name, **fields)

    def __del__(self) -> None:
        if not self._closed:
            self._keeper.release_later(self._name)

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
    request = pb.TensorArrayCreateRequest(
        session_id=client.session_id,
        dtype=TO_WIRE[element],
        size=integer(size, "size", 0, INT32_MAX),
        dynamic_size=bool(dynamic_size),
        clear_after_read=bool(clear_after_read),
        element_shape=shape_attr(element_shape),
        identical_element_shapes=bool(identical_element_shapes),
    )
    answer = yield Call(request, orphaned=lambda response: client.keeper.release_later(response.tensor_array))
    return kind(client, answer.message.tensor_array, element)


def _send(self: TensorArrayBase, request: Any, value: object) -> Op[None]:
    payloads = self._client.new_payloads()
    write_tensor(value, request.value, payloads, self._dtype)
    yield Call(request, payloads)


def _fetch(request: Any) -> Op[Array]:
    answer = yield Call(request)
    return read_tensor(answer.message.value, answer)


def write(self: TensorArrayBase, index: int, value: object) -> Op[None]:
    """Writes one element, which can be done once. In a gradient array, writes add up."""
    return _send(self, self._request(pb.TensorArrayWriteRequest, index=int32s([index], "index")[0]), value)


def read(self: TensorArrayBase, index: int) -> Op[Array]:
    """Reads one element, and frees it if the array was made with `clear_after_read`."""
    return _fetch(self._request(pb.TensorArrayReadRequest, index=int32s([index], "index")[0]))


def size(self: TensorArrayBase) -> Op[int]:
    """How many elements it has, written or not."""
    return int((yield Call(self._request(pb.TensorArraySizeRequest))).message.size)


def stack(self: TensorArrayBase) -> Op[Array]:
    """Reads every element, stacked along a new first axis."""
    return _fetch(self._request(pb.TensorArrayStackRequest))


def gather(self: TensorArrayBase, indices: Iterable[int]) -> Op[Array]:
    """Reads these elements, stacked along a new first axis."""
    return _fetch(self._request(pb.TensorArrayGatherRequest, indices=int32s(indices, "each index")))


def scatter(self: TensorArrayBase, indices: Iterable[int], value: object) -> Op[None]:
    """Writes each row of `value` to its index."""
    return _send(self, self._request(pb.TensorArrayScatterRequest, indices=int32s(indices, "each index")), value)


def concat(self: TensorArrayBase) -> Op[Array]:
    """Reads every element, joined along their first axis."""
    return _fetch(self._request(pb.TensorArrayConcatRequest))


def split(self: TensorArrayBase, value: object, lengths: Iterable[int]) -> Op[None]:
    """Writes the first `lengths[0]` rows of `value` as element 0, the next `lengths[1]` as element 1, and so on."""
    return _send(self, self._request(pb.TensorArraySplitRequest, lengths=int32s(lengths, "each length")), value)


def gradient(self: A, source: str = "gradients") -> Op[A]:
    """The gradient array for `source`, which is closed on its own. From now on this array does not grow."""
    answer = yield Call(self._request(pb.TensorArrayGradientRequest, source=text(source, "source")))
    name = answer.message.tensor_array
    if name not in self._gradients:
        self._gradients[name] = type(self)(self._client, name, self._dtype)
    return self._gradients[name]  # type: ignore[no-any-return]


def tensor_array_close(self: Attached, array: TensorArrayBase) -> Op[None]:
    """Frees a TensorArray or a gradient array, even while a run uses it. A second call is an error."""
    if not isinstance(array, TensorArrayBase):
        raise InvalidArgument(f"tensor_array_close takes a TensorArray, not a {type(array).__name__}")
    yield Call(pb.TensorArrayCloseRequest(session_id=self._client.session_id, tensor_array=array._name))
    array._closed = True


def release(self: TensorArrayBase) -> Op[None]:
    """Closes it, if it is not closed."""
    with contextlib.suppress(InvalidArgument, NotFound):
        yield from tensor_array_close(self, self)
