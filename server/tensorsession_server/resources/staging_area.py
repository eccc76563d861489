"""The buffer behind `Stage` and `Unstage`: first in, first out, bounded by count and by bytes."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from tensorsession._protocol.text import format_bytes, quote
from tensorsession.errors import Cancelled, ResourceExhausted
from tensorsession_server.memory.ledger import Account
from tensorsession_server.memory.values import size_of
from tensorsession_server.resources import fields
from tensorsession_server.resources.elements import Element, cause_among, hold_elements, let_stand, release_elements
from tensorsession_server.resources.registry import Document, Resource, Source, Usage, Wait
from tensorsession_server.resources.waiting import WaitingRoom, WaitQueue, waiting_on


def _bytes_of(element: Element) -> int:
    return sum(map(size_of, element))


class StagingArea(Resource, kind="staging area"):
    """A limit of 0 is no limit."""

    def __init__(self, account: Account, room: WaitingRoom, name: str, capacity: int, memory_limit: int) -> None:
        self.name = name
        self.capacity = capacity
        self.memory_limit = memory_limit
        self.elements: deque[Element] = deque()
        self._account = account
        self._bytes = 0
        self._destroyed = False
        # A producer's list holds its element until that goes in.
        self._producers: WaitQueue[list[Element], None] = WaitQueue(room, self._settle)
        self._consumers: WaitQueue[None, Element] = WaitQueue(room, self._settle)
        self._peekers: WaitQueue[int, Element] = WaitQueue(room, self._settle)

    def waits(self) -> Iterator[Wait]:
        for line in (self._producers, self._consumers, self._peekers):
            yield from (Wait(waiter, line is self._producers) for waiter in line.waiters())

    def cause_of(self, wait: Wait) -> str:
        return cause_among(len(self.elements), producing=wait.producing)

    def usage(self) -> Usage:
        return Usage(len(self.elements), self._bytes)

    def capture(self) -> Document:
        return {"capacity": self.capacity, "memory_limit": self.memory_limit, "entries": list(self.elements)}

    @classmethod
    def restore(cls, document: Document, source: Source) -> StagingArea:
        limits = fields.integer(document["capacity"]), fields.integer(document["memory_limit"])
        area = cls(source.account, source.containers.waiting_room, source.name, *limits)
        elements = fields.many(fields.many(source.tensor))(document["entries"])
        hold_elements(source.account, elements)
        for element in reversed(elements):
            area.give_back(element)
        return area

    async def put(self, element: Element) -> None:
        size = _bytes_of(element)
        if 0 < self.memory_limit < size:
            raise ResourceExhausted(
                f"{format_bytes(size)} can never fit in staging area {quote(self.name)}, whose memory_limit is "
                f"{format_bytes(self.memory_limit)}"
            )
        pending = [element]
        hold_elements(self._account, pending)
        try:
            if not self._producers and self._has_room_for(element):
                self._admit(pending)
                self._settle()
            else:
                with waiting_on("staging area", self.name):
                    await self._producers.park(pending).outcome(undo=let_stand)
        finally:
            release_elements(self._account, pending)

    async def take(self) -> Element:
        """Waits for the oldest element, which the caller must then `commit` or `give_back`."""
        if not self.elements:
            with waiting_on("staging area", self.name):
                return await self._consumers.park(None).outcome(undo=self.give_back)
        return self._remove_oldest()

    def commit(self, element: Element) -> None:
        release_elements(self._account, [element])
        self._settle()

    def give_back(self, element: Element) -> None:
        if self._destroyed:
            release_elements(self._account, [element])
            return
        self.elements.appendleft(element)
        self._bytes += _bytes_of(element)
        self._settle()

    async def peek(self, index: int) -> Element:
        if index < len(self.elements):
            return self.elements[index]
        with waiting_on("staging area", self.name):
            return await self._peekers.park(index).outcome(undo=let_stand)

    def clear(self) -> None:
        release_elements(self._account, self.elements)
        self.elements.clear()
        self._bytes = 0
        self._settle()

    def destroy(self) -> None:
        self._destroyed = True
        for line in (self._producers, self._consumers, self._peekers):
            for waiter in line.waiters():
                waiter.fail(Cancelled(f"staging area {quote(self.name)} was destroyed"))
        self.clear()

    def _has_room_for(self, element: Element) -> bool:
        if 0 < self.capacity <= len(self.elements):
            return False
        return not self.memory_limit or self._bytes + _bytes_of(element) <= self.memory_limit

    def _admit(self, pending: list[Element]) -> None:
        self.elements.append(pending.pop())
        self._bytes += _bytes_of(self.elements[-1])
        if self._peekers:
            for peeker in self._peekers.waiters():
                if peeker.want < len(self.elements):
                    peeker.serve(self.elements[peeker.want])

    def _remove_oldest(self) -> Element:
        self._bytes -= _bytes_of(self.elements[0])
        return self.elements.popleft()

    def _settle(self) -> None:
        while True:
            if self._consumers and self.elements:
                self._consumers.first.serve(self._remove_oldest())
            elif self._producers and self._has_room_for(self._producers.first.want[0]):
                self._admit(self._producers.first.want)
                self._producers.first.serve(None)
            else:
                return
