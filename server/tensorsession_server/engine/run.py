"""What all the steps of one run share, in functions and loops too."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from time import perf_counter

from tensorsession._protocol.dtypes import Array
from tensorsession_server.engine.memory import CHARGED_BYTES, Intermediates
from tensorsession_server.engine.trace import Trace
from tensorsession_server.kernels.context import Context, SessionState

# How long a run may keep the event loop to itself.
_TURN_SECONDS = 0.002


class Run:
    __slots__ = ("_intermediates", "account", "context", "trace", "turn_ends")

    def __init__(self, state: SessionState, trace: Trace | None = None) -> None:
        self.context = Context(state)
        self.account = state.account
        self.trace = trace
        self.turn_ends = perf_counter() + _TURN_SECONDS
        self._intermediates: Intermediates | None = None  # most runs have no large value

    @property
    def intermediates(self) -> Intermediates:
        if self._intermediates is None:
            self._intermediates = Intermediates(self.account)
        return self._intermediates

    def lend(self, arrays: Iterable[Array]) -> list[Array]:
        """Stops charging for `arrays`, and returns those that were charged."""
        if self._intermediates is None:
            return []
        return [array for array in arrays if array.nbytes >= CHARGED_BYTES and self._intermediates.forget(array)]

    def settle(self) -> None:
        """Refunds the values that have been freed."""
        if self._intermediates is not None:
            self._intermediates.settle()

    async def pause(self) -> None:
        """Gives other calls their turn. This is also where a deadline or a cancellation reaches a busy run."""
        self.settle()
        await asyncio.sleep(0)
        self.begin_turn()

    def begin_turn(self) -> None:
        self.turn_ends = perf_counter() + _TURN_SECONDS

    def close(self) -> None:
        if self._intermediates is not None:
            self._intermediates.close()
        self.context.close()
