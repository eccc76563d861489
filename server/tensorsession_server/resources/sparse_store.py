"""Sparse tensors that wait under integer handles, while the handles go through a queue."""

from __future__ import annotations

from collections.abc import Sequence

from tensorsession.errors import InvalidArgument
from tensorsession_server.memory.ledger import Account
from tensorsession_server.resources import fields
from tensorsession_server.resources.elements import Element, hold_elements, release_elements
from tensorsession_server.resources.registry import Document, Resource, Source, Usage


class SparseStore(Resource, kind="sparse_store", noun="sparse tensor map"):
    def __init__(self, account: Account) -> None:
        self._account = account
        self._elements: dict[int, Element] = {}
        self._next_handle = 0

    def add(self, elements: Sequence[Element]) -> range:
        hold_elements(self._account, elements)
        handles = range(self._next_handle, self._next_handle + len(elements))
        self._elements.update(zip(handles, elements, strict=True))
        self._next_handle = handles.stop
        return handles

    def find(self, handles: Sequence[int]) -> list[Element]:
        if len(set(handles)) < len(handles):
            raise InvalidArgument("a sparse tensor can be taken only once, but a handle is repeated")
        for handle in handles:
            if handle not in self._elements:
                raise InvalidArgument(f"no sparse tensor has handle {handle}: it was never added, or has been taken")
        return [self._elements[handle] for handle in handles]

    def remove(self, handles: Sequence[int]) -> None:
        release_elements(self._account, self.find(handles))
        for handle in handles:
            del self._elements[handle]

    def usage(self) -> Usage:
        return Usage(len(self._elements), sum(tensor.nbytes for each in self._elements.values() for tensor in each))

    def capture(self) -> Document:
        return {"next_handle": self._next_handle, "entries": list(self._elements.items())}

    @classmethod
    def restore(cls, document: Document, source: Source) -> SparseStore:
        store = cls(source.account)
        store._next_handle = fields.length(document["next_handle"])
        entry = fields.row(fields.length, fields.row(source.tensor, source.tensor, source.tensor))
        store._elements = dict(fields.many(entry)(document["entries"]))
        hold_elements(source.account, store._elements.values())
        return store

    def destroy(self) -> None:
        self.remove(list(self._elements))
