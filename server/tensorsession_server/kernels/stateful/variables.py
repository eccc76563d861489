"""Making, reading and assigning variables: the reference kind, and the resource kind that a handle names."""

from __future__ import annotations

import numpy as np

from tensorsession._protocol.text import quote
from tensorsession.errors import AlreadyExists, FailedPrecondition, InvalidArgument, NotFound, OutOfRange
from tensorsession_server.kernels import work
from tensorsession_server.kernels.array.gathering import gather, gather_nd
from tensorsession_server.kernels.arrays import INT32, require_index_dtype, zeros
from tensorsession_server.kernels.context import Context
from tensorsession_server.kernels.registry import NUMERIC, AnyArray, Array, DType, Index, Shape, kernel
from tensorsession_server.kernels.stateful import updating
from tensorsession_server.kernels.stateful.resources import (
    at_end_of_run,
    delete,
    handle_to,
    lookup,
    lookup_or_create,
    name_for_this_run,
    name_in,
    resolve,
)
from tensorsession_server.memory.values import unbox
from tensorsession_server.resources import elements, shapes
from tensorsession_server.resources.containers import MAX_NAME_LENGTH, check_names
from tensorsession_server.resources.resource_name import ResourceName
from tensorsession_server.resources.variable import ResourceVariable, Variable

# The shared_name by which TensorFlow's client asks for a new variable each time.
ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"


@kernel("Variable", "VariableV2")
def reference_variable(
    context: Context, *, node_name: str, dtype: DType, shape: Shape = None, container: str = "", shared_name: str = ""
) -> Variable:
    containers, name = context.session.containers, shared_name or node_name
    variable = containers.find(Variable, container, name)
    if variable is None:
        check_names(container, shared_name)
        variable = containers.find_or_create(
            Variable, container, name, lambda: Variable(containers.account, name, dtype, shape)
        )
        if shapes.is_known(shape) and 0 in shape:  # it has no element to initialize
            variable.assign(elements.zeros(shape, dtype))
    variable.require_dtype(dtype)
    return variable


def _temporary_name(context: Context, var_name: str) -> ResourceName:
    return ResourceName(Variable, None, f"{var_name} of run {id(context)}")


@kernel("TemporaryVariable", blocks=False)
async def temporary_variable(
    context: Context, *, node_name: str, dtype: DType, shape: Shape, var_name: str = ""
) -> Variable:
    if not shapes.is_known(shape):
        raise InvalidArgument(f"a temporary variable needs a full shape, not {shapes.describe(shape)}")
    known_shape, var_name = shape, var_name or node_name
    value = await work.compute(context.session.account, 0, lambda: zeros(known_shape, dtype))
    name = _temporary_name(context, var_name)
    if lookup(context, Variable, name) is not None:
        raise AlreadyExists(f"this run has a temporary variable {quote(var_name)} already")
    at_end_of_run(context, lambda: delete(context, name))
    variable = lookup_or_create(context, Variable, name, lambda account: Variable(account, var_name, dtype))
    variable.assign(value)
    return variable


@kernel("DestroyTemporaryVariable")
def destroy_temporary_variable(context: Context, ref: Variable, *, var_name: str) -> AnyArray:
    value = ref.value
    if value is None or not delete(context, _temporary_name(context, var_name)):
        raise NotFound(f"this run has no temporary variable {quote(var_name)}")
    return value


@kernel("IsVariableInitialized")
def is_variable_initialized(context: Context, ref: Variable) -> AnyArray:
    return np.array(ref.value is not None)


def _require_same_shape(variable: Variable, shape: Shape, value: AnyArray) -> None:
    if not shapes.compatible(shape, value.shape):
        raise InvalidArgument(f"variable {quote(variable.name)} has shape {shape}, but the value has {value.shape}")


@kernel("Assign")
def assign(context: Context, ref: Variable, value: Array, *, validate_shape: bool = True) -> Variable:
    if validate_shape:
        _require_same_shape(ref, ref.declared_shape if ref.value is None else ref.value.shape, value)
    ref.assign(value)
    return ref


@kernel("VarHandleOp")
def variable_handle(context: Context, *, node_name: str, container: str = "", shared_name: str = "") -> AnyArray:
    if shared_name == ANONYMOUS:
        return handle_to(name_for_this_run(context, ResourceVariable, node_name))
    if max(len(container), len(shared_name)) > MAX_NAME_LENGTH:  # TensorFlow has no other rule for these names
        check_names(container, shared_name)
    return handle_to(ResourceName(ResourceVariable, container, shared_name))


def _initialized(context: Context, resource: AnyArray) -> Variable:
    name = name_in(resource, ResourceVariable)
    variable = lookup(context, ResourceVariable, name)
    if variable is None:
        raise FailedPrecondition(f"{name} is uninitialized or has been destroyed; run its initializer first")
    return variable


