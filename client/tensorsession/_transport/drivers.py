"""Runs operations, which are generators with no I/O, on the caller's thread or on an event loop.

If the caller gives up on one, its calls are withdrawn in the background and whatever they did that the method table can
undo is undone. So no operation handles a cancellation itself.
"""

from __future__ import annotations

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable, Coroutine, Generator, Mapping
from typing import Any, Concatenate, NamedTuple, ParamSpec, Protocol, TypeAlias, TypeVar

from tensorsession._protocol.messages import GetServerInfo
from tensorsession._transport import background
from tensorsession._transport.background import Future
from tensorsession._transport.call import Call
from tensorsession._transport.connection import Connection, LoopConnection
from tensorsession.errors import AlreadyExists, Cancelled, Error, ResourceExhausted

P = ParamSpec("P")
T = TypeVar("T")

# How long a call that reads waits for an earlier one to be undone.
_UNDO_SECONDS = 5
_RETRY_SECONDS = 0.02
_REMEMBERED_CALLS = 64


class Together(NamedTuple):
    """Runs operations side by side, for each one's result or error. `first_only` cancels the rest once one ends."""

    operations: Mapping[int, Op[Any]]
    first_only: bool = False


class OnLoop(NamedTuple):
    """Awaits what `begin` gives, on the loop that runs the operation or else in the background."""

    begin: Callable[[], Awaitable[Any]]


Step: TypeAlias = "Call | Together | OnLoop | Future[Any]"
# Yields a step, and is sent what came of it. An error is raised at the yield.
Op: TypeAlias = Generator[Step, Any, T]


class Pending:
    """What one client has in the background, which its later calls must not pass."""

    def __init__(self) -> None:
        self.all: dict[Future[Any], None] = {}
        # Of those, the undoing of operations that were given up.
        self.undoing: dict[Future[Any], float] = {}

    def add(self, future: Future[Any], *, undoes: bool = False) -> None:
        self.all[future] = None
        if undoes:
            self.undoing[future] = time.monotonic() + _UNDO_SECONDS
        future.when_done(self._remove)

    def _remove(self, future: Future[Any]) -> None:
        self.all.pop(future, None)
        self.undoing.pop(future, None)

    async def undone(self) -> None:
        for future, deadline in self.undoing.copy().items():
            if (left := deadline - time.monotonic()) > 0:
                waiting = asyncio.ensure_future(future.wait_on_loop())
                try:
                    await asyncio.wait([waiting], timeout=left)
                finally:
                    waiting.cancel()


def _advance(operation: Op[T], outcome: Any) -> Step:
    if isinstance(outcome, Error):  # a copy, so that its traceback makes no cycle that would keep the caller's tensors
        return operation.throw(type(outcome)(outcome.message, outcome.reason))
    return operation.send(outcome)


def _outcome_of(future: Future[Any]) -> Any:
    return error if isinstance(error := future.exception(), Error) else future.result()


