"""The iterator ops, and the others that consume a dataset."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

import numpy as np

from tensorsession._protocol.dtypes import RESOURCE, STRING, VARIANT, dtype_name
from tensorsession._protocol.text import quote
from tensorsession.errors import FailedPrecondition, InvalidArgument, NotFound, OutOfRange
from tensorsession_server.kernels.context import Context
from tensorsession_server.kernels.data.batching import in_one_batch
from tensorsession_server.kernels.data.dataset import Dataset, dataset_in, sole_result
from tensorsession_server.kernels.data.passes import Pass
from tensorsession_server.kernels.registry import AnyArray, DType, GraphFunction, Shape, kernel
from tensorsession_server.kernels.stateful.resources import (
    delete,
    handle_to,
    lookup,
    lookup_or_create,
    name_for_this_run,
    name_in,
    name_in_session,
    new_name,
    resolve,
)
from tensorsession_server.kernels.stateful.tables import initialize_table
from tensorsession_server.kernels.stateful.variants import OptionalValue
from tensorsession_server.memory.ledger import Account
from tensorsession_server.memory.values import box, compact
from tensorsession_server.resources.elements import Element
from tensorsession_server.resources.resource_name import ResourceName
from tensorsession_server.resources.shapes import compatible, describe
from tensorsession_server.resources.waiting import waiting_on

_HANDLE_PREFIX = b"iterator:"
_ITERATOR_BYTES = 1024


class Iterator:
    """It runs functions of its session's graph, so no other session can share it."""

    def __init__(self, name: str, dtypes: tuple[DType, ...]) -> None:
        self.name = name
        self.dtypes = dtypes
        self.current: Pass | None = None
        # Held while a one-shot iterator makes its dataset.
        self.starting = asyncio.Lock()

    def start(self, context: Context, dataset: Dataset) -> None:
        self.stop()
        self.current = Pass(context.session, dataset)

    def started(self) -> Pass:
        if self.current is None:
            raise FailedPrecondition(f"iterator {quote(self.name)} has not been initialized; run its initializer first")
        return self.current

    def require_dtypes(self, dtypes: tuple[DType, ...]) -> None:
        if dtypes != self.dtypes:
            has, wants = (", ".join(map(dtype_name, types[:20])) for types in (self.dtypes, dtypes))
            raise InvalidArgument(f"iterator {quote(self.name)} gives ({has}), but the op has ({wants})")

    def destroy(self) -> None:
        self.stop()

    def stop(self) -> None:
        current, self.current = self.current, None
        if current is not None:
            current.close()


def _open(context: Context, name: ResourceName, dtypes: tuple[DType, ...]) -> Iterator:
    found = lookup_or_create(context, Iterator, name, lambda _: Iterator(name.name, dtypes))
    found.require_dtypes(dtypes)
    return found


@kernel("Iterator", "IteratorV2", changes_state=False)
def iterator(
    context: Context, *, node_name: str, output_types: tuple[DType, ...], container: str = "", shared_name: str = ""
) -> AnyArray:
    name = name_in_session(Iterator, container, shared_name, node_name)
    _open(context, name, output_types)
    return handle_to(name)


@kernel("OneShotIterator", blocks=False)
async def one_shot_iterator(
    context: Context,
    *,
    node_name: str,
    dataset_factory: GraphFunction,
    output_types: tuple[DType, ...],
    container: str = "",
    shared_name: str = "",
) -> AnyArray:
    name = name_in_session(Iterator, container, shared_name, node_name)
    found = _open(context, name, output_types)
    if found.current is None:
        async with found.starting:
            if found.current is None:
                made = sole_result(await dataset_factory(context.session, []), VARIANT, "dataset_factory's result")
                if lookup(context, Iterator, name) is found:  # or the session has ended meanwhile
                    found.start(context, dataset_in(made))
    return handle_to(name)


class _Lasting(Iterator):
    """It outlives its run, and a loop can make any number, so each is charged for until it is deleted."""

    def __init__(self, name: str, dtypes: tuple[DType, ...], account: Account) -> None:
        super().__init__(name, dtypes)
        account.charge(_ITERATOR_BYTES)
        self._account = account

    def destroy(self) -> None:
        self._account.refund(_ITERATOR_BYTES)
        super().destroy()


@kernel("AnonymousIterator")
def lasting_iterator(context: Context, *, output_types: tuple[DType, ...]) -> AnyArray:
    name = new_name(Iterator, "iterator")
    lookup_or_create(context, Iterator, name, lambda account: _Lasting(name.name, output_types, account))
    return handle_to(name)


@kernel("AnonymousIteratorV3", changes_state=False)
def anonymous_iterator(context: Context, *, output_types: tuple[DType, ...]) -> AnyArray:
    name = name_for_this_run(context, Iterator, "iterator")
    _open(context, name, output_types)
    return handle_to(name)


@kernel("AnonymousIteratorV2", output_names=("handle", "deleter"), changes_state=False)
def anonymous_iterator_and_deleter(context: Context, *, output_types: tuple[DType, ...]) -> tuple[AnyArray, AnyArray]:
    return anonymous_iterator(context, output_types=output_types), box(None, VARIANT)


@kernel("DeleteIterator")
def delete_iterator(context: Context, handle: AnyArray, deleter: AnyArray) -> None:
    delete(context, name_in(handle, Iterator))


@kernel("MakeIterator")
def make_iterator(context: Context, dataset: AnyArray, iterator: AnyArray) -> None:
    resolve(context, iterator, Iterator).start(context, dataset_in(dataset))


