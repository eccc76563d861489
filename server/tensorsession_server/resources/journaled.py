"""A kind of resource that the log can keep as its chunks, a whole document, and documents of what changed since."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

from tensorsession._protocol.dtypes import Array
from tensorsession_server.memory.chunks import Chunk
from tensorsession_server.resources.containers import Containers
from tensorsession_server.resources.registry import Document, Resource


class ResourceJournal(Protocol):
    def before_change(self, *, urgent: bool) -> None:
        """A change that is not `urgent` is written with the next that is."""

    def on_chunk(self, chunk: Chunk, label: int | Array | None) -> None:
        """It has come, or with no `label` gone."""

    def on_all_change(self) -> None:
        """The earlier documents no longer count."""

    def require_room(self, size: int) -> None: ...

    def may_copy(self, size: int) -> bool: ...

    def before_serving(self) -> None: ...

    def before_destroy(self) -> None: ...


class Journaled(Resource, kind=""):
    journal: ResourceJournal | None = None

    @classmethod
    @abstractmethod
    def named(cls, containers: Containers, container: str, name: str) -> Journaled: ...

    @property
    @abstractmethod
    def was_used(self) -> bool:
        """Whether any call has changed more than its settings."""

    @abstractmethod
    def on_journal(self) -> None:
        """It has been given its `journal`."""

    @abstractmethod
    def chunks(self) -> Iterator[tuple[Chunk, int | Array]]:
        """Each with its label, which is a number or an array of int64."""

    @abstractmethod
    def changes(self, *, whole: bool) -> Document:
        """What has changed since the last call, or all of it. It names no chunk, and has its arrays under "arrays"."""

    @abstractmethod
    def load(self, documents: Sequence[Document], chunks: Iterable[tuple[Chunk, Any]]) -> None:
        """In place of all that it has."""

    @abstractmethod
    def settle(self) -> None:
        """Serves the waiters that it can after a `load`."""


def with_arrays(stored: Document, tensor: Callable[[Any], Array]) -> Document:
    return stored | {"arrays": {name: tensor(number) for name, number in stored["arrays"].items()}}
