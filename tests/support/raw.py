"""A stranger's view of a server: the generated stubs, the stream's messages and the framed socket's, with no client."""

import queue
import select
import socket

import grpc
import msgspec
import pytest
from google.protobuf.message_factory import GetMessageClass
from google.rpc import error_details_pb2
from grpc_status import rpc_status

from tensorsession._protocol import frames
from tensorsession._protocol import messages as m
from tensorsession._protocol.address import Address
from tensorsession._protocol.methods import MAX_MESSAGE_BYTES, METHOD_OF, SERVICE
from tensorsession._protocol.sockets import FramedSocket
from tensorsession._transport.link import Replies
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


def request_for(name, /, **fields):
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
        self.host = Address.parse(target).host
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


class RawSocket(_Talker):
    """On the framed socket that the server of `raw` offers. `wrong` replaces parts of the offer."""

    def __init__(self, raw, *, local=True, **wrong):
        offer = msgspec.structs.replace(frames.Offer.decode(raw.GetServerInfo(direct=True).direct), **wrong)
        if local and not offer.local_address:
            pytest.skip("this system has no local socket")
        self.socket = socket.socket(socket.AF_UNIX if local else socket.AF_INET)
        self.socket.settimeout(PATIENCE)
        self.socket.connect(offer.local_address if local else (raw.host, offer.port))
        self.socket.sendall(offer.ticket)
        self.proved = self.socket.recv(frames.SECRET_BYTES, socket.MSG_WAITALL) == offer.proof
        if self.proved:
            self.socket.sendall(offer.secret)
        self.codec, self._outcomes = frames.FrameCodec(), []
        replies = Replies(self.codec, lambda *outcome: self._outcomes.append(outcome))
        self._framed = FramedSocket(self.socket, replies, MAX_MESSAGE_BYTES, local=local)
        self.socket.settimeout(PATIENCE)

    def send(self, number, request, session_id=""):
        """Sends the message, and none of its payloads."""
        self.socket.sendall(self.codec.request(number, METHOD_OF[type(request)], m.Envelope(session_id), request)[0])

    def send_file(self, number, descriptor):
        socket.send_fds(self.socket, [frames.HEADER.pack(frames.FILE, 0, 0, 0, number)], [descriptor])

    def receive(self):
        """The next response or error. None if the server has hung up."""
        try:
            while not self._outcomes:
                assert select.select([self.socket], [], [], PATIENCE)[0], "the server is silent"
                self._framed.read()
        except frames.FrameError:
            return None
        return self._outcomes.pop(0)[1]

    def close(self):
        self.socket.close()
