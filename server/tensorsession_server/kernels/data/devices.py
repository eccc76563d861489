"""What `prefetch_to_device` and distribution strategies use to send datasets to other devices: here, the same one."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tensorsession._protocol.dtypes import STRING
from tensorsession.errors import InvalidArgument, OutOfRange, Unimplemented
from tensorsession_server.kernels import work
from tensorsession_server.kernels.arrays import INT64, scalar_int
from tensorsession_server.kernels.context import Context
from tensorsession_server.kernels.data import iterators
from tensorsession_server.kernels.data.dataset import (
    UNKNOWN,
    Cursor,
    Dataset,
    Item,
    at_least,
    dataset_in,
    derived,
    elements_in,
    sole_result,
    variant_of,
)
from tensorsession_server.kernels.data.mapping import Closure, closures
from tensorsession_server.kernels.data.sources import row_count
from tensorsession_server.kernels.registry import AnyArray, DType, GraphFunction, Index, Shape, kernel
from tensorsession_server.kernels.stateful.resources import (
    at_end_of_run,
    handle_to,
    lookup_or_create,
    name_in_session,
    resolve,
)


@kernel("RemoteCall", outputs="Tout")
async def remote_call(context: Context, target: AnyArray, *arguments: AnyArray, f: GraphFunction) -> list[AnyArray]:
    return await f(context.session, list(arguments))


class _Definition(bytes):
    """A serialized GraphDef. During the run that made it, it also carries the dataset that it defines."""

    dataset: AnyArray | None = None


@kernel("DatasetToGraph", "DatasetToGraphV2", blocks=False, changes_state=False)
async def to_graph(context: Context, input_dataset: AnyArray, *, definition: Callable[[], bytes]) -> AnyArray:
    dataset_in(input_dataset)
    account = context.session.account
    text = await work.in_pool(account, lambda: _Definition(definition()))
    at_end_of_run(context, partial(setattr, text, "dataset", None))
    account.charge(len(text))
    context.at_exit(partial(account.refund, len(text)))
    text.dataset, graph = input_dataset, np.empty((), STRING)
    graph[()] = text
    return graph


@kernel("DatasetFromGraph", changes_state=False)
def from_graph(context: Context, graph_def: AnyArray) -> AnyArray:
    text = sole_result([graph_def], STRING, "graph_def").item()
    if not isinstance(text, _Definition) or text.dataset is None:
        raise Unimplemented("graph_def must come from a DatasetToGraph of the same run", "UNSUPPORTED_OP")
    return text.dataset


@kernel("AutoShardDataset", "ExperimentalAutoShardDataset")
def auto_shard(input_dataset: AnyArray, num_workers: Index, index: Index) -> AnyArray:
    if at_least(1, num_workers, "num_workers") > 1:
        raise Unimplemented("a dataset is not divided among workers automatically; call its `shard`", "UNSUPPORTED_OP")
    return input_dataset


class _Generator(Cursor):
    def __init__(self, functions: Sequence[Closure], parent: Cursor) -> None:
        super().__init__(parent)
        self._functions = functions
        self._state: list[Item] | None = None

    async def _take(self, most: int) -> list[Item]:
        begin, advance, finish = self._functions
        if self._state is None:
            self._state = self.hold([tuple(await begin(self, ()))])
        if self._state:
            try:
                return [tuple(await advance(self, self._state[0]))]
            except OutOfRange:
                await finish(self, self._state.pop())
        return []


@kernel("GeneratorDataset", constant_time=True)
def generator(
    *captured: AnyArray,
    init_func: GraphFunction,
    next_func: GraphFunction,
    finalize_func: GraphFunction,
    Tinit_func_args: tuple[DType, ...] = (),
    Tnext_func_args: tuple[DType, ...] = (),
    Tfinalize_func_args: tuple[DType, ...] = (),
) -> AnyArray:
    functions = closures(
        captured, (init_func, Tinit_func_args), (next_func, Tnext_func_args), (finalize_func, Tfinalize_func_args)
    )
    return variant_of(derived(partial(_Generator, functions), UNKNOWN, tensors=captured))


class _Dealer(iterators.Iterator):
    """Deals a dataset's elements to the devices in turn."""

    def __init__(self, name: str, dtypes: tuple[DType, ...], devices: int) -> None:
        super().__init__(name, dtypes)
        self.devices = devices
        self._dealt = 0
        self._hands: dict[int, deque[Item]] = defaultdict(deque)

    async def next_for(self, device: int) -> Item | None:
        current = self.started()
        while not self._hands[device] and (element := await current.next()) is not None and not current.closed:
            self._hands[self._dealt % self.devices] += current.root.hold([element])
            self._dealt += 1
        if current.closed or not self._hands[device]:
            return None
        current.root.release([first := self._hands[device].popleft()])
        return first

    def stop(self) -> None:
        self._hands.clear()
        self._dealt = 0
        super().stop()


@kernel("MultiDeviceIterator", changes_state=False)
def dealer(
    context: Context,
    *,
    node_name: str,
    devices: tuple[str, ...],
    output_types: tuple[DType, ...],
    container: str = "",
    shared_name: str = "",
) -> AnyArray:
    name = name_in_session(iterators.Iterator, container, shared_name, node_name)
    lookup_or_create(context, iterators.Iterator, name, lambda _: _Dealer(name.name, output_types, len(devices)))
    return handle_to(name)


@kernel("MultiDeviceIteratorInit")
def start_dealing(context: Context, dataset: AnyArray, iterator: AnyArray, max_buffer_size: Index) -> AnyArray:
    iterators.make_iterator(context, dataset, iterator)
    return np.zeros((), INT64)


@kernel("MultiDeviceIteratorGetNextFromShard", outputs="output_types", blocks=False)
async def next_for_device(
    context: Context,
    iterator: AnyArray,
    shard_num: Index,
    incarnation_id: Index,
    *,
    output_types: tuple[DType, ...],
    output_shapes: tuple[Shape, ...],
) -> list[AnyArray]:
    found, device = resolve(context, iterator, iterators.Iterator), scalar_int(shard_num, "shard_num")
    if not isinstance(found, _Dealer) or not 0 <= device < found.devices:
        raise InvalidArgument(f"the iterator has no device {device}")
    return iterators.outputs_of(await found.next_for(device), output_types, output_shapes)


@kernel("ComputeBatchSize")
def batch_size(input_dataset: AnyArray) -> AnyArray:
    """Not known, so that a strategy uses `divide_batches`."""
    return np.array(-1, INT64)


class _Pieces(Cursor):
    """Cuts each batch into `count`, of which the last may be short or empty."""

    def __init__(self, source: Dataset, count: int, parent: Cursor) -> None:
        super().__init__(parent)
        self._source = source.open(self)
        self._count = count
        self._batch: list[Item] = []
        self._given = 0

    async def _take(self, most: int) -> list[Item]:
        if not self._batch:
            if not (items := await self._source.take(1)):
                return []
            row_count(items[0])
            self._batch, self._given = self.hold(items), 0
        size = -(-row_count(self._batch[0]) // self._count)
        piece = tuple(column[size * self._given : size * (self._given + 1)] for column in self._batch[0])
        self._given += 1
        if self._given == self._count:
            self.release([self._batch.pop()])
        return [piece]


@kernel("RebatchDataset", "ExperimentalRebatchDataset")
def divide_batches(input_dataset: AnyArray, num_replicas: Index) -> AnyArray:
    source = elements_in(input_dataset)
    return variant_of(derived(partial(_Pieces, source, at_least(1, num_replicas, "num_replicas")), UNKNOWN, [source]))
