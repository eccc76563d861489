"""The memory ledger: server, then tenants, then sessions."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.strings import STRING_OVERHEAD
from tensorsession._protocol.text import format_bytes
from tensorsession.errors import ResourceExhausted
from tensorsession_server.memory.values import buffer_of, size_of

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
        self.root: Account = parent.root if parent else self
        # The rest is the root's alone. Relievers are asked first, each again while it returns True, for an account that
        # is short. They free memory at no cost to anyone.
        self.relievers: dict[Callable[[Account], bool], None] = {}
        self.spiller: Any = None
        self.advice = ""  # added to refusals
        self.lenient = False  # then nothing is refused
        self._generation = 0
        self._kept: dict[Account, int] | None = None
        self._flag = flag
        self._chain: tuple[Account, ...] = (self, *(parent._chain if parent else ()))
        self._limited = tuple(account for account in self._chain if account.limit)
        # Tenants share no buffers, so the server's account can add theirs up without a table of its own.
        self._parent_table = parent if len(self._chain) > 2 else None
        # By id: [names, bytes, bytes with overhead, the buffer, pins, the generation in which it came].
        self._buffers: dict[int, list[Any]] = {}

    @property
    def tightest_limit(self) -> int:
        return min((account.limit for account in self._limited), default=0)

    @property
    def tenant(self) -> Account:
        return self._chain[max(0, len(self._chain) - 2)]

    def available(self) -> int:
        """How much more would fit. Safe to read from any thread."""
        return min((account.limit - account.used for account in self._limited), default=1 << 62)

    def excess(self, share: float) -> float:
        """How far it is over that share of its tightest limit."""
        return max([account.used - share * account.limit for account in self._limited], default=-1)

    def is_under(self, other: Account) -> bool:
        return other in self._chain

    @contextlib.contextmanager
    def keeping_what_is_freed(self) -> Iterator[None]:
        """For the root, while a snapshot has every buffer that is held now. They count as used until it ends."""
        self._generation += 1
        kept = self._kept = {}
        try:
            yield
        finally:
            self._kept = None
            for account, size in kept.items():
                account.refund(size)

    def require(self, size: int) -> None:
        """Refuses `size` more bytes if they would not fit. Changes no count."""
        for account in self._limited:
            if account.used + size > account.limit:
                for reliever in list(self.root.relievers):
                    while size <= account.limit < account.used + size and reliever(account):
                        pass
                if self.root.lenient:
                    continue
                if account.reclaim is not None and size <= account.limit < account.used + size:
                    account.reclaim(account.used + size - account.limit)
                if account.used + size > account.limit:
                    raise self.refusal(size)

    def refusal(self, size: int) -> ResourceExhausted:
        """The error for `size` bytes that do not fit."""
        tightest = min(self._limited, key=lambda account: account.limit - account.used, default=self)
        return ResourceExhausted(
            f"{format_bytes(size)} more would not fit: {tightest.owner} uses {format_bytes(tightest.used)} of its "
            f"{format_bytes(tightest.limit)}; free some tensors, or raise {tightest._flag}{self.root.advice}",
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

    def add(self, size: int, overhead: int, *, force: bool = False) -> None:
        """Counts the bytes of tensors that nothing else can name, until `remove`."""
        if not force:
            self.require(size + overhead)
        for account in self._chain:
            account.held += size
            account.used += size + overhead

    def remove(self, size: int, overhead: int) -> None:
        for account in self._chain:
            account.held -= size
            account.used -= size + overhead

    def discount(self, size: int) -> None:
        """That much of a buffer is no longer `held`, though it is still `used`. It is undone before the release."""
        for account in self._chain:
            account.held -= size

    def hold(self, array: Array, *, force: bool = False) -> None:
        """Counts one more name for the array's buffer, until `release`, or refuses it."""
        base = array.base  # `buffer_of`, written out here and in `release`, which every put and pop passes
        buffer = base if type(base) is np.ndarray else array
        entry = self._buffers.get(id(buffer))
        if entry is not None:
            if not entry[0]:  # it was only pinned
                for account in self._chain:
                    account.held += entry[1]
            entry[0] += 1
            return
        if buffer.dtype.hasobject:
            size, overhead = size_of(buffer), TENSOR_OVERHEAD + STRING_OVERHEAD * buffer.size
        else:
            size, overhead = buffer.nbytes, TENSOR_OVERHEAD
        cost = size + overhead
        if self._parent_table is None:
            if not force:
                self.require(cost)
            for account in self._chain:
                account.held += size
                account.used += cost
        else:
            if self.limit and not force and self.used + cost > self.limit:
                self.require(cost)
            self._parent_table.hold(buffer, force=force)
            self.held += size
            self.used += cost
        self._buffers[id(buffer)] = [1, size, cost, buffer, 0, self.root._generation]

    def release(self, array: Array, *, evicted: bool = False) -> None:
        base = array.base
        buffer = base if type(base) is np.ndarray else array
        entry = self._buffers[id(buffer)]
        entry[0] -= 1
        if entry[0]:
            return
        freed = 0 if entry[4] else self._buffers.pop(id(buffer))[2]
        kept = self.root._kept
        if kept is not None and self._parent_table is None and entry[5] < self.root._generation and not evicted:
            kept[self], freed = kept.get(self, 0) + freed, 0
        for account in self._chain if self._parent_table is None else (self,):
            account.held -= entry[1]
            account.used -= freed
        if self._parent_table is not None:
            self._parent_table.release(buffer, evicted=evicted)

    def pin(self, arrays: Iterable[Array]) -> None:
        """Has a tenant's account count buffers that are on their way, until `unpin`, even past the limit.

        They are `used`, and not `held`. One that state has too is counted once.
        """
        for buffer in map(buffer_of, arrays):
            entry = self._buffers.get(id(buffer))
            if entry is None:
                size = size_of(buffer)
                entry = self._buffers[id(buffer)] = [0, size, size + TENSOR_OVERHEAD, buffer, 0, self.root._generation]
                self.charge(entry[2], force=True)
            entry[4] += 1

    def unpin(self, arrays: Iterable[Array]) -> None:
        for buffer in map(buffer_of, arrays):
            entry = self._buffers[id(buffer)]
            entry[4] -= 1
            if not (entry[0] or entry[4]):
                self.refund(self._buffers.pop(id(buffer))[2])

    def hold_all(self, arrays: Iterable[Array], overhead: int = 0, *, force: bool = False) -> None:
        """Holds every array, or none."""
        held: list[Array] = []
        try:
            for array in arrays:
                self.hold(array, force=force)
                held.append(array)
            if overhead:
                self.charge(overhead, force=force)
        except ResourceExhausted:
            self.release_all(held)
            raise

    def release_all(self, arrays: Iterable[Array], overhead: int = 0, *, evicted: bool = False) -> None:
        if overhead:
            self.refund(overhead)
        for array in arrays:
            self.release(array, evicted=evicted)

    def has_one_name(self, array: Array) -> bool:
        """For an array that this account holds."""
        key = id(buffer_of(array))
        return all(table._buffers[key][0] == 1 for table in (self, self._parent_table or self))

    def holds(self, array: Array) -> bool:
        """Whether the tenant's state has a name for the array's buffer, so that it is counted already."""
        entry = (self._parent_table or self)._buffers.get(id(buffer_of(array)))
        return bool(entry and entry[0])
