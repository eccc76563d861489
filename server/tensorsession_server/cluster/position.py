"""What this shard has, and what it may serve while the cluster is resized."""

from __future__ import annotations

from tensorsession._protocol.placement import RESIZING, Placement
from tensorsession.errors import FailedPrecondition


class Position:
    def __init__(self, index: int, placement: Placement) -> None:
        self.index = index
        self.placement = placement
        # During a resize: the placements before and after it. Nothing that it moves is lent.
        self.change: tuple[Placement, Placement] | None = None
        # Whether nothing that it moves is served at all.
        self.paused = False

    def moves(self, container: str, name: str) -> bool:
        """Whether a resize is giving that name another owner."""
        return self.change is not None and len({each.shard_of_map(container, name) for each in self.change}) > 1

    def owns(self, container: str, name: str) -> bool:
        is_owner = self.placement.shard_of_map(container, name) == self.index
        return is_owner and not (self.paused and self.moves(container, name))


def resizing() -> FailedPrecondition:
    return FailedPrecondition(
        "the cluster is being resized, and this call did not run; if `tensorsession cluster resize` was interrupted, "
        "run it again",
        RESIZING,
    )
