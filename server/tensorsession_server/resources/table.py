"""Lookup tables. The entries lie in a few sorted arrays, so that a batch of keys is found with no Python loop."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass
from typing import NamedTuple

from tensorsession._protocol.dtypes import Array, DType
from tensorsession._protocol.text import quote
from tensorsession.errors import Aborted
from tensorsession_server.memory.ledger import Account
from tensorsession_server.resources import fields
from tensorsession_server.resources.registry import Document, Resource, Source, Usage


class Layer(NamedTuple):
    """Distinct keys in rising order, and their values. A key that is not `live` has been removed."""

    keys: Array
    values: Array
    live: Array


class Entries(NamedTuple):
    """The oldest and largest layer is first. A key in a later layer hides the same key in those before it."""

    layers: tuple[Layer, ...] = ()
    size: int = 0


class Buckets(NamedTuple):
    """The settings of a dense hash table."""

    empty_key: Array
    deleted_key: Array | None
    initial_count: int
    max_load: float


@dataclass(frozen=True)
class TableSpec:
    key_dtype: DType
    value_dtype: DType
    value_shape: tuple[int, ...]
    mutable: bool
    buckets: Buckets | None = None

    @property
    def key_shape(self) -> tuple[int, ...]:
        return () if self.buckets is None else self.buckets.empty_key.shape

    @property
    def reserved_keys(self) -> list[Array]:
        return [] if self.buckets is None else [key for key in self.buckets[:2] if key is not None]


class Table(Resource, kind="table"):
    """A cell that points to its entries. One that is not mutable is uninitialized while it has none."""

    def __init__(self, account: Account, name: str, spec: TableSpec) -> None:
        self.name = name
        self.spec = spec
        self.entries = Entries()
        # Held by a change while it is away on the pool.
        self.lock = asyncio.Lock()
        self._account = account
        self._destroyed = False
        account.hold_all(spec.reserved_keys)

    def store(self, entries: Entries) -> None:
        if self._destroyed:
            raise Aborted(f"table {quote(self.name)} was destroyed during the run")
        self._account.hold_all(array for layer in entries.layers for array in layer)
        self._account.release_all(array for layer in self.entries.layers for array in layer)
        self.entries = entries

    def usage(self) -> Usage:
        return Usage(self.entries.size, sum(array.nbytes for layer in self.entries.layers for array in layer))

    def capture(self) -> Document:
        return {**vars(self.spec), "size": self.entries.size, "entries": self.entries.layers}

    @classmethod
    def restore(cls, document: Document, source: Source) -> Table:
        dtypes = fields.dtype(document["key_dtype"]), fields.dtype(document["value_dtype"])
        settings = fields.row(source.tensor, fields.maybe(source.tensor), fields.between(1, 2**63), float)
        buckets = Buckets(*settings(document["buckets"])) if document.get("buckets") else None
        fields.require(buckets is None or 0 < buckets.max_load < 1, "a load factor out of range")
        spec = TableSpec(*dtypes, fields.shape(document["value_shape"]), fields.flag(document["mutable"]), buckets)
        table = cls(source.account, source.name, spec)
        layers = tuple(Layer(*fields.many(source.tensor)(entry)) for entry in document["entries"])
        table.store(Entries(layers, fields.length(document["size"])))
        return table

    def destroy(self) -> None:
        self.store(Entries())
        self._account.release_all(self.spec.reserved_keys)
        self._destroyed = True
