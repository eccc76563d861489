"""Takes, and iterating over a map by them. Each ends as it should, wherever its caller is interrupted."""

from __future__ import annotations

import contextlib
import os
import secrets
import sys
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from tensorsession._client import Client
from tensorsession._outputs import Outputs, error_text
from tensorsession._protocol import messages as m
from tensorsession._routing import takes
from tensorsession._transport import background
from tensorsession._transport.drivers import Execution, Op
from tensorsession.errors import Aborted, DeadlineExceeded, Error, OutOfRange


class _Lent(ABC):
    """Items that are out. In a forked child they are the parent's, and their end does nothing."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._pid = os.getpid()

    @property
    @abstractmethod
    def _unfinished(self) -> bool: ...

    @abstractmethod
    def end(self) -> Op[None]:
        """It may be cut short, and run again."""

    def finish(self) -> None:
        if not self._is_due():
            return
        # After Ctrl-C the caller does not wait, and a generator may be collected on the background thread.
        if background.is_current() or isinstance(sys.exc_info()[1], KeyboardInterrupt):
            self._finish_later()
            return
        try:
            Execution(self._client.pending).block(self.end())
        except BaseException:
            self._finish_later()
            raise

    async def finish_on_loop(self) -> None:
        try:
            if self._is_due():
                await Execution(self._client.pending).run(self.end())
        except BaseException:
            self._finish_later()
            raise

    def _is_due(self) -> bool:
        return self._unfinished and self._pid == os.getpid() and not self._client.closed

    def _finish_later(self) -> None:
        if self._unfinished:
            self._client.pending.add(Execution().start(self.end()), undoes=True)


class Take(_Lent):
    outputs: Outputs

    def __init__(
        self, client: Client, request: m.MapTake, taking: Op[m.Taken], read: Callable[[Take, m.Taken], Any]
    ) -> None:
        super().__init__(client)
        self.pending = client.pending
        self.committed = 0  # how many its end is to commit
        self.error: str | None = None  # why the work on its items failed, if it did
        self._request = request
        self._taking = taking
        self._read = read
        self._name = ""
        self._ending = False

    @property
    def _unfinished(self) -> bool:
        return bool(self._name)

    def begin(self) -> Op[Any]:
        self._request.take_id, self._request.client = secrets.token_hex(8), self._client.endpoint.group
        response = yield from self._taking
        self._name, self._count = response.take_id, response.count
        keys = m.int64s(response.stack.keys) if response.stack else [item.key for item in response.items]
        self.outputs = Outputs(self._client, self._request, keys)
        return self._read(self, response)

    def renew(self, seconds: float | None) -> Op[None]:
        if not self._name:
            raise Aborted("this take has ended; renew it inside its `with` block", "TAKE_ENDED")
        yield from self._send(m.MapRenewTake(self._name, seconds))

    def commit(self) -> Op[None]:
        if self._pid != os.getpid():
            return
        if self.outputs:  # it may wait or be refused, so one that is cut short is not made again
            yield from self._send(self.outputs.commit(self._name, self._count), self.outputs.timeout)
            self._name = ""
        else:
            self.committed = self._count
            yield from self.end()

    def end(self) -> Op[None]:
        name, again, self._ending = self._name, self._ending, True
        try:
            if name and self.committed:
                yield from self._send(m.MapCommit(name, self.committed))
            elif name:
                yield from self._send(m.MapGiveBack(name, self.error or "", self.error is None))
        except Error:
            self._name = ""
            if self.committed and not again:
                raise
        self._name = ""

    @contextlib.contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.error = error_text(error) if self._name else None
            raise
        finally:
            if "outputs" in vars(self):
                self.outputs.close()

    def _send(self, request: m.MapCommit | m.MapGiveBack | m.MapRenewTake, timeout: float | None = None) -> Op[None]:
        client = self._client
        if client.router is not None and self._request.map.shared_name:
            yield from takes.send(client.router.shards, request, timeout)
            return
        call = client.call(request, timeout)
        call.persistent = not isinstance(request, m.MapGiveBack)  # with no connection, the server gives back by itself
        yield call


@contextlib.contextmanager
def lent(make: Callable[[], Take]) -> Iterator[Any]:
    take = make()
    try:
        with take.noting_failure():
            yield Execution(take.pending).block(take.begin())
            Execution(take.pending).block(take.commit())
    finally:
        take.finish()


@contextlib.asynccontextmanager
async def lent_on_loop(make: Callable[[], Take]) -> AsyncIterator[Any]:
    take = make()
    try:
        with take.noting_failure():
            yield await Execution(take.pending).run(take.begin())
            await Execution(take.pending).run(take.commit())
    finally:
        await take.finish_on_loop()


class Prefetcher(_Lent):
    """One batch is handed out while the next is on its way."""

    def __init__(self, client: Client, take: Callable[[float | None], Take], timeout: float | None) -> None:
        super().__init__(client)
        self._take = take
        self._timeout = timeout
        self._batch: Take | None = None
        self._pairs: list[tuple[int, Any]] = []  # those of the batch that are yet to be handed out
        self._next: tuple[Take, background.Future[Any]] | None = None

    @property
    def _unfinished(self) -> bool:
        return self._batch is not None or self._next is not None

    def advance(self) -> Op[bool]:
        """Commits the last batch, and waits for the next. False once the map is closed and empty."""
        if self._pid != os.getpid():
            self._pid, self._batch, self._next = os.getpid(), None, None
        yield from self._end_batch()
        if self._next is not None:
            with contextlib.suppress(DeadlineExceeded, OutOfRange):
                self._pairs = yield self._next[1]
                self._batch = self._next[0]
            self._next = None
        if self._batch is None:
            self._batch = self._take(self._timeout)
            try:
                self._pairs = yield from self._batch.begin()
            except OutOfRange:
                return False
        # It does not wait: a consumer that is busy should not stand in line ahead of one that is idle.
        take, execution = self._take(0), Execution()
        self._next = take, background.Future(execution.abandon)
        try:
            execution.start_for(self._next[1], take.begin(), None)
        except BaseException:
            self._next[1].cancel()
            raise
        return True

    def hand_out(self) -> Iterator[tuple[int, Any]]:
        batch = self._batch
        assert batch is not None
        self._pairs.reverse()
        while self._pairs and self._pid == os.getpid():
            pair = self._pairs.pop()
            batch.committed += 1
            yield pair

    def end(self) -> Op[None]:
        """Commits what was handed out, and gives the rest back."""
        failure = None
        try:
            yield from self._end_batch()
        except Error as error:
            failure = error
        if self._next is not None and not self._next[1].cancelled():
            with contextlib.suppress(Error):
                yield self._next[1]
                yield from self._next[0].end()
        self._batch = self._next = None
        if failure is not None:
            raise failure

    def _end_batch(self) -> Op[None]:
        if self._batch is not None:
            yield from self._batch.end()
            self._batch = None
