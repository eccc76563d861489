"""The memory ledger: server, then tenants, then sessions."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tensorsession._dtypes import Array
from tensorsession._text import format_bytes
from tensorsession.errors import ResourceExhausted
from tensorsession_server.state.values import buffer_of, size_of

# What Python spends to hold one more tensor, so that a flood of empty ones meets the limit too.
TENSOR_OVERHEAD = 600


class Account:
    """The bytes that one owner holds, which its parent holds too.

    `held` is the tensors in state, each buffer once however many names it has. `used` is what the limit applies to:
    those, their overhead, and whatever was charged, such as a run's intermediates.
    """

    def __init__(self, owner: str, limit: int = 0, flag: str = "", parent: Account | None = None) -> None:
        self.owner = owner
        self.limit = limit
        self.held = 0
        self.used = 0
        # Asked to free a number of bytes before the limit refuses anything.
        self.reclaim: Callable[[int], None] | None = None
        self._flag = flag
        self._chain: tuple[Account, ...] = (self, *(parent._chain if parent else ()))
        self._limited = tuple(account for account in self._chain if account.limit)
        # Tenants share no buffers, so the server's account can add theirs up without a table of its own.
        self._parent_table = parent if len(self._chain) > 2 else None
        self._buffers: dict[int, list[Any]] = {}  # by id: [names, bytes, bytes with overhead, the buffer]

    @property
    def tightest_limit(self) -> int:
        return min((account.limit for account in self._limited), default=0)

    def available(self) -> int:
        """How much more would fit. Safe to read from any thread."""
        return min((account.limit - account.used for account in self._limited), default=1 << 62)

    def require(self, size: int) -> None:
        """Refuses `size` more bytes if they would not fit. Changes no count."""
        for account in self._limited:
            if account.used + size > account.limit:
                if account.reclaim is not None and size <= account.limit:
                    account.reclaim(account.used + size - account.limit)
                if account.used + size > account.limit:
                    raise self.refusal(size)

    def refusal(self, size: int) -> ResourceExhausted:
        """The error for `size` bytes that do not fit."""
        tightest = min(self._limited, key=lambda account: account.limit - account.used, default=self)
        return ResourceExhausted(
            f"{format_bytes(size)} more would not fit: {tightest.owner} uses {format_bytes(tightest.used)} of its "
            f"{format_bytes(tightest.limit)}; free some tensors, or raise {tightest._flag}",
            "MEMORY_LIMIT",
        )

    def charge(self, size: int, *, force: bool = False) -> None:
        """Counts bytes that are not tensors in state, until `refund`. With `force`, even past the limit."""
        if not force:
            self.require(size)
        for account in self._chain:
            account.used += size

    def refund(self, size: int) -> None:
        for account in self._chain:
            account.used -= size

    def hold(self, array: Array) -> None:
        """Counts one more name for the array's buffer, until `release`, or refuses it."""
        base = array.base  # `buffer_of`, written out here and in `release`, which every put and pop passes
        buffer = base if type(base) is np.ndarray else array
        entry = self._buffers.get(id(buffer))
        if entry is not None:
            entry[0] += 1
            return
        if buffer.dtype.hasobject:
            size, overhead = size_of(buffer), TENSOR_OVERHEAD + 48 * buffer.size
        else:
            size, overhead = buffer.nbytes, TENSOR_OVERHEAD
        cost = size + overhead
        if self._parent_table is None:
            self.require(cost)
            for account in self._chain:
                account.held += size
                account.used += cost
        else:
            if self.limit and self.used + cost > self.limit:
                raise self.refusal(cost)
            self._parent_table.hold(buffer)
            self.held += size
            self.used += cost
        self._buffers[id(buffer)] = [1, size, cost, buffer]

    def release(self, array: Array) -> None:
        base = array.base
        buffer = base if type(base) is np.ndarray else array
        entry = self._buffers[id(buffer)]
        entry[0] -= 1
        if entry[0]:
            return
        del self._buffers[id(buffer)]
        for account in self._chain if self._parent_table is None else (self,):
            account.held -= entry[1]
            account.used -= entry[2]
        if self._parent_table is not None:
            self._parent_table.release(buffer)

    def hold_all(self, arrays: Iterable[Array]) -> None:
        """Holds every array, or none."""
        held: list[Array] = []
        try:
            for array in arrays:
                self.hold(array)
                held.append(array)
        except ResourceExhausted:
            self.release_all(held)
            raise

    def release_all(self, arrays: Iterable[Array]) -> None:
        for array in arrays:
            self.release(array)

    def has_one_name(self, array: Array) -> bool:
        """For an array that this account holds."""
        key = id(buffer_of(array))
        return all(table._buffers[key][0] == 1 for table in (self, self._parent_table or self))

    def holds(self, array: Array) -> bool:
        """Whether the tenant's state has a name for the array's buffer, so that it is counted already."""
        return id(buffer_of(array)) in (self._parent_table or self)._buffers
