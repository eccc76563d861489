"""One of each kind of state, and the checks that it is all there.

Each tests/durability/format_N has what `fill` writes, and must pass `check` for ever. A new kind of state gets a new
pair, in stored_formats.py.
"""

import ml_dtypes
import numpy as np
import pytest

import tensorsession as ts
from support.graphs import const, graph, node, shape
from tensorsession._protocol.dtypes import VARIANT
from tensorsession._protocol.tensors import decode_tensor
from tensorsession.v1 import graph_pb2, session_pb2, staging_map_pb2, tensor_array_pb2, tensor_pb2
from tensorsession.v1.call_pb2 import CallId

FLOAT, INT32, INT64, STRING = map(np.dtype, ("float32", "int32", "int64", object))
_TYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"
TENSORS = {
    **{name: np.arange(6).reshape(2, 3).astype(name) for name in _TYPES.split()},
    "bfloat16": np.array([1.5, -2], ml_dtypes.bfloat16),
    "strings": np.array([[b"", b"\x00\xff"], [b"text", b"x" * 200]], object),
    "scalar": np.array(np.nan),
    "empty": np.zeros((0, 3), np.float32),
    "no strings": np.empty((2, 0), object),
}
_POP = staging_map_pb2.MapPopRequest(
    map=staging_map_pb2.MapRef(shared_name="durable"), key=1, call_id=CallId(client="popper", sequence=1)
)


def _graph():
    ints = {"component_types": [INT32], "shapes": [shape(())]}
    table = {"key_dtype": STRING, "value_dtype": INT64}
    definition = graph_pb2.GraphDef.FromString(
        graph(
            const("one", 1, INT32),
            const("three", 3, INT32),
            const("zero", 0, INT32),
            const("numbers", [5, 6, 7, 8, 9, 10], INT32),
            const("pair", [1.5, 2.5], FLOAT),
            const("pair_shape", [2], INT32),
            const("keys", [b"a", b"b"], object),
            const("values", [1, 2], INT64),
            const("missing", -1, INT64),
            node("call", "Twice", "pair"),
            node("x", "Placeholder", dtype=FLOAT),
            const("axes", [1, 0], INT32),
            node("transposed", "Transpose", "x", "axes"),
            node("resource", "VarHandleOp", container="models", shared_name="weights"),
            node("resource/set", "AssignVariableOp", "resource", "pair"),
            node("resource/read", "ReadVariableOp", "resource"),
            node("reference", "VariableV2", dtype=FLOAT, shape=shape((2,))),
            node("reference/set", "Assign", "reference", "pair"),
            node("unset", "VariableV2", dtype=FLOAT, shape=shape((2,))),
            node("unset/ready", "IsVariableInitialized", "unset"),
            node("queue", "FIFOQueueV2", shared_name="queue", capacity=10, **ints),
            node("queue/put", "QueueEnqueueManyV2", "queue", "numbers"),
            node("queue/close", "QueueCloseV2", "queue", "^queue/put"),
            node("queue/get", "QueueDequeueManyV2", "queue", "three", component_types=[INT32]),
            *(
                made
                for name in ("shuffled", "twin")
                for made in (
                    node(name, "RandomShuffleQueueV2", seed=3, **ints),
                    node(f"{name}/put", "QueueEnqueueManyV2", name, "numbers"),
                    node(f"{name}/get", "QueueDequeueManyV2", name, "three", component_types=[INT32]),
                    node(f"{name}/random", "RandomUniform", "pair_shape", dtype=FLOAT, seed=7),
                )
            ),
            node("table", "MutableHashTableV2", shared_name="table", **table),
            node("table/put", "LookupTableInsertV2", "table", "keys", "values"),
            node("table/get", "LookupTableFindV2", "table", "keys", "missing"),
            node("stage", "Stage", "pair", "one", shared_name="area", capacity=4),
            node("unstage", "Unstage", shared_name="area", capacity=4, dtypes=[FLOAT, INT32]),
            node("list", "EmptyTensorList", "pair_shape", "three", element_dtype=FLOAT),
            node("list/pushed", "TensorListPushBack", "list", "pair"),
            node("optional", "OptionalFromValue", "list/pushed"),
            node("variant", "VarHandleOp", shared_name="variant"),
            node("variant/set", "AssignVariableOp", "variant", "optional"),
            node("variant/read", "ReadVariableOp", "variant"),
            node("variant/list", "OptionalGetValue", "variant/read", output_types=[VARIANT], output_shapes=[shape(())]),
            node("variant/get", "TensorListGetItem", "variant/list", "zero", "pair_shape", element_dtype=FLOAT),
            node("pointer", "VarHandleOp", shared_name="pointer"),
            node("pointer/set", "AssignVariableOp", "pointer", "resource"),
            node("pointer/read", "ReadVariableOp", "pointer"),
            node("pointer/get", "ReadVariableOp", "pointer/read"),
        )
    )
    twice = definition.library.function.add()
    twice.signature.name = "Twice"
    twice.signature.input_arg.add(name="a", type=tensor_pb2.DT_FLOAT)
    twice.signature.output_arg.add(name="b", type=tensor_pb2.DT_FLOAT)
    twice.node_def.append(node("sum", "AddV2", "a", "a"))
    twice.ret["b"] = "sum:z:0"
    return definition


def _fetch(session, name):
    return session.run([f"{name}:0"], timeout=10).outputs[0].tolist()


