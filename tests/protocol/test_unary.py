"""Plain unary calls, as a stranger makes them with the generated stubs."""

import json

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from support.graphs import const, node, shape
from support.proxy import Proxy
from support.raw import CALLS, PATIENCE, Raw, ints, item, status_of, tensor
from tensorsession._protocol.dtypes import BFLOAT16
from tensorsession._protocol.methods import SERVICE

JOBS = {"shared_name": "jobs"}


def test_every_call_works_unary_with_no_graph(raw):
    made = set()

    def call(name, **fields):
        made.add(name)
        reply = getattr(raw, name)(**fields)
        assert reply.epoch == raw.GetServerInfo().epoch
        return reply

    assert call("GetServerInfo").version
    own = {"session_id": call("CreateSession", lease={"seconds": 90}).session_id}
    assert call("RenewSession", **own).lease.seconds == 90
    handle = call("PutTensor", tensor=ints(1, 2, 3), **own).handle
    assert call("GetTensor", handle=handle, slices=[{"start": 1}], **own).tensor == ints(2, 3)
    assert call("GetStats", **own).session.held_bytes == 3
    call("DeleteSessionTensor", handle=handle, **own)

    array = {
        "tensor_array": call("TensorArrayCreate", dtype="DT_UINT8", size=3, clear_after_read=False, **own).tensor_array,
        **own,
    }
    call("TensorArrayWrite", index=0, value=ints(7), **array)
    call("TensorArrayScatter", indices=[2, 1], value=tensor("UINT8", 2, 1, int_val=[9, 8]), **array)
    assert call("TensorArraySize", **array).size == 3
    assert call("TensorArrayRead", index=1, **array).value == ints(8)
    assert call("TensorArrayStack", **array).value == tensor("UINT8", 3, 1, tensor_content=b"\7\10\11")
    assert call("TensorArrayGather", indices=[2], **array).value == tensor("UINT8", 1, 1, tensor_content=b"\11")
    assert call("TensorArrayConcat", **array).value == ints(7, 8, 9)
    assert call("TensorArrayGradient", source="g", **array).tensor_array != array["tensor_array"]
    call("TensorArrayClose", **array)
    array["tensor_array"] = raw.TensorArrayCreate(dtype="DT_UINT8", size=2, **own).tensor_array
    call("TensorArraySplit", lengths=[1, 2], value=ints(4, 5, 6), **array)
    assert raw.TensorArrayRead(index=1, **array).value == ints(5, 6)

    assert call("MapPut", map=JOBS, item=item(ints(1), key=1)).key == 1
    assert call("MapPutMany", map=JOBS, items=[item(ints(key), key=key) for key in (2, 3, 4, 5)]).keys == [2, 3, 4, 5]
    assert call("MapPeek", map=JOBS, key=3).item.fields[0].tensor == ints(3)
    assert [each.key for each in call("MapPeekMany", map=JOBS, keys=[4, 2]).items] == [4, 2]
    assert [call("MapKeys", map=JOBS, limit=2).keys, raw.MapKeys(map=JOBS, among=[5, 9, 1]).keys] == [[1, 2], [5, 1]]
    assert call("MapPop", map=JOBS).item.key == 1
    assert [each.key for each in call("MapPopMany", map=JOBS, count=2).items] == [2, 3]
    call("MapGiveBack", take_id=call("MapTake", map=JOBS | own, count=2).take_id, **own)
    call("MapRenewTake", take_id=(take_id := raw.MapTake(map=JOBS | own, count=1).take_id), **own)
    call("MapCommit", take_id=take_id, **own)
    assert call("MapDropBelow", map=JOBS, field="version", value=tensor("INT32")).dropped_items == 0
    assert "jobs" in str(call("ListResources"))
    call("MapClose", map=JOBS)
    stats = call("MapStats", map=JOBS).stats
    assert (stats.size, stats.total_popped, stats.closed) == (1, 4, True)
    assert call("MapClear", map=JOBS).dropped_items == 1
    assert call("MapDelete", map=JOBS).found

    replay = {"buffer": {"name": "replay", "sampler": "max_priority"}}
    keys = call("ReplayAdd", stack=item(ints(4, 5, 6)), priorities=[1, 2, 3], **replay).keys
    call("ReplaySetPriorities", keys=keys[:1], priorities=[9], **replay)
    assert call("ReplaySample", count=2, **replay).stack.fields[0].tensor == ints(4, 6)
    call("ReplayClose", **replay)
    assert call("ReplayStats", **replay).stats.closed
    assert call("ReplayClear", **replay).dropped_items == 3
    assert call("ReplayDelete", **replay).found

    call("ExtendSession", graph={"node": [const("c", [4], np.uint8)]}, **own)
    assert call("Run", fetches=["c"], **own).outputs[:] == [ints(4)]
    assert status_of(raw.refused("Snapshot")) == ("FAILED_PRECONDITION", "NO_STATE_DIR")
    call("CloseSession", **own)
    # tests/models makes the calls on models, which need an extra.
    assert set(CALLS) - made == {"LoadModel", "ModelStats", "Snapshot", "Stream", "UnloadModel", "UpdateModel"}


