"""What the stock client never sends on purpose, by raw gRPC."""

import grpc
import numpy as np
import pytest

import tensorsession as ts
from support.graphs import const, graph, node
from tensorsession._protocol.tensors import decode_tensor, encode_tensor
from tensorsession.v1 import tensorflow_master_pb2 as pb
from tensorsession.v1.graph_pb2 import GraphDef

INT32 = np.dtype("int32")
COUNTER = graph(
    const("zero", 0, INT32),
    const("one", 1, INT32),
    node("count", "VariableV2", dtype=INT32),
    node("start", "Assign", "count", "zero", validate_shape=False),
    node("advance", "AssignAdd", "count", "one"),
    node("keep", "GetSessionHandle", "one"),
    node("name", "Placeholder", dtype=np.dtype(object)),
    node("read", "GetSessionTensor", "name", dtype=INT32),
)


@pytest.fixture
def master(server):
    """Calls a method in a new session, whose id is `master.session`."""
    with grpc.insecure_channel(server.target, [("grpc.enable_http_proxy", 0)]) as channel:

        def call(method, **fields):
            if method != "CreateSession":
                fields.setdefault("session_handle", call.session)
            request = getattr(pb, f"Master{method}Request")(**fields).SerializeToString()
            reply = channel.unary_unary(f"/tensorflow.MasterService/{method}")(request, timeout=30)
            return getattr(pb, f"Master{method}Response").FromString(reply)

        call.session = call("CreateSession", graph_def=GraphDef.FromString(COUNTER)).session_handle
        call("RunStep", target=["start"])
        yield call


def fetched(response):
    return decode_tensor(response.tensor[0].tensor).item()


def status_of(call, *arguments, **fields):
    with pytest.raises(grpc.RpcError) as raised:
        call(*arguments, **fields)
    return raised.value.code().name


def test_a_request_sent_again_is_not_run_twice(master):
    assert fetched(master("RunStep", fetch=["advance:0"], request_id=7)) == 1
    handle = master("MakeCallable", options={"target": ["advance"]}, request_id=8).handle
    master("RunCallable", handle=handle, request_id=9)

    assert status_of(master, "RunStep", fetch=["advance:0"], request_id=7) == "ABORTED"
    assert master("RunStep", fetch=["advance:0"], request_id=7, store_errors_in_response_body=True).status_code == 10
    assert status_of(master, "RunCallable", handle=handle, request_id=9) == "ABORTED"
    assert fetched(master("RunStep", fetch=["count:0"])) == 2


def test_requests_with_no_id_all_run(master):
    assert [fetched(master("RunStep", fetch=["advance:0"])) for _ in range(2)] == [1, 2]


def test_an_extension_of_an_old_version_is_refused(master):
    first, second = (GraphDef(node=[const(name, 1)]) for name in "ab")
    version = master("ExtendSession", graph_def=first).new_graph_version

    assert status_of(master, "ExtendSession", graph_def=second) == "FAILED_PRECONDITION"
    master("ExtendSession", graph_def=second, current_graph_version=version)
    assert fetched(master("RunStep", fetch=["b:0"])) == 1


def test_a_callable_is_traced(master):  # the stock client drops a callable's metadata
    handle = master("MakeCallable", options={"fetch": ["advance:0"], "run_options": {"trace_level": 3}}).handle

    trace = ts.RunMetadata.parse(master("RunCallable", handle=handle).metadata)

    assert "advance" in [entry.name for entry in trace.nodes]


def test_a_released_callable_is_gone(master):
    handle = master("MakeCallable", options={"fetch": ["one:0"]}).handle
    master("ReleaseCallable", handle=handle)

    assert status_of(master, "RunCallable", handle=handle) == "INVALID_ARGUMENT"


def test_a_closed_or_unknown_session_is_aborted(master):
    master("CloseSession")

    assert status_of(master, "RunStep", fetch=["one:0"]) == "ABORTED"
    assert status_of(master, "ListDevices", session_handle="nobody") == "ABORTED"


def test_our_client_joins_the_session_and_shares_its_handles(master, server):
    with ts.connect(server.target, session_id=master.session) as joined:
        theirs = fetched(master("RunStep", fetch=["keep:0"])).decode()
        assert joined.get(joined.handle(theirs)) == 1

        feed = pb.MasterRunStepRequest().feed.add(name="name:0")
        encode_tensor(np.array(joined.put(np.int32(5)).export().encode(), object), feed.tensor, None)
        assert fetched(master("RunStep", feed=[feed], fetch=["read:0"])) == 5
