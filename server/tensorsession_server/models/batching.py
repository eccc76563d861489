"""Joins the calls of one signature into batches, along the first axis, and splits the outputs."""

from __future__ import annotations

import asyncio
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from time import perf_counter
from typing import NamedTuple, TypeAlias

import numpy as np

from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.text import quote
from tensorsession.errors import Error, FailedPrecondition, InvalidArgument, ResourceExhausted
from tensorsession_server import jobs
from tensorsession_server.memory.ledger import Account
from tensorsession_server.models.copying import copy
from tensorsession_server.models.loaded import CRASHED
from tensorsession_server.models.signature import Signature
from tensorsession_server.models.stats import Tally
from tensorsession_server.resources.waiting import WAITER_BYTES

# From feeds and the names of outputs, those outputs and the version that made them.
RunModel: TypeAlias = Callable[[Mapping[str, Array], Sequence[str]], Awaitable[tuple[list[Array], int]]]

# A batch that a caller has left may go on for this long, or for twice the longest batch so far.
_PATIENCE_SECONDS = 1
_TIMER_SECONDS = 0.001  # the event loop's timers are no finer


class BatchRecord(NamedTuple):
    """What a call learns of the batch that it was in."""

    version: int
    rows: int
    queue_seconds: float


Answer: TypeAlias = tuple[list[Array], BatchRecord]


def require_first_axis(signature: Signature) -> None:
    if not signature.inputs:
        raise InvalidArgument(
            "the model has no input, so its calls cannot be joined; leave out max_batch", "NO_BATCH_AXIS"
        )
    for role, specs in (("input", signature.inputs), ("output", signature.outputs)):
        for name, (_, shape) in specs.items():
            if shape is not None and (not shape or shape[0] is not None):
                raise InvalidArgument(
                    f"max_batch joins calls along the first axis, but the model's {role} {quote(name)} has shape "
                    f"{shape}, with no first axis of free length; export the model with a dynamic batch axis that "
                    "comes first in each input and output, or leave out max_batch",
                    "NO_BATCH_AXIS",
                )


class _Call(asyncio.Future[Answer]):
    __slots__ = ("batch", "feeds", "form", "outputs", "rows", "since")
    feeds: Mapping[str, Array]
    outputs: tuple[str, ...]
    rows: int
    since: float
    form: object  # what calls must have in common to be joined
    batch: _Batch | None


class _Queue(OrderedDict[_Call, None]):
    """The waiting calls of one form."""

    rows = 0

    @property
    def since(self) -> float:
        return next(iter(self)).since


class _Batch:
    __slots__ = ("calls", "job", "timer")
    job: asyncio.Future[None]

    def __init__(self, calls: list[_Call]) -> None:
        self.calls = calls
        self.timer: asyncio.TimerHandle | None = None


