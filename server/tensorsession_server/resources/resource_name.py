"""What a resource tensor holds for a variable, a queue, a table or a stack."""

from __future__ import annotations

from dataclasses import dataclass

from tensorsession._protocol.text import quote


@dataclass(frozen=True, slots=True)
class ResourceName:
    """It is looked up at each use, so it may name something that does not exist yet, or any more."""

    kind: type
    # None for what a session keeps to itself.
    container: str | None
    name: str

    def __str__(self) -> str:
        where = f" in container {quote(self.container)}" if self.container else ""
        return f"{self.kind.__name__} {quote(self.name)}{where}"