def test_health_and_reflection_answer(raw):
    for service in ("", SERVICE):
        reply = health_pb2_grpc.HealthStub(raw.channel).Check(health_pb2.HealthCheckRequest(service=service))
        assert reply.status == reply.SERVING
    database = ProtoReflectionDescriptorDatabase(raw.channel)
    assert SERVICE in database.get_services()
    assert {method.name for method in database.FindFileContainingSymbol(SERVICE).service[0].method} == set(CALLS)


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        (tensor("FLOAT", 4, float_val=[1, 2]), np.float32([1, 2, 2, 2])),
        (tensor("DOUBLE", 2), np.float64([0, 0])),
        (tensor("INT32", 2, int_val=[1, 2, 3]), np.int32([1, 2])),
        (tensor("INT8", int_val=[300]), np.int8(44)),
        (tensor("UINT16", 1, int_val=[65535]), np.uint16([65535])),
        (tensor("INT64", 1, int64_val=[-(2**63)]), np.int64([-(2**63)])),
        (tensor("UINT32", 1, uint32_val=[2**32 - 1]), np.uint32([2**32 - 1])),
        (tensor("UINT64", 1, uint64_val=[2**64 - 1]), np.uint64([2**64 - 1])),
        (tensor("BOOL", 3, bool_val=[False, True]), np.array([False, True, True])),
        (tensor("HALF", 2, half_val=[0x3C00, 0xC000]), np.float16([1, -2])),
        (tensor("BFLOAT16", 2, half_val=[0x3F80]), np.ones(2, BFLOAT16)),
        (tensor("COMPLEX64", 2, scomplex_val=[1, 2]), np.complex64([1 + 2j, 1 + 2j])),
        (tensor("COMPLEX128", dcomplex_val=[1, -2]), np.complex128(1 - 2j)),
        (tensor("UINT8", 1, int_val=[5], tensor_content=b"\6"), np.uint8([6])),
        (tensor("STRING", 3, string_val=[b"a", b"b\0"]), [b"a", b"b\0", b"b\0"]),
        (tensor("STRING", 2, tensor_content=b"\1\2abc"), [b"a", b"bc"]),
        (tensor("STRING", 2), [b"", b""]),
    ],
)
def test_typed_values_are_read_as_tensorflow_writes_them(raw, session_id, sent, expected):
    handle = raw.PutTensor(session_id=session_id, tensor=sent).handle
    held = raw.GetTensor(session_id=session_id, handle=handle).tensor
    assert (held.dtype, held.tensor_shape.dim) == (sent.dtype, sent.tensor_shape.dim)
    if isinstance(expected, list):
        assert held.string_val == expected
    else:
        assert held.tensor_content == expected.tobytes()


