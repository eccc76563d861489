"""The kinds of resource. Snapshots, listings, drains and resets ask a resource about itself, and know no kind."""

from __future__ import annotations

import importlib
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

from tensorsession._protocol.dtypes import Array
from tensorsession_server.memory.chunks import Chunk
from tensorsession_server.memory.ledger import Account
from tensorsession_server.resources.waiting import Waiter

if TYPE_CHECKING:
    from tensorsession_server.resources.containers import Containers

# JSON, with tensors, chunks and dtypes anywhere in it. A long list belongs under "entries", which is stored in pieces.
Document: TypeAlias = dict[str, Any]

KINDS: dict[str, type[Resource]] = {}


class Usage(NamedTuple):
    size: int  # in its own unit: items, elements or entries
    held_bytes: int


class Wait(NamedTuple):
    waiter: Waiter[Any, Any]
    producing: bool
    key: int | None = None


class Source(NamedTuple):
    """Where a resource is restored to, and what gives each tensor or chunk that a document names."""

    containers: Containers
    account: Account
    container: str
    name: str
    tensor: Callable[[Any], Array]
    chunk: Callable[[Any], Chunk]


class Resource(ABC):
    """A subclass states its `kind`, which names it in stored state and so may never change."""

    kind: ClassVar[str]
    # What a listing calls it.
    noun: ClassVar[str]

    def __init_subclass__(cls, *, kind: str, noun: str = "") -> None:
        if not kind:  # a base for others
            return
        missing = [name for name in dir(cls) if getattr(getattr(cls, name, None), "__isabstractmethod__", False)]
        if missing or kind in KINDS:
            fault = f"lacks {', '.join(sorted(missing))}" if missing else "is registered already"
            raise TypeError(f"the resource kind {kind!r} {fault}")
        cls.kind, cls.noun, KINDS[kind] = kind, noun or kind, cls

    @abstractmethod
    def usage(self) -> Usage: ...

    @abstractmethod
    def capture(self) -> Document | None:
        """Its state now, by reference, in a form that later changes leave alone. None if the log has it instead."""

    @classmethod
    @abstractmethod
    def restore(cls, document: Document, source: Source) -> Resource:
        """It reads the document with `fields`, which refuses what is damaged."""

    @abstractmethod
    def destroy(self) -> None:
        """Frees its tensors and fails its waiters. Nothing finds it by name afterwards."""

    def waits(self) -> Iterator[Wait]:
        return iter(())

    def cause_of(self, wait: Wait) -> str:
        """Why that call is blocked, in words."""
        raise NotImplementedError


def import_kinds() -> None:
    """A server imports most of them only when a graph needs them, but stored state may have any."""
    for module in pkgutil.walk_packages([str(Path(__file__).parent)], f"{__package__}."):
        importlib.import_module(module.name)
