"""Gives singular vectors and eigenvectors the signs that they have in TensorFlow, where that is cheap.

Either sign is right, and LAPACK's differ from those of Eigen, which TensorFlow uses. A program that prints principal
components would show it. So for a few small real matrices, the rotations that Eigen would make are retraced, and
LAPACK's vectors, which keep their own digits, are turned to point the same way.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tensorsession_server.kernels.arrays import FLOAT64, expect_loop
from tensorsession_server.kernels.registry import COMPLEX, Array

# From so many columns on, Eigen divides and conquers, and its signs hang on rounding.
_JACOBI_BELOW = 16
# The most that is retraced: the number of matrices, times the square of the vectors that each has.
_MOST_WORK = 1024
_MOST_SWEEPS = 30


def _rotation(cosine: float, sine: float) -> Array:
    return np.array([[cosine, sine], [-sine, cosine]])


def _pivot_order(matrix: Array) -> list[int]:
    """The columns, each the longest of the rest once those before it are projected out."""
    gram = matrix.T @ matrix
    order: list[int] = []
    for _ in range(len(gram)):
        lengths = gram.diagonal().copy()
        lengths[order] = -np.inf
        order.append(best := int(lengths.argmax()))
        if lengths[best] > 0:
            gram = gram - np.outer(gram[best], gram[best]) / lengths[best]
    return order


def _right_singular_vectors(matrix: Array, epsilon: float) -> Array:
    """By Jacobi's rotations from both sides, after a pivoted QR has made the matrix square."""
    rows, columns = matrix.shape
    size, vectors = min(rows, columns), np.eye(columns)
    if rows > columns:
        order = _pivot_order(matrix)
        matrix, vectors = np.linalg.qr(matrix[:, order]).R, vectors[:, order]
    elif rows < columns:
        vectors, triangle = np.linalg.qr(matrix.T[:, _pivot_order(matrix.T)])
        matrix = triangle.T
    both = np.vstack([matrix, vectors])
    for _ in range(_MOST_SWEEPS):
        negligible, settled = 2 * epsilon * np.abs(both.diagonal()).max(), True
        for p in range(size):
            for q in range(p):
                pair = slice(q, p + 1, p - q)
                (qq, qp), (pq, pp) = both[pair, pair].tolist()
                if max(abs(pq), abs(qp)) > negligible:
                    settled = False
                    # One turn makes the block symmetric, and another makes that diagonal.
                    turn = math.atan((qp - pq) / (pp + qq)) if pp + qq else math.pi / 2 * (qp != pq)
                    cosine, sine = math.cos(turn), math.sin(turn)
                    off, gap = cosine * pq + sine * qq, cosine * (pp - qq) + sine * (qp + pq)
                    right = math.atan(-2 * off / gap) / 2 if gap else math.copysign(math.pi / 4, off)
                    both[pair] = _rotation(math.cos(right - turn), math.sin(right - turn)) @ both[pair]
                    both[:, pair] = both[:, pair] @ _rotation(math.cos(right), -math.sin(right))
        if settled:
            break
    return both[size:, np.argsort(-np.abs(both.diagonal()), kind="stable")]


def _tridiagonal(matrix: Array) -> tuple[list[float], list[float], Array]:
    """The diagonal, the one below it, and the product of the Householder reflections that gave them."""
    matrix, vectors = np.tril(matrix) + np.tril(matrix, -1).T, np.eye(len(matrix))
    for at in range(1, len(matrix) - 1):
        normal = matrix[at:, at - 1].copy()
        if normal[1:].any():
            normal[0] += math.sqrt(normal @ normal) * (1 if normal[0] >= 0 else -1)
            mirror = np.eye(len(normal)) - np.outer(normal, normal) * (2 / (normal @ normal))
            matrix[at:] = mirror @ matrix[at:]
            matrix[:, at:], vectors[:, at:] = matrix[:, at:] @ mirror, vectors[:, at:] @ mirror
    return matrix.diagonal().tolist(), matrix.diagonal(-1).tolist(), vectors


def _eigenvectors(matrix: Array, epsilon: float) -> Array:
    """By implicit QR steps with Wilkinson's shift. Each step may flip signs, so they stop where Eigen's do."""
    main, below, vectors = _tridiagonal(matrix)
    for _ in range(_MOST_SWEEPS * len(main)):
        live = [abs(value) > epsilon * math.sqrt(abs(main[at]) + abs(main[at + 1])) for at, value in enumerate(below)]
        below = [value * is_live for value, is_live in zip(below, live, strict=True)]
        if not any(live):
            break
        start = end = len(live) - live[::-1].index(True)
        while start and live[start - 1]:
            start -= 1
        half, last = (main[end - 1] - main[end]) / 2, below[end - 1]
        shift = main[end] - last * (last / (half + math.copysign(math.hypot(half, last), half or 1)))
        x, bulge = main[start] - shift, below[start]
        for at in range(start, end):
            if not bulge:
                break
            length = math.hypot(x, bulge)
            c, s = x / length, -bulge / length
            if at > start:
                below[at - 1] = length
            first, second, off = main[at], main[at + 1], below[at]
            moved = s * (s * (second - first) - 2 * c * off)
            main[at], main[at + 1] = first + moved, second - moved
            x = below[at] = c * s * (first - second) + (c * c - s * s) * off
            if at + 1 < end:
                bulge, below[at + 1] = -s * below[at + 1], c * below[at + 1]
            vectors[:, at : at + 2] = vectors[:, at : at + 2] @ _rotation(c, s)
    return vectors[:, np.argsort(main, kind="stable")]


def _turn(retrace: Callable[[Array, float], Array], matrices: Array, vectors: Array, *partners: Array) -> None:
    count = min(matrices.shape[-2:])
    work = math.prod(matrices.shape[:-2]) * count * count
    if matrices.dtype in COMPLEX or work > _MOST_WORK:
        return
    expect_loop(4 * work, 0)
    for at in np.ndindex(matrices.shape[:-2]):
        if scale := np.abs(matrices[at]).max():
            theirs = retrace(np.divide(matrices[at], scale, dtype=FLOAT64), float(np.finfo(matrices.dtype).eps))
            opposed = np.flatnonzero((theirs * vectors[at][:, :count]).sum(0) < 0)
            for each in (vectors, *partners):
                each[at][:, opposed] *= -1


def turn_singular_vectors(matrices: Array, u: Array, v: Array) -> None:
    if matrices.shape[-1] < _JACOBI_BELOW:
        _turn(_right_singular_vectors, matrices, v, u)


def turn_eigenvectors(lower_triangles: Array, vectors: Array) -> None:
    _turn(_eigenvectors, lower_triangles, vectors)
