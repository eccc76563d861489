"""Settings of the interpreter and the allocator that suit a server."""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import gc
import resource
import sys
import time
from pathlib import Path

import numpy as np

from tensorsession._protocol import memory
from tensorsession_server.memory.ledger import Account

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
_TRIM_INTERVAL_SECONDS = 0.25
_WORTH_TRIMMING_BYTES = 48 * 1024**2


def prepare_process() -> None:
    np.seterr(all="ignore")  # kernels give inf and NaN in silence, as TensorFlow's do
    memory.keep_chunk_buffers()
    # A thread that computes in Python keeps the event loop waiting this long for each turn.
    sys.setswitchinterval(0.001)
    gc.freeze()
    gc.set_threshold(10_000)
    with contextlib.suppress(ValueError, OSError):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def trim() -> None:
    """Hands freed memory back to the system. No thread can allocate meanwhile, so it is best done little by little."""
    if _malloc_trim is not None:
        _malloc_trim(0)


async def return_freed_memory(account: Account) -> None:
    """glibc keeps freed memory for reuse. This trims it when there is much, or when there is some and no more comes."""
    statm = Path("/proc/self/statm")
    if _malloc_trim is None or not statm.exists():
        return

    def unaccounted() -> int:
        _, resident, shared, *_ = map(int, statm.read_text().split())
        return max(0, (resident - shared) * resource.getpagesize() - account.used)

    floor = unaccounted()
    while True:
        busy_before = time.process_time()
        await asyncio.sleep(_TRIM_INTERVAL_SECONDS)
        idle = time.process_time() - busy_before < _TRIM_INTERVAL_SECONDS / 20
        with contextlib.suppress(OSError):  # out of descriptors for the moment
            if unaccounted() > floor + _WORTH_TRIMMING_BYTES // (16 if idle else 1):
                await asyncio.to_thread(trim)
                floor = unaccounted()
            floor = min(floor, unaccounted())
