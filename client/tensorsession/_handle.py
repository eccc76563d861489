"""`ts.Handle`: a tensor that stays on the server."""

from __future__ import annotations

import contextlib
import math
import os
from typing import Any

from tensorsession._client import Client
from tensorsession._graph.value import Operand, Value, hidden_feed
from tensorsession._protocol import messages as m
from tensorsession._protocol.arrays import as_array
from tensorsession._protocol.dtypes import DType, as_dtype, dtype_name
from tensorsession._transport.drivers import Execution, Op
from tensorsession.errors import NotFound


class Handle(Operand):
    """Names a tensor that a session holds. It can stand for the tensor in a feed, an expression or a map item.

    The tensor is freed by `delete_session_tensor`, at the end of a `with` block, when the session ends, or when the
    handle that made it is collected, unless that was exported or pickled.
    """

    __slots__ = ("__weakref__", "_client", "_dtype", "_name", "_pid", "_session_id", "_shape", "_target")

    def __init__(self, name: str, dtype: DType, shape: tuple[int, ...], target: str, session_id: str) -> None:
        self._pid = os.getpid()
        self._client: Client | None = None
        self._name = name
        self._dtype = dtype
        self._shape = shape
        self._target = target
        self._session_id = session_id

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def target(self) -> str:
        """The address of its server."""
        return self._target

    @property
    def session_id(self) -> str:
        """Its session, which another process joins with `ts.connect(handle.target, session_id=handle.session_id)`."""
        return self._session_id

    def export(self) -> str:
        """A string for `session.handle`. From now on, collection does not free the tensor."""
        if self._client is not None:
            self._client.lease.owned.pop(self._name, None)
        return self._name

    def _as_value(self) -> Value:
        return hidden_feed(self, self._dtype)

    def _release(self, client: Client) -> Op[None]:
        if self._pid == os.getpid():  # a forked child that leaves the block frees nothing of its parent's
            with contextlib.suppress(NotFound):  # the session has ended, and the tensor with it
                yield client.call(m.RenewSession([self._name]))
            self.export()

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *_: object) -> None:
        if self._client is not None:
            Execution(self._client.pending).block(self._release(self._client))

    async def __aenter__(self) -> Handle:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._client is not None:
            await Execution(self._client.pending).run(self._release(self._client))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.export(), dtype_name(self._dtype), self._shape, self._target, self._session_id)

    def __copy__(self) -> Handle:
        return self

    def __deepcopy__(self, _: object) -> Handle:
        return self

    def __repr__(self) -> str:
        return f"<ts.Handle {dtype_name(self._dtype)} {self._shape} on {self._target}>"


def _unpickle(name: str, dtype: str, shape: tuple[int, ...], target: str, session_id: str) -> Handle:
    """Pickles name this function and its arguments, so neither may change."""
    return Handle(name, as_dtype(dtype), shape, target, session_id)


def attach(client: Client, name: str, dtype: DType, shape: tuple[int, ...], *, owned: bool) -> Handle:
    handle = Handle(name, dtype, shape, client.target, client.session_id)
    handle._client = client
    if owned:
        client.lease.own(handle, name, math.prod(shape) * dtype.itemsize)
    return handle


def handle_for(client: Client, reference: m.Reference, *, owned: bool) -> Handle:
    assert reference.dtype is not None
    return attach(client, reference.name, reference.dtype, reference.shape, owned=owned)


def reference_to(value: object) -> m.Reference | None:
    return m.Reference(m.HANDLE, value._name) if type(value) is Handle else None


def as_tensor(value: object, dtype: DType | None = None) -> m.Tensor:
    return m.Reference(m.HANDLE, value._name) if type(value) is Handle else as_array(value, dtype)
