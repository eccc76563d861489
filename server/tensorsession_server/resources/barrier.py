"""Tuples that arrive a component at a time under string keys, and leave when they are whole, the oldest first."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from tensorsession._protocol.dtypes import STRING, Array
from tensorsession._protocol.text import quote
from tensorsession.errors import Cancelled, InvalidArgument
from tensorsession_server.memory.ledger import Account
from tensorsession_server.resources import fields
from tensorsession_server.resources.elements import Element, hold_elements, release_elements
from tensorsession_server.resources.queue import Queue
from tensorsession_server.resources.registry import Document, Resource, Source, Usage, Wait

# A tuple's number and key come before its components.
HEAD = 2

_Partial = tuple[Array | None, ...]


def _present(partial: _Partial) -> Element:
    return tuple(tensor for tensor in partial if tensor is not None)


class Barrier(Resource, kind="barrier"):
    def __init__(self, account: Account, ready: Queue) -> None:
        # Ordered by number. The tuples that one insert begins all have the same.
        self.ready = ready
        self.incomplete: dict[bytes, _Partial] = {}
        self.closed = False
        self._account = account
        self._next_number = -(2**63)

    def insert(self, component: int, keys: Sequence[bytes], values: Sequence[Array]) -> None:
        """Inserts them all, or none."""
        name, number = quote(self.ready.name), np.array(self._next_number, np.int64)
        if self.ready.closed or (self.closed and any(key not in self.incomplete for key in keys)):
            raise Cancelled(f"barrier {name} is closed", "QUEUE_CLOSED")
        blanks = [None] * (len(self.ready.spec.component_types) - HEAD)
        changed: dict[bytes, _Partial] = {}
        for key, value in zip(keys, values, strict=True):
            parts = list(changed.get(key) or self.incomplete.get(key) or (number, np.array(key, STRING), *blanks))
            if parts[HEAD + component] is not None:
                raise InvalidArgument(f"key {quote(key)} of barrier {name} already has component {component}")
            parts[HEAD + component] = value
            changed[key] = tuple(parts)
        hold_elements(self._account, list(map(_present, changed.values())))
        replaced = [self.incomplete.pop(key) for key in changed if key in self.incomplete]
        release_elements(self._account, list(map(_present, replaced)))
        self._next_number += len(replaced) < len(changed)
        whole = []
        for key, partial in changed.items():
            if len(present := _present(partial)) == len(partial):
                whole.append(present)
            else:
                self.incomplete[key] = partial
        self.ready.admit(whole)
        if self.closed and not self.incomplete:
            self.ready.close_now()

    def close(self, *, drop_incomplete: bool) -> None:
        """Refuses new keys. Unless they are dropped, the tuples that have been begun may still be finished."""
        if self.closed and (self.ready.closed or not drop_incomplete):
            raise Cancelled(f"barrier {quote(self.ready.name)} is closed", "QUEUE_CLOSED")
        self.closed = True
        if drop_incomplete:
            self._drop_incomplete()
        if not self.incomplete:
            self.ready.close_now()

    def _drop_incomplete(self) -> None:
        release_elements(self._account, list(map(_present, self.incomplete.values())))
        self.incomplete.clear()

    def waits(self) -> Iterator[Wait]:
        return self.ready.waits()

    def cause_of(self, wait: Wait) -> str:
        return self.ready.cause_of(wait)

    def usage(self) -> Usage:
        size, held_bytes = self.ready.usage()
        partial_bytes = sum(tensor.nbytes for partial in self.incomplete.values() for tensor in _present(partial))
        return Usage(size + len(self.incomplete), held_bytes + partial_bytes)

    def capture(self) -> Document:
        queue = self.ready.capture()
        entries = [*queue["entries"], *self.incomplete.values()]
        return {**queue, "entries": entries, "refuses_keys": self.closed, "next_number": self._next_number}

    @classmethod
    def restore(cls, document: Document, source: Source) -> Barrier:
        whole = [entry for entry in document["entries"] if None not in entry]
        barrier = cls(source.account, Queue.restore({**document, "entries": whole}, source))
        barrier.closed = fields.flag(document["refuses_keys"])
        barrier._next_number = fields.integer(document["next_number"])
        partials = [fields.many(fields.maybe(source.tensor))(entry) for entry in document["entries"] if None in entry]
        hold_elements(source.account, list(map(_present, partials)))
        barrier.incomplete = {partial[1].item(): partial for partial in partials}
        return barrier

    def destroy(self) -> None:
        self._drop_incomplete()
        self.ready.destroy()
