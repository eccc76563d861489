"""Tenants cannot see or name what is each other's."""

import secrets

import grpc
import numpy as np
import pytest

import tensorsession as ts
from support.access import TOKENS, bearer, channel_to, unary
from support.graphs import const, graph, node, shape
from tensorsession._protocol.methods import SERVICE
from tensorsession.v1 import session_pb2, staging_map_pb2, stream_pb2, tensorflow_master_pb2
from tensorsession.v1.listing_pb2 import ListResourcesRequest


@pytest.fixture(params=["local", "stream", "unary"])
def connect(request, guarded):
    return lambda tenant, **options: ts.connect(
        guarded.target, token=TOKENS[tenant], transport=request.param, **options
    )


@pytest.fixture
def ada(connect):
    with connect("ada") as session:
        yield session


@pytest.fixture
def bob(connect):
    with connect("bob") as session:
        yield session


@pytest.fixture
def name():
    return f"shared-{secrets.token_hex(4)}"


def variable(name):
    cell = node("v", "VariableV2", dtype=np.dtype("int64"), shape=shape(()), shared_name=name)
    return graph(cell, const("seven", 7, "int64"), node("init", "Assign", "v", "seven"), node("read", "Identity", "v"))


def test_a_session_can_be_joined_only_within_its_tenant(connect, ada):
    with connect("ada", session_id=ada.id) as joined:
        assert joined.get(ada.put(3)) == 3
    with pytest.raises(ts.errors.NotFound) as refusal:
        connect("bob", session_id=ada.id)
    assert refusal.value.reason == "UNKNOWN_SESSION"
    ada.close()
    with pytest.raises(ts.errors.NotFound) as refusal:  # nor does bob learn that it has ended
        connect("bob", session_id=ada.id)
    assert refusal.value.reason == "UNKNOWN_SESSION"


def test_a_handle_is_worthless_to_another_tenant(ada, bob):
    handle = ada.put(np.arange(3))
    for attempt in (bob.get, bob.put, bob.delete_session_tensor):
        with pytest.raises(ts.errors.InvalidArgument, match="names no tensor"):
            attempt(handle)
    assert ada.get(handle).tolist() == [0, 1, 2]


def test_maps_of_one_name_are_apart(ada, bob, name):
    hers = ada.staging_map(shared_name=name, capacity=1)
    hers.put(1, np.arange(2))
    assert name not in [found.shared_name for found in bob.stats().maps]
    assert not bob.map_clear(shared_name=name).found
    his = bob.staging_map(shared_name=name, capacity=5)
    with pytest.raises(ts.errors.DeadlineExceeded):
        his.pop(timeout=0)
    his.delete()
    assert hers.pop(timeout=0)[1].tolist() == [0, 1]


def test_variables_of_one_name_are_apart(connect, ada, bob, name):
    for session in (ada, bob):
        session.extend(variable(name))
    ada.run([], targets=["init"])
    with pytest.raises(ts.errors.FailedPrecondition, match="uninitialized"):
        bob.run(["read"])
    with connect("ada") as second:
        second.extend(variable(name))
        assert second.run(["read"]).outputs == [7]


def test_listings_and_stats_hold_only_the_callers_own(guarded, ada, bob):
    with ada.put(np.zeros(1000)):
        listing = unary(guarded, ListResourcesRequest(tensors=True), TOKENS["bob"])
        assert (listing.tenant, [each.label for each in listing.sessions]) == ("bob", [bob.id[-8:]])
        assert (listing.handle_count, bob.stats().held_bytes, bob.stats().sessions) == (0, 0, 1)


def over_stream(server, request, token):
    with channel_to(server) as channel:
        stream = channel.stream_stream(f"/{SERVICE}/Stream", None, stream_pb2.StreamResponse.FromString)
        sent = stream_pb2.StreamRequest(id=1, create_session=request).SerializeToString()
        (reply,) = stream(iter([sent]), metadata=bearer(token))
        return reply.create_session


@pytest.mark.parametrize("send", [unary, over_stream])
def test_a_call_id_does_not_fetch_another_tenants_kept_reply(guarded, name, send):
    request = session_pb2.CreateSessionRequest(call_id={"client": name, "sequence": 1})
    hers, again, his = (send(guarded, request, TOKENS[tenant]).session_id for tenant in ("ada", "ada", "bob"))
    assert hers == again != his
    for tenant, session_id in (("ada", hers), ("bob", his)):
        unary(guarded, session_pb2.CloseSessionRequest(session_id=session_id), TOKENS[tenant])


def test_a_stream_client_cannot_be_named_or_displaced_by_another_tenant(guarded, ada, bob, name):
    hers, client = ada.staging_map(shared_name=name), ada._client.endpoint.group
    hers.put(1, np.arange(2))
    with hers.take():  # its commit would fail if the stream had been displaced
        request = staging_map_pb2.MapTakeRequest(map={"session_id": bob.id}, count=1, client=client)
        with pytest.raises(grpc.RpcError, match="names no open Stream"):
            unary(guarded, request, TOKENS["bob"])
        hello = stream_pb2.StreamRequest(hello={"client": client}).SerializeToString()
        with channel_to(guarded) as channel:
            stream = channel.stream_stream(f"/{SERVICE}/Stream")
            assert len(list(stream(iter([hello]), metadata=bearer(TOKENS["bob"])))) == 1
    assert hers.stats().total_popped == 1


def test_each_tenant_has_its_own_offer_of_the_framed_socket(guarded):
    request = session_pb2.GetServerInfoRequest(direct=True)
    hers, his = (unary(guarded, request, token).direct for token in TOKENS.values())
    assert hers and his and hers != his


def test_tensorflows_protocol_keeps_tenants_apart(guarded, name):
    with ts.connect(guarded.target, token=TOKENS["ada"]) as ada, channel_to(guarded) as channel:
        ada.extend(variable(name))
        ada.run([], targets=["init"])

        def as_bob(method, request):
            call = channel.unary_unary(f"/tensorflow.MasterService/{method}")
            return call(request.SerializeToString(), metadata=bearer(TOKENS["bob"]))

        with pytest.raises(grpc.RpcError, match="no session with this id"):
            as_bob("RunStep", tensorflow_master_pb2.MasterRunStepRequest(session_handle=ada.id, fetch=["read:0"]))
        as_bob("Reset", tensorflow_master_pb2.MasterResetRequest())
        assert ada.run(["read"]).outputs == [7]
