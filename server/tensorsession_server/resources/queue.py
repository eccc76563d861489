"""Queues of tuples of tensors: first in first out, by priority, or shuffled."""

from __future__ import annotations

import bisect
import random
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorsession._protocol.dtypes import DType
from tensorsession._protocol.text import quote
from tensorsession.errors import Cancelled, OutOfRange
from tensorsession_server.memory.ledger import Account
from tensorsession_server.resources import fields
from tensorsession_server.resources.elements import Element, cause_among, hold_elements, let_stand, release_elements
from tensorsession_server.resources.registry import Document, Resource, Source, Usage, Wait
from tensorsession_server.resources.shapes import PartialShape
from tensorsession_server.resources.waiting import WaitingRoom, WaitQueue, waiting_on


@dataclass(frozen=True)
class QueueSpec:
    """All that the nodes which share a queue must agree on."""

    component_types: tuple[DType, ...]
    # Empty if elements may have any shapes.
    shapes: tuple[PartialShape, ...]
    # Negative is no limit.
    capacity: int
    padding: bool = False
    shuffle: bool = False
    min_after_dequeue: int = 0
    # (0, 0) is a random seed.
    seeds: tuple[int, int] = (0, 0)
    # The element whose first component is least leaves first.
    priority: bool = False


class _Batch(NamedTuple):
    count_wanted: int
    may_be_short: bool


def _priority(element: Element) -> int:
    return int(element[0])


