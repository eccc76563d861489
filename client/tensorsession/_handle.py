"""`ts.Handle`: a tensor that stays on the server."""

from __future__ import annotations

import contextlib
import math
from typing import Any

from tensorsession._dtypes import DType, as_dtype, dtype_name
from tensorsession._graph.value import Operand, Value, hidden_feed
from tensorsession._operations.client import Client
from tensorsession._operations.drivers import Op, await_operation, drive
from tensorsession._operations.keeper import Keeper
from tensorsession.errors import NotFound


class Handle(Operand):
    """Names a tensor that a session holds. It can stand for the tensor in a feed, an expression or a map item.

    The tensor is freed by `delete_session_tensor`, at the end of a `with` block, when the session ends, or when the
    handle that made it is collected, unless that was exported or pickled.
    """

    __slots__ = ("__weakref__", "_client", "_dtype", "_keeper", "_name", "_session_id", "_shape", "_target")

    def __init__(self, name: str, dtype: DType, shape: tuple[int, ...], target: str, session_id: str) -> None:
        self._keeper: Keeper | None = None  # set while collection is to free it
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
        self._keeper = None
        return self._name

    def _as_value(self) -> Value:
        return hidden_feed(self, self._dtype)

    def _release(self, client: Client) -> Op[None]:
        client.keeper.release_later(self.export())
        with contextlib.suppress(NotFound):  # the session has ended, and the tensor with it
            yield from client.keeper.flush()

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *_: object) -> None:
        if self._client is not None:
            drive(self._client.connection, self._release(self._client))

    async def __aenter__(self) -> Handle:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._client is not None:
            await await_operation(self._client.connection, self._release(self._client))

    def __del__(self, product: Any = math.prod) -> None:  # bound now, as modules may be gone at exit
        if self._keeper is not None:
            self._keeper.release_later(self._name, product(self._shape) * self._dtype.itemsize)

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
    handle._keeper = client.keeper if owned else None
    return handle
