"""The objects inside variant and resource tensors, which a variable, a queue or a TensorArray may hold."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from tensorsession._protocol.dtypes import Array
from tensorsession_server.kernels.stateful.variants import OptionalValue, TensorList
from tensorsession_server.resources import fields
from tensorsession_server.resources.handles import HandleResource
from tensorsession_server.resources.registry import KINDS, Resource
from tensorsession_server.resources.resource_name import ResourceName


def _things(tensor: Array) -> list[object]:
    return [thing for (thing,) in tensor.ravel().tolist()]


def tensors_in(tensor: Array) -> Iterator[Array]:
    for thing in _things(tensor):
        if isinstance(thing, TensorList):
            yield from (element for _, element in thing.tensors.items())
        elif isinstance(thing, OptionalValue):
            yield from thing.components or ()


def describe(tensor: Array) -> list[object]:
    return [_describe(thing) for thing in _things(tensor)]


def _describe(thing: object) -> object:
    if isinstance(thing, TensorList):
        return "list", thing.dtype, thing.element_shape, thing.max_length, thing.length, list(thing.tensors.items())
    if isinstance(thing, OptionalValue):
        return "optional", thing.components
    if isinstance(thing, HandleResource):
        return "handle", thing.handle
    if isinstance(thing, ResourceName) and issubclass(thing.kind, Resource):
        return thing.kind.kind, thing.container, thing.name
    return None  # an empty variant, or a graph's handle to a stack or a TensorArray, which is good for one run


def read_variant(described: Any, tensor: Callable[[Any], Array]) -> object:
    if described is None:
        return None
    kind, *rest = described
    if kind == "optional":
        (components,) = fields.row(fields.maybe(fields.many(tensor)))(rest)
        return OptionalValue(None) if components is None else OptionalValue.of(components)
    fields.require(kind == "list", "a variant of an unknown kind")
    elements = fields.many(fields.row(fields.length, tensor))
    dtype, shape, max_length, length, changes = fields.row(
        fields.dtype, fields.partial_shape, fields.integer, fields.length, elements
    )(rest)
    fields.require(all(index < length for index, _ in changes), "a stray list element")
    return TensorList(dtype, shape, max_length=max_length).updated(length, changes)


def read_resource(described: Any) -> object:
    if described is None:
        return None
    kind, *rest = described
    if kind == "handle":
        return HandleResource(*fields.row(fields.text)(rest))
    return ResourceName(KINDS[kind], *fields.row(fields.maybe(fields.text), fields.text)(rest))
