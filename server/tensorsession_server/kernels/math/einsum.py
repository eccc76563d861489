"""Einsum of one or two tensors, as a matrix product."""

from __future__ import annotations

import math
import re
from typing import TypeAlias

import numpy as np

from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arithmetic import narrow
from tensorsession_server.kernels.arrays import widened, zeros
from tensorsession_server.kernels.math.matmul import multiply_matrices
from tensorsession_server.kernels.registry import NUMERIC, Array, kernel
from tensorsession_server.kernels.work import reserve

# A letter of the equation, or a negative number for an axis under the ellipsis, counted from its end.
Label: TypeAlias = str | int

_TERM = r"[^.,>-]{0,64}(?:\.\.\.[^.,>-]{0,64})?"
_EQUATION = re.compile(f"({_TERM})(?:,({_TERM}))?->({_TERM})")


def _labels(term: str, rank: int) -> list[Label]:
    before, ellipsis, after = term.partition("...")
    unnamed = rank - len(before) - len(after)
    if unnamed < 0 or (unnamed and not ellipsis):
        raise InvalidArgument(f"the subscripts {quote(term)} do not fit a tensor of rank {rank}")
    return [*before, *range(-unnamed, 0), *after]


def _sizes(operands: list[tuple[Array, list[Label]]]) -> dict[Label, int]:
    """The length of each label's axis. Only the axes under an ellipsis broadcast."""
    sizes: dict[Label, int] = {}
    for tensor, labels in operands:
        for label, size in zip(labels, tensor.shape, strict=True):
            known = sizes.setdefault(label, size)
            if isinstance(label, int) and 1 in (known, size):
                sizes[label] = known * size
            elif known != size:
                name = quote(label) if isinstance(label, str) else "an axis under the ellipsis"
                raise InvalidArgument(f"{name} has size {known} in one place and {size} in another")
    return sizes


def _simplify(tensor: Array, labels: list[Label], needed: set[Label]) -> tuple[Array, list[Label]]:
    """Takes the diagonal of a repeated label, and sums over each label that is not needed."""
    labels = list(labels)
    for label in labels.copy():
        while labels.count(label) > 1:
            first = labels.index(label)
            second = labels.index(label, first + 1)
            tensor = tensor.diagonal(0, first, second)
            labels = [other for axis, other in enumerate(labels) if axis not in (first, second)] + [label]
    summed = tuple(axis for axis, label in enumerate(labels) if label not in needed)
    if summed:
        tensor = np.add.reduce(tensor, summed, tensor.dtype)
    return tensor, [label for label in labels if label in needed]


def _contract(
    x: Array, x_labels: list[Label], y: Array, y_labels: list[Label], output: list[Label], sizes: dict[Label, int]
) -> tuple[Array, list[Label]]:
    x, x_labels = _simplify(x, x_labels, {*y_labels, *output})
    y, y_labels = _simplify(y, y_labels, {*x_labels, *output})
    batch = [label for label in x_labels if label in y_labels and label in output]
    inner = [label for label in x_labels if label not in output]
    rows = [label for label in x_labels if label not in y_labels]
    columns = [label for label in y_labels if label not in x_labels]

    def as_matrices(tensor: Array, labels: list[Label], down: list[Label], across: list[Label]) -> Array:
        tensor = tensor.transpose([labels.index(label) for label in batch + down + across])
        matrix = [math.prod(sizes[label] for label in side) for side in (down, across)]
        return tensor.reshape(*tensor.shape[: len(batch)], *matrix)

    product = multiply_matrices(as_matrices(x, x_labels, rows, inner), as_matrices(y, y_labels, inner, columns))
    labels = batch + rows + columns
    return product.reshape([sizes[label] for label in labels]), labels


@kernel("Einsum", dtypes=NUMERIC)
def einsum(first: Array, *rest: Array, equation: str) -> Array:
    match = _EQUATION.fullmatch(equation)
    if not match:
        raise InvalidArgument(f"{quote(equation)} is not an equation of one or two inputs, such as 'ij,jk->ik'")
    *terms, output_term = (term for term in match.groups() if term is not None)
    if len(terms) != 1 + len(rest):
        raise InvalidArgument(f"{quote(equation)} takes {len(terms)} inputs, but there are {1 + len(rest)}")
    operands = [(widened(x), _labels(term, x.ndim)) for x, term in zip((first, *rest), terms, strict=True)]
    sizes = _sizes(operands)
    unnamed = sum(isinstance(label, int) for label in sizes)
    output = _labels(output_term, len(output_term.replace("...", "")) + unnamed)
    if not sizes.keys() >= set(output):
        raise InvalidArgument(f"the output of {quote(equation)} has a subscript that no input has")
    shape = [sizes[label] for label in output]
    if rest:
        reserve(shape, first.dtype)
    if 0 in sizes.values():
        return zeros(shape, first.dtype)

    if rest:
        result, labels = _contract(*operands[0], *operands[1], output, sizes)
    else:
        result, labels = _simplify(*operands[0], set(output))
    result = narrow(result, first.dtype)
    if len(labels) == len(output):
        return result.transpose([labels.index(label) for label in output])
    # A label that the output repeats puts the values on a diagonal.
    spread = zeros(shape, first.dtype)
    positions: dict[Label, Array] = dict(zip(labels, np.indices(result.shape, sparse=True), strict=True))
    spread[tuple(positions[label] for label in output)] = result
    return spread
