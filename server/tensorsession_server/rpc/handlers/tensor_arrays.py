"""TensorArrays made through the API."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorsession._codec import decode_partial_shape
from tensorsession._dtypes import Array, dtype_from_wire, dtype_name
from tensorsession.errors import InvalidArgument
from tensorsession.v1 import tensor_array_pb2 as pb
from tensorsession_server.kernels.tensor_arrays import concat_elements, stack_elements
from tensorsession_server.rpc.call import Call
from tensorsession_server.rpc.dispatch import handles
from tensorsession_server.state.tensor_array import TensorArray


def _array(call: Call, request: Any) -> TensorArray:
    return call.use_session(request.session_id).tensor_array(request.tensor_array)


async def _gather(call: Call, array: TensorArray, indices: Sequence[int]) -> Array:
    assert call.session is not None
    call.atomic = not array.clear_after_read
    return await stack_elements(call.session.account, array, array.gather(indices))


@handles(pb.TensorArrayCreateRequest)
def create(call: Call, request: pb.TensorArrayCreateRequest, response: pb.TensorArrayCreateResponse) -> None:
    dtype = dtype_from_wire(request.dtype)
    if dtype.names:
        raise InvalidArgument(f"a TensorArray made through the API cannot hold {dtype_name(dtype)}s")
    response.tensor_array = call.use_session(request.session_id).create_tensor_array(
        dtype,
        request.size,
        element_shape=decode_partial_shape(request.element_shape) if request.HasField("element_shape") else None,
        dynamic_size=request.dynamic_size,
        clear_after_read=request.clear_after_read or not request.HasField("clear_after_read"),
        identical_element_shapes=request.identical_element_shapes,
    )


@handles(pb.TensorArrayWriteRequest)
def write(call: Call, request: pb.TensorArrayWriteRequest, response: pb.TensorArrayWriteResponse) -> None:
    _array(call, request).write(request.index, call.decode(request.value, "value"))


@handles(pb.TensorArrayReadRequest)
def read(call: Call, request: pb.TensorArrayReadRequest, response: pb.TensorArrayReadResponse) -> None:
    call.encode(_array(call, request).read(request.index), response.value)


@handles(pb.TensorArraySizeRequest)
def size(call: Call, request: pb.TensorArraySizeRequest, response: pb.TensorArraySizeResponse) -> None:
    response.size = _array(call, request).size()


@handles(pb.TensorArrayStackRequest)
async def stack(call: Call, request: pb.TensorArrayStackRequest, response: pb.TensorArrayStackResponse) -> None:
    array = _array(call, request)
    call.encode(await _gather(call, array, range(array.size())), response.value)


@handles(pb.TensorArrayGatherRequest)
async def gather(call: Call, request: pb.TensorArrayGatherRequest, response: pb.TensorArrayGatherResponse) -> None:
    call.encode(await _gather(call, _array(call, request), request.indices[:]), response.value)


@handles(pb.TensorArrayScatterRequest)
def scatter(call: Call, request: pb.TensorArrayScatterRequest, response: pb.TensorArrayScatterResponse) -> None:
    _array(call, request).scatter(request.indices[:], call.decode(request.value, "value"))


@handles(pb.TensorArrayConcatRequest)
async def concat(call: Call, request: pb.TensorArrayConcatRequest, response: pb.TensorArrayConcatResponse) -> None:
    array = _array(call, request)
    assert call.session is not None
    call.atomic = not array.clear_after_read
    value, lengths = await concat_elements(call.session.account, array, array.concat())
    call.encode(value, response.value)
    response.lengths.extend(lengths.tolist())


@handles(pb.TensorArraySplitRequest)
def split(call: Call, request: pb.TensorArraySplitRequest, response: pb.TensorArraySplitResponse) -> None:
    _array(call, request).split(call.decode(request.value, "value"), request.lengths[:])


@handles(pb.TensorArrayGradientRequest)
def gradient(call: Call, request: pb.TensorArrayGradientRequest, response: pb.TensorArrayGradientResponse) -> None:
    session = call.use_session(request.session_id)
    response.tensor_array = session.tensor_array_gradient(request.tensor_array, request.source)


@handles(pb.TensorArrayCloseRequest)
def close(call: Call, request: pb.TensorArrayCloseRequest, response: pb.TensorArrayCloseResponse) -> None:
    session = call.use_session(request.session_id)
    session.tensor_array(request.tensor_array)  # a second close is an error
    session.close_tensor_array(request.tensor_array)
