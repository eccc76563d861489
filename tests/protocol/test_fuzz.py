"""Seeded fuzzing of the decoders, through a real server: never a crash, a hang or INTERNAL.

`--hypothesis-profile long` runs it for longer. The server's log is checked for tracebacks when it stops.
"""

import contextlib
import random
import socket
import threading

import grpc
import hypothesis
import numpy as np
import pytest
from google.protobuf.message import DecodeError

from support import control_flow
from support.graphs import const, graph, node, shape
from support.raw import PATIENCE, Raw, RawSocket, RawStream, ints, item, tensor
from support.servers import RunningServer
from support.shards import RunningShards
from tensorsession import errors
from tensorsession._protocol import frames, memory, protobuf
from tensorsession._protocol import messages as m
from tensorsession._protocol.methods import METHODS, SERVICE
from tensorsession._protocol.strings import varint
from tensorsession.v1.cluster_pb2 import MapOpRequest
from tensorsession.v1.graph_pb2 import GraphDef
from tensorsession.v1.session_pb2 import PutTensorRequest, RunRequest
from tensorsession.v1.staging_map_pb2 import MapRef
from tensorsession.v1.stream_pb2 import StreamRequest

METHODS_BY_FIELD = {protobuf.BINDINGS[method].request_field: method for method in METHODS[1:]}
ROUNDS = 8 * hypothesis.settings().max_examples
FAULTS = {errors.Internal.code, errors.Unknown.code, errors.Unavailable.code}
NUMBERS = [0, 1, 1, 2, 2, 3, 7, 20, 21, 64, 65, 255, 10**6, 2**31 - 1, 2**32 - 1, 2**40, 2**62, 2**63 - 1, 2**64 - 1]
NUMBERS += [-1, -2, -(2**31), -(2**63)]
WORDS = ["", "x", "y", "x:1", "^y", "a/b", "a", ":", "y:99999999999999999999", "\0", "\N{SNOWMAN}" * 3000, "Const"]
LAST = 2**64 - 2  # the id of the call that shows that the server has read all before it
TENSORS = [
    ints(1, 2, 3),
    tensor("FLOAT", 2, 2, float_val=[1, 2]),
    tensor("BOOL", 2, tensor_content=b"\0\1"),
    tensor("STRING", 2, tensor_content=b"\1\2abc"),
    tensor("STRING", 2, 1, string_val=[b"a"]),
    tensor("COMPLEX64", scomplex_val=[1, 2]),
    tensor("BFLOAT16", 2, 0, half_val=[1]),
]


@pytest.fixture(scope="module")
def target():
    running = RunningServer("--max-memory", "32MiB", "--max-run-time", "200ms")
    yield running.target
    running.stop()


@pytest.fixture
def raw(target):
    with Raw(target) as connected:
        yield connected


@pytest.fixture
def rng(request):
    return random.Random(request.node.name)


def mangled(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(data) + 1)
        replacement = rng.choice([rng.randbytes(1), rng.randbytes(1), b"", b"\xff" * 9 + b"\1", b"\0"])
        data[start : start + 1] = replacement
    return bytes(data)


def change_a_field(rng, message):
    """Most changes go to fields that are set, so that they get past the first check."""
    present = [field for field, _ in message.ListFields()]
    field = rng.choice(present if present and rng.random() < 0.8 else message.DESCRIPTOR.fields)
    value = getattr(message, field.name)
    if rng.random() < 0.08:
        message.ClearField(field.name)
    elif field.message_type is None:
        choices = {field.CPPTYPE_STRING: WORDS, field.CPPTYPE_BOOL: [True, False]}.get(field.cpp_type, NUMBERS)
        new = rng.choice(choices)
        new = new.encode() if field.type == field.TYPE_BYTES else new
        with contextlib.suppress(ValueError, OverflowError):  # it does not fit the field
            if not hasattr(value, "append"):
                setattr(message, field.name, new)
            elif value and rng.random() < 0.5:
                value[rng.randrange(len(value))] = new
            else:
                value.append(new)
    elif field.message_type.GetOptions().map_entry:
        chosen = value[rng.choice([*sorted(value), "T"])]
        if not isinstance(chosen, str):
            change_a_field(rng, chosen)
    elif hasattr(value, "add"):
        change_a_field(rng, rng.choice(value) if value and rng.random() < 0.9 else value.add())
    else:
        change_a_field(rng, value)


def mutant(rng, message):
    changed = type(message)()
    changed.CopyFrom(message)
    for _ in range(rng.randint(1, 3)):
        change_a_field(rng, changed)
    data = changed.SerializeToString(deterministic=True)
    return mangled(rng, data) if rng.random() < 0.15 else data


def with_field(message, name, data):
    """Serialized, with a field whose bytes need not be valid."""
    number = message.DESCRIPTOR.fields_by_name[name].number
    return message.SerializeToString() + varint(number << 3 | 2) + varint(len(data)) + data


