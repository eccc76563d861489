"""The hash table ops."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tensorsession._protocol.dtypes import STRING, dtype_name
from tensorsession._protocol.text import quote
from tensorsession.errors import Aborted, FailedPrecondition, InvalidArgument, Unimplemented
from tensorsession_server.kernels import work
from tensorsession_server.kernels.arrays import full, require_min_rank, require_rank, require_shape, zeros
from tensorsession_server.kernels.context import Context
from tensorsession_server.kernels.registry import INTEGER, PLAIN, AnyArray, Array, DType, Shape, kernel
from tensorsession_server.kernels.stateful.references import (
    MakeHandle,
    both_forms,
    handle_makers,
    resolve_either,
)
from tensorsession_server.kernels.stateful.resources import (
    handle_to,
    lookup_or_create,
    name_for_this_run,
    name_from_attributes,
)
from tensorsession_server.kernels.stateful.table_buckets import is_reserved, laid_out, stored_keys
from tensorsession_server.kernels.stateful.table_layers import KEY_EFFORT, changed, find, merged
from tensorsession_server.memory.values import compact
from tensorsession_server.resources.shapes import describe, is_known
from tensorsession_server.resources.table import Buckets, Entries, Layer, Table, TableSpec


def _open(
    context: Context, spec: TableSpec, make_handle: MakeHandle | None, container: str, shared_name: str, node_name: str
) -> AnyArray:
    """With no `make_handle` the table is anonymous, and lasts for the run."""
    if spec.key_dtype not in INTEGER and spec.key_dtype != STRING:
        raise InvalidArgument(f"a table's keys are integers or strings, not {dtype_name(spec.key_dtype)}")
    if make_handle is None:
        name = name_for_this_run(context, Table, node_name)
    else:
        name = name_from_attributes(Table, container, shared_name, node_name)
    table = lookup_or_create(context, Table, name, lambda account: Table(account, name.name, spec))
    _require_dtypes(table, spec.key_dtype, spec.value_dtype)
    return (make_handle or handle_to)(name)


def _value_shape(shape: Shape, *ranks: int) -> tuple[int, ...]:
    if not is_known(shape) or len(shape) not in ranks:
        allowed = " or ".join(map(str, ranks))
        raise InvalidArgument(f"value_shape must be known and of rank {allowed}, but is {describe(shape)}")
    return shape


def _register_table(op: str, make_handle: MakeHandle | None, mutable: bool, value_rank: int) -> None:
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
        spec = TableSpec(key_dtype, value_dtype, _value_shape(value_shape, value_rank), mutable)
        shared_name = shared_name or (node_name if use_node_name_sharing else "")
        return _open(context, spec, make_handle, container, shared_name, node_name)


def _register_dense_table(op: str, make_handle: MakeHandle | None) -> None:
    @kernel(op)
    def create(
        context: Context,
        empty_key: Array,
        *deleted_key: Array,
        node_name: str,
        value_dtype: DType,
        value_shape: Shape = (),
        initial_num_buckets: int = 131072,
        max_load_factor: float = 0.8,
        container: str = "",
        shared_name: str = "",
        use_node_name_sharing: bool = False,
    ) -> AnyArray:
        if empty_key.ndim > 1 or not empty_key.size or empty_key.dtype not in PLAIN:
            raise InvalidArgument(f"empty_key must be a scalar or a vector, but has shape {empty_key.shape}")
        if any(key.shape != empty_key.shape or np.array_equal(key, empty_key) for key in deleted_key):
            raise InvalidArgument("deleted_key must have the shape of empty_key, and differ from it")
        if initial_num_buckets < 4 or initial_num_buckets.bit_count() != 1 or not 0 < max_load_factor < 1:
            raise InvalidArgument(
                f"initial_num_buckets is {initial_num_buckets} and max_load_factor is {max_load_factor:g}, but they "
                "must be a power of 2 from 4 up, and between 0 and 1"
            )
        deleted = compact(deleted_key[0]) if deleted_key else None  # the reference form has none
        buckets = Buckets(compact(empty_key), deleted, initial_num_buckets, max_load_factor)
        spec = TableSpec(empty_key.dtype, value_dtype, _value_shape(value_shape, 0, 1), True, buckets)
        shared_name = shared_name or (node_name if use_node_name_sharing else "")
        return _open(context, spec, make_handle, container, shared_name, node_name)


def _forms(op: str) -> list[tuple[str, MakeHandle | None]]:
    return [*handle_makers(op), (f"Anonymous{op}", None)]


for _form in _forms("HashTable"):
    _register_table(*_form, mutable=False, value_rank=0)
for _form in _forms("MutableHashTable"):
    _register_table(*_form, mutable=True, value_rank=0)
for _form in _forms("MutableHashTableOfTensors"):
    _register_table(*_form, mutable=True, value_rank=1)
for _form in _forms("MutableDenseHashTable"):
    _register_dense_table(*_form)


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


def _batch_shape(table: Table, keys: AnyArray) -> tuple[int, ...]:
    """The shape of `keys`, less that of one key."""
    key_shape = table.spec.key_shape
    batch_shape = keys.shape[: keys.ndim - len(key_shape)]
    if batch_shape + key_shape != keys.shape:
        raise InvalidArgument(f"keys has shape {keys.shape}, which must end in that of a key, {key_shape}")
    return batch_shape


def _rows_of_values(table: Table, keys: AnyArray, values: AnyArray) -> AnyArray:
    _require_dtypes(table, keys.dtype, values.dtype)
    batch_shape = _batch_shape(table, keys)
    require_shape(values, batch_shape + table.spec.value_shape, "values")
    return values.reshape(math.prod(batch_shape), *table.spec.value_shape)


def _effort(table: Table, keys: AnyArray) -> int:
    return keys.size * (KEY_EFFORT + math.prod(table.spec.value_shape) * table.spec.value_dtype.itemsize)


async def _change(context: Context, table: Table, keys: AnyArray, change: Callable[[Entries], Entries]) -> None:
    async with table.lock:
        entries = table.entries
        table.store(await work.compute(context.session.account, _effort(table, keys), lambda: change(entries)))


@kernel(*both_forms("LookupTableFind"), blocks=False)
async def table_find(context: Context, table_handle: AnyArray, keys: AnyArray, default_value: AnyArray) -> AnyArray:
    table = resolve_either(context, table_handle, Table)
    _require_dtypes(table, keys.dtype, default_value.dtype)
    value_shape, entries = table.spec.value_shape, table.entries
    batch_shape = _batch_shape(table, keys)
    shape = batch_shape + value_shape
    if default_value.shape not in (value_shape, shape):
        raise InvalidArgument(f"default_value needs shape {value_shape} or {shape}, but has {default_value.shape}")
    if not _is_initialized(table):
        raise FailedPrecondition(f"table {quote(table.name)} is uninitialized; run its initializer first")
    if default_value.size and not table.spec.mutable:  # in TensorFlow, only a mutable table has a default for each key
        default_value = default_value.reshape(-1)[0, ...]

    def found() -> AnyArray:
        values = full(shape, default_value)
        find(entries, stored_keys(table.spec, keys), values.reshape(math.prod(batch_shape), *value_shape))
        return values

    return await work.compute(context.session.account, _effort(table, keys), found)


@kernel(*both_forms("LookupTableInsert"), blocks=False)
async def table_insert(context: Context, table_handle: AnyArray, keys: AnyArray, values: AnyArray) -> None:
    table = resolve_either(context, table_handle, Table)
    values = _rows_of_values(table, keys, values)
    _require_mutable(table)
    await _change(
        context, table, keys, lambda entries: changed(entries, stored_keys(table.spec, keys), values, live=True)
    )


@kernel("LookupTableRemoveV2", blocks=False)
async def table_remove(context: Context, table_handle: AnyArray, keys: AnyArray) -> None:
    table = resolve_either(context, table_handle, Table)
    spec = table.spec
    _require_dtypes(table, keys.dtype, spec.value_dtype)
    _require_mutable(table)
    _batch_shape(table, keys)

    def without_keys(entries: Entries) -> Entries:
        stored = stored_keys(spec, keys)
        present = stored[find(entries, stored)]
        return changed(entries, present, zeros(present.shape + spec.value_shape, spec.value_dtype), live=False)

    await _change(context, table, keys, without_keys)


@kernel(*both_forms("LookupTableImport"), blocks=False)
async def table_import(context: Context, table_handle: AnyArray, keys: AnyArray, values: AnyArray) -> None:
    table = resolve_either(context, table_handle, Table)
    if table.spec.buckets is not None:
        _require_dtypes(table, keys.dtype, values.dtype)
        await _change(context, table, keys, lambda _: _entries_in_buckets(table.spec, keys, values))
        return
    keys, values = keys.reshape(-1), _rows_of_values(table, keys, values)
    if table.spec.mutable:
        await _change(context, table, keys, lambda _: changed(Entries(), keys, values, live=True))
    else:
        await _change(context, table, keys, lambda entries: _initial_entries(table.name, entries, keys, values))


@kernel(*both_forms("InitializeTable"), blocks=False)
async def initialize_table(context: Context, table_handle: AnyArray, keys: AnyArray, values: AnyArray) -> None:
    table = resolve_either(context, table_handle, Table)
    if table.spec.mutable:
        raise InvalidArgument(f"table {quote(table.name)} is mutable, so it takes an import, not an initializer")
    require_rank(keys, 1, "keys")
    await table_import(context, table_handle, keys, values)


def _entries_in_buckets(spec: TableSpec, keys: AnyArray, values: AnyArray) -> Entries:
    require_min_rank(keys, 1, "keys")
    count, width = len(keys), math.prod(spec.key_shape)
    if keys.size != count * width or values.size != count * math.prod(spec.value_shape):
        raise InvalidArgument(f"keys and values have shapes {keys.shape} and {values.shape}, and are not buckets")
    keys, values = keys.reshape(count, width), values.reshape(count, *spec.value_shape)
    used = ~is_reserved(spec, keys)
    return changed(Entries(), stored_keys(spec, keys[used]), values[used], live=True)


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


@kernel(*both_forms("LookupTableExport"), output_names=("keys", "values"), blocks=False)
async def table_export(
    context: Context, table_handle: AnyArray, *, Tkeys: DType, Tvalues: DType
) -> tuple[AnyArray, AnyArray]:
    table = resolve_either(context, table_handle, Table)
    _require_dtypes(table, Tkeys, Tvalues)
    if not _is_initialized(table):
        raise Aborted(f"table {quote(table.name)} is uninitialized; run its initializer first")  # TensorFlow's status
    spec, layers = table.spec, list(table.entries.layers)

    def exported() -> tuple[AnyArray, AnyArray]:
        if layers:
            layer = merged(layers, keep_removed=False)
        else:
            layer = Layer(zeros((0,), Tkeys), zeros((0, *spec.value_shape), Tvalues), np.zeros(0, bool))
        return layer[:2] if spec.buckets is None else laid_out(spec.buckets, layer)

    return await work.compute(context.session.account, 0, exported)


@kernel(*both_forms("LookupTableSize"))
def table_size(context: Context, table_handle: AnyArray) -> AnyArray:
    return np.array(resolve_either(context, table_handle, Table).entries.size, np.int64)
