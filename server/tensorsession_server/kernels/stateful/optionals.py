"""The Optional ops, by which a branch of a conditional hands its intermediates to its gradient."""

from __future__ import annotations

import numpy as np

from tensorsession._protocol.dtypes import VARIANT, dtype_name
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.registry import AnyArray, DType, Shape, kernel
from tensorsession_server.kernels.stateful.variants import OptionalValue, kept
from tensorsession_server.memory.values import box, unbox
from tensorsession_server.resources.shapes import compatible, describe


@kernel("OptionalNone")
def optional_none() -> AnyArray:
    return box(OptionalValue(None), VARIANT)


@kernel("OptionalFromValue", constant_time=True)
def optional_from_value(*components: AnyArray) -> AnyArray:
    return box(OptionalValue.of(map(kept, components)), VARIANT)


@kernel("OptionalHasValue")
def optional_has_value(optional: AnyArray) -> AnyArray:
    return np.array(unbox(optional, OptionalValue).components is not None)


@kernel("OptionalGetValue", outputs="output_types")
def optional_get_value(
    optional: AnyArray, *, output_types: tuple[DType, ...], output_shapes: tuple[Shape, ...]
) -> list[AnyArray]:
    components = unbox(optional, OptionalValue).components
    if components is None:
        raise InvalidArgument("the Optional has no value")
    if not len(components) == len(output_types) == len(output_shapes):
        raise InvalidArgument(
            f"the Optional has {len(components)} components, but the op has {len(output_types)} output_types and "
            f"{len(output_shapes)} output_shapes"
        )
    for position, (component, dtype, shape) in enumerate(zip(components, output_types, output_shapes, strict=True)):
        if component.dtype != dtype or not compatible(shape, component.shape):
            raise InvalidArgument(
                f"component {position} is {dtype_name(component.dtype)} of shape {component.shape}, but the op asks "
                f"for {dtype_name(dtype)} of shape {describe(shape)}"
            )
    return list(components)
