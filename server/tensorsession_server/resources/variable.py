"""Variables: cells that point to a tensor."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Sequence

from tensorsession._protocol.dtypes import Array, DType, dtype_name
from tensorsession._protocol.text import quote
from tensorsession.errors import Aborted, FailedPrecondition, InvalidArgument
from tensorsession_server.memory import identity
from tensorsession_server.memory.ledger import Account
from tensorsession_server.memory.values import Ref, compact, size_of
from tensorsession_server.resources import fields
from tensorsession_server.resources.registry import Document, Resource, Source, Usage
from tensorsession_server.resources.shapes import PartialShape

# The cell, the ledger's entry, and the argument of `getrefcount`.
_REFERENCES_WHEN_UNSHARED = 3


class Variable(Ref, Resource, kind="variable"):
    def __init__(self, account: Account, name: str, dtype: DType, declared_shape: PartialShape = None) -> None:
        self.name = name
        self.dtype = dtype
        self.declared_shape = declared_shape
        self.value: Array | None = None
        # Held by an update while it is away on the pool.
        self.lock = asyncio.Lock()
        self._account = account
        self._destroyed = False

    def read(self) -> Array:
        if self.value is None:
            self._require_alive()
            raise FailedPrecondition(f"variable {quote(self.name)} is uninitialized; run its initializer first")
        return self.value

    def assign(self, value: Array) -> None:
        self._require_alive()
        self.require_dtype(value.dtype)
        value = compact(value)
        self._account.hold(value)
        self._swap(value)

    def is_sole_owner(self) -> bool:
        """Whether nothing else can see the tensor: no run, handle, view or snapshot. Then it may change in place."""
        if self.value is None or self.dtype.hasobject or sys.getrefcount(self.value) != _REFERENCES_WHEN_UNSHARED:
            return False
        flags = self.value.flags
        identity.will_change(self.value)
        return flags.owndata and flags.writeable and flags.c_contiguous

    def require_dtype(self, dtype: DType) -> None:
        if dtype != self.dtype:
            raise InvalidArgument(
                f"variable {quote(self.name)} holds {dtype_name(self.dtype)}, not {dtype_name(dtype)}"
            )

    def usage(self) -> Usage:
        return Usage(0, 0) if self.value is None else Usage(self.value.size, size_of(self.value))

    def capture(self) -> Document:
        return {"label": self.name, "dtype": self.dtype, "shape": self.declared_shape, "value": self.value}

    @classmethod
    def restore(cls, document: Document, source: Source) -> Variable:
        dtype, shape = fields.dtype(document["dtype"]), fields.partial_shape(document["shape"])
        variable = cls(source.account, fields.text(document["label"]), dtype, shape)
        if document["value"] is not None:
            variable.assign(source.tensor(document["value"]))
        return variable

    def destroy(self) -> None:
        self._swap(None)
        self._destroyed = True

    def _swap(self, held: Array | None) -> None:
        if self.value is not None:
            self._account.release(self.value)
        self.value = held

    def _require_alive(self) -> None:
        if self._destroyed:
            raise Aborted(f"variable {quote(self.name)} was destroyed during the run")


class ResourceVariable(Variable, kind="resource variable", noun="variable"):
    """A kind of its own, since it may have the same name as a reference variable."""


def commit(variables: Sequence[Variable], before: Sequence[Array], after: Sequence[Array]) -> None:
    """Stores an update's results: all of them, or none if the ledger refuses.

    A variable that was assigned to while the update was on the pool keeps that value, as if the update came first.
    """
    for count, (variable, value) in enumerate(zip(variables, after, strict=True)):
        try:
            variable._account.hold(value)
        except Exception:
            for earlier, held in zip(variables[:count], after, strict=False):
                earlier._account.release(held)
            raise
    for variable, old, new in zip(variables, before, after, strict=True):
        if variable.value is old:
            variable._swap(new)
        else:
            variable._account.release(new)
