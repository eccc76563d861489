"""Evenly spaced numbers."""

from __future__ import annotations

import numpy as np

from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arithmetic import narrow, sum_dtype
from tensorsession_server.kernels.arrays import scalar_int, widened
from tensorsession_server.kernels.registry import FLOAT, INTEGER, REAL, Array, Index, kernel
from tensorsession_server.kernels.work import reserve


def _scalars(**tensors: Array) -> list[Array]:
    for name, tensor in tensors.items():
        if tensor.shape not in ((), (1,)):
            raise InvalidArgument(f"{name} must be a scalar, but has shape {tensor.shape}")
    return [tensor.reshape(()) for tensor in tensors.values()]


@kernel("Range", dtypes=REAL)
def range_(start: Array, limit: Array, delta: Array) -> Array:
    dtype = start.dtype
    start, limit, delta = _scalars(start=start, limit=limit, delta=delta)
    first, last, step = start.item(), limit.item(), delta.item()
    if not (first <= last if step > 0 else first >= last and step < 0):
        raise InvalidArgument(f"steps of {step} do not lead from {first} to {last}")
    # A float count is rounded in the inputs' precision, which decides whether the last step is taken.
    count = -((first - last) // step) if dtype in INTEGER else float(np.ceil(np.abs((limit - start) / delta)))
    if not count < 2**63:
        raise InvalidArgument(f"there are too many steps of {step} from {first} to {last}")
    reserve([int(count)], sum_dtype(dtype))
    steps = np.arange(int(count), dtype=sum_dtype(dtype))
    if step != 1 or first != 0:
        steps *= delta
        steps += start
    return narrow(steps, dtype)


@kernel("LinSpace", dtypes=FLOAT)
def linspace(start: Array, stop: Array, num: Index) -> Array:
    count = scalar_int(num, "num")
    if start.ndim or stop.ndim:
        raise InvalidArgument(f"start and stop must be scalars, but have shapes {start.shape} and {stop.shape}")
    if count <= 0:
        raise InvalidArgument(f"num must be positive, but is {count}")
    first, last = widened(start), widened(stop)
    reserve([count], first.dtype)
    points = first + (last - first) / max(count - 1, 1) * np.arange(count, dtype=first.dtype)
    points[-1], points[0] = last, first
    return narrow(points, start.dtype)
