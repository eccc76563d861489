"""What the collections of tensors share: filling a gap, cutting a tensor into elements, and paying for them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from typing import TypeAlias

import numpy as np

from tensorsession._protocol.dtypes import STRING, Array, DType
from tensorsession._protocol.text import format_count
from tensorsession.errors import InvalidArgument
from tensorsession_server.memory.ledger import Account
from tensorsession_server.memory.values import compact

# One tensor for each component of a queue or a staging area.
Element: TypeAlias = tuple[Array, ...]

# What Python spends on a collection's entry, apart from its tensor.
ENTRY_OVERHEAD = 256
# The parts of a tensor this large share its buffer until the last has gone, since copying would stall the event loop.
_SHARED_BYTES = 4 * 1024 * 1024


def zeros(shape: Sequence[int], dtype: DType) -> Array:
    """Zeros, empty strings, or variants that hold nothing."""
    try:
        if not dtype.hasobject:
            return np.zeros(shape, dtype)
        return np.full(shape, b"", object) if dtype == STRING else np.empty(shape, dtype)
    except ValueError:
        raise InvalidArgument(f"shape {tuple(shape)} is too large to index") from None


def bytes_for(shape: Sequence[int], dtype: DType) -> int:
    return math.prod(shape) * dtype.itemsize


def rows(value: Array) -> list[Array]:
    """The slices along axis 0, fit to be stored."""
    if value.nbytes < _SHARED_BYTES:
        return [value[row, ...].copy() for row in range(len(value))]
    value = compact(value)
    return [value[row, ...] for row in range(len(value))]


def pieces(value: Array, lengths: Sequence[int]) -> list[Array]:
    """Runs of rows with these lengths, fit to be stored."""
    if value.ndim < 1:
        raise InvalidArgument("the value to split needs rank 1 or more, but is a scalar")
    if min(lengths, default=0) < 0:
        raise InvalidArgument(f"lengths may not be negative, but one is {min(lengths)}")
    if sum(lengths) != len(value):
        raise InvalidArgument(f"lengths add up to {sum(lengths)}, but the value has shape {value.shape}")
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    if value.nbytes < _SHARED_BYTES:
        return [value[start:stop].copy() for start, stop in bounds]
    value = compact(value)
    return [value[start:stop] for start, stop in bounds]


def cause_among(count: int, *, producing: bool) -> str:
    """Why a call waits on a collection of that many elements."""
    return f"it holds {format_count(count, 'item')}, " + ("and is full" if producing else "which is too few")


def let_stand(result: object) -> None:
    """The `undo` of a wait whose effect stays. With none at all, the cancelled run would go on."""


def hold_elements(account: Account, elements: Collection[Element]) -> None:
    """Puts every element on the ledger, or none. Each is charged for, even if its tensors are held already."""
    tensors = [tensor for element in elements for tensor in element]
    overhead = ENTRY_OVERHEAD * (len(elements) + len(tensors))
    account.require(overhead)
    account.hold_all(tensors)
    account.charge(overhead, force=True)


def release_elements(account: Account, elements: Collection[Element]) -> None:
    tensors = [tensor for element in elements for tensor in element]
    account.release_all(tensors)
    account.refund(ENTRY_OVERHEAD * (len(elements) + len(tensors)))