def succeeds(raw, name, request):
    try:
        raw.channel.unary_unary(f"/{SERVICE}/{name}")(request, timeout=PATIENCE)
    except grpc.RpcError as failure:
        assert failure.code().value[0] not in FAULTS, (failure.details(), request)
        assert failure.details() != "Deadline Exceeded", request  # gRPC's words, and so a hang
        return False
    return True


def test_tensors(raw, rng):
    outcomes = set()
    for _ in range(ROUNDS // 20):
        session_id = raw.CreateSession().session_id
        for _ in range(20):
            request = with_field(PutTensorRequest(session_id=session_id), "tensor", mutant(rng, rng.choice(TENSORS)))
            outcomes.add(succeeds(raw, "PutTensor", request))
        raw.CloseSession(session_id=session_id)
    assert outcomes == {True, False}


def test_graphs(raw, rng):
    plain = graph(
        node("x", "Placeholder", dtype=np.uint8, shape=shape([None])),
        const("a", [3, 1], np.int32),
        node("b", "Reshape", "x", "a"),
        node("c", "Pack", "b", "b", axis=0, N=2),
        node("y", "Cast", "c", "^a", DstT=np.float32),
    )
    seeds = [GraphDef.FromString(each) for each in (plain, control_flow.summing_while())]
    seeds.append(GraphDef(node=control_flow.summing_frame()))
    outcomes = set()
    for _ in range(ROUNDS):
        seed = rng.choice(seeds)
        request = RunRequest(session_id=raw.CreateSession().session_id, fetches=[seed.node[-1].name])
        for each in seed.node:
            if each.op == "Placeholder":
                fed = ints(1, 2, 3) if seed is seeds[0] else tensor(each.attr["dtype"].type)
                request.feeds.add(name=each.name, tensor=fed)
        outcomes.add(succeeds(raw, "Run", with_field(request, "graph", mutant(rng, seed))))
        raw.CloseSession(session_id=request.session_id)
    assert outcomes == {True, False}


def valid_requests(raw, rng):
    """One for each call, on a new session that holds something of each kind."""
    nodes = [node("x", "Placeholder", dtype=np.uint8), node("y", "AddV2", "x", "x")]
    session_id = raw.CreateSession(graph={"node": nodes}).session_id
    ref, some = {"session_id": session_id}, rng.choice(TENSORS)
    raw.MapPutMany(map=ref, items=[item(some, key=key) for key in range(4)])
    known = {
        "session_id": session_id,
        "handle": raw.PutTensor(tensor=some, **ref).handle,
        "tensor_array": raw.TensorArrayCreate(dtype=some.dtype, size=2, dynamic_size=True, **ref).tensor_array,
        "take_id": raw.MapTake(map=ref, count=1).take_id,
        "map": ref,
        "item": item(some),
        "items": [item(some)],
        "stack": item(some),
        "count": 2,
        "key": 2,
        "tensor": some,
        "value": some,
        "dtype": some.dtype,
        "indices": [0, 1],
        "lengths": [1, 1],
        "size": 2,
        "feeds": [{"name": "x", "tensor": ints(1)}],
        "fetches": ["y"],
        "slices": [{"stop": 1}],
        "source": "g",
        "lease": {"seconds": 1},
        "give_back_after": {"seconds": 1},
        "outputs": [{"map": ref, "items": [item(some)]}],
        "give_back": [0],
        "field": "x",
        "buffer": {"name": "fuzzed", "capacity": 8, "sampler": "prioritized"},
    }
    for index in range(rng.choice([0, 2])):
        raw.TensorArrayWrite(tensor_array=known["tensor_array"], index=index, value=some, **ref)
    kinds = {name: protobuf.BINDINGS[method].request for name, method in METHODS_BY_FIELD.items()}
    requests = {
        name: kind(**{key: known[key] for key in kind.DESCRIPTOR.fields_by_name if key in known})
        for name, kind in kinds.items()
    }
    return session_id, requests


def stream_mutants(rng, requests, count):
    for call in range(1, count + 1):
        name = rng.choice(sorted(requests))
        if rng.random() < 0.8:
            body = mutant(rng, requests[name])
            with contextlib.suppress(DecodeError):  # which would end the stream, and waste the rest of the round
                requests[name].FromString(body)
                yield with_field(StreamRequest(id=call), name, body)
            continue
        put = {"map": requests["map_put"].map, "item": item(tensor("UINT8", 2000, payload=0))}
        start = StreamRequest(id=call, payload_sizes=[2000], map_put=put)
        for message in (start, StreamRequest(id=call, chunk=bytes(2000)), StreamRequest(id=call, cancel=True)):
            yield mutant(rng, message) if rng.random() < 0.3 else message.SerializeToString()


def converse(raw, messages):
    """The replies, up to the end of the stream if one of the messages is so wrong as to end it."""
    replies = []
    with RawStream(raw) as stream:
        for message in messages:
            stream.send_bytes(message)
        stream.send(id=LAST, get_server_info={})
        try:
            while (reply := stream.receive()).id != LAST:
                assert reply.error.code not in FAULTS, reply
                replies.append(reply)
        except grpc.RpcError as failure:
            assert failure.code() == grpc.StatusCode.INVALID_ARGUMENT, messages
    return replies


def end_session(raw, session_id):
    succeeds(raw, "CloseSession", RunRequest(session_id=session_id).SerializeToString())  # a mutant may have


def test_stream_messages(raw, rng):
    kinds = set()
    for _ in range(ROUNDS // 4):
        session_id, requests = valid_requests(raw, rng)
        kinds |= {reply.WhichOneof("body") for reply in converse(raw, list(stream_mutants(rng, requests, 25)))}
        end_session(raw, session_id)
    assert len(kinds) > len(METHODS_BY_FIELD) // 2


def test_calls_that_a_shard_passes_on(rng):
    cluster, kinds = RunningShards(2, "--max-memory", "32MiB", "--max-run-time", "200ms"), set()
    with contextlib.ExitStack() as stack:
        stack.callback(cluster.stop)
        home, other = (stack.enter_context(Raw(each.target)) for each in cluster.servers)
        for number in range(ROUNDS // 16):
            session_id, requests = valid_requests(home, rng)
            requests["map_op"].MergeFrom(MapOpRequest(action="Unstage", dtypes=["DT_UINT8"] * 2))
            ref = {"shared_name": f"map{number}", "partitioned": number % 2 == 0, "session_id": session_id}
            home.MapPutMany(map=ref, items=[item(rng.choice(TENSORS), key=key) for key in range(8)])
            for request in requests.values():
                if hasattr(request, "map"):
                    request.map.MergeFrom(MapRef(**ref))
            with RawStream(rng.choice([home, other])) as stream:
                for call, name in enumerate(rng.sample(sorted(requests), 20), start=1):
                    with contextlib.suppress(DecodeError):
                        body = requests[name].FromString(mutant(rng, requests[name]))
                        stream.send(id=call, **{name: body})
                        cancelling = threading.Timer(0.05, stream.send, kwargs={"id": call, "cancel": True})
                        cancelling.start()
                        while (reply := stream.receive()).id != call or reply.WhichOneof("body") == "chunk":
                            pass
                        cancelling.cancel()
                        assert reply.error.code not in FAULTS, (reply, body)
                        kinds.add(reply.WhichOneof("body"))
            end_session(home, session_id)
            home.MapDelete(map={"shared_name": ref["shared_name"]})
    assert len(kinds) > len(METHODS_BY_FIELD) // 2


def framed_mutants(rng, session_id, requests):
    """Mutants of the protobuf messages, which reach the handlers' odd corners, and then mutants of their frames."""
    codec = frames.FrameCodec()
    for number, name in enumerate(rng.sample(sorted(requests), 6), start=1):
        method = METHODS_BY_FIELD[name]
        with contextlib.suppress(DecodeError, errors.Error):
            proto = requests[name].FromString(mutant(rng, requests[name]))
            request = protobuf.read(method.request, proto, protobuf.Source(admit=refuse_if_large))
            yield codec.request(number, method, protobuf.read_envelope(method, proto), request)[0]
    size = rng.choice([100, 40_000, memory.FILE_BYTES])
    put = m.PutTensor(np.zeros(size, np.uint8))
    yield codec.request(7, METHODS_BY_FIELD["put_tensor"], m.Envelope(session_id), put)[0]
    for _ in range(3):
        kind, length = rng.choice([0, 1, 2, 3, 3, 3, 4, 4, 5]), rng.choice([0, 0, 50, 40_000, 2**21, 2**64 - 1])
        yield frames.HEADER.pack(kind, 0, 0, length, rng.choice([7, 7, 8])) + bytes(min(length, 40_000))


def refuse_if_large(size, strings=0):
    if size > 10**5:
        raise errors.ResourceExhausted()


def test_frames(raw, rng):
    kinds = set()
    for _ in range(ROUNDS // 2):
        session_id, requests = valid_requests(raw, rng)
        with RawSocket(raw) as framed:
            file = memory.new_file(memory.FILE_BYTES)
            list(memory.fill(file, memory.FILE_BYTES, []))
            with contextlib.suppress(ConnectionError):  # the server has hung up, as it may
                for frame in framed_mutants(rng, session_id, requests):
                    data = mangled(rng, frame) if rng.random() < 0.2 else frame
                    socket.send_fds(framed.socket, [data], [file.number] * rng.choice([0, 0, 0, 1, 2]))
            framed.socket.shutdown(socket.SHUT_WR)
            while (outcome := framed.receive()) is not None:
                assert getattr(outcome, "code", 0) not in FAULTS, outcome
                kinds.add(type(outcome))
        end_session(raw, session_id)
    assert len(kinds) > 15
