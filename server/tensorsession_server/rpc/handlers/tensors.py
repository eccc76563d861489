"""Tensors held by handle."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from tensorsession._dtypes import Array
from tensorsession._wire import memory
from tensorsession._wire.transfer import copy_to_file
from tensorsession.errors import Error, InvalidArgument
from tensorsession.v1 import session_pb2 as pb
from tensorsession_server.kernels import work
from tensorsession_server.rpc.call import Call, encode_handle
from tensorsession_server.rpc.dispatch import handles
from tensorsession_server.sessions.session import Session


@handles(pb.PutTensorRequest)
def put_tensor(call: Call, request: pb.PutTensorRequest, response: pb.PutTensorResponse) -> None:
    session = call.use_session(request.session_id)
    (response.handle,) = session.keep([call.decode(request.tensor, "tensor")])


@handles(pb.GetTensorRequest)
async def get_tensor(call: Call, request: pb.GetTensorRequest, response: pb.GetTensorResponse) -> None:
    session = call.use_session(request.session_id)
    tensor = session.handles.get(request.handle)
    if request.describe_only:
        encode_handle(request.handle, tensor, response.tensor)
        return
    if request.slices:
        tensor = _sliced(tensor, request.slices)
    elif call.peer and call.peer.maps_files and memory.could_be_file(tensor) and session.account.has_one_name(tensor):
        tensor = await _moved_to_file(session, request.handle, tensor)
    call.encode(tensor, response.tensor)


async def _moved_to_file(session: Session, handle: str, tensor: Array) -> Array:
    """The copy costs what sending it through the lane would, and this read and all later ones only map it."""

    def copy() -> Array:
        work.reserve(tensor.shape, tensor.dtype)
        file = copy_to_file(tensor)
        return memory.map_file(file, tensor.nbytes, writable=False).view(tensor.dtype).reshape(tensor.shape)

    with contextlib.suppress(Error, OSError):  # with no room for the copy, it goes through the socket
        moved = await work.in_pool(session.account, copy)
        session.handles.move(handle, tensor, moved)
        return moved
    return tensor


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
