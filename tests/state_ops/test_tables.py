"""Hash tables."""

import numpy as np
import pytest

import tensorsession as ts
from support.graphs import shape
from support.state_ops import FLOAT, INT64, STRING, add, do, fetch, unique_name
from tensorsession import errors

F32, I64 = np.float32, np.int64


def test_a_mutable_table_agrees_with_a_dict(session):
    before = session.stats().held_bytes
    table = add(session, "MutableHashTableV2", key_dtype=INT64, value_dtype=INT64)
    find = add(session, "LookupTableFindV2", table, np.arange(200), I64(-1))
    size = add(session, "LookupTableSizeV2", table)
    random, model = np.random.default_rng(0), {}
    for step in range(100):
        keys = random.integers(200, size=150 if step % 50 == 0 else random.integers(8))
        if step % 3 == 2:
            do(session, "LookupTableRemoveV2", table, keys)
            model = {key: value for key, value in model.items() if key not in keys}
        else:
            values = random.integers(1000, size=len(keys))
            do(session, "LookupTableInsertV2", table, keys, values)
            model.update(zip(keys.tolist(), values.tolist(), strict=True))
        found, count = session.run([f"{find}:0", f"{size}:0"]).outputs
        assert (found.tolist(), count) == ([model.get(key, -1) for key in range(200)], len(model))

    export = add(session, "LookupTableExportV2", table, Tkeys=INT64, Tvalues=INT64)
    keys, values = session.run([f"{export}:0", f"{export}:1"]).outputs
    assert dict(zip(keys.tolist(), values.tolist(), strict=True)) == model
    do(session, "LookupTableRemoveV2", table, np.arange(200))
    assert session.stats().held_bytes == before


def test_concurrent_large_inserts_lose_nothing(session, threads):
    table = add(session, "MutableHashTableV2", key_dtype=INT64, value_dtype=INT64)
    batches = np.arange(200_000).reshape(4, -1)
    for done in [threads.submit(do, session, "LookupTableInsertV2", table, keys, -keys) for keys in batches]:
        done.result(timeout=60)
    assert fetch(session, "LookupTableFindV2", table, batches, I64(1)) == (-batches).tolist()


def test_a_table_of_vectors_is_shared_by_name(server, session):
    attributes = {"key_dtype": STRING, "value_dtype": FLOAT, "value_shape": shape((2,)), "shared_name": unique_name()}
    keys = np.array([b"a", b"a\0"], object)
    with ts.connect(server.target) as maker:
        table = add(maker, "MutableHashTableOfTensorsV2", **attributes)
        do(maker, "LookupTableInsertV2", table, keys[1:], F32([[1, 2]]))
    table = add(session, "MutableHashTableOfTensorsV2", **attributes)
    assert fetch(session, "LookupTableFindV2", table, keys, F32([8, 9])) == [[8, 9], [1, 2]]


def test_an_immutable_table_refuses_a_conflicting_initializer_and_any_insert(session):
    table = add(session, "HashTableV2", key_dtype=INT64, value_dtype=FLOAT)
    with pytest.raises(errors.FailedPrecondition, match="different values for key 4"):
        do(session, "InitializeTableV2", table, I64([4, 4]), F32([1, 2]))
    do(session, "InitializeTableV2", table, I64([4, 4]), F32([1, 1]))
    with pytest.raises(errors.Unimplemented, match="mutable table"):
        do(session, "LookupTableInsertV2", table, I64([5]), F32([1]))
    assert fetch(session, "LookupTableFindV2", table, I64([4, 5]), 0.0) == [1, 0]
