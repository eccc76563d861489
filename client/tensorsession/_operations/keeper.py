"""Renews a session's lease, and frees on the server what Python has dropped."""

from __future__ import annotations

import contextlib
import gc
import queue
import threading
import time
from collections.abc import Callable

from tensorsession._cluster.shards import Shards
from tensorsession._operations.drivers import Op, drive
from tensorsession._transport.calls import Call
from tensorsession._transport.connection import Connection
from tensorsession._transport.link import Answer
from tensorsession.errors import Error, NotFound
from tensorsession.v1.session_pb2 import RenewSessionRequest, RunRequest

LONGEST_RENEW_INTERVAL = 10.0
_TICK_SECONDS = 0.5
# Dropped handles gather this long, so that a loop which drops one each step does not double its calls.
_GATHER_SECONDS = 0.02
# With this much dropped, a call that may need the room frees it first.
_URGENT_BYTES = 1024**2

_collecting_thread: int | None = None


def _note_collection(phase: str, _: object) -> None:
    global _collecting_thread
    _collecting_thread = threading.get_ident() if phase == "start" else None


gc.callbacks.append(_note_collection)


def in_collection() -> bool:
    """Whether the cycle collector is running this code, perhaps in the middle of another call. Then it must `defer`."""
    return _collecting_thread == threading.get_ident()


class Keeper:
    def __init__(self, connection: Connection, session_id: str, lease: float, shards: Shards | None) -> None:
        self._shards = shards
        self._connection = connection
        self._session_id = session_id
        self._interval = min(lease / 4, LONGEST_RENEW_INTERVAL)
        self._dropped: dict[str, None] = {}
        self._dropped_bytes = 0
        self._riding: set[str] = set()  # those of the dropped that a run in progress has named
        self._chores: queue.SimpleQueue[Op[object] | None] = queue.SimpleQueue()
        self._stopped = False
        threading.Thread(target=self._work, name="tensorsession-keeper", daemon=True).start()
        if shards is not None:
            threading.Thread(target=self._tend, args=(shards,), name="tensorsession-shards", daemon=True).start()

    def release_later(self, name: str, size: int = 0) -> None:
        """Safe in a finalizer: it takes no lock."""
        if not self._stopped:
            self._dropped[name] = None
            self._dropped_bytes += size
            self._chores.put(None)

    def defer(self, operation: Op[object]) -> None:
        """Runs it soon, and ignores its errors. Safe in a finalizer."""
        if not self._stopped:
            self._chores.put(operation)

    @property
    def urgent(self) -> bool:
        return self._dropped_bytes >= _URGENT_BYTES

    def flush(self) -> Op[None]:
        """Frees what has been dropped, now."""
        if self._dropped:
            yield from self._renew(RenewSessionRequest())

    def free_with(self, request: RunRequest, call: Callable[[], Call]) -> Op[Answer]:
        """Makes a run's call, which frees what has been dropped before it starts."""
        names, size = list(self._dropped.copy()), self._dropped_bytes
        request.release[:] = names
        self._riding.update(names)
        try:
            answer: Answer = yield call()
        finally:
            self._riding.difference_update(names)
        if answer.message.released:
            self._forget(names, size)
        return answer

    def stop(self) -> None:
        self._stopped = True
        self._chores.put(None)

    def _renew(self, request: RenewSessionRequest) -> Op[None]:
        names, size = list(self._dropped.copy()), self._dropped_bytes
        request.session_id = self._session_id
        request.release.extend(names)
        yield Call(request)
        self._forget(names, size)

    def _forget(self, names: list[str], size: int) -> None:
        """Only once the server has freed them, so that a flush on another thread does not miss them."""
        for name in names:
            self._dropped.pop(name, None)
        self._dropped_bytes = max(0, self._dropped_bytes - size) if self._dropped else 0

    def _work(self) -> None:
        renewed = time.monotonic()
        while not self._stopped:
            with contextlib.suppress(queue.Empty):
                chores = [self._chores.get(timeout=min(_TICK_SECONDS, self._interval))]
                time.sleep(0 if chores[0] else _GATHER_SECONDS)
                chores += [self._chores.get() for _ in range(self._chores.qsize())]
                for chore in filter(None, chores):
                    with contextlib.suppress(Error):
                        drive(self._connection, chore)
            acknowledged = self._connection.slots.acknowledgements()
            unsent = self._dropped.copy().keys() - self._riding
            if acknowledged or unsent or time.monotonic() - renewed >= self._interval:
                renewed = time.monotonic()
                try:
                    drive(self._connection, self._renew(RenewSessionRequest(acknowledged=acknowledged)))
                except NotFound:  # the session has ended, as its user's next call will say
                    self._dropped.clear()
                    if self._shards is not None:  # they have not heard, and would go on serving it
                        self._shards.close()
                except Error:
                    pass

    def _tend(self, shards: Shards) -> None:
        """On a thread of its own, as the session's shard may be down while others have lent it items."""
        renewed = time.monotonic()
        while not self._stopped:
            time.sleep(min(_TICK_SECONDS, self._interval))
            shards.acknowledge()
            if time.monotonic() - renewed >= self._interval:
                renewed = time.monotonic()
                shards.renew()