@kernel("IteratorToStringHandle", "MultiDeviceIteratorToStringHandle", changes_state=False)
def to_string_handle(context: Context, resource_handle: AnyArray) -> AnyArray:
    return np.array(_HANDLE_PREFIX + resolve(context, resource_handle, Iterator).name.encode(), STRING)


@kernel(
    "IteratorFromStringHandle", "IteratorFromStringHandleV2", "MultiDeviceIteratorFromStringHandle", changes_state=False
)
def from_string_handle(context: Context, string_handle: AnyArray, *, output_types: tuple[DType, ...] = ()) -> AnyArray:
    text: bytes = sole_result([string_handle], STRING, "string_handle").item()
    if not text.startswith(_HANDLE_PREFIX):
        raise InvalidArgument(f"{quote(text)} is not an iterator's handle; feed the value of its string_handle()")
    name = ResourceName(Iterator, None, text.removeprefix(_HANDLE_PREFIX).decode(errors="replace"))
    found = lookup(context, Iterator, name)
    if found is None:
        raise NotFound(f"this session has no {name}; run its string_handle() in this session")
    found.require_dtypes(output_types or found.dtypes)
    return handle_to(name)


@kernel("DummySeedGenerator", "DummyMemoryCache", "DummyIterationCounter")
def dummy_resource() -> AnyArray:
    """It tells the op that takes it to keep state of its own."""
    return box(None, RESOURCE)


def _checked(element: Sequence[AnyArray], dtypes: tuple[DType, ...], shapes: tuple[Shape, ...]) -> list[AnyArray]:
    if not len(element) == len(dtypes) == len(shapes):
        raise InvalidArgument(
            f"the element has {len(element)} components, but the op has {len(dtypes)} output_types and "
            f"{len(shapes)} output_shapes"
        )
    for position, (tensor, dtype, shape) in enumerate(zip(element, dtypes, shapes, strict=True)):
        if tensor.dtype != dtype or not compatible(shape, tensor.shape):
            raise InvalidArgument(
                f"component {position} is {dtype_name(tensor.dtype)} of shape {tensor.shape}, but the op asks for "
                f"{dtype_name(dtype)} of shape {describe(shape)}"
            )
    return list(map(compact, element))


def outputs_of(element: Element | None, dtypes: tuple[DType, ...], shapes: tuple[Shape, ...]) -> list[AnyArray]:
    if element is None:
        raise OutOfRange("End of sequence")  # programs look for TensorFlow's words
    return _checked(element, dtypes, shapes)


async def _next(context: Context, handle: AnyArray, dtypes: tuple[DType, ...]) -> Element | None:
    found = resolve(context, handle, Iterator)
    found.require_dtypes(dtypes)
    with waiting_on("iterator", found.name):
        return await found.started().next()


@kernel("IteratorGetNext", "IteratorGetNextSync", outputs="output_types", blocks=False)
async def get_next(
    context: Context, iterator: AnyArray, *, output_types: tuple[DType, ...], output_shapes: tuple[Shape, ...]
) -> list[AnyArray]:
    return outputs_of(await _next(context, iterator, output_types), output_types, output_shapes)


@kernel("IteratorGetNextAsOptional", blocks=False)
async def get_next_as_optional(
    context: Context, iterator: AnyArray, *, output_types: tuple[DType, ...], output_shapes: tuple[Shape, ...]
) -> AnyArray:
    element = await _next(context, iterator, output_types)
    if element is None:
        return box(OptionalValue(None), VARIANT)
    return box(OptionalValue.of(_checked(element, output_types, output_shapes)), VARIANT)


@kernel("DatasetToSingleElement", outputs="output_types", blocks=False)
async def to_single_element(
    context: Context, dataset: AnyArray, *, output_types: tuple[DType, ...], output_shapes: tuple[Shape, ...]
) -> list[AnyArray]:
    with Pass(context.session, dataset_in(dataset)) as elements:
        element = await elements.next()
        if element is None or await elements.next() is not None:
            raise InvalidArgument(f"the dataset must have one element, but has {'none' if element is None else 'more'}")
    return _checked(element, output_types, output_shapes)


@kernel("ReduceDataset", outputs="output_types", blocks=False)
async def reduce(
    context: Context,
    input_dataset: AnyArray,
    *operands: AnyArray,
    f: GraphFunction,
    output_types: tuple[DType, ...],
    output_shapes: tuple[Shape, ...],
) -> list[AnyArray]:
    state, captured = list(operands[: len(output_types)]), operands[len(output_types) :]
    with Pass(context.session, dataset_in(input_dataset)) as elements:
        async for element in elements:
            state = await f(elements.scope.session, [*state, *element, *captured])
    return _checked(state, output_types, output_shapes)


@kernel("InitializeTableFromDataset", blocks=False)
async def initialize_table_from(context: Context, table_handle: AnyArray, dataset: AnyArray) -> None:
    with Pass(context.session, in_one_batch(dataset_in(dataset))) as batches:
        pairs = await batches.next()
    if pairs is None or len(pairs) != 2:
        raise InvalidArgument("a table needs a dataset of one or more pairs of a key and a value")
    await initialize_table(context, table_handle, *pairs)


@kernel("DatasetCardinality", "ExperimentalDatasetCardinality")
def cardinality(input_dataset: AnyArray) -> AnyArray:
    return np.array(dataset_in(input_dataset).cardinality, np.int64)