@pytest.mark.parametrize(
    ("sent", "status", "cause"),
    [
        (tensor("FLOAT", 2, tensor_content=b"12345"), "INVALID_ARGUMENT", "needs 8 bytes"),
        (tensor("FLOAT", -1), "INVALID_ARGUMENT", "negative"),
        (tensor("FLOAT", *[1] * 65), "INVALID_ARGUMENT", "65 dimensions"),
        (tensor("FLOAT", 0, 2**62, 2**62), "INVALID_ARGUMENT", "too large"),
        (tensor("FLOAT", 1, double_val=[1]), "INVALID_ARGUMENT", "float_val"),
        (tensor("FLOAT", 1, payload=0), "INVALID_ARGUMENT", "payload"),
        (tensor("BOOL", 1, tensor_content=b"\2"), "INVALID_ARGUMENT", "0 or 1"),
        (tensor("COMPLEX64", 1, scomplex_val=[1]), "INVALID_ARGUMENT", "pairs"),
        (tensor("STRING", 2, tensor_content=b"\1\5abc"), "INVALID_ARGUMENT", "lengths"),
        (tensor("QINT8", 1), "INVALID_ARGUMENT", "DT_QINT8"),
        (tensor("VARIANT", 1), "INVALID_ARGUMENT", "variant"),
        (tensor(99, 1), "INVALID_ARGUMENT", "99"),
        (tensor("FLOAT", 2**45, float_val=[1]), "RESOURCE_EXHAUSTED", "--max-memory"),
    ],
)
def test_a_bad_tensor_is_refused_with_its_cause_and_nothing_is_held(raw, session_id, sent, status, cause):
    for failure in (
        raw.refused("PutTensor", session_id=session_id, tensor=sent),
        raw.refused("MapPut", map=JOBS, item=item(sent)),
    ):
        assert failure.code().name == status
        assert cause in failure.details()
    stats = raw.GetStats(session_id=session_id)
    assert (stats.session.handles, len(stats.maps)) == (0, 0)


@pytest.mark.parametrize(
    ("name", "fields", "status", "cause"),
    [
        ("GetTensor", {}, "INVALID_ARGUMENT", "session_id"),
        ("GetTensor", {"session_id": "nobody"}, "NOT_FOUND", "no session"),
        ("CreateSession", {"lease": {"seconds": 0}}, "INVALID_ARGUMENT", "lease"),
        ("CreateSession", {"graph": {"node": [node("twin", "NoOp")] * 2}}, "INVALID_ARGUMENT", "twin"),
        ("MapPop", {}, "INVALID_ARGUMENT", "shared_name"),
        ("MapPop", {"map": JOBS, "timeout": {"seconds": -1}}, "INVALID_ARGUMENT", "negative"),
        ("MapPop", {"map": JOBS, "timeout": {}}, "DEADLINE_EXCEEDED", "jobs"),
        ("MapPeek", {"map": JOBS}, "INVALID_ARGUMENT", "key"),
        ("MapPopMany", {"map": JOBS}, "INVALID_ARGUMENT", "count"),
        ("MapPut", {"map": JOBS}, "INVALID_ARGUMENT", "field"),
        ("MapPut", {"map": JOBS, "item": item(ints(1), form="ITEM_FORM_DICT")}, "INVALID_ARGUMENT", "name"),
        ("MapPut", {"map": JOBS | {"memory_limit": 1}, "item": item(ints(1, 2))}, "RESOURCE_EXHAUSTED", "limit"),
        ("MapPut", {"map": JOBS, "item": item(ints(1)), "call_id": {}}, "INVALID_ARGUMENT", "call_id"),
    ],
)
def test_a_bad_request_gets_its_status_and_cause(raw, name, fields, status, cause):
    failure = raw.refused(name, **fields)
    assert failure.code().name == status
    assert cause in failure.details()


def test_bytes_that_are_no_request_are_refused(raw):
    with pytest.raises(grpc.RpcError) as caught:
        raw.channel.unary_unary(f"/{SERVICE}/Run")(b"\x0a\x7fcut", timeout=PATIENCE)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert "RunRequest" in caught.value.details()


