"""A stranger's view of a server: the generated stubs, the stream's messages and the lane's frames, with no client."""

import queue
import socket

import grpc
import pytest
from google.protobuf.message_factory import GetMessageClass
from google.rpc import error_details_pb2
from grpc_status import rpc_status

from tensorsession._wire import lane
from tensorsession._wire.methods import SERVICE
from tensorsession.v1 import service_pb2, tensor_pb2
from tensorsession.v1.service_pb2_grpc import SessionServiceStub
from tensorsession.v1.stream_pb2 import StreamRequest, StreamResponse

PATIENCE = 30  # seconds, after which a silent server has hung
CALLS = service_pb2.DESCRIPTOR.services_by_name["SessionService"].methods_by_name


def tensor(dtype, *sizes, **fields):
    shape = {"dim": [{"size": size} for size in sizes]}
    return tensor_pb2.TensorProto(
        dtype=f"DT_{dtype}" if isinstance(dtype, str) else dtype, tensor_shape=shape, **fields
    )


def ints(*values):
    return tensor("UINT8", len(values), tensor_content=bytes(values))


def item(proto, **fields):
    return {"fields": [{"tensor": proto}], **fields}


def request_for(name, **fields):
    return GetMessageClass(CALLS[name].input_type)(**fields)


def status_of(failure):
    """The name of a failed call's status, and its reason."""
    info = error_details_pb2.ErrorInfo()
    rpc_status.from_call(failure).details[0].Unpack(info)
    return failure.code().name, info.reason


class Raw:
    """`raw.MapPut(map=...)` is a unary call."""

    def __init__(self, target):
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        self.channel = grpc.insecure_channel(target, [*options, ("grpc.max_receive_message_length", -1)])
        self.stub = SessionServiceStub(self.channel)

    def __getattr__(self, name):
        return lambda **fields: getattr(self.stub, name)(request_for(name, **fields), timeout=PATIENCE)

    def start(self, name, **fields):
        return getattr(self.stub, name).future(request_for(name, **fields))

    def refused(self, name, **fields):
        with pytest.raises(grpc.RpcError) as caught:
            getattr(self, name)(**fields)
        return caught.value

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()


class _Talker:
    def send(self, **fields):
        self.send_bytes(StreamRequest(**fields).SerializeToString())

    def ask(self, **fields):
        self.send(**fields)
        return self.receive()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class RawStream(_Talker):
    def __init__(self, raw):
        self._outgoing = queue.SimpleQueue()
        self.send_bytes = self._outgoing.put
        method = raw.channel.stream_stream(f"/{SERVICE}/Stream", None, StreamResponse.FromString)
        self.replies = method(iter(self._outgoing.get, None), timeout=3 * PATIENCE)

    def receive(self):
        return next(self.replies)

    def finish(self):
        """Says that no more will be sent."""
        self._outgoing.put(None)

    def close(self):
        self.replies.cancel()
        self.finish()


class RawLane(_Talker):
    """On the lane that the server of `raw` offers. `wrong` replaces parts of the offer."""

    def __init__(self, raw, **wrong):
        offer = lane.Offer.decode(raw.GetServerInfo(local_lane=True).local_lane)
        if offer is None:
            pytest.skip("this system has no local lane")
        offer = offer._replace(**wrong)
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(PATIENCE)
        self.socket.connect(offer.address)
        self.socket.sendall(offer.ticket)
        self.proved = self.read(lane.SECRET_BYTES) == offer.proof
        if self.proved:
            self.socket.sendall(offer.secret)

    def send_bytes(self, message):
        self.socket.sendall(lane.framed(message))

    def send_file(self, call, descriptor):
        socket.send_fds(self.socket, [lane.HEADER.pack(lane.FILE, 0, call)], [descriptor])

    def read(self, size):
        """Short if the server has hung up."""
        data = b""
        try:
            while len(data) < size and (more := self.socket.recv(size - len(data))):
                data += more
        except ConnectionResetError:
            pass
        return data

    def receive(self):
        """The next message, past any payloads. None if the server has hung up."""
        while header := self.read(lane.HEADER.size):
            kind, length, _ = lane.HEADER.unpack(header)
            body = self.read(length)
            if kind == lane.MESSAGE:
                return StreamResponse.FromString(body)
        return None

    def close(self):
        self.socket.close()
