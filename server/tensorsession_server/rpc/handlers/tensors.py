"""Tensors held by handle."""

from __future__ import annotations

from collections.abc import Sequence

from tensorsession._dtypes import Array
from tensorsession.errors import InvalidArgument
from tensorsession.v1 import session_pb2 as pb
from tensorsession_server.rpc.call import Call, encode_handle
from tensorsession_server.rpc.dispatch import handles


@handles(pb.PutTensorRequest)
def put_tensor(call: Call, request: pb.PutTensorRequest, response: pb.PutTensorResponse) -> None:
    session = call.use_session(request.session_id)
    (response.handle,) = session.keep([call.decode(request.tensor, "tensor")])


@handles(pb.GetTensorRequest)
def get_tensor(call: Call, request: pb.GetTensorRequest, response: pb.GetTensorResponse) -> None:
    tensor = call.use_session(request.session_id).handles.get(request.handle)
    if request.describe_only:
        encode_handle(request.handle, tensor, response.tensor)
    else:
        call.encode(_sliced(tensor, request.slices) if request.slices else tensor, response.tensor)


@handles(pb.DeleteSessionTensorRequest)
def delete_session_tensor(
    call: Call, request: pb.DeleteSessionTensorRequest, response: pb.DeleteSessionTensorResponse
) -> None:
    call.use_session(request.session_id).handles.delete(request.handle)


def _sliced(tensor: Array, slices: Sequence[pb.AxisSlice]) -> Array:
    if len(slices) > tensor.ndim:
        raise InvalidArgument(f"there are {len(slices)} indices, but the tensor has shape {tensor.shape}")
    index: list[int | slice] = []
    for axis, (part, size) in enumerate(zip(slices, tensor.shape, strict=False)):
        if not part.HasField("index"):
            start, stop = (getattr(part, name) if part.HasField(name) else None for name in ("start", "stop"))
            index.append(slice(start, stop, part.step or 1))
        elif -size <= part.index < size:
            index.append(part.index)
        else:
            raise InvalidArgument(f"index {part.index} is out of range for axis {axis} of shape {tensor.shape}")
    return tensor[(*index, ...)]
