"""Session handles as DT_RESOURCE tensors, which is how TensorFlow's client feeds them."""

from __future__ import annotations

from google.protobuf.message import DecodeError

from tensorsession._codec import header, split_strings
from tensorsession._dtypes import RESOURCE, Array, dtype_name
from tensorsession.errors import InvalidArgument
from tensorsession.v1 import tensor_pb2 as pb
from tensorsession_server.state.handles import HandleResource
from tensorsession_server.state.values import DEVICE

DT_RESOURCE = pb.DT_RESOURCE
_CONTAINER = "TensorHandle"


def decode_handle(proto: pb.TensorProto) -> str:
    resources = list(proto.resource_handle_val)
    if content := proto.tensor_content:
        try:
            resources = [pb.ResourceHandleProto.FromString(split_strings(memoryview(content), 1)[0])]
        except DecodeError:
            resources = []
    if len(resources) != 1 or resources[0].container != _CONTAINER:
        raise InvalidArgument(f"the only resource that can be fed is one session handle, in container {_CONTAINER}")
    return resources[0].name


def encode(tensor: Array, proto: pb.TensorProto) -> None:
    thing = tensor.item()[0] if tensor.dtype == RESOURCE and tensor.size == 1 else None
    if not isinstance(thing, HandleResource):
        raise InvalidArgument(f"a {dtype_name(tensor.dtype)} cannot be fetched; fetch an op that reads it")
    proto.MergeFromString(header(RESOURCE, ()))
    proto.resource_handle_val.add(device=DEVICE, container=_CONTAINER, name=thing.handle)
