"""Long copies, which are kept off the event loop, and other work that a cancellation must not cut short."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

T = TypeVar("T")

# Copying this much takes about as long as the trip to a thread and back.
LONG_COPY_BYTES = 1024**2


async def to_its_end(work: Awaitable[T]) -> T:
    """Awaits `work`, and ignores a cancellation."""
    future = asyncio.ensure_future(work)
    while not future.done():
        with contextlib.suppress(asyncio.CancelledError, Exception):
            await asyncio.shield(future)
    return future.result()


async def in_thread(function: Callable[..., T], *arguments: Any) -> T:
    """Even if it is cancelled, it waits for the thread, which goes on using the memory."""
    future = asyncio.get_running_loop().run_in_executor(None, function, *arguments)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        with contextlib.suppress(Exception):
            await to_its_end(future)
        raise


async def copy(size: int, function: Callable[..., T], *arguments: Any) -> T:
    """Calls a `function` that moves `size` bytes."""
    return function(*arguments) if size < LONG_COPY_BYTES else await in_thread(function, *arguments)
