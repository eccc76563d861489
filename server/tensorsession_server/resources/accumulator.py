"""Sums of gradients, which are taken once enough have arrived."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass

from tensorsession._protocol.dtypes import DType
from tensorsession._protocol.text import format_count, quote
from tensorsession.errors import Cancelled
from tensorsession_server.memory.ledger import Account
from tensorsession_server.resources import fields
from tensorsession_server.resources.elements import Element, let_stand
from tensorsession_server.resources.registry import Document, Resource, Source, Usage, Wait
from tensorsession_server.resources.shapes import PartialShape
from tensorsession_server.resources.waiting import WaitingRoom, WaitQueue, waiting_on


@dataclass(frozen=True)
class AccumulatorSpec:
    dtype: DType
    shape: PartialShape
    averages: bool
    sparse: bool


class Accumulator(Resource, kind="accumulator"):
    def __init__(self, account: Account, room: WaitingRoom, name: str, spec: AccumulatorSpec) -> None:
        self.name = name
        self.spec = spec
        # A gradient from a step before this one is dropped.
        self.step = 0
        self.count = 0
        # The sum; or if it is sparse, the sums of some rows, which rows they are, and how many went into each.
        self.total: Element = ()
        # Held by a change while it is away on the pool.
        self.lock = asyncio.Lock()
        self._account = account
        self._destroyed = False
        self._takers: WaitQueue[int, None] = WaitQueue(room, self._settle)

    def store(self, total: Element, count: int) -> None:
        self._require_alive()
        self._account.hold_all(total)
        self._account.release_all(self.total)
        self.total, self.count = total, count
        self._settle()

    async def wait_for(self, count: int) -> None:
        self._require_alive()
        if self.count < count:
            with waiting_on("accumulator", self.name):
                await self._takers.park(count).outcome(undo=let_stand)

    def _settle(self) -> None:
        for taker in self._takers.waiters():
            if self._destroyed:
                taker.fail(self._gone())
            elif taker.want <= self.count:
                taker.serve(None)

    def _gone(self) -> Cancelled:
        return Cancelled(f"accumulator {quote(self.name)} was destroyed")

    def _require_alive(self) -> None:
        if self._destroyed:
            raise self._gone()

    def waits(self) -> Iterator[Wait]:
        return (Wait(waiter, False) for waiter in self._takers.waiters())

    def cause_of(self, wait: Wait) -> str:
        return f"it has {format_count(self.count, 'gradient')}, which is too few"

    def usage(self) -> Usage:
        return Usage(self.count, sum(tensor.nbytes for tensor in self.total))

    def capture(self) -> Document:
        return {**vars(self.spec), "step": self.step, "count": self.count, "total": self.total}

    @classmethod
    def restore(cls, document: Document, source: Source) -> Accumulator:
        flags = fields.flag(document["averages"]), fields.flag(document["sparse"])
        spec = AccumulatorSpec(fields.dtype(document["dtype"]), fields.partial_shape(document["shape"]), *flags)
        accumulator = cls(source.account, source.containers.waiting_room, source.name, spec)
        accumulator.step = fields.integer(document["step"])
        accumulator.store(fields.many(source.tensor, 3)(document["total"]), fields.length(document["count"]))
        return accumulator

    def destroy(self) -> None:
        self.store((), 0)
        self._destroyed = True
        self._settle()