class Execution:
    """One run of an operation."""

    __slots__ = ("calls", "pending", "task")

    def __init__(self, pending: Pending | None = None) -> None:
        self.pending = pending
        self.calls: list[Call] = []
        self.task: asyncio.Task[None] | None = None

    def block(self, operation: Op[T]) -> T:
        """Runs it on this thread."""
        pending, connection = self.pending, None
        try:
            try:
                step = operation.send(None)
                while True:
                    if type(step) is Call and not (pending and pending.all) and (connection := step.endpoint.borrow()):
                        self._note(step)
                        connection.perform(step)
                        idle, connection = connection, None  # first, so that none is both idle and spoiled
                        step.endpoint.idle.append(idle)
                        outcome = step.outcome
                    else:
                        outcome = _outcome_of(step if isinstance(step, Future) else self.start(_just(step)))
                    step = _advance(operation, outcome)
            except StopIteration as finished:
                return finished.value  # type: ignore[no-any-return]
        except BaseException as error:
            self.abandon(error, connection)
            raise

    async def run(self, operation: Op[T], outlasts: Callable[[Call], bool] | None = None) -> T:
        """Runs it on this loop. `outlasts` says whether to go on waiting for a call in spite of a cancellation."""
        try:
            return await self._run(operation, None, outlasts)
        except BaseException as error:
            self.abandon(error)
            raise

    def start(self, operation: Op[T], first: Step | None = None) -> Future[T]:
        """Runs it in the background, from the step that it has yielded already, if any."""
        future: Future[T] = Future(self.abandon)
        self.start_for(future, operation, first)
        return future

    def start_for(self, future: Future[T], operation: Op[T], first: Step | None) -> None:
        async def complete() -> None:
            try:
                future.settle(await self._run(operation, first))
            except Exception as error:
                self.abandon(error)
                future.settle(error=error.with_traceback(None) if isinstance(error, Error) else error)

        def begin() -> None:
            self.task = background.start_task(complete())

        background.call_soon(begin)

    def abandon(self, cause: BaseException | None = None, spoiled: Connection | None = None) -> None:
        """Safe from any thread. Unless the operation ended by an error of its own, later calls wait for the undoing."""
        failed = isinstance(cause, Error) and spoiled is None
        if failed and not any(map(_needs_undoing, self.calls)):
            return
        done: Future[None] = Future()
        background.spawn(self._undo, done, spoiled)
        if self.pending is not None and not failed:
            self.pending.add(done, undoes=True)

    def _note(self, call: Call) -> None:
        if len(self.calls) >= _REMEMBERED_CALLS:
            self.calls = [each for each in self.calls if each.outcome is None or _needs_undoing(each)]
        self.calls.append(call)

    async def _run(self, operation: Op[T], step: Step | None, outlasts: Callable[[Call], bool] | None = None) -> T:
        try:
            step = operation.send(None) if step is None else step
            while True:
                if isinstance(step, Call):
                    if self.pending and self.pending.undoing and (step.method.undo or not step.method.changes_state):
                        await self.pending.undone()
                    self._note(step)
                    step.spins = self.task is None and self.pending is not None
                    await perform(step, outlasts)
                    outcome = step.outcome
                elif isinstance(step, Together):
                    outcome = await self._together(step)
                elif isinstance(step, OnLoop):
                    outcome = await step.begin()
                else:
                    await step.wait_on_loop()
                    outcome = _outcome_of(step)
                step = _advance(operation, outcome)
        except StopIteration as finished:
            return finished.value  # type: ignore[no-any-return]

    async def _together(self, step: Together) -> dict[int, Any]:
        async def outcome(operation: Op[Any]) -> Any:
            try:
                return await self._run(operation, None)
            except Error as error:
                return error.with_traceback(None)

        tasks = {key: asyncio.ensure_future(outcome(operation)) for key, operation in step.operations.items()}
        try:
            if tasks:
                await asyncio.wait(
                    tasks.values(), return_when="FIRST_COMPLETED" if step.first_only else "ALL_COMPLETED"
                )
            return {key: task.result() for key, task in tasks.items() if task.done()}
        finally:
            for task in tasks.values():
                task.cancel()

    async def _undo(self, done: Future[None], spoiled: Connection | None) -> None:
        try:
            if self.task is not None and self.task.cancel():
                await asyncio.wait([self.task])
            calls, self.calls = self.calls, []
            outcomes = [await _final_outcome(call) for call in calls]
            if spoiled is not None:
                holder = Call(spoiled.endpoint, GetServerInfo())  # so that another connection holds the group's takes
                holder.persistent = False
                await perform(holder)
                spoiled.endpoint.discard(spoiled)
            for call, outcome in zip(calls, outcomes, strict=True):
                while (undo := call.undo(outcome)) is not None:
                    await perform(undo)
                    if not isinstance(undo.outcome, AlreadyExists | ResourceExhausted):
                        break
                    done.settle()  # an item waits here until its key is free again, or there is memory for it
                    await asyncio.sleep(_RETRY_SECONDS)
        finally:
            done.settle()


def _just(step: Step) -> Op[Any]:
    try:
        return (yield step)
    except Error as error:  # which is for the operation that yielded the step
        return error.with_traceback(None)


def _needs_undoing(call: Call) -> bool:
    return bool(call.method.undo or call.undone_by) if call.in_doubt else call.undo(call.outcome) is not None


def perform(call: Call, outlasts: Callable[[Call], bool] | None = None) -> Coroutine[Any, Any, None]:
    loop = asyncio.get_running_loop()
    if _PROACTOR is not None and isinstance(loop, _PROACTOR):  # Windows' default loop cannot watch a socket
        return _perform_in_background(call)
    return call.endpoint.on_loop(loop).perform(call, outlasts_cancellation=outlasts)


_PROACTOR = getattr(asyncio, "ProactorEventLoop", None)


async def _perform_in_background(call: Call) -> None:
    execution = Execution()
    future = execution.start(_just(call))
    try:
        await future.wait_on_loop()
    finally:
        background.call_soon(lambda: execution.task and execution.task.cancel())


async def _final_outcome(call: Call) -> Any:
    """What came of a call that was given up. Its own connection tells, if its loop still runs, and else the server."""
    loop, connection = asyncio.get_running_loop(), call.connection
    while call.outcome is None and isinstance(connection, LoopConnection) and connection.loop.is_running():
        done = asyncio.Event()
        call.on_outcome = functools.partial(loop.call_soon_threadsafe, done.set)
        if call.outcome is None:
            timer = loop.call_later(_RETRY_SECONDS, done.set)
            await done.wait()
            timer.cancel()
    if not call.in_doubt:
        return call.outcome
    await perform(asking := call.withdrawal())
    return call.outcome if call.answered else asking.outcome if asking.answered else Cancelled()


class Driven(Protocol):
    @property
    def _pending(self) -> Pending: ...


S = TypeVar("S", bound=Driven)


def blocking(operation: Callable[Concatenate[S, P], Op[T]]) -> Callable[Concatenate[S, P], T]:
    """An operation as a method of a synchronous class."""

    @functools.wraps(operation)
    def method(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return Execution(self._pending).block(operation(self, *args, **kwargs))

    method._operation = operation  # type: ignore[attr-defined]  # for Session.submit
    return method


def awaitable(operation: Callable[Concatenate[S, P], Op[T]]) -> Callable[Concatenate[S, P], Coroutine[Any, Any, T]]:
    """An operation as a method of an asyncio class."""

    @functools.wraps(operation)
    async def method(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await Execution(self._pending).run(operation(self, *args, **kwargs))

    return method