def fill(session, stub):
    """Returns what `check` needs to know, which JSON can hold."""
    handles = {name: session.put(tensor) for name, tensor in TENSORS.items()}
    session.extend(_graph())
    (handles["transposed"],) = session.run([ts.keep("transposed:0")], {"x:0": handles["float32"]}).outputs
    setters = ["resource/set", "reference/set", "unset/ready", "queue/close", "shuffled/put", "twin/put", "table/put"]
    session.run([], targets=[*setters, "stage", "variant/set", "pointer/set"])
    drawn = {kind: [_fetch(session, f"twin/{kind}") for _ in range(2)] for kind in ("get", "random")}
    assert [_fetch(session, f"shuffled/{kind}") for kind in drawn] == [first for first, _ in drawn.values()]

    def on_array(call, array, **fields):
        request = getattr(tensor_array_pb2, f"TensorArray{call}Request")
        return getattr(stub, f"TensorArray{call}")(request(session_id=session.id, tensor_array=array, **fields))

    create = tensor_array_pb2.TensorArrayCreateRequest(session_id=session.id, dtype=tensor_pb2.DT_FLOAT, size=3)
    array = stub.TensorArrayCreate(create).tensor_array
    for index in (0, 1):
        on_array("Write", array, index=index, value=tensor_pb2.TensorProto(handle=handles["float32"].export()))
    on_array("Read", array, index=0)
    gradient = on_array("Gradient", array, source="loss").tensor_array
    on_array("Write", gradient, index=1, value=tensor_pb2.TensorProto(handle=handles["float32"].export()))

    session.staging_map(capacity=3).put(4, (handles["float32"], np.int8(1)))
    for name in ("shared", "durable"):
        staging = session.staging_map(shared_name=name, capacity=9, ordered=True, durable=name == "durable" or None)
        staging.put_many({5: {"a": np.int32(5)}, 1: np.float32([1]), 3: TENSORS["strings"]})
        staging.put(8, {"a": np.int32(8)}, fields=["a", "b"])
    closed = session.staging_map(shared_name="closed", container="other")
    closed.put(None, np.int32(0))
    closed.close()
    return {
        "session": session.id,
        "handles": {name: handle.export() for name, handle in handles.items()},
        "array": array,
        "gradient": gradient,
        "next": {kind: second for kind, (_, second) in drawn.items()},
        "pop_epoch": stub.MapPop(_POP).epoch,
        "held_bytes": session.stats().held_bytes,
    }


def check(session, stub, known):
    assert stub.GetStats(session_pb2.GetStatsRequest()).held_bytes == known["held_bytes"]
    for name, tensor in {**TENSORS, "transposed": TENSORS["float32"].T}.items():
        np.testing.assert_array_equal(session.get(known["handles"][name]), tensor, strict=True)
    _check_graph_state(session, known)
    _check_tensor_arrays(session, stub, known)
    _check_maps(session, stub, known)


def _check_graph_state(session, known):
    assert _fetch(session, "call") == [3, 5]
    for name in ("resource/read", "reference", "unstage", "variant/get", "pointer/get"):
        assert _fetch(session, name) == [1.5, 2.5]
    assert _fetch(session, "unset/ready") is False
    assert _fetch(session, "table/get") == [1, 2]
    assert [_fetch(session, "queue/get") for _ in range(2)] == [[5, 6, 7], [8, 9, 10]]
    with pytest.raises(ts.errors.OutOfRange):
        _fetch(session, "queue/get")
    assert {kind: _fetch(session, f"shuffled/{kind}") for kind in known["next"]} == known["next"]


def _check_tensor_arrays(session, stub, known):
    def read(array, index):
        request = tensor_array_pb2.TensorArrayReadRequest(session_id=session.id, tensor_array=array, index=index)
        return decode_tensor(stub.TensorArrayRead(request).value).tolist()

    array, gradient, row = known["array"], known["gradient"], TENSORS["float32"]
    with pytest.raises(Exception, match="the first read cleared it"):
        read(array, 0)
    assert read(array, 1) == row.tolist()
    request = tensor_array_pb2.TensorArrayGradientRequest(session_id=session.id, tensor_array=array, source="loss")
    assert stub.TensorArrayGradient(request).tensor_array == gradient
    value = tensor_pb2.TensorProto(handle=known["handles"]["float32"])
    write = tensor_array_pb2.TensorArrayWriteRequest(session_id=session.id, tensor_array=gradient, index=1, value=value)
    stub.TensorArrayWrite(write)
    assert [read(gradient, 0), read(gradient, 1)] == [(0 * row).tolist(), (2 * row).tolist()]


def _check_maps(session, stub, known):
    key, (tensor, number) = session.staging_map().pop(timeout=0)
    assert (key, tensor.tolist(), number) == (4, TENSORS["float32"].tolist(), 1)
    retry = staging_map_pb2.MapPopRequest.FromString(_POP.SerializeToString())
    retry.call_id.retry_of_epoch = known["pop_epoch"]
    assert decode_tensor(stub.MapPop(retry).item.fields[0].tensor).tolist() == [1]
    for name, keys in (("shared", [1, 3, 5, 8, 9]), ("durable", [3, 5, 8, 9])):
        staging = session.staging_map(shared_name=name)
        stats = staging.stats()
        assert (stats.capacity, stats.memory_limit, stats.ordered, stats.durable) == (9, None, True, name == "durable")
        assert (stats.total_put, stats.total_popped, stats.incomplete_size) == (3, 5 - len(keys), 1)
        assert staging.put(None, np.int32(9)) == 9
        staging.put(8, {"b": np.int32(2)}, fields=["a", "b"])
        items = dict(staging.pop_many(len(keys), timeout=0))
        assert list(items) == keys
        assert (items[3].tolist(), items[5], items[8]) == (TENSORS["strings"].tolist(), {"a": 5}, {"a": 8, "b": 2})
    assert list(session.staging_map(shared_name="closed", container="other")) == [(0, 0)]