class Queue(Resource, kind="queue"):
    """A batch may be larger than the capacity: what the first consumer is waiting to take does not count towards it.

    Those elements stay in the queue until the batch is whole, so a consumer that gives up loses nothing.
    """

    def __init__(self, account: Account, room: WaitingRoom, name: str, spec: QueueSpec) -> None:
        self.name = name
        self.spec = spec
        self.closed = False
        self.elements: deque[Element] = deque()
        self.shuffler = random.Random(str(spec.seeds) if any(spec.seeds) else None) if spec.shuffle else None
        self._account = account
        self._destroyed = False
        # A producer wants the elements that it has left to go in. None is a close, which waits its turn.
        self._producers: WaitQueue[deque[Element] | None, None] = WaitQueue(room, self._settle)
        self._consumers: WaitQueue[_Batch, list[Element]] = WaitQueue(room, self._settle)

    def waits(self) -> Iterator[Wait]:
        yield from (Wait(waiter, True) for waiter in self._producers.waiters())
        yield from (Wait(waiter, False) for waiter in self._consumers.waiters())

    def cause_of(self, wait: Wait) -> str:
        return cause_among(len(self.elements), producing=wait.producing)

    def usage(self) -> Usage:
        return Usage(len(self.elements), sum(tensor.nbytes for element in self.elements for tensor in element))

    def capture(self) -> Document:
        spec = self.spec
        return {
            "dtypes": spec.component_types,
            "shapes": spec.shapes,
            "capacity": spec.capacity,
            "padding": spec.padding,
            "min_after_dequeue": spec.min_after_dequeue,
            "seeds": spec.seeds,
            "shuffler": self.shuffler and self.shuffler.getstate()[1],
            "priority": spec.priority,
            "closed": self.closed,
            "entries": list(self.elements),
        }

    @classmethod
    def restore(cls, document: Document, source: Source) -> Queue:
        spec = QueueSpec(
            component_types=fields.many(fields.dtype)(document["dtypes"]),
            shapes=fields.many(fields.partial_shape)(document["shapes"]),
            capacity=fields.integer(document["capacity"]),
            padding=fields.flag(document["padding"]),
            shuffle=document["shuffler"] is not None,
            min_after_dequeue=fields.integer(document["min_after_dequeue"]),
            seeds=fields.row(fields.integer, fields.integer)(document["seeds"]),
            priority=fields.flag(document.get("priority", False)),
        )
        queue = cls(source.account, source.containers.waiting_room, source.name, spec)
        if queue.shuffler is not None:
            queue.shuffler.setstate((random.Random.VERSION, fields.many(fields.length)(document["shuffler"]), None))
        queue.elements.extend(fields.many(fields.many(source.tensor))(document["entries"]))
        hold_elements(source.account, queue.elements)
        queue.closed = fields.flag(document["closed"])
        return queue

    def size(self) -> int:
        claimed = min(self._available(), self._consumers.first.want.count_wanted) if self._consumers else 0
        return len(self.elements) - claimed

    async def enqueue(self, elements: Sequence[Element]) -> None:
        """Puts the elements in as room appears. If the wait fails, those that went in stay."""
        if self.closed:
            raise self._closed_to_producers()
        hold_elements(self._account, elements)
        if not self._producers and self._has_room_for(len(elements)):
            self.admit(elements)
            return
        pending = deque(elements)
        try:
            waiter = self._producers.park(pending)
            self._settle()
            with waiting_on("queue", self.name):
                await waiter.outcome(undo=let_stand)
        finally:
            release_elements(self._account, pending)

    def admit(self, elements: Sequence[Element]) -> None:
        """Takes over elements that are on the ledger already, whatever the capacity."""
        self._add(elements)
        self._settle()

    async def take(self, count: int, *, may_be_short: bool = False) -> list[Element]:
        """Waits for `count` elements, which the caller must then `commit` or `give_back`."""
        if not self._consumers and self._available() >= count:
            taken = self._remove(count)
            self._settle()
            return taken
        waiter = self._consumers.park(_Batch(count, may_be_short))
        self._settle()
        with waiting_on("queue", self.name):
            return await waiter.outcome(undo=self.give_back)

    def commit(self, taken: list[Element]) -> None:
        release_elements(self._account, taken)

    def give_back(self, taken: list[Element]) -> None:
        if self._destroyed:
            release_elements(self._account, taken)
        else:
            self.elements.extendleft(reversed(taken))
            if self.spec.priority:
                self._sort()
            self._settle()

    async def close(self, *, cancel_pending_enqueues: bool) -> None:
        """Refuses later enqueues. Blocked ones are cancelled, or else waited for."""
        if self._producers and not cancel_pending_enqueues:
            with waiting_on("queue", self.name):
                await self._producers.park(None).outcome(undo=let_stand)
            return
        if self.closed and not cancel_pending_enqueues:
            raise self._closed_to_producers()
        self.close_now()

    def close_now(self) -> None:
        self.closed = True
        self._settle()

    def destroy(self) -> None:
        self.closed = self._destroyed = True
        for consumer in self._consumers.waiters():
            consumer.fail(Cancelled(f"queue {quote(self.name)} was destroyed"))
        release_elements(self._account, self.elements)
        self.elements.clear()
        self._settle()

    def _closed_to_producers(self) -> Cancelled:
        return Cancelled(f"queue {quote(self.name)} is closed", "QUEUE_CLOSED")

    def _available(self) -> int:
        return len(self.elements) if self.closed else max(0, len(self.elements) - self.spec.min_after_dequeue)

    def _has_room_for(self, count: int) -> bool:
        capacity = self.spec.capacity
        if capacity > 0 and self._consumers:
            capacity += self._consumers.first.want.count_wanted
        return capacity < 0 or len(self.elements) + count <= capacity

    def _add(self, elements: Sequence[Element]) -> None:
        if self.spec.priority and len(elements) <= len(self.elements) // 32:
            for element in elements:
                bisect.insort(self.elements, element, key=_priority)
            return
        self.elements.extend(elements)
        if self.spec.priority:
            self._sort()

    def _sort(self) -> None:
        self.elements = deque(sorted(self.elements, key=_priority))

    def _remove(self, count: int) -> list[Element]:
        elements, taken = self.elements, []
        for _ in range(count):
            if self.shuffler is not None:
                chosen = self.shuffler.randrange(len(elements))
                elements[0], elements[chosen] = elements[chosen], elements[0]
            taken.append(elements.popleft())
        return taken

    def _settle(self) -> None:
        while (self._producers and self._serve_producer()) or (self._consumers and self._serve_consumer()):
            pass

    def _serve_producer(self) -> bool:
        producer = self._producers.first
        pending = producer.want
        if self.closed:
            producer.fail(self._closed_to_producers())
            return True
        if pending is None:
            self.closed = True
        while pending and self._has_room_for(1):
            self._add([pending.popleft()])
        if not pending:
            producer.serve(None)
        return not pending

    def _serve_consumer(self) -> bool:
        consumer = self._consumers.first
        count, may_be_short = consumer.want
        available = self._available()
        if available >= count or (self.closed and may_be_short and available):
            consumer.serve(self._remove(min(count, available)))
        elif self.closed:
            consumer.fail(
                OutOfRange(
                    f"queue {quote(self.name)} is closed, and has {available} of the {count} elements asked for",
                    "QUEUE_CLOSED",
                )
            )
        return consumer.done()
