"""The state of a `tf.random.Generator`: a variable that holds Philox's counter, in two halves, and its key."""

from __future__ import annotations

import math
import secrets

import numpy as np

from tensorsession.errors import InvalidArgument, NotFound
from tensorsession_server.kernels.arrays import INT64, require_integers, reserve_result, scalar_int, shape_operand
from tensorsession_server.kernels.context import Context
from tensorsession_server.kernels.random.draws import BLOCKS_PER_VALUE, from_state, require_dtype
from tensorsession_server.kernels.registry import INTEGER, AnyArray, Array, DType, Index, kernel
from tensorsession_server.kernels.stateful.resources import lookup, name_in
from tensorsession_server.kernels.work import compute
from tensorsession_server.resources.variable import ResourceVariable


@kernel("RngReadAndSkip")
def read_and_skip(context: Context, resource: AnyArray, alg: Index, delta: AnyArray) -> Array:
    name = name_in(resource, ResourceVariable)
    variable = lookup(context, ResourceVariable, name)
    if variable is None:
        raise NotFound(f"{name} is uninitialized; run its initializer first")
    variable.require_dtype(INT64)
    require_integers(delta, "delta")
    state = variable.read()
    if state.shape != (3,):
        raise InvalidArgument(f"the state must be a vector of 3 numbers, but has shape {state.shape}")
    unsigned = state.astype(np.uint64)
    moved = from_state(unsigned[2:], unsigned[:2], alg).skip(scalar_int(delta, "delta") * BLOCKS_PER_VALUE)
    variable.assign(np.array([moved.counter % 2**64, moved.counter >> 64, moved.key], np.uint64).astype(INT64))
    return state


@kernel("RngSkip")
def skip(context: Context, resource: AnyArray, algorithm: Index, delta: Index) -> None:
    read_and_skip(context, resource, algorithm, delta)


@kernel("NonDeterministicInts", blocks=False, changes_state=False)
async def unseeded_integers(context: Context, shape: Index, *, dtype: DType = INT64) -> Array:
    require_dtype(dtype, INTEGER)
    sizes = shape_operand(shape, "shape")

    def make() -> Array:
        reserve_result(sizes, dtype)
        return np.frombuffer(secrets.token_bytes(math.prod(sizes) * dtype.itemsize), dtype).reshape(sizes)

    return await compute(context.session.account, 0, make)
