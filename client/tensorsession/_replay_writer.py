"""`ts.ReplayWriter`."""

from __future__ import annotations

import contextlib
import math
import numbers
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorsession._client import Attached, Client
from tensorsession._protocol import messages as m
from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.layouts import Layout
from tensorsession._protocol.nests import flatten
from tensorsession._protocol.rows import RowType, pack
from tensorsession._transport.drivers import Execution, Op, awaitable, blocking
from tensorsession.errors import DeadlineExceeded, Error, FailedPrecondition, InvalidArgument

# Steps are sent once there are this many, or this many bytes of them, or an append finds the first this old.
_MOST_STEPS, _MOST_BYTES, _MOST_SECONDS = 256, 1024**2, 0.1


def number(value: Any, name: str) -> float:
    if not isinstance(value, numbers.Real) and getattr(value, "shape", None) != ():
        raise InvalidArgument(f"{name} must be a number, not {type(value).__name__}")
    return float(value)


class ReplayWriterBase(Attached):
    def __init__(self, client: Client, ref: m.ReplayRef, call: Callable[..., Op[Any]], timeout: float | None) -> None:
        super().__init__(client)
        self._ref, self._call, self._timeout = ref, call, timeout
        self._closed = False
        self._last_key: int | None = None  # of the episode
        self._most_steps = 1  # until a reply has told of the rate limit, and shown that the steps suit the buffer
        # The steps that wait to be sent are all alike: each is a packed row, or else its tensors.
        self._kind: tuple[Layout, RowType | None, Any, bool] | None = None
        self._steps: list[Any] = []
        self._priorities: list[float] = []
        self._bytes, self._since = 0, 0.0


def _columns(row_type: RowType | None, steps: list[Any]) -> list[Array]:
    return row_type.columns(steps) if row_type else [np.stack(field) for field in zip(*steps, strict=True)]


def flush(self: ReplayWriterBase) -> Op[None]:
    """Sends the steps that are waiting, and returns once the buffer has them. After a timeout they still wait."""
    if not self._steps or self._kind is None:
        return
    (layout, row_type, _, _), steps, priorities = self._kind, self._steps, self._priorities
    stack = m.MapItemStack(b"", layout.encoded, m.Fields(_columns(row_type, steps)))
    request = m.ReplayAdd(self._ref, stack, np.array(priorities, np.float64).tobytes(), True, self._last_key)
    # If it is cut short, these may or may not be there, so no window may join them to the next.
    last_key, size = self._last_key, self._bytes
    self._steps, self._priorities, self._bytes, self._last_key = [], [], 0, None
    try:
        response = yield from self._call(request, self._timeout)
    except DeadlineExceeded as error:
        if error.reason != "SERVER_SILENT":
            self._steps, self._priorities, self._bytes, self._last_key = steps, priorities, size, last_key
        raise
    except Error:
        self._most_steps = 1
        raise
    self._last_key = int(m.int64s(response.keys)[-1])
    self._most_steps = min(_MOST_STEPS, response.batch_hint or _MOST_STEPS)


def append(self: ReplayWriterBase, step: object, priority: float | None = None) -> Op[None]:
    """Adds the episode's next step, which is an item as for `add`. It is copied now, and sent with those around it."""
    if self._closed:
        raise FailedPrecondition("the writer is closed; get another from the buffer")
    if priority is not None and not 0 <= (priority := number(priority, "priority")) < math.inf:
        raise InvalidArgument(f"priority is {priority}, but must be finite and not negative", "INVALID_PRIORITY")
    layout, tensors = flatten(step, lambda _: None)
    row_type, row = pack(tensors) or (None, [tensor.copy() for tensor in tensors])
    kind = layout, row_type, row_type or [(each.dtype, each.shape) for each in tensors], priority is None
    if kind != self._kind or len(self._steps) >= self._most_steps:
        yield from flush(self)
        if self._kind is None or kind[:3] != self._kind[:3]:
            self._most_steps = 1  # so that a step which does not match is refused by its own append
        self._kind = kind
    if not self._steps:
        self._since = time.monotonic()
    self._steps.append(row)
    self._bytes += len(row) if row_type else sum([tensor.nbytes for tensor in tensors])
    if priority is not None:
        self._priorities.append(priority)
    if (
        len(self._steps) >= self._most_steps
        or self._bytes >= _MOST_BYTES
        or time.monotonic() > self._since + _MOST_SECONDS
    ):
        try:
            yield from flush(self)
        except DeadlineExceeded:
            if self._steps:  # the append has failed, so its caller may make it again
                self._steps.pop()
                del self._priorities[len(self._steps) :]
            raise


def end_episode(self: ReplayWriterBase) -> Op[None]:
    """Sends the steps that are waiting. No window has both one of them and a later step."""
    yield from flush(self)
    self._last_key = None


def close(self: ReplayWriterBase) -> Op[None]:
    """Ends the episode. The end of a `with` block does this, unless it is left by an interrupt or a cancellation."""
    yield from end_episode(self)
    self._closed = True


def _leave(self: ReplayWriterBase, error: BaseException | None) -> Op[None]:
    if error is None:
        yield from close(self)
    elif isinstance(error, Exception):
        with contextlib.suppress(Error):  # the caller's own error matters more
            yield from close(self)


class ReplayWriter(ReplayWriterBase):
    """One actor's steps, in order. From `ReplayBuffer.writer`. It is for one thread at a time."""

    append = blocking(append)
    end_episode = blocking(end_episode)
    flush = blocking(flush)
    close = blocking(close)

    def __enter__(self) -> ReplayWriter:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        Execution(self._pending).block(_leave(self, error))


class AsyncReplayWriter(ReplayWriterBase):
    """As `tensorsession.ReplayWriter`."""

    append = awaitable(append)
    end_episode = awaitable(end_episode)
    flush = awaitable(flush)
    close = awaitable(close)

    async def __aenter__(self) -> AsyncReplayWriter:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await Execution(self._pending).run(_leave(self, error))