def test_the_longest_lease_that_can_be_written_is_granted(raw):
    reply = raw.CreateSession(lease={"seconds": 2**63 - 1})
    assert reply.lease.seconds > 1000 * 365 * 86400
    raw.CloseSession(session_id=reply.session_id)


def test_an_item_of_very_many_nested_fields_does_not_stall_the_server(raw):
    names = [f"a/b/c/d/{number}" for number in range(60_000)]
    fields = [{"name": name, "tensor": ints(1)} for name in names]
    raw.MapPut(map=JOBS, item={"key": 1, "fields": fields}, all_fields=names)
    assert raw.MapStats(map=JOBS).stats.held_bytes == len(names)


@pytest.mark.parametrize("letter", ["x", "\N{SNOWMAN}", "%\n"])
def test_an_error_about_long_text_keeps_its_status(raw, session_id, letter):
    text = letter * 100_000
    failures = {
        "NOT_FOUND": raw.refused("Run", session_id=session_id, fetches=[text]),
        "INVALID_ARGUMENT": raw.refused("GetTensor", session_id=session_id, handle=text),
    }
    for status, failure in failures.items():
        assert status_of(failure)[0] == status
        assert 0 < len(failure.details()) < 2000


@pytest.mark.parametrize(("name", "fields"), [("MapPop", {}), ("MapPopMany", {"count": 1}), ("MapTake", {"count": 1})])
def test_an_item_too_large_for_the_reply_stays_in_its_map(raw, session_id, name, fields):
    ref = JOBS | {"session_id": session_id}
    raw.MapPut(map=ref, item=item(tensor("UINT8", 5 * 2**20, int_val=[1])))
    for limit in (0, 5 * 2**20):  # by default, that of a stock channel
        failure = raw.refused(name, map=ref, max_reply_bytes=limit, **fields)
        assert status_of(failure) == ("RESOURCE_EXHAUSTED", "MESSAGE_LIMIT")
        assert raw.MapStats(map=ref).stats.size == 1
    assert getattr(raw, name)(map=ref, max_reply_bytes=6 * 2**20, **fields).ByteSize() > 5 * 2**20


def test_a_burst_of_blocked_calls_is_all_served(raw, wait_until):
    pops = [raw.start("MapPop", map=JOBS) for _ in range(3000)]
    wait_until(lambda: raw.MapStats(map=JOBS).stats.waiting_consumers == len(pops))
    raw.MapPutMany(map=JOBS, items=[item(ints(1), key=key) for key in range(len(pops))])
    assert sorted(pop.result(PATIENCE).item.key for pop in pops) == list(range(len(pops)))


def test_a_cancelled_unary_pop_takes_nothing(raw, wait_until):
    pop = raw.start("MapPop", map=JOBS)
    wait_until(lambda: raw.GetStats().waiters == 1)
    pop.cancel()
    wait_until(lambda: raw.GetStats().waiters == 0)
    raw.MapPut(map=JOBS, item=item(ints(1)))
    assert raw.MapStats(map=JOBS).stats.size == 1


def test_a_client_that_leaves_during_its_reply_is_no_fault_in_the_log(start_server, wait_until):
    server = start_server()
    with Raw(server.target) as raw, Proxy(server.target) as proxy, Raw(proxy.target) as leaver:
        raw.MapPut(map=JOBS, item=item(tensor("UINT8", 2**25)))
        leaver.GetStats()
        proxy.swallow_replies = True  # so that flow control stops the reply half way
        pop = leaver.start("MapPop", map=JOBS, max_reply_bytes=2**26)
        wait_until(lambda: raw.MapStats(map=JOBS).stats.total_popped)
        proxy.cut()
        assert pop.exception(PATIENCE).code() == grpc.StatusCode.UNAVAILABLE
    server.process.terminate()
    server.process.wait()
    assert "ERROR" not in server.log()


