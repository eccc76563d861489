"""Keeps large work off the event loop, and within the memory limits."""

from __future__ import annotations

import asyncio
import math
import threading
from collections.abc import Callable, Iterable
from contextvars import ContextVar, copy_context
from typing import TypeVar

import numpy as np

from tensorsession._protocol.dtypes import STRING, DType
from tensorsession._protocol.strings import total_length
from tensorsession._protocol.tensors import MAX_RANK
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.pool import POOL
from tensorsession_server.memory.ledger import Account

T = TypeVar("T")

# Work on this many bytes takes about as long as the trip to a thread and back.
LARGE_BYTES = 512 * 1024
_BYTE = np.dtype("uint8")


class TooLargeForLoop(BaseException):
    """Raised by `reserve` on the event loop. The caller runs the kernel again, by `in_pool`."""


class _Worker(threading.local):
    # Set while this thread works for `in_pool`: charges that many bytes to the run, or raises.
    charge: Callable[[int], None] | None = None
    # Set while it works for either `in_pool` or `off_loop`.
    loop: asyncio.AbstractEventLoop | None = None


_worker = _Worker()
run_began = ContextVar("run_began", default=0.0)


def reserve(shape: Iterable[int], dtype: DType) -> None:
    """A kernel calls this before it allocates an output or scratch array that can outgrow its inputs."""
    shape = [*map(int, shape)]
    if len(shape) > MAX_RANK:
        raise InvalidArgument(f"the result would have {len(shape)} dimensions, and the most is {MAX_RANK}")
    if shape and min(shape) < 0:
        raise InvalidArgument(f"the result would have shape {tuple(shape)}, with a negative size")
    count = math.prod(shape)
    if count >= 2**63:
        raise InvalidArgument(f"the result would have shape {tuple(shape)}, with more elements than an int64 can count")
    size = count * dtype.itemsize
    if size >= LARGE_BYTES:
        if _worker.charge is None:
            raise TooLargeForLoop
        _worker.charge(size)


def reserve_bytes(size: int) -> None:
    """`reserve`, for what is no array, or is several."""
    if not 0 <= size < LARGE_BYTES:
        reserve((size,), _BYTE)


def is_off_loop() -> bool:
    return _worker.loop is not None


def on_loop(function: Callable[[], T]) -> T:
    """Calls `function`, which may touch state, on the event loop: at once, or from a thread of the pool."""
    if _worker.loop is None:
        return function()

    async def call() -> T:
        return function()

    return asyncio.run_coroutine_threadsafe(call(), _worker.loop).result()


def require(account: Account, size: int) -> None:
    """`Account.require`, from the event loop or the pool."""
    if size > account.available():
        on_loop(lambda: account.require(size))


def off_loop(account: Account, function: Callable[[], T]) -> asyncio.Future[T]:
    """Runs `function` on a thread, in its tenant's turn. `reserve` refuses there what it refuses on the loop."""
    loop = asyncio.get_running_loop()

    def work() -> T:
        _worker.loop = loop
        try:
            return function()
        finally:
            _worker.loop = _worker.charge = None

    context = copy_context()  # which `on_loop` hands back, so that the ledger knows whose call is asking
    return asyncio.wrap_future(POOL.submit(account.tenant, lambda: context.run(work), run_began.get()))


async def in_pool(account: Account, function: Callable[[], T]) -> T:
    """Runs `function`, which may touch arrays only, on a thread. What it reserves is charged until it ends."""
    loop = asyncio.get_running_loop()
    reserved = 0

    def charge(size: int) -> None:
        nonlocal reserved
        account.charge(size)
        reserved += size

    def work() -> T:
        _worker.charge = lambda size: on_loop(lambda: charge(size))
        try:
            result = function()
            for output in result if isinstance(result, list | tuple) and len(result) < 16 else (result,):
                if type(output) is np.ndarray and output.dtype == STRING:
                    total_length(output)  # here, so that the ledger need not count them on the loop
            return result
        finally:
            if reserved:  # even if the run was cancelled: the thread went on using the memory
                loop.call_soon_threadsafe(account.refund, reserved)

    return await off_loop(account, work)


async def compute(account: Account, input_bytes: int, function: Callable[[], T]) -> T:
    """Runs `function` here if it is small, and by `in_pool` if its inputs or what it reserves are large."""
    if input_bytes < LARGE_BYTES:
        try:
            return function()
        except TooLargeForLoop:
            pass
    return await in_pool(account, function)
