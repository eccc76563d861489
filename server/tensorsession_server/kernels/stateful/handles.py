"""The session handle ops."""

from __future__ import annotations

import numpy as np

from tensorsession._protocol.dtypes import RESOURCE, STRING, dtype_name
from tensorsession.errors import Internal, InvalidArgument
from tensorsession_server.kernels.context import Context
from tensorsession_server.kernels.registry import PLAIN, AnyArray, Array, DType, kernel
from tensorsession_server.memory.values import box
from tensorsession_server.resources.handles import HandleResource, new_handle


def _promise(context: Context, node_name: str, value: Array) -> str:
    handle = new_handle(node_name)
    context.new_handles[node_name] = handle, value
    return handle


def handle_text(handle: AnyArray) -> str:
    if handle.dtype != STRING or handle.ndim:
        raise InvalidArgument(f"handle must be a string scalar, but is {dtype_name(handle.dtype)} {handle.shape}")
    return str(handle.item().decode(errors="replace"))


@kernel("GetSessionHandle", dtypes=PLAIN)
def get_session_handle(context: Context, value: Array, *, node_name: str) -> AnyArray:
    return np.array(_promise(context, node_name, value).encode(), STRING)


@kernel("GetSessionHandleV2", dtypes=PLAIN)
def get_session_handle_v2(context: Context, value: Array, *, node_name: str) -> AnyArray:
    return box(HandleResource(_promise(context, node_name, value)), RESOURCE)


@kernel("GetSessionTensor")
def get_session_tensor(context: Context, handle: AnyArray, *, dtype: DType | None = None) -> AnyArray:
    tensor = context.session.handles.get(handle_text(handle))
    if dtype is not None and tensor.dtype != dtype:  # INTERNAL is TensorFlow's status for this
        raise Internal(f"the handle names a {dtype_name(tensor.dtype)} tensor, but dtype is {dtype_name(dtype)}")
    return tensor


@kernel("DeleteSessionTensor")
def delete_session_tensor(context: Context, handle: AnyArray) -> None:
    context.session.handles.delete(handle_text(handle))