@pytest.mark.parametrize(
    "slip",
    [
        {"fetches": ["nothing"]},
        {"feeds": []},
        {"keep": [1]},
        {"feeds": [{"name": "x", "tensor": tensor("UINT8", 2, tensor_content=b"\1")}]},
        {"feeds": [{"name": "x", "tensor": tensor("FLOAT", 2)}]},
        {"feeds": [{"name": "x", "tensor": ints(1, 2, 3)}]},
    ],
    ids=["unknown fetch", "no feed", "bad keep", "malformed feed", "feed's dtype", "feed's shape"],
)
def test_a_run_refused_by_its_checks_leaves_none_of_its_nodes(raw, session_id, slip):
    def run_of(op):
        nodes = [node("x", "Placeholder", dtype=np.uint8, shape=shape([2])), node("y", op, "x", "x")]
        feeds = [{"name": "x", "tensor": ints(3, 4)}]
        return {"session_id": session_id, "graph": {"node": nodes}, "fetches": ["y"], "feeds": feeds}

    assert raw.refused("Run", **run_of("AddV2") | slip).code().name in ("INVALID_ARGUMENT", "NOT_FOUND")
    assert raw.GetStats(session_id=session_id).session.graph_nodes == 0
    assert raw.Run(**run_of("Mul")).outputs[:] == [ints(9, 16)]


def test_a_nest_is_named_tensors_and_a_structure(raw, session):
    staging = session.staging_map(shared_name="jobs", python_types=True)
    staging.put(1, {"obs": (np.uint8([1]), np.uint8([2])), 7: "x", "next": None})
    got = raw.MapPop(map=JOBS).item
    assert [field.name for field in got.fields] == ["obs/0", "obs/1", "7"]
    nest = {"type": "dict", "keys": ["obs", 7, "next"], "values": [{"type": "tuple", "values": [0, 1]}, 2, None]}
    assert json.loads(got.structure) == {"nest": nest, "python": ["tensor", "tensor", "str"]}

    got.structure = json.dumps({"nest": {"type": "list", "values": [2, 1, 0]}, "python": ["str", "int", "bytes"]})
    raw.MapPut(map=JOBS, item=got)
    assert repr(staging.pop()[1]) == repr([b"x", np.uint8([2]), np.uint8([1])])  # hints that do not fit are ignored


@pytest.mark.parametrize(
    "structure",
    [
        "{",
        '{"nest": 1}',
        '{"nest": {"type": "set"}}',
        '{"nest": {"type": "list", "values": [0, 0]}}',
        '{"nest": {"type": "dict", "values": [0]}}',
        '{"nest": {"type": "dataclass", "keys": [1], "values": [0]}}',
        '{"python": ["int", "int"]}',
        pytest.param('{"nest": ' + '{"type": "list", "values": [' * 65 + "0" + "]}" * 65 + "}", id="deep"),
        pytest.param('{"nest": ' + '{"type": "list", "values": [' * 100_000, id="very deep"),
    ],
)
def test_a_structure_that_no_reader_could_use_is_refused(raw, structure):
    failure = raw.refused("MapPut", map=JOBS, item=item(ints(1), structure=structure))
    assert status_of(failure)[0] == "INVALID_ARGUMENT" and "structure" in failure.details()


def test_a_padded_stack_comes_out_and_goes_in(raw):
    raw.MapPutMany(map=JOBS, items=[item(ints(1)), item(ints(2, 3))])
    assert status_of(raw.refused("MapPopMany", map=JOBS, count=2, as_stack=True))[1] == "BATCH_MISMATCH"
    stack = raw.MapPopMany(
        map=JOBS, count=9, min_count=1, linger={}, as_stack=True, pad=tensor("INT32", int_val=[7])
    ).stack
    assert (stack.keys, stack.lengths) == ([0, 1], [1, 2])
    assert stack.fields[0].tensor == tensor("UINT8", 2, 2, tensor_content=bytes([1, 7, 2, 3]))
    raw.MapPutMany(map=JOBS, stack=stack)
    assert raw.MapPop(map=JOBS).item.fields[0].tensor == ints(1)
