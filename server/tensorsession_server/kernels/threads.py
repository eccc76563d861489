"""Shares a large kernel among the cores, and leaves a small one on its own thread.

BLAS's threads spin for a while after each product, however small, and take the cores from the event loop and from a
client on the same machine. So BLAS gets one thread, and large work is cut up here, for helpers that sleep when idle.
"""

from __future__ import annotations

import itertools
import math
import os
import sys
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from threadpoolctl import threadpool_limits

from tensorsession._protocol.dtypes import Array
from tensorsession_server.kernels.prepaid import prepaid

P = TypeVar("P")

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# So many multiply-adds of a matrix product take several times as long as it takes to wake a thread.
_LEAST_SHARE = 6_000_000
# Parts of a product begin at multiples of this, which keeps BLAS's vectors full.
_ALIGNMENT = 16

threadpool_limits(1, "blas")
_helpers = ThreadPoolExecutor(max(1, CORES - 1), "helper", initializer=lambda: np.seterr(all="ignore"))


def threads_for(effort: int) -> int:
    """How many threads are worth waking for work that takes as long as that many multiply-adds."""
    return max(1, min(CORES, effort // _LEAST_SHARE))


def share(function: Callable[[P], object], parts: Sequence[P], threads: int) -> None:
    """Calls `function` on every part. The caller does those that no helper has begun.

    The caller has reserved room for the work, so what `function` reserves is not charged again.
    """
    left = deque(parts)

    def work() -> None:
        while left:
            try:
                part = left.popleft()
            except IndexError:
                return
            prepaid(sys.maxsize, function, part)

    helping = [_helpers.submit(work) for _ in range(min(threads, len(parts)) - 1)]
    try:
        work()
    finally:
        left.clear()
        for future in helping:
            if not future.cancel():
                future.result()


def cut(length: int, count: int, alignment: int = 1) -> list[slice]:
    """`range(length)` as at most `count` slices, of about one size."""
    bounds = sorted({length, *(length * part // count // alignment * alignment for part in range(count))})
    return list(itertools.starmap(slice, itertools.pairwise(bounds)))


def product(x: Array, y: Array, shape: tuple[int, ...]) -> Array:
    """`x @ y`, which has that shape."""
    effort = math.prod(shape) * x.shape[-1]
    if effort < 2 * _LEAST_SHARE or (threads := threads_for(effort)) == 1:
        return x @ y
    result = np.empty(shape, x.dtype)
    if len(shape) > 2 and shape[0] >= threads:
        x, y = (np.broadcast_to(each, shape[:-2] + each.shape[-2:]) for each in (x, y))
        parts = [(x[part], y[part], result[part]) for part in cut(shape[0], threads)]
    elif shape[-2] >= shape[-1]:
        parts = [(x[..., part, :], y, result[..., part, :]) for part in cut(shape[-2], threads, _ALIGNMENT)]
    else:
        parts = [(x, y[..., part], result[..., part]) for part in cut(shape[-1], threads, _ALIGNMENT)]
    share(lambda operands: np.matmul(*operands), parts, threads)
    return result
