"""A model that sessions share. It outlasts its versions."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable, Mapping, Sequence

from tensorsession._protocol import messages as m
from tensorsession._protocol.dtypes import Array
from tensorsession.errors import Error
from tensorsession_server.memory.ledger import Account
from tensorsession_server.models.batching import Answer, Batcher, require_first_axis
from tensorsession_server.models.signature import Signature
from tensorsession_server.models.stats import Tally
from tensorsession_server.models.version import Version


class Model:
    """Whoever makes it has acquired it. Calls of `open`, `call` and `admit` are for one who has."""

    def __init__(
        self,
        model_id: str,
        shared_name: str,
        version: Version,
        account: Account,
        max_queue: int,
        forget: Callable[[Model], None],
    ) -> None:
        self.id = model_id
        self.shared_name = shared_name
        self.version = version
        self.created = time.time()
        self.calls = 0
        self.tally = Tally()
        self.one_update_at_a_time = asyncio.Lock()
        # For each signature that has been opened.
        self.batchers: dict[str, Batcher] = {}
        self._account = account
        self._max_queue = max_queue
        self._forget = forget
        self._users = 1
        self._earlier_restarts = 0

    @property
    def nbytes(self) -> int:
        return self.version.loaded.nbytes if self.version.loaded else 0

    @property
    def label(self) -> str:
        """For metrics. An update from bytes does not change it, unless the model had a file's name."""
        return self.shared_name or self.version.source.name or self.id[:8]

    def acquire(self) -> Model:
        self._users += 1
        return self

    def release(self) -> None:
        self._users -= 1
        if not self._users:
            self._forget(self)
            self.version.release()

    def stats(self, signature: str | None = None) -> m.ModelStats:
        """The settings are those of that signature, or else of any that is batched."""
        batched = [each for name, each in self.batchers.items() if each.max_batch and signature in (name, None)]
        tally, loaded = self.tally, self.version.loaded
        return m.ModelStats(
            shared_name=self.shared_name,
            version=self.version.number,
            max_batch=batched[0].max_batch if batched else None,
            max_delay=batched[0].max_delay if batched else None,
            waiting_calls=sum([each.waiting for each in self.batchers.values()]),
            total_calls=tally.queue_seconds.count,
            total_batches=tally.batch_rows.count,
            total_rows=int(tally.batch_rows.total),
            queue_seconds=tally.queue_seconds.total,
            run_seconds=tally.run_seconds,
            restarts=self._earlier_restarts + (loaded.restarts if loaded else 0),
        )

    async def open(self, name: str, max_batch: int | None, max_delay: float | None) -> Signature:
        """Loads the model if need be, and states how the calls of a signature are batched."""
        signature = await self._signature(name)
        if max_batch:
            require_first_axis(signature)
        self.configure(name, max_batch, max_delay)
        return signature

    def configure(self, name: str, max_batch: int | None, max_delay: float | None) -> None:
        batcher = self.batchers.get(name)
        if batcher is None:
            batcher = Batcher(functools.partial(self._run, name), self.tally, self._account, self._max_queue)
        batcher.configure(max_batch, max_delay)
        self.batchers[name] = batcher

    async def call(self, signature: str, feeds: Mapping[str, Array], outputs: tuple[str, ...]) -> Answer:
        self._users += 1
        self.calls += 1
        try:
            (await self._signature(signature)).check(feeds, outputs)
            return await self.batchers[signature].call(feeds, outputs)
        finally:
            self.calls -= 1
            self.release()

    async def admit(self, version: Version) -> None:
        """Loads a version, and refuses it unless every call that the model takes now would suit it."""
        loaded = await version.ready()
        for name, batcher in list(self.batchers.items()):
            new, old = await loaded.signature(name), None
            with contextlib.suppress(Error):  # after a restart, the version that it has may not load
                old = await self._signature(name)
            if old is not None:
                new.require_replaces(old)
            if batcher.max_batch:
                require_first_axis(new)

    def replace(self, version: Version, number: int) -> None:
        """Batches that have begun end on the version that they have."""
        old, self.version, version.number = self.version, version.acquire(), number
        self._earlier_restarts += old.loaded.restarts if old.loaded else 0
        old.release()

    async def _signature(self, name: str) -> Signature:
        version = self.version.acquire()
        try:
            return await (version.loaded or await version.ready()).signature(name)
        finally:
            version.release()

    async def _run(self, signature: str, feeds: Mapping[str, Array], outputs: Sequence[str]) -> tuple[list[Array], int]:
        version = self.version.acquire()
        try:
            return await (version.loaded or await version.ready()).call(signature, feeds, outputs), version.number
        finally:
            version.release()
