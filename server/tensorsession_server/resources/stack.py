"""A stack of tensors, on which a loop leaves what its gradient needs."""

from __future__ import annotations

from tensorsession._protocol.dtypes import Array, DType, dtype_name
from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument
from tensorsession_server.memory.ledger import Account
from tensorsession_server.memory.values import compact
from tensorsession_server.resources.elements import ENTRY_OVERHEAD


class Stack:
    """A negative `max_size` is no limit."""

    def __init__(self, account: Account, name: str, dtype: DType, max_size: int) -> None:
        self._account = account
        self._name = name
        self._dtype = dtype
        self._max_size = max_size
        self._tensors: list[Array] = []
        self._closed = False

    def push(self, value: Array) -> None:
        self._require_usable(value.dtype)
        if len(self._tensors) == self._max_size:
            raise InvalidArgument(f"stack {quote(self._name)} is full: its max_size is {self._max_size}")
        value = compact(value)
        self._account.require(ENTRY_OVERHEAD)
        self._account.hold(value)
        self._account.charge(ENTRY_OVERHEAD, force=True)
        self._tensors.append(value)

    def pop(self, dtype: DType) -> Array:
        self._require_usable(dtype)
        if not self._tensors:
            raise InvalidArgument(f"stack {quote(self._name)} is empty")
        value = self._tensors.pop()
        self._account.release(value)
        self._account.refund(ENTRY_OVERHEAD)
        return value

    def destroy(self) -> None:
        self._account.release_all(self._tensors)
        self._account.refund(ENTRY_OVERHEAD * len(self._tensors))
        self._tensors.clear()
        self._closed = True

    def _require_usable(self, dtype: DType) -> None:
        if self._closed:
            raise InvalidArgument(f"stack {quote(self._name)} has already been closed")
        if dtype != self._dtype:
            raise InvalidArgument(f"stack {quote(self._name)} holds {dtype_name(self._dtype)}, not {dtype_name(dtype)}")
