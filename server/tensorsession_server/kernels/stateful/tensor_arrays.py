"""The TensorArray ops. V3 passes the array as a resource; the two older generations pass its name as `string[2]`."""

from __future__ import annotations

import secrets

import numpy as np

from tensorsession._protocol.dtypes import RESOURCE, STRING
from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument, NotFound, Unimplemented
from tensorsession_server.kernels import work
from tensorsession_server.kernels.arrays import int_list, scalar_int, shape_operand
from tensorsession_server.kernels.context import Context
from tensorsession_server.kernels.registry import AnyArray, DType, Index, Shape, kernel
from tensorsession_server.kernels.stateful.joining import concatenated, stacked
from tensorsession_server.kernels.stateful.resources import at_end_of_run
from tensorsession_server.memory.ledger import Account
from tensorsession_server.memory.values import box, unbox
from tensorsession_server.resources import shapes
from tensorsession_server.resources.tensor_array import TensorArray

_FLOW = np.zeros((), np.float32)
_LEGACY_CONTAINER = b"_tensor_arrays"


class _RunArray:
    """A graph's handle to an array. It names nothing once its run has ended."""

    def __init__(self, context: Context, array: TensorArray) -> None:
        self.array = array
        self.expired = False
        at_end_of_run(context, self._expire)

    def _expire(self) -> None:
        self.expired = True
        if not self.array.is_gradient:  # that ends with its forward array, which may be one that outlives the run
            self.array.destroy()


def _generations(op: str) -> tuple[str, ...]:
    return op, f"{op}V2", f"{op}V3"


def _array(context: Context, handle: AnyArray) -> TensorArray:
    if handle.dtype == STRING:
        if handle.size != 2:
            raise InvalidArgument(f"a TensorArray's string handle has 2 elements, but this has shape {handle.shape}")
        named = context.session.private.get(_legacy_key(handle))
        if named is None:
            raise NotFound(f"no TensorArray of this run has the name {quote(handle.flat[1])}")
        handle = named
    thing = unbox(handle, object)
    if not isinstance(thing, _RunArray):
        return unbox(handle, TensorArray)
    if thing.expired:
        raise NotFound(f"TensorArray {quote(thing.array.name)} ended with the run that made it")
    return thing.array


def _legacy_key(handle: AnyArray) -> str:
    return f" {b'/'.join(handle.flat).hex()}"  # no node's name has a space


def _legacy_handle(context: Context, resource: AnyArray) -> AnyArray:
    handle = np.array([_LEGACY_CONTAINER, secrets.token_hex(16).encode()], object)
    private, key = context.session.private, _legacy_key(handle)
    private[key] = resource
    context.at_exit(lambda: private.pop(key, None))
    return handle


def _require_older_graph(graph_version: int, removed_in: int) -> None:
    if graph_version >= removed_in:
        raise Unimplemented(
            f"the op was removed in GraphDef version {removed_in}, and this graph has version {graph_version}; "
            "use TensorArrayV3"
        )


def _shape_when_empty(shape: Shape, array: TensorArray) -> tuple[int, ...]:
    if not shapes.is_known(shape):
        raise Unimplemented(
            f"joining no elements of TensorArray {quote(array.name)} needs their full shape, but that is "
            f"{shapes.describe(shape)}; state an element_shape"
        )
    return shape


async def stack_elements(account: Account, array: TensorArray, elements: list[AnyArray]) -> AnyArray:
    """Joins what `array.gather` gave."""
    shape = elements[0].shape if elements else _shape_when_empty(array.element_shape, array)
    return await work.compute(account, 0, lambda: stacked(elements, shape, array.dtype))


async def concat_elements(account: Account, array: TensorArray, elements: list[AnyArray]) -> tuple[AnyArray, AnyArray]:
    """Joins what `array.concat` gave, and gives the length of each element."""
    shape = elements[0].shape if elements else array.element_shape
    row_shape = _shape_when_empty(shape[1:] if shape else None, array)
    lengths = [len(element) for element in elements]
    return await work.compute(account, 0, lambda: concatenated(elements, lengths, row_shape, array.dtype))


@kernel("TensorArrayV3", output_names=("handle", "flow"))
def create(
    context: Context,
    size: Index,
    *,
    node_name: str,
    dtype: DType,
    element_shape: Shape = None,
    dynamic_size: bool = False,
    clear_after_read: bool = True,
    identical_element_shapes: bool = False,
    tensor_array_name: str = "",
) -> tuple[AnyArray, AnyArray]:
    array = TensorArray(
        context.session.account,
        dtype,
        scalar_int(size, "size"),
        name=tensor_array_name or node_name,
        element_shape=element_shape,
        dynamic_size=dynamic_size,
        clear_after_read=clear_after_read,
        identical_element_shapes=identical_element_shapes,
    )
    return box(_RunArray(context, array), RESOURCE), _FLOW


