"""What a kernel that touches state is given."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tensorsession._protocol.dtypes import Array
from tensorsession_server.kernels.io.files import Files
from tensorsession_server.memory.ledger import Account
from tensorsession_server.models.batching import BatchRecord
from tensorsession_server.models.table import ModelTable
from tensorsession_server.resources.containers import Containers
from tensorsession_server.resources.handles import HandleTable


@dataclass(slots=True)
class SessionState:
    """The state that a session's runs can reach."""

    account: Account
    handles: HandleTable
    containers: Containers
    models: ModelTable
    files: Files
    # What a node keeps between runs, by node name: a random generator, a queue with no shared_name.
    # Whatever has a `destroy` method is destroyed with the session.
    private: dict[str, Any] = field(default_factory=dict)
    # Of items that runs have unstaged from other shards. A run goes on meanwhile, and its reply waits for them.
    removals: set[asyncio.Future[None]] = field(default_factory=set)

    def destroy(self) -> None:
        self.handles.clear()
        self.models.clear()
        for thing in self.private.values():
            if hasattr(thing, "destroy"):
                thing.destroy()
        self.private.clear()


class Context:
    """One run. The engine calls `close` when the run ends, however it ends."""

    __slots__ = ("_at_exit", "model_calls", "new_handles", "session")

    def __init__(self, session: SessionState) -> None:
        self.session = session
        # By node name, the handle and tensor to store if the run succeeds and fetches that node.
        self.new_handles: dict[str, tuple[str, Array]] = {}
        # For the trace, by node name: how many outputs the model gave in that node's latest call, and its batch.
        self.model_calls: dict[str, tuple[int, BatchRecord]] = {}
        self._at_exit: list[Callable[[], None]] = []

    def at_exit(self, callback: Callable[[], None]) -> None:
        self._at_exit.append(callback)

    def close(self) -> None:
        while self._at_exit:
            self._at_exit.pop()()
