"""Watching for a reply for a moment before going to sleep, since waking a sleeping core takes longer than a call."""

from __future__ import annotations

import os
from time import perf_counter

from tensorsession._protocol.environment import switch
from tensorsession.errors import InvalidArgument

_SECONDS = 0.0008
# A longer gap means that another process had the core, which a sleeper would have got back at once.
_LOST_SECONDS = 0.0015
_MOST_SKIPPED = 1000
try:
    _yield_core = None if switch("TENSORSESSION_NO_SPIN") else getattr(os, "sched_yield", None)
except InvalidArgument:  # any other word means yes too, since an import is no place to fail
    _yield_core = None


class Spinner:
    """It stops spinning while that does not pay: when replies are slow to come, or the cores are busy."""

    __slots__ = ("_penalty", "_skipping", "_until")

    def __init__(self) -> None:
        self._penalty = self._skipping = 0
        self._until = 0.0

    def begin(self) -> bool:
        """Whether to spin for this reply."""
        if _yield_core is None:
            return False
        if self._skipping:
            self._skipping -= 1
            return False
        self._penalty = self._penalty * 7 // 8
        self._until = perf_counter() + _SECONDS
        return True

    def pause(self) -> bool:
        """Lets the server have the core, if it wants it. False if it is time to sleep."""
        _yield_core()  # type: ignore[misc]
        if (over := perf_counter() - self._until) < 0:
            return True
        self._skipping = self._penalty = min(2 * self._penalty + (64 if over > _LOST_SECONDS else 2), _MOST_SKIPPED)
        return False