def _register_legacy_create(op: str, removed_in: int) -> None:
    @kernel(op)
    def create_legacy(
        context: Context,
        size: Index,
        *,
        node_name: str,
        dtype: DType,
        element_shape: Shape = None,
        dynamic_size: bool = False,
        clear_after_read: bool = True,
        tensor_array_name: str = "",
        graph_version: int = 0,
    ) -> AnyArray:
        _require_older_graph(graph_version, removed_in)
        resource, _ = create(
            context,
            size,
            node_name=tensor_array_name or node_name,
            dtype=dtype,
            element_shape=element_shape,
            dynamic_size=dynamic_size,
            clear_after_read=clear_after_read,
        )
        return _legacy_handle(context, resource)


_register_legacy_create("TensorArray", 16)
_register_legacy_create("TensorArrayV2", 26)


@kernel("TensorArrayGradWithShape", output_names=("grad_handle", "flow_out"))
def gradient_with_shape(
    context: Context, handle: AnyArray, flow_in: AnyArray, shape_to_prepend: Index, *, source: str
) -> tuple[AnyArray, AnyArray]:
    forward = _array(context, handle)
    if forward.is_gradient:
        raise InvalidArgument("the handle names a gradient array, which has no gradient; pass its forward array's")
    array = forward.gradient(source, shape_operand(shape_to_prepend, "shape_to_prepend"))
    return box(_RunArray(context, array), RESOURCE), _FLOW


@kernel("TensorArrayGradV3", output_names=("grad_handle", "flow_out"))
def gradient(context: Context, handle: AnyArray, flow_in: AnyArray, *, source: str) -> tuple[AnyArray, AnyArray]:
    return gradient_with_shape(context, handle, flow_in, np.zeros(0, np.int32), source=source)


@kernel("TensorArrayGrad", "TensorArrayGradV2")
def gradient_legacy(context: Context, handle: AnyArray, flow_in: AnyArray, *, source: str) -> AnyArray:
    return _legacy_handle(context, gradient(context, handle, flow_in, source=source)[0])


@kernel(*_generations("TensorArrayWrite"))
def write(context: Context, handle: AnyArray, index: Index, value: AnyArray, flow_in: AnyArray) -> AnyArray:
    _array(context, handle).write(scalar_int(index, "index"), value)
    return flow_in


@kernel(*_generations("TensorArrayRead"))
def read(
    context: Context, handle: AnyArray, index: Index, flow_in: AnyArray, *, dtype: DType | None = None
) -> AnyArray:
    return _typed_array(context, handle, dtype).read(scalar_int(index, "index"))


def _typed_array(context: Context, handle: AnyArray, dtype: DType | None) -> TensorArray:
    array = _array(context, handle)
    if dtype is not None:
        array.require_dtype(dtype)
    return array


@kernel(*_generations("TensorArrayGather"), blocks=False)
async def gather(
    context: Context,
    handle: AnyArray,
    indices: Index,
    flow_in: AnyArray,
    *,
    dtype: DType | None = None,
    element_shape: Shape = None,
) -> AnyArray:
    array = _typed_array(context, handle, dtype)
    elements = array.gather(int_list(indices, "indices"), element_shape)
    if not elements:
        _shape_when_empty(element_shape, array)  # TensorFlow goes by the attribute alone
    return await stack_elements(context.session.account, array, elements)


@kernel("TensorArrayPack", blocks=False)
async def pack(
    context: Context, handle: AnyArray, flow_in: AnyArray, *, dtype: DType | None = None, element_shape: Shape = None
) -> AnyArray:
    array = _typed_array(context, handle, dtype)
    return await stack_elements(context.session.account, array, array.gather(range(array.size()), element_shape))


@kernel(*_generations("TensorArrayScatter"))
def scatter(context: Context, handle: AnyArray, indices: Index, value: AnyArray, flow_in: AnyArray) -> AnyArray:
    _array(context, handle).scatter(int_list(indices, "indices"), value)
    return flow_in


@kernel("TensorArrayUnpack")
def unpack(context: Context, handle: AnyArray, value: AnyArray, flow_in: AnyArray) -> AnyArray:
    _array(context, handle).scatter(range(len(value) if value.ndim else 0), value)
    return flow_in


@kernel(*_generations("TensorArrayConcat"), output_names=("value", "lengths"), blocks=False)
async def concat(
    context: Context,
    handle: AnyArray,
    flow_in: AnyArray,
    *,
    dtype: DType | None = None,
    element_shape_except0: Shape = None,
) -> tuple[AnyArray, AnyArray]:
    array = _typed_array(context, handle, dtype)
    elements = array.concat(element_shape_except0)
    if not elements:
        return concatenated([], [], _shape_when_empty(element_shape_except0, array), array.dtype)
    return await concat_elements(context.session.account, array, elements)


@kernel(*_generations("TensorArraySplit"))
def split(context: Context, handle: AnyArray, value: AnyArray, lengths: Index, flow_in: AnyArray) -> AnyArray:
    _array(context, handle).split(value, int_list(lengths, "lengths"))
    return flow_in


@kernel(*_generations("TensorArraySize"))
def size(context: Context, handle: AnyArray, flow_in: AnyArray) -> AnyArray:
    return np.array(_array(context, handle).size(), np.int32)


@kernel(*_generations("TensorArrayClose"))
def close(context: Context, handle: AnyArray) -> None:
    _array(context, handle).close()