class Batcher:
    """With a `max_batch`, one batch runs at a time. Until then each call runs at once, by itself."""

    def __init__(self, run: RunModel, tally: Tally, account: Account, max_queue: int) -> None:
        self.max_batch: int | None = None
        self.max_delay: float | None = None
        self.waiting = 0
        self._run = run
        self._tally = tally
        self._account = account
        self._max_queue = max_queue
        self._queues: dict[object, _Queue] = {}
        self._again: deque[list[_Call]] = deque()  # the parts of batches that failed
        self._running: _Batch | None = None
        self._looking = False
        self._timer: asyncio.TimerHandle | None = None
        self._longest = 0.0

    def configure(self, max_batch: int | None, max_delay: float | None) -> None:
        """A setting is unset until a load states it."""
        max_delay = max_delay and round(max_delay, 9)  # as a Duration has it, whichever way it came
        for name, had, stated in (("max_batch", self.max_batch, max_batch), ("max_delay", self.max_delay, max_delay)):
            if had is not None and stated is not None and had != stated:
                raise FailedPrecondition(
                    f"the model is shared and has {name}={had}, but this load states {name}={stated}; state the same, "
                    "leave it out, or load a separate model with a shared_name of its own",
                    "MODEL_SETTINGS_DIFFER",
                )
        if max_delay and not (max_batch or self.max_batch):
            raise InvalidArgument("max_delay is how long a call waits for a batch to fill, so it needs max_batch too")
        self.max_batch, self.max_delay = max_batch or self.max_batch, self.max_delay if max_delay is None else max_delay

    async def call(self, feeds: Mapping[str, Array], outputs: tuple[str, ...]) -> Answer:
        """A caller that is cancelled leaves at once, while its batch may go on."""
        call = _Call()
        call.feeds, call.outputs, call.since, call.batch = feeds, outputs, perf_counter(), None
        shapes = [feed.shape for feed in feeds.values()]
        call.rows = rows = shapes[0][0] if shapes and shapes[0] else 1
        if self.max_batch is None:
            self._start(_Batch([call]))
        else:
            joinable = rows and {shape[:1] for shape in shapes} == {(rows,)}
            call.form = (outputs, *feeds, *[shape[1:] for shape in shapes]) if joinable else object()
            self._enqueue(call)
        try:
            return await call
        except asyncio.CancelledError:
            self._leave(call)
            raise

    def _enqueue(self, call: _Call) -> None:
        if self.waiting >= self._max_queue:
            raise ResourceExhausted(
                f"{self.waiting} calls are waiting for this model already; make fewer at once, or raise "
                "--max-model-queue",
                "MODEL_QUEUE_FULL",
            )
        self._account.charge(WAITER_BYTES)
        queue = self._queues.get(call.form)
        if queue is None:
            queue = self._queues[call.form] = _Queue()
        queue[call] = None
        queue.rows += call.rows
        self.waiting += 1
        self._look_soon()

    def _dequeue(self, call: _Call) -> None:
        queue = self._queues[call.form]
        del queue[call]
        queue.rows -= call.rows
        self.waiting -= 1
        self._account.refund(WAITER_BYTES)
        if not queue:
            del self._queues[call.form]

    def _leave(self, call: _Call) -> None:
        batch = call.batch
        if batch is None:
            if call in self._queues.get(getattr(call, "form", None), ()):
                self._dequeue(call)
        elif all(each.done() for each in batch.calls):
            batch.job.cancel()
        elif batch.timer is None:  # its input may be why the batch does not end
            batch.timer = call.get_loop().call_later(max(_PATIENCE_SECONDS, 2 * self._longest), batch.job.cancel)

    def _look_soon(self) -> None:
        """After this turn of the loop, so that calls which have arrived together are joined."""
        if not self._looking and self._running is None:
            self._looking = True
            asyncio.get_running_loop().call_soon(self._start_next)

    def _start_next(self) -> None:
        self._looking = False
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        while self._running is None and (calls := self._again.popleft() if self._again else self._take()):
            if calls := [call for call in calls if not call.done()]:
                self._running = _Batch(calls)
                self._start(self._running)
                return

    def _take(self) -> list[_Call]:
        """The batch with the oldest call, among those that are full or have waited long enough."""
        most, due = self.max_batch or 1, perf_counter() - (self.max_delay or 0)
        ready = [queue for queue in self._queues.values() if queue.rows >= most or queue.since <= due]
        if not ready:
            if self._queues:
                wait = min([queue.since for queue in self._queues.values()]) - due
                self._timer = asyncio.get_running_loop().call_later(max(wait, _TIMER_SECONDS), self._look_soon)
            return []
        calls: list[_Call] = []
        for call in min(ready, key=lambda queue: queue.since):
            most -= call.rows
            if most < 0 and calls:
                break
            calls.append(call)
        for call in calls:
            self._dequeue(call)
        return calls

    def _start(self, batch: _Batch) -> None:
        for call in batch.calls:
            call.batch = batch
        batch.job = jobs.start(self._serve(batch))

    async def _serve(self, batch: _Batch) -> None:
        calls, began = batch.calls, perf_counter()
        try:
            try:
                parts, version = await self._outputs_for(calls)
            finally:
                self._end(batch)
        except asyncio.CancelledError:
            if len(calls) > 1:
                self._again.appendleft(calls)
        except Exception as error:
            self._fail(calls, error)
        else:
            seconds, rows, tally = perf_counter() - began, sum([call.rows for call in calls]), self._tally
            self._longest = max(self._longest, seconds)
            tally.run_seconds += seconds
            tally.batch_rows.add(rows)
            for call, outputs in zip(calls, parts, strict=True):
                tally.queue_seconds.add(began - call.since)
                if not call.done():
                    call.set_result((outputs, BatchRecord(version, rows, began - call.since)))

    def _end(self, batch: _Batch) -> None:
        """Before the callers are answered, so that the model works on the next batch meanwhile."""
        if batch.timer is not None:
            batch.timer.cancel()
        for call in batch.calls:
            call.batch = None
        if batch is self._running:
            self._running = None
            if self._queues or len(batch.calls) > 1 or self._again:
                self._look_soon()

    def _fail(self, calls: list[_Call], error: Exception) -> None:
        """Only a call that fails by itself gets an error. Halves find it soonest, unless each try costs a reload."""
        if len(calls) > 1:
            size = 1 if isinstance(error, Error) and error.reason == CRASHED else (len(calls) + 1) // 2
            self._again.extendleft(reversed([calls[start : start + size] for start in range(0, len(calls), size)]))
        elif not calls[0].done():
            calls[0].set_exception(error)

    async def _outputs_for(self, calls: list[_Call]) -> tuple[list[list[Array]], int]:
        first = calls[0]
        if len(calls) == 1:
            outputs, version = await self._run(first.feeds, first.outputs)
            return [outputs], version
        rows = sum([call.rows for call in calls])
        size = sum([feed.nbytes for feed in first.feeds.values()]) // first.rows * rows
        self._account.charge(size)
        try:
            outputs, version = await self._run(await copy(size, _joined, calls), first.outputs)
        finally:
            self._account.refund(size)
        if any(output.shape[:1] != (rows,) for output in outputs):
            raise InvalidArgument("an output has no row for each row of the inputs")  # so each call runs by itself
        size = sum([output.nbytes for output in outputs])
        self._account.charge(2 * size)
        try:
            return await copy(size, _split, outputs, calls), version
        finally:
            self._account.refund(2 * size)


def _joined(calls: list[_Call]) -> dict[str, Array]:
    return {name: np.concatenate([call.feeds[name] for call in calls]) for name in calls[0].feeds}


def _split(outputs: list[Array], calls: list[_Call]) -> list[list[Array]]:
    """Copies, so that no caller keeps, or is charged for, the rows of another."""
    parts, start = [], 0
    for call in calls:
        parts.append([output[start : start + call.rows].copy() for output in outputs])
        start += call.rows
    return parts