def _value(variable: Variable, dtype: DType | None) -> AnyArray:
    if dtype is not None:
        variable.require_dtype(dtype)
    return variable.read()


@kernel("ReadVariableOp")
def read_variable(context: Context, resource: AnyArray, *, dtype: DType | None = None) -> AnyArray:
    return _value(_initialized(context, resource), dtype)


@kernel("DisableCopyOnRead")
def disable_copy_on_read(context: Context, resource: AnyArray) -> None:
    """No read copies here, so only the op's check is left."""
    _initialized(context, resource)


@kernel("VarIsInitializedOp")
def resource_is_initialized(context: Context, resource: AnyArray) -> AnyArray:
    name = unbox(resource, ResourceName)
    return np.array(name.kind is ResourceVariable and lookup(context, ResourceVariable, name) is not None)


@kernel("VariableShape")
def variable_shape(context: Context, resource: AnyArray, *, out_type: DType = INT32) -> AnyArray:
    require_index_dtype(out_type, "out_type")
    shape = resolve(context, resource, ResourceVariable).read().shape
    if max(shape, default=0) > np.iinfo(out_type).max:
        raise InvalidArgument(f"shape {shape} does not fit in {out_type.name}; set out_type to int64")
    return np.array(shape, out_type)


@kernel("AssignVariableOp")
def assign_resource(context: Context, resource: AnyArray, value: AnyArray, *, validate_shape: bool = False) -> None:
    name = name_in(resource, ResourceVariable)
    variable = lookup_or_create(
        context, ResourceVariable, name, lambda account: ResourceVariable(account, name.name, value.dtype)
    )
    if validate_shape and variable.value is not None:
        _require_same_shape(variable, variable.value.shape, value)
    try:
        variable.assign(value)
    finally:
        if variable.value is None:  # the ledger refused its first value
            delete(context, name)


@kernel("DestroyResourceOp")
def destroy_resource(context: Context, resource: AnyArray, *, ignore_lookup_error: bool = True) -> None:
    name = unbox(resource, ResourceName)
    if not delete(context, name) and not ignore_lookup_error:
        raise NotFound(f"{name} does not exist")


def _register_accumulation(name: str, combine: np.ufunc) -> None:
    @kernel(f"Assign{name}", dtypes=NUMERIC, blocks=False)
    async def accumulate(context: Context, ref: Variable, value: Array) -> Variable:
        def combined(current: AnyArray) -> tuple[AnyArray]:
            ref.require_dtype(value.dtype)
            _require_same_shape(ref, current.shape, value)
            return (combine(current, value),)

        await updating.replace(context, (ref,), combined)
        return ref

    @kernel(f"Assign{name}VariableOp", dtypes=NUMERIC, blocks=False)
    async def accumulate_resource(context: Context, resource: AnyArray, value: Array) -> None:
        await accumulate(context, resolve(context, resource, ResourceVariable), value)


_register_accumulation("Add", np.add)
_register_accumulation("Sub", np.subtract)


@kernel("CountUpTo")
def count_up_to(context: Context, ref: Variable, *, limit: int) -> AnyArray:
    count = ref.read()
    require_index_dtype(count.dtype, "a counter")
    if count.ndim:
        raise InvalidArgument(f"a counter is a scalar, but variable {quote(ref.name)} has shape {count.shape}")
    if int(count) >= limit:
        raise OutOfRange(f"variable {quote(ref.name)} has reached its limit of {limit}")
    ref.assign(np.asarray(count + 1))
    return count


@kernel("ResourceCountUpTo")
def resource_count_up_to(context: Context, resource: AnyArray, *, limit: int) -> AnyArray:
    return count_up_to(context, resolve(context, resource, ResourceVariable), limit=limit)


@kernel("ResourceGather", blocks=False)
async def resource_gather(
    context: Context, resource: AnyArray, indices: Index, *, dtype: DType | None = None, batch_dims: int = 0
) -> AnyArray:
    params = _value(resolve(context, resource, ResourceVariable), dtype)
    axis = batch_dims + indices.ndim if batch_dims < 0 else batch_dims
    return await work.compute(context.session.account, indices.nbytes, lambda: gather(params, indices, axis, axis))


@kernel("ResourceGatherNd", blocks=False)
async def resource_gather_nd(
    context: Context, resource: AnyArray, indices: Index, *, dtype: DType | None = None
) -> AnyArray:
    params = _value(resolve(context, resource, ResourceVariable), dtype)
    return await work.compute(context.session.account, indices.nbytes, lambda: gather_nd(params, indices))
