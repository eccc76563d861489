"""TensorArrays made through the API."""

from __future__ import annotations

from collections.abc import Sequence

from tensorsession._protocol import messages as m
from tensorsession._protocol.dtypes import dtype_from_wire, dtype_name
from tensorsession.errors import InvalidArgument
from tensorsession_server.dispatch.call import Call
from tensorsession_server.dispatch.dispatcher import handles
from tensorsession_server.kernels.stateful.tensor_arrays import concat_elements, stack_elements
from tensorsession_server.resources.tensor_array import TensorArray


def _array(call: Call, request: m.OnTensorArray) -> TensorArray:
    return call.use_session().tensor_array(request.tensor_array)


async def _gather(call: Call, array: TensorArray, indices: Sequence[int]) -> m.Elements:
    call.atomic = not array.clear_after_read
    return m.Elements(call.output(await stack_elements(call.use_session().account, array, array.gather(indices))))


@handles(m.TensorArrayCreate)
def create(call: Call, request: m.TensorArrayCreate) -> m.NewTensorArray:
    dtype = dtype_from_wire(request.dtype)
    if dtype.names:
        raise InvalidArgument(f"a TensorArray made through the API cannot hold {dtype_name(dtype)}s")
    name = call.use_session().create_tensor_array(
        dtype,
        request.size,
        element_shape=request.element_shape,
        dynamic_size=request.dynamic_size,
        clear_after_read=request.clear_after_read is not False,
        identical_element_shapes=request.identical_element_shapes,
    )
    return m.NewTensorArray(name)


@handles(m.TensorArrayWrite)
def write(call: Call, request: m.TensorArrayWrite) -> m.Done:
    _array(call, request).write(request.index, call.input(request.value, "value"))
    return m.Done()


@handles(m.TensorArrayRead)
def read(call: Call, request: m.TensorArrayRead) -> m.Elements:
    return m.Elements(call.output(_array(call, request).read(request.index)))


@handles(m.TensorArraySize)
def size(call: Call, request: m.TensorArraySize) -> m.Size:
    return m.Size(_array(call, request).size())


@handles(m.TensorArrayStack)
async def stack(call: Call, request: m.TensorArrayStack) -> m.Elements:
    array = _array(call, request)
    return await _gather(call, array, range(array.size()))


@handles(m.TensorArrayGather)
async def gather(call: Call, request: m.TensorArrayGather) -> m.Elements:
    return await _gather(call, _array(call, request), request.indices)


@handles(m.TensorArrayScatter)
def scatter(call: Call, request: m.TensorArrayScatter) -> m.Done:
    _array(call, request).scatter(request.indices, call.input(request.value, "value"))
    return m.Done()


@handles(m.TensorArrayConcat)
async def concat(call: Call, request: m.TensorArrayConcat) -> m.JoinedElements:
    array = _array(call, request)
    call.atomic = not array.clear_after_read
    value, lengths = await concat_elements(call.use_session().account, array, array.concat())
    return m.JoinedElements(call.output(value), lengths.tolist())


@handles(m.TensorArraySplit)
def split(call: Call, request: m.TensorArraySplit) -> m.Done:
    _array(call, request).split(call.input(request.value, "value"), request.lengths)
    return m.Done()


@handles(m.TensorArrayGradient)
def gradient(call: Call, request: m.TensorArrayGradient) -> m.NewTensorArray:
    call.changed = True
    return m.NewTensorArray(call.use_session().tensor_array_gradient(request.tensor_array, request.source))


@handles(m.TensorArrayClose)
def close(call: Call, request: m.TensorArrayClose) -> m.Done:
    _array(call, request)  # a second close is an error
    call.use_session().close_tensor_array(request.tensor_array)
    return m.Done()
