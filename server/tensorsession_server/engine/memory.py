"""Charges a run for its large intermediate values, for as long as they live."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

from tensorsession._protocol.dtypes import STRING, Array
from tensorsession_server.memory.ledger import Account
from tensorsession_server.memory.values import buffer_of, size_of

# Below this, keeping count would cost more than the kernel did.
CHARGED_BYTES = 64 * 1024


class Intermediates:
    """Python's own reference counts tell when a buffer is freed, so views and aliases need no rules here."""

    def __init__(self, account: Account) -> None:
        self._account = account
        self._charged: dict[int, tuple[weakref.ref[Array], int]] = {}
        # A buffer may be freed on any thread, but only the event loop may touch the account.
        self._freed: list[int] = []

    def charge(self, array: Array, inputs: Iterable[Array], *, force: bool = False) -> None:
        """Counts the buffer of `array`, unless it is that of one of the `inputs`, or is counted already."""
        self.settle()
        buffer = buffer_of(array)
        key = id(buffer)
        if key in self._charged or self._account.holds(buffer) or any(buffer_of(other) is buffer for other in inputs):
            return
        size = buffer.nbytes + (size_of(buffer) if buffer.dtype == STRING else 0)
        self._account.charge(size, force=force)
        freed = self._freed
        self._charged[key] = weakref.ref(buffer, lambda _: freed.append(key)), size

    def forget(self, array: Array) -> bool:
        """Stops counting the buffer of `array`. Returns whether it was counted."""
        self.settle()
        return self._refund(id(buffer_of(array)))

    def settle(self) -> None:
        while self._freed:
            self._refund(self._freed.pop())

    def close(self) -> None:
        for key in list(self._charged):
            self._refund(key)

    def _refund(self, key: int) -> bool:
        entry = self._charged.pop(key, None)
        if entry is not None:
            self._account.refund(entry[1])
        return entry is not None
