"""One set of a model's weights, from its load until the last call on it has ended."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from tensorsession._protocol.dtypes import Array
from tensorsession.errors import ResourceExhausted
from tensorsession_server.memory.ledger import Account
from tensorsession_server.models.loaded import LoadedModel


class Source(NamedTuple):
    """A `name` in the operator's directory, or else the `content` that a client sent. Equal ones have one `key`."""

    key: str
    name: str
    content: Array | None


class Version:
    """It is loaded when it is first needed. Whoever makes it has acquired it."""

    def __init__(
        self, source: Source, load: Callable[[Source], Awaitable[LoadedModel]], account: Account, *, stored: bool
    ) -> None:
        self.source = source
        self.number = 1
        self.loaded: LoadedModel | None = None
        self._load_source = load
        self._account = account
        self._stored = stored  # a snapshot may need the bytes that a client sent
        self._users = 1
        self._loading: asyncio.Task[LoadedModel] | None = None
        self._held = [] if source.content is None else [source.content]
        account.hold_all(self._held)

    def acquire(self) -> Version:
        self._users += 1
        return self

    def release(self) -> None:
        self._users -= 1
        if not self._users:
            if self._loading is not None:
                self._loading.cancel()
            self._release_content()
            if self.loaded is not None:
                self.loaded.close()
            self.loaded = None

    async def ready(self) -> LoadedModel:
        """For one who has acquired it. Callers share one load, and after a failure the next one tries again."""
        if self.loaded is not None:
            return self.loaded
        if self._loading is None:
            self._loading = asyncio.create_task(self._load())
            self._loading.add_done_callback(lambda task: task.cancelled() or task.exception())  # all may have left
        return await asyncio.shield(self._loading)

    async def _load(self) -> LoadedModel:
        try:
            self.loaded = await self._load_source(self.source)
        except OSError as error:  # such as a lack of descriptors or of processes
            raise ResourceExhausted(f"the server could not load the model: {error.strerror}; try again") from None
        finally:
            self._loading = None
        if not self._stored:
            self._release_content()
        return self.loaded

    def _release_content(self) -> None:
        self._account.release_all(self._held)
        self._held = []
