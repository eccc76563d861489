"""Tensors held by handle."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from tensorsession._protocol import memory
from tensorsession._protocol import messages as m
from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.payloads import slabs
from tensorsession.errors import Error, InvalidArgument
from tensorsession_server.dispatch.call import Call
from tensorsession_server.dispatch.dispatcher import handles
from tensorsession_server.kernels import work
from tensorsession_server.sessions.session import Session


@handles(m.PutTensor)
def put_tensor(call: Call, request: m.PutTensor) -> m.NewHandle:
    return m.NewHandle(*call.use_session().keep([call.input(request.tensor, "tensor")]))


@handles(m.GetTensor)
async def get_tensor(call: Call, request: m.GetTensor) -> m.StoredTensor:
    session = call.use_session()
    tensor = session.handles.get(request.handle)
    if request.describe_only:
        return m.StoredTensor(m.Reference(m.HANDLE, request.handle, tensor.dtype, tensor.shape))
    if request.slices:
        tensor = _sliced(tensor, request.slices)
    elif call.local and memory.could_be_file(tensor) and session.account.has_one_name(tensor):
        tensor = await _moved_to_file(session, request.handle, tensor)
    return m.StoredTensor(call.output(tensor))


async def _moved_to_file(session: Session, handle: str, tensor: Array) -> Array:
    """The copy costs what sending it through the socket would, and this read and all later ones only map it."""

    def copy() -> Array:
        work.reserve(tensor.shape, tensor.dtype)
        file = memory.new_file(tensor.nbytes)
        list(memory.fill(file, tensor.nbytes, slabs(tensor, memory.HUGE_PAGE_BYTES)))
        return memory.map_file(file, tensor.nbytes, writable=False).view(tensor.dtype).reshape(tensor.shape)

    with contextlib.suppress(Error, memory.NoFile):  # with no room for the copy, it goes through the socket
        moved = await work.in_pool(session.account, copy)
        session.handles.move(handle, tensor, moved)
        return moved
    return tensor


@handles(m.DeleteSessionTensor)
def delete_session_tensor(call: Call, request: m.DeleteSessionTensor) -> m.Done:
    call.use_session().handles.delete(request.handle)
    return m.Done()


def _sliced(tensor: Array, slices: Sequence[m.AxisSlice]) -> Array:
    if len(slices) > tensor.ndim:
        raise InvalidArgument(f"there are {len(slices)} indices, but the tensor has shape {tensor.shape}")
    index: list[int | slice] = []
    for axis, (part, size) in enumerate(zip(slices, tensor.shape, strict=False)):
        if part.index is None:
            index.append(slice(part.start, part.stop, part.step or 1))
        elif -size <= part.index < size:
            index.append(part.index)
        else:
            raise InvalidArgument(f"index {part.index} is out of range for axis {axis} of shape {tensor.shape}")
    return tensor[(*index, ...)]
