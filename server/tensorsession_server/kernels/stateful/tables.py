"""The hash table ops."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tensorsession._protocol.dtypes import STRING, dtype_name
from tensorsession._protocol.text import quote
from tensorsession.errors import Aborted, FailedPrecondition, InvalidArgument, Unimplemented
from tensorsession_server.kernels import work
from tensorsession_server.kernels.arrays import full, require_rank, require_shape, zeros
from tensorsession_server.kernels.context import Context
from tensorsession_server.kernels.registry import INTEGER, PLAIN, AnyArray, DType, Shape, kernel
from tensorsession_server.kernels.stateful.resources import handle_to, lookup_or_create, name_from_attributes, resolve
from tensorsession_server.kernels.stateful.table_layers import KEY_EFFORT, changed, find, merged
from tensorsession_server.resources.shapes import describe, is_known
from tensorsession_server.resources.table import Entries, Table, TableSpec


def _register_table(op: str, mutable: bool, value_rank: int) -> None:
    @kernel(op)
    def create(
        context: Context,
        *,
        node_name: str,
        key_dtype: DType,
        value_dtype: DType,
        value_shape: Shape = (),
        container: str = "",
        shared_name: str = "",
        use_node_name_sharing: bool = False,
    ) -> AnyArray:
        if key_dtype not in INTEGER and key_dtype != STRING:
            raise InvalidArgument(f"a table's keys are integers or strings, not {dtype_name(key_dtype)}")
        if not is_known(value_shape) or len(value_shape) != value_rank:
            raise InvalidArgument(f"value_shape must be known and of rank {value_rank}, but is {describe(value_shape)}")
        spec = TableSpec(key_dtype, value_dtype, value_shape, mutable)
        shared_name = shared_name or (node_name if use_node_name_sharing else "")
        name = name_from_attributes(Table, container, shared_name, node_name)
        table = lookup_or_create(context, Table, name, lambda account: Table(account, name.name, spec))
        _require_dtypes(table, key_dtype, value_dtype)
        return handle_to(name)


_register_table("HashTableV2", mutable=False, value_rank=0)
_register_table("MutableHashTableV2", mutable=True, value_rank=0)
_register_table("MutableHashTableOfTensorsV2", mutable=True, value_rank=1)


def _require_dtypes(table: Table, key_dtype: DType, value_dtype: DType) -> None:
    spec = table.spec
    if key_dtype != spec.key_dtype or value_dtype != spec.value_dtype:
        raise InvalidArgument(
            f"table {quote(table.name)} maps {dtype_name(spec.key_dtype)} to {dtype_name(spec.value_dtype)}, "
            f"not {dtype_name(key_dtype)} to {dtype_name(value_dtype)}"
        )


def _require_mutable(table: Table) -> None:
    if not table.spec.mutable:
        raise Unimplemented(f"table {quote(table.name)} cannot change once it is initialized; use a mutable table")


def _is_initialized(table: Table) -> bool:
    return table.spec.mutable or table.entries.size > 0


def _pairs(table: Table, keys: AnyArray, values: AnyArray) -> tuple[AnyArray, AnyArray]:
    _require_dtypes(table, keys.dtype, values.dtype)
    require_shape(values, keys.shape + table.spec.value_shape, "values")
    return keys.reshape(-1), values.reshape(keys.size, *table.spec.value_shape)


def _effort(table: Table, keys: AnyArray) -> int:
    return keys.size * (KEY_EFFORT + math.prod(table.spec.value_shape) * table.spec.value_dtype.itemsize)


async def _change(context: Context, table: Table, keys: AnyArray, change: Callable[[Entries], Entries]) -> None:
    async with table.lock:
        entries = table.entries
        table.store(await work.compute(context.session.account, _effort(table, keys), lambda: change(entries)))


@kernel("LookupTableFindV2", blocks=False)
async def table_find(context: Context, table_handle: AnyArray, keys: AnyArray, default_value: AnyArray) -> AnyArray:
    table = resolve(context, table_handle, Table)
    _require_dtypes(table, keys.dtype, default_value.dtype)
    value_shape, entries = table.spec.value_shape, table.entries
    shape = keys.shape + value_shape
    if default_value.shape not in (value_shape, shape):
        raise InvalidArgument(f"default_value needs shape {value_shape} or {shape}, but has {default_value.shape}")
    if not _is_initialized(table):
        raise FailedPrecondition(f"table {quote(table.name)} is uninitialized; run its initializer first")
    if default_value.size and not table.spec.mutable:  # in TensorFlow, only a mutable table has a default for each key
        default_value = default_value.reshape(-1)[0, ...]

    def found() -> AnyArray:
        values = full(shape, default_value)
        find(entries, keys.reshape(-1), values.reshape(keys.size, *value_shape))
        return values

    return await work.compute(context.session.account, _effort(table, keys), found)


@kernel("LookupTableInsertV2", blocks=False)
async def table_insert(context: Context, table_handle: AnyArray, keys: AnyArray, values: AnyArray) -> None:
    table = resolve(context, table_handle, Table)
    keys, values = _pairs(table, keys, values)
    _require_mutable(table)
    await _change(context, table, keys, lambda entries: changed(entries, keys, values, live=True))


@kernel("LookupTableRemoveV2", blocks=False)
async def table_remove(context: Context, table_handle: AnyArray, keys: AnyArray) -> None:
    table = resolve(context, table_handle, Table)
    spec = table.spec
    _require_dtypes(table, keys.dtype, spec.value_dtype)
    _require_mutable(table)

    def without_keys(entries: Entries) -> Entries:
        present = keys.reshape(-1)[find(entries, keys.reshape(-1))]
        return changed(entries, present, zeros(present.shape + spec.value_shape, spec.value_dtype), live=False)

    await _change(context, table, keys, without_keys)


@kernel("LookupTableImportV2", blocks=False)
async def table_import(context: Context, table_handle: AnyArray, keys: AnyArray, values: AnyArray) -> None:
    table = resolve(context, table_handle, Table)
    keys, values = _pairs(table, keys, values)
    if table.spec.mutable:
        await _change(context, table, keys, lambda _: changed(Entries(), keys, values, live=True))
    else:
        await _change(context, table, keys, lambda entries: _initial_entries(table.name, entries, keys, values))


@kernel("InitializeTableV2", blocks=False)
async def initialize_table(context: Context, table_handle: AnyArray, keys: AnyArray, values: AnyArray) -> None:
    table = resolve(context, table_handle, Table)
    if table.spec.mutable:
        raise InvalidArgument(f"table {quote(table.name)} is mutable, so it takes an import, not an initializer")
    require_rank(keys, 1, "keys")
    await table_import(context, table_handle, keys, values)


def _initial_entries(name: str, entries: Entries, keys: AnyArray, values: AnyArray) -> Entries:
    if not len(keys) or values.dtype not in PLAIN:
        raise InvalidArgument(f"table {quote(name)} must be initialized with one key or more, and with plain values")
    if entries.size:
        # As in TensorFlow, a second initializer is compared by its size alone, and then ignored.
        if entries.size != len(keys):
            raise FailedPrecondition(f"table {quote(name)} was initialized with {entries.size} keys, not {len(keys)}")
        return entries
    entries = changed(entries, keys, values, live=True)
    if entries.size < len(keys):
        kept = values.copy()
        find(entries, keys, kept)
        conflicts = np.flatnonzero((kept != values) & (values == values))
        if conflicts.size:
            key = keys[conflicts[0]]
            shown = quote(key) if isinstance(key, bytes) else key
            raise FailedPrecondition(f"the initializer of table {quote(name)} has different values for key {shown}")
    return entries


@kernel("LookupTableExportV2", output_names=("keys", "values"), blocks=False)
async def table_export(
    context: Context, table_handle: AnyArray, *, Tkeys: DType, Tvalues: DType
) -> tuple[AnyArray, AnyArray]:
    table = resolve(context, table_handle, Table)
    _require_dtypes(table, Tkeys, Tvalues)
    if not _is_initialized(table):
        raise Aborted(f"table {quote(table.name)} is uninitialized; run its initializer first")  # TensorFlow's status
    layers = list(table.entries.layers)
    if not layers:
        return zeros((0,), Tkeys), zeros((0, *table.spec.value_shape), Tvalues)
    layer = await work.compute(context.session.account, 0, lambda: merged(layers, keep_removed=False))
    return layer.keys, layer.values


@kernel("LookupTableSizeV2")
def table_size(context: Context, table_handle: AnyArray) -> AnyArray:
    return np.array(resolve(context, table_handle, Table).entries.size, np.int64)
